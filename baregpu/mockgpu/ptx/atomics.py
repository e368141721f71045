"""What each atomic makes of the old value."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import Value, where
from baregpu.mockgpu.ptx import mbarriers
from baregpu.mockgpu.ptx.float_ops import HALVES
from baregpu.mockgpu.ptx.operations import operation_of


class Atomic(NamedTuple):
    types: str
    update: Callable[..., Value]


ATOMICS = {
    "and": Atomic("b32 b64", operator.and_),
    "or": Atomic("b32 b64", operator.or_),
    "xor": Atomic("b32 b64", operator.xor),
    "exch": Atomic("b32 b64", lambda old, new: new),
    "cas": Atomic("b16 b32 b64", lambda old, expected, new: where(old.eq(expected), new, old)),
    "add": Atomic(f"u32 s32 u64 s64 {HALVES} f32 f64", operator.add),
    "inc": Atomic("u32", lambda old, limit: where(old >= limit, 0, old + 1)),
    "dec": Atomic("u32", lambda old, limit: where(old.eq(0) | (old > limit), limit, old - 1)),
    "min": Atomic(f"u32 s32 u64 s64 {HALVES}", n.minimum),
    "max": Atomic(f"u32 s32 u64 s64 {HALVES}", n.maximum),
    "+arrive": Atomic("b64", mbarriers.update),
}


def update_of(action: str, type_name: str, space: str) -> Callable[..., Value]:
    if "f" not in type_name:
        return ATOMICS[action].update
    # The manual: an f32 sum flushes denormals in global memory, and keeps them in shared memory.
    flush = ".ftz" if type_name == "f32" and space != "SHARED" else ""
    return operation_of(f"{action}{flush}.{type_name}").function
