"""Reads a cubin: its PTX, what its kernels need, and where its variables' addresses go.

NVIDIA does not document the format. Names and numbers are those that nvdisasm prints.
"""

from __future__ import annotations

import functools
import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from baregpu.core.image import MAX_IMAGE_BYTES
from baregpu.mockgpu.ptx.launch import RESERVED_SHARED_BYTES

MAGIC = b"\x7fELF\x02\x01"
HEADER = struct.Struct("<18xH20xQ10xHH2x")  # e_machine, e_shoff, e_shentsize and e_shnum
EM_CUDA = 190
PTX_SECTION = ".nv_debug_ptx_txt"
ABI_WITH_SHIFTED_SM = 8
STO_ENTRY = 0x10
SYMBOL = struct.Struct("<5xB18x")  # st_other, whose upper bits pyelftools does not keep apart
FIRST_SM_WITH_RESERVED_SHARED = 90
OLD_BARRIERS_SHIFT, OLD_BARRIERS_MASK = 20, 0x1F  # In a code section's flags, before EIATTR_NUM_BARRIERS

EIFMT_SVAL = 4
EIATTR_MAX_THREADS = 0x05
EIATTR_PARAM_CBANK = 0x0A
EIATTR_REQNTID = 0x10
EIATTR_MIN_STACK_SIZE = 0x12
EIATTR_KPARAM_INFO = 0x17
EIATTR_REGCOUNT = 0x2F
EIATTR_KPARAM_INFO_V2 = 0x45
EIATTR_NUM_BARRIERS = 0x4C
KPARAM_SIZE_SHIFT = 18
UNKNOWN_STACK_SIZE = 0xFFFFFFFF  # Of a recursive kernel

R_CUDA_64 = 0x02
R_CUDA_ABS32_LO_32 = 0x38
R_CUDA_ABS32_HI_32 = 0x39

_TABLE = re.compile(r"^[ \t.\w]*?\.[bu](8|64) +([\w$]+)[][\d ]*+= *+\{?([^;]*+);", re.MULTILINE)

Triple = tuple[int, int, int]


class BadCubin(Exception):
    """The bytes are no cubin, or a damaged one."""


class Section(NamedTuple):
    name: str
    offset: int
    """In the file."""
    size: int
    data: bytes | None
    """None if it starts as zeros, and takes no room in the file."""

    @property
    def bank(self) -> int | None:
        """The constant bank that it fills."""
        match = re.match(r"\.nv\.constant(\d+)", self.name)
        return int(match[1]) if match else None


class Variable(NamedTuple):
    """A .global or .const variable."""

    name: str
    section: Section
    offset: int
    size: int


class Relocation(NamedTuple):
    """The loader writes the address of `symbol`, plus `addend`, at `offset` in `section`."""

    section: Section
    offset: int
    kind: int
    symbol: str
    addend: int


