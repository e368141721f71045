"""The open device node: ioctls and properties."""

import ctypes
import os

from baregpu.autogen import kgsl
from baregpu.core import settings
from baregpu.core.errors import DeviceUnavailable
from baregpu.drivers.qcom.sysfs import DEVICE_NODE
from baregpu.host.interface import Host
from baregpu.host.ioctl import call_driver

IOCTL_NAMES = {
    number: name.removeprefix("IOCTL_KGSL_") for name, number in vars(kgsl).items() if name.startswith("IOCTL_KGSL_")
}
LAST_NUMBERED_CORE = 9
"""Chip ids beyond it no longer spell the product's number."""


class KgslError(DeviceUnavailable):
    """A call that KGSL refused."""

    errno = 0


class KgslFile:
    def __init__(self, host: Host) -> None:
        self._process = os.getpid()
        self._tracing = settings.debugging("ioctl")
        try:
            self._file = host.open(DEVICE_NODE)
        except OSError as error:
            raise DeviceUnavailable(f"cannot open {DEVICE_NODE}: {error.strerror}; `sudo dmesg` may say why") from None
        self.map, self.close = self._file.map, self._file.close

    def call(self, request: int, argument: ctypes.Structure) -> None:
        if os.getpid() != self._process:  # KGSL would let a child free its parent's memory.
            raise DeviceUnavailable(f"{DEVICE_NODE} was opened before this process forked")
        name = IOCTL_NAMES[request]
        if code := call_driver(self._file, name, request, argument, self._tracing):
            failure = KgslError(f"KGSL refused {name}: {os.strerror(code)}; `sudo dmesg` may say why")
            failure.errno = code
            raise failure

    def get_property(self, kind: int, value: ctypes.Structure | ctypes.c_uint32) -> None:
        self.call(kgsl.IOCTL_KGSL_DEVICE_GETPROPERTY, _property(kind, value))

    def set_property(self, kind: int, value: ctypes.Structure) -> None:
        self.call(kgsl.IOCTL_KGSL_SETPROPERTY, _property(kind, value))

    def chip_name(self) -> str:
        self.get_property(kgsl.KGSL_PROP_DEVICE_INFO, info := kgsl.kgsl_devinfo())
        core, major, minor, _patch = info.chip_id.to_bytes(4, "big")
        return f"a{core}{major}{minor}" if core <= LAST_NUMBERED_CORE else f"a{info.chip_id:#010x}"


def _property(kind: int, value: ctypes.Structure | ctypes.c_uint32) -> ctypes.Structure:
    return kgsl.kgsl_device_getproperty(type=kind, value=ctypes.addressof(value), sizebytes=ctypes.sizeof(value))
