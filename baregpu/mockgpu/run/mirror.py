"""How the mock's engines reach a client's own memory.

The mirror is a sparse file as large as an address space. Pages that a driver pins move into it, at the offset
that equals their address, and the client and the server both map them from there. They move back when the last
pin goes. The client's own list of mappings says what is where, so its munmap and mremap need no hook.
"""

import errno
import mmap
import os
import threading
from collections.abc import Iterable, Iterator

from baregpu.core.units import MIB
from baregpu.host.memory import PAGE_BYTES, PROT_READ_WRITE, Mapping, map_pages
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.pages import forget
from baregpu.mockgpu.run.client import ClientThread
from baregpu.mockgpu.run.protocol import Order
from baregpu.mockgpu.user_memory import Region, check_pinnable, read_regions

NAME = "mockgpu-pinned-memory"
ADDRESS_SPACE_BYTES = 1 << 57
STEP_BYTES = 16 * MIB
"""So much exists twice during a move."""
SHARED_ANONYMOUS = b"/dev/zero (deleted)"
PROTECTIONS = {ord("r"): mmap.PROT_READ, ord("w"): mmap.PROT_WRITE, ord("x"): mmap.PROT_EXEC}


class Mirror:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._fd = os.memfd_create(NAME)
        self._inode = os.fstat(self._fd).st_ino
        self._lock = threading.Lock()
        self._pins: list[range] = []
        self._released: list[range] = []

    def pin(self, client: ClientThread, address: int, size: int, *, writable: bool) -> Mapping:
        span = range(address, address + size)
        with self._lock:
            regions = self._settle(client)
            check_pinnable(address, size, regions, writable=writable)
            moves = [(region, part) for region in regions if (part := _common(region, span)) and not self._has(region)]
            for region, _ in moves:
                if region.permissions.endswith(b"s") and region.name != SHARED_ANONYMOUS:
                    reason = f"`mock run` cannot pin a shared mapping of {os.fsdecode(region.name)!r}"
                    raise Refusal(errno.EOPNOTSUPP, reason)
            try:
                os.ftruncate(self._fd, ADDRESS_SPACE_BYTES)
                for region, part in moves:
                    self._erase(part)
                    for step in _steps(part):
                        _move(client, region, step, self._fd)
                mapping = _Pin(self._map(span), span, self._released)
            except OSError as error:
                raise Refusal(errno.ENOMEM, f"cannot share {size} bytes at {address:#x}: {error.strerror}") from None
            self._pins.append(span)
            return mapping

    def return_pages(self, client: ClientThread) -> None:
        """After a call: give back what is no longer pinned."""
        if self._released and not client.slept:
            with self._lock:
                self._settle(client)

    def separate(self, child: ClientThread, pid: int) -> None:
        """Give a forked child pages of its own. Its parent waits, and may hold the lock."""
        for region in [region for region in read_regions(pid) if self._has(region)]:
            for step in _steps(range(region.start, region.end)):
                _move(child, region, step)

    def _settle(self, client: ClientThread) -> list[Region]:
        """Leave in the mirror only pinned pages that still lie where they were pinned."""
        released = [self._released.pop() for _ in range(len(self._released))]
        for span in released:
            self._pins.remove(span)
        regions, changed = list(read_regions(self._pid)), False
        for region in filter(self._has, regions):
            in_place = region.offset == region.start
            for part in _without(range(region.start, region.end), self._pins if in_place else ()):
                changed = True
                for step in _steps(part):
                    _move(client, region, step)
        for span in released:
            for part in _without(span, self._pins):
                self._erase(part)
        return list(read_regions(self._pid)) if changed else regions

    def _has(self, region: Region) -> bool:
        return region.inode == self._inode and NAME.encode() in region.name

    def _map(self, span: range) -> Mapping:
        return map_pages(len(span), PROT_READ_WRITE, mmap.MAP_SHARED, self._fd, span.start)

    def _erase(self, span: range) -> None:
        mapping = self._map(span)
        mapping.advise(mmap.MADV_REMOVE)
        mapping.unmap()


class _Pin(Mapping):
    """It may be released on any thread, even outside a call, so the pages go back later."""

    def __init__(self, mapping: Mapping, span: range, released: list[range]) -> None:
        super().__init__(mapping.address, mapping.size)
        self._span, self._released = span, released

    def unmap(self) -> None:
        if self.size:
            forget(self.address, self.size)
            self._released.append(self._span)
        super().unmap()


def _move(client: ClientThread, region: Region, span: range, fd: int = -1) -> None:
    protection = sum(PROTECTIONS.get(letter, 0) for letter in region.permissions)
    if code := -client.order(Order.MOVE, span.start, len(span), protection, fd=fd):
        raise OSError(code, os.strerror(code))


def _common(region: Region, span: range) -> range:
    return range(max(region.start, span.start), min(region.end, span.stop))


def _steps(span: range) -> Iterator[range]:
    """The first and the last page go alone: other objects lie there too, and their threads should barely wait."""
    cuts = sorted({span.start, *range(span.start + PAGE_BYTES, span.stop, STEP_BYTES), span.stop - PAGE_BYTES})
    return map(range, cuts, [*cuts[1:], span.stop])


def _without(span: range, others: Iterable[range]) -> Iterator[range]:
    start = span.start
    for other in sorted((o for o in others if o.start < span.stop and span.start < o.stop), key=lambda o: o.start):
        if start < other.start:
            yield range(start, other.start)
        start = max(start, other.stop)
    if start < span.stop:
        yield range(start, span.stop)
