"""The queue ioctls (kfd_chardev.c, kfd_queue.c, kfd_device_queue_manager.c)."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import itertools
from dataclasses import dataclass
from functools import partial

from baregpu.autogen import kfd
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import align_up
from baregpu.mockgpu.amd.aql import AqlProcessor
from baregpu.mockgpu.amd.packets import IllegalPacket
from baregpu.mockgpu.amd.pm4 import Pm4Processor
from baregpu.mockgpu.amd.processor import Processor, Ring, Wiring
from baregpu.mockgpu.amd.sdma import SdmaProcessor
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.kfd import faults, mmap_offsets
from baregpu.mockgpu.kfd.buffers import Buffer, Vm
from baregpu.mockgpu.kfd.doorbells import DOORBELL_BYTES, AqlDoorbell, QueueDoorbell
from baregpu.mockgpu.kfd.events import Events
from baregpu.mockgpu.kfd.gpu import EOP_BUFFER_BYTES, PAGE, SDMA_QUEUES_PER_ENGINE, Kernel
from baregpu.mockgpu.kfd.memory import USERPTR, Memory
from baregpu.mockgpu.memory import MemoryFault
from baregpu.mockgpu.rdna import IllegalInstruction

ENOTSUPP = 524  # Internal to the kernel, yet KFD returns it.
RING_ALIGNMENT = 256  # The queue descriptor drops the low bits of the address.
PERCENTAGE_MASK = 0xFF
TARGET_XCC_SHIFT = 8  # Above the percentage
CU_MASK_GRANULE = 32

# Doorbell slots (allocate_doorbell, amdgpu_doorbell.h). The mock gives compute queues those below SDMA's.
SDMA_FIRST_SLOT = 0x100
SDMA_SLOTS_PER_ENGINE = 10
SDMA_MIRROR_SLOTS = 512

_OLDER_TYPES = (
    kfd.KFD_IOC_QUEUE_TYPE_COMPUTE,
    kfd.KFD_IOC_QUEUE_TYPE_COMPUTE_AQL,
    kfd.KFD_IOC_QUEUE_TYPE_SDMA,
    kfd.KFD_IOC_QUEUE_TYPE_SDMA_XGMI,
)

RingArguments = kfd.kfd_ioctl_create_queue_args | kfd.kfd_ioctl_update_queue_args


@dataclass(slots=True)
class _Queue:
    vm: Vm
    slot: int
    processor: Processor
    ring: Buffer
    other_buffers: list[Buffer]


class Queues:
    """One process's queues. Callers hold the process's lock, except for a queue that fails."""

    def __init__(self, host: MockHost, kernel: Kernel, memory: Memory, events: Events) -> None:
        self._host = host
        self._kernel = kernel
        self._memory = memory
        self._events = events
        self._queues: dict[int, _Queue] = {}

    def __len__(self) -> int:
        return len(self._queues)

    def create(self, args: kfd.kfd_ioctl_create_queue_args) -> None:
        _check_ring_arguments(args)
        self._check_type(args.queue_type)
        aql = args.queue_type == kfd.KFD_IOC_QUEUE_TYPE_COMPUTE_AQL
        compute = aql or args.queue_type == kfd.KFD_IOC_QUEUE_TYPE_COMPUTE
        vm = self._memory.vm(args.gpu_id, errno.ESRCH)
        write_pointer = vm.queue_buffer("the write pointer", args.write_pointer_address, PAGE)
        buffers = [write_pointer, vm.queue_buffer("the read pointer", args.read_pointer_address, PAGE)]
        ring_bytes = align_up(args.ring_size, PAGE) if self._kernel.rounds_ring_size_up else args.ring_size
        ring = vm.queue_buffer("the ring", args.ring_base_address, ring_bytes)
        if compute:
            buffers += _compute_buffers(vm, args)
        has_mes = not vm.gpu.card.cdna  # Only MES needs the write pointer in the GART (init_user_queue).
        if has_mes and write_pointer.owner is not vm:
            raise Refusal(errno.EINVAL, "the write pointer was allocated on another GPU (init_user_queue)")
        if has_mes and write_pointer.kind == USERPTR:
            raise Refusal(errno.EPERM, "the write pointer must be pinned, and a user pointer cannot be (amdgpu_bo_pin)")
        slot = _compute_slot(vm) if compute else _sdma_slot(vm, args)

        queue_id = next(number for number in itertools.count() if number not in self._queues)
        doorbell = (
            AqlDoorbell(vm.doorbells, slot)
            if aql
            else QueueDoorbell(vm.doorbells, slot, vm.space, args.write_pointer_address)
        )
        wiring = Wiring(
            name=f"{'compute' if compute else 'SDMA'} queue {queue_id}",
            card=vm.gpu.card,
            space=vm.space,
            fabric=self._host.fabric,
            doorbell=doorbell,
            read_pointer_address=args.read_pointer_address,
            interrupt=self._events.interrupt,
            on_failure=partial(self._fail, vm, slot, args.ctx_save_restore_address),
        )
        processor = _processor(wiring, args)
        self._queues[queue_id] = _Queue(vm, slot, processor, ring, buffers)
        vm.queue_buffers += [ring, *buffers]
        vm.doorbells.listeners[slot] = processor
        if vm.evicted:
            processor.stop()
        processor.set_ring(_ring(args))
        processor.start()
        args.queue_id = queue_id
        args.doorbell_offset = mmap_offsets.encode(mmap_offsets.DOORBELL, args.gpu_id) | slot * DOORBELL_BYTES

    def update(self, args: kfd.kfd_ioctl_update_queue_args) -> None:
        _check_ring_arguments(args)
        queue = self._find(args.queue_id, errno.EFAULT)
        if args.ring_base_address:
            ring = queue.vm.queue_buffer("the ring", args.ring_base_address, args.ring_size, errno.EFAULT)
            queue.vm.queue_buffers.remove(queue.ring)
            queue.vm.queue_buffers.append(ring)
            queue.ring = ring
        queue.processor.set_ring(_ring(args))

    def destroy(self, args: kfd.kfd_ioctl_destroy_queue_args) -> None:
        queue = self._find(args.queue_id, errno.EINVAL)
        queue.processor.stop()
        queue.processor.join()
        del self._queues[args.queue_id], queue.vm.doorbells.listeners[queue.slot]
        for buffer in (queue.ring, *queue.other_buffers):
            queue.vm.queue_buffers.remove(buffer)

    def set_cu_mask(self, args: kfd.kfd_ioctl_set_cu_mask_args) -> None:
        """Checked and then ignored: it changes only how fast a real GPU is."""
        if not args.num_cu_mask or args.num_cu_mask % CU_MASK_GRANULE:
            raise Refusal(errno.EINVAL, f"a mask of {args.num_cu_mask} bits is not whole words (kfd_ioctl_set_cu_mask)")
        self._find(args.queue_id, errno.EFAULT)

    def release(self) -> None:
        for queue_id in list(self._queues):
            self.destroy(kfd.kfd_ioctl_destroy_queue_args(queue_id=queue_id))

    def _find(self, queue_id: int, code: int) -> _Queue:
        if queue_id not in self._queues:
            raise Refusal(code, f"no queue has the id {queue_id} (get_queue_by_qid)")
        return self._queues[queue_id]

    def _check_type(self, kind: int) -> None:
        by_engine = kind == kfd.KFD_IOC_QUEUE_TYPE_SDMA_BY_ENG_ID and self._kernel.has_sdma_engine_choice
        if kind not in _OLDER_TYPES and not by_engine:
            raise Refusal(ENOTSUPP, f"unknown queue type {kind} (set_queue_properties_from_user)")

    def _fail(self, vm: Vm, slot: int, save_area: int, error: Exception) -> None:
        """On the queue's thread. A runtime that listens hears of a bad packet or instruction, and keeps its GPU."""
        processor = vm.doorbells.listeners[slot]
        self._host.log.add(faults.explain(vm.gpu, processor, error, self._host.buffers))
        heard = False
        if isinstance(processor, AqlProcessor) and (exception := _queue_exception(error)):
            with contextlib.suppress(MemoryFault):
                heard = processor.report_inactive(exception)
            with contextlib.suppress(MemoryFault, Refusal):
                heard |= self._send_exception(vm, save_area, exception)
        if not heard:
            self._evict(vm, error)

    def _send_exception(self, vm: Vm, save_area: int, exception: int) -> bool:
        """To the signal and the event that the save area's header names (kfd_send_exception_to_runtime)."""
        layout = kfd.kfd_context_save_area_header
        header = layout.from_buffer_copy(vm.space.read(save_area, ctypes.sizeof(layout)))
        if header.err_payload_addr:
            vm.space.atomic("or", header.err_payload_addr, 8, 1 << exception - 1)
            self._events.set(kfd.kfd_ioctl_set_event_args(event_id=header.err_event_id))
        return bool(header.err_payload_addr)

    def _evict(self, vm: Vm, error: Exception) -> None:
        """Stop the process's queues on this GPU for good (kfd_dqm_evict_pasid), then tell it."""
        vm.evicted = True
        for processor in vm.doorbells.listeners.copy().values():
            processor.stop()
        self._events.report(*faults.exception_event(vm.gpu, error))


