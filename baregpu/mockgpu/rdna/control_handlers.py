"""Emits the code of the handlers that lower_control.py names."""

import time
from collections.abc import Callable

from baregpu.mockgpu.engine.ir import BIT, U32, U64, Type, Value
from baregpu.mockgpu.engine.state import Status
from baregpu.mockgpu.engine.steps import StepBuilder
from baregpu.mockgpu.rdna import layout
from baregpu.mockgpu.rdna.alu_handlers import read_scalar, scalar_operand
from baregpu.mockgpu.rdna.targets import find_step

REAL_TIME_TICK_NS = 10
APERTURE_SHIFT = 48


def _nanoseconds(s: StepBuilder) -> Value:
    """On the clock that the mock's timestamps use. So the shader seems to run at 1 GHz."""
    timespec = s.worker.at("data")
    s.call(s.load(s.wave.address + layout.CLOCK_GETTIME), time.CLOCK_MONOTONIC, timespec)
    return s.load(timespec, volatile=True) * 10**9 + s.load(timespec + 8, volatile=True)


SOURCES: dict[str, Callable[[StepBuilder], Value]] = {
    "cycles": _nanoseconds,
    "cycles_high": lambda s: _nanoseconds(s) >> 32,
    "short_cycles": lambda s: _nanoseconds(s) & 0xFFFFF,
    "real_time": lambda s: _nanoseconds(s).divmod(s.constant(REAL_TIME_TICK_NS))[0],
    "apertures": lambda s: (
        s.dispatch["private_window"] >> APERTURE_SHIFT | s.dispatch["shared_window"] >> APERTURE_SHIFT << 16
    ),
}


def _special(s: StepBuilder, source: str, bits: str) -> None:
    value = SOURCES[source](s) >> s.field() & s.field(U64)
    s.store(s.register(), value.to(Type("u", int(bits))))


def _in_kernel(s: StepBuilder) -> Value:
    """The address whose distance from the kernel's entry is the next field."""
    return s.load(s.wave.address + layout.ENTRY_ADDRESS) + s.field(U64)


def _jump_to(s: StepBuilder) -> None:
    target = find_step(s, scalar_operand(s, 64) & -layout.WORD, s.field().to(U64))
    return_address = _in_kernel(s)
    s.store(s.register(), return_address)
    s.take_branch(target)


def _set_mode(s: StepBuilder) -> None:
    """Go on with the next instruction, as it is translated for the new mode."""
    value = scalar_operand(s, 32) << s.field()
    with s.when((value & s.field()).ne(0), rarely=True):
        s.fail(Status.ILLEGAL)
    mode = value & s.field() | s.field()
    s.take_branch(find_step(s, _in_kernel(s), mode.to(U64)))


def _set_index(s: StepBuilder) -> None:
    index, kept, sides, m0 = scalar_operand(s, 32), s.field(), s.field(), s.register()
    s.store(m0, s.load(m0, U32) & kept | sides | index & 0xFF)


def _barrier(s: StepBuilder, *halves: str) -> None:
    if "is_first" in halves:
        s.store(s.wave.address + layout.SCC, s.worker["arrived"].eq(0).to(U32))
    if "arrive" in halves:
        s.arrive()
    if "wait" in halves:
        s.await_barrier()


def _branch(s: StepBuilder, test: str, bits: str) -> None:
    s.branch(read_scalar(s, s.register(), int(bits)).compare("eq" if test == "zero" else "ne", 0))


FAMILIES: dict[str, Callable[..., None]] = {
    "branch": _branch,
    "jump": lambda s: s.branch(s.constant(1, BIT)),
    "jump_to": _jump_to,
    "set_mode": _set_mode,
    "set_index": _set_index,
    "special": _special,
    "fence": StepBuilder.fence,
    "barrier": _barrier,
    "end": StepBuilder.end,
    "illegal": lambda s: s.fail(Status.ILLEGAL),
}
