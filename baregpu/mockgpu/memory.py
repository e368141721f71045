"""A mock GPU's virtual address space: the only road from a GPU address to host memory.

Engines search an immutable snapshot of the mappings natively. When that search fails they come back
to `AddressSpace.find`, which asks the page-table walker, if there is one. With a walker the
mappings thus act as a TLB: they are filled on a miss and stay until `unmap` flushes them.
"""

from __future__ import annotations

import bisect
import ctypes
import enum
import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from baregpu.mockgpu.engine.host_atomics import AtomicOperation, host_atomic

ADDRESS_LIMIT = 1 << 64
COPY_CHUNK_BYTES = 16 << 20  # An unmap waits for at most one chunk of a running copy.
SPARSE_BYTES = 1 << 20

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)


class Access(enum.IntFlag):
    """A kind of access or, combined, a mapping's permissions."""

    READ = 1
    WRITE = 2
    EXECUTE = 4


READ_WRITE = Access.READ | Access.WRITE


class FaultReason(enum.Enum):
    UNMAPPED = "nothing is mapped there"
    PERMISSION = "the mapping does not permit it"
    MISALIGNED = "the address is misaligned"
    SHARED_BOUNDS = "it lies outside the workgroup's shared memory"
    PRIVATE_BOUNDS = "it lies outside the thread's scratch memory"


class MemoryFault(Exception):
    """An access that the GPU refuses. `where` names the instruction and thread, if a kernel made it."""

    def __init__(self, address: int, access: Access, reason: FaultReason, where: str = "") -> None:
        kind = "execute" if access & Access.EXECUTE else "write" if access & Access.WRITE else "read"
        super().__init__(f"{kind} fault at {address:#x}: {reason.value}" + (f" ({where})" if where else ""))
        self.address, self.access, self.reason, self.where = address, access, reason, where


class Mapping(NamedTuple):
    """GPU addresses from `start` up to `end`. Engines read these four fields, in this order."""

    start: int
    end: int
    host_address: int
    permissions: Access


@dataclass(eq=False, slots=True)
class Hold:
    """A promise that the host memory behind the mappings stays valid until it is released."""

    ask_to_release: Callable[[], None] | None


