"""Narrow SSA: what is left of a function when all that the chip lacks has been written out.

It uses the classes of `ssa/ir.py`, but no `Op`. A dtype says only what holds the value:

- `uint32` is a word, whether it means an integer or a float. Codes say how they read it.
- `uint16` is a half. Halves come only from LOAD, NARROW and FLOAT_TO_HALF, and go only to STORE, WIDEN and
  HALF_TO_FLOAT, perhaps by way of VECTOR and ELEMENTS. They are never constant or carried.
- `bool` comes from comparisons, AND, OR, XOR and CONSTANT, and may be carried. XOR with true is negation.

Besides `Narrow`, these of `Code` remain:

- CONSTANT: a word or a bool. `arg` is a tuple of one bit pattern. It is the last operand of a commutative code.
- ARGUMENT: a word. `arg` is the parameter's number, and 0 for its low word or 1 for its high one.
- GROUP_ID, THREAD_ID and BARRIER, as before.
- LOAD takes (offset) or (offset, its high word); STORE takes (offset, value) or (offset, value, the high word).
  There is no mask. An offset without a high word is signed if `Access.signed`, and else below 2^31. Only global
  offsets have one. `Access.offset` is any integer. The instruction's own dtype and width say what moves, whatever
  the array's dtype: 1 to 4 of `uint32`, 1 to 4 of `uint16`, or one `uint8`, aligned to the size of one. A loaded
  `uint8` is a half whose upper byte is undefined; a stored one is the low byte of a half.
- TEXEL takes two words, and gives four of float32, whatever the texture holds.
- ELEMENTS takes one element of a LOAD or a TEXEL. VECTOR joins scalars for a STORE. Nothing else is a vector.
- LOOP and IF carry words and bools. A loop's count is a signed word, which may be zero or less.

Equal values are shared within a scope, constants are folded, and nothing unused is left, except for elements of a
load. Nothing has been moved out of a loop. No code traps, whatever its operands.
"""

import enum


class Narrow(enum.StrEnum):
    """Each is one instruction, with no more meaning than Mesa's ir3 compiler relies on. Operands are a, b and c."""

    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY_U16 = enum.auto()  # mull.u: of the low halves
    MULTIPLY_U24 = enum.auto()  # mul.u24: the low word of the product of the low 24 bits
    MULTIPLY_S24 = enum.auto()  # mul.s24: likewise, signed. With an ADD it makes mad.s24.
    CROSS_ADD = enum.auto()  # madsh.m16, as NIR's imadsh_mix16: ((a & 0xFFFF) * (b >> 16) << 16) + c
    AND = enum.auto()  # of words, or of bools
    OR = enum.auto()
    XOR = enum.auto()
    SHIFT_LEFT = enum.auto()  # by b & 31
    SHIFT_RIGHT_U = enum.auto()
    SHIFT_RIGHT_S = enum.auto()
    MIN_U = enum.auto()
    MAX_U = enum.auto()
    MIN_S = enum.auto()
    MAX_S = enum.auto()
    LEADING_ZEROS = enum.auto()  # clz.b; anything for 0
    LESS_U = enum.auto()
    LESS_S = enum.auto()
    LESS_EQUAL_U = enum.auto()
    LESS_EQUAL_S = enum.auto()
    EQUAL = enum.auto()
    NOT_EQUAL = enum.auto()
    SELECT = enum.auto()  # the word b if the bool a, else the word c, with every bit
    FROM_BOOL = enum.auto()  # the word 0 or 1

    # float32. Results round to nearest even. Subnormal operands and results count as zeros of their sign.
    ADD_F = enum.auto()
    MULTIPLY_F = enum.auto()
    MULTIPLY_ADD_F = enum.auto()  # mad.f32: a * b is rounded before c is added
    NEGATE_F = enum.auto()  # only ever an operand of the others of this group, so it can be a modifier
    ABS_F = enum.auto()  # likewise. With both, this one comes first.
    FLOOR_F = enum.auto()
    CEIL_F = enum.auto()
    TRUNC_F = enum.auto()
    ROUND_F = enum.auto()  # rndne.f
    RECIPROCAL_F = enum.auto()  # rcp; approximate, but right at zeros, infinities and NaN
    INVERSE_ROOT_F = enum.auto()  # rsq; likewise
    LESS_F = enum.auto()  # false for NaN
    LESS_EQUAL_F = enum.auto()
    EQUAL_F = enum.auto()
    NOT_EQUAL_F = enum.auto()  # true for NaN

    # cov, which takes no modifiers. Those that make a float need the rounding mode (even).
    SIGNED_TO_FLOAT = enum.auto()
    UNSIGNED_TO_FLOAT = enum.auto()
    FLOAT_TO_SIGNED = enum.auto()  # truncates; anything for NaN and out of range
    FLOAT_TO_UNSIGNED = enum.auto()
    HALF_TO_FLOAT = enum.auto()  # a subnormal float16 may give a zero of its sign
    FLOAT_TO_HALF = enum.auto()  # anything if the size is below 2^-14
    WIDEN = enum.auto()  # cov.u16u32
    NARROW = enum.auto()  # cov.u32u16: the low half


COMPARISONS = frozenset(code for code in Narrow if code.startswith(("less", "equal", "not_equal")))
COMMUTATIVE = frozenset([
    Narrow.ADD, Narrow.MULTIPLY_U16, Narrow.MULTIPLY_U24, Narrow.MULTIPLY_S24, Narrow.AND, Narrow.OR, Narrow.XOR,
    Narrow.MIN_U, Narrow.MAX_U, Narrow.MIN_S, Narrow.MAX_S, Narrow.EQUAL, Narrow.NOT_EQUAL, Narrow.ADD_F,
    Narrow.MULTIPLY_F, Narrow.EQUAL_F, Narrow.NOT_EQUAL_F,
])  # fmt: skip
