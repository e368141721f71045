"""A queue's failure, in words."""

import traceback

from baregpu.mockgpu.amd.packets import IllegalPacket
from baregpu.mockgpu.amd.pm4 import Pm4Processor
from baregpu.mockgpu.diagnostics import BufferNames
from baregpu.mockgpu.memory import FaultReason, MemoryFault
from baregpu.mockgpu.rdna import IllegalInstruction, InvalidLaunch
from baregpu.mockgpu.worker import Worker


def describe(processor: Worker, error: Exception, buffers: BufferNames) -> str:
    parts = [str(error)]
    if not isinstance(error, MemoryFault | IllegalPacket | IllegalInstruction | InvalidLaunch):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        parts = [f"the mock itself failed: {error!r} at {frame.filename}:{frame.lineno}"]
    if fault := page_fault(error):
        parts.append(buffers.describe(fault.address))
    if isinstance(processor, Pm4Processor) and (program := processor.running_program) is not None:
        parts.append(f"in the kernel at {program:#x} {buffers.describe(program)}".rstrip())
    parts += getattr(error, "__notes__", ())
    return ", ".join(filter(None, parts))


def page_fault(error: Exception) -> MemoryFault | None:
    if isinstance(error, MemoryFault) and error.reason in (FaultReason.UNMAPPED, FaultReason.PERMISSION):
        return error
    return None
