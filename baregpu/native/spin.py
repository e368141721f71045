"""Watching a word of memory without the GIL, for waits that end sooner than an interrupt could wake a thread."""

import functools
from collections.abc import Callable

from baregpu.native.loader import load_ir

CLOCK_MONOTONIC = 1
IR = f"""
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()

define internal i64 @now() {{
  %time = alloca {{ i64, i64 }}
  call i32 @clock_gettime(i32 {CLOCK_MONOTONIC}, ptr %time)
  %parts = load {{ i64, i64 }}, ptr %time
  %seconds = extractvalue {{ i64, i64 }} %parts, 0
  %rest = extractvalue {{ i64, i64 }} %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %sum = add i64 %whole, %rest
  ret i64 %sum
}}

define i64 @spin(ptr %word, i64 %value, i64 %nanoseconds) {{
entry:
  %start = call i64 @now()
  br label %look
look:
  %seen = load atomic i64, ptr %word acquire, align 8
  %reached = icmp uge i64 %seen, %value
  br i1 %reached, label %done, label %pause
pause:
  call i32 @sched_yield()
  %time = call i64 @now()
  %spent = sub i64 %time, %start
  %more = icmp ult i64 %spent, %nanoseconds
  br i1 %more, label %look, label %done
done:
  %result = zext i1 %reached to i64
  ret i64 %result
}}
"""


@functools.cache
def spinner() -> Callable[[int, int, int], int]:
    """`spin(address, value, nanoseconds)`: whether the 64-bit word reached `value`. It yields its core."""
    return load_ir(IR, ["spin"]).function("spin", 3)
