"""NIR's ALU operations on each type, with what NumPy makes of them.

Mesa's lowerings pass Vulkan's conformance tests on this chip, so they are the evidence of what its instructions do.
"""

import functools
import itertools

import numpy as np

from tests.outside.mesa_nir import Shader

THREADS = 512
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
FLOATS = ("float16", "float32")


def exact(function):
    """Integer arithmetic without overflow, which then wraps to the type of the first operand."""

    def wrapped(*operands):
        dtype, bits = operands[0].dtype, 8 * operands[0].itemsize
        values = [function(bits, *map(int, each)) % 2**bits for each in zip(*operands, strict=True)]
        return np.array(values, f"uint{bits}").view(dtype)

    return wrapped


def counted(function):
    return lambda a: np.array([function(int(x)) for x in a], np.int32)


def saturating(function):
    def wrapped(a, b):
        limits = np.iinfo(a.dtype)
        return exact(lambda _, x, y: min(max(function(x, y), limits.min), limits.max))(a, b)

    return wrapped


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def shift(function):
    return lambda a, count: function(a, (count % (8 * a.itemsize)).astype(a.dtype))


def low24(x, signed=False):
    return (x + signed * 2**23) % 2**24 - signed * 2**23


# The operation, its operands, and its meaning. a, b and c have the type; d is b but neither 0 nor -1, n is a uint32,
# and p is a bool.
COMMON = [
    ("iadd", "ab", np.add), ("isub", "ab", np.subtract), ("imul", "ab", np.multiply), ("ineg", "a", np.negative),
    ("iand", "ab", np.bitwise_and), ("ior", "ab", np.bitwise_or), ("ixor", "ab", np.bitwise_xor),
    ("inot", "a", np.invert), ("ishl", "an", shift(np.left_shift)), ("bcsel", "pab", np.where),
    ("ieq", "ab", np.equal), ("ine", "ab", np.not_equal),
]  # fmt: skip
SIGNED = [
    ("ishr", "an", shift(np.right_shift)), ("imin", "ab", np.minimum), ("imax", "ab", np.maximum),
    ("ilt", "ab", np.less), ("ige", "ab", np.greater_equal), ("iabs", "a", np.abs), ("isign", "a", np.sign),
    ("idiv", "ad", exact(lambda _, a, b: truncated(a, b))), ("irem", "ad", np.fmod), ("imod", "ad", np.mod),
    ("imul_high", "ab", exact(lambda bits, a, b: a * b >> bits)),
    ("ihadd", "ab", exact(lambda _, a, b: a + b >> 1)), ("irhadd", "ab", exact(lambda _, a, b: a + b + 1 >> 1)),
    ("iadd_sat", "ab", saturating(lambda a, b: a + b)), ("isub_sat", "ab", saturating(lambda a, b: a - b)),
]  # fmt: skip
UNSIGNED = [
    *COMMON,
    ("ushr", "an", shift(np.right_shift)), ("umin", "ab", np.minimum), ("umax", "ab", np.maximum),
    ("ult", "ab", np.less), ("uge", "ab", np.greater_equal), ("udiv", "ad", np.floor_divide), ("umod", "ad", np.mod),
    ("umul_high", "ab", exact(lambda bits, a, b: a * b >> bits)),
    ("uhadd", "ab", exact(lambda _, a, b: a + b >> 1)), ("urhadd", "ab", exact(lambda _, a, b: a + b + 1 >> 1)),
    ("uadd_sat", "ab", saturating(lambda a, b: a + b)), ("usub_sat", "ab", saturating(lambda a, b: a - b)),
    ("uadd_carry", "ab", exact(lambda bits, a, b: a + b >> bits)), ("usub_borrow", "ab", exact(lambda _, a, b: a < b)),
    ("bit_count", "a", counted(int.bit_count)),
]  # fmt: skip
SCANS = [
    ("ufind_msb", "a", counted(lambda a: a.bit_length() - 1)),
    ("find_lsb", "a", counted(lambda a: (a & -a).bit_length() - 1)),
]
EXTRA = {
    "int32": [
        ("ifind_msb", "a", counted(lambda a: max(a, ~a).bit_length() - 1)),
        ("imul24", "ab", exact(lambda _, a, b: low24(a, True) * low24(b, True))),
        ("imad24_ir3", "abc", exact(lambda _, a, b, c: low24(a, True) * low24(b, True) + c)),
        ("imul_2x32_64", "ab", lambda a, b: a.astype(np.int64) * b),
    ],
    "uint32": [
        *SCANS,
        ("bitfield_reverse", "a", exact(lambda _, a: int(f"{a:032b}"[::-1], 2))),
        ("umul24", "ab", exact(lambda _, a, b: low24(a) * low24(b))),
        ("umul_low", "ab", exact(lambda _, a, b: (a & 0xFFFF) * (b & 0xFFFF))),
        ("imadsh_mix16", "abc", exact(lambda _, a, b, c: ((a & 0xFFFF) * (b >> 16) << 16) + c)),
        ("umul_2x32_64", "ab", lambda a, b: a.astype(np.uint64) * b),
        ("shrm_ir3", "anc", lambda a, n, c: a >> n % 32 & c),
        ("shlm_ir3", "anc", lambda a, n, c: a << n % 32 & c),
        ("shrg_ir3", "anc", lambda a, n, c: a >> n % 32 | c),
        ("shlg_ir3", "anc", lambda a, n, c: a << n % 32 | c),
        ("andg_ir3", "abc", lambda a, b, c: a & b | c),
    ],
    "uint64": SCANS,
}
FLOAT = [
    ("fadd", "ab", np.add), ("fsub", "ab", np.subtract), ("fmul", "ab", np.multiply), ("fneg", "a", np.negative),
    ("fabs", "a", np.abs), ("fmin", "ab", np.fmin), ("fmax", "ab", np.fmax), ("ffloor", "a", np.floor),
    ("fceil", "a", np.ceil), ("ftrunc", "a", np.trunc), ("fround_even", "a", np.rint),
    ("ffract", "a", lambda a: a - np.floor(a)), ("fsat", "a", lambda a: np.fmin(np.fmax(a, 0), 1)),
    ("fsign", "x", np.sign), ("ffma", "abc", lambda a, b, c: a * b + c), ("bcsel", "pab", np.where),
    ("flt", "ab", np.less), ("fge", "ab", np.greater_equal), ("feq", "ab", np.equal), ("fneu", "ab", np.not_equal),
]  # fmt: skip
# x lies in (-3, 3), and y in (0.1, 50).
APPROXIMATE = [
    ("frcp", "y", np.reciprocal), ("frsq", "y", lambda a: a**-0.5), ("fsqrt", "y", np.sqrt), ("flog2", "y", np.log2),
    ("fexp2", "x", np.exp2), ("fsin", "x", np.sin), ("fcos", "x", np.cos), ("fdiv", "xy", np.divide),
]  # fmt: skip


