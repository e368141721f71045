"""A cubin in VRAM: the whole file, so that a debugger finds it there, and behind it what must be moved."""

import re
from typing import NamedTuple

from baregpu.core.errors import CompileError
from baregpu.core.image import MAX_IMAGE_BYTES
from baregpu.core.units import KIB, align_up, format_bytes
from baregpu.drivers.nv.cubin import Cubin, Relocation, Section, damaged
from baregpu.hcq.allocator import ALIGNMENT
from baregpu.hcq.device import Device

CODE_ALIGNMENT = 128
BANK_ALIGNMENT = 256
MAX_BANK_BYTES = 64 * KIB
MAX_ALIGNMENT = 64 * KIB
BANKS = 8
PREFETCH_BYTES = 4 * KIB
"""Instruction fetch runs ahead of the last instruction, and faults if that memory is unmapped."""
BANK_NAME = re.compile(r"\.nv\.constant(\d{1,2})(?:\.(.+))?")
VARIABLES = (".nv.global", ".nv.global.init")
FAILED_ASSERTION = "__assertfail"
"""It never returns. Nothing is mapped at address 0, so a call there ends the kernel with a fault."""


class Bits(NamedTuple):
    """`width` bits of an address, from its bit `first` on, go to bit `shift` of the place."""

    first: int
    width: int
    shift: int


RELOCATION_KINDS = {
    2: (Bits(0, 64, 0),),  # R_CUDA_64
    4: (Bits(0, 64, 0),),  # R_CUDA_G64
    56: (Bits(0, 32, 32),),  # R_CUDA_ABS32_LO_32
    57: (Bits(32, 32, 32),),  # R_CUDA_ABS32_HI_32
    58: (Bits(2, 47, 34),),  # R_CUDA_ABS47_34
    75: (Bits(2, 8, 16), Bits(10, 47, 34)),  # R_CUDA_ABS55_16_34
    114: (Bits(2, 8, 16), Bits(10, 48, 34)),  # R_CUDA_ABS56_16_34
}


class Bank(NamedTuple):
    address: int
    size: int


class Program:
    def __init__(self, device: Device, cubin: Cubin) -> None:
        self.cubin = cubin
        memory = bytearray(cubin.image)
        self._starts = {section: start for section in cubin.sections if (start := _place(cubin, section, memory))}
        alignment = max([ALIGNMENT, *(section.alignment for section in self._starts)])
        memory += bytes(PREFETCH_BYTES)
        self.buffer = device.alloc(alignment - ALIGNMENT + len(memory), name="code")
        self._base = align_up(self.buffer.address, alignment)
        for relocation in cubin.relocations:
            self._relocate(relocation, memory)
        # Every submission starts by invalidating the instruction and constant caches.
        self.buffer[self._base - self.buffer.address :].write(memory)

    def address_of(self, section: Section) -> int:
        return self._base + self._starts[section]

    def banks(self, kernel: str) -> dict[int, Bank]:
        """The constant banks that a kernel reads, apart from bank 0, which each launch brings."""
        return {
            int(match[1]): Bank(self.address_of(section), section.size)
            for section in self._starts
            if (match := BANK_NAME.fullmatch(section.name)) and match[2] in (None, kernel)
        }

    def _relocate(self, relocation: Relocation, memory: bytearray) -> None:
        sections, symbol = self.cubin.sections, relocation.symbol
        if relocation.section >= len(sections) or sections[relocation.section] not in self._starts:
            return
        if symbol.section is not None and sections[symbol.section] in self._starts:
            target = self.address_of(sections[symbol.section]) + symbol.value
        elif symbol.name == FAILED_ASSERTION:
            target = 0
        else:
            raise CompileError(f"the cubin needs {symbol.name[:80]!r}, which only libcuda provides; run it on cuda:0")
        if relocation.kind not in RELOCATION_KINDS:
            raise CompileError(f"the cubin has a relocation of type {relocation.kind}; run it on cuda:0")
        parts, section = RELOCATION_KINDS[relocation.kind], sections[relocation.section]
        size = align_up(parts[-1].shift + parts[-1].width, 64) // 8
        if relocation.offset + size > section.size:
            raise damaged("a relocation lies outside its section")
        start = self._starts[section] + relocation.offset
        word = int.from_bytes(memory[start : start + size], "little")
        addend = relocation.addend
        if addend is None:
            addend = sum((word >> part.shift) % (1 << part.width) << part.first for part in parts)
        address = target + addend
        for first, width, shift in parts:
            mask = (1 << width) - 1
            word = word & ~(mask << shift) | (address >> first & mask) << shift
        memory[start : start + size] = word.to_bytes(size, "little")


def _place(cubin: Cubin, section: Section, memory: bytearray) -> int | None:
    """Where a section is in `memory`, if the GPU needs it. Code stays where the file has it."""
    bank = BANK_NAME.fullmatch(section.name)
    if section.name.startswith(".text.") and section.kind == "SHT_PROGBITS":
        if section.offset % CODE_ALIGNMENT or not section.offset or section.alignment > MAX_ALIGNMENT:
            raise damaged("its code is not aligned")
        return section.offset
    if not section.size or not (section.name in VARIABLES or (bank and int(bank[1]))):
        return None
    if bank and (int(bank[1]) >= BANKS or section.size > MAX_BANK_BYTES):
        raise damaged(f"{section.name[:80]!r} is not one of {BANKS} banks of {format_bytes(MAX_BANK_BYTES)}")
    if section.alignment > MAX_ALIGNMENT or section.alignment.bit_count() > 1:
        raise damaged(f"a section is aligned to {section.alignment} bytes")
    start = align_up(len(memory), max(section.alignment, BANK_ALIGNMENT))
    if start + section.size > MAX_IMAGE_BYTES:
        raise CompileError(f"a cubin may take at most {format_bytes(MAX_IMAGE_BYTES)} once it is loaded")
    content = b"" if section.kind == "SHT_NOBITS" else cubin.content(section)
    memory += bytes(start - len(memory)) + content.ljust(section.size, b"\0")
    return start
