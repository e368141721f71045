"""Steps, the unit of translation, and what the code of every step is built from.

A step is the address of its handler, followed by 32-bit fields: register offsets and constants.
A handler is the host code of one opcode with one form of operands. It ends by jumping to the handler
of the next step, or by returning a Status to the scheduler.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from baregpu.mockgpu.engine.ir import I32, U32, U64, Builder, Type, Value, where
from baregpu.mockgpu.engine.state import Dispatch, Event, Fields, Status, Wave, Worker

HANDLER_BYTES = 8
FIELD_BYTES = 4


class Step(NamedTuple):
    handler: str  # Words that tell the front end what to emit
    fields: Sequence[int] = ()
    target: int | None = None  # The label that a branch goes to; its distance becomes the last field


class LaneWrite(NamedTuple):
    register: Value
    words: Value
    kept_bits: Value | int = 0  # Bits of the register that stay as they are; zero in `words`


@dataclass(frozen=True)
class InstructionSet:
    """All that the core knows of a front end."""

    package: str  # Where its source lies, for cache keys
    lanes: int
    mask_offset: int  # Of the mask of active lanes, in a wave's state
    emit: Callable[[StepBuilder, str], None]
    is_fusable: Callable[[Step], bool]  # It cannot fail, branch, touch memory or change the mask
    lockstep: bool = False  # The hardware keeps a wave's lanes together, so its instructions never race
    checked: bool = False  # Handlers tell the sanitizer what they do. Program sets this.
    counted: bool = False  # Handlers record their accesses. Likewise.
    arithmetic: tuple[str, ...] = ("alu ",)  # Handlers that start so are the same whether checked, counted or neither
    hot_samples: int = 512  # By then a loop has cost about as much as fusing it will


def step_bytes(field_count: int) -> int:
    return HANDLER_BYTES + FIELD_BYTES * (field_count + field_count % 2)


class StepBuilder(Builder):
    """Builds one handler. Whatever falls off its end goes on to the next step."""

    def __init__(self, isa: InstructionSet, field_count: int) -> None:
        super().__init__(4)
        wave, self.step, worker, dispatch = self.arguments
        self.wave, self.worker, self.dispatch = Fields(wave, Wave), Fields(worker, Worker), Fields(dispatch, Dispatch)
        self.lanes, self.checked, self.counted = isa.lanes, isa.checked, isa.counted
        self._trace_before = self.dispatch["trace"] if isa.counted else None
        self.unread_fields = self._field_count = field_count
        self.mask = self.load(wave + isa.mask_offset, Type("u", isa.lanes))

    def field_address(self) -> Value:
        index = self._field_count - self.unread_fields
        self.unread_fields -= 1
        return self.step + HANDLER_BYTES + FIELD_BYTES * index

    def field(self, element: Type = U32) -> Value:
        """The step's next field, or its next two for a 64-bit type."""
        address = self.field_address()
        if element.bits == 64:
            self.field_address()
        return self.load(address, element)

    def register(self) -> Value:
        """The address of the register that the next field names. The front end has checked its bounds."""
        return self.wave.address + self.field().to(U64)

    def lane_ids(self) -> Value:
        return self.vector(range(self.lanes))

    def write_lanes(self, writes: Sequence[LaneWrite]) -> None:
        """Store in the active lanes, and go on to the next step."""
        with self.when(self.mask.ne(-1), rarely=True):
            for register, words, kept_bits in writes:
                # Volatile keeps this a blend: later loads cannot be fed from a masked store.
                old = self.load(register, U32, self.lanes, volatile=True)
                self.store(register, where(self.mask.to_lanes(), words | old & kept_bits, old))
            self.advance()
        for register, words, kept_bits in writes:
            keeps = isinstance(kept_bits, Value) or kept_bits
            self.store(register, words | self.load(register, U32, self.lanes) & kept_bits if keeps else words)
        self.advance()

    def advance(self) -> None:
        self.go_to(self.following())

    def branch(self, taken: Value) -> None:
        target = self.target()
        with self.when(taken):
            self.take_branch(target)

    def target(self) -> Value:
        """The step that the last field leads to."""
        return self.step + self.field(I32).to(U64)

    def take_branch(self, target: Value) -> None:
        """Every loop takes a branch, so this is where a wave's turn ends."""
        budget = self.worker["budget"] - 1
        self.worker["budget"] = budget
        with self.when(budget.eq(0), rarely=True):
            self._suspend(Status.READY, target)
        self.go_to(target)

    def tell(self, event: Event, detail: Value | int = 0) -> None:
        """Tell the sanitizer, if there is one, which may fail the step."""
        if self.checked:
            self.call_runtime("on_event", self.step, event, detail.to(U64) if isinstance(detail, Value) else detail)

    def call_runtime(self, function: str, *arguments: Value | int) -> None:
        """Call one of the dispatch's functions, which returns 0 or the Status to fail with."""
        state = (self.wave.address, self.worker.address, self.dispatch.address)
        status = self.call(self.dispatch[function], *state, *arguments)
        with self.when(status.ne(0), rarely=True):
            self.fail(status)

    def fence(self, ordering: str) -> None:
        self.tell(Event.FENCE, ordering != "acquire")
        self.emit(f"fence {ordering}")

    def arrive(self, lanes: Value | None = None) -> None:
        """The first half of a barrier, for the active lanes unless others are given. The wave goes on."""
        self.tell(Event.ARRIVES, self.mask if lanes is None else lanes)
        self.worker["arrived"] += 1
        self.wave["barrier"] = self.worker["barriers"] + 1

    def await_barrier(self) -> None:
        with self.when(self.wave["barrier"].eq(0), rarely=True):
            self.fail(Status.NEVER_ARRIVED)
        self._suspend(Status.AT_BARRIER, self.following())

    def end(self) -> None:
        self.tell(Event.ENDS)
        self.leave(Status.ENDED)

    def fail(self, status: Value | Status) -> None:
        if self._trace_before is not None:
            self.dispatch["trace"] = self._trace_before
        self._suspend(status, self.step)

    def following(self) -> Value:
        return self.step + step_bytes(self._field_count)

    def _suspend(self, status: Value | Status, step: Value) -> None:
        self.wave["step"] = step
        self.leave(status)

    def go_to(self, step: Value) -> None:
        wave, _, worker, dispatch = self.arguments
        self.leave(self.call(self.load(step), wave, step, worker, dispatch, tail=True))
