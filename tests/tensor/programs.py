"""Random programs, run step by step on tensors and on NumPy arrays. Values are small integers, so results are exact."""

import math
import random

import numpy as np

import baregpu as bg

SIZES = [1, 1, 2, 3, 4, 5, 8, 12, 17, 33]
MAX_ELEMENTS = 20_000


def same(tensor, expected, note=""):
    np.testing.assert_array_equal(tensor.numpy(), np.asarray(expected), err_msg=str(note), strict=True)


def upload(array, device, dtype=None):
    """`device` may be a function that places a tensor."""
    if callable(device):
        return device(bg.asarray(array, dtype=dtype, device="cpu"))
    return bg.asarray(array, dtype=dtype, device=device)


def data(rng, shape, dtype="int32"):
    return np.random.default_rng(rng.getrandbits(32)).integers(-4, 5, shape).astype(dtype)


def random_shape(rng):
    return tuple(0 if rng.random() < 0.02 else rng.choice(SIZES) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 3, 3])))


def random_key(rng, shape):
    key = []
    for size in shape:
        key += [None] * (rng.random() < 0.1)
        if size and rng.random() < 0.2:
            key.append(rng.randrange(-size, size))
        else:
            start, stop = sorted(rng.sample(range(size + 2), 2))
            step = rng.choice([1, 1, 1, 2, 3, -1, -2])
            start, stop = (start, stop) if step > 0 else (stop, start)
            key.append(slice(rng.choice([None, start]), rng.choice([None, stop]), step))
    return (*key, ...)


def regrouped(rng, size):
    shape = []
    for _ in range(rng.randrange(3)):
        shape.append(rng.choice([n for n in range(1, 40) if size % n == 0]))
        size //= shape[-1]
    return (*shape, size)


def random_step(rng, shape, dtype):
    """A function of a namespace, a tensor of this shape, and a way to upload arrays."""
    rank = len(shape)
    axis = rng.randrange(rank) if rank else None
    match rng.choice(["slice", "reshape", "permute", "broadcast", "binary", "concat", "take", "reduce", "matmul"]):
        case "slice":
            key = random_key(rng, shape)
            return lambda xp, x, put: x[key]
        case "reshape":
            new = regrouped(rng, math.prod(shape))
            return lambda xp, x, put: xp.reshape(x, new)
        case "permute":
            order = rng.sample(range(rank), rank)
            return lambda xp, x, put: xp.permute_dims(x, order)
        case "broadcast":
            new = (2, *(3 if size == 1 else size for size in shape))
            return lambda xp, x, put: xp.broadcast_to(x, new)
        case "concat" if rank:
            other = data(rng, (*shape[:axis], rng.randrange(6), *shape[axis + 1 :]), dtype)
            order = rng.choices(range(3), k=rng.choice([2, 3, 10]))
            return lambda xp, x, put: xp.concat([(x, put(other), -x)[n] for n in order], axis=axis)
        case "take" if rank and shape[axis]:
            picks = np.array(rng.choices(range(-shape[axis], shape[axis]), k=6)).reshape(rng.choice([(6,), (2, 3)]))
            return lambda xp, x, put: xp.take(x, put(picks), axis=axis)
        case "reduce":
            axes, keep = tuple(rng.sample(range(rank), rng.randint(0, rank))), rng.random() < 0.5
            name = "sum" if 0 in shape else rng.choice(["sum", "max", "min", "argmax", "argmin"])
            axes = rng.choice([axis, None]) if name.startswith("arg") else axes
            return lambda xp, x, put: xp.astype(getattr(xp, name)(x, axis=axes, keepdims=keep), dtype)
        case "matmul" if rank:
            other = data(rng, (*rng.choice([(), (1,), (4,), (19,)]), shape[-1]), dtype)
            return lambda xp, x, put: x @ (put(other).T if other.ndim == 2 else put(other))
    other = data(rng, tuple(rng.choice([size, 1]) for size in shape[rng.randint(0, rank) :]), dtype)
    return lambda xp, x, put: xp.where(x > put(other), x - put(other), xp.maximum(x, 1))


def check_expression(seed, device):
    rng = random.Random(seed)
    dtype = rng.choice(["int32", "float32", "float32", "int64", "float64", "int8"])
    array = data(rng, random_shape(rng), dtype)
    tensor = upload(array, device)
    for _ in range(rng.randint(2, 7)):
        step = random_step(rng, array.shape, dtype)
        following = np.asarray(step(np, array, np.asarray))
        if following.size <= MAX_ELEMENTS and np.abs(following).max(initial=0) < 1000:
            array, tensor = following, step(bg, tensor, lambda host: upload(host, device))
    same(tensor, array, seed)


