"""Running sums and products, in linear work."""

from baregpu.compiler.graph import build, windows
from baregpu.compiler.graph.node import Kind, Node
from baregpu.compiler.index import upper
from baregpu.compiler.ops import Op
from baregpu.core.units import ceil_div

SERIAL_LENGTH = 128
"""One thread walks an axis up to this long. A longer one goes in chunks, whose totals are scanned in turn."""
CHUNK = 64


def scan(op: Op, x: Node, axis: int) -> Node:
    """Element i combines the elements 0 to i. Half precision is carried in float32."""
    return build.cast(_scan(op, build.widened(x), axis), x.dtype)


def exclusive_scan(op: Op, x: Node, axis: int) -> Node:
    """Element i combines the elements before i."""
    shifted = windows.pad_axis(scan(op, x, axis), axis, 1, 0, build.identity(op, x.dtype))
    return build.narrow(shifted, axis, 0, x.shape[axis])


def backward_sums(x: Node, axis: int) -> Node:
    """Element i is the sum of the elements from i on."""
    return windows.flip(scan(Op.ADD, windows.flip(x, [axis]), axis), [axis])


def _scan(op: Op, x: Node, axis: int) -> Node:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if upper(length) <= 1 or 0 in x.shape:
        return x
    if upper(length) <= SERIAL_LENGTH:
        return build.derive(Kind.SCAN, x.dtype, x.shape, (x,), (axis, op))
    chunks = ceil_div(upper(length), CHUNK)
    whole = windows.pad_axis(x, axis, 0, chunks * CHUNK - length, build.identity(op, x.dtype))
    local = _scan(op, build.reshape(whole, (*before, chunks, CHUNK, *after)), axis + 1)
    carried = exclusive_scan(op, build.narrow(local, axis + 1, CHUNK - 1, 1), axis)
    total = build.elementwise(op, build.broadcast(carried, local.shape), local)
    return build.narrow(build.reshape(total, whole.shape), axis, 0, length)
