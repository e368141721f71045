"""Runs kernels straight on the engine, with no driver or command processor."""

import functools
import io
import struct
from dataclasses import dataclass, replace

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from baregpu.mockgpu.memory import READ_WRITE, Access, AddressSpace
from baregpu.mockgpu.rdna import CDNA3, RDNA3, RDNA4, Engine, Launch
from baregpu.native import llvm

S_ENDPGM = 0xBFB00000
GUARD = 1 << 16
SCRATCH_WAVES = 64
ARCHITECTURES = {"gfx1100": RDNA3, "gfx1201": RDNA4}
WAVE64 = {"gfx1100 wave64": RDNA3.for_wave_size(64), "gfx1201 wave64": RDNA4.for_wave_size(64), "gfx942": CDNA3}
ELF_MACHINES = {0x41: RDNA3, 0x4E: RDNA4, 0x4C: CDNA3}
WAVE32_PROPERTY = 1 << 10


def only_on(*chips):
    """For a test of machine code, or of what no instruction set changes. Others get a machine of each chip."""
    return pytest.mark.parametrize("machine", chips, indirect=True)


@dataclass
class Kernel:
    image: bytes
    entry: int
    launch: Launch


def from_elf(elf_bytes, name="test"):
    """A kernel of an object file or of a linked code object."""
    elf = ELFFile(io.BytesIO(elf_bytes))
    symbols = elf.get_section_by_name(".symtab")
    code, descriptor = (symbols.get_symbol_by_name(symbol)[0] for symbol in (name, f"{name}.kd"))
    section = elf.get_section(descriptor["st_shndx"])
    fields = struct.unpack_from("II36xIIIH", section.data(), descriptor["st_value"] - section["sh_addr"])
    lds_bytes, private_bytes, rsrc3, rsrc1, rsrc2, properties = fields
    assert properties & 0x7F in (0, 8), "only the kernarg pointer is passed in user SGPRs"
    image = elf.get_section(code["st_shndx"]).data()
    for segment in elf.iter_segments("PT_LOAD"):
        image = image[: segment["p_vaddr"]].ljust(segment["p_vaddr"], b"\0") + segment.data()
    isa, lanes = ELF_MACHINES[elf["e_flags"] & 0xFF], 32 if properties & WAVE32_PROPERTY else 64
    launch = Launch(
        architecture=isa,
        wave_size=lanes,
        program_address=0,
        grid=(1, 1, 1),
        block=(1, 1, 1),
        vgprs=((rsrc1 & 63) + 1) * (8 if lanes == 32 or isa is CDNA3 else 4),
        accum_offset=((rsrc3 & 63) + 1) * 4 * (isa is CDNA3),
        user_sgprs=(0,) * (rsrc2 >> 1 & 31),
        group_id_enabled=tuple(bool(rsrc2 >> bit & 1) for bit in (7, 8, 9)),
        thread_id_dimensions=(rsrc2 >> 11 & 3) + 1,
        float_mode=rsrc1 >> 12 & 0xFF,
        lds_bytes=lds_bytes,
        scratch_wave_bytes=-(-private_bytes // 16) * 16 * lanes,
    )
    return Kernel(image, code["st_value"], launch)


def from_words(words, **settings):
    defaults = {"program_address": 0, "grid": (1, 1, 1), "block": (1, 1, 1), "vgprs": 8, "user_sgprs": (0, 0)}
    return Kernel(struct.pack(f"{len(words)}I", *words), 0, Launch(**defaults | settings))


def compiled(ir, chip):
    """`chip` is a key of ARCHITECTURES or of WAVE64."""
    name, _, wave = chip.partition(" ")
    target = llvm.amdgpu_target(name)
    return llvm.compile_object(ir, replace(target, features="+wavefrontsize64") if wave else target)


def object_of(chip, parameters, body, declarations="", attributes=""):
    """`body` may use %thread, %group, %lane and %i, the index of the thread if workgroups have 64."""
    pointers = ", ".join(p if " " in p else f"ptr addrspace(1) noalias %{p}" for p in parameters.split(","))
    ir = f"""{declarations}
        define amdgpu_kernel void @test({pointers}) {attributes} {{
        entry:
          %thread = call i32 @llvm.amdgcn.workitem.id.x()
          %group = call i32 @llvm.amdgcn.workgroup.id.x()
          %lane = and i32 %thread, 31
          %first = mul i32 %group, 64
          %i = add i32 %first, %thread
          {body}
          ret void
        }}"""
    return compiled(ir, chip)


@functools.cache
def from_ir(*arguments, **options):
    """A function from a chip to its kernel, which a Machine takes in place of a kernel."""
    return functools.cache(lambda chip: from_elf(object_of(chip, *arguments, **options)))


class Machine:
    def __init__(self, space=None, chip="gfx1100"):
        self.space, self.engine, self.chip = space or AddressSpace(), Engine(), chip
        self.architecture = (ARCHITECTURES | WAVE64)[chip]
        self._next = 0x7F00_FFFF_F000  # The first buffer straddles a multiple of 4 GiB.
        self._mapped = []

    def map(self, array, permissions=READ_WRITE):
        address = self._next
        self._next += (array.nbytes // GUARD + 2) * GUARD
        self._mapped.append(array)
        self.space.map(address, array.ctypes.data, array.nbytes, permissions)
        return address

    def prepare(self, kernel, *arguments, groups=1, threads=64, **overrides):
        """Arrays are mapped and passed by address, ints are addresses, and NumPy scalars go by value."""
        kernel = kernel(self.chip) if callable(kernel) else kernel
        packed = b""
        for argument in arguments:
            value = self.map(argument) if isinstance(argument, np.ndarray) else argument
            data = (np.uint64(value) if isinstance(value, int) else value).tobytes()
            packed += bytes(-len(packed) % len(data)) + data
        kernargs = self.map(np.frombuffer(packed + bytes(64), np.uint8), Access.READ)
        code = self.map(np.frombuffer(kernel.image, np.uint8), Access.READ | Access.EXECUTE)
        launch = replace(
            kernel.launch,
            program_address=code + kernel.entry,
            grid=groups if isinstance(groups, tuple) else (groups, 1, 1),
            block=threads if isinstance(threads, tuple) else (threads, 1, 1),
            user_sgprs=(kernargs & 0xFFFFFFFF, kernargs >> 32, *kernel.launch.user_sgprs[2:])[
                : len(kernel.launch.user_sgprs)
            ],
        )
        if launch.scratch_wave_bytes:
            launch.scratch_waves = SCRATCH_WAVES
            launch.scratch_address = self.map(np.full(SCRATCH_WAVES * launch.scratch_wave_bytes, 0xAB, np.uint8))
        return replace(launch, **overrides)

    def run(self, kernel, *arguments, **options):
        self.engine.run(self.prepare(kernel, *arguments, **options), self.space)


def element(name, pointer, kind, index="%i", space=1):
    return f"%{name} = getelementptr {kind}, ptr addrspace({space}) {pointer}, i32 {index}\n"


def load(name, pointer, kind, index="%i", space=1):
    return (
        element(f"{name}.at", pointer, kind, index, space)
        + f"%{name} = load {kind}, ptr addrspace({space}) %{name}.at\n"
    )


def store(name, pointer, kind, index="%i", space=1):
    return (
        element(f"{name}.to", pointer, kind, index, space)
        + f"store {kind} %{name}, ptr addrspace({space}) %{name}.to\n"
    )
