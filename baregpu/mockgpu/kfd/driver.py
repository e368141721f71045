"""amdkfd and amdgpu, loaded into a mock machine."""

from __future__ import annotations

import errno
import os
import threading
from functools import partial

from baregpu.core.errors import Error
from baregpu.core.units import CpuAddress
from baregpu.host.memory import Mapping, Registers
from baregpu.mockgpu import ioctl
from baregpu.mockgpu.amd.card import Card
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.host import MockFile, MockHost
from baregpu.mockgpu.kfd import mmap_offsets, topology
from baregpu.mockgpu.kfd.doorbells import DoorbellRegisters
from baregpu.mockgpu.kfd.gpu import KERNELS, Gpu
from baregpu.mockgpu.kfd.process import Process, ioctl_name
from baregpu.mockgpu.kfd.render import DRM_MAJOR, RenderFile
from baregpu.mockgpu.spec import Options

KFD_MAJOR = 238  # Linux picks a free one.


class KfdDriver:
    def __init__(self, host: MockHost, cards: dict[int, Card], options: Options) -> None:
        self._host = host
        has_peers = options.p2p != "off"
        self._gpus = [Gpu(index, card, place, has_peers) for index, (place, card) in enumerate(cards.items())]
        self._kernel = KERNELS[options.linux]
        for card in cards.values():
            if not self._kernel.drives(card):
                raise Error(
                    f"MOCKGPU_OPTIONS: Linux {options.linux} does not drive {card.chip.name}; choose a later one"
                )
        self._denied = options.deny
        # By pid: a forked child starts afresh, and touches nothing of its parent's, not even a lock.
        self._processes: dict[int, Process] = {}
        self._creation_locks: dict[int, threading.Lock] = {}

    def install(self) -> None:
        host = self._host
        host.add_device("/dev/kfd", self._open, permitted=self._denied != "kfd", number=(KFD_MAJOR, 0))
        for gpu in self._gpus:
            open_node = partial(RenderFile, host, gpu, self._process)
            path, number = f"/dev/dri/renderD{gpu.render_minor}", (DRM_MAJOR, gpu.render_minor)
            host.add_device(path, open_node, permitted=self._denied != "render", number=number)
        topology.publish(host, self._gpus, self._kernel, lambda gpu: self._process().memory.vram_used(gpu))
        host.unmaps.listeners.append(self._before_unmap)
        host.on_exit(self._exit_process)

    def _open(self) -> KfdFile:
        return KfdFile(self._host, self._process())

    def _process(self) -> Process:
        pid = os.getpid()
        with self._creation_locks.setdefault(pid, threading.Lock()):
            if pid not in self._processes:
                self._processes[pid] = Process(self._host, self._gpus, self._kernel)
            return self._processes[pid]

    def _before_unmap(self, address: int, size: int) -> None:
        process = self._processes.get(os.getpid())
        if process and process.memory.user_buffers:
            with process.lock:
                process.memory.forget_user_pages(address, size)

    def _exit_process(self) -> None:
        if process := self._processes.pop(os.getpid(), None):
            process.release()


class KfdFile(MockFile):
    def __init__(self, host: MockHost, process: Process) -> None:
        super().__init__(host, "kfd")
        self._process = process

    def ioctl(self, request: int, argument: ioctl.Argument) -> int:
        with self.system_call(ioctl_name(request)):
            self._own_process().ioctl(request, argument)
        return 0

    def map_pages(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        return self._own_process().map(offset, size, at)

    def map_registers(self, offset: int, size: int, at: CpuAddress | None = None) -> Registers:
        mapping = self.map(offset, size, at)
        kind, gpu_id = mmap_offsets.decode(offset)
        if kind == mmap_offsets.DOORBELL:
            return DoorbellRegisters(mapping, self._process.memory.vms[gpu_id].doorbells)
        return Registers(mapping)

    def _own_process(self) -> Process:
        if self._process.pid != os.getpid():
            raise Refusal(errno.EBADF, "the file belongs to the process that opened it (kfd_ioctl)")
        return self._process
