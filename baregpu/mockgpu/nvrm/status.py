"""How a call fails when the ioctl itself succeeds: with a status in its arguments."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from baregpu.autogen import nv_status
from baregpu.mockgpu.diagnostics import KernelLog


class Failed(Exception):
    """The caller gets the bare status; the reason goes to the kernel log."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@contextmanager
def reporting(log: KernelLog, call: str, args: ctypes.Structure, field: str = "status") -> Iterator[None]:
    setattr(args, field, nv_status.NV_OK)
    try:
        yield
    except Failed as failure:
        log.add(f"NVRM: {call}: {nv_status.NAMES[failure.status]}: {failure}")
        setattr(args, field, failure.status)


def not_modelled(what: str) -> Failed:
    return Failed(nv_status.NV_ERR_NOT_SUPPORTED, f"the mock does not model {what}")


def put_text(field: Any, text: str) -> None:
    """Store a C string in an array of bytes."""
    ctypes.memset(field, 0, len(field))
    ctypes.memmove(field, text.encode(), min(len(text), len(field) - 1))
