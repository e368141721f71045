"""A queue's failure, in words."""

from baregpu.mockgpu.amd.packets import IllegalPacket
from baregpu.mockgpu.amd.pm4 import Pm4Processor
from baregpu.mockgpu.diagnostics import BufferNames
from baregpu.mockgpu.failures import describe_failure
from baregpu.mockgpu.worker import Worker


def describe(processor: Worker, error: Exception, buffers: BufferNames) -> str:
    program = processor.running_program if isinstance(processor, Pm4Processor) else None
    return describe_failure(error, IllegalPacket, program, buffers)