class AddressSpace:
    """Mappings from GPU addresses to host memory. Every method may be called from any thread.

    `walker` is asked about an address that no mapping covers. It returns a mapping that contains
    the address, or None; where that overlaps older mappings, they prevail. It runs under this object's lock.
    """

    def __init__(self, walker: Callable[[int], Mapping | None] | None = None) -> None:
        self._walker = walker
        self._lock = threading.RLock()
        self._released = threading.Condition(self._lock)
        self._starts: list[int] = []
        self._mappings: list[Mapping] = []
        self._rows = array("Q")
        self._snapshot: array[int] | None = None
        self._holds: dict[Hold, int] = {}  # Each with the number of unmaps that preceded it
        self._unmaps = 0

    def map(self, gpu_address: int, host_address: int, size: int, permissions: Access = READ_WRITE) -> None:
        """Map a range. The host memory must stay valid until `unmap` has returned."""
        end = gpu_address + size
        if size <= 0 or gpu_address < 0 or end >= ADDRESS_LIMIT:
            raise ValueError(f"cannot map {size} bytes at {gpu_address:#x}")
        with self._lock:
            first, last = self._overlapping(gpu_address, end)
            if first != last:
                raise ValueError(f"{size} bytes at {gpu_address:#x} overlap the mapping at {self._starts[first]:#x}")
            self._replace(first, last, [Mapping(gpu_address, end, host_address, permissions)])

    def unmap(self, gpu_address: int, size: int) -> None:
        """Remove whatever is mapped in a range. On return nothing can touch its host memory any more."""
        end = gpu_address + size
        with self._lock:
            first, last = self._overlapping(gpu_address, end)
            if size > 0 and first != last:
                head, tail = self._mappings[first], self._mappings[last - 1]
                below = head._replace(end=gpu_address)
                above = tail._replace(start=end, host_address=tail.host_address + end - tail.start)
                self._replace(first, last, [part for part in (below, above) if part.start < part.end])
            self._unmaps = this = self._unmaps + 1
            for hold in self._holds:
                if hold.ask_to_release:
                    hold.ask_to_release()
            self._released.wait_for(lambda: all(unmaps >= this for unmaps in self._holds.values()))

    def clear(self) -> None:
        """Unmap everything."""
        self.unmap(0, ADDRESS_LIMIT)

    def find(self, address: int, access: Access) -> Mapping:
        """Return the mapping that permits this access, or raise MemoryFault."""
        with self._lock:
            index = bisect.bisect_right(self._starts, address) - 1
            if index >= 0 and address < self._mappings[index].end:
                mapping = self._mappings[index]
            elif self._walker and (walked := self._walker(address)):
                mapping = self._fit(walked, index + 1)
                self._replace(index + 1, index + 1, [mapping])
            else:
                raise MemoryFault(address, access, FaultReason.UNMAPPED)
        if int(access) & ~int(mapping.permissions):
            raise MemoryFault(address, access, FaultReason.PERMISSION)
        return mapping

    def check(self, address: int, size: int, access: Access) -> None:
        """Raise MemoryFault unless the whole range permits this access."""
        end = address + size
        while address < end:
            address = self.find(address, access).end

    def spans(self, address: int, size: int, access: Access) -> Iterator[tuple[int, int, int]]:
        """The GPU address, the host address and the size of each piece of a range."""
        while size > 0:
            host, length = self._span(address, size, access)
            yield address, host, length
            address, size = address + length, size - length

    def known_spans(self, address: int, size: int) -> list[tuple[int, int, int]]:
        """Those that need no walk."""
        with self._lock:
            mappings = self._mappings[slice(*self._overlapping(address, address + size))]
        cuts = [(max(address, each.start), min(address + size, each.end), each) for each in mappings]
        return [
            (start, each.host_address + start - each.start, end - start) for start, end, each in cuts if start < end
        ]

    def read(self, address: int, size: int, access: Access = Access.READ) -> bytes:
        with self._lock:
            # Most reads are small, and a command processor makes several for each dispatch.
            index = bisect.bisect_right(self._starts, address) - 1
            if index >= 0:
                start, end, host, permissions = self._mappings[index]
                if address < address + size <= end and not int(access) & ~int(permissions):
                    return ctypes.string_at(host + address - start, size)
            parts = []
            while size > 0:
                host, length = self._span(address, size, access)
                parts.append(ctypes.string_at(host, length))
                address, size = address + length, size - length
            return b"".join(parts)

    def write(self, address: int, data: bytes) -> None:
        with self._lock:
            done = 0
            while done < len(data):
                host, length = self._span(address + done, len(data) - done, Access.WRITE)
                ctypes.memmove(host, data[done : done + length], length)
                done += length

    def copy(self, destination: int, source: int, size: int) -> None:
        """Copy in ascending chunks, without the GIL. What precedes a fault has been copied."""
        while size > 0:
            with self.held():
                from_host, length = self._span(source, min(size, COPY_CHUNK_BYTES), Access.READ)
                to_host, length = self._span(destination, length, Access.WRITE)
                # Zeros over zeros would make pages resident that nobody has touched, and VRAM never gives them back.
                if length < SPARSE_BYTES or not (_all_zeros(from_host, length) and _all_zeros(to_host, length)):
                    ctypes.memmove(to_host, from_host, length)
            destination, source, size = destination + length, source + length, size - length

    def fill(self, address: int, pattern: bytes, size: int) -> None:
        """Repeat `pattern` over `size` bytes, without the GIL."""
        if not pattern:
            raise ValueError("the fill pattern is empty")
        done = 0
        while done < size:
            with self.held():
                host, length = self._span(address + done, min(size - done, COPY_CHUNK_BYTES), Access.WRITE)
                phase = done % len(pattern)
                filled = min(len(pattern), length)
                ctypes.memmove(host, pattern[phase:] + pattern[:phase], filled)
                while filled < length:
                    ctypes.memmove(host + filled, host, min(filled, length - filled))
                    filled *= 2
            done += length

    def load32(self, address: int) -> int:
        return self.atomic("load", address, 4)

    def load64(self, address: int) -> int:
        return self.atomic("load", address, 8)

    def store32(self, address: int, value: int) -> None:
        self.atomic("store", address, 4, value)

    def store64(self, address: int, value: int) -> None:
        self.atomic("store", address, 8, value)

    def atomic(self, operation: AtomicOperation, address: int, size: int, value: int = 0, compare: int = 0) -> int:
        """Apply a sequentially consistent operation to 4 or 8 aligned bytes, and return the old value.

        A misaligned load or store is carried out, but not atomically; any other operation faults.
        """
        access = Access.READ if operation == "load" else Access.WRITE if operation == "store" else READ_WRITE
        function, mask = host_atomic(operation, size), (1 << 8 * size) - 1
        with self._lock:
            host, length = self._span(address, size, access)
            if length == size and (address | host) % size == 0:
                return function(host, value & mask, compare & mask)
            if operation == "load":
                return int.from_bytes(self.read(address, size), "little")
            if operation == "store":
                self.write(address, (value & mask).to_bytes(size, "little"))
                return 0
        raise MemoryFault(address, access, FaultReason.MISALIGNED)

    def acquire(self, hold: Hold) -> array[int]:
        """Register a hold, and return the sorted mappings as rows of four 64-bit words."""
        with self._lock:
            self._holds[hold] = self._unmaps
            if self._snapshot is None:
                self._snapshot = self._rows[:]
            return self._snapshot

    def release(self, hold: Hold) -> None:
        with self._lock:
            self._holds.pop(hold, None)
            self._released.notify_all()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep the host memory valid behind all that is found meanwhile."""
        hold = Hold(None)
        with self._lock:
            self._holds[hold] = self._unmaps
        try:
            yield
        finally:
            self.release(hold)

    def _span(self, address: int, size: int, access: Access) -> tuple[int, int]:
        """The host address behind `address`, and how many of `size` bytes follow it there."""
        mapping = self.find(address, access)
        return mapping.host_address + address - mapping.start, min(size, mapping.end - address)

    def _fit(self, mapping: Mapping, index: int) -> Mapping:
        """Cut a mapping to the gap before the one at `index`."""
        start = max(mapping.start, self._mappings[index - 1].end) if index else mapping.start
        end = min(mapping.end, self._starts[index]) if index < len(self._starts) else mapping.end
        return Mapping(start, end, mapping.host_address + start - mapping.start, mapping.permissions)

    def _overlapping(self, start: int, end: int) -> tuple[int, int]:
        first = bisect.bisect_right(self._starts, start)
        if first and self._mappings[first - 1].end > start:
            first -= 1
        return first, bisect.bisect_left(self._starts, end)

    def _replace(self, first: int, last: int, mappings: list[Mapping]) -> None:
        width = len(Mapping._fields)
        self._rows[first * width : last * width] = array("Q", [word for mapping in mappings for word in mapping])
        self._mappings[first:last] = mappings
        self._starts[first:last] = [mapping.start for mapping in mappings]
        self._snapshot = None


def _all_zeros(host_address: int, size: int) -> bool:
    """If the first word is zero and each equals the next."""
    word = ctypes.c_uint64.from_address(host_address)
    step = ctypes.sizeof(word)
    return not word.value and not _memcmp(host_address, host_address + step, size - step)
