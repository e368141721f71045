"""Every family of handlers, by the first word of their names."""

from baregpu.mockgpu.engine.steps import InstructionSet, Step, StepBuilder
from baregpu.mockgpu.ir3 import alu_handlers, control, image_handlers, layout, memory

_FAMILIES = alu_handlers.FAMILIES | control.FAMILIES | memory.FAMILIES | image_handlers.FAMILIES
_ARITHMETIC = tuple(alu_handlers.ARITHMETIC)


def _emit(s: StepBuilder, handler: str) -> None:
    family, *words = handler.split()
    if family in _ARITHMETIC:
        alu_handlers.ARITHMETIC[family](s, *words)
        return
    s.mask = s.load(s.wave.address + layout.MASK)
    _FAMILIES[family](s, *words)


def _is_fusable(step: Step) -> bool:
    return step.handler.startswith(_ARITHMETIC)


# A step of 64 lanes that flush their floats has little overhead to lose, so fusing pays only in very hot loops.
IR3 = InstructionSet("mockgpu/ir3", layout.LANES, layout.WRITTEN, _emit, _is_fusable, lockstep=True, hot_samples=8192)
