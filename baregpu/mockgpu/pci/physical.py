"""Physical memory, as far as a card without an IOMMU meets it: /dev/shm, pagemap and long-term pins.

A card reaches pages from when they are first pinned until they have neither a pin nor a name. Any other
DMA would corrupt a real machine, and faults here. With `state=DIR` the files outlive the process.
"""

from __future__ import annotations

import bisect
import errno
import os
import random
import struct
import threading
from array import array
from collections import Counter
from contextlib import closing, suppress
from typing import NamedTuple

from baregpu.core.units import GIB, MIB, CpuAddress, align_up
from baregpu.host.interface import DeviceFile, PinTable
from baregpu.host.memory import PAGE_BYTES, Mapping
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.host import MockHost, Mount, path_error
from baregpu.mockgpu.pci.bus import DmaWindow, Domain
from baregpu.mockgpu.pci.files import FileLock, PlainFile
from baregpu.mockgpu.pci.process import CAP_SYS_ADMIN, MEMORY_BYTES, Process
from baregpu.mockgpu.pci.storage import Memory, Storage
from baregpu.mockgpu.user_memory import check_pinnable

HUGE_PAGE_BYTES = 2 * MIB
SCATTERED_ONE_IN = 8
"""How many huge pages Linux fails to find."""
FRAMES = range(64 * GIB, 1024 * GIB)
"""Far more than the machine has, so that a freed address stays dead for long."""
MOVABLE_FRAMES = range(4 * GIB, 64 * GIB)
"""Where pages that are not pinned seem to be."""
TMPFS_BYTES = MEMORY_BYTES // 2
PAGE_PRESENT = 1 << 63
_WORD = struct.Struct("Q")


