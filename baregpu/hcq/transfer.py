"""Moving bytes between Python and a buffer: directly where the CPU sees it, otherwise through staging."""

from collections import deque

import numpy as np

from baregpu.core.units import MIB
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.commands import CommandBuffer
from baregpu.hcq.queue import Submission

CHUNK_BYTES = 4 * MIB
CHUNKS_IN_FLIGHT = 2
"""The CPU works on one chunk while the copy engine moves the other."""


def upload(buffer: Buffer, source: memoryview) -> None:
    if buffer.cpu_address is not None:
        _write(buffer, source)
        return
    pending: deque[Submission] = deque()
    for start in range(0, len(source), CHUNK_BYTES):
        if len(pending) == CHUNKS_IN_FLIGHT:
            pending.popleft().wait()
        chunk = source[start : start + CHUNK_BYTES]
        staging = buffer.device.alloc(len(chunk), host=True, name="staging")
        _write(staging, chunk)
        pending.append(_submit_copy(buffer[start : start + len(chunk)], staging))
    for submission in pending:
        submission.wait()


def download(buffer: Buffer, destination: memoryview) -> None:
    if buffer.cpu_address is not None:
        _read(destination, buffer)
        return
    pending: deque[tuple[Submission, Buffer, int]] = deque()

    def finish_oldest() -> None:
        submission, staging, start = pending.popleft()
        submission.wait()
        _read(destination[start : start + staging.nbytes], staging)

    for start in range(0, buffer.nbytes, CHUNK_BYTES):
        if len(pending) == CHUNKS_IN_FLIGHT:
            finish_oldest()
        chunk = buffer[start : min(start + CHUNK_BYTES, buffer.nbytes)]
        staging = buffer.device.alloc(chunk.nbytes, host=True, name="staging")
        pending.append((_submit_copy(staging, chunk), staging, start))
    while pending:
        finish_oldest()


def _submit_copy(destination: Buffer, source: Buffer) -> Submission:
    device = source.device
    return device.submit(CommandBuffer(device.queue("transfer")).copy(destination, source))


def _write(buffer: Buffer, source: memoryview) -> None:
    view, device = buffer.view(), buffer.device
    device.host.buffers.accessed(device.name, buffer.address, len(source), write=True)
    _copy_bytes(view[: len(source)], source)


def _read(destination: memoryview, buffer: Buffer) -> None:
    view, device = buffer.view(), buffer.device
    device.host.buffers.accessed(device.name, buffer.address, buffer.nbytes, write=False)
    _copy_bytes(destination, view)


def _copy_bytes(destination: memoryview, source: memoryview) -> None:
    """NumPy lets go of the GIL while it copies, which a memoryview does not."""
    np.frombuffer(destination, np.uint8)[:] = np.frombuffer(source, np.uint8)
