"""All that KFD keeps for one process, and its table of ioctls (kfd_process.c, kfd_chardev.c)."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from baregpu.autogen import kfd
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import GIB, CpuAddress
from baregpu.host.memory import Mapping
from baregpu.mockgpu import ioctl
from baregpu.mockgpu.amd.card import clock_counter
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.kfd import mmap_offsets
from baregpu.mockgpu.kfd.buffers import Vm
from baregpu.mockgpu.kfd.events import Events
from baregpu.mockgpu.kfd.gpu import Gpu, Kernel
from baregpu.mockgpu.kfd.memory import Memory
from baregpu.mockgpu.kfd.queues import Queues
from baregpu.mockgpu.kfd.render import GPUVM_BASE, GPUVM_END, RenderFile

# kfd_init_apertures_v9
LDS_APERTURE = 1 << 48
SCRATCH_APERTURE = 2 << 48
APERTURE_BYTES = 4 * GIB
TILE_MODES, MACRO_TILE_MODES = 32, 16  # amdgpu_gfx_config

_IOCTLS = {
    name.removeprefix("AMDKFD_IOC_"): value for name, value in vars(kfd).items() if name.startswith("AMDKFD_IOC_")
}
_IOCTL_NAMES = {ioctl.number(request): name for name, request in _IOCTLS.items()}


def ioctl_name(request: int) -> str:
    """KFD goes by the number alone, so that a struct can grow."""
    return _IOCTL_NAMES.get(ioctl.number(request), f"ioctl {request:#x}")


class Process:
    """It lives until the process ends, however often /dev/kfd is opened and closed."""

    def __init__(self, host: MockHost, gpus: Sequence[Gpu], kernel: Kernel) -> None:
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.user = host.new_caller()
        self.memory = memory = Memory(gpus, self.user)
        self._host = host
        self._kernel = kernel
        self._events = events = Events(kernel, memory, self.user)
        self._queues = queues = Queues(host, kernel, memory, events)
        self._runtime_enabled = False
        self._handlers: dict[str, tuple[type[ctypes.Structure], Callable[[Any], None]]] = {
            "GET_VERSION": (kfd.kfd_ioctl_get_version_args, self._get_version),
            "GET_CLOCK_COUNTERS": (kfd.kfd_ioctl_get_clock_counters_args, self._get_clock_counters),
            "GET_PROCESS_APERTURES": (kfd.kfd_ioctl_get_process_apertures_args, self._get_apertures),
            "GET_PROCESS_APERTURES_NEW": (kfd.kfd_ioctl_get_process_apertures_new_args, self._get_apertures_new),
            "ACQUIRE_VM": (kfd.kfd_ioctl_acquire_vm_args, self._acquire_vm),
            "SET_MEMORY_POLICY": (kfd.kfd_ioctl_set_memory_policy_args, self._set_memory_policy),
            "SET_SCRATCH_BACKING_VA": (kfd.kfd_ioctl_set_scratch_backing_va_args, self._set_scratch_backing),
            "SET_TRAP_HANDLER": (kfd.kfd_ioctl_set_trap_handler_args, self._set_trap_handler),
            "SET_XNACK_MODE": (kfd.kfd_ioctl_set_xnack_mode_args, self._set_xnack_mode),
            "GET_TILE_CONFIG": (kfd.kfd_ioctl_get_tile_config_args, self._get_tile_config),
            "AVAILABLE_MEMORY": (kfd.kfd_ioctl_get_available_memory_args, memory.available_memory),
            "ALLOC_MEMORY_OF_GPU": (kfd.kfd_ioctl_alloc_memory_of_gpu_args, memory.allocate),
            "FREE_MEMORY_OF_GPU": (kfd.kfd_ioctl_free_memory_of_gpu_args, memory.free),
            "MAP_MEMORY_TO_GPU": (kfd.kfd_ioctl_map_memory_to_gpu_args, memory.map),
            "UNMAP_MEMORY_FROM_GPU": (kfd.kfd_ioctl_unmap_memory_from_gpu_args, memory.unmap),
            "CREATE_QUEUE": (kfd.kfd_ioctl_create_queue_args, queues.create),
            "UPDATE_QUEUE": (kfd.kfd_ioctl_update_queue_args, queues.update),
            "DESTROY_QUEUE": (kfd.kfd_ioctl_destroy_queue_args, queues.destroy),
            "SET_CU_MASK": (kfd.kfd_ioctl_set_cu_mask_args, queues.set_cu_mask),
            "CREATE_EVENT": (kfd.kfd_ioctl_create_event_args, events.create),
            "DESTROY_EVENT": (kfd.kfd_ioctl_destroy_event_args, events.destroy),
            "SET_EVENT": (kfd.kfd_ioctl_set_event_args, events.set),
            "RESET_EVENT": (kfd.kfd_ioctl_reset_event_args, events.reset),
            "WAIT_EVENTS": (kfd.kfd_ioctl_wait_events_args, events.wait),
        }
        if kernel.has_runtime_enable:
            self._handlers["RUNTIME_ENABLE"] = kfd.kfd_ioctl_runtime_enable_args, self._runtime_enable

    def ioctl(self, request: int, argument: ioctl.Argument) -> None:
        name = ioctl_name(request)
        if name not in self._handlers:
            raise Refusal(errno.ENOTTY, f"Linux {self._kernel.release} lacks this ioctl, or the mock does not model it")
        layout, handler = self._handlers[name]
        lock = contextlib.nullcontext() if name == "WAIT_EVENTS" else self.lock
        with ioctl.kernel_copy(request, argument, layout, _IOCTLS[name]) as args, lock:
            handler(args)

    def map(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        """mmap on /dev/kfd."""
        kind, gpu_id = mmap_offsets.decode(offset)
        with self.lock:
            if kind == mmap_offsets.EVENTS:
                return self._events.map_page(size, at)
            if gpu_id not in self.memory.gpus:
                raise Refusal(errno.ENODEV, f"the offset {offset:#x} names no GPU (kfd_mmap)")
            if kind == mmap_offsets.RESERVED_MEMORY:
                raise Refusal(errno.EINVAL, "only an APU has reserved memory to map (kfd_mmap)")
            vm = self.memory.vm(gpu_id)
            pages = vm.doorbells.pages if kind == mmap_offsets.DOORBELL else vm.mmio_page
            if size != pages.size:
                reason = f"exactly {pages.size} bytes must be mapped, not {size} (kfd_doorbell_mmap, kfd_mmio_mmap)"
                raise Refusal(errno.EINVAL, reason)
            return pages.map_for_cpu(size, at)

    def release(self) -> None:
        with self.lock:
            self._queues.release()
            self._events.release()
            self.memory.release()
            self.user.close()

    def _get_version(self, args: kfd.kfd_ioctl_get_version_args) -> None:
        args.major_version, args.minor_version = kfd.KFD_IOCTL_MAJOR_VERSION, self._kernel.abi_minor

    def _get_clock_counters(self, args: kfd.kfd_ioctl_get_clock_counters_args) -> None:
        args.gpu_clock_counter = clock_counter() if args.gpu_id in self.memory.gpus else 0
        args.cpu_clock_counter = time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
        args.system_clock_counter = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        args.system_clock_freq = 1_000_000_000

    def _apertures(self) -> list[kfd.kfd_process_device_apertures]:
        return [
            kfd.kfd_process_device_apertures(
                gpu_id=gpu_id,
                lds_base=LDS_APERTURE,
                lds_limit=LDS_APERTURE + APERTURE_BYTES - 1,
                scratch_base=SCRATCH_APERTURE,
                scratch_limit=SCRATCH_APERTURE + APERTURE_BYTES - 1,
                gpuvm_base=GPUVM_BASE,
                gpuvm_limit=GPUVM_END - 1,
            )
            for gpu_id in self.memory.gpus
        ]

    def _get_apertures(self, args: kfd.kfd_ioctl_get_process_apertures_args) -> None:
        apertures = self._apertures()[: kfd.NUM_OF_SUPPORTED_GPUS]
        args.process_apertures[: len(apertures)] = apertures
        args.num_of_nodes = len(apertures)

    def _get_apertures_new(self, args: kfd.kfd_ioctl_get_process_apertures_new_args) -> None:
        apertures = self._apertures()
        if args.num_of_nodes > len(apertures) + 1:
            reason = f"{args.num_of_nodes} nodes are more than the topology has (kfd_ioctl_get_process_apertures_new)"
            raise Refusal(errno.EINVAL, reason)
        if args.num_of_nodes:
            apertures = apertures[: args.num_of_nodes]
            self.user.write(args.kfd_process_device_apertures_ptr, b"".join(map(bytes, apertures)))
        args.num_of_nodes = len(apertures)

    def _acquire_vm(self, args: kfd.kfd_ioctl_acquire_vm_args) -> None:
        gpu, file = self.memory.gpu(args.gpu_id), self._host.find_file(args.drm_fd)
        if not isinstance(file, RenderFile) or file.gpu is not gpu:
            raise Refusal(errno.EINVAL, f"{args.drm_fd} is not this GPU's open render node (kfd_ioctl_acquire_vm)")
        if args.gpu_id not in self.memory.vms:
            self.memory.vms[args.gpu_id] = Vm(gpu, file)
        elif self.memory.vms[args.gpu_id].render_file is not file:
            raise Refusal(errno.EBUSY, "the process already has a VM from another file (kfd_ioctl_acquire_vm)")

    def _set_memory_policy(self, args: kfd.kfd_ioctl_set_memory_policy_args) -> None:
        if max(args.default_policy, args.alternate_policy) > kfd.KFD_IOC_CACHE_POLICY_NONCOHERENT:
            raise Refusal(errno.EINVAL, "unknown cache policy (kfd_ioctl_set_memory_policy)")
        self.memory.vm(args.gpu_id, errno.ESRCH)

    def _set_scratch_backing(self, args: kfd.kfd_ioctl_set_scratch_backing_va_args) -> None:
        """gfx11 takes its scratch address from COMPUTE_DISPATCH_SCRATCH_BASE instead."""
        self.memory.vm(args.gpu_id)

    def _set_trap_handler(self, args: kfd.kfd_ioctl_set_trap_handler_args) -> None:
        """The handler never runs: a trap fails the queue."""
        self.memory.vm(args.gpu_id, errno.ESRCH)

    def _set_xnack_mode(self, args: kfd.kfd_ioctl_set_xnack_mode_args) -> None:
        if args.xnack_enabled >= 0 and len(self._queues):
            raise Refusal(errno.EBUSY, "the process has queues (kfd_ioctl_set_xnack_mode)")
        if args.xnack_enabled > 0:
            raise Refusal(errno.EPERM, "this GPU cannot retry faults (kfd_process_xnack_mode)")
        args.xnack_enabled = 0

    def _get_tile_config(self, args: kfd.kfd_ioctl_get_tile_config_args) -> None:
        """From gfx9 on the tables are empty. The mock has no images, so GB_ADDR_CONFIG is zero too."""
        self.memory.gpu(args.gpu_id)
        args.gb_addr_config = args.num_banks = args.num_ranks = 0
        args.num_tile_configs = min(args.num_tile_configs, TILE_MODES)
        args.num_macro_tile_configs = min(args.num_macro_tile_configs, MACRO_TILE_MODES)
        self.user.write(args.tile_config_ptr, bytes(args.num_tile_configs * WORD_BYTES))
        self.user.write(args.macro_tile_config_ptr, bytes(args.num_macro_tile_configs * WORD_BYTES))

    def _runtime_enable(self, args: kfd.kfd_ioctl_runtime_enable_args) -> None:
        enable = bool(args.mode_mask & kfd.KFD_RUNTIME_ENABLE_MODE_ENABLE_MASK)
        if enable and self._runtime_enabled:
            raise Refusal(errno.EBUSY, "the runtime is already enabled (runtime_enable)")
        if enable and len(self._queues):
            raise Refusal(errno.EEXIST, "the process already has queues (runtime_enable)")
        self._runtime_enabled = enable
