"""Finalising a command buffer: barriers, encoding, and its copies in memory that the device can read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard

from baregpu.core.image import ArgKind, Dim3
from baregpu.core.lines import Line
from baregpu.core.units import GpuAddress, align_up
from baregpu.hcq.allocator import ALIGNMENT
from baregpu.hcq.buffer import Allocation, Buffer, byte_range
from baregpu.hcq.encoder import Kernel, TextureNeed
from baregpu.hcq.epochs import EpochSignal, slot_offset
from baregpu.hcq.signal import Signal, Timestamp
from baregpu.hcq.stream import DATA_SLOT, Late, Operand, RelocationTable, Stream
from baregpu.host.interface import LaunchNote
from baregpu.native.loader import address_of, ffi

if TYPE_CHECKING:
    from baregpu.hcq.queue import Queue

REPLAYS_IN_FLIGHT = 2
HAZARD_WINDOW = 256
"""A barrier is forced after this many accesses, which keeps finalising linear in the number of commands."""
SPARE_WORD = 128
"""In the block of a queue's progress word. It stands in for a flush register where none is needed."""
_WRITE, _VALUE = ArgKind.WRITE, ArgKind.VALUE  # looking up a member of an enum is slow


@dataclass(frozen=True, slots=True)
class Parameter:
    """Memory that is bound at submission. A parameter that is written must not overlap any other memory in use."""

    slot: int
    address: int
    """Relative to the bound buffer."""
    nbytes: int

    def __getitem__(self, key: slice) -> Parameter:
        offset, nbytes = byte_range(key, self.nbytes)
        return Parameter(self.slot, self.address + offset, nbytes)


Range = Buffer | Parameter


def overlap(a: Range, b: Range) -> bool:
    return _owner(a) == _owner(b) and a.address < b.address + b.nbytes and b.address < a.address + a.nbytes


def misaligned(kernel: Kernel, need: TextureNeed, address: int) -> ValueError:
    return ValueError(
        f"argument {need.argument} of kernel {kernel.name!r} is a texture, which must start at a multiple of "
        f"{need.alignment} bytes, not {address % need.alignment} beyond one"
    )


def _owner(memory: Range) -> Allocation | int:
    """Ranges with different owners never overlap."""
    return memory.slot if isinstance(memory, Parameter) else memory.allocation


class Accesses:
    """The memory that commands have named since the last barrier."""

    def __init__(self) -> None:
        self.count = 0
        self._spans: dict[Allocation | int, set[tuple[int, int, bool]]] = {}

    def conflict_with(self, accesses: Sequence[tuple[Range, bool]]) -> bool:
        """Each access is a range, and whether it is written."""
        for memory, writes in accesses:
            for start, end, written in self._spans.get(_owner(memory), ()):
                if (writes or written) and start < memory.address + memory.nbytes and memory.address < end:
                    return True
        return False

    def add(self, accesses: Sequence[tuple[Range, bool]]) -> None:
        self.count += len(accesses)
        for memory, writes in accesses:
            self._spans.setdefault(_owner(memory), set()).add((memory.address, memory.address + memory.nbytes, writes))


