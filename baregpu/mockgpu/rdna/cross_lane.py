"""Operations in which lanes read each other's registers."""

from collections.abc import Callable
from typing import cast

from baregpu.mockgpu.engine import access
from baregpu.mockgpu.engine.ir import U32, Value, Variable, where
from baregpu.mockgpu.engine.numerics import join, population, trailing_zeros
from baregpu.mockgpu.engine.steps import StepBuilder
from baregpu.mockgpu.rdna.opcode import Table

ROW = 16
HALF = 32  # Of a wave64
SWIZZLE_QUADS = 0x8000
SWIZZLE_ROTATE = 0xC000
SWIZZLE_FFT = 0xE000


def _step(value: Value) -> StepBuilder:
    return cast(StepBuilder, value.builder)


def wave_size(value: Value) -> int:
    return _step(value).lanes


def read_first_lane(a: Value) -> Value:
    return a.lane(trailing_zeros(_step(a).mask))  # With no lane active this wraps to lane 0, as it should.


def write_lane(a: Value, lane: Value, old: Value) -> Value:
    return where(_step(a).lane_ids().eq(lane & wave_size(a) - 1), a, old)


def count_lower_lanes(bits: Value, start: Value) -> Value:
    """Of the wave's first 32."""
    return population(bits & _lower_lanes(bits, 0)) + start


def count_lower_lanes_high(bits: Value, start: Value) -> Value:
    return population(bits & _lower_lanes(bits, HALF)) + start


def _lower_lanes(model: Value, first: int) -> Value:
    return model.builder.vector([(1 << lane) - 1 >> first & 0xFFFFFFFF for lane in range(model.lanes)])


def swap_halves(a: Value) -> Value:
    """In wave32 v_permlane64 does nothing, and LLVM does not emit it."""
    return a.shuffle([lane ^ HALF & a.lanes - 1 for lane in range(a.lanes)])


def read_from(data: Value, lanes: Value) -> Value:
    """Inactive lanes read as zero."""
    s = _step(data)
    return access.permute(s, where(s.mask.to_lanes(), data, 0), lanes)


def send_to(data: Value, lanes: Value) -> Value:
    s = _step(data)
    result = Variable(data.like(0))
    with s.each_bit(s.mask) as lane:
        result.set(where(s.lane_ids().eq(lanes.lane(lane) & s.lanes - 1), data.lane(lane), result.get()))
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

    return where(_step(data).mask.to_lanes(), data, 0).shuffle(
        [lane & HALF | source(lane % HALF) % HALF for lane in range(data.lanes)]
    )


def permute_rows(across: bool, data: Value, low: Value, high: Value, old: Value, options: Value) -> Value:
    picks = (join(low, high) >> (_step(data).lane_ids() & ROW - 1) * 4).to(U32)
    return pick_in_row(across, data, picks, old, options)


def pick_in_row(across: bool, data: Value, picks: Value, old: Value, options: Value) -> Value:
    """Bit 0 of `options` lets inactive lanes be read; otherwise bit 1 makes them zero instead of skipped."""
    s = _step(data)
    source = picks & ROW - 1 | (s.lane_ids() ^ ROW * across) & -ROW
    readable = (((s.mask >> source).to(U32) | options) & 1).ne(0)
    return where(readable, access.permute(s, data, source), where((options & 2).ne(0), 0, old))


def dpp_sources(control: int, lanes: int, is_gfx9: bool) -> list[int | None] | None:
    """The lane that each lane reads under a DPP16 control, None where there is none."""
    kind, amount = control >> 4, control & 0xF
    if is_gfx9 and control in _ACROSS_ROWS:
        sources = map(_ACROSS_ROWS[control], range(lanes))
        return [source if 0 <= source < lanes else None for source in sources]

    def within_row(lane: int) -> int | None:
        if control <= 0xFF:
            return lane & ~3 | control >> 2 * (lane & 3) & 3
        mirrored = lane ^ (15 if control == 0x140 else 7)
        moved = {0x10: lane + amount, 0x11: lane - amount, 0x12: (lane - amount) % ROW}
        source = (moved | {0x14: mirrored, 0x15: amount, 0x16: lane ^ amount})[kind]
        return source if 0 <= source < ROW else None

    is_shift = kind in (0x10, 0x11, 0x12) and amount
    if not (control <= 0xFF or is_shift or control in (0x140, 0x141) or kind == 0x15 or (kind == 0x16 and not is_gfx9)):
        return None
    row = [within_row(lane) for lane in range(ROW)]
    return [None if source is None else start + source for start in range(0, lanes, ROW) for source in row]


# wave_shl, wave_rol, wave_shr, wave_ror, row_bcast:15 and row_bcast:31
_ACROSS_ROWS: dict[int, Callable[[int], int]] = {
    0x130: lambda lane: lane + 1,
    0x134: lambda lane: (lane + 1) % 64,
    0x138: lambda lane: lane - 1,
    0x13C: lambda lane: (lane - 1) % 64,
    0x142: lambda lane: (lane & -ROW) - 1,
    0x143: lambda lane: (lane & HALF) - 1,
}


def _in_own_half(address: Value, offset: Value) -> Value:
    return address + offset >> 2 & HALF - 1 | _step(address).lane_ids() & HALF


IN_HALVES = Table()
"""What RDNA3's ds_permute_b32 and ds_bpermute_b32 do in wave64."""
IN_HALVES.add(178, "ds_permute_in_halves", "u32 = u32 u32 u32@imm", lambda to, a, k: send_to(a, _in_own_half(to, k)))
IN_HALVES.add(179, "ds_bpermute_in_halves", "u32 = u32 u32 u32@imm", lambda at, a, k: read_from(a, _in_own_half(at, k)))
