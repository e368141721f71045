"""Ordering this thread's memory accesses as a device, or a native thread, sees them."""

import functools
import platform
from collections.abc import Callable

from baregpu.native.loader import load_ir

WEAKLY_ORDERED = platform.machine() == "aarch64"
"""x86-64 keeps stores in order, and loads too, on cached and on uncached memory."""

# DMB SY. LLVM's own `fence` covers only the inner shareable domain, and a PCIe device is outside that.
AARCH64_IR = """
declare void @llvm.aarch64.dmb(i32)

define i64 @fence() {
  call void @llvm.aarch64.dmb(i32 15)
  ret i64 0
}
"""


def memory_fence() -> None:
    """Earlier stores are seen before later ones, and earlier loads happen before later accesses."""
    if WEAKLY_ORDERED:
        _native_fence()()


@functools.cache
def _native_fence() -> Callable[..., int]:
    return load_ir(AARCH64_IR, ["fence"]).function("fence", 0)
