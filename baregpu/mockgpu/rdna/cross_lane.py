"""Operations in which lanes read each other's registers."""

from typing import cast

from baregpu.mockgpu.engine import access
from baregpu.mockgpu.engine.ir import U32, Value, Variable, where
from baregpu.mockgpu.engine.numerics import join, low_bits, population, trailing_zeros
from baregpu.mockgpu.engine.steps import StepBuilder

LANES = 32
ROW = 16
SWIZZLE_QUADS = 0x8000
SWIZZLE_ROTATE = 0xC000
SWIZZLE_FFT = 0xE000


def _step(value: Value) -> StepBuilder:
    return cast(StepBuilder, value.builder)


def read_first_lane(a: Value, active: Value) -> Value:
    return a.lane(trailing_zeros(active))  # With no lane active this wraps to lane 0, as it should.


def write_lane(a: Value, lane: Value, old: Value) -> Value:
    return where(_step(a).lane_ids().eq(lane & LANES - 1), a, old)


def count_lower_lanes(bits: Value, start: Value) -> Value:
    return population(bits & low_bits(_step(bits).lane_ids())) + start


def read_from(data: Value, lanes: Value) -> Value:
    """Inactive lanes read as zero."""
    s = _step(data)
    return access.permute(s, where(s.mask.to_lanes(), data, 0), lanes)


def send_to(data: Value, lanes: Value) -> Value:
    s = _step(data)
    result = Variable(data.like(0))
    with s.each_bit(s.mask) as lane:
        result.set(where(s.lane_ids().eq(lanes.lane(lane) & LANES - 1), data.lane(lane), result.get()))
    return result.get()


def swizzle(data: Value, pattern: int) -> Value:
    """Inactive lanes read as zero."""

    def source(lane: int) -> int:
        if pattern >= SWIZZLE_ROTATE:
            turned = lane - (pattern >> 5) if pattern >> 10 & 1 else lane + (pattern >> 5)
            return lane & pattern | turned & ~pattern
        if pattern >= SWIZZLE_QUADS:
            return lane & ~3 | pattern >> (lane & 3) * 2 & 3
        return (lane & pattern | pattern >> 5) ^ pattern >> 10

    return where(_step(data).mask.to_lanes(), data, 0).shuffle([source(lane) % LANES for lane in range(LANES)])


def permute_rows(across: bool, data: Value, low: Value, high: Value, old: Value, options: Value) -> Value:
    picks = (join(low, high) >> (_step(data).lane_ids() & ROW - 1) * 4).to(U32)
    return pick_in_row(across, data, picks, old, options)


def pick_in_row(across: bool, data: Value, picks: Value, old: Value, options: Value) -> Value:
    """Bit 0 of `options` lets inactive lanes be read; otherwise bit 1 makes them zero instead of skipped."""
    s = _step(data)
    source = picks & ROW - 1 | (s.lane_ids() ^ ROW * across) & ROW
    readable = ((s.mask >> source | options) & 1).ne(0)
    return where(readable, access.permute(s, data, source), where((options & 2).ne(0), 0, old))


def dpp_sources(control: int) -> list[int | None] | None:
    """The lane that each lane reads under a DPP16 control, None where that is outside its row."""
    kind, amount = control >> 4, control & 0xF

    def within_row(lane: int) -> int | None:
        if control <= 0xFF:
            return lane & ~3 | control >> 2 * (lane & 3) & 3
        mirrored = lane ^ (15 if control == 0x140 else 7)
        moved = {0x10: lane + amount, 0x11: lane - amount, 0x12: (lane - amount) % ROW}
        source = (moved | {0x14: mirrored, 0x15: amount, 0x16: lane ^ amount})[kind]
        return source if 0 <= source < ROW else None

    if not (control <= 0xFF or (kind in (0x10, 0x11, 0x12) and amount) or kind in (0x15, 0x16) or control >> 1 == 0xA0):
        return None
    row = [within_row(lane) for lane in range(ROW)]
    return [None if source is None else start + source for start in range(0, LANES, ROW) for source in row]
