"""Decodes the registers of a dispatch. All that it reads, turnip, freedreno and tinygrad set in each submission."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace
from typing import NamedTuple

from baregpu.autogen import a6xx
from baregpu.core.units import KIB
from baregpu.mockgpu.adreno import card
from baregpu.mockgpu.adreno.descriptors import Descriptors
from baregpu.mockgpu.adreno.loads import CODE_UNIT_BYTES, VECTOR_BYTES, LoadedState
from baregpu.mockgpu.adreno.packets import Fields, IllegalPacket
from baregpu.mockgpu.adreno.registers import Registers
from baregpu.mockgpu.ir3.launch import MAX_SHARED_BYTES, Launch
from baregpu.mockgpu.ir3.layout import LANES
from baregpu.mockgpu.memory import READ_WRITE, AddressSpace

Triple = tuple[int, int, int]

NO_REGISTER = 0xFC
PRIVATE_ALIGNMENT = 32
GLOBAL_SIZES = (a6xx.SP_CS_NDRANGE_1, a6xx.SP_CS_NDRANGE_3, a6xx.SP_CS_NDRANGE_5)
GROUP_COUNTS = (a6xx.SP_CS_KERNEL_GROUP_X, a6xx.SP_CS_KERNEL_GROUP_Y, a6xx.SP_CS_KERNEL_GROUP_Z)
_GLOBAL_OFFSETS = (a6xx.SP_CS_NDRANGE_2, a6xx.SP_CS_NDRANGE_4, a6xx.SP_CS_NDRANGE_6)
_CONSTANT_RAM = {a6xx.CONSTLEN_128: 128, a6xx.CONSTLEN_192: 192, a6xx.CONSTLEN_256: 256}
_PROGRAM = (
    a6xx.SP_CS_CNTL_0,
    a6xx.SP_CS_CNTL_1,
    a6xx.SP_CS_BASE,
    a6xx.SP_CS_PROGRAM_COUNTER_OFFSET,
    a6xx.SP_CS_INSTR_SIZE,
    a6xx.SP_CS_CONFIG,
    a6xx.SP_CS_CONST_CONFIG,
    a6xx.SP_CS_CONST_CONFIG_0,
    a6xx.SP_CS_WGE_CNTL,
    a6xx.SP_CS_PVT_MEM_PARAM,
    a6xx.SP_MODE_CNTL,
    a6xx.SP_CS_NDRANGE_0,
    *_GLOBAL_OFFSETS,
)
_PROGRAM_OFFSETS = [register.offset + word for register in _PROGRAM for word in range(register.words)]
_program_words = operator.itemgetter(*_PROGRAM_OFFSETS)


class _Program(NamedTuple):
    launch: Launch
    constant_bytes: int
    dimensions: int


def decode_launch(grid: Triple, registers: Registers, state: LoadedState, space: AddressSpace) -> Launch:
    program, constant_bytes, dimensions = _decode_program(_program_words(registers))
    sizes = tuple(registers[register.offset] for register in GLOBAL_SIZES)
    if sizes != tuple(map(operator.mul, grid, program.block)):
        raise IllegalPacket(
            f"SP_CS_NDRANGE has the size {sizes}, which is not {grid} workgroups of {program.block} (tu_dispatch)"
        )
    if not dimensions or max(sizes[dimensions:], default=1) > 1:
        raise IllegalPacket(f"a global size of {sizes} needs a KERNELDIM above {dimensions} (tu_dispatch)")
    for register, switch in ((a6xx.HLSQ_SHARED_CONSTS, "ENABLE"), (a6xx.SP_NC_MODE_CNTL_2, "F16_NO_INF")):
        if registers.get(register.offset):  # tinygrad leaves these as it finds them.
            registers.fields(register).refuse(switch)
    state.use_program(program.program_address, program.program_bytes)
    descriptors = Descriptors(registers, state)
    launch = replace(
        program,
        grid=grid,
        constants=state.use_constants(constant_bytes),
        textures=descriptors.textures(),
        samplers=descriptors.samplers(),
        uavs=descriptors.uavs(),
        uniform_buffers=descriptors.uniform_buffers(),
    )
    if launch.private_bytes:
        _place_private_memory(launch, registers, space)
    return launch


def block_size(fields: Fields) -> Triple:
    return fields["LOCALSIZEX"] + 1, fields["LOCALSIZEY"] + 1, fields["LOCALSIZEZ"] + 1


@functools.lru_cache(maxsize=4096)
def _decode_program(words: tuple[int, ...]) -> _Program:
    fields = Registers(zip(_PROGRAM_OFFSETS, words, strict=True)).fields
    control, memory, mode = fields(a6xx.SP_CS_CNTL_0), fields(a6xx.SP_CS_CNTL_1), fields(a6xx.SP_MODE_CNTL)
    config, ids, waves = fields(a6xx.SP_CS_CONFIG), fields(a6xx.SP_CS_CONST_CONFIG_0), fields(a6xx.SP_CS_WGE_CNTL)
    constants, shape = fields(a6xx.SP_CS_CONST_CONFIG), fields(a6xx.SP_CS_NDRANGE_0)
    if not (config["ENABLED"] and constants["ENABLED"]):
        raise IllegalPacket("SP_CS_CONFIG and SP_CS_CONST_CONFIG must both be ENABLED (cs_program_emit)")
    if control["THREADSIZE"] != waves["THREADSIZE"]:
        raise IllegalPacket("THREADSIZE differs between SP_CS_CNTL_0 and SP_CS_WGE_CNTL (a6xx.xml)")
    control.refuse("EARLYPREAMBLE")
    memory.refuse("ALT_LM_ENCODE")
    mode.refuse("SHARED_CONSTS_ENABLE")
    config.refuse("BINDLESS_TEX BINDLESS_SAMP BINDLESS_UAV BINDLESS_UBO")
    waves.refuse("THREADSIZE_SCALAR")
    for register, axis in zip(_GLOBAL_OFFSETS, "XYZ", strict=True):
        fields(register).refuse(f"GLOBALOFF_{axis}")
    launch = Launch(
        program_address=fields(a6xx.SP_CS_BASE).aligned("ADDRESS", CODE_UNIT_BYTES, "tu6_emit_xs"),
        program_bytes=fields(a6xx.SP_CS_INSTR_SIZE)["VALUE"] * CODE_UNIT_BYTES,
        entry=fields(a6xx.SP_CS_PROGRAM_COUNTER_OFFSET)["VALUE"],
        grid=(1, 1, 1),
        block=block_size(shape),
        full_vectors=control["FULLREGFOOTPRINT"],
        half_vectors=control["HALFREGFOOTPRINT"],
        merged_registers=bool(control["MERGEDREGS"]),
        branch_stack=control["BRANCHSTACK"],
        wave_size=2 * LANES if control["THREADSIZE"] == a6xx.THREAD128 else LANES,
        constant_demotion=bool(mode["CONSTANT_DEMOTION_ENABLE"]),
        isam_uses_sampler=mode["ISAMMODE"] == a6xx.ISAMMODE_CL,
        thread_id_register=_register(ids["LOCALIDREGID"]),
        thread_index_register=_register(waves["LINEARLOCALIDREGID"]),
        group_id_register=_register(ids["WGIDCONSTID"]),
        group_size_register=_register(ids["WGSIZECONSTID"]),
        group_offset_register=_register(ids["WGOFFSETCONSTID"]),
        shared_bytes=(memory["SHARED_SIZE"] + 1) * KIB if memory["SHARED_SIZE"] else MAX_SHARED_BYTES,
        private_bytes=fields(a6xx.SP_CS_PVT_MEM_PARAM)["MEMSIZEPERITEM_SHIFTED9"] << 9,
    )
    launch.check()
    return _Program(launch, _constant_vectors(constants, memory) * VECTOR_BYTES, shape["KERNELDIM"])


def _register(number: int) -> int | None:
    return None if number == NO_REGISTER else number


def _constant_vectors(constants: Fields, memory: Fields) -> int:
    if (room := _CONSTANT_RAM.get(memory["CONSTANTRAMMODE"])) is None:
        raise IllegalPacket("CONSTANTRAMMODE is CONSTLEN_512, which only Adreno 7xx has (a6xx.xml)")
    if (length := constants["CONSTLEN_SHIFTED2"] << 2) > room:
        raise IllegalPacket(f"CONSTLEN is {length} vectors, but CONSTANTRAMMODE has room for {room} (a6xx.xml)")
    # On silicon tinygrad's kernels read their constants with a CONSTLEN of 0: its 256 is not shifted, and overflows.
    return length or room


def _place_private_memory(launch: Launch, registers: Registers, space: AddressSpace) -> None:
    size = registers.fields(a6xx.SP_CS_PVT_MEM_SIZE)
    registers.value(a6xx.SP_CS_PVT_MEM_STACK_OFFSET)  # Only calls use that stack, but every driver places it.
    per_core, needed = size["TOTALPVTMEMSIZE_SHIFTED12"] << 12, launch.private_bytes * card.FIBERS_PER_CORE
    if per_core < needed:
        raise IllegalPacket(
            f"TOTALPVTMEMSIZE is {per_core} bytes, but a core's {card.FIBERS_PER_CORE} fibers take {needed} "
            "(tu_setup_pvtmem)"
        )
    base = registers.fields(a6xx.SP_CS_PVT_MEM_BASE)
    launch.private_address = base.aligned("ADDRESS", PRIVATE_ALIGNMENT, "tu6_emit_xs")
    launch.private_waves = card.SHADER_CORES * card.FIBERS_PER_CORE // LANES
    launch.private_per_wave = bool(size["PERWAVEMEMLAYOUT"])
    # The engine uses only the first slots, but on silicon a wave can land in any.
    space.check(launch.private_address, card.SHADER_CORES * per_core, READ_WRITE)
