"""Reading cubins, and finding PTX and variables behind a program address."""

import io
import random
import struct

import pytest
from elftools.elf.elffile import ELFFile

from baregpu.mockgpu.nv import cubin
from tests.mockgpu.nv.rig import Grid, assemble, section_offset

CHIPS = ["sm_89", "sm_90", "sm_120"]
TEMPLATE = """
.global .align 4 .u32 counter = 5;
.const .align 4 .u32 table[4] = {{1, 2, 3, 4}};
.visible .entry {name}(.param .u64 out, .param .u8 small, .param .align 8 .b8 pair[16]) .reqntid 32, 2 {{
    .reg .b32 %r<3>;
    .reg .b64 %rd<2>;
    ld.param.u64 %rd0, [out];
    ld.global.u32 %r0, [counter];
    ld.const.u32 %r1, [table+8];
    {operation}.u32 %r2, %r0, %r1;
    st.global.u32 [%rd0], %r2;
    ret;
}}
"""
SUM = TEMPLATE.format(name="sum", operation="add")


def only_sections(image):
    """As tinygrad uploads a cubin. Returns the memory, and where the code is."""
    memory = bytearray()
    for section in ELFFile(io.BytesIO(image)).iter_sections():
        if section["sh_type"] == "SHT_PROGBITS":
            memory += bytes(-len(memory) % 128)
            if section.name.startswith(".text."):
                code = len(memory)
            memory += section.data()
    return memory, code


def without_ptx(image):
    return image.replace(b".nv_debug_ptx_txt", b".nv_debug_nothing").replace(b".version", b"\0" * 8)


@pytest.mark.parametrize("chip", CHIPS)
def test_what_a_cubin_says(chip):
    file = cubin.parse(assemble(SUM, chip))
    kernel = file.kernels["sum"]
    assert f"sm_{file.sm}" == chip and "\nld.param.u64 %rd0, [out];\n" in file.ptx
    assert kernel.parameters == ((0, 8), (8, 1), (16, 16)) and kernel.required_block == (32, 2, 1)
    assert kernel.parameter_base == {"sm_89": 0x160, "sm_90": 0x210, "sm_120": 0x380}[chip]
    assert {name: variable.size for name, variable in file.variables.items()} == {"counter": 4, "table": 16}


def test_a_damaged_cubin_is_read_or_refused():
    image, dice, refused = assemble(SUM, "sm_90"), random.Random(0), 0
    table = ELFFile(io.BytesIO(image))["e_shoff"]
    for _ in range(100):
        damaged = bytearray(image)
        for _ in range(8):
            damaged[dice.randrange(table, len(image))] = dice.randrange(256)
        try:
            cubin.parse(bytes(damaged))
        except cubin.BadCubin:
            refused += 1
    assert refused
    with pytest.raises(cubin.BadCubin, match="cut short"):
        cubin.parse(image[:1000])


@pytest.mark.parametrize("chip", CHIPS)
def test_variables_are_where_the_driver_relocated_them(make_rig, chip):
    rig, image = make_rig(chip), assemble(SUM, chip)
    counter, table, out = rig.alloc(struct.pack("<I", 70)), rig.alloc(struct.pack("<4I", 0, 0, 7, 0)), rig.alloc(4)
    start, addresses = rig.alloc(image), rig.alloc(16)
    for section, offset, kind, *_ in cubin.parse(image).relocations:
        if kind == 2:
            rig.space.store64(addresses + offset, counter)
        else:
            rig.space.store32(start + section.offset + offset + 4, counter >> 32 * (kind == 0x39))
    grid = Grid(rig, start + section_offset(image, ".text.sum"), struct.pack("<Q", out), block=(32, 2, 1))
    grid.bind(3, table, 16)
    grid.bind(4, addresses, 16)
    rig.run(rig.send(grid.place()))
    assert rig.space.load32(out) == 77


def test_sections_without_headers(launches, make_rig):
    rig = make_rig("sm_89")
    memory, code = only_sections(assemble(SUM, "sm_89"))
    grid, table = Grid(rig, rig.alloc(memory) + code, b"arguments"), rig.alloc(16)
    grid.bind(3, table, 16)
    grid.bind(4, rig.alloc(struct.pack("<2Q", 0xABC0, 0)), 16)
    rig.run(rig.send(grid.place()))
    (launch,) = launches
    assert launch.kernel == "sum" and launch.ptx.strip() == cubin.parse(assemble(SUM, "sm_89")).ptx.strip()
    assert launch.parameters.startswith(b"arguments") and dict(launch.variables) == {"counter": 0xABC0, "table": table}


def test_a_cubin_without_ptx_is_refused_by_name_even_behind_one_that_has_some(rig):
    good = assemble(SUM, "sm_90").ljust(1 << 16, b"\0")
    code = rig.alloc(good + without_ptx(good)) + len(good) + section_offset(good, ".text.sum")
    assert "the cubin of kernel 'sum' has no PTX" in rig.refusal(rig.send(Grid(rig, code).place())).text


def test_sections_without_ptx(rig):
    memory, code = only_sections(without_ptx(assemble(SUM, "sm_90")))
    assert "has no PTX" in rig.refusal(rig.send(Grid(rig, rig.alloc(memory) + code).place())).text


@pytest.mark.parametrize(
    ("chip", "skipped", "text"),
    [("sm_89", 0, "is for sm_89, not for sm_90"), ("sm_90", 128, "no kernel starts"), ("sm_90", 16, "not aligned")],
)
def test_wrong_programs(rig, chip, skipped, text):
    image = assemble(SUM, chip)
    code = rig.alloc(image) + section_offset(image, ".text.sum") + skipped
    assert text in rig.refusal(rig.send(Grid(rig, code).place())).text


@pytest.mark.parametrize("invalidates", [0, 1])
def test_another_program_at_the_same_address(launches, rig, invalidates):
    start, code = rig.alloc(1 << 16), 1 << 15
    words = rig.send(Grid(rig, start + code).place(INVALIDATE_INSTRUCTION_CACHE=invalidates))
    for text, name in ((SUM, "sum"), (TEMPLATE.format(name="less", operation="sub"), "less")):
        image = assemble(text, "sm_90")
        rig.space.write(start + code - section_offset(image, f".text.{name}"), image)
        rig.start(words)
        rig.settle()
    if invalidates:
        assert [launch.kernel for launch in launches] == ["sum", "less"]
    else:
        assert "'less' has replaced 'sum'" in rig.failures[0].text
