"""Cases of 8-bit floats, against ml_dtypes, and of instructions that work on several values at once."""

import functools
import random

import ml_dtypes
import numpy as np

from tests.mockgpu.ptx.exact import FORMATS
from tests.mockgpu.ptx.frame import each
from tests.mockgpu.ptx.integer_cases import edges, value

EIGHT_BITS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
_random = random.Random(2)
WORDS = [_random.getrandbits(32) for _ in range(16)]


def narrow(dtype, x):
    largest = float(ml_dtypes.finfo(dtype).max)
    return 0x7F if np.isnan(x) else int(np.clip(np.float32(x), -largest, largest).astype(dtype).view(np.uint8))


def widen(dtype, byte):
    x = np.uint8(byte).view(dtype).astype(np.float16)
    return 0x7FFF if np.isnan(x) else int(x.view(np.uint16))


def small_floats():
    for name, dtype in EIGHT_BITS.items():
        exact = np.arange(0x7B, dtype=np.uint8).view(dtype).astype(np.float32)
        ties = ((exact[1:] + exact[:-1]) / 2).view(np.uint32).tolist()
        singles = [*FORMATS["f32"].edges(), *(tie + step for tie in ties for step in (0, 1, 2**31 - 1))]

        def from_singles(a, b, dtype=dtype):
            high, low = (narrow(dtype, x) for x in np.array([a, b], np.uint32).view(np.float32))
            return high << 8 | low

        def from_halves(a, dtype=dtype):
            low, high = (narrow(dtype, x) for x in np.array([a], np.uint32).view(np.float16))
            return high << 8 | low

        def to_halves(a, dtype=dtype):
            return widen(dtype, a >> 8) << 16 | widen(dtype, a & 0xFF)

        yield each(f"cvt.rn.satfinite.{name}x2.f32", "16 = 32 32", [singles] * 2, from_singles, since=89)
        yield each(f"cvt.rn.satfinite.{name}x2.f16x2", "16 = 32", [WORDS], from_halves, since=89)
        yield each(f"cvt.rn.f16x2.{name}x2", "32 = 16", [[n * 255 + 255 for n in range(256)]], to_halves, since=89)
    near_ties = [sign | 0x3F800000 + n * 0x1000 + step for sign in (0, 2**31) for n in range(4) for step in (-1, 0, 1)]
    for mode, function in (("rna", lambda x: int(x + 0.5)), ("rn", round), ("rz", int)):
        rounded = functools.partial(lambda function, a: function(a / 0x2000) * 0x2000, function)
        yield each(f"cvt.{mode}.tf32.f32", "32 = 32", [near_ties], rounded, since=86 if mode == "rna" else 90)


def nth_bit(mask, base, offset):
    places = [base] if offset == 0 else range(base, 32) if offset > 0 else range(base, -1, -1)
    return [*(place for place in places if mask >> place & 1), *[-1] * 40][max(abs(offset), 1) - 1]


def parts(word, count):
    return [word >> shift & (1 << 32 // count) - 1 for shift in range(0, 32, 32 // count)]


def packed():
    yield each("fns.b32", "32 = 32 32 32", [[0, 2**32 - 1, *WORDS], [0, 1, 13, 31], range(-33, 34, 3)], nth_bit)

    def pack(a, b, c):
        high, low = (min(max(value("s32", x), -128), 127) & 0xFF for x in (a, b))
        return c << 16 | high << 8 | low

    yield each("cvt.pack.sat.s8.s32.b32", "32 = 32 32 32", [edges(32), edges(32), WORDS], pack)
    for count in (2, 4):

        def differences(a, b, count=count):
            return [abs(x - y) for x, y in zip(parts(a, count), parts(b, count), strict=True)]

        def joined(a, b, _, count=count, differences=differences):
            return sum(one << index * 32 // count for index, one in enumerate(differences(a, b)))

        opcode, columns = f"vabsdiff{count}.u32.u32.u32", [WORDS] * 3
        yield each(opcode, "32 = 32 32 32", columns, joined)
        yield each(f"{opcode}.add", "32 = 32 32 32", columns, lambda a, b, c, each=differences: sum(each(a, b)) + c)

    def saturated_sums(a, b, _):
        sums = (value("s8", x) + y for x, y in zip(parts(a, 4), parts(b, 4), strict=True))
        return sum((min(one, 127) & 0xFF) << 8 * index for index, one in enumerate(sums))

    yield each("vadd4.s32.s32.u32.sat", "32 = 32 32 32", [WORDS] * 3, saturated_sums)
    yield each("elect.sync %x|%y, 0xFFFFFFFF;", "32 1 = 32", [[0]], lambda a: (0, None), since=90)
    code = "st.global.v2.f32 [%out], {1.0, 2.0}; red.global.add.v2.f32 [%out], {%a, %a}; ld.global.b64 %x, [%out];"
    yield each(code, "64 = 32", [[0x3F800000]], lambda a: 0x40400000_40000000, since=90)
    code = "{ .reg .b64 policy; createpolicy.fractional.L2::evict_last.b64 policy, 1.0; "
    yield each(code + "ld.global.L2::cache_hint.b32 %x, [%in], policy; }", "32 = 32", [WORDS], lambda a: a)