class Parameter(NamedTuple):
    offset: int
    """From the first parameter."""
    size: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Kernel:
    name: str
    code: Section
    parameters: tuple[Parameter, ...]
    parameter_base: int
    """Where the first parameter lies in constant bank 0."""
    parameter_bytes: int
    registers: int
    barriers: int
    stack_bytes: int
    shared_bytes: int
    """All that a launch needs besides dynamic shared memory. It includes `reserved_shared_bytes`."""
    reserved_shared_bytes: int
    required_block: Triple | None
    max_block: Triple | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Cubin:
    sm: int
    """89 for sm_89."""
    ptx: str | None
    """None unless it was built with -lineinfo."""
    ptx_section: Section | None
    kernels: dict[str, Kernel]
    variables: dict[str, Variable]
    functions: dict[str, Variable]
    """The device functions that have code of their own, as with -G. Others are copied into each kernel."""
    relocations: tuple[Relocation, ...]
    """Those of code and data, without those of debugging information."""

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """Machine code runs on its own major version, from its minor one up (the CUDA programming guide)."""
        major, minor = divmod(self.sm, 10)
        return major == capability[0] and minor <= capability[1]

    def function_pointers(self, start: int) -> dict[str, int]:
        """What a pointer to each function holds, if the file lies at `start`. Only tables of them need to agree.

        Without -G, ptxas numbers the functions in its own way, and the numbers stand in the tables.
        """
        pointers = {name: start + code.section.offset + code.offset for name, code in self.functions.items()}
        for bits, name, values in _TABLE.findall(self.ptx or ""):
            if (table := self.variables.get(name)) and table.section.data:
                for index, value in enumerate(values.split(",") if re.search("[_$A-Za-z]", values) else ()):
                    symbol = re.fullmatch(r"\s*(?:0xFF\()?([_$A-Za-z][\w$]*)\)?\s*\}?\s*", value)
                    if symbol and symbol[1] not in self.variables:
                        held = table.section.data[table.offset + index * int(bits) // 8 :][:8]
                        pointers.setdefault(symbol[1], int.from_bytes(held, "little"))
        return pointers


def file_size(header: bytes) -> int:
    """How much `parse` needs of the cubin that starts with these HEADER.size bytes."""
    if len(header) < HEADER.size or not header.startswith(MAGIC):
        raise BadCubin("it is no 64-bit ELF file")
    machine, table, entry_bytes, entries = HEADER.unpack_from(header)
    size: int = table + entry_bytes * entries
    if machine != EM_CUDA:
        raise BadCubin(f"it is an ELF file for machine {machine}, and not for an NVIDIA GPU")
    if size > MAX_IMAGE_BYTES:
        raise BadCubin(f"its {size} bytes exceed the limit of {MAX_IMAGE_BYTES}")
    return size


def ptx_text(section: bytes) -> str:
    """The section ends each line with a zero byte."""
    return section.replace(b"\0", b"\n").decode(errors="replace")


@functools.lru_cache(maxsize=256)
def parse(data: bytes) -> Cubin:
    """Raises BadCubin. The same bytes give the same object."""
    if file_size(data) > len(data):
        raise BadCubin(f"it is cut short, at {len(data)} of {file_size(data)} bytes")
    try:
        return _Reader(data).cubin()
    except (ELFError, struct.error, LookupError, ValueError, AttributeError, OverflowError) as error:
        raise BadCubin(f"it is damaged: {error!r}") from None


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._file: Any = ELFFile(io.BytesIO(data))
        self._parts = list(self._file.iter_sections())
        self._sections = [_section(part, data) for part in self._parts]
        self._named = {section.name: section for section in self._sections}
        self._symbols = list(self._file.get_section_by_name(".symtab").iter_symbols())
        shifted = self._file["e_ident"]["EI_ABIVERSION"] >= ABI_WITH_SHIFTED_SM
        self._sm = self._file["e_flags"] >> 8 * shifted & 0xFF

    def cubin(self) -> Cubin:
        kernels, variables, functions = {}, {}, {}
        flags = SYMBOL.iter_unpack(self._named[".symtab"].data or b"")
        for index, (symbol, (other,)) in enumerate(zip(self._symbols, flags, strict=True)):
            if not isinstance(symbol["st_shndx"], int):
                continue
            section = self._sections[symbol["st_shndx"]]
            if symbol["st_info"]["type"] == "STT_FUNC":
                if other & STO_ENTRY:
                    kernels[symbol.name] = self._kernel(symbol.name, index, symbol["st_shndx"])
                elif section.name == f".text.{symbol.name}":
                    functions[symbol.name] = Variable(symbol.name, section, symbol["st_value"], symbol["st_size"])
            elif symbol["st_size"] and section.name.startswith((".nv.global", ".nv.constant")):
                variables[symbol.name] = Variable(symbol.name, section, symbol["st_value"], symbol["st_size"])
        text = next((section for section in self._sections if section.name.startswith(PTX_SECTION)), None)
        return Cubin(
            sm=self._sm,
            ptx=ptx_text(text.data) if text and text.data else None,
            ptx_section=text,
            kernels=kernels,
            variables=variables,
            functions=functions,
            relocations=tuple(self._relocations()),
        )

    def _kernel(self, name: str, symbol: int, code: int) -> Kernel:
        records = list(self._attributes(f".nv.info.{name}"))
        own = dict(records)
        totals = {
            attribute: int.from_bytes(value[4:8], "little")
            for attribute, value in self._attributes(".nv.info")
            if value[:4] == symbol.to_bytes(4, "little")
        }
        base, size = struct.unpack("<4xHH", own.get(EIATTR_PARAM_CBANK, bytes(8)))
        shared = self._named.get(f".nv.shared.{name}")
        shared_bytes = shared.size if shared else 0
        reserved = RESERVED_SHARED_BYTES if self._sm >= FIRST_SM_WITH_RESERVED_SHARED else 0
        old_barriers = self._parts[code]["sh_flags"] >> OLD_BARRIERS_SHIFT & OLD_BARRIERS_MASK
        stack_bytes = totals.get(EIATTR_MIN_STACK_SIZE, 0)
        return Kernel(
            name=name,
            code=self._sections[code],
            parameters=_parameters(records),
            parameter_base=base,
            parameter_bytes=size,
            registers=totals.get(EIATTR_REGCOUNT, 0),
            barriers=own[EIATTR_NUM_BARRIERS][0] if EIATTR_NUM_BARRIERS in own else old_barriers,
            stack_bytes=0 if stack_bytes == UNKNOWN_STACK_SIZE else stack_bytes,
            shared_bytes=shared_bytes,
            reserved_shared_bytes=reserved if shared_bytes >= reserved else 0,
            required_block=_triple(own.get(EIATTR_REQNTID)),
            max_block=_triple(own.get(EIATTR_MAX_THREADS)),
        )

    def _attributes(self, name: str) -> Iterator[tuple[int, bytes]]:
        data = (self._named[name].data if name in self._named else None) or b""
        position = 0
        while position < len(data):
            form, attribute, size = struct.unpack_from("<BBH", data, position)
            start, end = (position + 4, position + 4 + size) if form == EIFMT_SVAL else (position + 2, position + 4)
            yield attribute, data[start:end]
            position = end

    def _relocations(self) -> Iterator[Relocation]:
        for part in self._parts:
            if part["sh_type"] in ("SHT_REL", "SHT_RELA") and "debug" not in part.name:
                for entry in part.iter_relocations():
                    yield Relocation(
                        self._sections[part["sh_info"]],
                        entry["r_offset"],
                        entry["r_info_type"],
                        self._symbols[entry["r_info_sym"]].name,
                        entry["r_addend"] if entry.is_RELA() else 0,
                    )


def _section(part: Any, data: bytes) -> Section:
    offset, size = part["sh_offset"], part["sh_size"]
    if part["sh_type"] == "SHT_NOBITS":
        return Section(part.name, offset, size, None)
    return Section(part.name, offset, size, data[offset : offset + size])


def _parameters(records: list[tuple[int, bytes]]) -> tuple[Parameter, ...]:
    found = {}
    for attribute, value in records:
        if attribute in (EIATTR_KPARAM_INFO, EIATTR_KPARAM_INFO_V2):
            ordinal, offset, word = struct.unpack("<4xHHI", value)
            size = word >> KPARAM_SIZE_SHIFT if attribute == EIATTR_KPARAM_INFO else word & 0xFFFF
            found[ordinal] = Parameter(offset, size)
    return tuple(found[ordinal] for ordinal in sorted(found))


def _triple(value: bytes | None) -> Triple | None:
    return struct.unpack("<3I", value) if value else None