def edges(dtype):
    if dtype.kind == "f":
        return np.array([0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3e4, -6e4, np.inf, -np.inf, np.nan], dtype)
    top = 2 ** (8 * dtype.itemsize)
    values = [0, 1, 2, 7, top - 1, top - 2, top // 2, top // 2 - 1, top // 2 + 1, top >> 4 * dtype.itemsize]
    return np.array([*values, values[-1] - 1], f"uint{8 * dtype.itemsize}").view(dtype)


def operands_of(dtype, seed=0):
    """Every pair of edge cases, then random values of all magnitudes."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind == "f":
        values = random.uniform(1, 2, (3, THREADS)) * random.choice([-1, 1], (3, THREADS))
        values = (values * 2.0 ** random.integers(-2, 7, (3, THREADS))).astype(dtype)
    else:
        values = np.frombuffer(random.bytes(3 * THREADS * dtype.itemsize), dtype).reshape(3, THREADS)
        values = values >> (
            random.integers(0, 8 * dtype.itemsize, (3, THREADS)) * random.integers(0, 2, (3, THREADS))
        ).astype(dtype)
    pairs = np.array(list(itertools.product(edges(dtype), repeat=2)), dtype).T
    values[:2, : pairs.shape[1]] = pairs
    a, b, c = values
    operands = {"a": a, "b": b, "c": c, "n": random.integers(0, 70, THREADS).astype(np.uint32)}
    operands["p"] = random.integers(0, 2, THREADS).astype(bool)
    if dtype.kind == "f":
        return operands | {
            "x": random.uniform(-3, 3, THREADS).astype(dtype),
            "y": random.uniform(0.1, 50, THREADS).astype(dtype),
        }
    return operands | {"d": np.where((b == 0) | (b + dtype.type(1) == 0), dtype.type(3), b)}


def rounded(values, dtype, toward_zero):
    """`values` holds Python's ints or floats, which compare exactly."""
    nearest = np.array([float(value) for value in values]).astype(dtype)
    beyond = np.array([abs(float(near)) > abs(value) for near, value in zip(nearest, values, strict=True)])
    return np.where(beyond & toward_zero, np.nextafter(nearest, np.dtype(dtype).type(0)), nearest)


class Table:
    """A kernel with an output row for each operation. Each result has 8 bytes to itself."""

    def __init__(self, operands, **options):
        self.operands, self.rows = operands, []
        self.shader = Shader("w" + "r" * len(operands), **options)

    def _operand(self, letter):
        if isinstance(letter, np.generic):
            return letter
        s, array = self.shader, self.operands[letter]
        value = s.load(s.arg(1 + list(self.operands).index(letter)), s.index(), 8 * array.itemsize)
        return s.ine(value, 0) if array.dtype == bool else value

    def add(self, name, letters, meaning, tolerance=0):
        """`name` may be several, each applied to the result of the one before it. A NumPy scalar is a constant."""
        s = self.shader
        first, *others = name.split()
        result = s.alu(first, *map(self._operand, letters))
        for other in others:
            result = s.alu(other, result)
        result = s.b2i32(result) if result.bit_size == 1 else result
        s.store(s.arg(0), s.imul(s.iadd(s.index(), len(self.rows) * THREADS), 64 // result.bit_size), result)
        values = [np.full(THREADS, x) if isinstance(x, np.generic) else self.operands[x] for x in letters]
        with np.errstate(all="ignore"):
            self.rows.append((f"{name}({', '.join(map(str, letters))})", values, meaning(*values), tolerance))

    def wrong_rows(self, output):
        """For each, the operands, the result and the right result of the first thread that is wrong."""
        wrong = {}
        for row, (name, values, expected, tolerance) in zip(output, self.rows, strict=True):
            result = row.view(expected.dtype)[:: 8 // expected.itemsize]
            right = result == expected
            if expected.dtype.kind == "f":
                right = np.isclose(result, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
            if not right.all():
                thread = np.argmin(right)
                wrong[name] = [value[thread] for value in values], result[thread], expected[thread]
        return wrong


def operations(dtype, **options):
    kind = np.dtype(dtype).kind
    table = Table(operands_of(dtype), **options)
    for name, letters, meaning in {"f": FLOAT, "i": SIGNED, "u": UNSIGNED}[kind] + EXTRA.get(dtype, []):
        table.add(name, letters, meaning)
    for name, letters, meaning in APPROXIMATE if kind == "f" else ():
        # Mesa reduces an angle by adding half a turn to it, and taking that away again, in the type's own precision.
        table.add(name, letters, meaning, (16 if name in ("fsin", "fcos") else 4) * np.finfo(dtype).eps)
    return table


def conversions(dtype, **options):
    """Without a rounding mode, Mesa leaves the instruction's at 0, which is toward zero."""
    source, operands = np.dtype(dtype), operands_of(dtype)
    if source.kind == "f":  # in every integer type's range, since NIR leaves the rest undefined
        operands |= {"x": operands["x"] * source.type(40)}
    table = Table(operands, **options)
    for target in map(np.dtype, INTEGERS):
        bits, convert = 8 * target.itemsize, functools.partial(np.ndarray.astype, dtype=target)
        if source.kind == "f":
            table.add(f"f2{target.kind}{bits}", "x" if target.kind == "i" else "y", convert)
        elif source.kind == target.kind:
            table.add(f"{source.kind}2{source.kind}{bits}", "a", convert)
    if dtype == "float32":
        table.add("f2f16_rtne", "a", lambda a: rounded(a.tolist(), np.float16, False))
        table.add("f2f16_rtz", "a", lambda a: rounded(a.tolist(), np.float16, True))
        for name, target in (
            ("b2f16", "float16"),
            ("b2f32", "float32"),
            *((f"b2i{n}", f"int{n}") for n in (8, 16, 64)),
        ):
            table.add(name, "p", functools.partial(np.ndarray.astype, dtype=target))
    elif dtype == "float16":
        table.add("f2f32", "a", lambda a: a.astype(np.float32))
    else:
        for target in map(np.dtype, FLOATS[source.itemsize > 2 :]):
            meaning = lambda a, target=target: rounded(a.tolist(), target, source.itemsize < 8)  # noqa: E731
            table.add(f"{source.kind}2f{8 * target.itemsize}", "a", meaning)
    return table


def with_constants(dtype, **options):
    """Mesa makes each an immediate, an entry of the table of floats, or a constant, and picks other instructions."""
    kind, scalar = np.dtype(dtype).kind, np.dtype(dtype).type
    table = Table(operands_of(dtype), **options)
    constants = [0.5, -2, 4, np.pi, 1 / np.log2(10), 3.25] if kind == "f" else [3, -7, 10, 1000, -40000]
    names = {"f": "fadd fmul fmax flt", "i": "idiv imax ilt imul_high", "u": "iadd imul iand udiv umin ult"}[kind]
    for name, _, meaning in {"f": FLOAT, "i": SIGNED, "u": UNSIGNED}[kind]:
        for constant in constants if name in names.split() else ():
            table.add(name, ["a", np.array(constant).astype(scalar)[()]], meaning)
    return table


def folded(dtype, **options):
    """Mesa folds these into modifiers, and into the width of an instruction's result."""
    table = Table(operands_of(dtype), **options)

    def then(first, second):
        return lambda *operands: first(*operands).astype(second)

    if np.dtype(dtype).kind == "f":
        table.add("fmul fsat", "xy", lambda x, y: np.clip(x * y, 0, 1))
        table.add("fadd fabs fneg ffloor", "ab", lambda a, b: np.floor(-abs(a + b)))
        table.add("ffma fsat", "xxy", lambda a, b, c: np.clip(a * b + c, 0, 1))
        other = np.dtype("float16" if dtype == "float32" else "float32")
        for name, letters, meaning in (("fmul", "xy", np.multiply), ("fsqrt", "y", np.sqrt), ("ffloor", "x", np.floor)):
            table.add(f"{name} f2f{8 * other.itemsize}", letters, then(meaning, other), np.finfo(np.float16).eps)
        return table
    kind, bits = np.dtype(dtype).kind, 48 - 8 * np.dtype(dtype).itemsize
    for name, letters, meaning in COMMON + SIGNED if kind == "i" else UNSIGNED:
        if name in ("iadd", "isub", "imul", "ineg", "iand", "ixor", "inot", "ishl", "ishr", "ushr", "imin", "umax"):
            table.add(f"{name} {kind}2{kind}{bits}", letters, then(meaning, f"{kind}{bits // 8}"))
    return table
