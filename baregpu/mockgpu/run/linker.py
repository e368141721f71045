"""Links one object file of LLVM's into a shared library (the ELF gABI, and the x86-64 and AArch64 psABIs)."""

import io
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from elftools.elf import enums
from elftools.elf.constants import P_FLAGS, SH_FLAGS
from elftools.elf.elffile import ELFFile

from baregpu.core.elf import DYNAMIC, HEADER, MAGIC, RELOCATION, SEGMENT, SYMBOL
from baregpu.core.units import align_up

SEGMENTS = 4
GLOBAL_FUNCTION = 0x12
WORD_BYTES = 8
STUB_BYTES = 8
X86_64_JUMP_THROUGH = b"\xff\x25"  # jmp *offset(%rip)
AARCH64_LOAD_X16, AARCH64_BRANCH_X16 = 0x58000010, 0xD61F0200
AARCH64_ACCESS_SHIFTS = {"ADD": 0, "LDST8": 0, "LDST16": 1, "LDST32": 2, "LDST64": 3, "LDST128": 4}


def link(
    code: bytes, *, data: Mapping[str, bytes], export_prefix: str, initialiser: str, needed: Sequence[str]
) -> bytes:
    """`data` defines some undefined symbols, and the others are functions from `needed`.

    Symbols that start with `export_prefix` are exported without it. The library's own uses of them stay inside it.
    """
    return _Linker(ELFFile(io.BytesIO(code)), data).link(export_prefix, initialiser, needed)


