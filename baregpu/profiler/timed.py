"""A recording made again, with a timestamp before its first command and after each one.

One timestamp serves as the end of a command and the start of the next. That halves the cost, and adds no barrier.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import numpy.typing as npt

from baregpu.core.image import ArgKind, Dim3, Work
from baregpu.core.units import GpuAddress
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.encoder import Kernel
from baregpu.hcq.queue import Queue
from baregpu.hcq.recording import Parameter, Range, Recorder, Recording
from baregpu.hcq.signal import WORD_BYTES, Signal
from baregpu.hcq.stream import DATA_SLOT, Late

STAMP_BYTES = 32
"""The alignment that SDMA asks for, which is the strictest."""

Ticks = npt.NDArray[np.int64]
Value = int | str
"""A number, or where a buffer lies."""


@dataclass(frozen=True, slots=True, eq=False)
class Command:
    """What a trace says about a command. It keeps no memory alive."""

    kind: Literal["kernel", "copy", "fill", "wait", "signal"]
    name: str
    details: Mapping[str, object] = field(default_factory=dict)
    operands: tuple[Value | Late, ...] = ()
    """A kernel's scalars, or the source and the destination of a copy."""
    count_work: Callable[[Sequence[int]], Work] | None = None


def _place_of(buffer: Buffer) -> str:
    return buffer.device.name if buffer.cpu_address is None else "host"


class _TimedRecorder(Recorder):
    def __init__(self, queue: Queue, parameters: int, stamps: Buffer) -> None:
        super().__init__(queue, parameters)
        self.timed: list[Command] = []
        self._alike: dict[object, Command] = {}
        """Equal layers share their commands, which are then described once."""
        self._first_stamp = stamps.address
        self.allocations.add(stamps.allocation)
        self.encoder.timestamp(stamps.address)

    def dispatch(
        self, kernel: Kernel, args: Sequence[Range | Late | bytes], grid: Dim3, block: Dim3, shared: int
    ) -> None:
        super().dispatch(kernel, args, grid, block, shared)
        scalars = tuple(
            value if isinstance(value, Late) else int.from_bytes(value, "little")
            for slot, value in zip(kernel.signature.args, args, strict=True)
            if kernel.count_work and slot.kind is ArgKind.VALUE and isinstance(value, (Late, bytes))
        )
        key = kernel, grid, block, scalars
        if key not in self._alike:
            launch = {"grid": "x".join(map(str, grid)), "block": "x".join(map(str, block))}
            self._alike[key] = Command("kernel", kernel.name, launch, scalars, kernel.count_work)
        self._ended(self._alike[key])

    def copy(self, dst: Range, src: Range) -> None:
        super().copy(dst, src)
        places = tuple(Late(end.slot) if isinstance(end, Parameter) else _place_of(end) for end in (src, dst))
        self._ended(Command("copy", "copy", {"bytes": dst.nbytes}, places))

    def fill(self, dst: Buffer, pattern: bytes) -> None:
        super().fill(dst, pattern)
        self._ended(Command("fill", "fill", {"bytes": dst.nbytes}))

    def wait(self, signal: Signal, value: int) -> None:
        super().wait(signal, value)
        self._ended(Command("wait", "wait", _signal(signal), (value,)))

    def signal(self, signal: Signal, value: int) -> None:
        super().signal(signal, value)
        self._ended(Command("signal", "signal", _signal(signal), (value,)))

    def _ended(self, command: Command) -> None:
        self.timed.append(command)
        self.encoder.timestamp(GpuAddress(self._first_stamp + STAMP_BYTES * len(self.timed)))


def _signal(signal: Signal) -> dict[str, object]:
    return {"signal": f"{signal.device.name} {signal.address:#x}"}


class Stamps:
    """Host memory for the timestamps of one submission at a time."""

    def __init__(self, queue: Queue, count: int) -> None:
        device = queue.device
        self.buffer = device.alloc(count * STAMP_BYTES, host=True, name="profiler's timestamps")
        words = np.frombuffer(self.buffer.view(), np.int64)
        self._ticks = words[device.timestamp_offset // WORD_BYTES :: STAMP_BYTES // WORD_BYTES]
        self._ticks[:] = 0

    def take(self) -> Ticks:
        """A zero is a place that the queue did not reach."""
        ticks = self._ticks.copy()
        self._ticks[:] = 0
        return ticks


class TimedRecording:
    def __init__(self, original: Recording, like: TimedRecording | None) -> None:
        """`like` is another one of the same original, whose descriptions will do."""
        self.stamps = Stamps(original.queue, len(original.steps) + 1)
        recorder = _TimedRecorder(original.queue, original.parameters, self.stamps.buffer)
        for step in original.steps:
            step(recorder)
        self.recording = Recording(recorder)
        self.recording.watched = False
        self.commands: list[Command] = like.commands if like else recorder.timed
        self._slots = {each.slot for command in self.commands for each in command.operands if isinstance(each, Late)}

    def values(self, bindings: Sequence[Buffer | int]) -> dict[int, Value]:
        """What the commands' `Late` operands stand for."""
        bound = ((slot, bindings[slot - DATA_SLOT - 1]) for slot in self._slots)
        return {slot: value if isinstance(value, int) else _place_of(value) for slot, value in bound}
