"""The shadow of a machine's memory: who last wrote and read each byte. It is kept by host address."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from baregpu.core.units import CpuAddress
from baregpu.host.memory import Mapping, map_anonymous
from baregpu.mockgpu.engine.errors import Finding, InvalidLaunch
from baregpu.mockgpu.engine.runner import remember
from baregpu.mockgpu.memory import Access, AddressSpace, FaultReason, MemoryFault
from baregpu.mockgpu.pages import rememberers
from baregpu.mockgpu.sanitizer.buffers import WIDTH, Buffers, View
from baregpu.mockgpu.sanitizer.cells import CHUNK_RECORD_BYTES
from baregpu.mockgpu.sanitizer.findings import Kernel, Past, Reporter
from baregpu.mockgpu.sanitizer.native import native
from baregpu.mockgpu.sanitizer.operation import Operation
from baregpu.mockgpu.sanitizer.state import (
    CHUNK_SHIFT,
    CHUNKS,
    END_OF_TIME,
    KIND,
    LAST_PAGE,
    ONE_LANE,
    REMEMBERED_OPERATIONS,
    SERIAL,
    SLOPE,
    SOURCE_BITS,
    Contents,
    Kind,
    Watcher,
)

MAX_OPERATIONS = (1 << SERIAL.width) - 1  # A cell has no room for more.
REMEMBERED_KERNELS = 4096
MAX_CARRIED_STRETCHES = 4096  # Of unwritten bytes in one copy; any more arrive as written.
MIN_GUESSED_BYTES = 8  # Data may equal one word of garbage by chance.


@dataclass(frozen=True)
class Checks:
    """Asks an engine to check a dispatch."""

    shadow: Shadow
    operation: Operation
    kernel: str = ""
    shared_bytes: int | None = None
    """What the kernel asked for, if the launch has it rounded up."""
    command: int | None = None
    """How many dispatches and copies precede it in its command buffer, which says what temporaries it may use."""


class Shadow:
    """Every method may be called from any thread. The checks of accesses come before the bytes move."""

    def __init__(self) -> None:
        self.buffers = Buffers()
        self._lock = threading.Lock()
        self._serial = self._forgiven = 0
        self._chunks, self._operations = map_anonymous(CHUNKS * 8), map_anonymous(REMEMBERED_OPERATIONS * 8)
        self._identities = self._operations.view().cast("Q")
        self._kernels: dict[int, Kernel] = {}
        self._spaces: weakref.WeakSet[AddressSpace] = weakref.WeakSet()
        rememberers.add(self)
        weakref.finalize(self, _release, self._chunks, self._operations).atexit = False

    def read(self, operation: Operation, space: AddressSpace, address: int, size: int, atomic: bool = False) -> None:
        with self.visit(operation, space) as visit:
            visit.access(space, address, size, Access.READ, Kind.POLL if atomic else Kind.PLAIN)

    def write(self, operation: Operation, space: AddressSpace, address: int, size: int, atomic: bool = False) -> None:
        with self.visit(operation, space) as visit:
            visit.access(space, address, size, Access.WRITE, Kind.ATOMIC if atomic else Kind.PLAIN)

    def copy(self, operation: Operation, space: AddressSpace, destination: int, source: int, size: int) -> None:
        """Bytes that nothing wrote may be copied, and are still unwritten where they arrive."""
        with self.visit(operation, space) as visit:
            visit.access(space, source, size, Access.READ)
            unwritten = visit.unwritten(space, source, size)
            visit.access(space, destination, size, Access.WRITE)
            for offset, length in unwritten:
                visit.access(space, destination + offset, length, Access.WRITE, Kind.UNWRITTEN)

    def add_space(self, space: AddressSpace) -> None:
        """For a GPU whose device memory the CPU writes, perhaps before any operation has shown us the space."""
        with self._lock:
            self._spaces.add(space)

    def cpu_access(self, operation: Operation, address: int, size: int, write: bool) -> None:
        """By a buffer's GPU address. It never walks a page table, and so never faults."""
        with self.visit(operation, None) as visit:
            with self._lock:
                spaces = list(self._spaces)
                if write:
                    self.buffers.written_by_cpu(address, size)
            watcher = visit.new_watcher()
            for space in spaces if visit.view.nearest(address) else ():
                for start, host, length in space.known_spans(address, size):
                    visit.check(watcher, start, host, length, write, Kind.PLAIN)

    def forget(self, host_address: int, size: int) -> None:
        """This host memory is gone, and its addresses may come to hold anything."""
        watcher = Watcher(chunks=self._chunks.address)
        native().forget(ctypes.addressof(watcher), host_address, size)

    @contextmanager
    def visit(
        self, operation: Operation, space: AddressSpace | None, kernel: Kernel | None = None, command: int | None = None
    ) -> Iterator[Visit]:
        """One operation's accesses. If it fails, all until now count as ordered, so that one bug gives one report."""
        identity = operation.number << SOURCE_BITS | operation.source
        with self._lock:
            if self._serial == MAX_OPERATIONS:
                raise InvalidLaunch(f"the sanitizer follows at most {MAX_OPERATIONS} operations of one machine")
            self._serial = serial = self._serial + 1
            self._identities[serial % REMEMBERED_OPERATIONS] = identity
            if kernel:
                remember(self._kernels, serial, kernel, REMEMBERED_KERNELS)
            if space is not None:
                self._spaces.add(space)
            view = self.buffers.view(serial, command)
        machine = (self._chunks.address, self._operations.address, self._forgiven, serial, identity)
        visit = Visit(machine, Reporter(operation, view, self._past, kernel))
        try:
            yield visit
        except BaseException:
            with self._lock:
                self._forgiven = self._serial
                self.buffers.forgive(view)
            raise
        finally:
            visit.close()
        if view.plans and command is not None:
            with self._lock:
                self.buffers.note_births(view, serial, command)

    def _past(self, serial: int) -> Past:
        number, source = divmod(self._identities[serial % REMEMBERED_OPERATIONS], 1 << SOURCE_BITS)
        return Past(source, number, self._kernels.get(serial))


