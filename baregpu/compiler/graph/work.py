"""How much arithmetic and memory traffic a fused kernel stands for, whatever its schedule makes of them."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

from baregpu.compiler.graph.node import ROUTINES, Kind, Node, symbols, topological
from baregpu.compiler.index import Shape, substitute, upper
from baregpu.compiler.ops import CONVERSIONS, Op
from baregpu.core.image import Work

_FREE = CONVERSIONS | {Op.WHERE}
_TWO_OPERATIONS = frozenset([Op.MULTIPLY_ADD, Op.FMA])


def count_work(kernel: Node, values: Sequence[int]) -> Work:
    """`values` are those of the kernel's symbols.

    One sweep from the result back finds how many elements of each node are needed: a slice or a lookup needs few.
    """
    order = topological([kernel])
    bindings = dict(zip(symbols(order), values, strict=True))

    @functools.cache
    def size(shape: Shape) -> int:
        return math.prod(upper(substitute(length, bindings)) for length in shape)

    result = kernel.sources[1] if kernel.op is Kind.UPDATE else kernel
    # Uses with the same path need the same elements.
    uses: defaultdict[Node, dict[object, int]] = defaultdict(dict)
    uses[result][None] = size(result.shape)
    flops = read = 0
    for each in reversed(order):
        needed = min(size(each.shape), sum(uses[each].values()))
        if not needed:
            continue
        if each.op is Kind.PARAMETER:
            read += needed * each.dtype.itemsize
        elif isinstance(each.op, Op) or each.op is Kind.STORED:
            for source in each.sources:
                uses[source].update(uses[each])
            if isinstance(each.op, Op) and each.op not in _FREE and each.sources[0].dtype.is_float:
                flops += needed * (2 if each.op in _TWO_OPERATIONS else 1)
        else:
            if each.op in (Kind.REDUCE, Kind.MATMUL):
                needed *= size(each.sources[0].shape[-1:])
            whole = each.op in ROUTINES or each.op is Kind.FOLD
            for number, source in enumerate(each.sources):
                uses[source][each, number] = size(source.shape) if whole else needed
            if each.dtype.is_float:
                flops += _combinations(each, needed, [size(source.shape) for source in each.sources])
    return Work(flops, read, size(result.shape) * kernel.dtype.itemsize)


def _combinations(each: Node, terms: int, source_sizes: Sequence[int]) -> int:
    match each.op:
        case Kind.MATMUL:
            return 2 * terms
        case Kind.REDUCE:
            return terms
        case Kind.FOLD | Kind.SCAN:
            return source_sizes[0]
        case Kind.SCATTER if each.arg[1]:
            return source_sizes[1]
    return 0
