"""Graphs on several devices. A node is on the device of its user, down to the next RECEIVE."""

from collections import Counter
from collections.abc import Collection, Sequence

from baregpu.compiler.graph.memory import ALIGNMENT
from baregpu.compiler.graph.node import REDUCTIONS, ROUTINES, Kind, Node
from baregpu.core.errors import CompileError

Placed = tuple[int, Node]
"""A device's number, and a node that is computed there."""

LEAST_SHARE_SENT = 4
"""A value is stored whole, for slices to be sent from, if they add up to one part in this many."""
_IN_MEMORY = frozenset([Kind.PARAMETER, Kind.STORED, Kind.UPDATE, Kind.PIECES, *REDUCTIONS, *ROUTINES])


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
            new[placed].line = each.line
    return new


def as_pieces(order: Sequence[Node], outputs: Collection[Node]) -> None:
    """Turn each RECEIVE of a separated graph into PIECES, and with it the moves around it that need no kernel."""
    ranges: dict[Node, tuple[Node, int]] = {}
    sent: Counter[Node] = Counter()
    for each in order:
        ranges[each] = (each, 0)
        if (offset := _offset_in_source(each)) is not None:
            base, start = ranges[each.sources[0]]
            ranges[each] = (base, start + offset)
        elif each.op is Kind.RECEIVE:
            sent[ranges[each.sources[0]][0]] += each.nbytes
    divided = {base for base, nbytes in sent.items() if nbytes * LEAST_SHARE_SENT >= base.nbytes}
    arriving: set[Node] = set()

    def located(part: Node) -> tuple[Node, int]:
        base, offset = ranges[part]
        in_memory = base.op in _IN_MEMORY or base in divided or base in outputs
        return (base, offset) if in_memory or base.nbytes == part.nbytes else (part, 0)

    for each in order:
        base, offset = ranges[each]
        joins = each.op is Kind.STORED or _joins_end_to_end(each) or (each.op is Kind.RESHAPE and each in outputs)
        if each.op is Kind.RECEIVE or (joins and any(ranges[part][0] in arriving for part in each.sources)):
            parts = each.sources
            arriving.add(each)
        elif each.op is Kind.SLICE and base is not each and base in divided and offset % ALIGNMENT == 0:
            parts = (each,)  # With the offset out of it, the kernel that sums a share is the same on every device.
        else:
            continue
        places = list(map(located, parts))
        each.arg = tuple((offset, part.nbytes) for part, (_, offset) in zip(parts, places, strict=True))
        each.op, each.sources = Kind.PIECES, tuple(source for source, _ in places)


def _offset_in_source(view: Node) -> int | None:
    """In bytes, if the node is one unbroken range of its source's memory."""
    if view.op is Kind.RESHAPE:
        return 0
    if view.op is not Kind.SLICE or not view.nbytes:
        return None
    offset, within_row = 0, False
    for (start, step), size, whole in zip(view.arg, view.shape, view.sources[0].shape, strict=True):
        if not (isinstance(start, int) and isinstance(size, int) and isinstance(whole, int)):
            return None
        if (size > 1 and step != 1) or (within_row and size != whole):
            return None
        offset, within_row = offset * whole + start, within_row or size > 1
    return offset * view.dtype.itemsize


def _joins_end_to_end(each: Node) -> bool:
    return (
        each.op is Kind.CONCAT
        and all(size == 1 for size in each.shape[: each.arg])
        and all(isinstance(part.shape[each.arg], int) for part in each.sources)
    )
