"""A device: memory, its own and that of others, kernels and queues."""

from __future__ import annotations

import gc
import math
import operator
import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from baregpu.core.chips import Chip
from baregpu.core.errors import CompileError, Error, OutOfMemory
from baregpu.core.image import MAX_IMAGE_BYTES
from baregpu.core.units import KIB, MIB, GpuAddress, format_bytes
from baregpu.hcq import silent_faults, transfer, watch
from baregpu.hcq.allocator import SLAB_BYTES, Allocator, Block, Quarantine, Region, Window
from baregpu.hcq.buffer import Allocation, Buffer, as_bytes
from baregpu.hcq.commands import CommandBuffer
from baregpu.hcq.encoder import Encoder, Kernel
from baregpu.hcq.epochs import EpochSignal
from baregpu.hcq.pinned import pinned_array
from baregpu.hcq.queue import Queue, QueueKind, Submission
from baregpu.hcq.recovery import Recoverable
from baregpu.hcq.sensors import Sensors
from baregpu.hcq.signal import Signal
from baregpu.hcq.stream import Operand
from baregpu.host.clock import FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS
from baregpu.host.interface import Host
from baregpu.host.interface import Temporary as Temporary
from baregpu.native.fence import memory_fence

DEFAULT_TIMEOUT_SECONDS = 120.0
SLEEP_SLICE_SECONDS = 0.05
"""How often a wait wakes to look for faults, progress and Ctrl-C."""
RECLAIM_SECONDS = 10.0
"""How long an allocation that does not fit waits for queued work to let go of memory."""
RING_BYTES = 256 * KIB
MIN_RING_BYTES = 4 * KIB
MAX_RING_BYTES = 16 * MIB
MAX_ALLOCATION_BYTES = 1 << 47
RED_ZONE_BYTES = 256
"""Under a sanitizer, at least this much lies between two buffers."""


