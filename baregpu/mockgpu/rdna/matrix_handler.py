"""Emits the handler of a matrix instruction. It ignores EXEC, as the hardware does.

It widens the three operands into tiles on the stack, by element and lane, adds to one row of C at a time, and packs D.
"""

from __future__ import annotations

from collections.abc import Callable

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import F16, F32, F64, U8, U16, U32, U64, Type, Value
from baregpu.mockgpu.engine.steps import StepBuilder
from baregpu.mockgpu.rdna.layout import WORD
from baregpu.mockgpu.rdna.matrix_ops import MATRIX_OPCODES, MatrixOpcode, Modifiers, width
from baregpu.mockgpu.rdna.small_floats import FLOAT8, from_brain, to_brain

XF32_KEPT = 0xFFFFE000  # Ten bits of mantissa
LANE_GROUP = 16  # What BLGP moves
# By BLGP: the sixteen lanes that stand in for each sixteen of B.
B_PATTERNS = ((0, 1, 2, 3), (0, 1, 0, 1), (2, 3, 2, 3), (1, 2, 3, 0), (0,) * 4, (1,) * 4, (2,) * 4, (3,) * 4)


def emit_matrix(s: StepBuilder, layout: str, name: str, addend_file: str, *modifiers: str) -> None:
    product = _Product(s, MATRIX_OPCODES[layout, name], Modifiers(*map(int, modifiers)))
    a, b = product.factor(0), product.factor(1)
    sums = product.addend(is_constant=addend_file == "k")
    product.multiply(a, b, sums)
    product.write(sums)


class _Tile:
    def __init__(self, s: StepBuilder, element: Type, elements: int) -> None:
        self._s, self._type = s, element
        slot = s.stack_slot(s.constant(0, element, elements * s.lanes))
        self._address = s.value(f"ptrtoint ptr {slot} to i64", U64)

    def get(self, index: Value | int, lanes: int = 0) -> Value:
        return self._s.load(self._address + index * (self._type.bits // 8), self._type, lanes)

    def set(self, index: Value | int, value: Value) -> None:
        self._s.store(self._address + index * (self._type.bits // 8), value)


class _Product:
    def __init__(self, s: StepBuilder, opcode: MatrixOpcode, modifiers: Modifiers) -> None:
        self.s, self.opcode, self.modifiers, self.type = s, opcode, modifiers, opcode.sum_type
        self.register_bytes = WORD * s.lanes

    def factor(self, index: int) -> _Tile:
        kind = self.opcode.b if index else self.opcode.a
        negate, negate_high = (mask >> index & 1 for mask in (self.modifiers.negate, self.modifiers.negate_high))
        pattern, lanes = B_PATTERNS[self.modifiers.b_pattern * index], range(self.s.lanes)

        def convert(word: Value, shift: int) -> Value:
            value = _widen(word >> shift, kind, signed=bool(negate))
            value = value.shuffle([pattern[lane // LANE_GROUP] * LANE_GROUP + lane % LANE_GROUP for lane in lanes])
            return -value if (negate_high if shift else negate) and not self.opcode.is_integer else value

        return self._unpack(self.opcode.input_elements(self.s.lanes), width(kind), convert)

    def addend(self, is_constant: bool) -> _Tile:
        s, opcode, modifiers = self.s, self.opcode, self.modifiers
        elements = opcode.result_elements(s.lanes)

        def modified(value: Value) -> Value:
            value = abs(value) if modifiers.negate_high & 4 else value
            return -value if modifiers.negate & 4 else value

        def convert(word: Value, shift: int) -> Value:
            return modified(_widen(word >> shift + 16 * modifiers.high, opcode.result))

        if not is_constant:
            return self._unpack(elements, opcode.result_stride, convert)
        tile, value = _Tile(s, self.type, elements), modified(s.field(self.type)).spread(s.lanes)
        with s.count(s.constant(elements)) as element:
            tile.set(element * s.lanes, value)
        return tile

    def _unpack(self, elements: int, bits: int, convert: Callable[[Value, int], Value]) -> _Tile:
        s = self.s
        tile, first, shifts = _Tile(s, self.type, elements), s.register(), range(0, 32, bits)
        with s.count(s.constant(elements // len(shifts))) as index:
            register = first + index * self.register_bytes * (2 if bits == 64 else 1)
            word = s.load(register, U32, s.lanes)
            if bits == 64:
                word = n.join(word, s.load(register + self.register_bytes, U32, s.lanes))
            for place, shift in enumerate(shifts):
                tile.set((index * len(shifts) + place) * s.lanes, convert(word, shift))
        return tile

    def multiply(self, a: _Tile, b: _Tile, sums: _Tile) -> None:
        s, opcode, modifiers, size = self.s, self.opcode, self.modifiers, self.opcode.size
        rows = [
            opcode.result_row(element, group, s.lanes)
            for element in range(opcode.result_elements(s.lanes))
            for group in range(s.lanes // size)
        ]
        shared = -1 << modifiers.broadcast_size
        starts = _Tile(s, U8, -(-2 * len(rows) // s.lanes))  # For each row, its first lanes in A and in B
        pairs = [(((block & shared) + modifiers.broadcast_block) * size + row, block * size) for block, row in rows]
        starts.set(0, s.vector([lane for pair in pairs for lane in pair], U8))
        with s.count(s.constant(len(rows))) as index:
            in_a, in_b = (starts.get(index * 2 + side).to(U64) for side in (0, 1))
            old = sums.get(index * size, size)
            total = old.like(0) if opcode.is_integer else old
            for k in range(opcode.depth):
                element, group = opcode.input_place(k, s.lanes)
                place = element * s.lanes + group * size
                x, y = a.get(in_a + place), b.get(in_b + place, size)
                total = y * x + total if opcode.is_integer else n.fma(y, x, total)
            if opcode.is_integer:
                total = total.intrinsic("sadd.sat", old) if modifiers.saturate else total + old
            sums.set(index * size, total)

    def write(self, sums: _Tile) -> None:
        s, opcode = self.s, self.opcode
        first, together = s.register(), max(1, 32 // opcode.result_stride)
        with s.count(s.constant(opcode.result_elements(s.lanes) // together)) as index:
            values = [sums.get((index * together + place) * s.lanes, s.lanes) for place in range(together)]
            register = first + index * self.register_bytes * (2 if self.type == F64 else 1)
            if width(opcode.result) == 16:
                halves = [x.to(F16).unsigned if opcode.result == "f16" else to_brain(x).to(U16) for x in values]
                if together == 1:
                    halves.insert(
                        1 - self.modifiers.high, n.split(s.load(register, U32, s.lanes))[1 - self.modifiers.high]
                    )
                values = [n.join(*halves)]
            for place, word in enumerate(n.split(values[0]) if self.type == F64 else values):
                s.store(register + place * self.register_bytes, word)


def _widen(word: Value, kind: str, signed: bool = False) -> Value:
    """The element in the low bits of `word`, as the type that sums have."""
    if kind in FLOAT8:
        return FLOAT8[kind].decode(word)
    if kind == "f16":
        return word.to(U16).view(F16).to(F32)
    if kind == "bf16":
        return from_brain(word)
    if kind[0] == "i":
        return n.extend(word if kind.startswith("iu") and not signed else word.signed, width(kind)).signed
    return (word & XF32_KEPT if kind == "xf32" else word).view(Type("f", width(kind)))
