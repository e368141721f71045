"""AMD code objects, relocatable or linked, as one block of memory (LLVM's AMDGPUUsage)."""

import io
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from baregpu.autogen import amdgpu_elf as elf
from baregpu.core.errors import CompileError
from baregpu.core.image import MAX_IMAGE_BYTES
from baregpu.core.units import KIB, align_up, format_bytes
from baregpu.drivers.am import bundle
from baregpu.drivers.am.generation import Generation

MAX_SECTIONS = 1 << 14
MAX_ALIGNMENT = 64 * KIB
CODE_ALIGNMENT = 256
GOT_ENTRY_BYTES = 8
IDENTIFICATION = struct.Struct("<4sBBxBB9xH28xI")
"""Magic, class, byte order, OS ABI and its version, machine, and flags."""
ELF64_LITTLE_ENDIAN = (2, 1)
MACHINE_PREFIX = "EF_AMDGPU_MACH_AMDGCN_"


class RelocationKind(NamedTuple):
    width: int
    shift: int = 0
    relative: bool = False
    through_got: bool = False


RELOCATION_KINDS = {
    elf.R_AMDGPU_ABS32_LO: RelocationKind(4),
    elf.R_AMDGPU_ABS32_HI: RelocationKind(4, shift=32),
    elf.R_AMDGPU_ABS64: RelocationKind(8),
    elf.R_AMDGPU_RELATIVE64: RelocationKind(8),
    elf.R_AMDGPU_REL32: RelocationKind(4, relative=True),
    elf.R_AMDGPU_REL64: RelocationKind(8, relative=True),
    elf.R_AMDGPU_REL32_LO: RelocationKind(4, relative=True),
    elf.R_AMDGPU_REL32_HI: RelocationKind(4, shift=32, relative=True),
    elf.R_AMDGPU_GOTPCREL: RelocationKind(4, relative=True, through_got=True),
    elf.R_AMDGPU_GOTPCREL32_LO: RelocationKind(4, relative=True, through_got=True),
    elf.R_AMDGPU_GOTPCREL32_HI: RelocationKind(4, shift=32, relative=True, through_got=True),
}


def damaged(reason: object) -> CompileError:
    return CompileError(f"the code object is truncated or damaged: {' '.join(str(reason).split())[:200]}")


class CodeObject:
    """All offsets are into `memory`, which lacks only the absolute addresses that `placed_at` adds."""

    def __init__(self, image: bytes, generation: Generation) -> None:
        image = _choose_member(image, generation)
        self.memory = bytearray()
        self.alignment = CODE_ALIGNMENT
        self.symbols: dict[str, int] = {}
        self.code_ranges: list[range] = []
        self.metadata_notes: list[bytes] = []
        self._absolute: list[tuple[int, RelocationKind, int]] = []
        self._got: dict[int, int] = {}
        try:
            self._read(image)
        except CompileError:
            raise
        except Exception as error:  # pyelftools meets a damaged file with all sorts of them
            raise damaged(f"{type(error).__name__}: {error}") from None

    def placed_at(self, base: int) -> bytearray:
        memory = self.memory.copy()
        for offset, kind, target in self._absolute:
            _store(memory, offset, kind, base + target)
        return memory

    def _read(self, image: bytes) -> None:
        file = ELFFile(io.BytesIO(image))
        if file["e_type"] not in ("ET_REL", "ET_DYN"):
            raise damaged("it is neither a relocatable nor a shared object")
        if not 0 < file.num_sections() <= MAX_SECTIONS:
            raise damaged(f"it must have 1 to {MAX_SECTIONS} sections")
        if file["e_shoff"] + file.num_sections() * file["e_shentsize"] > len(image):
            raise damaged("its section headers lie beyond its end")
        sections = list(file.iter_sections())
        if sum(section["sh_size"] for section in sections if section["sh_type"] != "SHT_NOBITS") > len(image):
            raise damaged("its sections are larger than the file")
        linked = file["e_type"] == "ET_DYN"
        starts = {
            index: self._place(section, image, linked)
            for index, section in enumerate(sections)
            if section["sh_flags"] & SH_FLAGS.SHF_ALLOC
        }

        def offset_of(symbol: Any) -> int:
            if symbol["st_shndx"] not in starts:
                raise CompileError(f"the code object needs the symbol {symbol.name[:80]!r}, but does not define it")
            return int(symbol["st_value"] + (0 if linked else starts[symbol["st_shndx"]]))

        for section in sections:
            if section["sh_type"] == "SHT_NOTE":
                self.metadata_notes += [
                    note["n_descdata"]
                    for note in section.iter_notes()
                    if note["n_name"] == "AMDGPU" and note["n_type"] == elf.NT_AMDGPU_METADATA
                ]
            elif section["sh_type"] in ("SHT_SYMTAB", "SHT_DYNSYM"):
                self.symbols |= {s.name: offset_of(s) for s in section.iter_symbols() if s["st_shndx"] in starts}
            elif section["sh_type"] in ("SHT_REL", "SHT_RELA"):
                # The others are for debug information, or were applied by the linker.
                needed = section["sh_flags"] & SH_FLAGS.SHF_ALLOC if linked else section["sh_info"] in starts
                if needed:
                    start = 0 if linked else starts[section["sh_info"]]
                    self._relocate(section, start, sections[section["sh_link"]], offset_of)

    def _place(self, section: Any, image: bytes, linked: bool) -> int:
        size, alignment = section["sh_size"], max(section["sh_addralign"], 1)
        if alignment > MAX_ALIGNMENT or alignment.bit_count() != 1:
            raise damaged(f"a section is aligned to {alignment} bytes")
        self.alignment = max(self.alignment, alignment)
        start: int = section["sh_addr"] if linked else align_up(len(self.memory), alignment)
        if start + size > MAX_IMAGE_BYTES:
            raise CompileError(f"a code object may take at most {format_bytes(MAX_IMAGE_BYTES)} once it is loaded")
        self.memory += bytes(max(start + size - len(self.memory), 0))
        if section["sh_type"] != "SHT_NOBITS":
            if section["sh_offset"] + size > len(image):
                raise damaged("a section lies beyond its end")
            self.memory[start : start + size] = image[section["sh_offset"] : section["sh_offset"] + size]
        if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR:
            self.code_ranges.append(range(start, start + size))
        return start

    def _relocate(self, section: Any, start: int, symbols: Any, offset_of: Callable[[Any], int]) -> None:
        for entry in section.iter_relocations():
            number, place = entry["r_info_type"], start + entry["r_offset"]
            if number == elf.R_AMDGPU_NONE:
                continue
            if number not in RELOCATION_KINDS:
                raise CompileError(f"the code object has a relocation of type {number}; link it with ld.lld -shared")
            kind = RELOCATION_KINDS[number]
            if place + kind.width > len(self.memory):
                raise damaged("a relocation lies outside its sections")
            target = 0 if number == elf.R_AMDGPU_RELATIVE64 else offset_of(symbols.get_symbol(entry["r_info_sym"]))
            if kind.through_got:
                target = self._got_entry(target)
            if entry.is_RELA():
                target += entry["r_addend"]
            else:
                target += int.from_bytes(self.memory[place : place + kind.width], "little", signed=True)
            if kind.relative:
                _store(self.memory, place, kind, target - place)
            else:
                self._absolute.append((place, kind, target))

    def _got_entry(self, target: int) -> int:
        """A word that will hold the address of `target`, as a linker would provide."""
        if target not in self._got:
            self._got[target] = entry = align_up(len(self.memory), GOT_ENTRY_BYTES)
            self.memory += bytes(entry + GOT_ENTRY_BYTES - len(self.memory))
            self._absolute.append((entry, RELOCATION_KINDS[elf.R_AMDGPU_ABS64], target))
        return self._got[target]


