"""Calls to a kernel driver, and their trace for BAREGPU_DEBUG=ioctl."""

import ctypes
import errno

from baregpu.core import settings
from baregpu.host.interface import DeviceFile


def call_driver(file: DeviceFile, name: str, request: int, argument: ctypes.Structure, tracing: bool) -> int:
    """Zero, or the error's number. A call that was interrupted is made again."""
    while True:
        try:
            file.ioctl(request, argument)
            code = 0
        except OSError as error:
            code = error.errno or errno.EIO
        if tracing:
            _log(name, argument, code)
        if code not in (errno.EINTR, errno.EAGAIN):
            return code


def _log(name: str, argument: ctypes.Structure, code: int) -> None:
    members = ((field[0], getattr(argument, field[0])) for field in argument._fields_)
    shown = " ".join(f"{member}={value:#x}" for member, value in members if isinstance(value, int) and value)
    settings.log("ioctl", f"{name} {shown} -> {errno.errorcode.get(code, code)}")
