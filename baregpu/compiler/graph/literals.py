"""Lets graphs that differ only in offsets and scalars share one program.

Such a number is compiled in, where it helps the compiler, until it is seen to change. From then on it is a symbol.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from baregpu.compiler.graph.node import VIEWS, Kind, Node, node
from baregpu.compiler.index import Dim, Var, upper
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import bool_, integer

MAX_RANGE_START = 1 << 56
FIXED_EXPONENTS = frozenset(halves / 2 for halves in range(-6, 7))
"""These stay compiled in: a kernel multiplies some of them out, which rounds otherwise than the general power."""


class Literal(NamedTuple):
    value: int
    greatest: int


def outline(order: Sequence[Node]) -> tuple[Hashable, list[Literal]]:
    """The structure of a graph without symbols, with its literals taken out."""
    numbers: dict[Node, int] = {}
    structure, literals = [], []
    fixed = _fixed_exponents(order)
    for each in order:
        numbers[each] = len(numbers)
        own = [] if each in fixed else _literals(each)
        literals += own
        arg = None if each.op is Kind.BUFFER else _argument(each, [0] * len(own)) if own else each.arg
        structure.append((each.op, each.dtype, each.shape, arg, len(own), *map(numbers.__getitem__, each.sources)))
    return tuple(structure), literals


def _fixed_exponents(order: Sequence[Node]) -> set[Node]:
    found = set()
    for exponent in (each.sources[1] for each in order if each.op is Op.POW):
        while exponent.op in VIEWS or exponent.op is Op.CAST:
            exponent = exponent.sources[0]
        if exponent.op is Kind.CONSTANT and exponent.dtype.decode(exponent.arg) in FIXED_EXPONENTS:
            found.add(exponent)
    return found


def _literals(each: Node) -> list[Literal]:
    if each.op is Kind.CONSTANT and each.dtype is not bool_:
        return [Literal(each.arg, (1 << each.dtype.bits) - 1)]
    if each.op is Kind.RANGE and 0 <= each.arg[0] <= MAX_RANGE_START:
        return [Literal(each.arg[0], MAX_RANGE_START)]
    if each.op in (Kind.SLICE, Kind.UPDATE, Kind.PAD):
        whole = each.sources[0].shape if each.op is Kind.SLICE else each.shape
        return [Literal(start, upper(size)) for (start, _), size in zip(each.arg, whole, strict=True)]
    return []


def _argument(each: Node, values: Sequence[Dim]) -> object:
    if each.op is Kind.CONSTANT:
        return values[0]
    if each.op is Kind.RANGE:
        return values[0], each.arg[1]
    return tuple((value, step) for value, (_, step) in zip(values, each.arg, strict=True))


class Pattern:
    """For each literal of an outline, the value that it has always had, or its symbol."""

    def __init__(self, literals: Sequence[Literal], before: Pattern | None = None) -> None:
        """Fits `literals`, and all that `before` fits. Literals that have always been equal share a symbol."""
        earlier = before.places if before else [literal.value for literal in literals]
        symbols: dict[tuple[int | Var, Literal], Var] = {}
        self.places: list[int | Var] = []
        for old, literal in zip(earlier, literals, strict=True):
            if old != literal.value:
                old = symbols.setdefault((old, literal), Var(f"literal{len(symbols)}", literal.greatest))
            self.places.append(old)
        self.symbols = list(symbols.values())

    def values(self, literals: Sequence[Literal]) -> list[int] | None:
        """Those of the symbols, or None if the literals do not fit."""
        found: dict[Var, int] = {}
        for place, (value, _) in zip(self.places, literals, strict=True):
            if value != (place if isinstance(place, int) else found.setdefault(place, value)):
                return None
        return [found[symbol] for symbol in self.symbols]

    def applied(self, order: Sequence[Node]) -> dict[Node, Node]:
        """Each node, with the symbols put in."""
        new: dict[Node, Node] = {}
        places, fixed = iter(self.places), _fixed_exponents(order)
        for each in order:
            own = [] if each in fixed else [next(places) for _ in _literals(each)]
            values = [place if isinstance(place, int) else place.index for place in own]
            if each.op is Kind.BUFFER:
                new[each] = each
            elif each.op is Kind.CONSTANT and own and isinstance(own[0], Var):
                bits = node(Kind.RANGE, integer(each.dtype.bits, signed=False), (), (), (values[0], 0))
                new[each] = bits if bits.dtype is each.dtype else node(Op.BITCAST, each.dtype, (), (bits,))
            else:
                sources = tuple(new[source] for source in each.sources)
                new[each] = node(each.op, each.dtype, each.shape, sources, _argument(each, values) if own else each.arg)
        return new
