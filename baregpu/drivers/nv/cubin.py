"""Reading cubins: their sections, and what their attributes say of each kernel.

NVIDIA does not document the attributes. Their names and meanings are those that `cuobjdump -elf` prints.
"""

import io
import math
import re
import struct
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

from baregpu.core.chips import Chip
from baregpu.core.errors import CompileError
from baregpu.core.image import CUBIN_ARG_LETTERS, CUBIN_ARGS_PREFIX, ArgKind, ArgSlot, Signature
from baregpu.core.units import KIB, align_up, format_bytes

MAX_SECTIONS = 1 << 15
IDENTIFICATION = struct.Struct("<4sBB2xB7xHH28xI")
"""Magic, class, byte order, ABI version, type, machine, and flags."""
ELF64_LITTLE_ENDIAN = (2, 1)
ET_EXEC = 2
EM_CUDA = 190
FIRST_ABI_WITH_SHIFTED_TARGET = 8
RELOCATION_TABLES = ("SHT_REL", "SHT_RELA")
FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)

ATTRIBUTE = struct.Struct("<BBH")
"""Format, kind, and either the value or its size."""
FORMAT_SIZED = 4
MAX_THREADS = 0x05
PARAM_CBANK = 0x0A
REQNTID = 0x10
MIN_STACK_SIZE = 0x12
KPARAM_INFO = 0x17
REGCOUNT = 0x2F
CTA_PER_CLUSTER = 0x3D
KPARAM_INFO_V2 = 0x45
NUM_BARRIERS = 0x4C
PARAMETER_SIZE_SHIFT = 18
OLD_BARRIERS_SHIFT = 20
"""Before NUM_BARRIERS, the count was in the flags of the kernel's code."""
MAX_BARRIERS = 16

POINTER_BYTES = 8
WARP_THREADS = 32
REGISTERS_PER_SM = 64 * KIB
REGISTER_GRANULE = 8
MAX_REGISTERS = 255
SCHEDULERS_PER_SM = 4
RESERVED_SHARED_BYTES = 1 * KIB
"""Of each block's shared memory. From sm_90 on they come first, and a kernel's section counts them."""
SPARE_STACK_BYTES = 1 * KIB
"""For another compiler's kernel, whose stated stack leaves out recursion and `alloca`. It is CUDA's default too."""
UNKNOWN_STACK = 0xFFFFFFFF
MAX_STACK_BYTES = 511 * KIB


class Section(NamedTuple):
    name: str
    kind: str | int
    flags: int
    offset: int
    size: int
    alignment: int


class Symbol(NamedTuple):
    name: str
    section: int | None
    value: int
    size: int


class Relocation(NamedTuple):
    section: int
    offset: int
    kind: int
    symbol: Symbol
    addend: int | None
    """None where it stands in the place itself."""


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelInfo:
    signature: Signature
    code: Section
    registers: int
    barriers: int
    stack_bytes: int
    parameters: range
    """Their place in constant bank 0."""
    clustered: bool


def damaged(reason: object) -> CompileError:
    return CompileError(f"the cubin is truncated or damaged: {' '.join(str(reason).split())[:200]}")


def warps_per_sm(registers: int) -> int:
    """How many the register file holds. Each scheduler has its own part of it."""
    per_warp = align_up(max(registers, 1), REGISTER_GRANULE) * WARP_THREADS
    return REGISTERS_PER_SM // SCHEDULERS_PER_SM // per_warp * SCHEDULERS_PER_SM


