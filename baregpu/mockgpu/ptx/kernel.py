"""A kernel's translation. With it in the disk cache, the PTX is parsed only to explain a failure."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable

import msgpack

from baregpu.mockgpu.engine.errors import IllegalInstruction, InvalidLaunch
from baregpu.mockgpu.engine.program import Listing, Program
from baregpu.mockgpu.engine.runner import WaveFailure
from baregpu.mockgpu.engine.state import Status
from baregpu.mockgpu.memory import MemoryFault
from baregpu.mockgpu.ptx.allocation import allocate
from baregpu.mockgpu.ptx.flow import arrange
from baregpu.mockgpu.ptx.handlers import PTX
from baregpu.mockgpu.ptx.inlining import Body
from baregpu.mockgpu.ptx.lowering import Lowering
from baregpu.mockgpu.ptx.operands import Label
from baregpu.mockgpu.ptx.parser import MAX_QUOTED, Module
from baregpu.mockgpu.ptx.provisions import Needs
from baregpu.native.cache import cached, source_digest

MAX_STATE_BYTES = 4 << 20  # Of a warp: 32,768 registers of 32 bits that cannot share their places
REASONS = {
    Status.OUTSIDE_REGISTERS: "reads beyond the parameters",
    Status.NEVER_ARRIVED: "has lanes that wait for each other at different instructions",
}

_module_of = functools.lru_cache(maxsize=4)(Module)


class Translation:
    def __init__(self, ptx: str, name: str, reserved_shared_bytes: int) -> None:
        body = Body(_module_of(ptx), name, reserved_shared_bytes)
        lowering = Lowering(body)
        self.instructions, self.refusals = body.instructions, lowering.refusals
        entries = {one.index for each in body.instructions for one in each.operands if isinstance(one, Label)}
        state_bytes = allocate(lowering.assembler.registers, sorted(entries))
        if state_bytes > MAX_STATE_BYTES:
            raise InvalidLaunch(f"the registers of {name} need more than {MAX_STATE_BYTES} bytes for each warp")
        self.needs = Needs(state_bytes, body.parameter_bytes, body.local_bytes, False, body.variables, {})
        self.listing: Listing = arrange(body.instructions, lowering.steps)


class Kernel:
    def __init__(self, ptx: str, name: str, reserved_shared_bytes: int, check: Callable[[], None]) -> None:
        self._name = name
        self._translate = functools.partial(Translation, ptx, name, reserved_shared_bytes)
        translate = functools.cache(self._translate)
        key = f"{_digest(ptx)} {reserved_shared_bytes} {name!r}"
        needs = cached("ptx", f"{source_digest(PTX.package)} {key}", lambda: msgpack.packb(translate().needs))
        self.needs = Needs(*msgpack.unpackb(needs))
        self.program = Program(PTX, key, lambda: translate().listing, check)

    def explain(self, failure: WaveFailure) -> MemoryFault | IllegalInstruction:
        translation = self._translate()
        instruction = translation.instructions[failure.label]
        opcode, place = instruction.opcode[:MAX_QUOTED], f"line {instruction.line} of the PTX of {self._name}"
        if fault := failure.fault:
            return MemoryFault(fault.address, fault.access, fault.reason, f"{opcode} at {place}, {failure.wave}")
        reason = translation.refusals.get(failure.label) or f"{failure.wave} {REASONS[failure.status]}"
        return IllegalInstruction(opcode, instruction.line, reason, place)


@functools.lru_cache(maxsize=4)
def _digest(ptx: str) -> str:
    return hashlib.sha256(ptx.encode(errors="surrogatepass")).hexdigest()
