"""IEEE arithmetic on exact fractions, to judge the engine's by. Zeros, infinities and NaNs stay Python floats."""

import functools
import math
import random
from fractions import Fraction
from typing import NamedTuple


class Format(NamedTuple):
    bits: int
    mantissa: int

    @property
    def sign(self):
        return 1 << self.bits - 1

    @property
    def infinity(self):
        return self.sign - (1 << self.mantissa)

    @property
    def bias(self):
        return self.infinity >> self.mantissa + 1

    def value(self, bits, flush=False):
        return _value(self, self.flush(bits) if flush else bits)

    def flush(self, bits):
        return bits if callable(bits) or bits & self.infinity else bits & self.sign

    def round(self, x, mode="rn"):
        """The bits of `x`. A NaN is NVIDIA's own, or for f64 any."""
        if x != x:
            return self.any_nan() if self.bits == 64 else self.sign - 1
        negative = math.copysign(1, x) < 0 if isinstance(x, float) else x < 0
        if x == 0 or x in (math.inf, -math.inf):
            return negative * self.sign | (self.infinity if x else 0)
        top, bottom = abs(x).as_integer_ratio()
        exponent = top.bit_length() - bottom.bit_length()
        exponent -= top << max(0, -exponent) < bottom << max(0, exponent)
        exponent = max(exponent, 1 - self.bias)
        top, bottom = top << max(0, self.mantissa - exponent), bottom << max(0, exponent - self.mantissa)
        units, rest = divmod(top, bottom)
        outward = mode == ("rm" if negative else "rp")
        units += 2 * rest + units % 2 > bottom if mode == "rn" else outward and rest > 0
        limit = self.infinity if mode == "rn" or outward else self.infinity - 1
        return negative * self.sign | min(limit, (exponent + self.bias - 1 << self.mantissa) + units)

    def any_nan(self):
        def judge(bits):
            """a NaN"""
            return bits & self.sign - 1 > self.infinity

        return judge

    def near(self, x, relative, absolute=0.0, flush=False):
        bits = self.flush(self.round(x)) if flush else self.round(x)
        if callable(bits) or (not absolute and x == 0) or bits & self.infinity == self.infinity:
            return bits
        slack = max(absolute, float(self.value(1 << self.mantissa if flush else 2)))

        def judge(found):
            return abs(self.value(found) - x) <= relative * abs(x) + slack

        judge.__doc__ = f"near {bits:#x}"
        return judge

    def edges(self):
        one, normal = self.bias << self.mantissa, 1 << self.mantissa
        positive = [0, 1, normal, one, one + 1, self.infinity - 1, self.infinity, self.infinity + 1, self.round(0.1)]
        negative = [0, normal - 1, one, one - (self.mantissa + 1 << self.mantissa), self.round(3), self.infinity]
        return [*positive, *(self.sign | bits for bits in negative), 2 * self.sign - 2]

    def samples(self, numbers=()):
        """The edges, the neighbours of `numbers`, and some ordinary values."""
        close = [self.round(number) + step for number in numbers for step in (-1, 0, 1)]
        ordinary = random.Random(self.bits)
        return [*self.edges(), *close, *(self.round(ordinary.uniform(-4, 4)) for _ in range(24))]


FORMATS = {"f16": Format(16, 10), "bf16": Format(16, 7), "f32": Format(32, 23), "f64": Format(64, 52)}


@functools.cache
def _value(form, bits):
    sign, magnitude = -1 if bits & form.sign else 1, bits & form.sign - 1
    if magnitude == 0 or magnitude >= form.infinity:
        return sign * (0.0 if magnitude == 0 else math.inf if magnitude == form.infinity else math.nan)
    exponent, fraction = divmod(magnitude, 1 << form.mantissa)
    units = fraction + (1 << form.mantissa if exponent else 0)
    return sign * units * Fraction(2) ** (max(exponent, 1) - form.bias - form.mantissa)


def _sign(x):
    """A float that stands for `x` beside a zero, an infinity or a NaN."""
    return x if isinstance(x, float) else 1.0 if x > 0 else -1.0


def add(a, b, mode):
    if a == -b and a not in (math.inf, -math.inf):
        signs = [math.copysign(1, _sign(x)) < 0 for x in (a, b)]
        return -0.0 if (any(signs) if mode == "rm" else all(signs)) else 0.0
    if a == 0 or b == 0:
        return b if a == 0 else a
    return _sign(a) + _sign(b) if isinstance(a, float) or isinstance(b, float) else a + b


def multiply(a, b):
    return _sign(a) * _sign(b) if isinstance(a, float) or isinstance(b, float) else a * b


def divide(a, b):
    return multiply(a, math.copysign(math.inf, b) if b == 0 else 1 / b)


def root(x):
    """Exact, or so near that no format can tell."""
    if x < 0 or isinstance(x, float):
        return math.nan if x < 0 else x
    scaled = int(x * 2**1400)
    whole = math.isqrt(scaled)
    return Fraction(2 * whole + (whole * whole != scaled), 2**701)
