"""The matrix opcodes, D = A B + C, and where their elements lie (the manuals' chapters on WMMA and on MFMA).

A lane holds several *elements* of a matrix, packed from the low bits of its first register. A *group* is as many
adjacent lanes as the matrix has columns. In each element, a group holds a column of A or a row of B, C or D.
"""

from itertools import product
from typing import NamedTuple

from baregpu.mockgpu.engine.ir import F32, F64, I32, Type

WIDTHS = {"f64": 64, "f32": 32, "xf32": 32, "i32": 32, "f16": 16, "bf16": 16, "iu4": 4}
"""Every other type has 8 bits."""
RDNA3, RDNA4, CDNA3 = "RDNA3", "RDNA4", "CDNA3"
MFMA_ROWS_TOGETHER = 4  # In consecutive registers, but for f64


def width(kind: str) -> int:
    return WIDTHS.get(kind, 8)


class Modifiers(NamedTuple):
    """Masks have a bit for each of A, B and C."""

    negate: int = 0  # For integers: signed. For 16-bit A and B: only the lower halves
    negate_high: int = 0  # For C: the absolute value
    high: int = 0  # C and D are upper halves
    saturate: int = 0
    broadcast_size: int = 0  # CBSZ
    broadcast_block: int = 0  # ABID
    b_pattern: int = 0  # BLGP


class MatrixOpcode(NamedTuple):
    name: str
    layout: str
    size: int  # Rows and columns of D
    depth: int  # Columns of A
    blocks: int  # Independent products
    a: str
    b: str
    result: str

    @property
    def is_integer(self) -> bool:
        return self.result == "i32"

    @property
    def sum_type(self) -> Type:
        return I32 if self.is_integer else F64 if self.result == "f64" else F32

    @property
    def result_stride(self) -> int:
        """In bits. RDNA3 gives a 16-bit element a register of its own."""
        return 32 if self.layout == RDNA3 else width(self.result)

    def input_elements(self, lanes: int) -> int:
        return max(self.input_place(k, lanes)[0] for k in range(self.depth)) + 1

    def result_elements(self, lanes: int) -> int:
        return self.blocks * self.size * self.size // lanes

    def input_place(self, k: int, lanes: int) -> tuple[int, int]:
        """The element and the group, counted from the block's first, of A's column `k` and of B's row `k`."""
        if self.layout == RDNA3:
            return k, 0
        if self.layout == CDNA3:
            group, element = divmod(k, self.depth * self.blocks * self.size // lanes)
            return element, group * self.blocks
        # Wave32's two groups take turns with up to 64 bits each. Wave64 moves their later registers to two more.
        bits = width(self.a)
        turn = min(64 // bits, self.depth // 2)
        element, group = k // (2 * turn) * turn + k % turn, k // turn % 2
        kept = max(self.depth // 4, 32 // bits) if lanes == 64 else self.depth
        return element % kept, group + 2 * (element // kept)

    def result_row(self, element: int, group: int, lanes: int) -> tuple[int, int]:
        """The block and the row of D that lie there. In RDNA3 each group has its own copy of A and B, like a block."""
        groups = lanes // self.size
        if self.layout == RDNA3:
            return group, element * groups + group
        if self.layout == RDNA4:
            return 0, 8 * (group % 2) + 4 * (group // 2) + element
        together = 1 if self.result == "f64" else MFMA_ROWS_TOGETHER
        if self.size * self.size < lanes:
            return group % self.blocks, group // self.blocks * together + element
        block, element = divmod(element, self.size * self.size // lanes)
        return block, (element // together * groups + group) * together + element % together


def _wmma(layout: str, result: str, inputs: str, depth: int = 16) -> MatrixOpcode:
    a, _, b = inputs.partition("_")
    return MatrixOpcode(f"v_wmma_{result}_16x16x{depth}_{inputs}", layout, 16, depth, 1, a, b or a, result)


def _mfma(inputs: str, size: int, depth: int, blocks: int = 1) -> MatrixOpcode:
    result = {"i8": "i32", "f64": "f64"}.get(inputs, "f32")
    name = f"v_mfma_{result}_{size}x{size}x{depth}_{f'{blocks}b_' * (blocks > 1)}{inputs}"
    a, b = (f"{kind}_fnuz" for kind in inputs.split("_")) if "_" in inputs else (inputs, inputs)
    return MatrixOpcode(name, CDNA3, size, depth, blocks, a, b, result)


_WMMA_TYPES = (("f32", "f16"), ("f32", "bf16"), ("f16", "f16"), ("bf16", "bf16"), ("i32", "iu8"), ("i32", "iu4"))
RDNA3_MATRIX = {number: _wmma(RDNA3, *types) for number, types in enumerate(_WMMA_TYPES, 64)}
RDNA4_MATRIX = {number: _wmma(RDNA4, *types) for number, types in enumerate(_WMMA_TYPES, 64)}
for number, pair in enumerate(product(("fp8", "bf8"), repeat=2), 70):
    RDNA4_MATRIX[number] = _wmma(RDNA4, "f32", "_".join(pair))
RDNA4_MATRIX[74] = _wmma(RDNA4, "i32", "iu4", depth=32)

CDNA3_MATRIX = {
    62: _mfma("xf32", 16, 8),
    63: _mfma("xf32", 32, 4),
    110: _mfma("f64", 16, 4),
    111: _mfma("f64", 4, 4, 4),
}
for kind, first, depth in (("f32", 64, 1), ("f16", 72, 4), ("i8", 80, 4), ("bf16", 93, 4)):
    for number, (size, blocks) in enumerate(((32, 2), (16, 4), (4, 16)), first):
        CDNA3_MATRIX[number] = _mfma(kind, size, depth, blocks)
for kind, first, depth in (("f32", 68, 2), ("f16", 76, 8), ("i8", 86, 16), ("bf16", 96, 8)):
    CDNA3_MATRIX |= {first: _mfma(kind, 32, depth), first + 1: _mfma(kind, 16, 2 * depth)}
for number, pair in enumerate(product(("bf8", "fp8"), repeat=2), 112):
    CDNA3_MATRIX |= {number: _mfma("_".join(pair), 16, 32), number + 4: _mfma("_".join(pair), 32, 16)}

MATRIX_OPCODES = {
    (opcode.layout, opcode.name): opcode
    for table in (RDNA3_MATRIX, RDNA4_MATRIX, CDNA3_MATRIX)
    for opcode in table.values()
}
