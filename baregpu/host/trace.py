"""Calls to a kernel driver as text, for BAREGPU_DEBUG=ioctl."""

import ctypes
import errno

from baregpu.core import settings


def log_ioctl(name: str, argument: ctypes.Structure, code: int) -> None:
    members = ((field[0], getattr(argument, field[0])) for field in argument._fields_)
    shown = " ".join(f"{member}={value:#x}" for member, value in members if isinstance(value, int) and value)
    settings.log("ioctl", f"{name} {shown} -> {errno.errorcode.get(code, code)}")
