"""A queue's failure, as the kernel reports it: a line in the log, and an exception event."""

import ctypes

from baregpu.autogen import kfd
from baregpu.mockgpu.amd import failures
from baregpu.mockgpu.diagnostics import BufferNames
from baregpu.mockgpu.failures import page_fault
from baregpu.mockgpu.kfd.buffers import VM_BYTES
from baregpu.mockgpu.kfd.gpu import PAGE, Gpu
from baregpu.mockgpu.memory import Access, FaultReason
from baregpu.mockgpu.worker import Worker


def explain(gpu: Gpu, processor: Worker, error: Exception, buffers: BufferNames) -> str:
    return f"amdgpu {gpu.pci_address}: {processor.name}: {failures.describe(processor, error, buffers)}"


def exception_event(gpu: Gpu, error: Exception) -> tuple[int, ctypes.Structure]:
    """The type of the events to signal, and their data."""
    if fault := page_fault(error):
        # As event_interrupt_wq_v11 has it: only the page, ReadOnly for every write, and never NoExecute.
        failure = kfd.kfd_memory_exception_failure(
            NotPresent=fault.reason is FaultReason.UNMAPPED, ReadOnly=bool(fault.access & Access.WRITE)
        )
        page = fault.address % VM_BYTES // PAGE * PAGE
        return kfd.KFD_IOC_EVENT_MEMORY, kfd.kfd_hsa_memory_exception_data(failure=failure, va=page, gpu_id=gpu.gpu_id)
    # A real queue just hangs, and this event comes only if that ends in a reset (kfd_signal_reset_event).
    return kfd.KFD_IOC_EVENT_HW_EXCEPTION, kfd.kfd_hsa_hw_exception_data(
        reset_cause=kfd.KFD_HW_EXCEPTION_GPU_HANG, memory_lost=1, gpu_id=gpu.gpu_id
    )
