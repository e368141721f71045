"""A graph on several devices, compiled and recorded."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from baregpu.compiler.graph.overwrite import overwriting
from baregpu.compiler.graph.placement import Placed, separated
from baregpu.compiler.graph.plan import plan_and_slots
from baregpu.compiler.index import Var
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device
from baregpu.hcq.queue import Submission
from baregpu.tensor.program import SYMBOL_BYTES, Storage, _load


class JointProgram:
    def __init__(
        self,
        devices: Sequence[Device],
        leaves: Sequence[Placed],
        outputs: Sequence[Placed],
        symbols: Sequence[Var] = (),
        donated: Collection[Placed] = (),
        targets: Mapping[int, int] | None = None,
    ) -> None:
        """Keeps the graph's structure, and none of its buffers. Call `record` before `run`."""
        new = separated(leaves, outputs, len(devices))
        self.plan, slots = plan_and_slots(
            [new[leaf] for leaf in leaves], [new[output] for output in outputs], [new[leaf] for leaf in donated]
        )
        if targets:
            self.plan = overwriting(self.plan, len(leaves), targets)
        self.devices = devices
        self.symbols = symbols
        self.input_count = len(leaves)
        self.results = sorted({slot for slot in self.plan.outputs if slot >= len(leaves)})
        self._homes = {slots[each]: devices[device] for (device, _), each in new.items() if each in slots}

    def record(self, fixed: Mapping[int, Buffer]) -> None:
        self._fixed = dict(fixed)

    def run(self, inputs: Sequence[Storage], symbols: Sequence[int] = ()) -> tuple[dict[int, Storage], Submission]:
        plan = self.plan
        for storage in inputs:
            storage.check_writer()
        slots = dict(enumerate(storage.buffer for storage in inputs)) | self._fixed
        for slot in range(self.input_count, len(plan.sizes)):
            slots[slot] = self._homes[slot].alloc(plan.sizes[slot], name="tensor")
        values = dict(zip(self.symbols, symbols, strict=True))
        for step in plan.steps:
            device = self._homes[step.writes]
            if step.kernel is None:
                slots[step.writes].write(
                    np.frombuffer(slots[step.reads[0]][: plan.sizes[step.writes]].read(), np.uint8)
                )
                continue
            kernel, image = _load(step.kernel, device)
            commands = device.commands()
            args = [slots[slot] for slot in (step.writes, *step.reads)]
            late = [commands.parameter(SYMBOL_BYTES) for _ in step.symbols]
            commands.dispatch(kernel, [*args, *late], image.grid, image.block)
            device.submit(commands, [values[symbol] for symbol in step.symbols]).wait()
        submission = self.devices[0].submit(self.devices[0].commands())
        return {slot: Storage(slots[slot], submission) for slot in self.results}, submission
