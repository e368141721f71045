"""The special registers, but for %tid, which a warp starts with."""

import time
from collections.abc import Callable

from baregpu.mockgpu.engine.ir import U32, Value
from baregpu.mockgpu.engine.steps import StepBuilder
from baregpu.mockgpu.ptx import layout

CLOCKS = ("clock", "clock64", "globaltimer", "globaltimer_lo")


def _lane_bit(s: StepBuilder) -> Value:
    return s.constant(1, U32) << s.lane_ids()


def _clock(s: StepBuilder) -> Value:
    """Nanoseconds, on the clock that the mock's timestamps use. So the processor seems to run at 1 GHz."""
    timespec = s.worker.at("data")
    s.call(s.load(s.dispatch["common_image"] + layout.CLOCK_GETTIME), time.CLOCK_MONOTONIC, timespec)
    return s.load(timespec, volatile=True) * 10**9 + s.load(timespec + 8, volatile=True)


FIXED = {"smid": 0, "nsmid": 1, "nwarpid": 64, **{f"envreg{number}": 0 for number in range(32)}}
CONSTANTS = {
    **{f"ntid.{axis}": layout.NTID + layout.WORD * index for index, axis in enumerate("xyz")},
    **{f"nctaid.{axis}": layout.NCTAID + layout.WORD * index for index, axis in enumerate("xyz")},
    "dynamic_smem_size": layout.DYNAMIC_SHARED_BYTES,
    "reserved_smem_offset_1": layout.SHARED_SCRATCH,
    "total_smem_size": layout.TOTAL_SHARED_BYTES,
}
SPECIALS: dict[str, Callable[[StepBuilder], Value]] = {
    "ctaid.x": lambda s: s.wave["group_x"],
    "ctaid.y": lambda s: s.wave["group_y"],
    "ctaid.z": lambda s: s.wave["group_z"],
    "warpid": lambda s: s.wave["index"],
    "laneid": StepBuilder.lane_ids,
    "lanemask_eq": _lane_bit,
    "lanemask_lt": lambda s: _lane_bit(s) - 1,
    "lanemask_le": lambda s: _lane_bit(s) * 2 - 1,
    "lanemask_ge": lambda s: -_lane_bit(s),
    "lanemask_gt": lambda s: -_lane_bit(s) * 2,
    "activemask": lambda s: s.mask,
    **dict.fromkeys(CLOCKS, _clock),
    "globaltimer_hi": lambda s: _clock(s) >> 32,
}
