"""The handlers of control flow, as Mesa's ir3_reconvergence.c and ir3-cat0.xml describe it.

When a wave's lanes part, those that go to the later place are parked there. They wake when the wave comes to that
place, which must have (jp). The wave never passes a place at which lanes are parked.
"""

import enum
from collections.abc import Callable

from baregpu.mockgpu.engine.ir import U32, U64, Type, Value, where
from baregpu.mockgpu.engine.numerics import minimum
from baregpu.mockgpu.engine.state import Status
from baregpu.mockgpu.engine.steps import StepBuilder
from baregpu.mockgpu.ir3 import layout
from baregpu.mockgpu.ir3.layout import AWAKE, DEPTH, ENABLED, LANES, NEXT_PLACE, NOWHERE, PLACES, PREDICATION, THREADS


class Trouble(enum.IntEnum):
    """Why a step found its instruction illegal."""

    REFUSED = 0
    NO_JOIN = 1
    STACK_FULL = 2
    PREDICATED = 3
    STILL_PARKED = 4
    BAD_INDEX = 5
    OUTSIDE_PROGRAM = 6


class _Preamble(enum.IntEnum):
    AHEAD = 0
    RUNNING = 1
    DONE = 2


def _get(s: StepBuilder, offset: int, element: Type = U64) -> Value:
    return s.load(s.wave.address + offset, element)


def _put(s: StepBuilder, offset: int, value: Value) -> None:
    s.store(s.wave.address + offset, value)


def _fail(s: StepBuilder, trouble: Trouble) -> None:
    s.worker["fault_access"] = trouble
    s.fail(Status.ILLEGAL)


def _fail_if(s: StepBuilder, condition: Value, trouble: Trouble) -> None:
    with s.when(condition, rarely=True):
        _fail(s, trouble)


def _set_mask(s: StepBuilder, mask: Value) -> None:
    _put(s, layout.MASK, mask)
    _put(s, layout.WRITTEN, mask | ~_get(s, THREADS))


def _refresh_mask(s: StepBuilder) -> None:
    _set_mask(s, _get(s, AWAKE) & _get(s, ENABLED))


def _wake(s: StepBuilder, lanes: Value) -> None:
    _put(s, AWAKE, lanes)
    _refresh_mask(s)


def _true_lanes(s: StepBuilder, row: Value) -> Value:
    return s.load(row, U32, LANES).ne(0).to_mask()


def _condition(s: StepBuilder) -> Value:
    return _true_lanes(s, s.register()) ^ -s.field().to(U64)


def _place(s: StepBuilder, step: Value) -> Value:
    return (step - s.dispatch["entry"]).to(U32)


def _places(s: StepBuilder) -> Value:
    """NOWHERE for a lane that is not parked."""
    parked = _get(s, THREADS) & ~_get(s, AWAKE)
    return where(parked.to_lanes(), s.load(s.wave.address + PLACES, U32, LANES), NOWHERE)


def _park(s: StepBuilder, lanes: Value, step: Value, room: Value, has_join: Value) -> None:
    place, places = _place(s, step), _places(s)
    depth = _get(s, DEPTH, U32) + places.eq(place).to_mask().eq(0).to(U32)
    _fail_if(s, has_join.eq(0), Trouble.NO_JOIN)
    _fail_if(s, depth > room, Trouble.STACK_FULL)
    _put(s, PLACES, where(lanes.to_lanes(), place, places))
    _put(s, DEPTH, depth)
    _put(s, NEXT_PLACE, minimum(_get(s, NEXT_PLACE, U32), place))
    _wake(s, s.mask & ~lanes)


_TAKEN: dict[str, Callable[[StepBuilder], Value]] = {
    "jump": lambda s: s.mask,
    "br": _condition,
    "brao": lambda s: _condition(s) | _condition(s),
    "braa": lambda s: _condition(s) & _condition(s),
    "bany": lambda s: -(_condition(s) & s.mask).ne(0).to(U64),
    "ball": lambda s: -(~_condition(s) & s.mask).eq(0).to(U64),
    "getone": lambda s: s.mask & s.mask - 1,
}


