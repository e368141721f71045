"""Finds the PTX behind a program address, in the memory that the driver uploaded.

A driver may upload a whole cubin, or only its sections, one after another. Either way the PTX lies before the machine
code, in the same allocation. The first also tells what the kernel needs.
"""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from typing import NamedTuple

from baregpu.core.image import MAX_IMAGE_BYTES
from baregpu.core.units import KIB
from baregpu.mockgpu.memory import Access, AddressSpace, MemoryFault
from baregpu.mockgpu.nv import cubin
from baregpu.mockgpu.nv.card import Card
from baregpu.mockgpu.nv.cubin import BadCubin, Cubin, Kernel
from baregpu.mockgpu.nv.failures import LaunchError
from baregpu.mockgpu.pci.tlb import Tlb

CODE_ALIGNMENT = 128
FIRST_SEARCH_BYTES = 32 * KIB
POINTER_BYTES = 8
IMMEDIATE_OFFSET = 4  # Of the 32 bits that an instruction holds of an address
CONSTANT_BANK, ADDRESS_BANK = 3, 4  # Where ptxas puts .const variables, and the addresses of .global ones
NO_PTX = "has no PTX, and the mock does not run machine code: build it with -lineinfo"

_PTX_START = re.compile(rb"\.version \d+\.\d+\s*\0[\0\s]*\.target ")
_PTX_MODULE = re.compile(rb"[\0\t\r -~]*\0\}\s*\0")
_ENTRY = re.compile(r"\.entry\s+([\w$]+)")
_FUNCTION = re.compile(r"\.(?:entry|func)\b")
_VARIABLE = re.compile(r"^(?:\.visible |\.weak )?\.(global|const)\s[^=;]*?([\w$]+)\s*(?:\[\d*\]\s*)*[=;]", re.MULTILINE)


class Place(NamedTuple):
    """Where a variable is: `offset` bytes after an address that the driver chose."""

    name: str
    offset: int
    bank: int | None = None
    """That address is this constant bank's."""
    slot: int | None = None
    """Or else the bank holds it, at this offset."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Program:
    name: str
    ptx: str
    kernel: Kernel | None
    """None if only sections were uploaded."""
    variables: tuple[Place, ...]
    code: bytes
    text_address: int
    text: bytes
    """With `code`, what memory held. It shows when another program has taken this one's place."""
    has_generic_shared: bool
    has_generic_local: bool

    def is_at(self, address: int, space: AddressSpace, *, code_only: bool) -> bool:
        try:
            same_code = space.read(address, len(self.code)) == self.code
            return same_code and (code_only or space.read(self.text_address, len(self.text)) == self.text)
        except MemoryFault:
            return False


def find_program(address: int, space: AddressSpace, card: Card) -> Program:
    if address % CODE_ALIGNMENT:
        raise LaunchError(f"the program at {address:#x} is not aligned to {CODE_ALIGNMENT} bytes, as its section asks")
    lowest = _mapped_from(address, space)
    start, step, before = address, FIRST_SEARCH_BYTES, b""
    while start > lowest:
        size = min(step, start - lowest)
        start, step = start - size, 4 * step
        before = space.read(start, size) + before
        end = size + len(cubin.MAGIC) - 1
        while (end := before.rfind(cubin.MAGIC, 0, end)) >= 0:
            if file := _cubin_around(address, start + end, space):
                return _from_cubin(file, start + end, address, space, card)
    return _from_sections(before, start, address, space)


def _mapped_from(address: int, space: AddressSpace) -> int:
    """Where the program's buffer may start. Through page tables, one buffer can be many mappings."""
    start, lowest = space.find(address, Access.READ).start, max(address - MAX_IMAGE_BYTES, 0)
    with contextlib.suppress(MemoryFault):
        while start > lowest and isinstance(space, Tlb):
            start = space.find(start - 1, Access.READ).start
    return max(start, lowest)


def _cubin_around(address: int, start: int, space: AddressSpace) -> Cubin | None:
    try:
        size = cubin.file_size(space.read(start, cubin.HEADER.size))
        return cubin.parse(space.read(start, size)) if address < start + size else None
    except (BadCubin, MemoryFault):
        return None  # Data that looks like a header, or what is left of an older file.


