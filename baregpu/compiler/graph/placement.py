"""Graphs on several devices. A node is on the device of its user, down to the next RECEIVE."""

from collections.abc import Sequence

from baregpu.compiler.graph.node import Kind, Node
from baregpu.core.errors import CompileError

Placed = tuple[int, Node]
"""A device's number, and a node that is computed there."""


def separated(leaves: Sequence[Placed], outputs: Sequence[Placed], device_count: int) -> dict[Placed, Node]:
    """The graph with a node of its own for each device that computes one, and with parameters for the leaves.

    These nodes are not interned, since equal work on two devices is not the same work.
    """
    new = {
        (device, leaf): Node(Kind.PARAMETER, leaf.dtype, leaf.shape, (), number)
        for number, (device, leaf) in enumerate(leaves)
    }
    if len(new) < len(leaves):
        raise CompileError("a leaf is listed twice for one device")
    stack = list(outputs)[::-1]
    while stack:
        device, each = placed = stack[-1]
        if placed in new:
            stack.pop()
            continue
        if not 0 <= device < device_count:
            raise CompileError(f"{each} is placed on device {device} of {device_count}")
        if each.op in (Kind.BUFFER, Kind.PARAMETER):
            raise CompileError(f"device {device} reads {each}, which is none of its leaves")
        sources = [(each.arg if each.op is Kind.RECEIVE else device, source) for source in each.sources]
        if missing := [source for source in sources if source not in new]:
            stack += missing[::-1]
        elif each.op is Kind.RECEIVE and each.arg == device:
            new[placed] = new[sources[0]]
        else:
            new[placed] = Node(each.op, each.dtype, each.shape, tuple(new[source] for source in sources), each.arg)
    return new
