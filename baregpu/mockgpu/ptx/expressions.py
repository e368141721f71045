"""Numbers, and constant expressions with C's operators on 64-bit integers and doubles."""

import operator
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from baregpu.mockgpu.ptx.layout import LANES
from baregpu.mockgpu.ptx.opcode import Refused
from baregpu.mockgpu.ptx.parser import MAX_QUOTED

MAX_TOKENS = 100
MODULUS = 1 << 64

_INTEGER = re.compile(r"(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})(U?)", re.ASCII)
_DOUBLE_BITS = re.compile(r"0[dD]([0-9a-fA-F]{16})")
_DECIMAL = r"(?:\d++\.\d*+|\.\d++|\d++(?=[eE]))(?:[eE][-+]?\d++)?"
_TOKEN = re.compile(rf"\(\.[su]64\)|{_DECIMAL}|\w++|<<|>>|[<>=!]=|&&|\|\||\S", re.ASCII)
# From the loosest to the tightest.
_LEVELS: list[dict[str, Callable[[Any, Any], Any]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {"<<": lambda a, b: a << min(b, 64), ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": lambda a, b: _divide(a, b), "%": operator.mod},
]
_BINARY = {sign: (level, function) for level, signs in enumerate(_LEVELS) for sign, function in signs.items()}


class _Number(NamedTuple):
    value: int | float
    is_unsigned: bool = False


def evaluate(text: str) -> int | float:
    tokens = ["", *reversed(_TOKEN.findall(text))]
    try:
        if len(tokens) <= MAX_TOKENS:
            number = _conditional(tokens)
            if tokens == [""]:
                return number.value
    except (ArithmeticError, IndexError, TypeError, ValueError):
        pass
    raise Refused(f"cannot read the number {text[:MAX_QUOTED]!r}")


def _divide(a: float, b: float) -> float:
    if isinstance(a, float) or isinstance(b, float):
        return a / b
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


def _typed(value: float, is_unsigned: bool) -> _Number:
    if isinstance(value, float):
        return _Number(value)
    return _Number(value % MODULUS if is_unsigned else (value + MODULUS // 2) % MODULUS - MODULUS // 2, is_unsigned)


def _expect(tokens: list[str], token: str) -> None:
    if tokens.pop() != token:
        raise ValueError(token)


def _conditional(tokens: list[str]) -> _Number:
    condition = _binary(tokens, 0)
    if tokens[-1] != "?":
        return condition
    tokens.pop()
    chosen = _conditional(tokens)
    _expect(tokens, ":")
    otherwise = _conditional(tokens)
    return _typed((chosen if condition.value else otherwise).value, chosen.is_unsigned or otherwise.is_unsigned)


def _binary(tokens: list[str], loosest: int) -> _Number:
    left = _unary(tokens)
    while tokens[-1] in _BINARY and _BINARY[tokens[-1]][0] >= loosest:
        sign = tokens.pop()
        level, function = _BINARY[sign]
        right = _binary(tokens, level + 1)
        is_unsigned = left.is_unsigned or sign == "%" or (right.is_unsigned and sign not in ("<<", ">>"))
        result = function(_typed(left.value, is_unsigned).value, _typed(right.value, is_unsigned).value)
        left = _typed(result, is_unsigned and not isinstance(result, bool))
    return left


def _unary(tokens: list[str]) -> _Number:
    token = tokens.pop()
    if token == "(":
        inner = _conditional(tokens)
        _expect(tokens, ")")
        return inner
    if token in ("+", "-", "!", "~", "(.s64)", "(.u64)"):
        value, is_unsigned = _unary(tokens)
        if token in "+-":
            return _typed(-value if token == "-" else value, is_unsigned)
        whole = operator.index(value)  # type: ignore[arg-type]  # It refuses a float.
        return _typed({"!": not whole, "~": ~whole}.get(token, whole), token in ("~", "(.u64)"))
    if integer := _INTEGER.fullmatch(token):
        value = int(integer[1], 8 if token[0] == "0" and integer[1].isdigit() else 0)
        return _typed(value, bool(integer[2]) or value >= MODULUS // 2)
    if encoded := _DOUBLE_BITS.fullmatch(token):
        return _Number(struct.unpack(">d", bytes.fromhex(encoded[1]))[0])
    if token == "WARP_SZ":
        return _Number(LANES)
    return _Number(float(token if re.fullmatch(_DECIMAL, token) else ""))
