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


X86_IR = """
declare void @llvm.x86.sse.sfence()

define i64 @fence() {
  call void @llvm.x86.sse.sfence()
  ret i64 0
}
"""


def memory_fence() -> None:
    """Earlier stores are seen before later ones, and earlier loads happen before later accesses."""
    if WEAKLY_ORDERED:
        write_combining_fence()()


@functools.cache
def write_combining_fence() -> Callable[[], int]:
    """A function that also sends out stores to write-combined memory, which x86-64 holds back and reorders."""
    return load_ir(AARCH64_IR if WEAKLY_ORDERED else X86_IR, ["fence"]).function("fence", 0)
