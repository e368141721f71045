"""Turns a device's ticks into the host's nanoseconds.

The two clocks have crystals of their own, which part by tens of microseconds a second, and NTP bends the host's too.
So the device is asked for the time again and again. Each answer was made between two times that the host knows.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from baregpu.core.errors import Error
from baregpu.hcq.commands import CommandBuffer
from baregpu.hcq.device import Device
from baregpu.profiler.timed import Ticks

now = time.monotonic_ns

READINGS = 4
"""At a time. The first finds the engine asleep, and any may be disturbed."""
INTERVAL_NS = 500_000_000
BRIEF_NS = 2_000_000
"""How long readings may hold up the program once it is running."""
PATIENT_NS = 1_000_000_000
SPIN_NS = 50_000


class Reading(NamedTuple):
    ticks: int
    earliest: float
    latest: float


class DeviceClock:
    def __init__(self, device: Device) -> None:
        self.readings: list[Reading] = []
        self.due = 0
        self._device = device
        self._lock = threading.Lock()
        device.keep_clock_running(self)

    def read(self, *, patiently: bool) -> None:
        """On the queue that none of the user's waits can stall. A device that is busy or broken gives no reading."""
        if self._device.name == "cpu":  # Its timestamps are the host's.
            time_now = now()
            self.readings.append(Reading(time_now, time_now, time_now))
        # The caller may hold a queue's lock, which a recovery that holds up another reader would need.
        elif self._device.failure is None and self._lock.acquire(blocking=False):
            try:
                self._ask(PATIENT_NS if patiently else BRIEF_NS)
            except Error:
                pass  # The program's own next call raises it.
            finally:
                self._lock.release()
        self.due = now() + INTERVAL_NS

    def close(self) -> None:
        try:
            self.read(patiently=True)
        finally:
            self._device.let_clock_stop(self)

    def _ask(self, patience: int) -> None:
        queue = self._device.queue("transfer")
        commands = CommandBuffer(queue)
        stamp = commands.timestamp()
        recording = commands.finalise()
        recording.watched = False
        deadline = now() + patience
        for _ in range(READINGS):
            if not _poll(lambda: queue.timeline.value >= queue.submitted, deadline):
                return
            stamp.store(0)
            before = now()
            queue.submit(recording)
            if not _poll(lambda: stamp.value, deadline):
                return
            self.readings.append(Reading(stamp.load(), before, now()))


def _poll(condition: Callable[[], object], deadline: int) -> bool:
    """Unlike the device's own waits, this cancels nothing and leaves a fault for the program to find."""
    start = now()
    while not condition():
        if now() > deadline:
            return False
        if now() > start + SPIN_NS:
            time.sleep(0)
    return True


class Conversion:
    """Starts from the middle of the narrowest reading, and keeps the nominal rate until a reading contradicts it.

    A line through the middles of all readings would stretch and squeeze kernels by the readings' noise.
    """

    def __init__(self, readings: Iterable[Reading], ticks_per_second: float) -> None:
        """At least one. Those whose `latest` is infinite only keep work from preceding its submission."""
        ordered = sorted(readings)
        self._first, self._tick_ns = ordered[0].ticks, 1e9 / ticks_per_second
        nominal = [(each.ticks - self._first) * self._tick_ns for each in ordered]
        best = min(range(len(ordered)), key=lambda n: ordered[n].latest - ordered[n].earliest)
        self.error_ns = (ordered[best].latest - ordered[best].earliest) / 2
        middle = ordered[best].earliest + (self.error_ns if math.isfinite(self.error_ns) else 0)
        offsets = [0.0] * len(ordered)
        for numbers in (range(best, len(ordered)), range(best, -1, -1)):
            offset = middle - nominal[best]
            for n in numbers:
                offset = min(max(offset, ordered[n].earliest - nominal[n]), ordered[n].latest - nominal[n])
                offsets[n] = offset
        self._knots = np.array(nominal)
        self._offsets = np.maximum.accumulate(self._knots + offsets) - self._knots  # Time never runs backwards.

    def host_times(self, ticks: Ticks) -> Ticks:
        # Subtracted first: NVIDIA's clock counts from 1970, which a float holds only to 256 ns.
        nominal = (ticks - self._first) * self._tick_ns
        times: Ticks = np.rint(nominal + np.interp(nominal, self._knots, self._offsets)).astype(np.int64)
        return times
