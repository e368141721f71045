"""Keeps tinygrad from the real machine: left alone, it would download firmware and call sudo."""

import os
import sys

FORBIDDEN_EVENTS = {"os.system", "socket.connect", "socket.getaddrinfo", "urllib.Request"}
FILE_EVENTS = {"open", "os.listdir", "os.scandir"}
FORBIDDEN_PATHS = (
    *("/sys/bus", "/sys/class", "/sys/module", "/sys/devices/pci", "/sys/devices/virtual/kfd"),
    *("/dev/kfd", "/dev/dri", "/dev/vfio", "/proc/sys", "/proc/self/pagemap", "/lib/firmware"),
    *("/dev/nvidia", "/proc/driver"),
)


class EscapeError(BaseException):
    """Not an Exception, because tinygrad suppresses some of those."""


def _audit(event, arguments):
    if event in FORBIDDEN_EVENTS or (event in FILE_EVENTS and str(arguments[0]).startswith(FORBIDDEN_PATHS)):
        raise EscapeError(f"{event}{arguments} would reach the real machine")


def confine(interface):
    """For the rest of the process. tinygrad reads DEV when it is imported, and probes the real bus without one."""
    assert "tinygrad" not in sys.modules
    backend = "NV:CUDA" if interface == "NVK" else "AMD:LLVM"
    os.environ.update(DEV=f"{interface}+{backend}", CACHELEVEL="0", CCACHE="0", PARALLEL="0")
    os.environ.pop("REMOTE", None)
    sys.addaudithook(_audit)
