"""Buffers: ranges of memory that a device can use.

Lifetime follows references. A submission holds all that it uses until its timeline value is reached,
so an allocation that nobody refers to is one that no device will touch.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from baregpu.core.errors import Error
from baregpu.core.units import CpuAddress, GpuAddress, format_bytes
from baregpu.hcq import watch
from baregpu.hcq.allocator import Block
from baregpu.native.loader import view_of

if TYPE_CHECKING:
    from baregpu.hcq.device import Device
    from baregpu.hcq.queue import Queue


class Allocation:
    """A block on loan from an allocator, shared by a buffer and its slices."""

    __slots__ = ("block", "device", "name", "region")

    def __init__(self, device: Device, block: Block, name: str) -> None:
        self.device = device
        self.block: Block | None = block
        self.region = block.region
        self.name = name

    def live_block(self) -> Block:
        if self.block is None:
            raise Error(f"the buffer {self.name!r} was freed")
        return self.block

    def queues(self) -> list[Queue]:
        """Those whose work may use it, on any device."""
        if not self.region.windows:
            return self.device.queues
        return [queue for device in (self.device, *self.region.windows) for queue in device.queues]

    def free(self) -> None:
        self.device.check_process()
        block, self.block = self.block, None
        if block is not None:
            for device in (self.device, *self.region.windows):
                device.frees += 1
            heir = Allocation(self.device, block, self.name)
            for queue in self.queues():
                for submission in queue.in_flight.copy():
                    if submission.uses(self):
                        submission.keep(heir)

    def __del__(self) -> None:
        if self.block is not None:
            notes = self.device.host.buffers
            notes.released(self.device.name, self.block.address)
            if notes.wanted:
                self.device.quarantine.add(self.block)
            else:
                self.block.release()
            if (watcher := watch.current) is not None:
                watcher.memory_changed(self.device, self.block, -self.block.size)


def byte_range(key: object, nbytes: int) -> tuple[int, int]:
    """The offset and size that a slice selects. One that reaches outside is a mistake, and is not clamped."""
    if not isinstance(key, slice) or key.step not in (None, 1):
        raise TypeError(f"a buffer takes a slice of bytes such as [16:64], not {key!r}")
    start, stop, _ = key.indices(nbytes)
    if stop < start or any(bound is not None and abs(bound) > nbytes for bound in (key.start, key.stop)):
        raise IndexError(f"[{key.start}:{key.stop}] is not inside a buffer of {nbytes} bytes")
    return start, stop - start


def as_bytes(data: Any) -> memoryview:
    """Any array or bytes-like object as flat bytes in C order, copied only if it is not contiguous."""
    if isinstance(data, (np.ndarray, np.generic)):
        if data.dtype.hasobject:
            raise TypeError("an array of Python objects has no bytes to copy")
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"expected bytes or an array, not {type(data).__name__}") from None
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


class Buffer:
    __slots__ = ("address", "allocation", "nbytes")

    def __init__(self, allocation: Allocation, address: GpuAddress, nbytes: int) -> None:
        self.allocation = allocation
        self.address = address
        self.nbytes = nbytes

    @property
    def device(self) -> Device:
        return self.allocation.device

    @property
    def cpu_address(self) -> CpuAddress | None:
        block = self.allocation.live_block()
        return None if block.cpu_address is None else CpuAddress(block.cpu_address + self.address - block.address)

    def view(self) -> memoryview:
        """The bytes of a buffer that the CPU can see, with no waiting. Keep the buffer while using them."""
        address = self.cpu_address
        if address is None:
            raise Error(f"{self!r} is not visible to the CPU")
        return view_of(address, self.nbytes)

    def write(self, data: Any) -> None:
        """Copy bytes or an array to the start of the buffer, once the queued work that uses it is done."""
        source = as_bytes(data)
        if len(source) > self.nbytes:
            raise ValueError(f"cannot write {len(source)} bytes to a buffer of {self.nbytes}")
        self.device.upload(self, source)

    def read(self) -> bytes:
        """The contents, once the queued work that uses the buffer is done."""
        return self.device.read(self)

    def read_into(self, out: Any) -> None:
        """Fill a contiguous array or a bytearray from the start of the buffer, as `read` would."""
        self.device.read_into(self, out)

    def write_file(self, path: str | os.PathLike[str], offset: int = 0) -> None:
        """Fill the whole buffer from a file, from `offset` on, as `write` would."""
        self.device.upload_file(self, path, offset)

    def free(self) -> None:
        """Give up the whole allocation now, whoever else refers to it. Queued work still finishes safely."""
        self.allocation.free()
        for queue in self.allocation.queues():
            queue.retire()

    def __getitem__(self, key: slice) -> Buffer:
        offset, nbytes = byte_range(key, self.nbytes)
        return Buffer(self.allocation, GpuAddress(self.address + offset), nbytes)

    def __len__(self) -> int:
        return self.nbytes

    def __reduce__(self) -> str:
        raise TypeError("a buffer cannot be copied or pickled; use read()")

    def __repr__(self) -> str:
        return f"<Buffer {self.allocation.name!r} of {format_bytes(self.nbytes)} on {self.device.name}>"
