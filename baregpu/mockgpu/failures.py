"""A command processor's failure, in words."""

import traceback

from baregpu.mockgpu.diagnostics import BufferNames
from baregpu.mockgpu.engine.errors import IllegalInstruction, InvalidLaunch
from baregpu.mockgpu.memory import FaultReason, MemoryFault


def describe_failure(error: Exception, refusal: type[Exception], program: int | None, buffers: BufferNames) -> str:
    """`refusal` is what that processor raises for a bad packet, and `program` the address of the running kernel."""
    parts = [str(error)]
    if not isinstance(error, (MemoryFault, IllegalInstruction, InvalidLaunch, refusal)):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        parts = [f"the mock itself failed: {error!r} at {frame.filename}:{frame.lineno}"]
    if fault := page_fault(error):
        parts.append(buffers.describe(fault.address))
    if program is not None:
        parts.append(f"in the kernel at {program:#x} {buffers.describe(program)}".rstrip())
    parts += getattr(error, "__notes__", ())
    return ", ".join(filter(None, parts))


def page_fault(error: Exception) -> MemoryFault | None:
    if isinstance(error, MemoryFault) and error.reason in (FaultReason.UNMAPPED, FaultReason.PERMISSION):
        return error
    return None
