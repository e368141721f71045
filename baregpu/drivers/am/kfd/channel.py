"""User-mode queues (kfd_queue.c, kfd_doorbell.c)."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from baregpu.autogen import hsa, kfd
from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import KIB, GpuAddress, align_up
from baregpu.drivers.am.aql import PACKET_BYTES
from baregpu.drivers.am.generation import Generation
from baregpu.drivers.am.kfd.events import Events
from baregpu.drivers.am.kfd.memory import KfdRegion, Memory
from baregpu.drivers.am.kfd.process import KfdError, Process
from baregpu.drivers.am.kfd.topology import Node
from baregpu.drivers.am.transport import Card, Channel
from baregpu.hcq.queue import QueueKind
from baregpu.host.memory import PAGE_BYTES, Registers

NORMAL_PRIORITY = 7
EOP_BYTES = 4 * KIB
DOORBELL_WINDOW_BYTES = align_up(8 * KIB, PAGE_BYTES)
"""KFD maps a process's doorbells on one GPU whole, or not at all."""
WRITE_POINTER, READ_POINTER = (vars(hsa.amd_queue_t)[f"{name}_dispatch_id"].offset for name in ("write", "read"))
"""Offsets in their page, where an AQL queue needs them. They are a cache line apart."""
BYTES_PER_UNIT = {
    kfd.KFD_IOC_QUEUE_TYPE_COMPUTE: 4,
    kfd.KFD_IOC_QUEUE_TYPE_COMPUTE_AQL: PACKET_BYTES,
    kfd.KFD_IOC_QUEUE_TYPE_SDMA: 1,
}
"""What each type of queue counts in its pointers."""
INVALID_PACKET = hsa.HSA_PACKET_TYPE_INVALID.to_bytes(PACKET_BYTES, "little")

# What preemption saves, from kfd_queue_ctx_save_restore_size.
RDNA_WAVES_PER_CU, CDNA_WAVES_PER_CU = 32, 40
SGPR_LDS_HWREG_BYTES_PER_CU = (16 + 64 + 4) * KIB
RDNA_STACK_BYTES_PER_WAVE, CDNA_STACK_BYTES_PER_WAVE = 12, 8
CONTROL_STACK_FIXED_BYTES = 40 + 8
DEBUGGER_BYTES_PER_WAVE = 32
DEBUGGER_ALIGNMENT = 64

RESTART = "restart the process to use this GPU again"


class SaveArea(NamedTuple):
    """Where a compute queue's waves go when it is preempted. KFD checks all three sizes."""

    control_stack_bytes: int
    state_bytes: int
    """With the control stack. Both are for one XCC."""
    mapped_bytes: int
    """With the debugger's part, for all XCCs."""


def save_area(node: Node, generation: Generation) -> SaveArea:
    """Newer kernels state the first two sizes; older ones expect this computation."""
    units = node.compute_units // node.xccs
    waves = units * (CDNA_WAVES_PER_CU if generation.cdna else RDNA_WAVES_PER_CU)
    per_wave = CDNA_STACK_BYTES_PER_WAVE if generation.cdna else RDNA_STACK_BYTES_PER_WAVE
    stack = align_up(CONTROL_STACK_FIXED_BYTES + waves * per_wave, PAGE_BYTES)
    registers = align_up(units * (generation.vgpr_bytes_per_cu + SGPR_LDS_HWREG_BYTES_PER_CU), PAGE_BYTES)
    stack = node.properties.get("ctl_stack_size") or stack
    state = node.properties.get("cwsr_size") or stack + registers
    debugger = align_up(waves * DEBUGGER_BYTES_PER_WAVE, DEBUGGER_ALIGNMENT)
    return SaveArea(stack, state, align_up((state + debugger) * node.xccs, PAGE_BYTES))


def _queue_descriptor(node: Node, card: Card, ring: GpuAddress, ring_bytes: int) -> hsa.amd_queue_t:
    """As ROCr's AqlQueue starts it. Without a queue_inactive_signal, the queue cannot ask for scratch."""
    return hsa.amd_queue_t(
        hsa_queue=hsa.hsa_queue_t(
            type=hsa.HSA_QUEUE_TYPE_SINGLE,
            features=hsa.HSA_QUEUE_FEATURE_KERNEL_DISPATCH,
            base_address=ring,
            size=ring_bytes // PACKET_BYTES,
        ),
        group_segment_aperture_base_hi=card.shared_aperture >> 32,
        private_segment_aperture_base_hi=card.private_aperture >> 32,
        max_cu_id=card.compute_units - 1,
        max_wave_id=node.properties["max_waves_per_simd"] * node.properties["simd_per_cu"] - 1,
        read_dispatch_id_field_base_byte_offset=READ_POINTER,
        queue_properties=hsa.AMD_QUEUE_PROPERTIES.encode(IS_PTR64=1),
    )


