"""Moving bytes between a buffer and Python or a file. They are staged where nothing reaches both ends."""

from __future__ import annotations

import ctypes
import functools
import operator
import os
import re
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from baregpu.core.errors import Error
from baregpu.core.units import MIB
from baregpu.hcq.commands import CommandBuffer
from baregpu.hcq.encoder import chunks
from baregpu.hcq.pinned import pinned_range
from baregpu.native.loader import address_of, view_of

if TYPE_CHECKING:
    from baregpu.hcq.buffer import Buffer
    from baregpu.hcq.device import Device
    from baregpu.hcq.queue import Submission

CHUNK_BYTES = 4 * MIB
CHUNKS_IN_FLIGHT = 2
"""The CPU works on one chunk while the copy engine moves the other."""
FIELD_NAME = re.compile(":[^:]*:")
"""In a memoryview's format, where an `O` outside these stands for a pointer to a Python object."""

Mover = Callable[[memoryview, int], None]
"""Fills or empties memory that the CPU sees. The offset says where in the whole transfer that lies."""

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def upload(buffer: Buffer, source: memoryview) -> None:
    target = buffer[: len(source)]
    if (pinned := _worth_a_copy(target, source)) is not None:
        _submit_copy(buffer.device, target, pinned).wait()
    else:
        _upload(target, lambda view, start: _copy_bytes(view, source[start : start + len(view)]))


def download(buffer: Buffer, destination: memoryview) -> None:
    if (pinned := _worth_a_copy(buffer, destination)) is not None:
        _submit_copy(buffer.device, pinned, buffer).wait()
    else:
        _download(buffer, lambda view, start: _copy_bytes(destination[start : start + len(view)], view))


def _worth_a_copy(buffer: Buffer, data: memoryview) -> Buffer | None:
    """The pinned memory that `data` is, if that spares staging."""
    pinned = pinned_range(data)
    return pinned if pinned is not None and buffer.device.cpu_access(buffer, write=False) is None else None


def read_bytes(buffer: Buffer) -> bytes:
    """A new bytes object may be filled until it is shared, which spares a second copy."""
    result: bytes = _new_bytes(None, buffer.nbytes)
    buffer.device.download(buffer, view_of(address_of(result), buffer.nbytes))
    return result


def read_into(buffer: Buffer, out: Any) -> None:
    if isinstance(out, np.ndarray) and out.flags.c_contiguous and not out.dtype.hasobject:
        out = out.reshape(-1).view(np.uint8)
    try:
        view = memoryview(out)
    except (TypeError, ValueError):
        raise TypeError(f"expected a contiguous array or a bytearray, not {type(out).__name__}") from None
    if view.readonly or not view.c_contiguous or "O" in FIELD_NAME.sub("", view.format):
        raise TypeError("the destination must be writable, contiguous, and hold numbers")
    if view.nbytes > buffer.nbytes:
        raise ValueError(f"cannot read {view.nbytes} bytes from a buffer of {buffer.nbytes}")
    buffer.device.download(buffer[: view.nbytes], view.cast("B") if view.nbytes else memoryview(bytearray()))


def upload_file(buffer: Buffer, path: str | os.PathLike[str], offset: int) -> None:
    """Linux reads straight into the memory that the copy engine takes it from."""
    if (offset := operator.index(offset)) < 0:
        raise ValueError(f"a file has no offset {offset}")
    short = f"{os.fspath(path)} ends before byte {offset + buffer.nbytes}"
    with open(os.fspath(path), "rb", buffering=0) as file:

        def read(view: memoryview, start: int) -> None:
            while view:
                if not (count := os.preadv(file.fileno(), [view], offset + start)):
                    raise Error(short)
                view, start = view[count:], start + count

        if file.seek(0, os.SEEK_END) < offset + buffer.nbytes:  # Before anything is overwritten
            raise Error(short)
        buffer.device.wait_for_users(buffer)
        _upload(buffer, read)


def _upload(buffer: Buffer, fill: Mover) -> None:
    if _move_directly(buffer, fill, write=True):
        return
    pending: deque[Submission] = deque()
    for start, size in chunks(buffer.nbytes, CHUNK_BYTES):
        if len(pending) == CHUNKS_IN_FLIGHT:
            pending.popleft().wait()
        staging = buffer.device.alloc(size, host=True, name="staging")
        _move_directly(staging, fill, start, write=True)
        pending.append(_submit_copy(buffer.device, buffer[start : start + size], staging))
    for submission in pending:
        submission.wait()


def _download(buffer: Buffer, take: Mover) -> None:
    if _move_directly(buffer, take, write=False):
        return
    pending: deque[tuple[Submission, Buffer, int]] = deque()

    def finish_oldest() -> None:
        submission, staging, start = pending.popleft()
        submission.wait()
        _move_directly(staging, take, start, write=False)

    for start, size in chunks(buffer.nbytes, CHUNK_BYTES):
        if len(pending) == CHUNKS_IN_FLIGHT:
            finish_oldest()
        staging = buffer.device.alloc(size, host=True, name="staging")
        pending.append((_submit_copy(buffer.device, staging, buffer[start : start + size]), staging, start))
    while pending:
        finish_oldest()


def _submit_copy(device: Device, destination: Buffer, source: Buffer) -> Submission:
    if source.nbytes == CHUNK_BYTES:
        return device.submit(_chunk_copy(device), [destination, source])
    return device.submit(CommandBuffer(device.queue("transfer")).copy(destination, source))


@functools.cache
def _chunk_copy(device: Device) -> CommandBuffer:
    commands = CommandBuffer(device.queue("transfer"))
    return commands.copy(commands.parameter(CHUNK_BYTES), commands.parameter(CHUNK_BYTES))


def _move_directly(buffer: Buffer, move: Mover, start: int = 0, *, write: bool) -> bool:
    """False if the CPU cannot see the buffer."""
    device = buffer.device
    if (access := device.cpu_access(buffer, write=write)) is None:
        return False
    device.host.buffers.accessed(device.name, buffer.address, buffer.nbytes, write=write)
    with access as view:
        move(view, start)
    return True


def _copy_bytes(destination: memoryview, source: memoryview) -> None:
    """NumPy lets go of the GIL while it copies, which a memoryview does not."""
    np.frombuffer(destination, np.uint8)[:] = np.frombuffer(source, np.uint8)
