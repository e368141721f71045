"""Keeps tinygrad from the real machine: left alone, it would download firmware and call sudo."""

import os
import sys

from baregpu.mockgpu.run import active

FORBIDDEN_EVENTS = {"os.system", "socket.connect", "socket.getaddrinfo", "urllib.Request"}
FILE_EVENTS = {"open", "os.listdir", "os.scandir"}
FORBIDDEN_PATHS = (
    *("/sys/bus", "/sys/class", "/sys/module", "/sys/devices/pci", "/sys/devices/virtual/kfd"),
    *("/dev/kfd", "/dev/dri", "/dev/vfio", "/proc/sys", "/proc/self/pagemap", "/lib/firmware"),
    *("/dev/nvidia", "/proc/driver", "/dev/kgsl"),
)
FILES_ARE_THE_MOCKS = active()


class EscapeError(BaseException):
    """Not an Exception, because tinygrad suppresses some of those."""


def _audit(event, arguments):
    real_file = event in FILE_EVENTS and not FILES_ARE_THE_MOCKS and str(arguments[0]).startswith(FORBIDDEN_PATHS)
    if event in FORBIDDEN_EVENTS or real_file:
        raise EscapeError(f"{event}{arguments} would reach the real machine")


def confine(interface, vendor="AMD"):
    """For the rest of the process. tinygrad reads DEV when it is imported, and probes the real bus without one."""
    assert "tinygrad" not in sys.modules
    bare = "PCI+NV:CUDA" if vendor == "NV" else "PCI+AMD:LLVM"
    device = {"NVK": "NVK+NV:CUDA", "KGSL": "QCOM:IR3", "KFD": "KFD+AMD:LLVM", "PCI": bare}[interface]
    os.environ.update(DEV=device, CACHELEVEL="0", CCACHE="0", PARALLEL="0")
    os.environ.pop("REMOTE", None)
    sys.addaudithook(_audit)
