"""The first pass of the Adreno back end is right for any chip that keeps to what Mesa relies on."""

import functools
import operator
import random

import numpy as np
import pytest

import baregpu as bg
from baregpu.compiler.graph import build
from baregpu.compiler.index import Var
from baregpu.compiler.ir3.narrow import lower
from baregpu.compiler.ir3.narrow.codes import Narrow
from baregpu.compiler.ops import Op
from baregpu.compiler.ssa.ir import Code
from baregpu.compiler.tile.expr import Expr, Quick, below, constant, index_value, load, quick, vector_lane
from baregpu.compiler.tile.functions import compute, convert
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.errors import CompileError
from baregpu.tensor.tensor import derived, node_of
from tests.compiler.narrow_ssa import THREADS, Run, evaluate, narrowed
from tests.tensor.test_elementwise import INTEGERS, operands
from tests.tensor.test_numbers import flushed, identical

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def pairs(dtype, count=1000):
    """Also with runs of zeros and of ones, which make ties and long carries, and neighbours, which cancel."""
    rng, (a, b) = np.random.default_rng(1), operands(dtype, count // 4)
    bits = np.frombuffer(rng.bytes(2 * count * dtype.itemsize), f"u{dtype.itemsize}").reshape(2, count)
    right, left = rng.integers(0, dtype.bits, (2, 2, count)).astype(bits.dtype)
    runs = np.concat([bits >> right << left, ~(bits >> right << left), bits >> left << left], axis=1).view(a.dtype)
    near = (a.view(bits.dtype) + rng.integers(-3, 4, a.size).astype(bits.dtype)).view(a.dtype)
    return np.concat([a, runs[0], a]), np.concat([b, runs[1], near])


def check(function, expected, *arrays):
    identical(bg.asarray(evaluate(function, *arrays), device="cpu"), expected, function)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(dtype):
    a, b = pairs(dtype, 300)
    least, greatest = dtype.limits
    for name in ("add", "subtract", "multiply", "less", "less_equal", "floor_divide", "remainder"):
        check(functools.partial(compute, Op(name)), getattr(np, name)(a, b), a, b)
    for number in (7, 32, 100, least, greatest // 3):
        check(lambda x, n=number: x * n + compute(Op.FLOOR_DIVIDE, x, x.like(n)), a * number + a // number, a)
    check(lambda x, y: (x << y) ^ (abs(x) >> y), (a << b % dtype.bits) ^ (abs(a) >> b % dtype.bits), a, b % dtype.bits)
    if dtype.kind == "uint":
        high = (a.astype(object) * b.astype(object) >> dtype.bits).astype(a.dtype)
        check(functools.partial(compute, Op.MULTIPLY_HIGH), high, a, b)


@pytest.mark.parametrize("dtype", [bg.int64, bg.uint64], ids=str)
@pytest.mark.parametrize("length", [16, 17, 24, 25, 32, 33])
def test_short_cuts_end_where_their_operands_stop_fitting(dtype, length):
    a, b = pairs(dtype, 100)
    spare = dtype.bits - length
    for second in (spare, 0):
        check(lambda x, y, n=second: (x >> spare) * (y >> n), (a >> spare) * (b >> second), a, b)
    check(lambda x, y: (x >> spare) < (y >> spare), (a >> spare) < (b >> spare), a, b)
    check(lambda x: compute(Op.FLOOR_DIVIDE, x, x.like(2**spare + 1)), a // (2**spare + 1), a)


def integer_step(rng, dtype):
    """A function of two expressions, and the same of two arrays. Constants lie near the widths that matter."""
    size = rng.choice([3, 8, 15, 16, 21, 23, 24, 31, 32, 33, 63])
    number = rng.choice([1, 1, -1]) * rng.choice([2**size + rng.randint(-1, 1), rng.getrandbits(size)])
    k, count = np.array(number % 2**64, np.uint64).astype(dtype.numpy), rng.randrange(dtype.bits)
    if rng.random() < 0.15:
        other = rng.choice(INTEGERS)
        return lambda x, _: x.cast(other).cast(dtype), lambda a, _: a.astype(other.numpy).astype(a.dtype)
    if rng.random() < 0.25:
        plain = rng.choice([lambda x, _: x >> count, lambda x, _: x << count, lambda x, _: abs(x), lambda x, _: -x])
        return plain, plain
    if rng.random() < 0.7:
        ours = theirs = rng.choice(
            [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor]
        )
    else:
        name = rng.choice(["maximum", "minimum", "floor_divide", "remainder"])
        ours, theirs = functools.partial(compute, Op(name)), getattr(np, name)
    return (ours, theirs) if rng.random() < 0.5 else (lambda x, _: ours(x, x.like(int(k))), lambda a, _: theirs(a, k))


@pytest.mark.parametrize("dtype", [bg.int16, bg.int32, bg.uint32, bg.int64, bg.uint64], ids=str)
def test_ranges_hold_through_chains_of_operations(dtype):
    arrays = pairs(dtype, 40)
    for seed in range(25):
        rng = random.Random(seed)
        steps = [(integer_step(rng, dtype), -rng.randint(1, 2), -rng.randint(1, 2)) for _ in range(16)]
        lengths = rng.sample(range(1, dtype.bits), 2)

        def chain(side, *inputs, steps=steps, lengths=lengths):
            values = [each >> dtype.bits - length for each, length in zip(inputs, lengths, strict=True)]
            for functions, first, second in steps:
                values.append(functions[side](values[first], values[second]))
            return functools.reduce(operator.add, values)

        check(functools.partial(chain, 0), chain(1, *arrays), *arrays)


def quotients(a, b):
    """A float32 is rounded to 24 bits before it is flushed."""
    if a.dtype != np.float32:
        return a / b
    exact = flushed(a).astype(np.float64) / flushed(b)
    return np.where(abs(exact) < 2.0**-126 - 2.0**-151, exact * 0, exact).astype(np.float32)


@pytest.mark.parametrize("dtype", [bg.float32, bg.float64], ids=str)
def test_floats_round_correctly(dtype):
    a, b = pairs(dtype, 3000)
    check(lambda x, y: x / y, quotients(a, b), a, b)
    for name in ("add", "multiply", "less", "less_equal", "equal"):
        check(functools.partial(compute, Op(name)), flushed(getattr(np, name)(flushed(a), flushed(b))), a, b)
    for number in (3, 0.25, 0, 2.0**127):
        check(lambda x, n=number: x / n, quotients(a, np.full_like(a, number)), a)
    a = np.concat([a, np.arange(-4, 4, 0.25, a.dtype)])
    for name in ("sqrt", "floor", "ceil", "trunc", "round"):
        check(functools.partial(compute, Op(name)), getattr(np, name)(flushed(a)), a)
    check(lambda x: -abs(x), -abs(a), a)


@pytest.mark.parametrize("dtype", [bg.float32, bg.float64], ids=str)
def test_multiply_add_is_fused(dtype):
    """Short significands make the ties that two roundings get wrong. Products reach below the normal numbers."""
    rng, count = np.random.default_rng(2), 20_000

    def numbers(exponents):
        steps = 2.0 ** rng.integers(0, dtype.fraction_bits + 1, count)
        significands = np.floor(rng.uniform(1, 2, count) * steps) / steps * rng.choice([-1, 1], count)
        return flushed(np.ldexp(significands, exponents).astype(dtype.numpy))

    a, b = (numbers(rng.integers(-dtype.bias // 2 - 8, dtype.bias // 2, count)) for _ in range(2))
    distances = rng.integers(-3 * dtype.fraction_bits, dtype.fraction_bits + 4, count)
    c = np.where(rng.random(count) < 0.1, flushed(-a * b), numbers(np.frexp(a * b)[1] + distances))
    tensors = [bg.asarray(each, device="cpu") for each in (a, b, c)]
    expected = flushed(derived(tensors[0], build.elementwise(Op.FMA, *map(node_of, tensors))).numpy())
    assert np.mean(expected != a * b + c) > 0.05
    check(Expr.fma, expected, a, b, c)


@pytest.mark.parametrize("dtype", [bg.int32, bg.int64, bg.uint64, bg.float16, bg.float32, bg.float64], ids=str)
def test_casts(dtype):
    array = pairs(dtype, 500)[0]
    for target in (bg.int8, bg.uint32, bg.int64, bg.uint64, bg.float16, bg.float32, bg.float64):
        expected = bg.astype(bg.asarray(array, device="cpu"), target).numpy()
        check(functools.partial(convert, dtype=target), expected, array)


def codes(body):
    return [each.op for each in body.instructions if each.op is not Code.CONSTANT]


@pytest.mark.parametrize(("greatest", "most_steps"), [(999, 2), (2**21 - 1, 3), (2**31 - 1, 14), (2**62, 90)])
@pytest.mark.parametrize("divisor", [7, 224])
def test_indices_are_divided_as_cheaply_as_their_bounds_allow(greatest, divisor, most_steps):
    def kernel_of(function):
        kernel = TileKernel("divide", (1, 1, 1), (THREADS, 1, 1))
        index = kernel.scalar(Var("start", greatest - THREADS + 1)) + kernel.thread()
        value = index_value(function(index), bg.int64)
        kernel.store(kernel.pointer(bg.int64, THREADS, writable=True), kernel.thread(), value)
        return narrowed(kernel)

    plain, quotient, remainder = map(kernel_of, (lambda x: x, lambda x: x // divisor, lambda x: x % divisor))
    assert len(codes(quotient.body)) - len(codes(plain.body)) <= most_steps
    assert Code.LOOP not in codes(quotient.body) and Narrow.RECIPROCAL_F not in codes(quotient.body)
    for start in (0, greatest // divisor // 2 * divisor - 9, *(greatest + 1 - THREADS * n for n in range(1, 5))):
        for function, expected in zip((quotient, remainder), divmod(start + np.arange(THREADS), divisor), strict=True):
            Run(function, [start, actual := np.zeros(THREADS, np.int64)])
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [bg.int8, bg.float16, bg.int64], ids=str)
@pytest.mark.parametrize("size", [8 * THREADS, 8 * THREADS - 3])
def test_vectors_and_their_masks(dtype, size):
    kernel, lane = TileKernel("reverse", (1, 1, 1), (THREADS, 1, 1)), vector_lane(8)
    source, target = (kernel.pointer(dtype, size, writable=writable, alignment=16) for writable in (False, True))
    at = kernel.thread() * 8 + lane.index
    kernel.store(target, at, load(source, at, below(at, size)), below(at, size))
    array = np.frombuffer(np.random.default_rng(0).bytes(size * dtype.itemsize), dtype.numpy)
    Run(narrowed(kernel), [array, actual := np.zeros_like(array)])
    assert actual.tobytes() == array.tobytes()


@pytest.mark.parametrize("count", [0, 1, 8, 19])
def test_a_count_of_64_bits_takes_laps(monkeypatch, count):
    monkeypatch.setattr(lower, "LAP", 8)
    kernel = TileKernel("laps", (1, 1, 1), (1, 1, 1))
    steps, total = kernel.scalar(Var("steps", 2**61)), kernel.pointer(bg.int64, 1, writable=True)
    with kernel.loop(steps) as step:
        kernel.store(total, 0, load(total, 0) * 3 + index_value(step + 1, bg.int64))
    Run(narrowed(kernel), [count, actual := np.zeros(1, np.int64)])
    assert actual[0] == sum((step + 1) * 3 ** (count - 1 - step) for step in range(count))


def test_what_the_back_end_lacks_is_refused_by_name():
    with pytest.raises(CompileError, match="'elementwise' needs quick"):
        evaluate(lambda x: quick(Quick.MAXIMUM, x, constant(0, bg.float32)), np.ones(1, np.float32))


def test_a_long_chain_of_sign_changes():
    def chain(x):
        return functools.reduce(lambda value, _: -abs(value), range(1000), x) * x

    a = np.float32([-3, 0, 2])
    check(chain, -abs(a) * a, a)