def _branch(s: StepBuilder, name: str, direction: str) -> None:
    taken = _TAKEN[name](s) & s.mask
    room, has_join, target = s.field(), s.field(), s.target()
    _fail_if(s, _get(s, PREDICATION, U32).ne(0), Trouble.PREDICATED)
    with s.when(taken.eq(0)):
        s.advance()
    if direction == "back":
        with s.when(taken.ne(s.mask), rarely=True):
            _park(s, s.mask & ~taken, s.following(), room, has_join)
        s.take_branch(target)
        return
    with s.when(taken.eq(s.mask) & (_place(s, target) <= _get(s, NEXT_PLACE, U32))):
        s.go_to(target)
    _park(s, taken, target, room, has_join)
    with s.when(taken.eq(s.mask)):
        s.go_to(s.dispatch["entry"] + _get(s, NEXT_PLACE, U32).to(U64))


def _join(s: StepBuilder) -> None:
    """The first step of an instruction with (jp). That also makes predication look at p0.x again."""
    here = _place(s, s.step)
    with s.when(_get(s, NEXT_PLACE, U32).eq(here)):
        places = _places(s)
        waking = places.eq(here)
        others = where(waking, NOWHERE, places)
        _put(s, NEXT_PLACE, s.value(f"call i32 @llvm.vector.reduce.umin({others})", U32))
        _put(s, DEPTH, _get(s, DEPTH, U32) - 1)
        _wake(s, _get(s, AWAKE) | waking.to_mask())
    with s.when(_get(s, PREDICATION, U32).ne(0), rarely=True):
        _predicate(s, _get(s, PREDICATION, U32))


def _predicate(s: StepBuilder, mode: Value) -> None:
    lanes = _true_lanes(s, s.wave.address + layout.PREDICATES)
    _put(s, PREDICATION, mode)
    _put(s, ENABLED, where(mode.eq(0), -1, where(mode.eq(1), ~lanes, lanes)))
    _refresh_mask(s)


def _choose(s: StepBuilder, relation: str) -> None:
    """For an instruction whose lanes pick descriptors: leave active those that pick one of them."""
    indexes = s.load(s.register(), U32, LANES)
    _set_mask(s, _get(s, AWAKE) & _get(s, ENABLED) & indexes.compare(relation, s.field()).to_mask())


def _start_preamble(s: StepBuilder) -> None:
    """One wave of the dispatch runs it, and the others wait for the constants that it writes."""
    target, state = s.target(), s.pointer(s.dispatch["common_image"] + layout.PREAMBLE)
    with s.when(s.value(f"load atomic i64, {state} acquire, align 8", U64).eq(_Preamble.DONE)):
        s.go_to(target)
    with s.when(s.value(f"atomicrmw umax {state}, i64 {_Preamble.RUNNING:d} seq_cst", U64).ne(_Preamble.AHEAD)):
        s.take_branch(s.step)


def _end_preamble(s: StepBuilder) -> None:
    state = s.pointer(s.dispatch["common_image"] + layout.PREAMBLE)
    s.emit(f"store atomic i64 {_Preamble.DONE:d}, {state} release, align 8")


def _barrier(s: StepBuilder) -> None:
    s.arrive()
    s.await_barrier()


def _end(s: StepBuilder) -> None:
    _fail_if(s, _get(s, DEPTH, U32).ne(0), Trouble.STILL_PARKED)
    s.end()


FAMILIES: dict[str, Callable[..., None]] = {
    "branch": _branch,
    "join": _join,
    "predicate": lambda s: _predicate(s, s.field()),
    "choose": _choose,
    "choose_all": _refresh_mask,
    "nobody": lambda s: _fail_if(s, s.mask.ne(0), Trouble.BAD_INDEX),
    "start_preamble": _start_preamble,
    "end_preamble": _end_preamble,
    "enter": lambda s: s.go_to(s.target()),
    "barrier": _barrier,
    "fence": lambda s: s.fence("seq_cst"),
    "end": _end,
    "illegal": lambda s: _fail(s, Trouble.REFUSED),
    "outside": lambda s: _fail(s, Trouble.OUTSIDE_PROGRAM),
    "hazard": lambda s: s.fail(Status.NOT_AWAITED),
}
