"""Runs narrow SSA in NumPy, as unkindly as `narrow/codes.py` allows: estimates are off, and what is undefined is noise.

It also checks every value against the span that the compiler claims for it.
"""

import numpy as np

from baregpu.compiler.ir3.narrow.codes import Narrow
from baregpu.compiler.ir3.narrow.lower import narrow
from baregpu.compiler.ssa.ir import Code
from baregpu.compiler.ssa.lower import lower_tile
from baregpu.compiler.tile.expr import load
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.chips import A630
from baregpu.core.dtypes import as_dtype, bool_, uint8

THREADS = 64
ESTIMATE_ERRORS = [-7, -2, 0, 2, 7]
RNG = np.random.default_rng(0)


def noise(like):
    return RNG.integers(0, 2**32, like.shape, dtype=np.uint32)


def signed(x):
    return x.view(np.int32)


def real(x):
    return np.where(x & 0x7F800000, x, x & 0x80000000).view(np.float32)


def word(x):
    return real(x.astype(np.float32).view(np.uint32)).view(np.uint32)


def estimate(x):
    ordinary = (abs(x) > 2e-38) & (abs(x) < 3e38)
    return np.where(ordinary, word(x) + RNG.choice(ESTIMATE_ERRORS, x.shape).astype(np.uint32), word(x))


def truncated(x, least, limit):
    return np.where((real(x) > least - 1) & (real(x) < limit), real(x).astype(np.int64).astype(np.uint32), noise(x))


def on_signed(function):
    return lambda *operands: function(*map(signed, operands))


def on_reals(function, finish=word):
    return lambda *operands: finish(function(*map(real, operands)))


MEANINGS = {
    Narrow.ADD: np.add,
    Narrow.SUBTRACT: np.subtract,
    Narrow.MULTIPLY_U16: lambda a, b: (a & 0xFFFF) * (b & 0xFFFF),
    Narrow.MULTIPLY_U24: lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF),
    Narrow.MULTIPLY_S24: on_signed(lambda a, b: (a << 8 >> 8) * (b << 8 >> 8)),
    Narrow.CROSS_ADD: lambda a, b, c: ((a & 0xFFFF) * (b >> 16) << 16) + c,
    Narrow.AND: np.bitwise_and,
    Narrow.OR: np.bitwise_or,
    Narrow.XOR: np.bitwise_xor,
    Narrow.SHIFT_LEFT: lambda a, b: a << (b & 31),
    Narrow.SHIFT_RIGHT_U: lambda a, b: a >> (b & 31),
    Narrow.SHIFT_RIGHT_S: on_signed(lambda a, b: a >> (b & 31)),
    Narrow.MIN_U: np.minimum,
    Narrow.MAX_U: np.maximum,
    Narrow.MIN_S: on_signed(np.minimum),
    Narrow.MAX_S: on_signed(np.maximum),
    Narrow.LEADING_ZEROS: lambda a: np.where(a, 32 - np.frexp(a)[1], noise(a)),
    Narrow.LESS_U: np.less,
    Narrow.LESS_S: on_signed(np.less),
    Narrow.LESS_EQUAL_U: np.less_equal,
    Narrow.LESS_EQUAL_S: on_signed(np.less_equal),
    Narrow.EQUAL: np.equal,
    Narrow.NOT_EQUAL: np.not_equal,
    Narrow.SELECT: np.where,
    Narrow.FROM_BOOL: np.asarray,
    Narrow.ADD_F: on_reals(np.add),
    Narrow.MULTIPLY_F: on_reals(np.multiply),
    Narrow.MULTIPLY_ADD_F: on_reals(lambda a, b, c: real(word(a * b)) + c),
    Narrow.NEGATE_F: on_reals(np.negative),
    Narrow.ABS_F: on_reals(np.abs),
    Narrow.FLOOR_F: on_reals(np.floor),
    Narrow.CEIL_F: on_reals(np.ceil),
    Narrow.TRUNC_F: on_reals(np.trunc),
    Narrow.ROUND_F: on_reals(np.rint),
    Narrow.RECIPROCAL_F: on_reals(np.reciprocal, estimate),
    Narrow.INVERSE_ROOT_F: on_reals(lambda a: 1 / np.sqrt(a.astype(float)), estimate),
    Narrow.LESS_F: on_reals(np.less, np.asarray),
    Narrow.LESS_EQUAL_F: on_reals(np.less_equal, np.asarray),
    Narrow.EQUAL_F: on_reals(np.equal, np.asarray),
    Narrow.NOT_EQUAL_F: on_reals(np.not_equal, np.asarray),
    Narrow.SIGNED_TO_FLOAT: on_signed(word),
    Narrow.UNSIGNED_TO_FLOAT: word,
    Narrow.FLOAT_TO_SIGNED: lambda a: truncated(a, np.float64(-(2**31)), 2**31),
    Narrow.FLOAT_TO_UNSIGNED: lambda a: truncated(a, 0, 2**32),
    Narrow.HALF_TO_FLOAT: lambda a: word(np.where(a & 0x7C00, a, a & 0x8000).astype(np.uint16).view(np.float16)),
    Narrow.FLOAT_TO_HALF: lambda a: np.where(
        abs(real(a)) < 2**-14, noise(a) >> 16, real(a).astype(np.float16).view(np.uint16)
    ),
    Narrow.WIDEN: np.asarray,
    Narrow.NARROW: lambda a: a & 0xFFFF,
}