def _from_cubin(file: Cubin, start: int, address: int, space: AddressSpace, card: Card) -> Program:
    kernel = next((kernel for kernel in file.kernels.values() if start + kernel.code.offset == address), None)
    if kernel is None:
        raise LaunchError(f"no kernel starts at {address:#x}, {address - start:#x} bytes into its cubin")
    if not file.runs_on(card.compute_capability):
        raise LaunchError(f"the machine code of kernel {kernel.name!r} is for sm_{file.sm}, not for {card.chip.name}")
    if not (file.ptx and file.ptx_section):
        raise LaunchError(f"the cubin of kernel {kernel.name!r} {NO_PTX}")
    text = file.ptx_section
    places = _places(file, kernel, start)
    return _program(
        kernel.name, file.ptx, kernel, places, kernel.code.data or b"", start + text.offset, text.data or b""
    )


def _places(file: Cubin, kernel: Kernel, start: int) -> tuple[Place, ...]:
    """`file` was read from GPU memory, so its code holds the addresses that the driver relocated into it."""
    places: dict[str, Place] = {}
    halves: dict[tuple[str, int], dict[int, int]] = {}
    for section, offset, kind, symbol, addend in sorted(
        file.relocations, key=lambda entry: entry.section == kernel.code
    ):
        if symbol not in file.variables:
            continue
        if kind == cubin.R_CUDA_64 and section.bank == ADDRESS_BANK:
            places[symbol] = Place(symbol, -addend, ADDRESS_BANK, offset)
        elif kind in (cubin.R_CUDA_ABS32_LO_32, cubin.R_CUDA_ABS32_HI_32) and section.data:
            parts = halves.setdefault((symbol, addend), {})
            parts[kind] = int.from_bytes(section.data[offset + IMMEDIATE_OFFSET : offset + POINTER_BYTES], "little")
            if len(parts) == 2:
                address = parts[cubin.R_CUDA_ABS32_HI_32] << 32 | parts[cubin.R_CUDA_ABS32_LO_32]
                places[symbol] = Place(symbol, address - addend)
    # The PTX may name a variable that the machine code has no use for. It lies among its neighbours.
    anchors = {file.variables[name].section.name: place for name, place in places.items()}
    for name, section, offset, _ in file.variables.values():
        if section.bank is not None:
            places[name] = Place(name, offset, section.bank)
        elif name not in places and (anchor := anchors.get(section.name)):
            places[name] = anchor._replace(
                name=name, offset=anchor.offset + offset - file.variables[anchor.name].offset
            )
        elif name not in places and section.data:
            places[name] = Place(name, start + section.offset + offset)
    return (*places.values(), *(Place(*pointer) for pointer in file.function_pointers(start).items()))


def _from_sections(before: bytes, start: int, address: int, space: AddressSpace) -> Program:
    starts = [match.start() for match in _PTX_START.finditer(before)]
    if not starts or not (module := _PTX_MODULE.match(before, starts[-1])):
        raise LaunchError(f"the program at {address:#x} {NO_PTX}")
    ptx = cubin.ptx_text(module[0])
    entries = _ENTRY.findall(ptx)
    if len(entries) != 1:
        raise LaunchError(f"without the cubin's headers, the mock cannot tell which of {entries} is at {address:#x}")
    declared = _VARIABLE.findall(ptx)
    # ptxas lists the addresses in the order of the declarations. How it lays out several constants is unknown.
    names = [name for kind, name in declared if kind == "global"]
    places = [Place(name, 0, ADDRESS_BANK, index * POINTER_BYTES) for index, name in enumerate(names)]
    constants = [Place(name, 0, CONSTANT_BANK) for kind, name in declared if kind == "const"]
    places += constants if len(constants) == 1 else []
    code = space.read(address, CODE_ALIGNMENT)
    return _program(entries[0], ptx, None, tuple(places), code, start + module.start(), module[0])


def _program(
    name: str, ptx: str, kernel: Kernel | None, variables: tuple[Place, ...], code: bytes, address: int, text: bytes
) -> Program:
    body = next((part for part in _FUNCTION.split(ptx) if re.match(rf"\s+{re.escape(name)}(?![\w$])", part)), "")
    return Program(
        name=name,
        ptx=ptx,
        kernel=kernel,
        variables=variables,
        code=code,
        text_address=address,
        text=text,
        has_generic_shared="cvta.shared" in body,
        has_generic_local="cvta.local" in body and (kernel is None or kernel.stack_bytes > 0),
    )
