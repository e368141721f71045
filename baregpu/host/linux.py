"""The real machine."""

import ctypes
import mmap
import os
from pathlib import Path

from baregpu.core.units import CpuAddress
from baregpu.host.interface import DeviceFile, Host
from baregpu.host.memory import PROT_READ_WRITE, Mapping, libc, map_pages, os_error
from baregpu.native.loader import ffi


class LinuxFile(DeviceFile):
    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDWR | os.O_CLOEXEC)

    def ioctl(self, request: int, argument: ctypes.Structure | ctypes.Union) -> int:
        # Not fcntl.ioctl: it drops what the kernel wrote into a small argument when the call fails.
        result: int = libc.ioctl(self.fd, request, ffi.cast("void *", ctypes.addressof(argument)))
        if result < 0:
            raise os_error()
        return result

    def map(self, offset: int, size: int, at: CpuAddress | None = None) -> Mapping:
        # KFD keeps a mapping's type in the top bits of the offset, which off_t takes as the sign.
        mapping = map_pages(size, PROT_READ_WRITE, mmap.MAP_SHARED, self.fd, ctypes.c_int64(offset).value, at)
        # A forked child must not be able to write to our rings and doorbells.
        mapping.advise(mmap.MADV_DONTFORK)
        return mapping

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1


class LinuxHost(Host):
    def open(self, path: str) -> DeviceFile:
        return LinuxFile(path)

    def may_open(self, path: str) -> bool:
        return os.access(path, os.R_OK | os.W_OK)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def read_text(self, path: str) -> str:
        return Path(path).read_text(errors="replace")

    def list_dir(self, path: str) -> list[str]:
        return sorted(os.listdir(path))