def mutate(seed, xp, roots, position):
    """Make views and snapshots of `roots`, which are 6 x 6, assign through them, and return them all."""
    rng = random.Random(seed)
    pool = list(roots)
    for _ in range(9):
        x, y = rng.choice(pool), rng.choice(pool)
        key, number = random_key(rng, x.shape), rng.randint(1, 5)
        a, b = rng.choice(roots), rng.choice(roots)
        match rng.randrange(11):
            case 0:
                pool.append(x[key])
            case 1:
                pool.append(xp.permute_dims(x, rng.sample(range(x.ndim), x.ndim)))
            case 2:
                pool.append(xp.reshape(a, regrouped(rng, 36)))
            case 3:
                pool.append(xp.asarray(x + number))
            case 4:
                x[key] = number
            case 5:
                x[key] += xp.sum(y, dtype="int32")
            case 6:
                x *= number
            case 7:
                a[position] = +b[:, 5 - position]  # NumPy overlooks an overlap of two vectors
            case 8:
                a[1:] = b[:-1]
            case 9:
                a[:position, ::-1] -= b.T[:position]
            case 10:
                a[...] = b
    return pool


def check_mutations(seed, device, wrap):
    """One root is an argument and the other is captured. What was returned or derived before must keep its value."""
    rng = random.Random(seed)
    arrays = [data(rng, (6, 6)) for _ in range(2)]
    argument, captured = (upload(array, device) for array in arrays)
    function = wrap(lambda x, position: [+each for each in mutate(seed, bg, [x, captured], position)[2:]])
    pairs = []
    for position in (2, 0, 5):
        if rng.random() < 0.4:
            pairs += [(+argument, arrays[0].copy()), (captured[::-1] * 2, arrays[1][::-1] * 2)]
        expected = [each.copy() for each in mutate(seed, np, arrays, position)[2:]]
        pairs += zip(function(argument, bg.symbol(position, max=5)), expected, strict=True)
    for tensor, array in [*pairs, (argument, arrays[0]), (captured, arrays[1])]:
        same(tensor, array, seed)


