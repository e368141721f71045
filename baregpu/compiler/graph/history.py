"""Shaping the history of a value, for functions whose gradient is not that of their parts."""

from collections.abc import Callable, Sequence

from baregpu.compiler.graph.node import Kind, Node, Tracked, node, untracked

Gradients = Sequence[Node | None]
"""One for each source, with its shape and dtype. None where no gradient passes."""

Rule = Callable[[Node, Node], Gradients]
"""From a node, and the gradient of its result, to the gradients of its sources."""

CustomRule = Callable[..., Gradients]
"""Called as `rule(gradient, result, *sources)`. It must use no other node that may have a history."""


def with_gradient(result: Node, sources: Sequence[Node], rule: CustomRule) -> Node:
    """`result`, whose gradient goes to `sources` by `rule`, however it was computed."""
    value = untracked(result)
    if value.dtype.is_float and any(source.tracked for source in sources):
        return Tracked(Kind.CUSTOM, tuple(sources), rule, value)
    return value


def with_zero_gradient(result: Node, sources: Sequence[Node]) -> Node:
    """For a result that was folded to a constant: its sources get zeros, and not no gradient at all."""
    return with_gradient(result, sources, _zeros)


def _zeros(_gradient: Node, _result: Node, *sources: Node) -> Gradients:
    return [zeros_like(source) if source.dtype.is_float else None for source in sources]


def zeros_like(x: Node) -> Node:
    """Not made by `build`, which needs this module."""
    zero = node(Kind.CONSTANT, x.dtype, (), (), x.dtype.encode(0))
    if x.shape:
        zero = node(Kind.RESHAPE, x.dtype, (1,) * len(x.shape), (zero,))
    return zero if zero.shape == x.shape else node(Kind.BROADCAST, x.dtype, x.shape, (zero,))


def barrier(value: Node, reason: str) -> Tracked:
    """A value that has a gradient which we cannot compute. A backward pass that reaches it raises `reason`."""
    return Tracked(Kind.BARRIER, (), reason, untracked(value))
