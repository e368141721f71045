"""Signals and timestamps: 64-bit words in host memory that both the host and a device can reach."""

from __future__ import annotations

import copy
import operator
from typing import TYPE_CHECKING, NamedTuple

from baregpu.core.errors import DeviceTimeout, Error
from baregpu.hcq import silent_faults
from baregpu.hcq.dependencies import failure_behind
from baregpu.native.fence import memory_fence
from baregpu.native.loader import ffi

if TYPE_CHECKING:
    from baregpu.hcq.device import Device

WORD_BYTES = 8
WORD_POINTER = ffi.typeof("uint64_t *")


def signal_value(value: int) -> int:
    value = operator.index(value)
    if not 0 <= value < 1 << 64:
        raise ValueError(f"a signal holds an unsigned 64-bit value, not {value}")
    return value


class Word:
    """The start of a zeroed block of 256 bytes; a driver may use the rest as it likes."""

    def __init__(self, device: Device, name: str) -> None:
        self.device = device
        self.buffer = device.alloc(256, host=True, name=name)
        self.buffer.view()[:] = bytes(self.buffer.nbytes)
        self.address = self.buffer.address
        self._word = ffi.cast(WORD_POINTER, self.buffer.cpu_address)

    @property
    def value(self) -> int:
        value = self.load()
        self.device.host.buffers.awaited(self.device.name, self.address)
        return value

    def set(self, value: int) -> None:
        self.device.check_process()
        value = signal_value(value)
        self.device.host.buffers.signalled(self.device.name, self.address)
        self.store(value)

    def load(self) -> int:
        """For bookkeeping: a sanitizer orders no later work by it, as it does by `value`."""
        self.device.check_process()
        value: int = self._word[0]
        return value

    def store(self, value: int) -> None:
        memory_fence()
        self._word[0] = value


class Lost(NamedTuple):
    """A value that cancelled work would have stored."""

    value: int
    cause: Error


class Signal(Word):
    """A counter that should only grow. Waiting for a value means waiting for that value or a greater one."""

    lost: Lost | None = None
    spoiled: Error | None = None
    """Failed work may have raised it. That holds until `set`, or until new work is to raise it."""

    def set(self, value: int) -> None:
        super().set(value)
        self.lost = self.spoiled = None

    def wait(self, value: int, timeout: float | None = None) -> None:
        """Block the host. `timeout` counts seconds in which the signal does not move; it cancels no work."""
        value = signal_value(value)

        def check() -> None:
            if cause := failure_behind([(self, value)]):
                raise copy.copy(cause)

        if not self.device.wait_until(lambda: self.value >= value, self.load, timeout, check=check):
            raise DeviceTimeout(f"{self.device.name}: a signal stayed at {self.value} while we waited for {value}")
        memory_fence()
        self.device.check_finished_work()
        if silent_faults.devices and (cause := silent_faults.behind([(self, value)])):
            silent_faults.recover_from(cause)
            raise copy.copy(cause)
        self.device.host.buffers.check()


class Timestamp(Word):
    def __init__(self, device: Device, name: str) -> None:
        super().__init__(device, name)
        self._word += device.timestamp_offset // WORD_BYTES

    @property
    def seconds(self) -> float:
        """When the latest submission got here, on the device's clock. Only differences mean anything."""
        self.device.wait_for_users(self.buffer)
        if not self.value:
            raise Error("this timestamp has no value: submit its command buffer first")
        return self.value / self.device.ticks_per_second
