"""The whole command processor: dispatches, and what the kernel driver's ring does around a submission."""

from __future__ import annotations

import struct
from collections.abc import Callable

from baregpu.autogen import a6xx
from baregpu.autogen import adreno_pm4 as pm4
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.adreno.data import DataProcessor
from baregpu.mockgpu.adreno.dispatch import GLOBAL_SIZES, GROUP_COUNTS, Triple, block_size, decode_launch
from baregpu.mockgpu.adreno.loads import LoadedState
from baregpu.mockgpu.adreno.packets import Fields, IllegalPacket, Words
from baregpu.mockgpu.adreno.processor import at_least
from baregpu.mockgpu.diagnostics import BufferNames
from baregpu.mockgpu.fabric import Fabric
from baregpu.mockgpu.failures import describe_failure
from baregpu.mockgpu.ir3.engine import Engine
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.sanitizer.caches import Flush

GRID = struct.Struct("<3I")
_KERNEL_MARKERS = (pm4.RM6_IB1LIST_START, pm4.RM6_IB1LIST_END)


class CommandProcessor(DataProcessor):
    def __init__(self, name: str, on_failure: Callable[[Exception], None], space: AddressSpace, fabric: Fabric) -> None:
        super().__init__(name, on_failure, space, fabric)
        self._engine = Engine(seed=fabric.options.seed)
        self._state = LoadedState(self.fetches)
        self._marker: int | None = None
        self.register_hooks[a6xx.SP_UPDATE_CNTL.offset] = lambda value: self._state.update(value)
        self.handlers |= {
            pm4.CP_SET_MARKER.opcode: ((pm4.CP_SET_MARKER.words,), self._set_marker),
            pm4.CP_LOAD_STATE6.opcode: (at_least(pm4.CP_LOAD_STATE6.words), self._load_state),
            pm4.CP_LOAD_STATE6_FRAG.opcode: (at_least(pm4.CP_LOAD_STATE6.words), self._load_state),
            pm4.CP_EXEC_CS.opcode: ((pm4.CP_EXEC_CS.words,), self._exec_cs),
            pm4.CP_EXEC_CS_INDIRECT.opcode: ((pm4.CP_EXEC_CS_INDIRECT.words,), self._exec_cs_indirect),
            pm4.CP_RUN_OPENCL.opcode: ((1,), self._run_opencl),
        }

    def stop(self) -> None:
        super().stop()
        self._engine.stop()

    def begin_submission(self, *, invalidate: bool) -> None:
        self.registers.clear()
        self._state = LoadedState(self.fetches)
        self._marker = self.predicate = self.running_program = None
        self.fetches.bypassed()
        if invalidate:
            self.invalidate()

    def end_submission(self, address: int, timestamp: int) -> None:
        self.flush_and_store(Flush.WRITE_BACK_L2, address, WORD_BYTES, timestamp)

    def _set_marker(self, words: Words) -> None:
        packet = Fields(pm4.CP_SET_MARKER, words)
        if not packet["MARKER_MODE"]:  # Otherwise it is about power collapse.
            if packet["MODE"] in _KERNEL_MARKERS:
                raise IllegalPacket("only the kernel driver may set this marker (adreno_pm4.xml)")
            self._marker = packet["MODE"]

    def _load_state(self, words: Words) -> None:
        self._state.load(words, self.payload_address)

    def _exec_cs(self, words: Words) -> None:
        _, x, y, z = words
        self._dispatch((x, y, z))

    def _exec_cs_indirect(self, words: Words) -> None:
        packet = Fields(pm4.CP_EXEC_CS_INDIRECT, words)
        grid = GRID.unpack(self.space.read(packet.aligned("ADDR", WORD_BYTES, "it reads words"), GRID.size))
        for register, groups, threads in zip(GLOBAL_SIZES, grid, block_size(packet), strict=True):
            self.registers[register.offset] = groups * threads
        if all(grid):
            self._dispatch(grid)

    def _run_opencl(self, words: Words) -> None:
        x, y, z = map(self.registers.value, GROUP_COUNTS)
        self._dispatch((x, y, z))

    def _dispatch(self, grid: Triple) -> None:
        if self._marker != pm4.RM6_COMPUTE:
            raise IllegalPacket(
                "no CP_SET_MARKER has chosen RM6_COMPUTE, by which preemption saves state (tu_dispatch)"
            )
        if not all(grid):
            raise IllegalPacket("the mock does not model an empty grid, which Mesa never sends (tu_dispatch)")
        launch = decode_launch(grid, self.registers, self._state, self.space)
        pointers, self._state.constant_sources = self._state.constant_sources, []
        self.running_program = launch.program_address
        self.run_kernel(self._engine.run, launch, pointers)
        self.running_program = None


def describe(processor: CommandProcessor, error: Exception, buffers: BufferNames) -> str:
    """A failure in words, with its buffer, its kernel and its packet."""
    return describe_failure(error, IllegalPacket, processor.running_program, buffers)
