"""What a card keeps when the process ends. With `state=DIR` it lies in files there; otherwise it is forgotten."""

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

from baregpu.core.errors import Error
from baregpu.core.units import MIB, CpuAddress, align_up
from baregpu.host.memory import MAP_NORESERVE, PAGE_BYTES, PROT_READ_WRITE, Mapping, map_pages
from baregpu.native.loader import view_of

DISCARDED_BYTES = 64 * MIB


class Memory:
    """A sparse file, mapped at `address` for as long as this process lives. A store to it survives SIGKILL."""

    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self.size = size
        self.fresh = os.fstat(fd).st_size == 0
        """Whether it was just made, and so holds zeros."""
        if self.fresh:
            os.ftruncate(fd, size)
        self._mapping = map_pages(size, PROT_READ_WRITE, mmap.MAP_SHARED | MAP_NORESERVE, fd)
        self.address = self._mapping.address

    def view(self) -> memoryview:
        return view_of(self.address, self.size)

    def map_for_cpu(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        """A second mapping, which the client may unmap at will."""
        mapping = map_pages(size, PROT_READ_WRITE, mmap.MAP_SHARED | MAP_NORESERVE, self.fd, offset, at)
        mapping.advise(mmap.MADV_DONTFORK)
        return mapping

    def discard(self, offset: int = 0, size: int | None = None) -> None:
        """Turn whole pages into zeros that take no room."""
        size = self.size - offset if size is None else size
        if not Mapping(CpuAddress(self.address + offset), size).advise(mmap.MADV_REMOVE):
            self.view()[offset : offset + size] = bytes(size)

    def reopen(self) -> int:
        """A new open file, which has a lock of its own."""
        return os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY)

    def close(self) -> None:
        """Only when nothing can use `address` any more."""
        self._mapping.unmap()
        self.close_file()

    def close_file(self) -> None:
        """Keep `address`, but make no more mappings."""
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1


class Storage:
    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        """For files of the card's own, or None without `state=DIR`."""
        self._memories: dict[str, Memory] = {}
        if folder:
            with _keeping_state_in(folder):
                os.makedirs(folder, exist_ok=True)

    def unfit(self, name: str) -> Error:
        path = os.path.join(self.folder or "", name)
        return Error(
            f"MOCKGPU_OPTIONS: {path} is damaged, or was left by another kind of machine; use an empty state folder"
        )

    def memory(self, name: str, size: int) -> Memory:
        """VRAM, a register file, or any other state. Ask for each name once."""
        self._memories[name] = self._open(name, align_up(size, PAGE_BYTES))
        return self._memories[name]

    def check_none_lost(self) -> None:
        """For a folder that has been used before, where no memory so far should be new."""
        lost = [name for name, memory in self._memories.items() if memory.fresh]
        if self.folder and lost:
            for name in lost:
                os.unlink(os.path.join(self.folder, name))  # Or the next process would take it for sound.
            raise self.unfit(lost[0])

    def close(self) -> None:
        """When the process has ended. What is small stays readable, for tests."""
        for memory in self._memories.values():
            if self.folder is None and memory.size >= DISCARDED_BYTES:
                memory.discard()
            memory.close_file()

    def _open(self, name: str, size: int) -> Memory:
        if self.folder is None:
            return Memory(os.memfd_create(f"mockgpu-{name}"), size)
        path = os.path.join(self.folder, name)
        with _keeping_state_in(path):
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                if os.fstat(fd).st_size not in (0, size):
                    raise self.unfit(name)
                return Memory(fd, size)
            except BaseException:
                os.close(fd)
                raise


@contextmanager
def exclusive(folder: str | None) -> Iterator[None]:
    """Held while a machine is built, so that no process meets files that another has made but not yet filled."""
    if folder is None:
        yield
        return
    with _keeping_state_in(folder):
        os.makedirs(folder, exist_ok=True)
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


@contextmanager
def _keeping_state_in(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"MOCKGPU_OPTIONS: cannot keep state in {path}: {error.strerror}; name a folder that you can write to"
        ) from None