class Cubin:
    def __init__(self, image: bytes, chip: Chip) -> None:
        self.image = image
        self.chip = chip
        self.target = _read_target(image, chip)
        self.sections: list[Section] = []
        self.symbols: list[Symbol] = []
        self.relocations: list[Relocation] = []
        try:
            self._read(ELFFile(io.BytesIO(image)))
        except CompileError:
            raise
        except Exception as error:  # pyelftools meets a damaged file with all sorts of them
            raise damaged(f"{type(error).__name__}: {error}") from None
        self._by_name = {section.name: section for section in self.sections}

    def content(self, section: Section) -> bytes:
        return self.image[section.offset : section.offset + section.size]

    def kernel(self, name: str) -> KernelInfo:
        # Device functions have code and attributes too, but no bank 0.
        names = [
            match[1] for section in self.sections if (match := re.fullmatch(r"\.nv\.constant0\.(.+)", section.name))
        ]
        if name not in names:
            listed = ", ".join(repr(known[:80]) for known in names[:8]) or "none"
            raise CompileError(f"the cubin has no kernel {name[:80]!r}; it has {listed}")
        try:
            return self._describe(name)
        except (LookupError, ValueError, struct.error) as error:
            raise damaged(f"the attributes of {name[:80]!r} cannot be read ({error})") from None

    def _read(self, file: ELFFile) -> None:
        if not 0 < file.num_sections() <= MAX_SECTIONS:
            raise damaged(f"it must have 1 to {MAX_SECTIONS} sections")
        if file["e_shoff"] + file.num_sections() * file["e_shentsize"] > len(self.image):
            raise damaged("its section headers lie beyond its end")
        if file["e_phoff"] + file["e_phnum"] * file["e_phentsize"] > len(self.image):
            raise damaged("its program headers lie beyond its end")
        sections = list(file.iter_sections())
        for section in sections:
            facts = (section[f"sh_{key}"] for key in ("type", "flags", "offset", "size", "addralign"))
            self.sections.append(Section(section.name, *facts))
        if any(s.offset + s.size > len(self.image) for s in self.sections if s.kind == "SHT_PROGBITS"):
            raise damaged("a section lies beyond its end")
        if sum(s.size for s in self.sections if s.kind in RELOCATION_TABLES) > len(self.image):
            raise damaged("its relocations are larger than the file")
        for symbol in next(section for section in sections if section["sh_type"] == "SHT_SYMTAB").iter_symbols():
            index = symbol["st_shndx"]
            home = index if isinstance(index, int) and index < len(sections) else None
            self.symbols.append(Symbol(symbol.name, home, symbol["st_value"], symbol["st_size"]))
        for section in sections:
            if section["sh_type"] in RELOCATION_TABLES and "debug" not in section.name:
                for entry in section.iter_relocations():
                    symbol, addend = self.symbols[entry["r_info_sym"]], entry["r_addend"] if entry.is_RELA() else None
                    self.relocations.append(
                        Relocation(section["sh_info"], entry["r_offset"], entry["r_info_type"], symbol, addend)
                    )

    def _attributes(self, section: str) -> defaultdict[int, list[bytes]]:
        data, position = self.content(self._by_name[section]), 0
        found = defaultdict(list)
        while position < len(data):
            form, kind, value = ATTRIBUTE.unpack_from(data, position)
            position += ATTRIBUTE.size
            size = value if form == FORMAT_SIZED else 0
            found[kind].append(data[position : position + size] if size else value.to_bytes(4, "little"))
            position += size
        return found

    def _describe(self, name: str) -> KernelInfo:
        own, of_all = self._attributes(f".nv.info.{name}"), self._attributes(".nv.info")

        def of_function(kind: int) -> list[int]:
            pairs = (struct.unpack("<II", value) for value in of_all[kind])
            return [value for symbol, value in pairs if self.symbols[symbol].name == name]

        if own[KPARAM_INFO_V2]:
            raise CompileError(f"kernel {name!r} has more than 4 KiB of parameters; pass them in a buffer")
        code, registers = self._by_name[f".text.{name}"], of_function(REGCOUNT)[0]
        barriers = own[NUM_BARRIERS][0][0] if own[NUM_BARRIERS] else code.flags >> OLD_BARRIERS_SHIFT & 0x1F
        if registers > MAX_REGISTERS or barriers > MAX_BARRIERS or code.kind != "SHT_PROGBITS" or not code.size:
            raise ValueError("its code, registers or barriers are impossible")
        kinds = self._declared_kinds(name)
        stack = max(of_function(MIN_STACK_SIZE), default=0) % UNKNOWN_STACK + (0 if kinds else SPARE_STACK_BYTES)
        if stack > MAX_STACK_BYTES:
            raise CompileError(f"kernel {name!r} needs more than {format_bytes(MAX_STACK_BYTES)} of stack per thread")
        start, size = struct.unpack("<4xHH", own[PARAM_CBANK][0]) if own[PARAM_CBANK] else (0, 0)
        bounds = [math.prod(_dimensions(value)) for value in own[MAX_THREADS]]
        signature = Signature(
            name,
            _arguments(own[KPARAM_INFO], size, kinds),
            shared_bytes=self._shared_bytes(name),
            max_block_threads=min(self.chip.max_block_threads, warps_per_sm(registers) * WARP_THREADS, *bounds),
            required_block=_dimensions(own[REQNTID][0]) if own[REQNTID] else None,
        )
        return KernelInfo(
            signature=signature,
            code=code,
            registers=registers,
            barriers=barriers,
            stack_bytes=stack,
            parameters=range(start, start + size),
            clustered=bool(own[CTA_PER_CLUSTER]),
        )

    def _declared_kinds(self, name: str) -> list[ArgKind]:
        kinds = {ord(letter): kind for kind, letter in CUBIN_ARG_LETTERS.items()}
        for symbol in self.symbols:
            if symbol.name == CUBIN_ARGS_PREFIX + name and symbol.section is not None:
                letters = self.content(self.sections[symbol.section])[symbol.value : symbol.value + symbol.size]
                return [kinds[letter] for letter in letters]
        return []

    def _shared_bytes(self, name: str) -> int:
        section = self._by_name.get(f".nv.shared.{name}")
        size = section.size if section else 0
        if self.target >= 90:
            size = max(size - RESERVED_SHARED_BYTES, 0)
        if size > self.chip.max_shared_bytes:
            raise CompileError(f"kernel {name!r} needs {format_bytes(size)} of shared memory, more than the GPU has")
        return size