class Run:
    """All threads of a grid along x, in step."""

    def __init__(self, function, arguments):
        self.arguments = arguments
        self.memory = dict(zip(function.parameters, arguments, strict=True))
        self.threads = np.arange(function.grid[0] * function.block[0], dtype=np.uint32)
        self.ids = dict(zip((Code.GROUP_ID, Code.THREAD_ID), divmod(self.threads, function.block[0]), strict=True))
        self.values = {}
        with np.errstate(all="ignore"):
            self.body(function.body, np.ones(self.threads.shape, bool))

    def body(self, body, active):
        for each in body.instructions:
            operands = [self.values[operand] for operand in each.operands]
            if each.body:
                self.region(each, active, *operands)
            elif each.op in (Code.LOAD, Code.STORE):
                self.access(each, active, *operands)
            elif each.op is Code.VECTOR:
                self.values[each] = operands
            else:
                result = self.result(each, operands).astype(bool if each.dtype is bool_ else np.uint32)
                lo, hi = each.span
                assert hi - lo >= 2**32 - 1 or np.all(result - np.uint32(lo % 2**32) <= hi - lo, where=active), each.op
                self.values[each] = result

    def result(self, each, operands):
        if each.op is Code.CONSTANT:
            return np.full(self.threads.shape, each.arg[0])
        if each.op is Code.ARGUMENT:
            return np.full(self.threads.shape, self.arguments[each.arg[0]] >> 32 * each.arg[1])
        if each.op is Code.ELEMENTS:
            return operands[0][each.arg[0]]
        return self.ids[each.op] if each.op in self.ids else MEANINGS[each.op](*operands)

    def region(self, each, active, head, *state):
        counts = head.astype(np.int32)
        for step in range(counts[active].max(initial=0)):
            self.values.update(zip(each.body.inputs, [np.full_like(self.threads, step), *state], strict=False))
            self.body(each.body, going := active & (step < counts))
            state = [np.where(going, self.values[new], old) for new, old in zip(each.body.outputs, state, strict=True)]
        self.values.update(zip(each.results, state, strict=True))

    def access(self, each, active, offset, value=None):
        units = self.memory[each.arg.array].view(each.dtype.numpy)
        first = (signed(offset).astype(int) + each.arg.offset) // each.dtype.itemsize
        places = first + np.arange(each.width)[:, None]
        if each.op is Code.STORE:
            units[places[:, active]] = np.reshape(value, places.shape)[:, active]
        else:
            found = units[places * active].astype(np.uint32) | noise(places) & 0xFF00 * (each.dtype is uint8)
            self.values[each] = found[0] if each.width == 1 else found


def narrowed(kernel):
    return narrow(lower_tile(kernel, A630))


def evaluate(function, *arrays):
    """An elementwise function of tile IR."""
    groups = -(-len(arrays[0]) // THREADS)
    kernel, size = TileKernel("elementwise", (groups, 1, 1), (THREADS, 1, 1)), groups * THREADS
    at = kernel.group() * THREADS + kernel.thread()
    value = function(*(load(kernel.pointer(as_dtype(array.dtype), size), at) for array in arrays))
    kernel.store(kernel.pointer(value.dtype, size, writable=True), at, value)
    result = np.zeros(size, value.dtype.numpy)
    Run(narrowed(kernel), [*(np.resize(array, size) for array in arrays), result])
    return result[: len(arrays[0])]
