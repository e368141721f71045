"""The operating system of a mock machine: a tree of files, into which kernel drivers put their own."""

from __future__ import annotations

import errno
import itertools
import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from baregpu.core.units import CpuAddress, align_up
from baregpu.host.interface import DeviceFile, Host, PinTable
from baregpu.host.memory import PAGE_BYTES, Mapping
from baregpu.mockgpu import ioctl
from baregpu.mockgpu.diagnostics import BufferNames, KernelLog, Refusal
from baregpu.mockgpu.fabric import Fabric
from baregpu.mockgpu.pages import Pages, SharedFile
from baregpu.mockgpu.user_memory import Caller, UnmapNotifier, UserMemory

if TYPE_CHECKING:
    from baregpu.mockgpu.pci.device import PciDevice

# Far above the descriptors of real files, so that a stray system call on one of ours hits none of them.
FIRST_DESCRIPTOR = 1 << 30
MAX_LINKS = 40


class DeviceNode(NamedTuple):
    open: Callable[[], DeviceFile]
    permitted: bool
    open_for_reading: Callable[[], DeviceFile] | None = None
    number: int = 0


class Text(NamedTuple):
    show: Callable[[], str]
    store: Callable[[str], None] | None = None
    permitted: bool = False
    fixed: bool = False


class Link(NamedTuple):
    target: str


class Mount(ABC):
    """A folder whose files come and go. Names are relative to it, and it is read-only unless it says otherwise."""

    writable = False

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def list_dir(self, name: str) -> list[str]: ...

    def read_bytes(self, name: str, limit: int) -> bytes:
        raise path_error(errno.EACCES, name)

    def create(self, name: str) -> DeviceFile:
        raise path_error(errno.EROFS, name)

    def link(self, name: str, new_name: str) -> None:
        raise path_error(errno.EROFS, name)

    def remove(self, name: str) -> None:
        raise path_error(errno.EROFS, name)


class _Mounted(NamedTuple):
    mount: Mount
    name: str


_Entry = DeviceNode | Text | Link | _Mounted | set[str]


