"""A stable merge sort, and binary search.

Values become unsigned keys with the same order. Each key travels with its position as a record of one or two
64-bit words. The length of the sorted runs is data, so one kernel serves every pass.
"""

from baregpu.compiler.graph import build, windows
from baregpu.compiler.graph.build import combine
from baregpu.compiler.graph.node import Kind, Node, untracked
from baregpu.compiler.index import upper
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import integer, uint32, uint64
from baregpu.core.units import align_up

FIRST_RUN = 16
"""Runs of this length are sorted by counting, and each thread of a merge writes this many records."""
HALF_WORD = 32


def order_key(x: Node) -> Node:
    """Unsigned integers that compare as `x` does, with the two zeros equal and every NaN greatest."""
    x = build.widened(untracked(x))
    unsigned = uint64 if x.dtype.bits == uint64.bits else uint32
    if x.dtype.kind in ("bool", "uint"):
        return build.cast(x, unsigned)
    sign, ones = 1 << unsigned.bits - 1, (1 << unsigned.bits) - 1
    if x.dtype.kind == "int":
        return combine(Op.XOR, build.cast(build.cast(x, integer(unsigned.bits, signed=True)), unsigned), sign)
    bits = build.derive(Op.BITCAST, unsigned, x.shape, (x,))
    key = build.choose(combine(Op.LESS_EQUAL, bits, sign), combine(Op.OR, bits, sign), combine(Op.XOR, bits, ones))
    return build.choose(combine(Op.EQUAL, x, x), key, ones)


def argsort(x: Node, axis: int, descending: bool = False) -> Node:
    """Equal elements keep their order, in either direction."""
    length, last = x.shape[axis], len(x.shape) - 1
    dtype = build.position_dtype(length)
    if upper(length) <= 1 or 0 in x.shape:
        return build.constant(0, dtype, x.shape)
    keys = order_key(build.move_axis(x, axis, last))
    greatest = keys.dtype.limits[1]
    if descending:
        keys = combine(Op.XOR, keys, greatest)
    padded = upper(length) if upper(length) <= FIRST_RUN else align_up(upper(length), FIRST_RUN)
    records = _sorted(_records(windows.pad_axis(keys, last, 0, padded - length, greatest)))
    words = records.shape[-1]
    order = build.reshape(build.narrow(records, last + 1, words - 1, 1), records.shape[:-1])
    order = build.cast(build.cast(order, uint32) if words == 1 else order, dtype)
    return build.move_axis(build.narrow(order, last, 0, length), last, axis)


def _records(keys: Node) -> Node:
    shape = (*keys.shape, 1)
    wide = build.reshape(build.cast(keys, uint64), shape)
    positions = build.positions(shape, len(shape) - 2, uint64)
    if keys.dtype is uint32 and upper(keys.shape[-1]) <= 1 << HALF_WORD:
        return combine(Op.OR, combine(Op.SHIFT_LEFT, wide, HALF_WORD), positions)
    return build.concat([wide, positions], len(shape) - 1)


def _sorted(records: Node) -> Node:
    length = upper(records.shape[-2])
    records = build.derive(Kind.SORT_RUNS, uint64, records.shape, (records,), min(length, FIRST_RUN))
    run = build.constant(FIRST_RUN // 2, build.position_dtype(length))
    for _ in range(((length - 1) // FIRST_RUN).bit_length()):
        run = build.stored(combine(Op.ADD, run, run))
        records = build.derive(Kind.MERGE, uint64, records.shape, (records, run), FIRST_RUN)
    return records


def search(ordered: Node, values: Node, axis: int, right: bool = False) -> Node:
    """For each value, how many elements of its line of `ordered` are less, or with `right`, not greater."""
    dtype = build.position_dtype(ordered.shape[axis])
    if 0 in ordered.shape:
        return build.constant(0, dtype, values.shape)
    if not ordered.dtype.is_integer:
        ordered, values = order_key(ordered), order_key(values)
    return build.derive(Kind.SEARCH, dtype, values.shape, (ordered, values), (axis, right))