class Doorbells:
    """Those of one GPU. They can be mapped only once it has a queue."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._window: Registers | None = None

    def locate(self, mmap_offset: int) -> tuple[Registers, int]:
        offset = mmap_offset % DOORBELL_WINDOW_BYTES
        if self._window is None:
            try:
                self._window = self._process.file.map_registers(mmap_offset - offset, DOORBELL_WINDOW_BYTES)
            except OSError as error:
                raise KfdError(f"cannot map the GPU's doorbells: {error.strerror}; `sudo dmesg` may say why") from None
        return self._window, offset


class KfdChannel(Channel):
    def __init__(
        self,
        process: Process,
        memory: Memory,
        events: Events,
        doorbells: Doorbells,
        node: Node,
        card: Card,
        kind: QueueKind,
        ring_bytes: int,
    ) -> None:
        self._process = process
        self._events = events
        self._doorbells = doorbells
        self._aql = kind == "compute" and card.generation.cdna
        compute_type = kfd.KFD_IOC_QUEUE_TYPE_COMPUTE_AQL if self._aql else kfd.KFD_IOC_QUEUE_TYPE_COMPUTE
        queue_type = compute_type if kind == "compute" else kfd.KFD_IOC_QUEUE_TYPE_SDMA
        self._bytes_per_unit = BYTES_PER_UNIT[queue_type]
        with contextlib.ExitStack() as undo:

            def allocate(size: int, host: bool) -> KfdRegion:
                """KFD wants each of a queue's buffers to be a whole mapping, of exactly its size."""
                region = memory.allocate(size, host)
                undo.callback(memory.free, region)
                return region

            ring, pointers = allocate(ring_bytes, host=True), allocate(PAGE_BYTES, host=True)
            self.ring = ring.mapping().view()[:ring_bytes]
            self._pointers = Registers(pointers.mapping())
            self._read_pointer = pointers.mapping().view()[READ_POINTER:].cast("Q")
            self._request = request = kfd.kfd_ioctl_create_queue_args(
                gpu_id=node.gpu_id,
                queue_type=queue_type,
                queue_percentage=kfd.KFD_MAX_QUEUE_PERCENTAGE,
                queue_priority=NORMAL_PRIORITY,
                ring_base_address=ring.address,
                ring_size=ring_bytes,
                write_pointer_address=pointers.address + WRITE_POINTER,
                read_pointer_address=pointers.address + READ_POINTER,
            )
            if self._aql:
                self.descriptor = pointers.address
                descriptor = bytes(_queue_descriptor(node, card, ring.address, ring_bytes))
                pointers.mapping().view()[: len(descriptor)] = descriptor
            if kind == "compute":
                area = save_area(node, card.generation)
                request.eop_buffer_address = allocate(EOP_BYTES, host=False).address
                request.eop_buffer_size = align_up(EOP_BYTES, PAGE_BYTES)
                request.ctx_save_restore_address = allocate(area.mapped_bytes, host=False).address
                request.ctx_save_restore_size = area.state_bytes
                request.ctl_stack_size = area.control_stack_bytes
            self._event = events.create_queue_event()
            undo.callback(events.destroy, self._event)
            self.interrupt = self._event.interrupt
            self.start()
            undo.pop_all()

    def start(self) -> None:
        if self._aql:
            self.ring[:] = INVALID_PACKET * (len(self.ring) // PACKET_BYTES)
        self._pointers.write64(WRITE_POINTER, 0)
        self._pointers.write64(READ_POINTER, 0)
        self._process.call(kfd.AMDKFD_IOC_CREATE_QUEUE, self._request)
        try:
            self._doorbell_window, self._doorbell = self._doorbells.locate(self._request.doorbell_offset)
        except KfdError:
            self._destroy()
            raise

    def stop(self) -> None:
        """Destroying a queue preempts it: its waves are saved, and then never restored."""
        if self._events.poll_fault() is not None:
            raise DeviceUnavailable(f"KFD has stopped this process's queues for good; {RESTART}")
        try:
            self._destroy()
        except KfdError as error:
            raise DeviceUnavailable(f"a hung queue could not be stopped ({error}); {RESTART}") from None

    def publish(self, position: int) -> None:
        # The scheduler reads the pointer in memory when it maps the queue, and may have missed doorbells until then.
        units = position // self._bytes_per_unit
        self._pointers.write64(WRITE_POINTER, units)
        if not self._aql:
            self._doorbell_window.write64(self._doorbell, units)
        elif units:
            self._doorbell_window.write64(self._doorbell, units - 1)  # the index of the last packet

    def fetched(self) -> int:
        return self._read_pointer[0] * self._bytes_per_unit

    def sleep(self, done: Callable[[], bool], seconds: float) -> bool:
        self._events.sleep(self._event, done, seconds)
        return self._events.fault is not None

    def _destroy(self) -> None:
        request = kfd.kfd_ioctl_destroy_queue_args(queue_id=self._request.queue_id)
        self._process.call(kfd.AMDKFD_IOC_DESTROY_QUEUE, request)
