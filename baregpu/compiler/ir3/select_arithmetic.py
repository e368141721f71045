"""The instruction for each operation of narrow SSA, which may take in the operations that feed it.

A bool is a full register that holds 0 or 1: `sel.b32` wants that size, and a comparison can write either.
"""

from collections import Counter

from baregpu.compiler.ir3.machine import Immediate, Instruction, Region, Register, Scalar
from baregpu.compiler.ir3.narrow.codes import COMPARISONS, Narrow
from baregpu.compiler.ir3.narrow.spans import ONES, SIGN
from baregpu.compiler.ir3.narrow.words import Word
from baregpu.compiler.ir3.opcodes import ABSOLUTE, NEGATE, OPCODES
from baregpu.compiler.ir3.sums import FACTOR_BITS, is_whole_product
from baregpu.compiler.ssa.ir import Value
from baregpu.core.dtypes import uint16

ZERO = Immediate(0)
SIGNED_FACTOR_BITS = 24
SHORT_IMMEDIATES = range(1 << 12)

_OPCODES: dict[object, str] = {
    Narrow.ADD: "add.u",
    Narrow.SUBTRACT: "sub.u",
    Narrow.MULTIPLY_U16: "mull.u",
    Narrow.MULTIPLY_U24: "mul.u24",
    Narrow.MULTIPLY_S24: "mul.s24",
    Narrow.CROSS_ADD: "madsh.m16",
    Narrow.AND: "and.b",
    Narrow.OR: "or.b",
    Narrow.XOR: "xor.b",
    Narrow.SHIFT_LEFT: "shl.b",
    Narrow.SHIFT_RIGHT_U: "shr.b",
    Narrow.SHIFT_RIGHT_S: "ashr.b",
    Narrow.MIN_U: "min.u",
    Narrow.MAX_U: "max.u",
    Narrow.MIN_S: "min.s",
    Narrow.MAX_S: "max.s",
    Narrow.LEADING_ZEROS: "clz.b",
    Narrow.LESS_U: "cmps.u.lt",
    Narrow.LESS_S: "cmps.s.lt",
    Narrow.LESS_EQUAL_U: "cmps.u.le",
    Narrow.LESS_EQUAL_S: "cmps.s.le",
    Narrow.EQUAL: "cmps.s.eq",
    Narrow.NOT_EQUAL: "cmps.s.ne",
    Narrow.ADD_F: "add.f",
    Narrow.MULTIPLY_F: "mul.f",
    Narrow.MULTIPLY_ADD_F: "mad.f32",
    Narrow.FLOOR_F: "floor.f",
    Narrow.CEIL_F: "ceil.f",
    Narrow.TRUNC_F: "trunc.f",
    Narrow.ROUND_F: "rndne.f",
    Narrow.RECIPROCAL_F: "rcp",
    Narrow.INVERSE_ROOT_F: "rsq",
    Narrow.LESS_F: "cmps.f.lt",
    Narrow.LESS_EQUAL_F: "cmps.f.le",
    Narrow.EQUAL_F: "cmps.f.eq",
    Narrow.NOT_EQUAL_F: "cmps.f.ne",
    Narrow.SIGNED_TO_FLOAT: "cov.s32f32.even",
    Narrow.UNSIGNED_TO_FLOAT: "cov.u32f32.even",
    Narrow.FLOAT_TO_SIGNED: "cov.f32s32",
    Narrow.FLOAT_TO_UNSIGNED: "cov.f32u32",
    Narrow.HALF_TO_FLOAT: "cov.f16f32",
    Narrow.FLOAT_TO_HALF: "cov.f32f16.even",
    Narrow.WIDEN: "cov.u16u32",
    Narrow.NARROW: "cov.u32u16",
}
_MODIFIERS: dict[object, int] = {Narrow.NEGATE_F: NEGATE, Narrow.ABS_F: ABSOLUTE}
_OPPOSITE = {"lt": "ge", "le": "gt", "eq": "ne", "ne": "eq"}
_EXTREMES: dict[object, str] = {
    Narrow.LESS_S: "s",
    Narrow.LESS_EQUAL_S: "s",
    Narrow.LESS_U: "u",
    Narrow.LESS_EQUAL_U: "u",
}
_BITWISE_PAIRS: dict[tuple[object, object], str] = {
    (Narrow.SHIFT_RIGHT_U, Narrow.AND): "shrm",
    (Narrow.SHIFT_LEFT, Narrow.AND): "shlm",
    (Narrow.SHIFT_RIGHT_U, Narrow.OR): "shrg",
    (Narrow.SHIFT_LEFT, Narrow.OR): "shlg",
    (Narrow.AND, Narrow.OR): "andg",
}


