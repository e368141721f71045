"""The RDNA engine of one queue."""

from __future__ import annotations

import operator
import struct
from dataclasses import dataclass, fields

from baregpu.mockgpu.engine.errors import IllegalInstruction
from baregpu.mockgpu.engine.program import Program
from baregpu.mockgpu.engine.runner import GARBAGE, MAX_KERNELS, MAX_PREPARED, Plan, Runner, WaveFailure, remember
from baregpu.mockgpu.engine.state import Status
from baregpu.mockgpu.memory import AddressSpace, MemoryFault
from baregpu.mockgpu.rdna import layout
from baregpu.mockgpu.rdna.decoder import decode
from baregpu.mockgpu.rdna.fetch import Code
from baregpu.mockgpu.rdna.handlers import RDNA
from baregpu.mockgpu.rdna.instruction import Refused
from baregpu.mockgpu.rdna.launch import Launch
from baregpu.mockgpu.rdna.lowering import Settings, lower, translate
from baregpu.native.loader import address_of

_all_but_user_sgprs = operator.attrgetter(*(field.name for field in fields(Launch) if field.name != "user_sgprs"))


class _Kernel:
    def __init__(self, space: AddressSpace, address: int, settings: Settings, runner: Runner) -> None:
        self.settings = settings
        self.code = Code(settings.architecture, space, address, settings.denormal_mode)
        key = f"{settings} {self.code.digest()}"
        self.program = Program(RDNA, key, lambda: translate(self.code, settings), runner.check_running)

    def explain(self, failure: WaveFailure) -> MemoryFault | IllegalInstruction:
        if failure.label in self.code.faults:
            return self.code.faults[failure.label]
        address, fetched = self.code.entry + failure.label, self.code.instructions[failure.label]
        try:
            lower(fetched, failure.label, self.settings)
        except Refused as refusal:
            words = " ".join(f"{fetched.raw >> shift & 0xFFFFFFFF:08x}" for shift in range(0, 8 * fetched.size, 32))
            return IllegalInstruction(f"{refusal.name} [{words}]", address, refusal.reason)
        name, fault = decode(self.code.isa, fetched.raw).name, failure.fault
        if fault:
            return MemoryFault(fault.address, fault.access, fault.reason, f"{name} at {address:#x}, {failure.wave}")
        if failure.status == Status.NEVER_ARRIVED:
            return IllegalInstruction(name, address, f"{failure.wave} did not signal the barrier, and would hang")
        assert failure.status == Status.OUTSIDE_REGISTERS
        return IllegalInstruction(name, address, f"M0 points beyond the allocated registers in {failure.wave}")


@dataclass(slots=True)
class _Prepared:
    """All that a launch needs but its user SGPRs."""

    kernel: _Kernel
    plan: Plan
    scalars: bytearray
    scalars_address: int


class Engine:
    """Runs one dispatch at a time. Give each queue its own."""

    def __init__(self) -> None:
        self._runner = Runner()
        self._kernels: dict[tuple[int, Settings], _Kernel] = {}
        self._prepared: dict[tuple[object, int], _Prepared] = {}

    def run(self, launch: Launch, space: AddressSpace) -> None:
        """Run a dispatch to its end, without the GIL.

        Raises MemoryFault, IllegalInstruction, InvalidLaunch or Stopped.
        """
        key = (_all_but_user_sgprs(launch), len(launch.user_sgprs))
        prepared = self._prepared.get(key)
        if prepared is None or not prepared.kernel.code.is_current(space):
            self._runner.check_running()
            launch.check()
            plan = Plan(launch.geometry())
            if not plan.workers:
                return
            prepared = remember(self._prepared, key, self._prepare(launch, plan, space), MAX_PREPARED)
        struct.pack_into(f"{len(launch.user_sgprs)}I", prepared.scalars, 0, *launch.user_sgprs)
        try:
            self._runner.run(prepared.kernel.program, prepared.plan, prepared.scalars_address, space)
        except WaveFailure as failure:
            raise prepared.kernel.explain(failure) from None

    def stop(self) -> None:
        """From any thread: make the current `run`, and every later one, raise Stopped until `resume`."""
        self._runner.stop()

    def resume(self) -> None:
        """Accept dispatches again after `stop`."""
        self._runner.resume()

    def _prepare(self, launch: Launch, plan: Plan, space: AddressSpace) -> _Prepared:
        settings = Settings(
            architecture=launch.architecture,
            vgprs=launch.vgprs,
            user_sgprs=len(launch.user_sgprs),
            system_sgprs=(*launch.group_id_enabled, launch.group_info_enabled),
            denormal_mode=launch.float_mode >> 4 & 0xF,
            ieee_mode=launch.ieee_mode,
            dx10_clamp=launch.dx10_clamp,
        )
        key = (launch.program_address, settings)
        kernel = self._kernels.get(key)
        if kernel is None or not kernel.code.is_current(space):
            kernel = remember(self._kernels, key, _Kernel(space, *key, self._runner), MAX_KERNELS)
        scalars = bytearray(GARBAGE[: layout.SCC - layout.SGPRS].ljust(layout.COMMON_END - layout.SGPRS, b"\0"))
        struct.pack_into("Q", scalars, layout.ENTRY_ADDRESS - layout.SGPRS, launch.program_address)
        return _Prepared(kernel, plan, scalars, address_of(scalars))
