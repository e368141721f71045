"""Measures the error of the float functions. `python -m tests.tensor.accuracy` prints the table of docs/numbers.md."""

import numpy as np

import baregpu as bg

UNARY = [
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
    "erf",
]
BINARY = ["pow", "atan2", "hypot", "logaddexp"]
NEAREST_TO_QUARTER_TURNS = {"float32": 16367173 * 2.0**72, "float64": 6381956970095103 * 2.0**797}


def long_erf(x):
    """By the series whose terms all have one sign."""
    x = np.clip(x, -7, 7)
    term, total = x, x
    for n in range(1, 160):
        term = term * (2 * x * x) / (2 * n + 1)
        total = total + term
    return total * np.exp(-x * x) / np.sqrt(np.arctan(np.longdouble(1)))


def specials(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 2.5, 3, 1000]
    sizes = np.array([*sizes, 2 / info.eps - 1, 2 / info.eps, info.max, np.inf, np.nan], dtype)
    return np.concat([sizes, -sizes])


def inputs(dtype, count, seed):
    """Five kinds in equal parts, shuffled so that one vector holds several."""
    rng, info, part = np.random.default_rng(seed), np.finfo(dtype), count // 5
    spread = rng.choice([-1, 1], (2, part)) * 2 ** rng.uniform(-info.nmant, 0, (2, part))
    ordinary = [
        rng.uniform(-1.2, 1.2, part) * np.log(info.max),
        rng.uniform(-1, 1, part) * rng.choice([1, 2, 6], part),
        spread[0] + rng.choice([-1, 0, 1], part),
        np.round(spread[1] * 2.0**info.nmant) * (np.pi / 2),
    ]
    patterns = np.frombuffer(rng.bytes(part * info.dtype.itemsize), dtype)
    return rng.permutation(np.concat([patterns, np.concat(ordinary).astype(dtype)]))


def arguments(name, dtype, count):
    x, special = inputs(dtype, count, 0), specials(dtype)
    if name in UNARY:
        return [np.concat([x, special, np.full(4, NEAREST_TO_QUARTER_TURNS[dtype], dtype)])]
    y = inputs(dtype, count, 1)
    if name == "pow":  # half of the results spread over the whole range, and a quarter of the exponents are whole
        x[::2] = abs(x[::2])
        y[::2] = (
            np.random.default_rng(2).uniform(-1.2, 1.05, y[::2].size) * np.log(np.finfo(dtype).max) / np.log(x[::2])
        )
        y[1::4] = np.round(y[1::4])
    return [np.concat([x, np.repeat(special, special.size)]), np.concat([y, np.tile(special, special.size)])]


def worst_ulp(name, given, actual):
    """Against long double. Zeros, infinities and NaN must be just where they belong."""
    exact = (long_erf if name == "erf" else getattr(np, name))(*(each.astype(np.longdouble) for each in given))
    rounded = exact.astype(actual.dtype)
    finite, zero = np.isfinite(rounded), exact == 0
    np.testing.assert_array_equal(actual[~finite], rounded[~finite], name)
    np.testing.assert_array_equal(actual[zero].view(np.uint8), rounded[zero].view(np.uint8), name)
    size = np.abs(exact)
    if name == "logaddexp":  # a sum, which can cancel
        size = np.maximum(size, np.abs(np.maximum(*given)))
    info = np.finfo(actual.dtype)
    unit = np.ldexp(np.longdouble(1), np.frexp(np.maximum(size, info.smallest_normal))[1] - info.nmant - 1)
    return float(np.max((np.abs(actual - exact) / unit)[finite]))


def measure(name, dtype, device, count):
    with np.errstate(all="ignore"):
        given = arguments(name, dtype, count)
        actual = getattr(bg, name)(*(bg.asarray(each, device=device) for each in given)).numpy()
        return worst_ulp(name, given, actual), actual


if __name__ == "__main__":
    for function in UNARY + BINARY:
        errors = (measure(function, dtype, "cpu", 2_000_000)[0] for dtype in ("float32", "float64"))
        print(f"| `{function}` | {' | '.join(f'{error:.2f}' for error in errors)} |", flush=True)