class ArithmeticSelector:
    """What an instruction takes in has been emitted already, and is dropped later if nothing else reads it."""

    def __init__(self, uses: Counter[Value]) -> None:
        self.uses = uses
        self.code: list[Instruction | Region] = []
        self.scalars: dict[Value, Scalar] = {}
        self.nearby: set[Value] = set()
        """The operations so far of the innermost loop. Taking in another would undo its hoisting."""

    def arithmetic(self, value: Word) -> Scalar:
        op = value.op
        if op is Narrow.FROM_BOOL:
            return self.scalars[value.operands[0]]
        self.nearby.add(value)
        pattern = _PATTERNS.get(op)
        instruction = (pattern and pattern(self, value)) or self.plain(_OPCODES[op], *value.operands)
        return self.emit(instruction, value.dtype is uint16)

    def emit(self, instruction: Instruction, half: bool = False) -> Register:
        instruction.results = (result := Register(half),)
        self.code.append(instruction)
        return result

    def test(self, condition: Value) -> Instruction:
        """A comparison for a branch."""
        assert isinstance(condition, Word)
        if self.is_spare(condition):
            if condition.op in COMPARISONS:
                return self.comparison(condition)
            if condition.made_by(Narrow.XOR, 1):
                return self.negation(condition) or Instruction(
                    "cmps.s.eq", (), (self.scalars[condition.operands[0]], ZERO)
                )
        return Instruction("cmps.s.ne", (), (self.scalars[condition], ZERO))

    def is_spare(self, value: Value) -> bool:
        return self.uses[value] == 1 and value in self.nearby

    def plain(self, opcode: str, *operands: Value) -> Instruction:
        described = OPCODES[opcode]
        if not described.floating:
            return Instruction(opcode, (), tuple([self.scalars[operand] for operand in operands]))
        sources, modifiers = zip(*[self.modified(operand, described.modifiers) for operand in operands], strict=True)
        return Instruction(opcode, (), sources, modifiers if any(modifiers) else ())

    def modified(self, value: Value, allowed: int) -> tuple[Scalar, int]:
        modifiers = 0
        while modifier := _MODIFIERS.get(value.op, 0) & allowed:
            modifiers |= modifier
            value = value.operands[0]
        source = self.scalars[value]
        if modifiers and isinstance(source, Immediate):
            bits = source.bits & ~SIGN if modifiers & ABSOLUTE else source.bits
            return Immediate(bits ^ SIGN if modifiers & NEGATE else bits), 0
        return source, modifiers

    # Patterns. One that gives None leaves the operation to its plain instruction.

    def sign(self, value: Word) -> Instruction:
        return self.plain("absneg.f", value)

    def float_sum(self, value: Word) -> Instruction | None:
        for number in (0, 1):
            product, addend = value.operand(number), value.operand(1 - number)
            negated = product.op is Narrow.NEGATE_F and self.is_spare(product)
            product = product.operand(0) if negated else product
            if product.op is Narrow.MULTIPLY_F and self.is_spare(product):
                instruction = self.plain("mad.f32", *product.operands, addend)
                if negated:
                    modifiers = list(instruction.modifiers or (0, 0, 0))
                    modifiers[isinstance(instruction.sources[0], Immediate)] ^= NEGATE
                    instruction.modifiers = tuple(modifiers)
                return instruction
        return None

    def integer_sum(self, value: Word) -> Instruction | None:
        for number in (1, 0):
            product = value.operand(number)
            if self.is_spare(product) and _is_signed_product(product):
                return self.plain("mad.s24", *product.operands, value.operands[1 - number])
        return None

    def difference(self, value: Word) -> Instruction | None:
        """That of a remainder, which has a constant factor."""
        product = value.operand(1)
        if not (self.is_spare(product) and _is_signed_product(product)):
            return None
        factor = product.operand(1).known
        if factor is None or factor >> SIGNED_FACTOR_BITS - 1:
            return None
        sources = Immediate(-factor & ONES), self.scalars[product.operands[0]], self.scalars[value.operands[0]]
        return Instruction("mad.s24", (), sources)

    def product(self, value: Word) -> Instruction | None:
        """A shift's count fits in the instruction, where the factor may not."""
        factor = value.operand(1).known
        if factor is None or factor.bit_count() != 1 or not is_whole_product(value):
            return None
        return Instruction("shl.b", (), (self.scalars[value.operands[0]], Immediate(factor.bit_length() - 1)))

    def bitwise(self, value: Word) -> Instruction | None:
        for inner, other in (value.operands, value.operands[::-1]):
            opcode = _BITWISE_PAIRS.get((inner.op, value.op))
            if opcode and self.is_spare(inner):
                first, middle, last = (self.scalars[each] for each in (*inner.operands[::-1], other))
                if isinstance(middle, Register) and _is_short(first) and _is_short(last):
                    return Instruction(opcode, (), (first, middle, last))
        return None

    def negation(self, value: Word) -> Instruction | None:
        """No condition is the opposite of an order among floats, because of NaN."""
        inner = value.operand(0)
        if value.operand(1).known != 1 or inner.op not in COMPARISONS or not self.is_spare(inner):
            return None
        if inner.op in (Narrow.LESS_F, Narrow.LESS_EQUAL_F):
            return None
        instruction = self.comparison(inner)
        name, _, condition = instruction.opcode.rpartition(".")
        instruction.opcode = f"{name}.{_OPPOSITE[condition]}"
        return instruction

    def comparison(self, value: Word) -> Instruction:
        return self.plain(_OPCODES[value.op], *value.operands)

    def choice(self, value: Word) -> Instruction:
        """`sel` asks only whether its second source is zero."""
        condition, chosen, otherwise = value.operand(0), value.operands[1], value.operands[2]
        if condition.op in _EXTREMES and condition.operands in ((chosen, otherwise), (otherwise, chosen)):
            name = "min" if condition.operands[0] is chosen else "max"
            return self.plain(f"{name}.{_EXTREMES[condition.op]}", chosen, otherwise)
        if condition.made_by(Narrow.EQUAL, 0):
            condition, chosen, otherwise = condition.operand(0), otherwise, chosen
        elif condition.made_by(Narrow.NOT_EQUAL, 0):
            condition = condition.operand(0)
        return self.plain("sel.b32", chosen, condition, otherwise)


_PATTERNS = {
    Narrow.NEGATE_F: ArithmeticSelector.sign,
    Narrow.ABS_F: ArithmeticSelector.sign,
    Narrow.ADD_F: ArithmeticSelector.float_sum,
    Narrow.ADD: ArithmeticSelector.integer_sum,
    Narrow.SUBTRACT: ArithmeticSelector.difference,
    Narrow.MULTIPLY_S24: ArithmeticSelector.product,
    Narrow.AND: ArithmeticSelector.bitwise,
    Narrow.OR: ArithmeticSelector.bitwise,
    Narrow.XOR: ArithmeticSelector.negation,
    Narrow.SELECT: ArithmeticSelector.choice,
}


def _is_signed_product(product: Word) -> bool:
    """Whether `mad.s24`, the one integer multiply-add that Mesa emits, gives it."""
    if product.op not in FACTOR_BITS:
        return False
    short = all(product.operand(number).fits(SIGNED_FACTOR_BITS, signed=True) for number in range(2))
    return product.op is Narrow.MULTIPLY_S24 or (short and is_whole_product(product))


def _is_short(source: Scalar) -> bool:
    return isinstance(source, Register) or (isinstance(source, Immediate) and source.bits in SHORT_IMMEDIATES)
