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
def kernel_copy(
    request: int, argument: Argument, layout: type[Layout], definition: int, *, after_failure: bool = True
) -> Iterator[Layout]:
    """The argument as a `layout`, padded with zeros if the caller's is older. It goes back, also `after_failure`.

    The caller's `request` gives the size, but the kernel's own `definition` of it gives the directions.
    """
    if size(request) > ctypes.sizeof(argument):
        raise Refusal(errno.EFAULT, f"the request is for {size(request)} bytes, but got {ctypes.sizeof(argument)}")
    copy = layout()
    common = min(size(request), ctypes.sizeof(copy))
    if definition & _COPIES_IN:
        ctypes.memmove(ctypes.addressof(copy), ctypes.addressof(argument), common)
    goes_back = after_failure
    try:
        yield copy
        goes_back = True
    finally:
        if goes_back and definition & _COPIES_OUT:
            ctypes.memmove(ctypes.addressof(argument), ctypes.addressof(copy), common)
