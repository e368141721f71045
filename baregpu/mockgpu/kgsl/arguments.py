"""Structs behind the pointers in KGSL's ioctls."""

import ctypes
import errno

from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.ioctl import Layout
from baregpu.mockgpu.user_memory import Caller

ENOTSUPP = 524
"""The kernel's own, which reaches userspace although libc has no name for it."""


def read_struct(user: Caller, layout: type[Layout], address: int, size: int) -> Layout:
    """The caller's `size` may be that of an older or a newer struct."""
    if not size:
        raise Refusal(errno.EINVAL, f"the size of a {layout.__name__} is given as zero (_copy_from_user)")
    whole = ctypes.sizeof(layout)
    return layout.from_buffer_copy(user.read(address, min(size, whole)).ljust(whole, b"\0"))


def read_exactly(user: Caller, layout: type[Layout], address: int, size: int, source: str) -> Layout:
    if size != ctypes.sizeof(layout):
        raise Refusal(errno.EINVAL, f"a {layout.__name__} has {ctypes.sizeof(layout)} bytes, not {size} ({source})")
    return read_struct(user, layout, address, size)


def read_list(user: Caller, layout: type[Layout], address: int, size: int, count: int) -> list[Layout]:
    """KGSL steps by its own size of an item, whatever the caller's is."""
    if any((address, size, count)) and not all((address, size, count)):
        reason = f"a list of {layout.__name__} needs all of pointer, size and count, or none (_verify_input_list)"
        raise Refusal(errno.EINVAL, reason)
    return [read_struct(user, layout, address + index * ctypes.sizeof(layout), size) for index in range(count)]