class _Linker:
    """Addresses equal file offsets. Code and constants come first, then all that is writable."""

    def __init__(self, elf: Any, data: Mapping[str, bytes]) -> None:
        self._arm = elf["e_machine"] == "EM_AARCH64"
        self._machine: int = enums.ENUM_E_MACHINE[elf["e_machine"]]
        self._page = 1 << (16 if self._arm else 12)
        kinds = enums.ENUM_RELOC_TYPE_AARCH64 if self._arm else enums.ENUM_RELOC_TYPE_x64
        self._kind_names = {number: name.split("_", 2 if self._arm else 3)[-1] for name, number in kinds.items()}
        self._kinds = {name: number for number, name in self._kind_names.items()}
        self._sections = list(elf.iter_sections())
        self._symbols = list(elf.get_section_by_name(".symtab").iter_symbols())
        self._image = bytearray(HEADER.size + SEGMENTS * SEGMENT.size)
        self._dynamic_relocations = bytearray()

        undefined = [symbol.name for symbol in self._symbols[1:] if symbol["st_shndx"] == "SHN_UNDEF"]
        self._imports = [name for name in undefined if name not in data]
        self._starts = self._place_sections(writable=False)
        self._undefined = {name: self._place(content) for name, content in data.items()}
        self._undefined |= {name: self._place(bytes(STUB_BYTES)) for name in self._imports}
        self._code_end = len(self._image)
        self._data_start = self._place(b"", self._page)
        self._starts |= self._place_sections(writable=True)
        self._slots: dict[int, int] = {}

    def link(self, export_prefix: str, initialiser: str, needed: Sequence[str]) -> bytes:
        for number, name in enumerate(self._imports, start=1):
            self._write_stub(self._undefined[name], self._place(bytes(WORD_BYTES)), number)
        for section in self._sections:
            if section["sh_type"] == "SHT_RELA" and section["sh_info"] in self._starts:
                for entry in section.iter_relocations():
                    place = self._starts[section["sh_info"]] + entry["r_offset"]
                    target = self._address(self._symbols[entry["r_info_sym"]])
                    self._relocate(self._kind_names[entry["r_info_type"]], place, target, entry["r_addend"])
        exports = {
            symbol.name.removeprefix(export_prefix): self._address(symbol)
            for symbol in self._symbols
            if symbol.name.startswith(export_prefix)
        }
        start = next(self._address(symbol) for symbol in self._symbols if symbol.name == initialiser)
        self._write_headers(self._place_dynamic_section(exports, start, needed))
        return bytes(self._image)

    def _place(self, content: bytes, alignment: int = WORD_BYTES) -> int:
        start = align_up(len(self._image), alignment)
        self._image += bytes(start - len(self._image)) + content
        return start

    def _place_sections(self, *, writable: bool) -> dict[int, int]:
        return {
            index: self._place(section.data(), max(section["sh_addralign"], 1))
            for index, section in enumerate(self._sections)
            if section["sh_flags"] & SH_FLAGS.SHF_ALLOC
            and bool(section["sh_flags"] & SH_FLAGS.SHF_WRITE) == writable
            and section.name != ".eh_frame"
        }

    def _address(self, symbol: Any) -> int:
        if symbol["st_shndx"] == "SHN_UNDEF":
            return self._undefined[symbol.name]
        return int(self._starts[symbol["st_shndx"]] + symbol["st_value"])

    def _write_stub(self, stub: int, slot: int, symbol_number: int) -> None:
        self._dynamic_relocations += RELOCATION.pack(slot, symbol_number << 32 | self._kinds["GLOB_DAT"], 0)
        if self._arm:
            struct.pack_into("<II", self._image, stub, AARCH64_LOAD_X16 | (slot - stub) // 4 << 5, AARCH64_BRANCH_X16)
        else:
            struct.pack_into("<2si", self._image, stub, X86_64_JUMP_THROUGH, slot - stub - struct.calcsize("<2si"))

    def _point(self, place: int, target: int) -> None:
        self._dynamic_relocations += RELOCATION.pack(place, self._kinds["RELATIVE"], target)

    def _slot(self, target: int) -> int:
        """Its entry in the global offset table."""
        if target not in self._slots:
            self._slots[target] = self._place(bytes(WORD_BYTES))
            self._point(self._slots[target], target)
        return self._slots[target]

    def _relocate(self, kind: str, place: int, target: int, addend: int) -> None:
        value = (self._slot(target) if "GOT" in kind else target) + addend
        match kind:
            case "64" | "ABS64":
                self._point(place, value)
            case "PC32" | "PLT32" | "GOTPCREL" | "GOTPCRELX" | "REX_GOTPCRELX" | "PREL32":
                struct.pack_into("<i", self._image, place, value - place)
            case "CALL26" | "JUMP26":
                self._set_bits(place, 0, 26, value - place >> 2)
            case "ADR_PREL_PG_HI21" | "ADR_GOT_PAGE":
                pages = (value >> 12) - (place >> 12)
                self._set_bits(place, 29, 2, pages)
                self._set_bits(place, 5, 19, pages >> 2)
            case "LD64_GOT_LO12_NC":
                self._set_bits(place, 10, 12, (value & 0xFFF) >> 3)
            case _ if kind.endswith("_ABS_LO12_NC"):
                self._set_bits(place, 10, 12, (value & 0xFFF) >> AARCH64_ACCESS_SHIFTS[kind.partition("_")[0]])
            case _:
                raise NotImplementedError(f"the relocation {kind}")

    def _set_bits(self, place: int, shift: int, width: int, value: int) -> None:
        (word,) = struct.unpack_from("<I", self._image, place)
        struct.pack_into("<I", self._image, place, word | (value & (1 << width) - 1) << shift)

    def _place_dynamic_section(self, exports: Mapping[str, int], start: int, needed: Sequence[str]) -> range:
        strings, offsets = bytearray(1), {}
        for name in (*needed, *self._imports, *exports):
            offsets[name] = len(strings)
            strings += name.encode() + b"\0"
        symbols = [bytes(SYMBOL.size)]
        symbols += [SYMBOL.pack(offsets[name], GLOBAL_FUNCTION, 0, 0, 0, 0) for name in self._imports]
        symbols += [SYMBOL.pack(offsets[name], GLOBAL_FUNCTION, 0, 1, at, 0) for name, at in exports.items()]
        entries = [("DT_NEEDED", offsets[name]) for name in needed] + [
            ("DT_INIT", start),
            ("DT_HASH", self._place(_hash_table(list(exports), 1 + len(self._imports)))),
            ("DT_STRTAB", self._place(bytes(strings))),
            ("DT_STRSZ", len(strings)),
            ("DT_SYMTAB", self._place(b"".join(symbols))),
            ("DT_SYMENT", SYMBOL.size),
            ("DT_RELA", self._place(bytes(self._dynamic_relocations))),
            ("DT_RELASZ", len(self._dynamic_relocations)),
            ("DT_RELAENT", RELOCATION.size),
            ("DT_NULL", 0),
        ]
        section = self._place(b"".join(DYNAMIC.pack(enums.ENUM_D_TAG[tag], value) for tag, value in entries))
        return range(section, len(self._image))

    def _write_headers(self, dynamic: range) -> None:
        read_write = P_FLAGS.PF_R | P_FLAGS.PF_W
        segments = (
            ("PT_LOAD", P_FLAGS.PF_R | P_FLAGS.PF_X, range(self._code_end), self._page),
            ("PT_LOAD", read_write, range(self._data_start, len(self._image)), self._page),
            ("PT_DYNAMIC", read_write, dynamic, WORD_BYTES),
            ("PT_GNU_STACK", read_write, range(0), 0),  # or the stack would become executable
        )
        sizes = (HEADER.size, SEGMENT.size, len(segments), 0, 0, 0)
        kind = enums.ENUM_E_TYPE["ET_DYN"]
        headers = HEADER.pack(MAGIC, kind, self._machine, 1, 0, HEADER.size, 0, 0, *sizes)
        for name, flags, span, alignment in segments:
            places = (span.start, span.start, span.start, len(span), len(span))
            headers += SEGMENT.pack(enums.ENUM_P_TYPE_BASE[name], flags, *places, alignment)
        self._image[: len(headers)] = headers


def _hash_table(names: Sequence[str], first_number: int) -> bytes:
    """Every lookup of every symbol passes through it, so it has many empty buckets."""
    buckets, chains = [0] * (8 * len(names) + 1), [0] * first_number
    for number, name in enumerate(names, start=first_number):
        value = 0
        for byte in name.encode():
            value = (value << 4) + byte
            value = (value ^ value >> 24 & 0xF0) & 0x0FFFFFFF
        chains.append(buckets[value % len(buckets)])
        buckets[value % len(buckets)] = number
    words = [len(buckets), len(chains), *buckets, *chains]
    return struct.pack(f"<{len(words)}I", *words)
