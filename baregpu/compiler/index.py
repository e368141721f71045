"""Integer expressions for sizes and indices, in affine normal form.

An index is a constant plus multiples of atoms: variables, and quotients, remainders and exclusive ors that
do not simplify. No atom is ever negative. Arithmetic gives a plain int wherever the result is constant.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence


class Atom:
    """Two atoms with the same key are the same atom."""

    __slots__ = ("hi", "key", "variables")
    key: str
    hi: int
    variables: frozenset[Var]

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __repr__(self) -> str:
        return self.key

    @property
    def index(self) -> Dim:
        return Index({self: 1}, 0) if self.hi else 0


class Var(Atom):
    """An integer from 0 to `hi`, both included."""

    __slots__ = ("name",)

    def __init__(self, name: str, hi: int) -> None:
        self.name = name
        self.hi = hi
        self.key = f"{name}[{hi + 1}]"
        self.variables = frozenset([self])


class Quotient(Atom):
    __slots__ = ("dividend", "divisor")

    def __init__(self, dividend: Index, divisor: int) -> None:
        self.dividend, self.divisor = dividend, divisor
        self.hi = dividend.hi // divisor
        self.key = f"({dividend} // {divisor})"
        self.variables = dividend.variables


class Remainder(Atom):
    __slots__ = ("dividend", "divisor", "quotient")

    def __init__(self, dividend: Index, divisor: int) -> None:
        self.dividend, self.divisor = dividend, divisor
        self.hi = divisor - 1
        self.key = f"({dividend} % {divisor})"
        self.variables = dividend.variables
        self.quotient = dividend // divisor


class Xor(Atom):
    __slots__ = ("sides",)

    def __init__(self, a: Dim, b: Dim) -> None:
        self.sides = a, b
        self.hi = (1 << max(upper(a), upper(b)).bit_length()) - 1
        self.key = f"({a} ^ {b})"
        self.variables = variables(a) | variables(b)


class Index:
    __slots__ = ("constant", "hi", "lo", "terms")

    def __init__(self, terms: dict[Atom, int], constant: int) -> None:
        self.terms = terms
        self.constant = constant
        self.lo = self.hi = constant
        for atom, factor in terms.items():
            if factor > 0:
                self.hi += factor * atom.hi
            else:
                self.lo += factor * atom.hi

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(atom.variables for atom in self.terms))

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other) if other else self
        return _recombined(_merged(self.terms, other.terms, 1), self.constant + other.constant)

    def __mul__(self, factor: int) -> Dim:
        if not isinstance(factor, int):
            raise ValueError("two symbolic sizes cannot be multiplied")
        if factor in (0, 1):
            return self if factor else 0
        return Index({atom: own * factor for atom, own in self.terms.items()}, self.constant * factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, divisor: int) -> Dim:
        if self.lo // divisor == self.hi // divisor:
            return self.lo // divisor
        whole, rest = self._split(divisor)
        if isinstance(rest, int) or rest.hi < divisor:
            return whole
        if common := rest._common_factor(divisor):
            return whole + rest._split(common)[0] // (divisor // common)
        (atom, factor), *others = rest.terms.items()
        if factor == 1 and not others:
            if isinstance(atom, Quotient):
                return whole + (atom.dividend + rest.constant * atom.divisor) // (atom.divisor * divisor)
            if isinstance(atom, Remainder) and not rest.constant and atom.divisor % divisor == 0:
                return whole + atom.dividend // divisor % (atom.divisor // divisor)
        return whole + Quotient(rest, divisor).index

    def __mod__(self, divisor: int) -> Dim:
        if self.lo // divisor == self.hi // divisor:
            return self - self.lo // divisor * divisor
        rest = self._split(divisor)[1]
        if isinstance(rest, int) or rest.hi < divisor:
            return rest
        if common := rest._common_factor(divisor):
            high, low = rest._split(common)
            return high % (divisor // common) * common + low
        for atom, factor in rest.terms.items():
            if isinstance(atom, Remainder) and factor * atom.divisor % divisor == 0:
                return (rest - atom.index * factor + atom.dividend * factor) % divisor
        return Remainder(rest, divisor).index

    def _split(self, divisor: int) -> tuple[Dim, Dim]:
        """`whole` and `rest` such that self = divisor * whole + rest, with rest never negative."""
        whole: dict[Atom, int] = {}
        rest: dict[Atom, int] = {}
        for atom, factor in self.terms.items():
            times, left = divmod(factor, divisor) if factor < 0 or factor % divisor == 0 else (0, factor)
            if times:
                whole[atom] = times
            if left:
                rest[atom] = left
        times, left = divmod(self.constant, divisor)
        return _make(whole, times), _make(rest, left)

    def _common_factor(self, divisor: int) -> int | None:
        """The greatest factor of `divisor` below which the smaller terms cannot carry: 4 for (4 * a + b[4]) // 12."""
        for common in sorted({math.gcd(factor, divisor) for factor in self.terms.values()}, reverse=True):
            if common > 1 and upper(self._split(common)[1]) < common:
                return common
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def __repr__(self) -> str:
        parts = sorted(atom.key if factor == 1 else f"{atom.key} * {factor}" for atom, factor in self.terms.items())
        parts += [str(self.constant)] if self.constant else []
        return parts[0] if len(parts) == 1 else f"({' + '.join(parts)})"


