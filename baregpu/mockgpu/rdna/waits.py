"""The sanitizer's check that no register is used before the wait for its load.

A data-flow analysis finds the loads that some path uses too early, or that are outstanding at a call or a return.
Only those are then followed at run time (in_flight.py), so a report is about a path and a lane that really ran,
and a compiler's kernel without calls pays nothing.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from baregpu.mockgpu.engine.errors import Finding
from baregpu.mockgpu.engine.runner import WaveFailure
from baregpu.mockgpu.engine.steps import Step
from baregpu.mockgpu.rdna.decoder import decode
from baregpu.mockgpu.rdna.fetch import Code, Fetched
from baregpu.mockgpu.rdna.in_flight import MAX_LATER, Early
from baregpu.mockgpu.rdna.instruction import AGPR, SCALAR_REGISTERS, VCC, Memory, Operand, Refused
from baregpu.mockgpu.rdna.registers import Settings
from baregpu.mockgpu.rdna.wait_counters import ALL_QUEUES, COUNTERS, IN_ORDER, LDS_QUEUES, Effect, Halves, effect_of

CLEAR = Step("in_flight clear")
MAX_OUTSTANDING = 256  # At one instruction. Further loads are not checked, which keeps the analysis linear.


class _Node(NamedTuple):
    effect: Effect
    successors: Sequence[int]  # Labels
    leaves: bool = False  # For code that the analysis does not see


class _Load(NamedTuple):
    label: int | None  # None stands for any that unseen code may have left
    queue: int
    halves: int  # A mask


_Outstanding = dict[_Load, int]
"""For each load, the fewest instructions that are behind it in its queue, over all paths."""

_ANY_QUEUE = ALL_QUEUES.value
_UNSEEN: _Outstanding = {_Load(None, queue.value, -1): 0 for queue in ALL_QUEUES}


def wait_steps(code: Code, settings: Settings, is_entry: bool) -> dict[int, list[Step]]:
    """The steps that go in front of each instruction's own. If there are any, a kernel must start with CLEAR."""
    nodes = {label: _node(code, fetched, settings) for label, fetched in code.instructions.items()}
    before = _analyse(nodes, code.start, {} if is_entry else _UNSEEN)
    followed: set[_Load] = set()
    for label, outstanding in before.items():
        if nodes[label].leaves:
            followed.update(outstanding)
        for halves, queues in _operands_at_risk(nodes[label].effect, outstanding):
            followed.update(load for load in outstanding if load.halves & halves.mask and load.queue & queues)
    if is_entry and not followed and not any(node.leaves for node in nodes.values()):
        return {}
    followed |= _UNSEEN.keys()
    return {
        label: [
            *_check(nodes[label].effect, [load for load in outstanding if load in followed]),
            *_bookkeeping(label, nodes[label].effect, followed, settings),
        ]
        for label, outstanding in before.items()
    }


def missing_wait(failure: WaveFailure, settings: Settings, describe: Callable[[int], tuple[str, int]]) -> Finding:
    """`describe` gives the name and the address of the instruction at a label."""
    early, names = Early.unpack(failure.details), COUNTERS[settings.architecture.name].names
    (name, address), (load, origin) = describe(failure.label), describe(failure.address)
    wait = next(text for queues, text in names.items() if early.queue & queues).format(early.later)
    use = f"{name} at {address:#x}, {failure.wave}, uses {_register_name(early.half // 2)}"
    return Finding("missing wait", f"{use} while {load} at {origin:#x} may still write it; it needs {wait}")


def _register_name(number: int) -> str:
    if number < SCALAR_REGISTERS:
        return {VCC: "vcc_lo", VCC + 1: "vcc_hi"}.get(number, f"s{number}")
    number -= SCALAR_REGISTERS
    return f"a{number - AGPR}" if number >= AGPR else f"v{number}"


def _node(code: Code, fetched: Fetched, settings: Settings) -> _Node:
    try:
        instruction = decode(code.isa, fetched.raw)
        if isinstance(instruction, Memory) and instruction.address:
            settings.read_at(instruction.address)  # Our steps may read it.
    except Refused:
        return _Node(Effect(), ())
    labels = [label for label in (fetched.following, fetched.target) if label is not None]
    inside = [label for label in labels if label in code.instructions]
    leaves = inside != labels or fetched.leaves or instruction.name == "s_call_b64"
    return _Node(effect_of(COUNTERS[code.isa.name], instruction), inside, leaves)


def _operands_at_risk(effect: Effect, loads: Collection[_Load]) -> Iterator[tuple[Halves, int]]:
    """Ranges of registers, each with the queues whose loads must not be on their way to it."""
    operands = [(halves, _ANY_QUEUE) for halves in effect.uses]
    if effect.loads:  # It may overwrite what is sure to arrive before it.
        operands.append((effect.loads, _ANY_QUEUE & ~(effect.returns_by.value & IN_ORDER.value)))
    for halves, queues in operands:
        mask = halves.mask
        if any(load.halves & mask and load.queue & queues for load in loads):
            yield halves, queues


def _loads(label: int, effect: Effect) -> list[_Load]:
    return [_Load(label, queue.value, effect.loads.mask) for queue in effect.returns_by] if effect.loads else []


def _analyse(nodes: Mapping[int, _Node], entry: int, initial: _Outstanding) -> dict[int, _Outstanding]:
    before, pending = {entry: initial}, [entry]
    while pending:
        label = heapq.heappop(pending)
        if pending and pending[0] == label:
            continue
        node = nodes[label]
        after = _UNSEEN if node.leaves else _after(label, node.effect, before[label])
        for successor in node.successors:
            known = before.get(successor)
            merged = after if not known else known | {x: min(n, known.get(x, n)) for x, n in after.items()}
            if merged != known:
                before[successor] = merged
                heapq.heappush(pending, successor)
    return before


def _after(label: int, effect: Effect, outstanding: _Outstanding) -> _Outstanding:
    for queues, limit in effect.waits:
        outstanding = {x: later for x, later in outstanding.items() if not x.queue & queues.value or later < limit}
    if follows := effect.follows.value:
        aged = ((x, later + bool(x.queue & follows)) for x, later in outstanding.items())
        outstanding = {x: later for x, later in aged if later < MAX_LATER}
    if effect.loads and len(outstanding) < MAX_OUTSTANDING:
        return outstanding | dict.fromkeys(_loads(label, effect), 0)
    return outstanding


def _check(effect: Effect, outstanding: Sequence[_Load]) -> Iterator[Step]:
    if operands := list(_operands_at_risk(effect, outstanding)):
        lanes = " ".join(_lanes(halves) for halves, _ in operands)
        yield Step(f"in_flight check {lanes}", [field for halves, queues in operands for field in (queues, *halves)])


def _bookkeeping(label: int, effect: Effect, followed: set[_Load], settings: Settings) -> Iterator[Step]:
    """Every wait and access is counted: a computed jump may land anywhere, with any load outstanding."""
    yield from (Step("in_flight wait", (queues.value, limit)) for queues, limit in effect.waits)
    if effect.follows:
        yield Step("in_flight follow", (effect.follows.value,))
    for load in _loads(label, effect):
        if effect.loads and load in followed:
            fields = (load.queue, *effect.loads, label, label >> 32)
            if address := effect.flat_address:
                lanes = "inside" if load.queue & LDS_QUEUES else "outside"
                yield Step(f"in_flight add {lanes}", (*fields, settings.read_at(Operand("v", address.number + 1))))
            else:
                yield Step(f"in_flight add {_lanes(effect.loads)}", fields)


def _lanes(halves: Halves) -> str:
    return "all" if halves.is_scalar else "active"