def _processor(wiring: Wiring, args: kfd.kfd_ioctl_create_queue_args) -> Processor:
    has_eop_buffer = bool(args.eop_buffer_address)
    if args.queue_type == kfd.KFD_IOC_QUEUE_TYPE_COMPUTE_AQL:
        return AqlProcessor(wiring, has_eop_buffer=has_eop_buffer, write_index_address=args.write_pointer_address)
    if args.queue_type != kfd.KFD_IOC_QUEUE_TYPE_COMPUTE:
        return SdmaProcessor(wiring, indirect_enabled=False)
    # A PM4 queue runs on one XCC (pm4_target_xcc_in_xcp in kfd_mqd_manager_v9.c).
    xcc = args.queue_percentage >> TARGET_XCC_SHIFT & PERCENTAGE_MASK if wiring.card.xccs > 1 else 0
    if xcc >= wiring.card.xccs:
        raise Refusal(errno.EINVAL, f"the mock does not model a PM4 queue for XCC {xcc}, which this GPU lacks")
    return Pm4Processor(wiring, has_eop_buffer=has_eop_buffer, xccs=(xcc,))


def _queue_exception(error: Exception) -> int | None:
    if isinstance(error, IllegalInstruction):
        return kfd.EC_QUEUE_WAVE_ILLEGAL_INSTRUCTION
    return error.exception if isinstance(error, IllegalPacket) else None


