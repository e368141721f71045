"""User-mode queues (kfd_queue.c, kfd_doorbell.c)."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from baregpu.autogen import kfd
from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import KIB, align_up
from baregpu.drivers.am.generation import Generation
from baregpu.drivers.am.kfd.events import Events
from baregpu.drivers.am.kfd.memory import KfdRegion, Memory
from baregpu.drivers.am.kfd.process import KfdError, Process
from baregpu.drivers.am.kfd.topology import Node
from baregpu.drivers.am.transport import Channel
from baregpu.hcq.queue import QueueKind
from baregpu.host.memory import PAGE_BYTES, Registers

NORMAL_PRIORITY = 7
EOP_BYTES = 4 * KIB
DOORBELL_WINDOW_BYTES = align_up(8 * KIB, PAGE_BYTES)
"""KFD maps a process's doorbells on one GPU whole, or not at all."""
WRITE_POINTER = 0
READ_POINTER = 64
"""Offsets in their page, a cache line apart."""

# What preemption saves, from kfd_queue_ctx_save_restore_size.
WAVES_PER_CU = 32
SGPR_LDS_HWREG_BYTES_PER_CU = (16 + 64 + 4) * KIB
CONTROL_STACK_BYTES_PER_WAVE = 12
CONTROL_STACK_FIXED_BYTES = 40 + 8
DEBUGGER_BYTES_PER_WAVE = 32
DEBUGGER_ALIGNMENT = 64

RESTART = "restart the process to use this GPU again"


class SaveArea(NamedTuple):
    """Where a compute queue's waves go when it is preempted. KFD checks all three sizes."""

    control_stack_bytes: int
    state_bytes: int
    """With the control stack."""
    mapped_bytes: int
    """With the debugger's part."""


def save_area(node: Node, generation: Generation) -> SaveArea:
    """Newer kernels state the first two sizes; older ones expect this computation."""
    waves = node.compute_units * WAVES_PER_CU
    stack = align_up(CONTROL_STACK_FIXED_BYTES + waves * CONTROL_STACK_BYTES_PER_WAVE, PAGE_BYTES)
    registers = align_up(node.compute_units * (generation.vgpr_bytes_per_cu + SGPR_LDS_HWREG_BYTES_PER_CU), PAGE_BYTES)
    stack = node.properties.get("ctl_stack_size") or stack
    state = node.properties.get("cwsr_size") or stack + registers
    debugger = align_up(waves * DEBUGGER_BYTES_PER_WAVE, DEBUGGER_ALIGNMENT)
    return SaveArea(stack, state, align_up(state + debugger, PAGE_BYTES))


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
        gpu_id: int,
        kind: QueueKind,
        ring_bytes: int,
        area: SaveArea,
    ) -> None:
        self._process = process
        self._events = events
        self._doorbells = doorbells
        # PM4 queues count words, and SDMA queues bytes.
        self._bytes_per_unit = 4 if kind == "compute" else 1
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
                gpu_id=gpu_id,
                queue_type=kfd.KFD_IOC_QUEUE_TYPE_COMPUTE if kind == "compute" else kfd.KFD_IOC_QUEUE_TYPE_SDMA,
                queue_percentage=kfd.KFD_MAX_QUEUE_PERCENTAGE,
                queue_priority=NORMAL_PRIORITY,
                ring_base_address=ring.address,
                ring_size=ring_bytes,
                write_pointer_address=pointers.address + WRITE_POINTER,
                read_pointer_address=pointers.address + READ_POINTER,
            )
            if kind == "compute":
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
        self._doorbell_window.write64(self._doorbell, units)

    def fetched(self) -> int:
        return self._read_pointer[0]

    def sleep(self, done: Callable[[], bool], seconds: float) -> bool:
        self._events.sleep(self._event, done, seconds)
        return self._events.fault is not None

    def _destroy(self) -> None:
        request = kfd.kfd_ioctl_destroy_queue_args(queue_id=self._request.queue_id)
        self._process.call(kfd.AMDKFD_IOC_DESTROY_QUEUE, request)