def _arguments(records: list[bytes], room: int, kinds: list[ArgKind]) -> tuple[ArgSlot, ...]:
    ordered = sorted(struct.unpack("<4xHHI", record) for record in records)
    places = [(offset, flags >> PARAMETER_SIZE_SHIFT) for _, offset, flags in ordered]
    if any(offset + size > room for offset, size in places):
        raise ValueError("a parameter lies outside the bank")
    # Another compiler does not say which parameters are pointers, so any of that size may be one.
    kinds = kinds or [ArgKind.WRITE if size == POINTER_BYTES else ArgKind.VALUE for _, size in places]
    return tuple(ArgSlot(offset, size, kind) for (offset, size), kind in zip(places, kinds, strict=True))


def _dimensions(value: bytes) -> tuple[int, int, int]:
    x, y, z = struct.unpack("<3I", value)
    return x, y, z


def _read_target(image: bytes, chip: Chip) -> int:
    """The compute capability that the cubin is for, such as 86, once it is clear that `chip` can run it."""
    remedy = f"compile it with `nvcc -cubin -arch={chip.name}`"
    if image.startswith(FATBIN_MAGIC):
        raise CompileError(f"the image is a fat binary, and not one cubin; {remedy}")
    if not image.startswith(b"\x7fELF"):
        raise CompileError(f"the image is not a cubin, which is an ELF file; {remedy}")
    if len(image) < IDENTIFICATION.size:
        raise damaged("it ends within its header")
    _, word_size, byte_order, abi_version, kind, machine, flags = IDENTIFICATION.unpack_from(image)
    if (word_size, byte_order) != ELF64_LITTLE_ENDIAN or machine != EM_CUDA:
        raise CompileError(f"the image is an ELF file for another kind of processor; {remedy}")
    if kind != ET_EXEC:
        raise CompileError(f"the cubin is not linked; {remedy}, without `-rdc`")
    target: int = (flags >> 8 if abi_version >= FIRST_ABI_WITH_SHIFTED_TARGET else flags) & 0xFF
    own = int(chip.name.removeprefix("sm_"))
    # Machine code also runs on the later chips of its major version.
    if target // 10 != own // 10 or target > own:
        raise CompileError(f"the cubin is for sm_{target}, but the GPU is an {chip.name}; {remedy}")
    return target