def _check_ring_arguments(args: RingArguments) -> None:
    source = "set_queue_properties_from_user"
    if args.queue_percentage & PERCENTAGE_MASK > kfd.KFD_MAX_QUEUE_PERCENTAGE:
        raise Refusal(errno.EINVAL, f"the queue percentage exceeds {kfd.KFD_MAX_QUEUE_PERCENTAGE} ({source})")
    if args.queue_priority > kfd.KFD_MAX_QUEUE_PRIORITY:
        raise Refusal(errno.EINVAL, f"the queue priority exceeds {kfd.KFD_MAX_QUEUE_PRIORITY} ({source})")
    if args.ring_size.bit_count() > 1:
        raise Refusal(errno.EINVAL, f"the ring size {args.ring_size} is not a power of two ({source})")
    args.ring_size = max(args.ring_size, kfd.KFD_MIN_QUEUE_RING_SIZE)


def _ring(args: RingArguments) -> Ring | None:
    """None for a queue that is not active (QUEUE_IS_ACTIVE in kfd_priv.h)."""
    if not args.ring_base_address or not args.queue_percentage & PERCENTAGE_MASK:
        return None
    return Ring(args.ring_base_address - args.ring_base_address % RING_ALIGNMENT, args.ring_size // WORD_BYTES)


def _compute_buffers(vm: Vm, args: kfd.kfd_ioctl_create_queue_args) -> list[Buffer]:
    gpu, source, buffers = vm.gpu, "kfd_queue_acquire_buffers", []
    if args.eop_buffer_address:
        if args.eop_buffer_size < EOP_BUFFER_BYTES:
            raise Refusal(errno.EINVAL, f"the EOP buffer needs {EOP_BUFFER_BYTES} bytes ({source})")
        buffers.append(vm.queue_buffer("the EOP buffer", args.eop_buffer_address, align_up(args.eop_buffer_size, PAGE)))
    if args.ctl_stack_size != gpu.control_stack_bytes:
        reason = f"ctl_stack_size is {args.ctl_stack_size}, but must be {gpu.control_stack_bytes} ({source})"
        raise Refusal(errno.EINVAL, reason)
    if args.ctx_save_restore_size < gpu.wave_save_bytes:
        reason = f"ctx_save_restore_size is {args.ctx_save_restore_size}, below {gpu.wave_save_bytes} ({source})"
        raise Refusal(errno.EINVAL, reason)
    total = align_up((args.ctx_save_restore_size + gpu.debugger_bytes) * gpu.card.xccs, PAGE)
    what = "the wave-save area, with the debugger's" + (f", for {gpu.card.xccs} XCCs," if gpu.card.xccs > 1 else "")
    return [*buffers, vm.queue_buffer(what, args.ctx_save_restore_address, total)]


def _compute_slot(vm: Vm) -> int:
    for slot in range(SDMA_FIRST_SLOT):
        if slot not in vm.doorbells.listeners:
            return slot
    raise Refusal(errno.EBUSY, f"the mock has {SDMA_FIRST_SLOT} compute doorbells, and all are taken")


def _sdma_slot(vm: Vm, args: kfd.kfd_ioctl_create_queue_args) -> int:
    card = vm.gpu.card
    engines, every_engine = range(card.sdma_engines), range(card.sdma_engines + card.xgmi_sdma_engines)
    if args.queue_type == kfd.KFD_IOC_QUEUE_TYPE_SDMA_XGMI:
        engines = every_engine[card.sdma_engines :]
        if not engines:
            raise Refusal(errno.ENOMEM, "this GPU has no XGMI copy engine (allocate_sdma_queue)")
    elif args.queue_type == kfd.KFD_IOC_QUEUE_TYPE_SDMA_BY_ENG_ID:
        if args.sdma_engine_id not in every_engine:
            raise Refusal(errno.EINVAL, f"there is no SDMA engine {args.sdma_engine_id} (kfd_ioctl_create_queue)")
        engines = range(args.sdma_engine_id, args.sdma_engine_id + 1)
    for queue, engine in itertools.product(range(vm.gpu.reserved_sdma_queues, SDMA_QUEUES_PER_ENGINE), engines):
        slot = SDMA_FIRST_SLOT + engine * SDMA_SLOTS_PER_ENGINE + queue % 2 * SDMA_MIRROR_SLOTS + queue // 2
        if slot not in vm.doorbells.listeners:
            return slot
    raise Refusal(errno.ENOMEM, "no SDMA queue is left (allocate_sdma_queue)")
