"""Constants, registers and bit-field groups."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tools.autogen.debian import AutogenError
from tools.autogen.headers import Headers

WORD_MASK = 0xFFFFFFFF
LINE_LENGTH = 120

Fields = dict[str, tuple[int, int]]  # shift and width, by name


def number(value: int) -> str:
    return str(value) if value < 10 else f"0x{value:X}"


def place_of(mask: int) -> tuple[int, int]:
    """The shift and width of a run of set bits."""
    shift, width = (mask & -mask).bit_length() - 1, mask.bit_count()
    if mask == 0 or mask >> shift != (1 << width) - 1:
        raise AutogenError(f"{mask:#x} is not one run of bits")
    return shift, width


def _wrapped(call: str) -> str:
    return call.replace("(", "(\n    ", 1) if len(call) > LINE_LENGTH else call


def table(name: str, kind: str, arguments: str, fields: Mapping[str, tuple[int, int]]) -> str:
    rows = "".join(f'    "{key}": {place},\n' for key, place in fields.items())
    opening = _wrapped(f'{name} = {kind}("{name}", {arguments}{{')
    return f"{opening}\n{rows}}})\n"


def _constants(values: Mapping[str, int], wanted: str) -> str:
    if not values:
        raise AutogenError(f"no constant matches {wanted}")
    return "".join(f"{name} = {number(value)}\n" for name, value in values.items())


@dataclass(frozen=True)
class Constants:
    """The integer macros and enumerators whose names match `pattern`."""

    pattern: str

    def generate(self, headers: Headers) -> Iterator[str]:
        yield _constants(self.values(headers), self.pattern)

    def values(self, headers: Headers) -> dict[str, int]:
        wanted = re.compile(self.pattern).fullmatch
        values = headers.evaluate(filter(wanted, headers.defines))
        for name, value in values.items():
            if value < 0 and "-" not in headers.defines[name]:
                values[name] = value & WORD_MASK  # a flag such as 1 << 31, which overflows C's int
        for members in headers.enums.values():
            values |= {name: value for name, value in members.items() if wanted(name)}
        return values


@dataclass(frozen=True)
class Names:
    """A dictionary `name` from the constants that match `pattern` to their names, for messages."""

    name: str
    pattern: str

    def generate(self, headers: Headers) -> Iterator[str]:
        names: dict[int, str] = {}
        for constant, value in Constants(self.pattern).values(headers).items():
            names.setdefault(value, constant)
        yield f"{self.name} = {{\n" + "".join(f'    {number(v)}: "{n}",\n' for v, n in names.items()) + "}\n"


@dataclass(frozen=True)
class Enumeration:
    """One enumeration's members, where they share no prefix."""

    name: str

    def generate(self, headers: Headers) -> Iterator[str]:
        members = headers.enums.get(self.name, {}).items()
        yield _constants({n: v for n, v in members if not n.startswith("Reserved")}, self.name)


@dataclass(frozen=True)
class Segments:
    """Where a block's register segments start, from the macros `prefix`0, `prefix`1 and so on."""

    prefix: str
    count: int

    def generate(self, headers: Headers) -> Iterator[str]:
        names = [f"{self.prefix}{index}" for index in range(self.count)]
        constants = _constants({name: headers.literal(name) for name in names}, self.prefix)
        yield f"{constants}SEGMENT_BASES = ({', '.join(names)},)\n"


@dataclass(frozen=True)
class Registers:
    """The registers that match `pattern`, from AMD's `_offset.h` and `_sh_mask.h` headers."""

    pattern: str

    def generate(self, headers: Headers) -> Iterator[str]:
        wanted = re.compile(self.pattern).fullmatch
        fields: dict[str, Fields] = defaultdict(dict)
        for macro in headers.defines:
            register, _, field = macro.removesuffix("_MASK").partition("__")
            if macro.endswith("_MASK") and field and wanted(register):
                fields[register][field] = place_of(headers.literal(macro))
        names = []
        first_with: dict[str, str] = {}  # a register, by its fields
        for macro in headers.defines:
            name = re.sub("^(reg|mm)", "", macro)
            if f"{macro}_BASE_IDX" in headers.defines and wanted(name):
                offset, segment = headers.literal(macro), headers.literal(f"{macro}_BASE_IDX")
                place = f"{number(offset)}, {segment}, "
                twin = first_with.setdefault(repr(fields[name]), name)
                if twin != name and len(fields[name]) > 2:  # the members of a series share one table
                    yield _wrapped(f'{name} = Register("{name}", {place}{twin}.places)') + "\n"
                else:
                    yield table(name, "Register", place, fields[name])
                names.append(name)
        if not names:
            raise AutogenError(f"no register matches {self.pattern}")
        yield "REGISTERS = (\n" + "".join(f"    {name},\n" for name in names) + ")\n"


@dataclass(frozen=True)
class EnumBits:
    """A word whose fields are the enumerators `name`_FIELD_SHIFT and `name`_FIELD_WIDTH."""

    name: str

    def generate(self, headers: Headers) -> Iterator[str]:
        values = {n: v for members in headers.enums.values() for n, v in members.items()}
        fields = {}
        for constant, shift in values.items():
            found = re.fullmatch(rf"{self.name}_(\w+)_SHIFT", constant)
            if found and "RESERVED" not in found[1]:
                fields[found[1]] = (shift, values[f"{self.name}_{found[1]}_WIDTH"])
        if not fields:
            raise AutogenError(f"no enumerator is a field of {self.name}")
        yield table(self.name, "BitFields", "", fields)
