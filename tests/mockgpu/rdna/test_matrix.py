"""Where matrices lie, and one product on each chip. tests/outside has every opcode and modifier."""

import io

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from baregpu.mockgpu.engine.handlers import EFFORT, handler_ir
from baregpu.mockgpu.rdna.handlers import INSTRUCTION_SETS
from baregpu.mockgpu.rdna.matrix_ops import MATRIX_OPCODES, width
from baregpu.native import llvm
from tests.mockgpu.rdna.harness import from_ir, load, store
from tests.mockgpu.rdna.matrices import factor_registers, result_of, result_registers
from tests.mockgpu.rdna.test_hosts import HOSTS

# What AMD's matrix instruction calculator answers, for each shape. After the wave size and the opcode come a block;
# a k, with the bit and the lane of A[1][k]; and an i, with the bit and the lane of D[i][1].
PLACES = """
RDNA3 32 v_wmma_f32_16x16x16_f16 0 11 176 1 11 160 17
RDNA3 64 v_wmma_f32_16x16x16_f16 0 11 176 1 11 64 49
RDNA4 32 v_wmma_f32_16x16x16_f16 0 11 112 1 11 96 17
RDNA4 64 v_wmma_f32_16x16x16_f16 0 11 48 33 11 96 17
RDNA4 32 v_wmma_i32_16x16x16_iu8 0 11 24 17 11 96 17
RDNA4 64 v_wmma_i32_16x16x16_iu8 0 11 24 17 11 96 17
RDNA4 32 v_wmma_i32_16x16x16_iu4 0 11 12 17 11 96 17
RDNA4 64 v_wmma_i32_16x16x16_iu4 0 11 12 17 11 96 17
RDNA4 32 v_wmma_i32_16x16x32_iu4 0 21 20 17 11 96 17
RDNA4 64 v_wmma_i32_16x16x32_iu4 0 21 20 17 11 96 17
CDNA3 64 v_mfma_f32_16x16x8_xf32 0 5 32 33 11 96 33
CDNA3 64 v_mfma_f32_32x32x4_xf32 0 2 0 33 21 288 33
CDNA3 64 v_mfma_f64_16x16x4_f64 0 2 0 33 11 128 49
CDNA3 64 v_mfma_f64_4x4x4_4b_f64 2 2 0 41 2 0 41
CDNA3 64 v_mfma_f32_32x32x1_2b_f32 1 0 0 33 21 800 33
CDNA3 64 v_mfma_f32_16x16x1_4b_f32 2 0 0 33 11 352 33
CDNA3 64 v_mfma_f32_4x4x1_16b_f32 8 0 0 33 2 64 33
CDNA3 64 v_mfma_f32_32x32x4_2b_f16 1 2 32 33 21 800 33
CDNA3 64 v_mfma_f32_16x16x4_4b_f16 2 2 32 33 11 352 33
CDNA3 64 v_mfma_f32_4x4x4_16b_f16 8 2 32 33 2 64 33
CDNA3 64 v_mfma_f32_32x32x2_f32 0 1 0 33 21 288 33
CDNA3 64 v_mfma_f32_16x16x4_f32 0 2 0 33 11 96 33
CDNA3 64 v_mfma_f32_32x32x8_f16 0 5 16 33 21 288 33
CDNA3 64 v_mfma_f32_16x16x16_f16 0 11 48 33 11 96 33
CDNA3 64 v_mfma_i32_32x32x16_i8 0 11 24 33 21 288 33
CDNA3 64 v_mfma_i32_16x16x32_i8 0 21 40 33 11 96 33
"""


@pytest.mark.parametrize("row", PLACES.strip().splitlines())
def test_layouts(row):
    layout, lanes, name, *numbers = row.split()
    opcode, lanes = MATRIX_OPCODES[layout, name], int(lanes)
    block, k, a_bit, a_lane, i, d_bit, d_lane = map(int, numbers)
    element, group = opcode.input_place(k, lanes)
    assert (element * width(opcode.a), (group + block) * opcode.size + 1) == (a_bit, a_lane)
    found_block, found_row = opcode.result_row(d_bit // opcode.result_stride, d_lane // opcode.size, lanes)
    assert (found_block % opcode.blocks, found_row) == (block, i)


@pytest.mark.parametrize(
    ("machine", "name", "intrinsic", "factor", "result", "options"),
    [
        ("gfx1100", "v_wmma_f32_16x16x16_f16", "wmma.f32.16x16x16.f16", "<16 x half>", "<8 x float>", ""),
        ("gfx1201", "v_wmma_f32_16x16x16_fp8_bf8", "wmma.f32.16x16x16.fp8.bf8", "<2 x i32>", "<8 x float>", ""),
        ("gfx942", "v_mfma_i32_32x32x16_i8", "mfma.i32.32x32x16.i8", "i64", "<16 x i32>", ", i32 0" * 3),
    ],
    indirect=["machine"],
)
def test_a_product(machine, name, intrinsic, factor, result, options):
    opcode, lanes = MATRIX_OPCODES[machine.architecture.name, name], machine.architecture.lanes
    rng = np.random.default_rng(0)
    a, b = rng.integers(-7, 8, (2, 1, opcode.size, opcode.depth))
    c = rng.integers(-99, 99, (1, opcode.size, opcode.size))
    body = load("x", "%a", factor) + load("y", "%b", factor) + load("z", "%c", result)
    body += f"%d = call {result} @llvm.amdgcn.{intrinsic}({factor} %x, {factor} %y, {result} %z{options})\n"
    factors = factor_registers(opcode, lanes, a, opcode.a), factor_registers(opcode, lanes, b, opcode.b)
    sums = result_registers(opcode, lanes, c)
    machine.run(from_ir("a,b,c", body + store("d", "%c", result)), *factors, sums, threads=lanes)
    np.testing.assert_array_equal(result_of(opcode, lanes, sums), a @ b.mT + c)


@pytest.mark.parametrize("host", HOSTS, ids=lambda host: host.triple.split("-")[0])
def test_handlers_need_no_library_on_other_hosts(host):
    names = ("RDNA3 v_wmma_f16_16x16x16_f16", "RDNA4 v_wmma_bf16_16x16x16_bf16", "CDNA3 v_mfma_f32_32x32x1_2b_f32")
    handlers = [(f"matrix {name} {addend}", 4) for name, addend in zip(names, "vkk", strict=True)]
    text = "".join(
        handler_ir(INSTRUCTION_SETS[64], *handler).replace("@handler", f"@handler{number}")
        for number, handler in enumerate(handlers)
    )
    symbols = ELFFile(io.BytesIO(llvm.compile_cached(text, host, EFFORT))).get_section_by_name(".symtab")
    assert {symbol.name for symbol in symbols.iter_symbols() if symbol["st_shndx"] == "SHN_UNDEF"} <= {"", "memcpy"}