def _layout(base: int, size: int) -> list[tuple[int, int]]:
    """The physical address and size of each run of a file. No run follows the one before it."""
    chance, runs = random.Random(base), []
    top = base + _span(size)
    for offset in range(0, size, HUGE_PAGE_BYTES):
        left = min(HUGE_PAGE_BYTES, size - offset)
        whole = left == HUGE_PAGE_BYTES and chance.randrange(SCATTERED_ONE_IN)
        address = top - offset
        while left:
            # Small files come a page at a time.
            length = left if whole else min(left, PAGE_BYTES << chance.randrange(1 if size < MIB // 8 else 7))
            address, left = address - length, left - length
            runs.append((address, length))
    return runs


def _frames(windows: list[DmaWindow]) -> list[int]:
    return [frame for run in windows for frame in range(run.start // PAGE_BYTES, run.end // PAGE_BYTES)]


def _span(size: int) -> int:
    return align_up(size, HUGE_PAGE_BYTES)


class _Inode:
    """A file's pages. One more page at its end says where they lie in physical memory."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.size = memory.size - PAGE_BYTES
        self.pins = 0
        self.reachable = False

    @property
    def base(self) -> int:
        return int(_WORD.unpack_from(self.memory.view(), self.size)[0])

    def windows(self) -> list[DmaWindow]:
        return _windows(self.base, self.size, self.memory.address)


class _Anonymous(NamedTuple):
    """Pinned pages that belong to no file."""

    address: int
    size: int
    base: int

    def windows(self) -> list[DmaWindow]:
        return _windows(self.base, self.size, self.address)


def _windows(base: int, size: int, host_address: int) -> list[DmaWindow]:
    windows = []
    for address, length in _layout(base, size):
        windows.append(DmaWindow(address, address + length, host_address))
        host_address += length
    return windows


class PhysicalMemory(Mount):
    writable = True

    def __init__(self, host: MockHost, process: Process, storage: Storage) -> None:
        self.domain = Domain(
            "no pinned page of the card's owner lies there: it has moved or been freed, and is somebody else's",
            self._adopt_abandoned,
        )
        self.capacity = TMPFS_BYTES
        self._host = host
        self._process = process
        self._folder = Storage(storage.folder and os.path.join(storage.folder, "shm")).folder
        self._next_frame = storage.memory("frames", _WORD.size)
        self._lock = threading.RLock()
        self._names: dict[str, _Inode | None] = {}
        self._adopted: dict[int, _Inode] = {}
        self._anonymous: Counter[_Anonymous] = Counter()  # Each with the number of its pins
        self._used = 0
        self._views: list[tuple[int, int, int, _Inode]] = []  # Start, end and file offset of each mapping

    def install(self) -> None:
        self._host.add_mount("/dev/shm", self)
        self._host.add_device("/proc/self/pagemap", self._pagemap, permitted=False, open_for_reading=self._pagemap)
        self._host.pin_tables = self._pin_table
        self._host.unmaps.listeners.append(self._before_unmap)

    def exists(self, name: str) -> bool:
        return not name or name in self._names or bool(self._folder and os.path.exists(f"{self._folder}/{name}"))

    def list_dir(self, name: str) -> list[str]:
        if name:
            raise path_error(errno.ENOTDIR if self.exists(name) else errno.ENOENT, name)
        return os.listdir(self._folder) if self._folder else list(self._names)

    def create(self, name: str) -> DeviceFile:
        self._check_new(name)
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        fd = os.open(f"{self._folder}/{name}", flags, 0o600) if self._folder else os.memfd_create("mockgpu-shm")
        self._names[name] = None
        return _SharedFile(self._host, self, name, fd)

    def link(self, name: str, new_name: str) -> None:
        self._check_new(new_name)
        if name not in self._names:
            raise path_error(errno.ENOENT, name)
        self._names[new_name] = self._names[name]
        if self._folder:
            os.link(f"{self._folder}/{name}", f"{self._folder}/{new_name}")

    def remove(self, name: str) -> None:
        if not name or not self.exists(name):
            raise path_error(errno.ENOENT, name)
        if self._folder:
            os.unlink(f"{self._folder}/{name}")
        if inode := self._names.pop(name, None):
            self._free_if_unused(inode)

    def give_pages(self, name: str, fd: int, size: int) -> _Inode:
        if self._used + size > self.capacity:
            raise Refusal(errno.ENOSPC, f"/dev/shm holds {self.capacity} bytes (shmem_fallocate)")
        with self._lock:
            base = self._take_frames(size)
            self._used += size
        inode = self._names[name] = _Inode(Memory(os.dup(fd), size + PAGE_BYTES))
        _WORD.pack_into(inode.memory.view(), size, base)
        return inode

    def note_mapping(self, mapping: Mapping, inode: _Inode, offset: int) -> None:
        with self._lock:
            view = (mapping.address, mapping.address + mapping.size, offset, inode)
            bisect.insort(self._views, view, key=lambda view: view[0])

    def pin(self, address: int, size: int) -> _Inode | _Anonymous:
        view = self._view(address, size)
        if view is None:
            return self._pin_anonymous(address, size)
        self._process.charge(size, "io_uring/rsrc.c")
        inode = view[0]
        inode.pins += 1
        self._make_reachable(inode)
        return inode

    def unpin(self, inode: _Inode | _Anonymous, size: int) -> None:
        self._process.pinned -= size
        if isinstance(inode, _Anonymous):
            with self._lock:
                self._anonymous -= Counter([inode])
                if inode in self._anonymous:
                    return
            self.domain.remove(inode.base, inode.base + _span(inode.size))
            return
        inode.pins -= 1
        self._free_if_unused(inode)

    def frames(self, address: int, count: int) -> list[int]:
        view = self._view(address, count * PAGE_BYTES)
        end = address + count * PAGE_BYTES
        if view and view[0].pins:
            return _frames(view[0].windows())[view[1] // PAGE_BYTES :][:count]
        pages = range(address, end, PAGE_BYTES)
        frames = [(MOVABLE_FRAMES.start + 3 * page % len(MOVABLE_FRAMES)) // PAGE_BYTES for page in pages]
        for pinned in list(self._anonymous):
            if pinned.address < end and address < pinned.address + pinned.size:
                for page, frame in enumerate(_frames(pinned.windows()), (pinned.address - address) // PAGE_BYTES):
                    if 0 <= page < count:
                        frames[page] = frame
        return frames

    def _pin_anonymous(self, address: int, size: int) -> _Anonymous:
        check_pinnable(address, size)
        self._process.charge(size, "io_uring/rsrc.c")
        with self._lock:
            pinned = next((each for each in self._anonymous if each[:2] == (address, size)), None)
            if pinned is None:
                pinned = _Anonymous(address, size, self._take_frames(size))
                self.domain.add(pinned.windows())
            self._anonymous[pinned] += 1
            return pinned

    def _take_frames(self, size: int) -> int:
        with closing(FileLock(self._next_frame)) as lock:
            lock.take(wait=True)
            base: int = max(_WORD.unpack_from(self._next_frame.view())[0], FRAMES.start)
            while base + _span(size) > FRAMES.stop or self.domain.overlapping(base, base + _span(size)):
                base = FRAMES.start if base + _span(size) > FRAMES.stop else base + HUGE_PAGE_BYTES
            _WORD.pack_into(self._next_frame.view(), 0, base + _span(size) + HUGE_PAGE_BYTES)
            return base

    def _pagemap(self) -> DeviceFile:
        return _Pagemap(self._host, self, shows_frames=self._process.can(CAP_SYS_ADMIN))

    def _pin_table(self, slots: int) -> PinTable:
        if not self._process.io_uring:
            raise Refusal(errno.EPERM, "kernel.io_uring_disabled is 2 (io_uring_allowed)")
        if not 0 < slots <= PinTable.MAX_SLOTS:
            raise Refusal(errno.EINVAL, f"a ring has from 1 to {PinTable.MAX_SLOTS} buffers (io_sqe_buffers_register)")
        return _Pins(self._host, self, slots)

    def _check_new(self, name: str) -> None:
        if "/" in name or self.exists(name):
            raise path_error(errno.ENOENT if "/" in name else errno.EEXIST, name)

    def _view(self, address: int, size: int) -> tuple[_Inode, int] | None:
        with self._lock:
            index = bisect.bisect_right(self._views, address, key=lambda view: view[0]) - 1
            if index < 0:
                return None
            start, end, offset, inode = self._views[index]
            return (inode, offset + address - start) if address + size <= end and inode.memory.size else None

    def _before_unmap(self, address: int, size: int) -> None:
        with self._lock:
            first = bisect.bisect_right(self._views, address, key=lambda view: view[1])
            del self._views[first : bisect.bisect_left(self._views, address + size, key=lambda view: view[0])]
        # Linux would keep pinned pages for the card alone. The mock cannot, so the card loses them.
        for pinned in list(self._anonymous):
            if pinned.address < address + size and address < pinned.address + pinned.size:
                self.domain.remove(pinned.base, pinned.base + _span(pinned.size))

    def _make_reachable(self, inode: _Inode) -> None:
        if not inode.reachable:
            inode.reachable = True
            self.domain.add(inode.windows())

    def _free_if_unused(self, inode: _Inode) -> None:
        if inode.pins or inode in list(self._names.values()):
            return
        self.domain.remove(inode.base, inode.base + _span(inode.size))
        self._used -= inode.size
        inode.memory.close()
        inode.memory.size = 0

    def _adopt_abandoned(self) -> None:
        """Files that other processes left. Their pins have gone, but the pages seldom move."""
        for name in os.listdir(self._folder) if self._folder else ():
            if name not in self._names:
                with suppress(FileNotFoundError), open(f"{self._folder}/{name}", "r+b") as file:
                    status = os.fstat(file.fileno())
                    if status.st_size <= PAGE_BYTES or status.st_size % PAGE_BYTES:
                        continue
                    inode = self._adopted.get(status.st_ino)
                    if inode is None or not inode.memory.size:
                        inode = self._adopted[status.st_ino] = _Inode(Memory(os.dup(file.fileno()), status.st_size))
                        inode.memory.close_file()
                        self._used += inode.size
                    self._names[name] = inode
                    if inode.base in FRAMES:
                        self._make_reachable(inode)


class _SharedFile(PlainFile):
    def __init__(self, host: MockHost, memory: PhysicalMemory, name: str, fd: int) -> None:
        super().__init__(host, f"/dev/shm/{name}")
        self._memory = memory
        self._name = name
        self._real_fd = fd
        self._inode: _Inode | None = None

    def grow(self, size: int) -> None:
        with self.system_call("fallocate"):
            if self._inode or size <= 0:
                raise Refusal(errno.EINVAL, "the mock sizes a file once, and to more than nothing")
            self._inode = self._memory.give_pages(self._name, self._real_fd, align_up(size, PAGE_BYTES))

    def map_pages(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        if self._inode is None or offset + size > self._inode.size:
            raise Refusal(errno.EINVAL, "touching pages past the end of the file would raise SIGBUS (shmem_fault)")
        mapping = self._inode.memory.map_for_cpu(offset, size, at)
        self._memory.note_mapping(mapping, self._inode, offset)
        return mapping

    def release(self) -> None:
        os.close(self._real_fd)
        if self._inode:
            self._inode.memory.close_file()


class _Pagemap(PlainFile):
    """Whether it shows frames is settled when it is opened (pagemap_read in fs/proc/task_mmu.c)."""

    def __init__(self, host: MockHost, memory: PhysicalMemory, *, shows_frames: bool) -> None:
        super().__init__(host, "pagemap")
        self._memory = memory
        self._shows_frames = shows_frames

    def read(self, offset: int, size: int) -> bytes:
        with self.system_call("read"):
            if offset % _WORD.size or size % _WORD.size:
                raise Refusal(errno.EINVAL, "pagemap is read in whole entries (pagemap_read)")
            frames = self._memory.frames(offset // _WORD.size * PAGE_BYTES, size // _WORD.size)
            return array("Q", [PAGE_PRESENT | (frame if self._shows_frames else 0) for frame in frames]).tobytes()


class _Pins(PlainFile, PinTable):
    def __init__(self, host: MockHost, memory: PhysicalMemory, slots: int) -> None:
        super().__init__(host, "io_uring")
        self._memory = memory
        self._slots = slots
        self._pins: dict[int, tuple[_Inode | _Anonymous, int]] = {}

    def pin(self, slot: int, address: CpuAddress, size: int) -> None:
        self.unpin(slot)
        with self.system_call("register"):
            if not 0 < size <= self.MAX_SLOT_BYTES:
                raise Refusal(errno.EFAULT, "a buffer has from 1 byte to 1 GiB (io_buffer_validate)")
            self._pins[slot] = self._memory.pin(address, size), size

    def unpin(self, slot: int) -> None:
        with self.system_call("register"):
            if not 0 <= slot < self._slots:
                raise Refusal(errno.EINVAL, f"the ring has {self._slots} buffers (__io_sqe_buffers_update)")
            if slot in self._pins:
                self._memory.unpin(*self._pins.pop(slot))

    def release(self) -> None:
        for slot in list(self._pins):
            self.unpin(slot)
