"""What the arithmetic of categories 2, 3 and 4 means, as Mesa's ir3_compiler_nir.c uses it.

A function gets floats as f32, flushed, and integers at the width of the sources.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from baregpu.autogen import ir3
from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import F32, U32, Type, Value, where
from baregpu.mockgpu.ir3.floats import flushed, to_half

SINE_BITS = 20  # Behind the point
LOGARITHM_BITS = 23


class Opcode(NamedTuple):
    kind: str  # Of the sources: f, u or i
    function: Callable[..., Value]
    negation: str = ""  # What (neg) does to an integer source: "-" or "~". Empty if it has no modifiers.


OPCODES: dict[str, Opcode] = {}


def _add(kind: str, functions: dict[str, Callable[..., Value]], negation: str = "") -> None:
    OPCODES.update({name: Opcode(kind, function, negation) for name, function in functions.items()})


def _extreme(a: Value, b: Value, wins: Value, of_zeros: Value) -> Value:
    """A NaN loses, and -0 is below +0."""
    return where(a.eq(b), of_zeros.view(F32), where(wins | n.is_nan(b), a, b))


def _coarse(x: Value) -> Value:
    """Without its last bit, so that no kernel comes to count on a correctly rounded result."""
    return (x.unsigned & ~1).view(F32)


def _fixed_point(x: Value, bits: int) -> Value:
    """With an error that is absolute, as Vulkan allows it near the zeros of these functions."""
    return _coarse(where(abs(x) < 1, (x * 2.0**bits).intrinsic("trunc") * 2.0**-bits, x))


def _word(x: Value) -> Value:
    return x.to(Type(x.type.kind, 32))


def _product24(a: Value, b: Value) -> Value:
    return n.extend(_word(a), 24) * n.extend(_word(b), 24)


def _mean(a: Value, b: Value) -> Value:
    return (a & b) + ((a ^ b) >> 1)


def _leading_zeros(x: Value) -> Value:
    return where(x.eq(0), -1, x.intrinsic("ctlz", flags=", i1 false"))


def _comparison(relation: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: (~a.eq(b) if relation == "ne" else a.compare(relation, b)).to(U32)


_SPECIAL: dict[str, Callable[..., Value]] = {
    "rcp": lambda x: _coarse(1 / x),
    "sqrt": lambda x: _coarse(x.intrinsic("sqrt")),
    "rsq": lambda x: _coarse(1 / x.intrinsic("sqrt")),
    "log2": lambda x: _fixed_point(n.log2(x), LOGARITHM_BITS),
    "exp2": lambda x: _coarse(n.exp2(x)),
    "sin": lambda x: _fixed_point(n.sin_turns(x * (1 / math.tau)), SINE_BITS),
    "cos": lambda x: _fixed_point(n.cos_turns(x * (1 / math.tau)), SINE_BITS),
}
_add("f", _SPECIAL | {f"h{name}": _SPECIAL[name] for name in ("rsq", "log2", "exp2")})
_add(
    "f",
    {
        "add.f": lambda a, b: a + b,
        "mul.f": lambda a, b: a * b,
        "min.f": lambda a, b: _extreme(a, b, a < b, a.unsigned | b.unsigned),
        "max.f": lambda a, b: _extreme(a, b, a > b, a.unsigned & b.unsigned),
        "sign.f": lambda x: where(x.ne(0), n.copy_sign(1, x), where(n.is_nan(x), 0, x)),
        "absneg.f": lambda x: x,
        "floor.f": lambda x: x.intrinsic("floor"),
        "ceil.f": lambda x: x.intrinsic("ceil"),
        "rndne.f": lambda x: x.intrinsic("rint"),
        "trunc.f": lambda x: x.intrinsic("trunc"),
        "mad.f32": lambda a, b, c: flushed(a * b) + c,
        "mad.f16": lambda a, b, c: to_half(a * b).to(F32) + c,
    },
)
for _suffix, _kind, _sign in (("u", "u", "u"), ("s", "i", "s")):
    _add(
        _kind,
        {
            f"add.{_suffix}": lambda a, b: a + b,
            f"sub.{_suffix}": lambda a, b: a - b,
            f"add.{_suffix}(sat)": lambda a, b, name=f"{_sign}add.sat": a.intrinsic(name, b),
            f"sub.{_suffix}(sat)": lambda a, b, name=f"{_sign}sub.sat": a.intrinsic(name, b),
            f"add.{_suffix}(ei)": _mean,
            f"min.{_suffix}": n.minimum,
            f"max.{_suffix}": n.maximum,
            f"mul.{_suffix}24": _product24,  # Its result has 32 bits, also from half sources (ir3_cf.c).
            f"mad.{_suffix}24": lambda a, b, c: _product24(a, b) + c,
            f"mad.{_suffix}16": lambda a, b, c: a * b + c,
        },
    )
for _suffix, _kind in (("f", "f"), ("u", "u"), ("s", "i")):
    _add(_kind, {f"cmps.{_suffix}.{relation}": _comparison(relation) for relation in ir3.COND.values()})
_add("i", {"absneg.s": lambda x: x}, "-")
_add("i", {"clz.s": lambda x: _leading_zeros(where(x < 0, ~x, x))})
_add(
    "u",
    {
        "and.b": lambda a, b: a & b,
        "or.b": lambda a, b: a | b,
        "xor.b": lambda a, b: a ^ b,
        "not.b": lambda x: ~x,
        "shl.b": lambda x, count: x << count,
        "shr.b": lambda x, count: x >> count,
        "ashr.b": lambda x, count: (x.signed >> count).unsigned,
        "bfrev.b": lambda x: x.intrinsic("bitreverse"),
        "clz.b": _leading_zeros,
        "cbits.b": lambda x: x.intrinsic("ctpop"),
    },
    "~",
)
_add(
    "u",
    {
        "mov": lambda x: x,
        "mull.u": lambda a, b: (a & 0xFFFF) * (b & 0xFFFF),
        "madsh.m16": lambda a, b, c: (a * (b >> 16) << 16) + c,
        **dict.fromkeys(("sel.b16", "sel.b32"), lambda a, condition, b: where(condition.ne(0), a, b)),
        "shrm": lambda count, x, mask: x >> count & mask,
        "shlm": lambda count, x, mask: x << count & mask,
        "shrg": lambda count, x, other: x >> count | other,
        "shlg": lambda count, x, other: x << count | other,
        "andg": lambda a, b, other: a & b | other,
    },
)
