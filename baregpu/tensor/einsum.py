"""Einstein summation, as NumPy's, by matrix products of two operands at a time."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Dim, capacity
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import bool_
from baregpu.tensor import arithmetic, shapes, tensor
from baregpu.tensor.linalg import contract
from baregpu.tensor.tensor import Tensor, derived, node_of

MAX_OPERANDS = 64
_TERM = re.compile(r"[A-Za-z]{0,52}(\.\.\.[A-Za-z]{0,52})?")


class _Term(NamedTuple):
    value: Node
    labels: list[str]
    """One for each axis: a letter, or for an axis of the ellipsis, its place from the end."""


def einsum(subscripts: str, /, *operands: Tensor) -> Tensor:
    """Axes of size 1 broadcast. The pair whose product shrinks the data most goes first."""
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum takes its subscripts as a str, not {type(subscripts).__name__}")
    if not 1 <= len(operands) <= MAX_OPERANDS:
        raise ValueError(f"einsum takes 1 to {MAX_OPERANDS} operands, not {len(operands)}")
    nodes = [node_of(operand) for operand in operands]
    tensor.operands(*operands)
    if (dtype := arithmetic.result_dtype(nodes)) is bool_:
        raise TypeError("einsum is not defined for bool")
    try:
        inputs, output = _parse(subscripts, nodes)
        sizes = _sizes(inputs, nodes)
    except ValueError as error:
        raise ValueError(f"einsum {subscripts[:200]!r} of shapes {[x.shape for x in nodes]}: {error}") from None
    terms = [_plain(build.widened(build.cast(x, dtype)), labels) for x, labels in zip(nodes, inputs, strict=True)]
    value, labels = _product(terms, output, sizes)
    value = build.permute(value, [labels.index(label) for label in output if label in labels])
    shape = shapes.within_limits(tuple(sizes[label] for label in output))
    return derived(operands[0], build.cast(build.reshape(value, shape), dtype))


def _parse(subscripts: str, nodes: Sequence[Node]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(nodes):
        raise ValueError(f"it names {len(terms)} operands")
    if not all(map(_TERM.fullmatch, [*terms, right])):
        raise ValueError("a term is made of letters and at most one ellipsis")
    unnamed = [len(x.shape) - len(term.replace("...", "")) for term, x in zip(terms, nodes, strict=True)]
    for term, count in zip(terms, unnamed, strict=True):
        if count < 0 or (count and "..." not in term):
            raise ValueError(f"{term!r} does not name each axis of its operand once")
    counts = Counter(filter(str.isalpha, left))
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    if max(unnamed) and "..." not in right:
        raise ValueError("the result needs an ellipsis too")
    output = _labels(right, max(unnamed))
    if len(set(output)) != len(output) or not set(filter(str.isalpha, right)) <= set(counts):
        raise ValueError("the result's letters must differ, and come from the operands")
    return list(map(_labels, terms, unnamed)), output


def _labels(term: str, unnamed: int) -> list[str]:
    before, _, after = term.partition("...")
    return [*before, *(f"axis {place} of ..." for place in range(-unnamed, 0)), *after]


def _sizes(inputs: Sequence[list[str]], nodes: Sequence[Node]) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {}
    for labels, x in zip(inputs, nodes, strict=True):
        own: dict[str, Dim] = {}
        for label, size in zip(labels, x.shape, strict=True):
            known = sizes.get(label, 1)
            if own.setdefault(label, size) != size or len({known, size} - {1}) > 1:
                raise ValueError(f"the sizes of {label!r} differ")
            sizes[label] = known if size == 1 else size
    return sizes


def _plain(x: Node, labels: list[str]) -> _Term:
    """Without its axes of size 1, and with the diagonal in the place of each repeated label."""
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    x = build.reshape(x, tuple(size for size in x.shape if size != 1))
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        others = [axis for axis in range(len(labels)) if axis not in pair]
        x = build.permute(x, others + pair)
        flat = build.reshape(x, (*x.shape[:-2], shapes.merged(x.shape[-2:])))
        x = build.slice_of(flat, (*[(0, 1)] * len(others), (0, capacity(x.shape[-1:]) + 1)), x.shape[:-1])
        labels = [*(labels[axis] for axis in others), repeated[0]]
    return _Term(x, labels)


def _summed(term: _Term, kept: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return _Term(build.reduce(Op.ADD, term.value, axes), [label for label in term.labels if label in kept])


def _product(terms: list[_Term], output: list[str], sizes: dict[str, Dim]) -> _Term:
    uses = Counter(label for labels in [output, *(term.labels for term in terms)] for label in labels)
    terms = [_summed(term, [label for label in uses if uses[label] > 1]) for term in terms]

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        a, b = (terms[number] for number in pair)
        own = Counter(a.labels + b.labels)
        result = capacity(sizes[label] for label in own if own[label] < uses[label])
        return set(a.labels).isdisjoint(b.labels), result - capacity(a.value.shape) - capacity(b.value.shape)

    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=cost)
        b, a = terms.pop(second), terms.pop(first)
        shared = {label: (axis, b.labels.index(label)) for axis, label in enumerate(a.labels) if label in b.labels}
        batch = [label for label in shared if uses[label] > 2]
        summed = [shared[label] for label in shared if label not in batch]
        value = contract(a.value, b.value, summed, [shared[label] for label in batch])
        terms.append(_Term(value, batch + [label for label in a.labels + b.labels if label not in shared]))
        uses.subtract(batch)
    return terms[0]
