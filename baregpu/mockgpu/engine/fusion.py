"""The second tier: a run of arithmetic steps in a hot loop becomes one handler.

The same emitters write it, but their fields are now constants and all lanes are active, so LLVM
keeps values in host registers from step to step. The original steps stay, for jumps into the run.
"""

from collections.abc import Iterable, Iterator, Sequence

from baregpu.mockgpu.engine.ir import U32, U64, Type, Value
from baregpu.mockgpu.engine.steps import InstructionSet, Step, StepBuilder, step_bytes

MIN_RUN = 3
MAX_RUN = 128  # LLVM's time grows faster than a block's length


def fusable_runs(isa: InstructionSet, steps: Iterable[tuple[int, Step]]) -> Iterator[tuple[int, list[Step]]]:
    """From consecutive steps with their offsets, each run with the offset of its first step."""
    runs: list[tuple[int, list[Step]]] = []
    is_open = False
    for offset, step in steps:
        if not isa.is_fusable(step):
            is_open = False
        elif is_open and len(runs[-1][1]) < MAX_RUN:
            runs[-1][1].append(step)
        else:
            runs.append((offset, [step]))
            is_open = True
    return (run for run in runs if len(run[1]) >= MIN_RUN)


def fused_ir(isa: InstructionSet, steps: Sequence[Step]) -> str:
    builder = _FusedBuilder(isa)
    with builder.when(builder.mask.ne(-1), rarely=True):
        builder.run(steps[:1])
    builder.mask = builder.mask.like(-1)
    builder.run(steps)
    return builder.function("handler")


class _FusedBuilder(StepBuilder):
    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(isa, 0)
        self._isa = isa
        self._fields: Iterator[int] = iter(())
        self._step_end = ""

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._fields, self._step_end = iter(step.fields), self.new_name()
            self._isa.emit(self, step.handler)
            self.place(self._step_end)
        self.go_to(self.step + sum(step_bytes(len(step.fields)) for step in steps))

    def field(self, element: Type = U32) -> Value:
        return self.constant(sum(next(self._fields) << shift for shift in range(0, element.bits, 32)), element)

    def advance(self) -> None:
        self.jump(self._step_end)

    def pointer(self, address: Value) -> str:
        """As offsets from one pointer, registers can be told apart by LLVM's alias analysis."""
        wave = self.arguments[0]
        return "ptr " + self.value(f"getelementptr i8, {super().pointer(wave)}, {address - wave}", U64).name
