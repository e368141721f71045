"""What all attention templates share: sizes, reading operands, masks, dropout, and what may be skipped."""

import math
from typing import NamedTuple

from baregpu.compiler.graph.attention import DROPOUT_SHIFT, AnyAttention, Attention, Operands
from baregpu.compiler.graph.node import Kind, Node
from baregpu.compiler.index import Dim, Shape, flatten, upper
from baregpu.compiler.ops import Op
from baregpu.compiler.tile.clamp import clamped
from baregpu.compiler.tile.expr import TRUE, Computed, Expr, all_of, below, constant, index_value, where
from baregpu.compiler.tile.functions import compute, convert
from baregpu.compiler.tile.fused import Elements, Fused, inside
from baregpu.compiler.tile.maths.exponential import exp_of_nonpositive
from baregpu.compiler.tile.maths.floats import at_least, at_most
from baregpu.core.dtypes import bool_, uint64


def operands_of(fused: Fused, callee: type[AnyAttention]) -> Operands | None:
    """None if the kernel is not a call of that callee."""
    root = fused.root
    if root.op is not Kind.CALL or not isinstance(root.arg.callee, callee):
        return None
    return root.arg.callee.operands(root.sources)


def training_problem(fused: Fused) -> str | None:
    """For a forward template that sums a score in another order than the backward pass does."""
    trained = isinstance(fused.callee, Attention) and fused.callee.trained
    return "it serves no attention that a backward pass may follow" if trained else None


class Sizes(NamedTuple):
    batch: Shape
    group: int
    queries: Dim
    keys: Dim
    width: int
    value_width: int

    @staticmethod
    def of(given: Operands) -> "Sizes":
        *batch, group, queries, width = given.query.shape
        keys, value_width = given.value.shape[-2:]
        return Sizes(tuple(batch), upper(group), queries, keys, upper(width), upper(value_width))


def weight(score: Expr, peak: Expr) -> Expr:
    """exp(score - peak), for a peak that is not below the score, and has been through `settled_peak`."""
    return exp_of_nonpositive(score - peak)


def settled_peak(peak: Expr) -> Expr:
    """0 for a row that has seen no key, so that all its weights are 0."""
    return where(peak.equals(-math.inf), peak.like(0), peak)


def settled_total(total: Expr) -> Expr:
    return where(total.equals(0), total.like(1), total)


class Reader:
    """A `row` is the indices (*batch, head in the group, query). Any index may lie beyond its axis."""

    def __init__(self, given: Operands, elements: Elements) -> None:
        self.given = given
        self.elements = elements
        self.sizes = Sizes.of(given)
        self.scale = self.read(given.scale, ())
        self.offset = None if given.diagonal is None else self._offset(given.diagonal)
        """Query i sees no key after i + offset. None if attention is not causal."""

    def _offset(self, diagonal: Node) -> Dim:
        queries, keys = upper(self.sizes.queries), upper(self.sizes.keys)
        if diagonal.op is Kind.RANGE:
            return clamped(diagonal.arg[0] + queries, queries + keys) - queries
        first = at_most(at_least(self.read(diagonal, (0,)), -queries), keys)
        return Computed(first + queries, queries + keys).index - queries

    def read(self, source: Node | None, indices: Shape, mask: Expr = TRUE) -> Expr:
        """In the source's own dtype. Zero outside it, and where `mask` is false."""
        assert source is not None
        mask = all_of([mask, inside(indices, source.shape)])
        return where(mask, self.elements.read(source, indices, mask), constant(0, source.dtype))

    def widened(self, source: Node | None, indices: Shape, mask: Expr = TRUE) -> Expr:
        return convert(self.read(source, indices, mask), self.given.working)

    def write(self, number: int, indices: Shape, value: Expr, mask: Expr = TRUE) -> None:
        """Round the value to that result's dtype and store it, unless it lies outside."""
        dtype, shape = self.elements.fused.root.arg.results[number]
        mask = all_of([mask, inside(indices, shape)])
        self.elements.kernel.store(self.elements.outputs[number], flatten(indices, shape), convert(value, dtype), mask)

    def score(self, scaled: Expr, row: Shape, key: Dim, mask: Expr | None = None) -> Expr:
        """A scaled product with the masks applied: -inf for a key that the row does not see, or that does not exist.

        Pass the element of `Operands.mask` if it is at hand, in any dtype.
        """
        seen = [below(key, self.sizes.keys)]
        if self.offset is not None:
            seen.append(below(key, row[-1] + self.offset + 1))
        if self.given.mask is not None:
            mask = self.read(self.given.mask, (*row, key)) if mask is None else mask
            if self.given.mask.dtype is bool_:
                seen.append(convert(mask, bool_))
            else:
                scaled += mask
        return where(all_of(seen), scaled, scaled.like(-math.inf))

    def dropped(self, x: Expr, row: Shape, key: Dim) -> Expr:
        """`x` times the factor that dropout gives that weight, if there is dropout."""
        return self.thinned(self.gained(x), row, key)

    def gained(self, x: Expr) -> Expr:
        return x if self.given.gain is None else x * self.read(self.given.gain, ())

    def thinned(self, x: Expr, row: Shape, key: Dim) -> Expr:
        """Zero if that weight is dropped."""
        given = self.given
        if given.counters is None:
            return x
        counter = self.read(given.counters, row) + index_value(key, uint64)
        bits = compute(Op.PHILOX_LOW, counter, self.read(given.draw, ()), self.read(given.seed, ()))
        return where(bits >> DROPOUT_SHIFT < self.read(given.threshold, ()), x, x.like(0))

    def keys_seen_by_any(self, end: Dim) -> Dim:
        """The queries before `end` see no key from this one on."""
        return self.sizes.keys if self.offset is None else clamped(end + self.offset, self.sizes.keys)

    def keys_seen_by_all(self, first: Dim) -> Dim:
        """The keys before this one exist, and the diagonal hides them from no query from `first` on."""
        return self.keys_seen_by_any(first + 1)

    def first_query(self, key: Dim) -> Dim:
        """The queries before this one see no key from `key` on."""
        return 0 if self.offset is None else clamped(key - self.offset, self.sizes.queries)
