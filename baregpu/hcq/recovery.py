"""What happens to a device when its work fails, or work that it waits for."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable

from baregpu.core.errors import DeviceFault, DeviceUnavailable, Error
from baregpu.hcq.dependencies import failure_behind, open_waits
from baregpu.hcq.queue import Queue
from baregpu.host.interface import Host

_devices: weakref.WeakSet[Recoverable] = weakref.WeakSet()


class Recoverable(ABC):
    """That part of a device."""

    restarts_together = False
    """Whether stopping one queue stops them all."""

    def __init__(self, host: Host, name: str) -> None:
        self.host = host
        self.name = name
        self.failure: Error | None = None
        """Why the device cannot be used: for good, or until the recovery that is under way has ended."""
        self.may_wait_in_vain = False
        """Work has been cancelled on another device since this one last looked whether it waits for that."""
        self.queues: list[Queue] = []
        self._fault_lock = threading.Lock()
        """Held to poll for a fault and to start a recovery; never while waiting."""
        self._recovery_lock = threading.RLock()
        """Held throughout a recovery, so that other threads can wait for its outcome."""
        self._forked = False
        _devices.add(self)

    @abstractmethod
    def poll_fault(self) -> DeviceFault | None:
        """A fault that the device has reported, with its address if known; never blocks.

        hcq adds the kernel's name and the kernel's log, then calls `Queue.stop` and `Queue.restart`. Where the
        device cannot go on, one of those raises DeviceUnavailable, which every later call then repeats.
        """

    def check_process(self) -> None:
        if self._forked:
            self.check_usable()

    def check_usable(self) -> None:
        if self.failure is not None and (failure := self.await_recovery()):
            raise copy.copy(failure)

    def await_recovery(self) -> Error | None:
        """Let another thread's recovery end, and return the failure that remains."""
        # A recovery needs every queue's lock, so whoever holds one must give up rather than wait for it.
        if not self._forked and not any(queue.locked_by_caller() for queue in self.queues):
            with self._recovery_lock:
                return self.failure
        return self.failure

    def check_fault(self) -> None:
        self.check_usable()
        if fault := self._recover_from(self._find_fault):
            raise copy.copy(fault)

    def healthy(self) -> bool:
        try:
            self.check_fault()
        except Error:
            return False
        return True

    def cancel_work(self, cause: Error) -> None:
        """Fail every unfinished submission with `cause`, and recover if the device can."""
        self._recover_from(lambda: cause)

    def look_for_fault(self) -> Error | None:
        """For whoever waits for this device's work from elsewhere."""
        try:
            if not any(queue.locked_by_caller() for device in list(_devices) for queue in device.queues):
                return self._recover_from(self._find_fault) or self.failure
            # Another thread may hold our locks while it wants the caller's, so the recovery is left for later.
            with self._fault_lock:
                return self.failure or self._find_fault()
        except Error as error:  # It cannot even be asked.
            return self.failure or error

    def cancel_vain_waits(self) -> None:
        """Before new work is queued behind them, and would share their fate."""
        self.may_wait_in_vain = False
        if cause := failure_behind(wait for queue in self.queues for wait in open_waits(queue.unfinished())):
            self.cancel_work(cause)

    def _find_fault(self) -> DeviceFault | None:
        fault = self.poll_fault()
        if fault is None:
            return None
        kernels = [name for queue in self.queues for name in queue.running_kernels()]
        message = f"{self.name}: {fault}"
        if kernels:
            message += f" in kernel {' or '.join(map(repr, kernels))}"
        if log := self.host.kernel_log():
            message += f" ({log[-1]})"
        return DeviceFault(message, address=fault.address, kernel=kernels[0] if kernels else None)

    def _recover_from(self, find_cause: Callable[[], Error | None]) -> Error | None:
        """Returns the cause, or None if there is none or another thread is already dealing with one."""
        with contextlib.ExitStack() as stack:
            with self._fault_lock:
                if self.failure is not None or (cause := find_cause()) is None:
                    return None
                stack.enter_context(self._recovery_lock)
                # Until the queues run again, this holds back new work and frees threads that wait with a lock held.
                self.failure = cause
            try:
                self._restart_queues(cause)
            except Error as error:
                # What was in flight stays allocated: the device may still write to it.
                self.failure = type(error)(f"{error} (after: {cause})")
            except BaseException:
                self.failure = DeviceUnavailable(f"recovery was interrupted; restart the process (after: {cause})")
                raise
            else:
                self.failure = None
            finally:
                for device in list(_devices):
                    device.may_wait_in_vain |= device is not self
        return cause

    def _restart_queues(self, cause: Error) -> None:
        # A fault stops idle queues too, and its kernel may have ended before the report came.
        idle_too = self.restarts_together or isinstance(cause, DeviceFault)
        affected = [queue for queue in self.queues if queue.fail_unfinished(cause) or idle_too]
        for queue in affected:
            queue.stop()
        for queue in affected:
            queue.timeline.set(queue.submitted)
            queue.retire()
            queue.restart()


def _disown_devices() -> None:
    for device in _devices:
        device._forked = True
        device.failure = DeviceUnavailable(
            f"{device.name} was opened before this process forked; open devices after the fork, "
            "or use multiprocessing's 'spawn' start method"
        )


os.register_at_fork(after_in_child=_disown_devices)