class MockHost(Host):
    """Shows the files that were added to it, and never one of the real machine."""

    buffers: BufferNames

    def __init__(self) -> None:
        self.buffers = BufferNames()
        self.log = KernelLog()
        self.unmaps = UnmapNotifier()
        self.fabric = Fabric()
        self.open_files: dict[int, MockFile] = {}
        self.find_file: Callable[[int], MockFile | None] = self.open_files.get
        """By a descriptor that the caller names in an ioctl."""
        self.new_caller: Callable[[], Caller] = UserMemory
        self.descriptors = itertools.count(FIRST_DESCRIPTOR)
        self.cards: dict[int, PciDevice] = {}
        """The bare PCI cards, by their number among all GPUs."""
        self.pin_tables: Callable[[int], PinTable] | None = None
        self.libraries: dict[str, Callable[[str], CpuAddress | None]] = {}
        """Shared libraries by name. Each gives the address of a C function that it has."""
        self._entries: dict[str, _Entry] = {"/": set()}
        self._exit_handlers: list[Callable[[], None]] = []

    def add_device(
        self,
        path: str,
        open_file: Callable[[], DeviceFile],
        *,
        permitted: bool = True,
        open_for_reading: Callable[[], DeviceFile] | None = None,
        number: tuple[int, int] = (0, 0),
    ) -> None:
        """`number` is the major and the minor."""
        self._add(path, DeviceNode(open_file, permitted, open_for_reading, os.makedev(*number)))

    def add_text(self, path: str, content: str | Callable[[], str]) -> None:
        self._add(path, Text(content) if callable(content) else Text(lambda: content, fixed=True))

    def add_setting(self, path: str, show: Callable[[], str], store: Callable[[str], None], *, permitted: bool) -> None:
        """An attribute in sysfs that can be written. `store` may raise a Refusal."""
        self._add(path, Text(show, store, permitted))

    def add_link(self, path: str, target: str) -> None:
        """Relative, as in sysfs."""
        self._add(path, Link(posixpath.relpath(target, posixpath.dirname(path))))

    def add_mount(self, path: str, mount: Mount) -> None:
        self._add(path, _Mounted(mount, ""))

    def add_folder(self, path: str) -> None:
        if path not in self._entries:
            self._add(path, set())

    def entries(self) -> dict[str, _Entry]:
        """By path, each after its folder."""
        return self._entries.copy()

    def entry(self, path: str) -> _Entry:
        entry = self._lookup(path)
        if entry is None:
            raise path_error(errno.ENOENT, path)
        return entry

    def on_exit(self, handler: Callable[[], None]) -> None:
        self._exit_handlers.append(handler)

    def exit_process(self) -> None:
        """Do what the kernel does when a process ends: stop its queues and free its memory."""
        for handler in self._exit_handlers:
            handler()
        self.open_files.clear()

    def open(self, path: str) -> DeviceFile:
        entry = self.entry(path)
        if isinstance(entry, set):
            raise path_error(errno.EISDIR, path)
        if not isinstance(entry, DeviceNode) or not entry.permitted:
            raise path_error(errno.EACCES, path)
        with self.explaining(f"open {path}"):
            return entry.open()

    def open_for_reading(self, path: str) -> DeviceFile:
        entry = self.entry(path)
        return entry.open_for_reading() if isinstance(entry, DeviceNode) and entry.open_for_reading else self.open(path)

    def may_open(self, path: str) -> bool:
        entry = self._lookup(path)
        if isinstance(entry, _Mounted):
            return entry.mount.writable and entry.mount.exists(entry.name)
        return isinstance(entry, DeviceNode | Text) and entry.permitted

    def exists(self, path: str) -> bool:
        entry = self._lookup(path)
        return entry.mount.exists(entry.name) if isinstance(entry, _Mounted) else entry is not None

    def read_text(self, path: str) -> str:
        entry = self.entry(path)
        if not isinstance(entry, Text):
            raise path_error(errno.EISDIR if isinstance(entry, set) else errno.EINVAL, path)
        return entry.show()

    def read_bytes(self, path: str, limit: int) -> bytes:
        entry = self.entry(path)
        if isinstance(entry, _Mounted):
            return entry.mount.read_bytes(entry.name, limit)
        return self.read_text(path).encode()[:limit]

    def read_link(self, path: str) -> str:
        entry = self._lookup(path, follow=False)
        if not isinstance(entry, Link):
            raise path_error(errno.ENOENT if entry is None else errno.EINVAL, path)
        return entry.target

    def write_text(self, path: str, text: str) -> None:
        entry = self.entry(path)
        if not (isinstance(entry, Text) and entry.store and entry.permitted):
            raise path_error(errno.EACCES, path)
        with self.explaining(f"write {path}"):
            entry.store(text)

    def list_dir(self, path: str) -> list[str]:
        entry = self.entry(path)
        if isinstance(entry, _Mounted):
            return sorted(entry.mount.list_dir(entry.name))
        if not isinstance(entry, set):
            raise path_error(errno.ENOTDIR, path)
        return sorted(entry)

    def create(self, path: str) -> DeviceFile:
        mount, name = self._mounted(path)
        return mount.create(name)

    def link(self, path: str, new_path: str) -> None:
        (mount, name), (other, new_name) = self._mounted(path), self._mounted(new_path)
        if other is not mount:
            raise path_error(errno.EXDEV, new_path)
        mount.link(name, new_name)

    def remove(self, path: str) -> None:
        mount, name = self._mounted(path)
        mount.remove(name)

    def open_pin_table(self, slots: int) -> PinTable:
        with self.explaining("io_uring_setup"):
            return self.pin_tables(slots) if self.pin_tables else super().open_pin_table(slots)

    def find_function(self, library: str, name: str) -> CpuAddress:
        if library not in self.libraries:
            raise path_error(errno.ENOENT, library)
        address = self.libraries[library](name)
        if address is None:
            raise OSError(errno.ENOSYS, f"{library} has no function {name}")
        return address

    def kernel_log(self) -> list[str]:
        return self.log.lines()

    def reserve(self, size: int, alignment: int = PAGE_BYTES) -> Mapping:
        return self.unmaps.watch(super().reserve(size, alignment))

    def allocate(self, size: int, alignment: int = PAGE_BYTES) -> Mapping:
        return self.unmaps.watch(super().allocate(size, alignment))

    def allocate_at(self, at: CpuAddress, size: int) -> Mapping:
        self.unmaps.announce(at, size)
        return self.unmaps.watch(super().allocate_at(at, size))

    @contextmanager
    def explaining(self, call: str) -> Iterator[None]:
        """Turn a Refusal into a line of the log, and the OSError that libc would raise."""
        try:
            yield
        except Refusal as refusal:
            self.log.add(f"{call}: {errno.errorcode.get(refusal.code, refusal.code)}: {refusal}")
            raise OSError(refusal.code, os.strerror(refusal.code)) from None

    def _add(self, path: str, entry: _Entry) -> None:
        folder, name = posixpath.split(path)
        self.add_folder(folder)
        names = self._entries[folder]
        assert isinstance(names, set), f"{folder} is not a folder"
        names.add(name)
        self._entries[path] = entry

    def _mounted(self, path: str) -> _Mounted:
        entry = self._lookup(path)
        if not isinstance(entry, _Mounted):
            raise path_error(errno.EROFS, path)
        return entry

    def _lookup(self, path: str, *, follow: bool = True) -> _Entry | None:
        """Walk a path as Linux does. `follow` is about a link at its very end."""
        here, parts, links = "/", path.split("/")[::-1], 0
        while parts and links < MAX_LINKS:
            step = posixpath.normpath(posixpath.join(here, parts.pop()))
            entry = self._entries.get(step)
            if entry is None:
                return None
            if isinstance(entry, _Mounted):
                inside = posixpath.normpath("/".join([".", *reversed(parts)]))
                return None if inside.startswith("..") else entry._replace(name="" if inside == "." else inside)
            if isinstance(entry, Link) and (parts or follow):
                parts += entry.target.split("/")[::-1]
                links += 1
            else:
                here = step
        return None if parts or not path.startswith("/") else self._entries[here]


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
            if at is not None and not Pages.for_another_process:
                self.host.unmaps.announce(at, size)
            mapping = self.map_pages(offset, size, at)
            return mapping if isinstance(mapping, SharedFile) else self.host.unmaps.watch(mapping)

    def map_read_only(self, offset: int, size: int, at: CpuAddress | None = None) -> Mapping:
        """For a client of `mock run`, which applies the protection itself."""
        return self.map(offset, size, at)

    def argument_bytes(self, request: int) -> int:
        """How much of the caller's memory an ioctl's argument takes."""
        return ioctl.size(request)

    def when_readable(self, callback: Callable[[], None]) -> None:
        """Have `callback` called, on any thread, for each event that would wake poll(2). Most files have none."""

    def close(self) -> None:
        self.host.open_files.pop(self.fd, None)
        self.fd = -1

    @contextmanager
    def system_call(self, name: str) -> Iterator[None]:
        with self.host.explaining(f"{self.name}: {name}"):
            if self.fd not in self.host.open_files:
                raise Refusal(errno.EBADF, "the file is closed")
            yield


def path_error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)
