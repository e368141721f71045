"""Every matrix instruction, as LLVM assembles it, against NumPy. test_matrix.py and tinygrad vouch for the layouts."""

import numpy as np
import pytest

from baregpu.mockgpu.rdna.matrix_ops import CDNA3_MATRIX, RDNA3_MATRIX, RDNA4_MATRIX
from tests.mockgpu.rdna.matrices import factor_registers, result_of, result_registers
from tests.outside.amd_clang import TARGETS, Build, compile_kernels, launch, own_device
from tests.outside.test_clang_corpus import KERNELS

TABLES = {"gfx1100": RDNA3_MATRIX, "gfx1201": RDNA4_MATRIX, "gfx942": CDNA3_MATRIX}
OPCODES = {chip: {opcode.name: opcode for opcode in table.values()} for chip, table in TABLES.items()}
WMMA_TARGETS = [target for target in TARGETS if target[0] != "gfx942"]


class Product:
    """Random small operands, which every type holds, as it does their results."""

    def __init__(self, target, name, low=-3):
        self.target, self.opcode, rng = target, OPCODES[target[0]][name], np.random.default_rng(0)
        blocks, size, depth = self.opcode.blocks, self.opcode.size, self.opcode.depth
        self.a, self.b = rng.integers(low, 4, (blocks, size, depth)), rng.integers(low, 4, (blocks, depth, size))
        self.c = rng.integers(-9, 9, (blocks, size, size))

    def registers(self, high=False):
        opcode, lanes = self.opcode, self.target[1]
        factors = (factor_registers(opcode, lanes, *pair) for pair in ((self.a, opcode.a), (self.b.mT, opcode.b)))
        return [*factors, result_registers(opcode, lanes, self.c, high)]

    def kernel(self, name, operands="%0, %1, %2, %0", files="vv"):
        types = [
            f"typedef u32 T{n} __attribute__((ext_vector_type({x.shape[1]})));" for n, x in enumerate(self.registers())
        ]
        types = " ".join(types).replace(" __attribute__((ext_vector_type(1)))", "")
        return f"""namespace {name}_types {{ {types} KERNEL {name}(T0 *a, T1 *b, T2 *c) {{
            asm("{self.opcode.name} {operands}"
                : "+{files[0]}"(c[THREAD]) : "v"(a[THREAD]), "{files[1]}"(b[THREAD])); }} }}"""

    def run(self, device, image, name, high=False):
        launch(device, image, name, *(registers := self.registers(high)), block=(self.target[1],))
        return result_of(self.opcode, self.target[1], registers[2], high)

    def check(self, expected, modifiers="", addend="%0", files="vv", high=False):
        image = image_of(self.target, self.kernel("test", f"%0, %1, %2, {addend} {modifiers}", files))
        with own_device(self.target[0]) as device:
            np.testing.assert_array_equal(self.run(device, image, "test", high), expected)


def image_of(target, text):
    return compile_kernels((KERNELS / "prelude.h").read_text() + text, Build(*target))


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_every_opcode(target):
    products = {name: Product(target, name, low=0 if "_iu" in name else -3) for name in OPCODES[target[0]]}
    image = image_of(target, "".join(product.kernel(name) for name, product in products.items()))
    with own_device(target[0]) as device:
        for name, p in products.items():
            np.testing.assert_array_equal(p.run(device, image, name), p.a @ p.b + p.c, err_msg=name)


@pytest.mark.parametrize("target", [WMMA_TARGETS[0], WMMA_TARGETS[-1]], ids=str)
def test_wmma_modifiers(target):
    p = Product(target, "v_wmma_f16_16x16x16_f16")
    p.check(
        p.a * np.tile([-1, 1], 8) @ (p.b * np.tile([1, -1], 8)[:, None]) - abs(p.c), "neg_lo:[1,0,1] neg_hi:[0,1,1]"
    )
    p.check(p.a * np.tile([-1, 1], 8) @ p.b + 0.5, "neg_lo:[1,0,0]", addend="0.5")
    p = Product(target, "v_wmma_i32_16x16x16_iu4")
    p.check(p.a % 16 @ p.b + p.c, "neg_lo:[0,1,0]")
    p = Product(target, "v_wmma_i32_16x16x16_iu8")
    p.c[:] = 2**31 - 5
    p.check(np.minimum(p.a @ (p.b % 256) + p.c, 2**31 - 1), "neg_lo:[1,0,0] clamp")


def test_rdna3_can_accumulate_in_upper_halves():
    p = Product(("gfx1100", 32), "v_wmma_bf16_16x16x16_bf16")
    p.check(p.a @ p.b + p.c, "op_sel:[0,0,1]", high=True)


def test_mfma_modifiers():
    p = Product(TARGETS[-1], "v_mfma_f32_16x16x1_4b_f32")  # A block of B is one of BLGP's groups of lanes.
    p.check(p.a[[1, 1, 3, 3]] @ p.b[[1, 2, 3, 0]] + p.c, "cbsz:1 abid:1 blgp:3", files="aa")
    p.check(p.a[[2] * 4] @ p.b[[2, 3, 2, 3]] - 4, "cbsz:2 abid:2 blgp:2", addend="-4.0", files="av")
    p.check(p.a @ p.b[[1] * 4] + p.c, "blgp:5", files="va")
    p = Product(TARGETS[-1], "v_mfma_f64_16x16x4_f64")
    p.check(-p.a @ p.b - 2, "neg:[1,0,1]", addend="2.0")


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[-1]], ids=str)
def test_signs_in_a_dot_product_and_a_packed_sum(target):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 64, 2)).astype(np.float16)
    text = """KERNEL test(u32 *a, u32 *b, f32 *c) {
        asm("v_dot2_f32_f16 %0, %1, %2, %0 neg_lo:[1,0,1] neg_hi:[1,1,0]"
            : "+v"(c[THREAD]) : "v"(a[THREAD]), "v"(b[THREAD]));
        asm("v_pk_fmac_f16 %0, %0, %1" : "+v"(a[THREAD]) : "v"(b[THREAD])); }"""
    with own_device(target[0]) as device:
        launch(device, image_of(target, text), "test", sums := a.copy(), b, dots := np.ones(64, np.float32))
    np.testing.assert_array_equal(dots, (a * b) @ [-1, 1] - 1)
    np.testing.assert_array_equal(sums, a * b + a)
