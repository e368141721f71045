"""The real machine."""

import ctypes
import errno
import fcntl
import functools
import mmap
import os
import select
import stat
from pathlib import Path

from baregpu.core.units import CpuAddress
from baregpu.host.interface import DeviceFile, Host, PinTable
from baregpu.host.kernel_log import KernelLog
from baregpu.host.memory import PROT_READ_WRITE, Mapping, libc, map_pages, os_error
from baregpu.native.loader import ffi


class LinuxFile(DeviceFile):
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def ioctl(self, request: int, argument: ctypes.Structure | ctypes.Union) -> int:
        return self.ioctl_value(request, ctypes.addressof(argument))

    def ioctl_value(self, request: int, value: int = 0) -> int:
        # Not fcntl.ioctl: it drops what the kernel wrote into a small argument when the call fails.
        result: int = libc.ioctl(self.fd, request, ffi.cast("void *", value))
        if result < 0:
            raise os_error()
        return result

    def ioctl_open(self, request: int, name: str) -> DeviceFile:
        text = ctypes.create_string_buffer(name.encode())
        fd = self.ioctl_value(request, ctypes.addressof(text))
        os.set_inheritable(fd, False)
        return LinuxFile(fd)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.fd, size, offset)

    def write(self, offset: int, data: bytes) -> int:
        return os.pwrite(self.fd, data, offset)

    def grow(self, size: int) -> None:
        os.posix_fallocate(self.fd, 0, size)

    def try_lock(self, *, shared: bool = False) -> bool:
        try:
            fcntl.flock(self.fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def map(self, offset: int, size: int, at: CpuAddress | None = None) -> Mapping:
        # KFD keeps a mapping's type in the top bits of the offset, which off_t takes as the sign.
        mapping = map_pages(size, PROT_READ_WRITE, mmap.MAP_SHARED, self.fd, ctypes.c_int64(offset).value, at)
        # A forked child must not be able to write to our rings and doorbells.
        mapping.advise(mmap.MADV_DONTFORK)
        return mapping

    def wait_readable(self, seconds: float) -> bool:
        watch = select.poll()
        watch.register(self.fd, select.POLLIN | select.POLLPRI)
        return bool(watch.poll(seconds * 1000))

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1


class LinuxHost(Host):
    def open(self, path: str) -> DeviceFile:
        return LinuxFile(os.open(path, os.O_RDWR))

    def may_open(self, path: str) -> bool:
        return os.access(path, os.R_OK | os.W_OK, effective_ids=True)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def read_text(self, path: str) -> str:
        return Path(path).read_text(errors="replace")

    def list_dir(self, path: str) -> list[str]:
        return sorted(os.listdir(path))

    def read_bytes(self, path: str, limit: int) -> bytes:
        # Without O_NONBLOCK, opening a FIFO would wait for ever.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "Not a regular file", path)
            return file.read(min(limit, status.st_size))

    def read_link(self, path: str) -> str:
        return os.readlink(path)

    def write_text(self, path: str, text: str) -> None:
        fd = os.open(path, os.O_WRONLY)
        try:
            os.write(fd, text.encode())
        finally:
            os.close(fd)

    def open_for_reading(self, path: str) -> DeviceFile:
        return LinuxFile(os.open(path, os.O_RDONLY))

    def create(self, path: str) -> DeviceFile:
        return LinuxFile(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))

    def link(self, path: str, new_path: str) -> None:
        os.link(path, new_path, follow_symlinks=False)

    def remove(self, path: str) -> None:
        os.unlink(path)

    def find_function(self, library: str, name: str) -> CpuAddress:
        try:
            function = ctypes.CDLL(library)[name]  # ctypes never unloads a library.
        except AttributeError:
            raise OSError(errno.ENOSYS, f"{library} has no function {name}") from None
        except OSError as error:
            raise OSError(errno.ENOENT, str(error)) from None
        return CpuAddress(ctypes.cast(function, ctypes.c_void_p).value or 0)

    def kernel_log(self) -> list[str]:
        return self._log.lines()

    def may_read_kernel_log(self) -> bool:
        return self._log.readable

    @property
    def _log(self) -> KernelLog:
        return _log_of(os.getpid())

    def open_pin_table(self, slots: int) -> PinTable:
        from baregpu.host.io_uring import RegisteredBuffers

        return RegisteredBuffers(slots)


@functools.cache
def _log_of(_process: int) -> KernelLog:
    """A forked child needs its own, or it would take its parent's records."""
    return KernelLog()
