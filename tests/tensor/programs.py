"""Random programs, run step by step on tensors and on NumPy arrays. Values are small integers, so results are exact."""

import math
import random

import numpy as np

import baregpu as bg

SIZES = [1, 1, 2, 3, 4, 5, 8, 12, 17, 33]
MAX_ELEMENTS = 20_000


def same(tensor, expected, note=""):
    np.testing.assert_array_equal(tensor.numpy(), np.asarray(expected), err_msg=str(note), strict=True)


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
    tensor = bg.asarray(array, device=device)
    for _ in range(rng.randint(2, 7)):
        step = random_step(rng, array.shape, dtype)
        following = np.asarray(step(np, array, np.asarray))
        if following.size <= MAX_ELEMENTS and np.abs(following).max(initial=0) < 1000:
            array, tensor = following, step(bg, tensor, lambda host: bg.asarray(host, device=device))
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
    argument, captured = (bg.asarray(array, device=device) for array in arrays)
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
    x, w = bg.asarray(array, device=device), bg.asarray(weights, device=device)
    for n in {0, rng.randint(0, limit), limit}:
        same(function(x, w, bg.symbol(n, max=limit)), program(np, array, weights, n), (seed, n))