Dim = int | Index
Shape = tuple[Dim, ...]


def _make(terms: dict[Atom, int], constant: int) -> Dim:
    return Index(terms, constant) if terms else constant


def _merged(terms: dict[Atom, int], more: dict[Atom, int], scale: int) -> dict[Atom, int]:
    merged = dict(terms)
    for atom, factor in more.items():
        if total := merged.get(atom, 0) + factor * scale:
            merged[atom] = total
        else:
            del merged[atom]
    return merged


def _recombined(terms: dict[Atom, int], constant: int) -> Dim:
    """Undo `x // n * n + x % n`, which is what a reshape of contiguous data leaves behind."""
    for atom, factor in terms.items():
        if not isinstance(atom, Remainder) or isinstance(atom.quotient, int):
            continue
        scale = factor * atom.divisor
        if all(terms.get(part) == scale * times for part, times in atom.quotient.terms.items()):
            rest = _merged(_merged(terms, {atom: factor}, -1), atom.quotient.terms, -scale)
            return _make(rest, constant - scale * atom.quotient.constant) + atom.dividend * factor
        for other, other_factor in terms.items():
            if isinstance(other, Remainder) and other_factor == scale and other.dividend == atom.quotient:
                rest = _merged(terms, {atom: factor, other: scale}, -1)
                return _make(rest, constant) + atom.dividend % (atom.divisor * other.divisor) * factor
    return _make(terms, constant)


def lower(value: Dim) -> int:
    return value if isinstance(value, int) else value.lo


def upper(value: Dim) -> int:
    return value if isinstance(value, int) else value.hi


def variables(value: Dim) -> frozenset[Var]:
    return frozenset() if isinstance(value, int) else value.variables


def xor(value: Dim, pattern: Dim) -> Dim:
    """Neither is negative. The bits above those of `pattern` stay affine."""
    size = 1 << upper(pattern).bit_length()
    low = value % size
    if isinstance(low, int) and isinstance(pattern, int):
        return value - low + (low ^ pattern)
    return value // size * size + (Xor(low, pattern).index if low != 0 else pattern)


def stride_of(value: Dim, variable: Var) -> int | None:
    """How far `value` moves when `variable` grows by one; None unless that is always the same."""
    if isinstance(value, int):
        return 0
    if any(variable in atom.variables for atom in value.terms if atom != variable):
        return None
    return value.terms.get(variable, 0)


def divisors_of(value: Dim, variable: Var) -> Iterator[int]:
    """What `variable` is divided by in it: the lengths of the runs within which it moves evenly."""
    for atom in () if isinstance(value, int) else value.terms:
        if isinstance(atom, Quotient | Remainder):
            direct = stride_of(atom.dividend, variable) == 1
            yield from [atom.divisor] if direct else divisors_of(atom.dividend, variable)


def known_factor(value: Dim) -> int:
    """A number that always divides `value`; 0 if it is always 0."""
    return abs(value) if isinstance(value, int) else math.gcd(value.constant, *value.terms.values())


def substitute(value: Dim, bindings: Mapping[Var, Dim]) -> Dim:
    if isinstance(value, int):
        return value
    kept: dict[Atom, int] = {}
    changed: Dim = 0
    for atom, factor in value.terms.items():
        if isinstance(atom, Var) and atom in bindings:
            changed += bindings[atom] * factor
        elif isinstance(atom, Quotient | Remainder) and not atom.variables.isdisjoint(bindings):
            dividend = substitute(atom.dividend, bindings)
            changed += (dividend // atom.divisor if isinstance(atom, Quotient) else dividend % atom.divisor) * factor
        elif isinstance(atom, Xor) and not atom.variables.isdisjoint(bindings):
            changed += xor(*(substitute(side, bindings) for side in atom.sides)) * factor
        else:
            kept[atom] = factor
    return _make(kept, value.constant) + changed


def capacity(shape: Iterable[Dim]) -> int:
    """The elements that a buffer of this shape holds: a symbolic axis is laid out at its greatest size."""
    return math.prod(map(upper, shape))


def flatten(indices: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    flat: Dim = 0
    for index, size in zip(indices, shape, strict=True):
        flat = flat * upper(size) + index
    return flat


def unflatten(flat: Dim, shape: Sequence[Dim]) -> Shape:
    """The outermost axis that is longer than 1 takes no remainder, so it shows an index that is out of range."""
    indices: list[Dim] = []
    stride = total = capacity(shape)
    for size in map(upper, shape):
        outermost = stride == total
        stride //= size
        indices.append(0 if size == 1 else flat // stride if outermost else flat // stride % size)
    return tuple(indices)
