"""Command buffers: commands are checked as they are recorded, and encoded when first submitted."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from baregpu.core.image import ArgKind, ArgSlot, Dim3
from baregpu.hcq.buffer import Buffer, as_bytes
from baregpu.hcq.encoder import Kernel, TextureNeed
from baregpu.hcq.epochs import LOW_WORD, EpochSignal
from baregpu.hcq.recording import Parameter, Range, Recorder, Recording, misaligned, overlap
from baregpu.hcq.signal import Signal, Timestamp, signal_value
from baregpu.hcq.stream import DATA_SLOT, Late

if TYPE_CHECKING:
    from collections.abc import Callable

    from baregpu.hcq.queue import Queue

MAX_THREADS_PER_AXIS = (1 << 32) - 1


class CommandBuffer:
    """Commands for one queue. Those that name overlapping memory run in order; others may run at once."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.device = queue.device
        self._steps: list[Callable[[Recorder], None]] = []
        self._parameters: list[Parameter] = []
        self._kernel_slots: set[int] = set()
        """Of the parameters that kernels take, which only this device's buffers may fill."""
        self._recording: Recording | None = None

    def dispatch(
        self, kernel: Kernel, args: Sequence[Any], grid: Sequence[int], block: Sequence[int], shared_bytes: int = 0
    ) -> CommandBuffer:
        """Run `grid` workgroups of `block` threads. Arguments are buffers and NumPy scalars."""
        self._require(kernel, Kernel, "the kernel")
        if self.queue.kind != "compute":
            raise ValueError(f"a {self.queue.kind} queue cannot run kernels")
        slots = kernel.signature.args
        if len(args) != len(slots):
            raise TypeError(f"kernel {kernel.name!r} takes {len(slots)} arguments, not {len(args)}")
        values = [self._argument(kernel, number, slot, args[number]) for number, slot in enumerate(slots)]
        for need in kernel.texture_needs:
            _check_texture(kernel, need, values[need.argument])
        groups, threads, shared = _dim3(grid, "grid"), _dim3(block, "block"), operator.index(shared_bytes)
        _check_launch(kernel, groups, threads, shared)
        if 0 in groups:
            return self
        return self._add(lambda recorder: recorder.dispatch(kernel, values, groups, threads, shared))

    def copy(self, dst: Range, src: Range) -> CommandBuffer:
        """Either may be a host buffer of any device, or any buffer of one that this device reaches."""
        self._require_range(dst, "the destination")
        self._require_range(src, "the source")
        if dst.nbytes != src.nbytes:
            raise ValueError(f"cannot copy {src.nbytes} bytes to {dst.nbytes}; slice one of the buffers")
        if overlap(dst, src):
            raise ValueError("the source and the destination of a copy overlap")
        return self._add(lambda recorder: recorder.copy(dst, src)) if dst.nbytes else self

    def fill(self, dst: Buffer, value: Any) -> CommandBuffer:
        """Repeat a byte, given as an int, or a NumPy scalar of 1, 2 or 4 bytes."""
        self._require(dst, Buffer, "the destination")
        self._require_range(dst, "the destination")
        if isinstance(value, int) and not 0 <= value <= 0xFF:
            raise ValueError(f"{value} is not a byte; pass a wider pattern as np.uint32({value})")
        pattern = (
            bytes([value]) if isinstance(value, int) else value.tobytes() if isinstance(value, np.generic) else b""
        )
        if len(pattern) not in (1, 2, 4):
            raise TypeError(f"fill takes a byte or a NumPy scalar of 1, 2 or 4 bytes, not {value!r}")
        if dst.address % len(pattern) or dst.nbytes % len(pattern):
            raise ValueError(f"a pattern of {len(pattern)} bytes needs an offset and a size that are multiples of it")
        return self._add(lambda recorder: recorder.fill(dst, pattern * (4 // len(pattern)))) if dst.nbytes else self

    def barrier(self) -> CommandBuffer:
        """Order everything, also memory that kernels reach without naming it in their arguments."""
        return self._add(Recorder.barrier)

    def wait(self, signal: Signal, value: int) -> CommandBuffer:
        value = self._signal_value(signal, value)
        return self._add(lambda recorder: recorder.wait(signal, value))

    def signal(self, signal: Signal, value: int) -> CommandBuffer:
        value = self._signal_value(signal, value)
        return self._add(lambda recorder: recorder.signal(signal, value))

    def timestamp(self) -> Timestamp:
        stamp = Timestamp(self.device, "timestamp")
        self._add(lambda recorder: recorder.timestamp(stamp))
        return stamp

    def parameter(self, nbytes: int) -> Parameter:
        """Stands for a buffer, or for an integer of `nbytes`, that each submission binds anew, in this order."""
        self._parameters.append(Parameter(DATA_SLOT + 1 + len(self._parameters), 0, nbytes))
        self._recording = None
        return self._parameters[-1]

    def checked_bindings(self, bindings: Sequence[Buffer | int]) -> list[Buffer | int]:
        if len(bindings) != len(self._parameters):
            raise TypeError(f"these commands have {len(self._parameters)} parameters, but {len(bindings)} were bound")
        for number, (parameter, value) in enumerate(zip(self._parameters, bindings, strict=True)):
            if isinstance(value, int):
                if not 0 <= value < 1 << 8 * min(parameter.nbytes, 8):
                    raise ValueError(
                        f"parameter {number} is an unsigned integer of {parameter.nbytes} bytes, not {value}"
                    )
                continue
            if parameter.slot in self._kernel_slots:
                self._require(value, Buffer, f"parameter {number}")
            self._require_buffer(value, f"parameter {number}")
            if value.nbytes < parameter.nbytes:
                raise ValueError(f"parameter {number} needs {parameter.nbytes} bytes, not {value.nbytes}")
        return list(bindings)

    def finalise(self) -> Recording:
        if self._recording is None:
            recorder = Recorder(self.queue, len(self._parameters))
            for step in self._steps:
                step(recorder)
            self._recording = Recording(recorder)
            self._recording.steps = tuple(self._steps)
        return self._recording

    def _add(self, step: Callable[[Recorder], None]) -> CommandBuffer:
        self._steps.append(step)
        self._recording = None
        return self

    def _require(self, thing: Any, kind: type, what: str) -> None:
        _require_type(thing, kind, what)
        owner = thing.device
        if owner is not self.device:
            raise ValueError(f"{what} belongs to {owner.name}, but these commands are for {self.device.name}")

    def _require_range(self, memory: Range, what: str) -> None:
        if not isinstance(memory, Parameter):
            self._require_buffer(memory, what)

    def _require_buffer(self, buffer: Buffer, what: str) -> None:
        _require_type(buffer, Buffer, what)
        buffer.allocation.live_block()
        if buffer.allocation.device is not self.device:
            self.device.check_reach(buffer, what)

    def _signal_value(self, signal: Signal, value: int) -> int:
        _require_type(signal, Signal, "the signal")
        value = signal_value(value)
        if value > LOW_WORD and self.device.encodes_epochs and not isinstance(signal, EpochSignal):
            raise ValueError(f"{self.device.name} can follow a timeline of {signal.device.name} only below 2^32")
        return value

    def _argument(self, kernel: Kernel, number: int, slot: ArgSlot, value: Any) -> Range | Late | bytes:
        is_pointer = slot.kind is not ArgKind.VALUE
        if isinstance(value, Parameter):
            self._kernel_slots.add(value.slot)
            return value if is_pointer else Late(value.slot)
        if is_pointer and isinstance(value, Buffer) and value.allocation.device is self.device:
            value.allocation.live_block()
            return value
        what = f"argument {number} of kernel {kernel.name!r}"
        if isinstance(value, Buffer):
            if not is_pointer:
                raise TypeError(f"{what} is a value of {slot.size} bytes, not a buffer")
            self._require(value, Buffer, what)
        if not isinstance(value, (np.generic, bytes)) or len(as_bytes(value)) != slot.size:
            wanted = "a buffer, or an address as np.uint64" if is_pointer else f"a NumPy scalar of {slot.size} bytes"
            raise TypeError(f"{what} must be {wanted}, not {type(value).__name__}")
        return bytes(as_bytes(value))


def _require_type(thing: object, kind: type, what: str) -> None:
    if not isinstance(thing, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, not {type(thing).__name__}")


def _dim3(sizes: Sequence[int], what: str) -> Dim3:
    if not isinstance(sizes, (tuple, list, Sequence)) or not 1 <= len(sizes) <= 3:
        raise TypeError(f"{what} must be a tuple of 1 to 3 integers, not {sizes!r}")
    x, y, z = (*map(operator.index, sizes), 1, 1)[:3]
    if min(x, y, z) < 0:
        raise ValueError(f"{what} {tuple(sizes)} has a negative size")
    return x, y, z


def _check_texture(kernel: Kernel, need: TextureNeed, value: Range | Late | bytes) -> None:
    """A parameter's address is checked when it is bound."""
    if isinstance(value, (Buffer, Parameter)) and value.nbytes < need.nbytes:
        what = f"argument {need.argument} of kernel {kernel.name!r}"
        raise ValueError(f"{what} is a texture of {need.nbytes} bytes, but its buffer has {value.nbytes}")
    if isinstance(value, (Buffer, bytes)):
        address = value.address if isinstance(value, Buffer) else int.from_bytes(value, "little")
        if address % need.alignment:
            raise misaligned(kernel, need, address)


def _check_launch(kernel: Kernel, grid: Dim3, block: Dim3, shared: int) -> None:
    signature, chip = kernel.signature, kernel.device.chip
    limit = min(signature.max_block_threads, chip.max_block_threads)
    if signature.required_block not in (None, block):
        raise ValueError(f"kernel {kernel.name!r} was compiled for block {signature.required_block}, not {block}")
    if not 1 <= math.prod(block) <= limit:
        raise ValueError(f"block {block} must have 1 to {limit} threads for kernel {kernel.name!r}")
    if max(map(operator.mul, grid, block)) > MAX_THREADS_PER_AXIS or math.prod(grid) >> 63:
        raise ValueError(f"grid {grid} of block {block} is too large: the limit is 2^32 - 1 threads on an axis")
    if max(grid[1:]) > chip.max_groups_yz:
        raise ValueError(f"grid {grid} is too large: {chip.name} has at most {chip.max_groups_yz} groups along y and z")
    if grid[0] > chip.max_groups_x:
        raise ValueError(f"grid {grid} is too large: {chip.name} has at most {chip.max_groups_x} groups along x")
    if block[2] > chip.max_block_z:
        raise ValueError(f"block {block} is too deep: {chip.name} has at most {chip.max_block_z} threads along z")
    room = chip.max_shared_bytes - signature.shared_bytes
    if not 0 <= shared <= room:
        raise ValueError(f"kernel {kernel.name!r} can have 0 to {room} bytes of dynamic shared memory, not {shared}")
