"""KGSL, loaded into a mock machine: /dev/kgsl-3d0 and its table of ioctls (kgsl_ioctl.c, adreno_ioctl.c)."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import threading
from collections.abc import Callable
from typing import Any

from baregpu.autogen import kgsl
from baregpu.core.units import CpuAddress
from baregpu.host.memory import Mapping
from baregpu.mockgpu import ioctl
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.host import MockFile, MockHost
from baregpu.mockgpu.kgsl import memstore, sysfs
from baregpu.mockgpu.kgsl.board import Board, build_board
from baregpu.mockgpu.kgsl.process import Process
from baregpu.mockgpu.kgsl.properties import Properties
from baregpu.mockgpu.spec import Options

KGSL_MAJOR = 237  # Linux picks a free one.
SLEEPING = ("GPU_COMMAND", "DEVICE_WAITTIMESTAMP_CTXTID", "DRAWCTXT_DESTROY")

_IOCTLS = {name.removeprefix("IOCTL_KGSL_"): value for name, value in vars(kgsl).items() if name.startswith("IOCTL_")}
_IOCTL_NAMES = {ioctl.number(request): name for name, request in _IOCTLS.items()}


class KgslDriver:
    def __init__(self, host: MockHost, place: int, options: Options) -> None:
        self._host, self._place = host, place
        self._board = build_board(options)
        self._permitted = options.deny != "kgsl"
        # By pid: a forked child starts afresh, and touches nothing of its parent's, not even a lock.
        self._processes: dict[int, Process] = {}
        self._creation_locks: dict[int, threading.Lock] = {}

    def install(self) -> None:
        self._host.add_device("/dev/kgsl-3d0", self._open, permitted=self._permitted, number=(KGSL_MAJOR, 0))
        sysfs.publish(self._host, self._board, self._allocated_bytes)
        self._host.unmaps.listeners.append(self._before_unmap)
        self._host.on_exit(self._exit_process)

    def _open(self) -> KgslFile:
        pid = os.getpid()
        with self._creation_locks.setdefault(pid, threading.Lock()):
            if pid not in self._processes:
                self._processes[pid] = Process(self._host, self._board, self._place)
        return KgslFile(self._host, self._board, self._processes[pid])

    def _allocated_bytes(self) -> int:
        process = self._processes.get(os.getpid())
        if not process:
            return 0
        process.settle()
        return process.objects.allocated_bytes

    def _before_unmap(self, address: int, size: int) -> None:
        if process := self._processes.get(os.getpid()):
            process.mappings.unmapping(address, size)

    def _exit_process(self) -> None:
        if process := self._processes.pop(os.getpid(), None):
            process.exit()


class KgslFile(MockFile):
    def __init__(self, host: MockHost, board: Board, process: Process) -> None:
        super().__init__(host, "kgsl")
        self._process = process
        memory, submission = process.memory, process.open(self)
        properties = Properties(board, submission, process.user)
        self._handlers: dict[str, tuple[type[ctypes.Structure], Callable[[Any], None]]] = {
            "DEVICE_GETPROPERTY": (kgsl.kgsl_device_getproperty, properties.get),
            "SETPROPERTY": (kgsl.kgsl_device_getproperty, properties.set),
            "PERFCOUNTER_GET": (kgsl.kgsl_perfcounter_get, properties.get_counter),
            "PERFCOUNTER_PUT": (kgsl.kgsl_perfcounter_put, properties.put_counter),
            "PERFCOUNTER_READ": (kgsl.kgsl_perfcounter_read, properties.read_counters),
            "DRAWCTXT_CREATE": (kgsl.kgsl_drawctxt_create, submission.create),
            "DRAWCTXT_DESTROY": (kgsl.kgsl_drawctxt_destroy, submission.destroy),
            "GPU_COMMAND": (kgsl.kgsl_gpu_command, submission.gpu_command),
            "DEVICE_WAITTIMESTAMP_CTXTID": (kgsl.kgsl_device_waittimestamp_ctxtid, submission.wait),
            "CMDSTREAM_READTIMESTAMP_CTXTID": (kgsl.kgsl_cmdstream_readtimestamp_ctxtid, submission.read_timestamp),
            "CMDSTREAM_FREEMEMONTIMESTAMP_CTXTID": (
                kgsl.kgsl_cmdstream_freememontimestamp_ctxtid,
                submission.free_on_timestamp,
            ),
            "GPUOBJ_ALLOC": (kgsl.kgsl_gpuobj_alloc, memory.gpuobj_alloc),
            "GPUOBJ_IMPORT": (kgsl.kgsl_gpuobj_import, memory.gpuobj_import),
            "GPUOBJ_INFO": (kgsl.kgsl_gpuobj_info, memory.gpuobj_info),
            "GPUOBJ_SET_INFO": (kgsl.kgsl_gpuobj_set_info, memory.gpuobj_set_info),
            "GPUOBJ_SYNC": (kgsl.kgsl_gpuobj_sync, memory.gpuobj_sync),
            "GPUOBJ_FREE": (kgsl.kgsl_gpuobj_free, submission.gpuobj_free),
            "GPUMEM_ALLOC": (kgsl.kgsl_gpumem_alloc, memory.gpumem_alloc),
            "GPUMEM_ALLOC_ID": (kgsl.kgsl_gpumem_alloc_id, memory.gpumem_alloc_id),
            "GPUMEM_GET_INFO": (kgsl.kgsl_gpumem_get_info, memory.gpumem_get_info),
            "GPUMEM_SYNC_CACHE": (kgsl.kgsl_gpumem_sync_cache, memory.gpumem_sync_cache),
            "GPUMEM_SYNC_CACHE_BULK": (kgsl.kgsl_gpumem_sync_cache_bulk, memory.gpumem_sync_cache_bulk),
            "GPUMEM_FREE_ID": (kgsl.kgsl_gpumem_free_id, memory.gpumem_free_id),
            "MAP_USER_MEM": (kgsl.kgsl_map_user_mem, memory.map_user_mem),
            "SHAREDMEM_FLUSH_CACHE": (kgsl.kgsl_sharedmem_free, memory.sharedmem_flush_cache),
            "SHAREDMEM_FREE": (kgsl.kgsl_sharedmem_free, memory.sharedmem_free),
        }

    def ioctl(self, request: int, argument: ioctl.Argument) -> int:
        """KGSL goes by the number alone, and copies the argument back only on success."""
        name = _IOCTL_NAMES.get(ioctl.number(request), f"ioctl {request:#x}")
        with self.system_call(name):
            process = self._own_process()
            if name not in self._handlers:
                raise Refusal(errno.ENOTTY, "Linux 4.9 lacks this ioctl, or the mock does not model it")
            layout, handler = self._handlers[name]
            lock = contextlib.nullcontext() if name in SLEEPING else process.lock
            with (
                ioctl.kernel_copy(request, argument, layout, request & _IOCTLS[name], after_failure=False) as args,
                lock,
            ):
                handler(args)
        return 0

    def map_pages(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        process = self._own_process()
        if offset == memstore.ADDRESS:
            raise Refusal(errno.EPERM, "the memstore can be mapped only to read (kgsl_mmap_memstore)")
        with process.lock:
            return process.mappings.map(self, offset, size, at)

    def map_read_only(self, offset: int, size: int, at: CpuAddress | None = None) -> Mapping:
        if offset != memstore.ADDRESS:
            return self.map(offset, size, at)
        with self.system_call("mmap"):
            if size != memstore.BYTES:
                raise Refusal(errno.EINVAL, f"the memstore has {memstore.BYTES} bytes, not {size} (kgsl_mmap_memstore)")
            return self._own_process().dispatcher.memstore.pages.map_for_cpu(size, at)

    def close(self) -> None:
        was_open = self.fd in self.host.open_files
        super().close()
        if was_open and self._process.pid == os.getpid():
            self._process.close(self)

    def _own_process(self) -> Process:
        if self._process.pid != os.getpid():
            raise Refusal(errno.EBADF, "KGSL would let a forked child act for its parent; the mock does not model that")
        self._process.settle()
        return self._process