class Device(Recoverable):
    ticks_per_second: float
    """Of the clock that `Encoder.timestamp` stores. Set by the driver."""
    timestamp_offset = 0
    """How far behind its address `Encoder.timestamp` stores the clock."""
    encodes_epochs = False
    """Whether its encoders take every signal for an `EpochSignal`. Otherwise they take it for one word."""
    flushes_peers = False
    """Whether any of its windows may have a flush register."""
    max_buffer_bytes = MAX_ALLOCATION_BYTES
    """For a driver that cannot allocate as much at once as may be free."""

    def __init__(self, host: Host, name: str, chip: Chip) -> None:
        super().__init__(host, name)
        self.chip = chip
        self.frees = 0
        """Counts `Buffer.free` calls, so that a replay checks its buffers only after one."""
        self._guests: set[Device] = set()
        """The devices that have had windows onto its memory."""
        self._windows_lock = threading.Lock()
        self.device_memory = Allocator(lambda size: self.allocate_region(size, host=False), self._return_region)
        self.host_memory = Allocator(lambda size: self.allocate_region(size, host=True), self._return_region)
        self.quarantine = Quarantine()
        self._named_queues: dict[str, Queue] = {}
        self._queues_lock = threading.RLock()

    # What a driver provides.

    @abstractmethod
    def allocate_region(self, size: int, host: bool) -> Region:
        """Device memory, or pinned and coherent host memory that may also hold commands. Raises OutOfMemory."""

    @abstractmethod
    def free_region(self, region: Region) -> None: ...

    @abstractmethod
    def free_bytes(self, host: bool) -> int:
        """About how much more of that memory could be allocated."""

    @abstractmethod
    def open_queue(self, kind: QueueKind, ring_bytes: int) -> Queue:
        """`ring_bytes` is a power of two, at least 4 KiB."""

    @abstractmethod
    def load_kernel(self, image: bytes, name: str) -> Kernel:
        """Raises CompileError for an image that is damaged, is for another chip, or lacks the kernel."""

    @abstractmethod
    def open_window(self, owner: Device, region: Region) -> Window:
        """Map another device's host memory or, if `reaches_peer`, its own. It may not allocate through hcq."""

    def reaches_peer(self, other: Device) -> bool:
        """Whether it can map the memory of this other GPU of its machine."""
        return False

    def flush_peer(self, encoder: Encoder, register: Operand) -> None:
        """With `flushes_peers`: store to a window's flush register once earlier writes have left this device."""
        raise NotImplementedError

    def cpu_access(self, buffer: Buffer, *, write: bool) -> AbstractContextManager[memoryview] | None:
        """The buffer's bytes for a moment, or None if they must be staged. A driver may maintain caches around it."""
        return None if buffer.cpu_address is None else nullcontext(buffer.view())

    def silent_fault(self) -> Error | None:
        """For one of `silent_faults.devices`: the same object from the fault until the recovery. Never blocks."""
        return None

    def check_finished_work(self) -> None:
        """Raise the fault of work that has ended all the same, here or on a device that shares memory with this one."""
        for device in silent_faults.live_devices() if silent_faults.devices else ():
            if (device is self or device in self._guests or self in device._guests) and device.silent_fault():
                device.check_fault()

    def keep_clock_running(self, owner: object) -> None:
        """For a device whose clock starts again whenever it has slept: stay awake while `owner` lives."""

    def let_clock_stop(self, owner: object) -> None:
        """`owner` has no more use for it."""

    def sensors(self) -> Sensors:
        """For a driver that must open a card to read them; `Candidate.sensors` is preferred where there is one."""
        return Sensors()

    def report(self) -> list[str]:
        """The hardware's state, for a failed selftest. It must work on a broken device, and raise nothing.

        If opening fails, there is no device to ask: attach the same lines to the error with `add_note`.
        """
        return []

    # The public surface.

    def alloc(self, nbytes: int, *, host: bool = False, name: str = "buffer") -> Buffer:
        """Memory with undefined contents: the device's own, or with `host`, pinned host memory."""
        if self.failure is not None:
            self.check_usable()
        nbytes = operator.index(nbytes)
        if nbytes < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        allocator = self.host_memory if host else self.device_memory
        notes = self.host.buffers
        room = nbytes + RED_ZONE_BYTES if notes.wanted else nbytes
        block = allocator.take_cached(room) or self._take_block(allocator, room)
        notes.created(self.name, block.address, nbytes, name)
        if notes.wanted:
            notes.guarded(self.name, block.address, block.size, block.cpu_address)
            self.quarantine.shorten()
        if (watcher := watch.current) is not None:
            watcher.memory_changed(self, block, block.size)
        return Buffer(Allocation(self, block, name), block.address, nbytes)

    def pinned(self, shape: int | Sequence[int], dtype: Any = "uint8") -> np.ndarray[Any, Any]:
        """A NumPy array with undefined contents. Copies from and to it, or a contiguous part, need no staging."""
        return pinned_array(self, shape, dtype)

    def load(self, image: bytes, name: str) -> Kernel:
        """The kernel called `name` in a file of the vendor's format, from any compiler."""
        self.check_usable()
        content = as_bytes(image)
        if not isinstance(name, str):
            raise TypeError(f"a kernel's name is a str, not {type(name).__name__}")
        if len(content) > MAX_IMAGE_BYTES:
            raise CompileError(f"a kernel image may have at most {format_bytes(MAX_IMAGE_BYTES)}")
        return self.load_kernel(bytes(content), name)

    def commands(self, queue: str = "compute") -> CommandBuffer:
        """An empty command buffer for the "compute" queue, or for the "copy" queue, which runs no kernels."""
        if queue not in ("compute", "copy"):
            raise ValueError(f"the queues are 'compute' and 'copy', not {queue!r}")
        return CommandBuffer(self.queue(queue))

    def signal(self, value: int = 0) -> Signal:
        signal = EpochSignal(self, "signal")
        signal.set(value)
        return signal

    def reaches(self, other: Device) -> bool:
        """Whether its copies can name the other device's own memory. Host buffers and signals are always in reach."""
        if not isinstance(other, Device):
            raise TypeError(f"reaches takes a device, not {type(other).__name__}")
        if other is self or other.device_memory is other.host_memory:
            return True
        self.check_process()
        return other.host is self.host and self.reaches_peer(other)

    def submit(self, commands: CommandBuffer, bindings: Sequence[Buffer | int] = ()) -> Submission:
        """Queue the commands behind earlier ones of their queue. Blocks only while the ring is full."""
        if not isinstance(commands, CommandBuffer):
            raise TypeError(f"submit takes a command buffer, not {type(commands).__name__}")
        if commands.device is not self:
            raise ValueError(f"these commands are for {commands.device.name}, not {self.name}")
        self.check_usable()
        if bindings:
            bindings = commands.checked_bindings(bindings)
        return commands.queue.submit(commands.finalise(), bindings)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for all that has been submitted."""
        self.check_usable()
        for queue in self.queues:
            for submission in queue.unfinished()[-1:]:
                submission.wait(timeout)
            queue.retire()
        self._note_finished_work()

    def __deepcopy__(self, _memo: object) -> Device:
        """A copy of a model that names its device stays on that device."""
        return self

    def __repr__(self) -> str:
        return f"<Device {self.name} ({self.chip.name})>"

    def __str__(self) -> str:
        return self.name

    # Other devices' memory.

    def check_reach(self, buffer: Buffer, what: str) -> None:
        owner, region = buffer.device, buffer.allocation.region
        if region.cpu_address is None and self not in region.windows and not self.reaches(owner):
            raise ValueError(
                f"{what} is in the memory of {owner.name}, which {self.name} cannot reach; "
                "copy it through a buffer from alloc(host=True)"
            )

    def address_of(self, buffer: Buffer) -> GpuAddress:
        """Where this device finds a buffer of any device."""
        if buffer.allocation.device is self:
            return buffer.address
        return GpuAddress(self.window_onto(buffer).address + buffer.address - buffer.allocation.region.address)

    def window_onto(self, buffer: Buffer) -> Window:
        owner, region = buffer.device, buffer.allocation.region
        # Once the buffer is freed, its region may go at any time.
        block = buffer.allocation.live_block()
        if self not in region.windows:
            self.check_process()
            self.check_reach(buffer, repr(buffer))
            with self._windows_lock:
                if self not in block.region.windows:
                    owner._guests.add(self)
                    window = self.open_window(owner, region)
                    self.host.buffers.shared(self.name, window.address, owner.name, region.address, region.size)
                    region.windows[self] = window
        return region.windows[self]

    def _queues_with_guests(self) -> list[Queue]:
        return [queue for device in (self, *self._guests) for queue in device.queues]

    # Queues and transfers.

    def queue(self, name: str, ring_bytes: int = RING_BYTES) -> Queue:
        """ "compute", "copy", or "transfer": a copy queue of our own, which no user's wait can stall."""
        if name not in self._named_queues:
            self.check_usable()
            with self._queues_lock:
                if name not in self._named_queues:
                    kind: QueueKind = "compute" if name == "compute" else "copy"
                    queue = self.create_queue(kind, ring_bytes)
                    queue.name = name
                    self._named_queues[name] = queue
        return self._named_queues[name]

    def create_queue(self, kind: QueueKind, ring_bytes: int = RING_BYTES) -> Queue:
        if kind not in ("compute", "copy"):
            raise ValueError(f"a queue's kind is 'compute' or 'copy', not {kind!r}")
        if not MIN_RING_BYTES <= ring_bytes <= MAX_RING_BYTES or ring_bytes.bit_count() != 1:
            limits = f"{format_bytes(MIN_RING_BYTES)} to {format_bytes(MAX_RING_BYTES)}"
            raise ValueError(f"a ring's size is a power of two from {limits}, not {ring_bytes}")
        self.check_usable()
        with self._queues_lock:
            queue = self.open_queue(kind, ring_bytes)
            self.queues = [*self.queues, queue]
            return queue

    def submissions_using(self, allocation: Allocation) -> list[Submission]:
        """The latest unfinished one of each queue, on any device. That of a lost device will never finish."""
        found = []
        for queue in allocation.queues():
            if queue.in_flight:
                latest = next((s for s in reversed(queue.unfinished()) if s.uses(allocation)), None)
                if latest and (queue.device is self or not queue.device.await_recovery()):
                    found.append(latest)
        return found

    def wait_for_users(self, buffer: Buffer) -> None:
        self.check_usable()
        for submission in self.submissions_using(buffer.allocation):
            submission.wait()
        memory_fence()
        self._note_finished_work()

    def _note_finished_work(self) -> None:
        """The caller relies on submissions that had ended before it looked, too."""
        self.check_finished_work()
        notes = self.host.buffers
        if notes.wanted:
            for queue in self._queues_with_guests():
                notes.awaited(queue.device.name, queue.timeline.address)
            notes.check()

    def upload(self, buffer: Buffer, source: memoryview) -> None:
        self.wait_for_users(buffer)
        transfer.upload(buffer, source)

    def download(self, buffer: Buffer, destination: memoryview) -> None:
        self.wait_for_users(buffer)
        transfer.download(buffer, destination)

    def read(self, buffer: Buffer) -> bytes:
        return transfer.read_bytes(buffer)

    def read_into(self, buffer: Buffer, out: Any) -> None:
        transfer.read_into(buffer, out)

    def upload_file(self, buffer: Buffer, path: str | os.PathLike[str], offset: int) -> None:
        transfer.upload_file(buffer, path, offset)

    def note_temporaries(self, arena: Buffer, temporaries: Sequence[Temporary]) -> None:
        """Tell the host how the next submission divides `arena`."""
        self.host.buffers.planned(self.name, arena.address, temporaries)

    def drop_caches(self) -> None:
        self.quarantine.empty()
        self.device_memory.trim()
        self.host_memory.trim()

    def _return_region(self, region: Region) -> None:
        while region.windows:
            guest, window = region.windows.popitem()
            guest.host.buffers.unshared(guest.name, window.address)
            try:
                window.close()
            except Error:
                return  # That device is lost, and may still reach the memory. So nobody else may have it.
        self.host.buffers.returned(self.name, region.address, region.size)
        self.free_region(region)

    def _take_block(self, allocator: Allocator, nbytes: int) -> Block:
        def retire() -> None:
            for queue in self._queues_with_guests():
                queue.retire()

        def collect() -> None:
            gc.collect()
            self.drop_caches()

        def drain() -> None:
            queues = [queue for queue in self._queues_with_guests() if not queue.device.failure]
            self.wait_until(
                lambda: not any(queue.unfinished() for queue in queues),
                lambda: [queue.progress() for queue in queues],
                RECLAIM_SECONDS,
            )
            retire()
            self.drop_caches()

        cause = None
        if nbytes <= self.max_buffer_bytes:
            for reclaim in (retire, collect, drain):
                reclaim()
                try:
                    return allocator.take(nbytes)
                except OutOfMemory as error:
                    cause = error.with_traceback(None)
        free = self.free_bytes(host=allocator is self.host_memory)
        message = f"{self.name}: asked for {format_bytes(nbytes)}, but {format_bytes(free)} are free"
        if self.max_buffer_bytes < nbytes <= free:
            message += f", and one buffer may have at most {format_bytes(self.max_buffer_bytes)}"
        elif cause is not None and 2 * max(nbytes, SLAB_BYTES) <= free:
            message += f" ({cause})"
        raise OutOfMemory(message) from cause

    # Waiting.

    def timeout(self, seconds: float | None) -> float:
        if seconds is not None and not 0 <= seconds < math.inf:
            raise ValueError(f"a timeout is a finite number of seconds, at least 0, not {seconds!r}")
        return DEFAULT_TIMEOUT_SECONDS if seconds is None else seconds

    def wait_until(
        self,
        condition: Callable[[], bool],
        progress: Callable[[], object],
        timeout: float | None = None,
        sleep: Callable[[float], None] | None = None,
        check: Callable[[], None] | None = None,
    ) -> bool:
        """False after `timeout` seconds in which `progress()` did not change.

        Raises the device's faults, and what `check` raises.
        """
        patience = self.timeout(timeout)
        self.check_usable()
        if sleep is not None:
            sleep(min(patience, SLEEP_SLICE_SECONDS))
            if condition():
                return True
        clock, pause = self.host.clock, FIRST_PAUSE_SECONDS
        seen, deadline = progress(), clock.now() + patience
        while True:
            now = clock.now()
            if condition():
                return True
            self.check_fault()
            if check is not None:
                check()
            if (latest := progress()) != seen:
                seen, deadline = latest, now + patience
            elif now >= deadline:
                return False
            if sleep is not None:
                sleep(min(deadline - now, SLEEP_SLICE_SECONDS))
            else:
                clock.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