class Recorder:
    """Feeds an encoder, with a barrier wherever a command conflicts with one that may still be running."""

    def __init__(self, queue: Queue, parameters: int = 0) -> None:
        self.queue = queue
        self.parameters = parameters
        self.stream = Stream()
        self.encoder = queue.encoder(self.stream)
        self.allocations: set[Allocation] = set()
        self.awaited: list[tuple[Signal, int]] = []
        self.signalled: dict[Signal, int] = {}
        """With the greatest value that each is given."""
        self.flush_slots: dict[int, int] = {}
        """For each parameter that a copy writes, a further slot: the flush register of whoever owns its buffer."""
        self.textures: dict[tuple[int, int], tuple[Kernel, TextureNeed]] = {}
        """In parameters, by slot and by offset from an aligned address. One kernel stands for all."""
        self._unflushed: dict[Operand, None] = {}
        self.phases: list[list[Kernel]] = [[]]
        """The kernels between one barrier and the next."""
        self.launches: list[LaunchNote] = []
        self._notes_launches = queue.device.host.buffers.wanted
        self._commands = 0
        self._accesses = Accesses()
        self._running = False
        self._touches_anything = False

    def dispatch(
        self, kernel: Kernel, args: Sequence[Range | Late | bytes], grid: Dim3, block: Dim3, shared: int
    ) -> None:
        accesses: list[tuple[Range, bool]] = []
        operands: list[Operand | bytes] = []
        raw_pointer = False
        for slot, value in zip(kernel.signature.args, args, strict=True):
            if isinstance(value, (Buffer, Parameter)):
                accesses.append((value, slot.kind is _WRITE))
                operands.append(self._operand(value))
            else:
                raw_pointer |= slot.kind is not _VALUE
                operands.append(value)
        for need in kernel.texture_needs:
            if isinstance(late := operands[need.argument], Late):
                self.textures[late.slot, late.addend % need.alignment] = kernel, need
        self._order(accesses, raw_pointer)
        if not self.phases[-1]:
            self.encoder.mark(self.queue.phase.address, len(self.phases) - 1)
        self.phases[-1].append(kernel)
        start = len(self.stream.data.content)
        self.encoder.dispatch(kernel, operands, grid, block, shared)
        if self._notes_launches:
            self._note_launch(start, kernel.name, kernel.signature.shared_bytes + shared)
        self._commands += 1

    def copy(self, dst: Range, src: Range) -> None:
        self._order([(src, False), (dst, True)])
        start = len(self.stream.data.content)
        self.encoder.copy(self._operand(dst), self._operand(src), dst.nbytes)
        if self._notes_launches:
            self._note_launch(start, "copy")
        self._commands += 1
        if self.queue.device.flushes_peers:
            self._note_peer_write(dst)

    def fill(self, dst: Buffer, pattern: bytes) -> None:
        self._order([(dst, True)])
        self._operand(dst)
        data_start, end = len(self.stream.data.content), dst.address + dst.nbytes
        first_word = min(align_up(dst.address, 4), end)
        last_word = max(end - end % 4, first_word)
        if last_word > first_word:
            self.encoder.fill(first_word, int.from_bytes(pattern, "little"), last_word - first_word)
        # Engines fill whole words, so ragged ends are copied from the data section.
        for start, stop in ((dst.address, first_word), (last_word, end)):
            if stop > start:
                offset = self.stream.data.reserve(4, 4)
                self.stream.data.content[offset:] = pattern
                self.encoder.copy(start, self.stream.data_address(offset + start % 4), stop - start)
        if self._notes_launches:
            self._note_launch(data_start, "fill")

    def barrier(self) -> None:
        if self._running:
            self.encoder.barrier()
        if self.phases[-1]:
            self.phases.append([])
        self._accesses, self._running, self._touches_anything = Accesses(), False, False

    def wait(self, signal: Signal, value: int) -> None:
        self.awaited.append((signal, value))
        address = self._address(signal.buffer)
        signal.device.host.buffers.polled(self.queue.device.name, signal.address)
        self.encoder.wait(GpuAddress(address + (slot_offset(value) if self._in_slots(signal) else 0)), value)

    def signal(self, signal: Signal, value: int) -> None:
        self.signalled[signal] = max(value, self.signalled.get(signal, 0))
        self.flush_peers()
        address = self._address(signal.buffer)
        for offset, stored in signal.stores(value) if self._in_slots(signal) else [(0, value)]:
            self.encoder.signal(GpuAddress(address + offset), stored)

    def flush_peers(self) -> None:
        """Before a signal, which tells other devices that what was copied to them has arrived."""
        for register in self._unflushed:
            self.queue.device.flush_peer(self.encoder, register)
        self._unflushed.clear()

    def timestamp(self, stamp: Timestamp) -> None:
        self.allocations.add(stamp.buffer.allocation)
        self.encoder.timestamp(stamp.address)

    def _note_launch(self, start: int, name: str, shared_bytes: int = 0) -> None:
        """Of whatever has its arguments in the data from `start` on. A driver may copy and fill with kernels."""
        if offsets := range(start, len(self.stream.data.content)):
            self.launches.append(LaunchNote(offsets, name, shared_bytes, self._commands))

    def _operand(self, memory: Range) -> Operand:
        return Late(memory.slot, memory.address) if isinstance(memory, Parameter) else self._address(memory)

    def _address(self, buffer: Buffer) -> GpuAddress:
        self.allocations.add(buffer.allocation)
        return self.queue.device.address_of(buffer)

    def _in_slots(self, signal: Signal) -> TypeGuard[EpochSignal]:
        """Whether it is for us to pick the signal's words."""
        return isinstance(signal, EpochSignal) and not self.queue.device.encodes_epochs

    def _note_peer_write(self, dst: Range) -> None:
        if isinstance(dst, Parameter):
            slot = self.flush_slots.setdefault(dst.slot, DATA_SLOT + 1 + self.parameters + len(self.flush_slots))
            self._unflushed[Late(slot)] = None
        elif register := _flush_register(self.queue, dst):
            self._unflushed[register] = None

    def _order(self, accesses: Sequence[tuple[Range, bool]], touches_anything: bool = False) -> None:
        if (
            touches_anything
            or self._touches_anything
            or self._accesses.count > HAZARD_WINDOW
            or self._accesses.conflict_with(accesses)
        ):
            self.barrier()
        self._accesses.add(accesses)
        self._running, self._touches_anything = True, touches_anything


