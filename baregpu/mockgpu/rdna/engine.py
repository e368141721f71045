"""The AMD engine of one queue."""

from __future__ import annotations

import operator
import struct
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from baregpu.mockgpu.engine.runner import MAX_KERNELS, MAX_PREPARED, Observer, Plan, Runner, WaveFailure, remember
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.rdna.kernel import Kernel
from baregpu.mockgpu.rdna.launch import Launch
from baregpu.mockgpu.rdna.registers import Settings
from baregpu.native.loader import address_of

if TYPE_CHECKING:
    from baregpu.mockgpu.sanitizer.shadow import Checks

_all_but_user_sgprs = operator.attrgetter(*(field.name for field in fields(Launch) if field.name != "user_sgprs"))


@dataclass(slots=True)
class _Prepared:
    """All that a launch needs but its user SGPRs."""

    kernel: Kernel
    plans: list[Plan]  # More than one if workgroups at the grid's edges are smaller
    scalars: bytearray
    scalars_address: int


class Engine:
    """Runs one dispatch at a time. Give each queue its own."""

    def __init__(self, seed: int | None = None) -> None:
        self._runner = Runner(seed)
        self._kernels: dict[tuple[int, Settings], Kernel] = {}
        self._prepared: dict[tuple[object, int, bool], _Prepared] = {}

    def run(self, launch: Launch, space: AddressSpace, checks: Checks | None = None) -> None:
        """Run a dispatch to its end, without the GIL.

        Raises MemoryFault, IllegalInstruction, InvalidLaunch, Stopped or, with `checks`, Finding.
        """
        key = (_all_but_user_sgprs(launch), len(launch.user_sgprs), checks is None)
        prepared = self._prepared.get(key)
        if prepared is None or not prepared.kernel.is_current(space):
            self._runner.check_running()
            launch.check()
            plans = [Plan(part.geometry()) for part in launch.parts()]
            if not plans:
                return
            prepared = remember(self._prepared, key, self._prepare(launch, plans, space, bool(checks)), MAX_PREPARED)
        struct.pack_into(f"{len(launch.user_sgprs)}I", prepared.scalars, 0, *launch.user_sgprs)
        if checks is None:
            self._run(prepared, space)
            return
        from baregpu.mockgpu.sanitizer.watch import watching

        kernel, name = prepared.kernel, f"at {launch.program_address:#x}"

        def describe(label: int) -> str:
            instruction, address = kernel.describe(label)
            return f"{instruction} at {address:#x} (entry{address - kernel.address:+#x})"

        with watching(checks, space, name, kernel, describe, launch.grid) as observer:
            self._run(prepared, space, observer)

    def stop(self) -> None:
        """From any thread: make the current `run`, and every later one, raise Stopped until `resume`."""
        self._runner.stop()

    def resume(self) -> None:
        """Accept dispatches again after `stop`."""
        self._runner.resume()

    def _run(self, prepared: _Prepared, space: AddressSpace, observer: Observer | None = None) -> None:
        try:
            for plan in prepared.plans:
                self._runner.run(prepared.kernel, plan, prepared.scalars_address, space, observer)
        except WaveFailure as failure:
            raise prepared.kernel.explain(failure) from None

    def _prepare(self, launch: Launch, plans: list[Plan], space: AddressSpace, checked: bool) -> _Prepared:
        key = (launch.program_address, launch.settings(sanitize=checked))
        kernel = self._kernels.get(key)
        if kernel is None or not kernel.is_current(space):
            kernel = remember(self._kernels, key, Kernel(space, *key, self._runner.check_running), MAX_KERNELS)
        scalars = kernel.common_image()
        return _Prepared(kernel, plans, scalars, address_of(scalars))
