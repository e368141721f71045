"""Checks a host object file before LLVM's linker sees it: the linker trusts its input, and aborts or crashes."""

import io
import platform
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

MACHINES = {"x86_64": "EM_X86_64", "aarch64": "EM_AARCH64"}
MAX_SECTIONS = 256
SECTION_HEADER_BYTES = 64
MAX_ALIGNMENT = 4096
MAX_ZEROED_BYTES = 1 << 28
SECTION_TYPES = ("SHT_PROGBITS", "SHT_NOBITS", "SHT_SYMTAB", "SHT_STRTAB", "SHT_RELA")
SYMBOL_TYPES = ("STT_NOTYPE", "STT_OBJECT", "STT_FUNC", "STT_SECTION", "STT_FILE")
UNWIND_TYPE = "SHT_AMD64_UNWIND"
WIDE_RELOCATIONS = {1, 24, 25, 27, 28, 29, 31, 257, 260}
"""Those that patch 8 bytes, on x86-64 and (from 257) on AArch64. The others patch at most 4."""


def read_object(image: bytes) -> ELFFile:
    """Raises ValueError unless the file's tables are consistent. Damage to the code itself cannot be seen."""
    try:
        elf = ELFFile(io.BytesIO(image))
        _require(elf.elfclass == 64 and elf.little_endian and elf["e_type"] == "ET_REL", "not a 64-bit object file")
        _require(elf["e_machine"] == MACHINES.get(platform.machine()), "it is for another processor")
        _require(0 < elf["e_shstrndx"] < elf["e_shnum"] <= MAX_SECTIONS, "a bad number of sections")
        _require(elf["e_shentsize"] == SECTION_HEADER_BYTES, "a bad size of section headers")
        sections = list(elf.iter_sections())
        _require(not any(value for key, value in sections[0].header.items() if key != "sh_type"), "a bad null section")
        _require(sections[0]["sh_type"] == "SHT_NULL", "a bad null section")
        for section in sections[1:]:
            _check_section(section, len(image))
            _check_name(section["sh_name"], sections[elf["e_shstrndx"]])
        tables = [section for section in sections if section["sh_type"] == "SHT_SYMTAB"]
        _require(len(tables) == 1, "it needs one symbol table")
        symbols = list(tables[0].iter_symbols())
        for symbol in symbols[1:]:
            _check_symbol(symbol, sections)
            _check_name(symbol["st_name"], sections[tables[0]["sh_link"]])
        for section in sections:
            if section["sh_type"] == "SHT_RELA":
                _check_relocations(section, sections[section["sh_info"]], len(symbols))
    except (ELFError, LookupError, OverflowError, AttributeError, AssertionError, RecursionError) as error:
        raise ValueError(f"it is damaged ({error})") from None
    return elf


def _check_section(section: Any, file_bytes: int) -> None:
    kind, alignment = section["sh_type"], section["sh_addralign"]
    _require(kind in (*SECTION_TYPES, UNWIND_TYPE), f"a section of type {kind}")
    _require(alignment.bit_count() == 1 and alignment <= MAX_ALIGNMENT, "a section's alignment is bad")
    _require(not section["sh_flags"] & SH_FLAGS.SHF_COMPRESSED, "a section is compressed")
    _require(section["sh_addr"] == 0, "a section has an address")
    room = MAX_ZEROED_BYTES if kind == "SHT_NOBITS" else file_bytes - section["sh_offset"]
    _require(section["sh_size"] <= room, "a section reaches past the end of the file")


def _check_name(offset: int, table: Any) -> None:
    _require(table["sh_type"] == "SHT_STRTAB" and offset < table["sh_size"], "a name is outside its table")
    _require(table.data().endswith(b"\0"), "a table of names has no end")


def _check_symbol(symbol: Any, sections: list[Any]) -> None:
    index, info = symbol["st_shndx"], symbol["st_info"]
    _require(info["type"] in SYMBOL_TYPES and info["bind"] in ("STB_LOCAL", "STB_GLOBAL"), "a symbol of an odd kind")
    _require(info["bind"] == "STB_LOCAL" or bool(symbol.name), "a symbol lacks a name")
    if index == "SHN_UNDEF":
        _require(info["bind"] == "STB_GLOBAL", "a local symbol is undefined")
    elif index != "SHN_ABS" or info["type"] != "STT_FILE":
        _require(isinstance(index, int) and index < len(sections), "a symbol has no section")
        _require(bool(sections[index]["sh_flags"] & SH_FLAGS.SHF_ALLOC), "a symbol's section is not loaded")
        _require(
            symbol["st_value"] + symbol["st_size"] <= sections[index]["sh_size"], "a symbol is outside its section"
        )


def _check_relocations(table: Any, target: Any, symbols: int) -> None:
    _require(target["sh_type"] in ("SHT_PROGBITS", UNWIND_TYPE), "relocations for a section without content")
    for relocation in table.iter_relocations():
        width = 8 if relocation["r_info_type"] in WIDE_RELOCATIONS else 4
        _require(relocation["r_offset"] + width <= target["sh_size"], "a relocation is outside its section")
        _require(0 < relocation["r_info_sym"] < symbols, "a relocation has no symbol")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
