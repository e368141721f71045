"""Events: how interrupts and faults reach a sleeping client (kfd_events.c)."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import itertools
import os
import threading
import time
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from baregpu.autogen import kfd
from baregpu.core.units import CpuAddress
from baregpu.host.memory import Mapping
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.kfd import mmap_offsets
from baregpu.mockgpu.kfd.gpu import Kernel
from baregpu.mockgpu.kfd.memory import USERPTR, Memory
from baregpu.mockgpu.pages import Pages
from baregpu.mockgpu.user_memory import Caller

SLOT_BYTES = 8
PAGE_BYTES = kfd.KFD_SIGNAL_EVENT_LIMIT * SLOT_BYTES
DEFAULT_SLOTS = 256
UNSIGNALED = (1 << 64) - 1
FIRST_OTHER_ID = 1 << 30
WAIT_FOREVER = 0xFFFFFFFF
SIGNAL_POLL_SECONDS = 0.05
_WITH_SLOT = (kfd.KFD_IOC_EVENT_SIGNAL, kfd.KFD_IOC_EVENT_DEBUG_EVENT)
_ENTRY_BYTES = ctypes.sizeof(kfd.kfd_event_data)


@dataclass(eq=False, slots=True)
class _Event:
    kind: int
    auto_reset: bool
    signaled: bool = False
    destroyed: bool = False
    age: int = 1
    details: bytes = b""
    waiters: list[_Waiter] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _Waiter:
    event: _Event
    activated: bool
    wants_age: bool


class Events:
    """One process's events. They have a lock of their own, which queues take too."""

    def __init__(self, kernel: Kernel, memory: Memory, user: Caller) -> None:
        self._kernel = kernel
        self._memory = memory
        self._user = user
        # No Condition: it is written in Python, and Ctrl-C in the middle of it leaves its lock in the wrong state.
        self._lock = threading.RLock()
        self._sleepers: set[SimpleQueue[None]] = set()
        self._events: dict[int, _Event] = {}
        self._page: Pages | None = None
        self._slots = (ctypes.c_uint64 * 0)()
        self._usable_slots = 0

    def create(self, args: kfd.kfd_ioctl_create_event_args) -> None:
        with self._lock:
            if args.event_page_offset:
                self._adopt_page(args.event_page_offset)
            if args.event_type in _WITH_SLOT:
                args.event_id = args.event_slot_index = self._take_slot()
                args.event_page_offset = mmap_offsets.encode(mmap_offsets.EVENTS)
            else:
                args.event_id = next(n for n in itertools.count(FIRST_OTHER_ID) if n not in self._events)
                args.event_page_offset = 0
            args.event_trigger_data = args.event_id
            self._events[args.event_id] = _Event(args.event_type, bool(args.auto_reset))

    def destroy(self, args: kfd.kfd_ioctl_destroy_event_args) -> None:
        with self._lock:
            self._find(args.event_id).destroyed = True
            del self._events[args.event_id]
            self._wake_sleepers()

    def set(self, args: kfd.kfd_ioctl_set_event_args) -> None:
        with self._lock:
            self._signal(self._find_signal(args.event_id))

    def reset(self, args: kfd.kfd_ioctl_reset_event_args) -> None:
        with self._lock:
            self._find_signal(args.event_id).signaled = False

    def wait(self, args: kfd.kfd_ioctl_wait_events_args) -> None:
        args.wait_result = kfd.KFD_IOC_WAIT_RESULT_FAIL
        if args.num_events > kfd.KFD_SIGNAL_EVENT_LIMIT:
            raise Refusal(errno.ENOMEM, f"{args.num_events} events are too many (alloc_event_waiters)")
        data = self._user.read(args.events_ptr, args.num_events * _ENTRY_BYTES)
        waiters: list[_Waiter] = []
        enough = all if args.wait_for_all or not args.num_events else any

        def destroyed() -> bool:
            return any(waiter.event.destroyed for waiter in waiters)

        def finished() -> bool:
            return enough(waiter.activated for waiter in waiters) or destroyed()

        alarm: SimpleQueue[None] = SimpleQueue()
        deadline = time.monotonic() + (
            threading.TIMEOUT_MAX / 2 if args.timeout == WAIT_FOREVER else args.timeout / 1e3
        )
        try:
            with self._lock:
                self._sleepers.add(alarm)
                for offset in range(0, len(data), _ENTRY_BYTES):
                    waiters.append(self._enlist(kfd.kfd_event_data.from_buffer_copy(data, offset)))
            while not finished() and (left := deadline - time.monotonic()) > 0:
                if self._user.signal_pending():
                    self._abandon(waiters, args, left)
                with contextlib.suppress(Empty):
                    alarm.get(timeout=min(left, SIGNAL_POLL_SECONDS))
        finally:
            with self._lock:
                self._sleepers.discard(alarm)
                for waiter in waiters:
                    if waiter in waiter.event.waiters:
                        waiter.event.waiters.remove(waiter)
        with self._lock:
            complete = finished()
            if destroyed():
                raise Refusal(errno.EIO, "an event was destroyed during the wait (kfd_wait_on_events)")
        if complete:
            self._copy_results(waiters, args.events_ptr)
        args.wait_result = kfd.KFD_IOC_WAIT_RESULT_COMPLETE if complete else kfd.KFD_IOC_WAIT_RESULT_TIMEOUT

    def map_page(self, size: int, at: CpuAddress | None) -> Mapping:
        with self._lock:
            if not self._page or size > PAGE_BYTES:
                raise Refusal(errno.EINVAL, f"there is no event page of {size} bytes (kfd_event_mmap)")
            self._usable_slots = size // SLOT_BYTES
            return self._page.map_for_cpu(size, at)

    def interrupt(self, context_id: int) -> None:
        """An event fires only if the GPU wrote to its slot; the id is a hint (kfd_signal_event_interrupt)."""
        with self._lock:
            slots = self._slots
            if context_id < len(slots) and slots[context_id] != UNSIGNALED and context_id in self._events:
                written = [context_id]
            else:
                written = [n for n in self._events if n < len(slots) and slots[n] != UNSIGNALED]
            for event_id in written:
                slots[event_id] = UNSIGNALED
                self._signal(self._events[event_id])

    def report(self, kind: int, details: ctypes.Structure) -> None:
        """Signal every memory or hardware exception event."""
        with self._lock:
            for event in self._events.values():
                if event.kind == kind:
                    event.details = bytes(details)
                    self._signal(event)

    def release(self) -> None:
        with self._lock:
            for event in self._events.values():
                event.destroyed = True
            self._events.clear()
            self._wake_sleepers()
            if self._page and not self._memory.event_page:
                self._page.release()

    def _find(self, event_id: int) -> _Event:
        if event_id not in self._events:
            raise Refusal(errno.EINVAL, f"no event has the id {event_id} (lookup_event_by_id)")
        return self._events[event_id]

    def _find_signal(self, event_id: int) -> _Event:
        event = self._find(event_id)
        if event.kind != kfd.KFD_IOC_EVENT_SIGNAL:
            raise Refusal(errno.EINVAL, f"event {event_id} is not a signal event (event_can_be_cpu_signaled)")
        return event

    def _signal(self, event: _Event) -> None:
        event.signaled = not (event.auto_reset and event.waiters)
        event.age += 1
        for waiter in event.waiters:
            waiter.activated = True
        self._wake_sleepers()

    def _wake_sleepers(self) -> None:
        for alarm in self._sleepers:
            alarm.put(None)

    def _enlist(self, entry: kfd.kfd_event_data) -> _Waiter:
        event = self._find(entry.event_id)
        last_age = entry.signal_event_data.last_event_age
        wants_age = self._kernel.has_event_ages and event.kind == kfd.KFD_IOC_EVENT_SIGNAL and last_age != 0
        waiter = _Waiter(event, event.signaled or (wants_age and last_age != event.age), wants_age)
        event.signaled &= not event.auto_reset
        if not waiter.activated:
            event.waiters.append(waiter)
        return waiter

    def _abandon(self, waiters: list[_Waiter], args: kfd.kfd_ioctl_wait_events_args, seconds_left: float) -> None:
        """The caller will try again, for the time that is left, and must miss no event (free_waiters)."""
        if args.timeout != WAIT_FOREVER:
            args.timeout = int(seconds_left * 1e3)
        with self._lock:
            for waiter in waiters:
                if waiter in waiter.event.waiters:
                    waiter.event.waiters.remove(waiter)
                if waiter.activated and waiter.event.auto_reset:
                    self._signal(waiter.event)
        raise OSError(errno.EINTR, os.strerror(errno.EINTR))

    def _copy_results(self, waiters: list[_Waiter], address: int) -> None:
        for index, waiter in enumerate(waiters):
            result = waiter.event.age.to_bytes(8, "little") if waiter.wants_age else waiter.event.details
            if waiter.activated and result:
                self._user.write(address + index * _ENTRY_BYTES, result)

    def _adopt_page(self, handle: int) -> None:
        if self._page:
            raise Refusal(errno.EINVAL, "the event page is already set (kfd_kmap_event_page)")
        buffer = self._memory.buffer(handle, errno.EINVAL)
        if buffer.kind == USERPTR:
            raise Refusal(errno.EINVAL, "the event page is a user pointer (amdgpu_amdkfd_gpuvm_map_gtt_bo_to_kernel)")
        if buffer.size < PAGE_BYTES:
            raise Refusal(errno.EINVAL, f"the event page needs {PAGE_BYTES} bytes (kfd_event_page_set)")
        self._memory.event_page = buffer
        self._set_page(buffer.pages(for_cpu=True), kfd.KFD_SIGNAL_EVENT_LIMIT)

    def _set_page(self, page: Pages, usable_slots: int) -> None:
        ctypes.memset(page.address, UNSIGNALED & 0xFF, PAGE_BYTES)
        self._slots = (ctypes.c_uint64 * kfd.KFD_SIGNAL_EVENT_LIMIT).from_address(page.address)
        self._page, self._usable_slots = page, usable_slots

    def _take_slot(self) -> int:
        if not self._page:
            # The kernel's own page, which a discrete GPU cannot reach.
            self._set_page(Pages(PAGE_BYTES, shared=True), DEFAULT_SLOTS)
        for slot in range(1, self._usable_slots):  # Id 0 is for interrupts that carry none.
            if slot not in self._events:
                self._slots[slot] = UNSIGNALED
                return slot
        raise Refusal(errno.ENOSPC, f"all {self._usable_slots} event slots are taken (create_signal_event)")
