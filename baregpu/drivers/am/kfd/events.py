"""Interrupts and fault reports, which KFD delivers as events (kfd_events.c)."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass

from baregpu.autogen import kfd
from baregpu.core.errors import DeviceFault
from baregpu.core.units import GpuAddress
from baregpu.drivers.am.kfd.memory import Memory
from baregpu.drivers.am.kfd.process import Process
from baregpu.drivers.am.transport import Interrupt
from baregpu.host.clock import Clock

SLOT_BYTES = 8
EVENT_AGE_ABI = (1, 14)
FIRST_AGE = 1
AGELESS_SLEEP_SECONDS = 0.001
"""Without ages, one thread can take another's wake-up, so no sleep may be long."""


@dataclass
class QueueEvent:
    interrupt: Interrupt
    age: int = FIRST_AGE
    """How often KFD had signalled it when a thread last looked."""


class Events:
    """The events of one GPU."""

    def __init__(self, process: Process, memory: Memory, gpu_id: int, clock: Clock) -> None:
        self.fault: DeviceFault | None = None
        """For good: KFD never resumes a process that it evicted for a fault."""
        self._process = process
        self._gpu_id = gpu_id
        self._clock = clock
        self._page = self._reach_event_page(memory)
        # Not reset automatically: KFD would then lose a report that arrives just as a wait times out.
        self._fault_events = {
            kind: self._create(kind).event_id for kind in (kfd.KFD_IOC_EVENT_MEMORY, kfd.KFD_IOC_EVENT_HW_EXCEPTION)
        }

    def create_queue_event(self) -> QueueEvent:
        event = self._create(kfd.KFD_IOC_EVENT_SIGNAL, auto_reset=True)
        return QueueEvent(Interrupt(event.event_id, GpuAddress(self._page + event.event_slot_index * SLOT_BYTES)))

    def destroy(self, event: QueueEvent) -> None:
        request = kfd.kfd_ioctl_destroy_event_args(event_id=event.interrupt.context)
        self._process.call(kfd.AMDKFD_IOC_DESTROY_EVENT, request)

    def sleep(self, event: QueueEvent, done: Callable[[], bool], seconds: float) -> None:
        """Until `done()`, a fault, or the time is up."""
        has_ages = self._process.abi >= EVENT_AGE_ABI
        deadline = self._clock.now() + seconds
        while self.fault is None:
            # The age is read first: if the work ends after `done` looked, the wait returns at once.
            age = event.age
            left = deadline - self._clock.now()
            if done() or left <= 0:
                return
            entries = (kfd.kfd_event_data * 3)()
            entries[0].event_id = event.interrupt.context
            entries[0].signal_event_data.last_event_age = age if has_ages else 0
            self._wait(entries, left if has_ages else AGELESS_SLEEP_SECONDS)
            event.age = max(event.age, entries[0].signal_event_data.last_event_age)

    def poll_fault(self) -> DeviceFault | None:
        if self.fault is None:
            self._wait((kfd.kfd_event_data * 2)(), 0)
        return self.fault

    def _wait(self, entries: "ctypes.Array[kfd.kfd_event_data]", seconds: float) -> None:
        """Wait for any of the events. The last two entries are filled in here, with the fault events."""
        memory, hardware = entries[-2], entries[-1]
        memory.event_id, hardware.event_id = self._fault_events.values()
        request = kfd.kfd_ioctl_wait_events_args(
            events_ptr=ctypes.addressof(entries), num_events=len(entries), timeout=math.ceil(seconds * 1000)
        )
        self._process.call(kfd.AMDKFD_IOC_WAIT_EVENTS, request)
        if request.wait_result != kfd.KFD_IOC_WAIT_RESULT_COMPLETE:
            return
        if self._is_ours(kfd.KFD_IOC_EVENT_HW_EXCEPTION, hardware.hw_exception_data.gpu_id):
            self.fault = _describe_reset(hardware.hw_exception_data)
        if self._is_ours(kfd.KFD_IOC_EVENT_MEMORY, memory.memory_exception_data.gpu_id):
            self.fault = _describe_memory_fault(memory.memory_exception_data)

    def _is_ours(self, kind: int, gpu_id: int) -> bool:
        """A report reaches the events of all the process's GPUs. An event that did not fire names no GPU."""
        if gpu_id not in (0, self._gpu_id):
            # KFD cannot reset such an event, and destroying it would fail the waits of other threads.
            self._fault_events[kind] = self._create(kind).event_id
        return gpu_id == self._gpu_id

    def _create(self, kind: int, auto_reset: bool = False, page_handle: int = 0) -> kfd.kfd_ioctl_create_event_args:
        request = kfd.kfd_ioctl_create_event_args(event_type=kind, auto_reset=auto_reset, event_page_offset=page_handle)
        self._process.call(kfd.AMDKFD_IOC_CREATE_EVENT, request)
        return request

    def _reach_event_page(self, memory: Memory) -> int:
        """The address of the mailboxes. KFD takes one page of them per process, with its first event."""
        process = self._process
        with process.lock:
            if process.event_page is None:
                page = memory.allocate(kfd.KFD_SIGNAL_EVENT_LIMIT * SLOT_BYTES, host=True)
                self._create(kfd.KFD_IOC_EVENT_SIGNAL, auto_reset=True, page_handle=page.handle)
                process.event_page = (page.handle, page.address)
            else:
                memory.map(process.event_page[0])
            return process.event_page[1]


def _describe_memory_fault(report: kfd.kfd_hsa_memory_exception_data) -> DeviceFault:
    if report.ErrorType in (kfd.KFD_MEM_ERR_SRAM_ECC, kfd.KFD_MEM_ERR_POISON_CONSUMED):
        return DeviceFault("an uncorrectable memory error")
    if report.failure.imprecise:
        return DeviceFault("a memory fault at an unknown address")
    # KFD's other flags are left out: on gfx11 it derives them from bits that do not tell the cause.
    return DeviceFault(f"a memory fault in the page at {report.va:#x}", address=report.va)


def _describe_reset(report: kfd.kfd_hsa_hw_exception_data) -> DeviceFault:
    cause = "a memory error" if report.reset_cause == kfd.KFD_HW_EXCEPTION_ECC else "a hang"
    return DeviceFault(f"amdgpu reset the GPU after {cause}")