class Visit:
    """An operation that is under way."""

    def __init__(self, first_fields: tuple[int, ...], reporter: Reporter) -> None:
        self.reporter = reporter
        self.view: View = reporter.view
        self.watchers: list[Watcher] = []
        operation = reporter.operation
        tables = (operation.finished, operation.visible, operation.visible_uniformly)
        addresses = (table.buffer_info()[0] for table in (*tables, self.view.rows))
        self._fields = (*first_fields, min(map(len, tables)), *addresses, len(self.view.rows) // WIDTH)

    def new_watcher(self) -> Watcher:
        watcher = Watcher(*self._fields, untidy=LAST_PAGE)
        watcher.owner, watcher.sees = SERIAL.at(watcher.serial), watcher.visible
        watcher.synced = END_OF_TIME  # Until a wave says otherwise, an operation does not race with itself.
        self.watchers.append(watcher)
        return watcher

    def close(self) -> None:
        for watcher in self.watchers:
            if watcher.untidy != LAST_PAGE:
                native().tidy(ctypes.addressof(watcher))
            if watcher.shared_bytes:
                native().forget_shared(ctypes.addressof(watcher))

    def access(self, space: AddressSpace, address: int, size: int, access: Access, kind: Kind = Kind.PLAIN) -> None:
        watcher, writes = self._own_watcher(), access == Access.WRITE
        watcher.sees = watcher.visible if kind == Kind.PLAIN else watcher.finished
        if size:
            self._passes(watcher, native().enter_buffer, address, size, _stamp(kind), writes)
        try:
            for start, host, length in space.spans(address, size, access):
                self.check(watcher, start, host, length, writes, kind)
        except MemoryFault as fault:
            operation = self.reporter.operation
            raise self.near_miss(fault, operation.history.name(operation.source, operation.number)) or fault from None

    def check(self, watcher: Watcher, address: int, host: int, size: int, writes: bool, kind: Kind) -> None:
        self._passes(watcher, native().enter_buffer, address, size, _stamp(kind), writes)
        function = native().write_global if writes else native().read_global
        self._passes(watcher, function, address, host, size, _stamp(kind), 0)

    def unwritten(self, space: AddressSpace, address: int, size: int) -> list[tuple[int, int]]:
        """Offsets and sizes, in the range that was last accessed."""
        watcher, found = self._own_watcher(), list[tuple[int, int]]()
        state, scan = ctypes.addressof(watcher), native().scan_global
        least = MIN_GUESSED_BYTES if watcher.contents == Contents.GUESSED else 1
        with space.held():
            for start, host, length in space.spans(address, size, Access.READ):
                done = 0
                for _ in range(MAX_CARRIED_STRETCHES):
                    if (done := done + scan(state, host + done, length - done, True)) == length:
                        break
                    stretch = scan(state, host + done, length - done, False)
                    if stretch >= least:
                        found.append((start - address + done, stretch))
                    done += stretch
        return found

    def near_miss(self, fault: MemoryFault, who: str) -> Finding | None:
        """An unmapped address beside a buffer, or in a freed one."""
        if fault.reason == FaultReason.UNMAPPED and (buffer := self.view.nearest(fault.address, unmapped=True)):
            return self.reporter.stray(fault.address, bool(fault.access & Access.WRITE), who, buffer)
        return None

    def _own_watcher(self) -> Watcher:
        return self.watchers[0] if self.watchers else self.new_watcher()

    def _passes(self, watcher: Watcher, function: Callable[..., int], *arguments: int) -> None:
        if function(ctypes.addressof(watcher), *arguments):
            raise self.reporter.finding(watcher.found)


def _stamp(kind: Kind) -> int:
    return KIND.at(int(kind)) | SLOPE.at(ONE_LANE)


def _release(chunks: Mapping, operations: Mapping) -> None:
    watcher, table = Watcher(chunks=chunks.address), np.frombuffer(chunks.view(), np.uint64)
    for index in np.flatnonzero(table).tolist():
        native().forget(ctypes.addressof(watcher), index << CHUNK_SHIFT, 1 << CHUNK_SHIFT)
        Mapping(CpuAddress(int(table[index])), CHUNK_RECORD_BYTES).unmap()
    chunks.unmap()
    operations.unmap()
