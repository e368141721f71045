"""ioctl requests and their arguments, from the kernel's side (asm-generic/ioctl.h)."""

import ctypes
import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from baregpu.mockgpu.diagnostics import Refusal

Argument = ctypes.Structure | ctypes.Union
Layout = TypeVar("Layout", bound=ctypes.Structure)

_COPIES_IN = 1 << 30
_COPIES_OUT = 2 << 30


def number(request: int) -> int:
    return request & 0xFF


def size(request: int) -> int:
    return request >> 16 & 0x3FFF


@contextmanager
def kernel_copy(request: int, argument: Argument, layout: type[Layout], definition: int) -> Iterator[Layout]:
    """The argument as a `layout`, padded with zeros if the caller's is older. It goes back even if the call fails.

    The caller's `request` gives the size, but the kernel's own `definition` of it gives the directions.
    """
    if size(request) > ctypes.sizeof(argument):
        raise Refusal(errno.EFAULT, f"the request is for {size(request)} bytes, but got {ctypes.sizeof(argument)}")
    copy = layout()
    common = min(size(request), ctypes.sizeof(copy))
    if definition & _COPIES_IN:
        ctypes.memmove(ctypes.addressof(copy), ctypes.addressof(argument), common)
    try:
        yield copy
    finally:
        if definition & _COPIES_OUT:
            ctypes.memmove(ctypes.addressof(argument), ctypes.addressof(copy), common)
