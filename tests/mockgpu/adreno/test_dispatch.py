"""From registers and descriptors to a launch."""

import struct

import pytest

from baregpu.autogen import a6xx
from baregpu.autogen import adreno_pm4 as pm4
from baregpu.mockgpu.adreno import IllegalPacket
from baregpu.mockgpu.engine.errors import InvalidLaunch
from baregpu.mockgpu.ir3.launch import Image, Sampler, UniformBuffer
from baregpu.mockgpu.pages import GARBAGE_WORD
from tests.mockgpu.adreno.rig import (
    BASE,
    CLEAR,
    CODE,
    INVALIDATE,
    MARKER,
    SIZE,
    STATE,
    UNMAPPED,
    constants,
    execute,
    load,
    move,
    packet,
    split,
    state,
    type7,
    write,
)

TEXELS = BASE + 0x10000
TEXTURE = {"TYPE": a6xx.A6XX_TEX_2D, "FMT": a6xx.FMT6_16_16_16_16_FLOAT, "BASE": TEXELS}
TEXTURE |= {"WIDTH": 9, "HEIGHT": 3, "PITCH": 128, "SWIZ_Y": 1, "SWIZ_Z": 4, "SWIZ_W": 5}
PRIVATE = {
    "SP_CS_PVT_MEM_PARAM": {"MEMSIZEPERITEM_SHIFTED9": 1},
    "SP_CS_PVT_MEM_BASE": {"ADDRESS": BASE + SIZE // 2},
    "SP_CS_PVT_MEM_SIZE": {"TOTALPVTMEMSIZE_SHIFTED12": 256, "PERWAVEMEMLAYOUT": 1},
    "SP_CS_PVT_MEM_STACK_OFFSET": {"OFFSET_SHIFTED11": 512},
}


def textured(table, **changes):
    registers = {
        "SP_CS_CONFIG": {"NTEX": 1},
        "SP_CS_TSIZE": {"VALUE": 1},
        "SP_CS_TEXMEMOBJ_BASE": {"ADDRESS": table},
        "TPL1_MODE_CNTL": {"ISAMMODE": a6xx.ISAMMODE_GL},
    }
    return state(**registers | changes)


def test_a_kernel_runs_with_inline_and_with_fetched_constants(rig):
    source, out = rig.place([11, 22]), rig.place([0, 0])
    arguments = rig.place([*split(out + 4), *split(source + 4)])
    rig.submit(state() + move(out, source) + constants(1, address=arguments) + execute())
    assert rig.words(out, 2) == [11, 22]


def test_a_kernels_fault_goes_to_the_kernel_driver(rig):
    source, out = rig.place([11]), rig.place()
    rig.submit(state() + move(UNMAPPED, source) + move(out, source))
    assert ([fault.address for fault in rig.faults], rig.words(out)) == ([UNMAPPED], [11])


@pytest.mark.parametrize("packet_name", ["CP_EXEC_CS", "CP_EXEC_CS_INDIRECT", "CP_RUN_OPENCL"])
def test_the_shape_of_a_launch(rig, packet_name):
    block = {"LOCALSIZEX": 7, "LOCALSIZEY": 1, "LOCALSIZEZ": 2}
    sizes = {
        f"SP_CS_NDRANGE_{n}": {f"GLOBALSIZE_{axis}": size}
        for n, axis, size in ((1, "X", 16), (3, "Y", 6), (5, "Z", 15))
    }
    groups = {f"SP_CS_KERNEL_GROUP_{axis}": {"VALUE": count} for axis, count in zip("XYZ", (2, 3, 5), strict=True)}
    registers, last = {
        "CP_EXEC_CS": (sizes, execute(2, 3, 5)),
        "CP_EXEC_CS_INDIRECT": ({}, packet(pm4.CP_EXEC_CS_INDIRECT, ADDR=rig.place([2, 3, 5]), **block)),
        "CP_RUN_OPENCL": (sizes | groups, type7(pm4.CP_RUN_OPENCL.opcode, 0)),
    }[packet_name]
    launch = rig.decode(state(SP_CS_NDRANGE_0=block, **registers) + last)
    assert (launch.grid, launch.block) == ((2, 3, 5), (8, 2, 3))


def test_resources(rig):
    ids = {"LOCALIDREGID": 4, "WGIDCONSTID": 192}
    waves = {"SP_CS_CNTL_0": {"THREADSIZE": 1, "BRANCHSTACK": 6}, "SP_CS_WGE_CNTL": {"THREADSIZE": 1}}
    launch = rig.decode(state(SP_CS_CONST_CONFIG_0=ids, **waves, **PRIVATE) + execute())
    assert (launch.wave_size, launch.branch_stack, launch.shared_bytes) == (128, 6, 2048)
    assert (launch.thread_id_register, launch.group_id_register, launch.group_size_register) == (4, 192, None)
    assert (launch.private_address, launch.private_bytes, launch.private_waves) == (BASE + SIZE // 2, 512, 64)
    assert rig.decode(state(SP_CS_CNTL_1={"SHARED_SIZE": 0}) + execute()).shared_bytes == 32 << 10


def test_private_memory_must_be_there_for_both_cores(rig):
    rig.submit(state(**PRIVATE | {"SP_CS_PVT_MEM_BASE": {"ADDRESS": BASE + SIZE * 3 // 4}}) + execute())
    assert ([fault.address for fault in rig.faults], rig.launches) == ([BASE + SIZE], [])


def test_constants_last_for_one_submission(rig):
    garbage = [GARBAGE_WORD] * 4
    launch = rig.decode(state() + constants(1, 1, 2, 3, 4, first=2) + execute() + execute())
    assert list(struct.unpack("<16I", launch.constants)) == [*garbage, *garbage, 1, 2, 3, 4, *garbage]
    assert list(struct.unpack("<16I", rig.decode(state() + execute()).constants)) == garbage * 4


@pytest.mark.parametrize("name", [*STATE, *PRIVATE])
def test_no_register_is_left_from_an_earlier_submission(rig, name):
    rig.decode(state(**PRIVATE) + execute())
    with pytest.raises(IllegalPacket, match=f"has not set {name},"):
        rig.decode(state(**PRIVATE | {name: None}) + execute())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (state()[len(MARKER) :], "no CP_SET_MARKER"),
        (MARKER + state()[len(MARKER + CLEAR) :], "has not set SP_UPDATE_CNTL.CS_STATE"),
        (state(SP_CS_NDRANGE_1={"GLOBALSIZE_X": 2}), r"size \(2, 1, 1\), which is not"),
        (state(SP_CS_NDRANGE_0={"KERNELDIM": 0}), "KERNELDIM"),
        (state(SP_CS_NDRANGE_4={"GLOBALOFF_Y": 1}), "does not model SP_CS_NDRANGE_4.GLOBALOFF_Y"),
        (state(SP_CS_CONFIG={"ENABLED": 0}), "ENABLED"),
        (state(SP_CS_CONFIG={"BINDLESS_TEX": 1}), "BINDLESS_TEX"),
        (state(HLSQ_SHARED_CONSTS={"ENABLE": 1}), "HLSQ_SHARED_CONSTS.ENABLE"),
        (state(SP_CS_WGE_CNTL={"THREADSIZE": 1}), "THREADSIZE differs"),
        (state(SP_CS_BASE={"ADDRESS": BASE + 64}), "no multiple of 128"),
        (state(SP_CS_CNTL_0={"FULLREGFOOTPRINT": 49}), "more than a thread has"),
        (state(SP_CS_CONST_CONFIG={"CONSTLEN_SHIFTED2": 33}), "CONSTLEN is 132 vectors"),
        (state(SP_CS_CNTL_1={"CONSTANTRAMMODE": a6xx.CONSTLEN_512}), "only Adreno 7xx"),
        (state() + constants(5, address=BASE), "loaded up to c4, but the kernel has 4"),
        (state() + constants(2, address=BASE, first=255), "c256 is beyond"),
        (state() + constants(1, address=BASE + 8), "no multiple of 16"),
        (state() + constants(1, 1, 2, 3), "16 bytes of data, not 12"),
        (state() + load(pm4.SB6_FS_SHADER, pm4.ST6_SHADER, 1, address=BASE), "STATE_BLOCK 12"),
        (state() + load(pm4.SB6_CS_SHADER, pm4.ST6_SHADER, 1, address=BASE + 128), "stale code"),
        (state() + execute() + write(a6xx.SP_CS_BASE, BASE + 128), "stale code"),
        (state(**PRIVATE | {"SP_CS_PVT_MEM_SIZE": {"TOTALPVTMEMSIZE_SHIFTED12": 255}}), "fibers take 1048576"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(rig, words, message):
    with pytest.raises((IllegalPacket, InvalidLaunch), match=message):
        rig.decode(words + execute())


def test_descriptors(rig):
    clamps = {"WRAP_S": a6xx.A6XX_TEX_CLAMP_TO_BORDER, "UNNORM_COORDS": 1, "BCOLOR": 1}
    buffer = {"TYPE": a6xx.A6XX_TEX_BUFFER, "FMT": a6xx.FMT6_32_UINT, "NUM_ELEMENTS": 70000, "STARTOFFSETTEXELS": 3}
    words = textured(
        rig.place(a6xx.TEX_MEMOBJ.pack(**TEXTURE)),
        SP_CS_CONFIG={"NTEX": 2, "NSAMP": 1, "NUAV": 1},
        SP_CS_SAMPLER_BASE={"ADDRESS": rig.place(a6xx.TEX_SAMP.pack(**clamps))},
        TPL1_CS_BORDER_COLOR_BASE={"ADDRESS": rig.place([0] * 32 + [1, 2, 3, 4])},
        SP_CS_UAV_BASE={"ADDRESS": rig.place(a6xx.TEX_MEMOBJ.pack(BASE=TEXELS, **buffer))},
        SP_CS_USIZE={"VALUE": 1},
    )
    uniforms = load(pm4.SB6_CS_SHADER, pm4.ST6_UBO, 1, *split(a6xx.UBO.encode(BASE=TEXELS, SIZE=5)), first=1)
    launch = rig.decode(words + uniforms + execute())
    assert launch.textures == (Image(TEXELS, "16_16_16_16_FLOAT", 9, 3, 128, "xy01"), "it is beyond SP_CS_TSIZE")
    assert launch.samplers == (Sampler(("CLAMP_TO_BORDER", "REPEAT"), border=(1, 2, 3, 4)),)
    assert launch.uavs == (Image(TEXELS + 12, "32_UINT", 70000, swizzle="xxxx"),)
    assert launch.uniform_buffers == ("no CP_LOAD_STATE6 has loaded it", UniformBuffer(TEXELS, 5))


@pytest.mark.parametrize(
    ("fields", "registers", "reason"),
    [
        ({"BASE": TEXELS + 32}, {}, "no multiple of 64"),
        ({"PITCH": 96}, {}, "no multiple of 64"),
        ({"PITCHALIGN": 2}, {}, "no multiple of 256"),
        ({"PITCH": 64}, {}, "less than a row"),
        ({"HEIGHT": 16385}, {}, "not within 1 to 16384"),
        ({"TILE_MODE": 3}, {}, "TEX_MEMOBJ.TILE_MODE"),
        ({"TYPE": a6xx.A6XX_TEX_3D}, {}, "volumes"),
        ({"FMT": 0xB3}, {}, "format DXT1"),
        ({}, {"TPL1_MODE_CNTL": None}, "has not set TPL1_MODE_CNTL"),
        ({}, {"TPL1_MODE_CNTL": {"ISAMMODE": a6xx.ISAMMODE_CL}}, "the same ISAMMODE"),
        ({}, {"SP_CS_TEXMEMOBJ_BASE": None}, "has not set SP_CS_TEXMEMOBJ_BASE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_texture_is_left_for_the_wave_that_uses_it(rig, fields, registers, reason):
    table = rig.place(a6xx.TEX_MEMOBJ.pack(**TEXTURE | fields))
    assert reason in rig.decode(textured(table, **registers) + execute()).textures[0]


def test_the_cores_keep_a_descriptor_until_it_is_loaded_or_cleared(rig):
    first, second = (rig.place(a6xx.TEX_MEMOBJ.pack(**TEXTURE | {"WIDTH": width})) for width in (1, 2))
    words = textured(first) + execute() + write(a6xx.SP_CS_TEXMEMOBJ_BASE, second)
    for remedy in (CLEAR, load(pm4.SB6_CS_TEX, pm4.ST6_CONSTANTS, 1, address=second)):
        assert rig.decode(words + remedy + execute()).textures[0].width == 2
    with pytest.raises(IllegalPacket, match="stale texture 0"):
        rig.decode(words + execute())


@pytest.mark.parametrize("what", ["code", "constants", "texture"])
def test_what_the_cpu_changes_is_stale_until_an_invalidation(rig, what):
    table, arguments = rig.place(a6xx.TEX_MEMOBJ.pack(**TEXTURE)), rig.place([0] * 4)
    words = textured(table) + constants(1, address=arguments) + execute()
    for _ in range(2):
        rig.decode(words)
    rig.space.store32({"code": BASE + len(CODE), "constants": arguments, "texture": table + 60}[what], 1)
    with pytest.raises(IllegalPacket, match=f"stale {what} at"):
        rig.decode(words)
    rig.decode(INVALIDATE + words)


def test_a_kernel_may_write_the_next_ones_constants_but_a_packet_may_not(rig):
    arguments, source = rig.place([0] * 4), rig.place([5])
    fetch = constants(1, address=arguments, first=1)
    rig.submit(state() + fetch + move(arguments, source) + fetch + move(source, source))
    assert rig.launches[-1].constants[16] == 5
    with pytest.raises(IllegalPacket, match="stale constants"):
        rig.submit(state() + fetch + packet(pm4.CP_MEM_WRITE, 6, ADDR=arguments) + fetch)