def check_symbolic(seed, device):
    rng = random.Random(seed)
    limit, breadth = rng.choice([1, 2, 5, 16, 40, 70]), rng.choice([1, 3, 4, 20])
    array, weights = data(rng, (limit, breadth), "float32"), data(rng, (breadth, 12), "float32")
    cut = rng.choice([lambda x, n: x[:n], lambda x, n: x[n:], lambda x, n: x[:n:2], lambda x, n: x[: n // 2]])
    steps = [
        lambda xp, x, w: x * 2,
        lambda xp, x, w: xp.concat([x, w.T[:2], x]),
        lambda xp, x, w: x - xp.sum(x, axis=0),
        lambda xp, x, w: x + xp.max(x, axis=1, keepdims=True),
        lambda xp, x, w: x + xp.astype(xp.arange(x.shape[0]), "float32")[:, None],
        lambda xp, x, w: xp.take(x, [0] * breadth, axis=1),
        lambda xp, x, w: xp.reshape(x, (-1, 1, breadth))[:, 0, ::-1],
    ]
    endings = [
        lambda xp, x, w: x.T,
        lambda xp, x, w: x @ w,
        lambda xp, x, w: x.T @ x,
        lambda xp, x, w: x @ x.T,
        lambda xp, x, w: xp.sum(x),
        lambda xp, x, w: xp.argmax(x, axis=1),
    ]
    chain = [*rng.sample(steps, 2), rng.choice(endings)]

    def program(xp, x, w, n):
        x = cut(x, n)
        for step in chain:
            x = step(xp, x, w)
        return x

    function = bg.jit(lambda x, w, n: program(bg, x, w, n))
    x, w = upload(array, device), upload(weights, device)
    for n in {0, rng.randint(0, limit), limit}:
        same(function(x, w, bg.symbol(n, max=limit)), program(np, array, weights, n), (seed, n))


DTYPES = [
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64",
]  # fmt: skip


def small_shape(rng):
    return tuple(0 if rng.random() < 0.04 else rng.choice([1, 1, 2, 3, 4, 7, 20]) for _ in range(rng.randint(1, 3)))


def fancy_key(rng, shape):
    """Integers, slices, None, ..., index arrays that broadcast, and at most one mask."""
    key, axis, masked = [], 0, rng.random() < 0.4
    extent = (1,) if masked else rng.choice([(), (0,), (1,), (3,), (20,), (2, 3)])
    while axis < len(shape):
        key += [None] * (rng.random() < 0.1)
        size, choice = shape[axis], rng.random()
        if masked and choice < 0.6:
            covered = shape[axis : axis + rng.randint(0, 2)]
            key.append(np.asarray(data(rng, covered) > 0))
            axis, masked = axis + len(covered) - 1, False
        elif size and choice < 0.55:
            own = tuple(rng.choice([each, each, 1]) for each in extent)
            key.append(np.random.default_rng(rng.getrandbits(32)).integers(-size, size, own))
        else:
            key.append(random_key(rng, (size,))[-2])
        axis += 1
    if rng.random() < 0.3:
        key.insert(rng.randint(0, len(key)), ...)
    return tuple(key)


def rearranging_step(rng, shape, make):
    """As `random_step`, of the functions that work on every dtype. `make` gives data of the tensor's dtype."""
    axis = rng.randrange(len(shape))
    size, axes = shape[axis], tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    number, key, basic = rng.randint(-3, 3), fancy_key(rng, shape), random_key(rng, shape)
    widths = [(rng.choice([0, 1, 2, 9]), rng.choice([0, 1, 5])) for _ in shape]
    mode = rng.choice(["constant"] if 0 in shape else ["constant", "reflect", "symmetric", "edge", "wrap"])
    counts, on_device = np.abs(data(rng, size)), rng.random() < 0.7
    picks = np.random.default_rng(rng.getrandbits(32)).integers(
        -size, size or 1, (*shape[:axis], 3, *shape[axis + 1 :])
    )
    target = np.empty(shape)[key].shape
    value = make(tuple(rng.choice([each, each, 1]) for each in target[rng.choice([0, 0, len(target)]) :]))

    def placed(put):
        return tuple(put(part) if on_device and isinstance(part, np.ndarray) else part for part in key)

    def assign(xp, x, put):
        x = xp.asarray(x, copy=True)
        x[placed(put)] = put(value)
        return x

    def assign_through_views(xp, x, put):
        x = xp.asarray(x, copy=True)
        xp.moveaxis(xp.expand_dims(xp.flip(x, axis=axes), axis=0), 0, -1)[(*basic[:-1], 0)] = 1
        return x

    return rng.choice(
        [
            assign,
            assign,
            assign_through_views,
            lambda xp, x, put: x[placed(put)],
            lambda xp, x, put: x[placed(put)],
            lambda xp, x, put: x[basic],
            lambda xp, x, put: xp.pad(x, widths, mode),
            lambda xp, x, put: xp.roll(x, number, axis=axes),
            lambda xp, x, put: xp.tile(x, (2, abs(number))),
            lambda xp, x, put: xp.repeat(x, put(counts) if on_device else abs(number), axis=axis),
            lambda xp, x, put: xp.stack([x, xp.flip(x, axis=axes)], axis=axis),
            lambda xp, x, put: xp.stack(xp.unstack(x, axis=axis)[:3] or [x], axis=-1),
            lambda xp, x, put: xp.sort(x, axis=axis),
            lambda xp, x, put: xp.take_along_axis(x, put(picks), axis=axis) if size else x,
            lambda xp, x, put: (xp.tril if on_device else xp.triu)(x, k=number) if x.ndim > 1 else x,
            lambda xp, x, put: xp.broadcast_to(x, (2, *shape)),
        ]
    )


def summarising_step(rng, shape, dtype):
    axis = rng.randrange(len(shape))
    axes, keep = rng.choice([axis, None]), rng.random() < 0.5
    steps = [
        lambda xp, x: xp.argsort(x, axis=axis, stable=True),
        lambda xp, x: xp.stack(xp.nonzero(x)),
        lambda xp, x: xp.count_nonzero(x, axis=axes, keepdims=keep),
        lambda xp, x: xp.all(x, axis=axes, keepdims=keep),
        lambda xp, x: xp.any(x, axis=axes, keepdims=keep),
        lambda xp, x: xp.concat([xp.reshape(part, (-1,)) for part in xp.unique_all(x)[1:]]),
        lambda xp, x: xp.searchsorted(xp.sort(xp.reshape(x, (-1,))), x, side="right" if keep else "left"),
        lambda xp, x: xp.cumulative_sum(x, axis=axis, dtype="float64", include_initial=keep),
        lambda xp, x: xp.cumulative_prod(x, axis=axis, dtype="int64"),
        lambda xp, x: xp.prod(x, axis=axes, dtype="uint8" if dtype.startswith("u") else "int8", keepdims=keep),
    ]
    return rng.choice(steps)


def check_rearranging(seed, device):
    """NumPy works in float32 for the floats that it lacks, which hold these values exactly."""
    rng = random.Random(seed)
    dtype = DTYPES[seed % len(DTYPES)]
    host = "float32" if dtype.startswith(("float8", "bfloat")) else dtype

    def make(shape):
        return np.asarray(np.abs(data(rng, shape)) if dtype.startswith("u") else data(rng, shape), host)

    def put(array):
        return upload(array, device, dtype if array.dtype == host else None)

    array = make(small_shape(rng))
    tensor = put(array)
    for _ in range(rng.randint(1, 4)):
        step = rearranging_step(rng, array.shape, make)
        following = np.asarray(step(np, array, np.asarray))
        if following.size <= MAX_ELEMENTS and 0 < following.ndim < 6:
            array, tensor = following, step(bg, tensor, put)
    summary = summarising_step(rng, array.shape, dtype)
    same(summary(bg, tensor), summary(np, array), seed)
    assert tensor.dtype.name == dtype
    same(bg.astype(tensor, host), array, seed)
