"""Command packets of AMD's PM4 and SDMA processors."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tools.autogen.debian import AutogenError
from tools.autogen.headers import Headers
from tools.autogen.tables import Fields, number, place_of, table

WORD_BITS = 32
ALIGNMENT_BITS = 3
PM4_HEADER: Fields = {
    "predicate": (0, 1),
    "shader_type": (1, 1),
    "opcode": (8, 8),
    "count": (16, 14),
    "type": (30, 2),
}


@dataclass(frozen=True)
class Operand:
    """Whole words of a packet that hold one value."""

    name: str
    words: int = 1


@dataclass(frozen=True)
class Word:
    """A word whose fields are placed by the macros `prefix`NAME.

    `names` has NAME, or NAME:WIDTH where the macro shifts its argument without masking it.
    """

    prefix: str
    names: str

    def probes(self, headers: Headers) -> Iterator[tuple[str, str, int | None]]:
        """Each field's name, a C expression that sets its lowest bit or all, and its width."""
        for entry in self.names.split():
            name, _, width = entry.partition(":")
            macro = self.prefix + name
            if macro in headers.function_macros:
                macro += "(1u)" if width else "(~0u)"
            yield name.lower(), f"(unsigned){macro}", int(width) if width else None

    def fields(self, headers: Headers, values: Mapping[str, int]) -> Fields:
        fields = {}
        for name, expression, width in self.probes(headers):
            shift, masked_width = place_of(values[expression])
            fields[name] = (shift, width or masked_width)
        return fields


@dataclass(frozen=True)
class MacroBits:
    """A `Word` that stands alone."""

    name: str
    word: Word

    def generate(self, headers: Headers) -> Iterator[str]:
        values = headers.evaluate(text for _, text, _ in self.word.probes(headers))
        yield table(self.name, "BitFields", "", self.word.fields(headers, values))


def _packet(name: str, words: int, header: Mapping[str, int], fields: Fields) -> str:
    fixed = ", ".join(f'"{key}": {number(value)}' for key, value in header.items())
    return table(name, "Packet", f"{words}, {{{fixed}}}, ", fields)


def _index(names: Mapping[str, object]) -> str:
    return "PACKETS = (\n" + "".join(f"    {name},\n" for name in names) + ")\n"


@dataclass(frozen=True)
class Pm4Packets:
    """Type-3 packets. The header places the fields of a word, but does not order the words."""

    layouts: Mapping[str, tuple[Word | Operand, ...]]

    def generate(self, headers: Headers) -> Iterator[str]:
        words = [part for parts in self.layouts.values() for part in parts if isinstance(part, Word)]
        values = headers.evaluate(text for word in words for _, text, _ in word.probes(headers))
        yield table("HEADER", "BitFields", "", PM4_HEADER)
        for name, parts in self.layouts.items():
            fields, length = dict(PM4_HEADER), 1
            for part in parts:
                start = length * WORD_BITS
                if isinstance(part, Operand):
                    fields[part.name] = (start, part.words * WORD_BITS)
                    length += part.words
                else:
                    for key, (shift, width) in part.fields(headers, values).items():
                        fields[key] = (start + shift, width)
                    length += 1
            opcode = headers.literal(f"PACKET3_{name}")
            yield _packet(name, length, {"type": 3, "opcode": opcode, "count": length - 2}, fields)
        yield _index(self.layouts)


@dataclass(frozen=True)
class SdmaPackets:
    """Packets of an `sdma_*_pkt_open.h` header, each with its operation and sub-operation."""

    operations: Mapping[str, tuple[str, ...]]

    def generate(self, headers: Headers) -> Iterator[str]:
        for name, operation in self.operations.items():
            fields: Fields = {}
            for macro in headers.defines:
                # The word's name is in capitals, the field's in small letters.
                found = re.fullmatch(rf"(SDMA_PKT_{name}_[A-Z0-9_]+?_([a-z]\w*))_offset", macro)
                if not found:
                    continue
                if found[2] == "op" and fields:
                    break  # the next packet, whose name begins with this one's
                word, shift, mask = (headers.literal(f"{found[1]}_{part}") for part in ("offset", "shift", "mask"))
                fields[found[2]] = (word * WORD_BITS + shift, mask.bit_count())
            header = {
                key: headers.literal(f"SDMA_{prefix}_{value}")
                for key, prefix, value in zip(("op", "sub_op"), ("OP", "SUBOP"), operation, strict=False)
            }
            words = max(shift + width - 1 for shift, width in fields.values()) // WORD_BITS + 1
            yield _packet(name, words, header, _join_pieces(fields))
        yield _index(self.operations)


def _join_pieces(pieces: Fields) -> Fields:
    """Join `addr_31_0` and `addr_63_32` into `addr`.

    Where up to three low bits are only reserved, the field still takes the whole address. One that
    starts higher says so in its name: `base_va_47_7` takes the address shifted right by 7.
    """
    runs: dict[str, tuple[int, int, int]] = {}  # shift, width, and the lowest bit of the value
    for name, (shift, width) in pieces.items():
        low = 0
        if piece := re.fullmatch(r"(\w+)_\d+_(\d+)", name):
            name, low = piece[1], int(piece[2])
        if name in runs:
            start, so_far, lowest = runs[name]
            if (start + so_far, lowest + so_far) != (shift, low):
                raise AutogenError(f"the pieces of {name} are not adjacent")
            shift, width, low = start, so_far + width, lowest
        runs[name] = (shift, width, low)
    fields = {}
    for name, (shift, width, low) in runs.items():
        if low <= ALIGNMENT_BITS:
            fields[name] = (shift - low, width + low)
        else:
            fields[f"{name}_{low + width - 1}_{low}"] = (shift, width)
    return fields
