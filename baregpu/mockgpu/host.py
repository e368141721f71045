"""The operating system of a mock machine: a tree of files, into which kernel drivers put their own."""

import errno
import itertools
import os
import posixpath
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from baregpu.core.units import CpuAddress, align_up
from baregpu.host.interface import DeviceFile, Host
from baregpu.host.memory import PAGE_BYTES, Mapping
from baregpu.mockgpu.diagnostics import BufferNames, KernelLog, Refusal
from baregpu.mockgpu.user_memory import UnmapNotifier
from baregpu.mockgpu.worker import MemoryWatch

# Far above the descriptors of real files, so that a stray system call on one of ours hits none of them.
FIRST_DESCRIPTOR = 1 << 30


class _DeviceNode(NamedTuple):
    open: Callable[[], DeviceFile]
    permitted: bool


class MockHost(Host):
    """Shows the files that were added to it, and never one of the real machine."""

    buffers: BufferNames

    def __init__(self) -> None:
        self.buffers = BufferNames()
        self.log = KernelLog()
        self.unmaps = UnmapNotifier()
        self.memory_watch = MemoryWatch()
        self.open_files: dict[int, MockFile] = {}
        self.descriptors = itertools.count(FIRST_DESCRIPTOR)
        self._entries: dict[str, _DeviceNode | Callable[[], str] | set[str]] = {"/": set()}
        self._exit_handlers: list[Callable[[], None]] = []

    def add_device(self, path: str, open_file: Callable[[], DeviceFile], *, permitted: bool = True) -> None:
        self._add(path, _DeviceNode(open_file, permitted))

    def add_text(self, path: str, content: str | Callable[[], str]) -> None:
        self._add(path, content if callable(content) else lambda: content)

    def add_folder(self, path: str) -> None:
        if path not in self._entries:
            self._add(path, set())

    def on_exit(self, handler: Callable[[], None]) -> None:
        self._exit_handlers.append(handler)

    def exit_process(self) -> None:
        """Do what the kernel does when a process ends: stop its queues and free its memory."""
        for handler in self._exit_handlers:
            handler()
        self.open_files.clear()

    def open(self, path: str) -> DeviceFile:
        entry = self._find(path)
        if isinstance(entry, set):
            raise _path_error(errno.EISDIR, path)
        if not isinstance(entry, _DeviceNode) or not entry.permitted:
            raise _path_error(errno.EACCES, path)
        return entry.open()

    def may_open(self, path: str) -> bool:
        entry = self._entries.get(posixpath.normpath(path))
        return isinstance(entry, _DeviceNode) and entry.permitted

    def exists(self, path: str) -> bool:
        return posixpath.normpath(path) in self._entries

    def read_text(self, path: str) -> str:
        entry = self._find(path)
        if not callable(entry):
            raise _path_error(errno.EISDIR if isinstance(entry, set) else errno.EINVAL, path)
        return entry()

    def list_dir(self, path: str) -> list[str]:
        entry = self._find(path)
        if not isinstance(entry, set):
            raise _path_error(errno.ENOTDIR, path)
        return sorted(entry)

    def kernel_log(self) -> list[str]:
        return self.log.lines()

    def reserve(self, size: int, alignment: int = PAGE_BYTES) -> Mapping:
        return self.unmaps.watch(super().reserve(size, alignment))

    def allocate(self, size: int, alignment: int = PAGE_BYTES) -> Mapping:
        return self.unmaps.watch(super().allocate(size, alignment))

    def _add(self, path: str, entry: _DeviceNode | Callable[[], str] | set[str]) -> None:
        folder, name = posixpath.split(path)
        self.add_folder(folder)
        names = self._entries[folder]
        assert isinstance(names, set), f"{folder} is not a folder"
        names.add(name)
        self._entries[path] = entry

    def _find(self, path: str) -> _DeviceNode | Callable[[], str] | set[str]:
        entry = self._entries.get(posixpath.normpath(path))
        if entry is None:
            raise _path_error(errno.ENOENT, path)
        return entry


class MockFile(DeviceFile):
    """An open device file, listed in the host's table of descriptors."""

    def __init__(self, host: MockHost, name: str) -> None:
        self.host = host
        self.name = name
        self.fd = next(host.descriptors)
        host.open_files[self.fd] = self

    @abstractmethod
    def map_pages(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        """The driver's part of `map`. The arguments are whole pages."""

    def map(self, offset: int, size: int, at: CpuAddress | None = None) -> Mapping:
        with self.system_call("mmap"):
            if size <= 0 or offset % PAGE_BYTES or (at or 0) % PAGE_BYTES:
                raise Refusal(errno.EINVAL, "the size is zero, or the offset or address is not page-aligned (mmap(2))")
            size = align_up(size, PAGE_BYTES)
            if at is not None:
                self.host.unmaps.announce(at, size)
            return self.host.unmaps.watch(self.map_pages(offset, size, at))

    def close(self) -> None:
        self.host.open_files.pop(self.fd, None)
        self.fd = -1

    @contextmanager
    def system_call(self, name: str) -> Iterator[None]:
        """Turn a Refusal into a line of the log, and the OSError that libc would raise."""
        try:
            if self.fd not in self.host.open_files:
                raise Refusal(errno.EBADF, "the file is closed")
            yield
        except Refusal as refusal:
            self.host.log.add(f"{self.name}: {name}: {errno.errorcode.get(refusal.code, refusal.code)}: {refusal}")
            raise OSError(refusal.code, os.strerror(refusal.code)) from None


def _path_error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)