def _flush_register(queue: Queue, buffer: Buffer | int) -> GpuAddress | None:
    if isinstance(buffer, int) or buffer.device is queue.device:
        return None
    return queue.device.window_onto(buffer).flush_register


class Instance:
    """One copy of a recording's bytes in host memory: the commands, then the data."""

    def __init__(self, recording: Recording) -> None:
        device = recording.queue.device
        self.buffer = device.alloc(len(recording.image), host=True, name="commands")
        self.commands = self.buffer[: recording.command_bytes]
        self.last_used = 0
        """The timeline value of the latest submission that reads it."""
        self.buffer.view()[:] = recording.image
        self._cpu_address = self.buffer.cpu_address or 0
        self._values = ffi.new("uint64_t[]", 1 + recording.parameters + len(recording.flush_slots))
        self._values_address = address_of(ffi.buffer(self._values))
        self._values[DATA_SLOT] = self.buffer.address + recording.data_offset
        # Unlike every value, so that the first patch leaves nothing out.
        self._applied = ffi.new("uint64_t[]", [value ^ 1 for value in self._values])
        self._applied_address = address_of(ffi.buffer(self._applied))
        self._relocations = recording.relocations
        self.patch([])
        if recording.launches:
            device.host.buffers.launches(device.name, self._values[DATA_SLOT], recording.launches)

    def patch(self, values: list[int]) -> None:
        self._values[1 : 1 + len(values)] = values
        self._relocations.apply(self._cpu_address, self._values_address, self._applied_address)


class Recording:
    """A finalised command buffer. It keeps alive every buffer, signal and kernel that it names."""

    watched = True
    steps: Sequence[Callable[[Recorder], None]] = ()
    """What recorded it, so that the profiler can record a copy with timestamps."""
    lines: Sequence[Line | None] = ()
    """The user's line behind each dispatch and copy."""

    def __init__(self, recorder: Recorder) -> None:
        recorder.flush_peers()
        recorder.encoder.finish()
        self.queue = recorder.queue
        self.encoder = recorder.encoder
        """Kept so that a driver can note what the commands need at submission, such as scratch memory."""
        self.allocations = recorder.allocations
        self.awaited = recorder.awaited
        self.signalled = recorder.signalled
        self.phases = recorder.phases
        self.launches = recorder.launches
        self.parameters = recorder.parameters
        self.flush_slots = recorder.flush_slots
        self.textures = recorder.textures

        commands, data = recorder.stream.commands, recorder.stream.data
        self.command_bytes = len(commands.content)
        self.data_offset = align_up(self.command_bytes, ALIGNMENT)
        self.image = commands.content.ljust(self.data_offset, b"\0") + data.content
        sections = ((commands, 0), (data, self.data_offset))
        relocations = [
            (base + at, width, shift, value) for s, base in sections for at, width, shift, value in s.relocations
        ]
        self.relocations = RelocationTable(relocations)
        self._instances = [Instance(self)]
        self.frees_seen = -1

    def check_buffers(self) -> None:
        frees = self.queue.device.frees
        for allocation in self.allocations:
            allocation.live_block()
        self.frees_seen = frees

    def instantiate(self, bindings: Sequence[Buffer | int]) -> Instance:
        """The bytes to run, patched for `bindings`. Called with the queue's lock held."""
        if len(bindings) != self.parameters:
            raise TypeError(f"these commands have {self.parameters} parameters, but {len(bindings)} were bound")
        if not bindings:
            return self._instances[0]
        queue, address_of = self.queue, self.queue.device.address_of
        values = [value if isinstance(value, int) else address_of(value) for value in bindings]
        for (slot, offset), (kernel, need) in self.textures.items():
            if (address := values[slot - DATA_SLOT - 1] + offset) % need.alignment:
                raise misaligned(kernel, need, address)
        for slot in self.flush_slots:
            values.append(_flush_register(queue, bindings[slot - DATA_SLOT - 1]) or queue.phase.address + SPARE_WORD)
        instance = self._idle_instance()
        instance.patch(values)
        return instance

    def _idle_instance(self) -> Instance:
        completed = self.queue.timeline.load()
        for instance in self._instances:
            if instance.last_used <= completed:
                return instance
        if len(self._instances) < REPLAYS_IN_FLIGHT:
            self._instances.append(Instance(self))
            return self._instances[-1]
        instance = min(self._instances, key=lambda candidate: candidate.last_used)
        self.queue.wait_for(instance.last_used)
        return instance