def _store(memory: bytearray, offset: int, kind: RelocationKind, value: int) -> None:
    memory[offset : offset + kind.width] = ((value >> kind.shift) % (1 << 8 * kind.width)).to_bytes(
        kind.width, "little"
    )


def _choose_member(image: bytes, generation: Generation) -> bytes:
    refusals = []
    for member in bundle.members(image):
        try:
            _check_identity(member, generation)
            return member
        except CompileError as refusal:
            refusals.append(refusal)
    if len(refusals) > 1:
        raise CompileError(f"none of the bundle's {len(refusals)} code objects fits; of the first: {refusals[0]}")
    raise refusals[0]


def _check_identity(image: bytes, generation: Generation) -> None:
    chip = generation.chip.name
    remedy = f"compile it with `--target=amdgcn-amd-amdhsa -mcpu={chip}`"
    if not image.startswith(b"\x7fELF"):
        raise CompileError(f"the image is not an AMD code object, which is an ELF file; {remedy}")
    if len(image) < IDENTIFICATION.size:
        raise damaged("it ends within its header")
    _, word_size, byte_order, os_abi, abi_version, machine, flags = IDENTIFICATION.unpack_from(image)
    if (word_size, byte_order) != ELF64_LITTLE_ENDIAN or machine != elf.EM_AMDGPU:
        raise CompileError(f"the image is an ELF file for another kind of processor; {remedy}")
    if os_abi != elf.ELFOSABI_AMDGPU_HSA:
        raise CompileError(f"the code object is not for the HSA ABI; {remedy}")
    if not elf.ELFABIVERSION_AMDGPU_HSA_V3 <= abi_version <= elf.ELFABIVERSION_AMDGPU_HSA_V6:
        raise CompileError(f"code object version {abi_version + 2} is not supported; use `-mcode-object-version=5`")
    target = flags & elf.EF_AMDGPU_MACH
    if target not in generation.elf_machines:
        names = {value: name for name, value in vars(elf).items() if name.startswith(MACHINE_PREFIX)}
        name = names.get(target, f"an unknown chip ({target:#x})").removeprefix(MACHINE_PREFIX).lower()
        name = name.replace("_", "-")
        raise CompileError(f"the code object is for {name}, but the GPU is a {chip}; {remedy}")
    # Such code counts on 16-bit loads to keep the other half of their register, which they do not with ECC.
    if generation.cdna and flags & elf.EF_AMDGPU_FEATURE_SRAMECC_V4 == elf.EF_AMDGPU_FEATURE_SRAMECC_OFF_V4:
        raise CompileError(f"the code object is for {chip}:sramecc-, but the GPU has ECC; {remedy}")
