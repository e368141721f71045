"""nvidia.ko and nvidia-uvm.ko, loaded into a mock machine. The rest is imported when a node is first opened."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from baregpu.host.interface import DeviceFile
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.nv.card import Card
from baregpu.mockgpu.nvrm import procfs
from baregpu.mockgpu.nvrm.gpu import Gpu, probe
from baregpu.mockgpu.spec import Options

if TYPE_CHECKING:
    from baregpu.mockgpu.nvrm.process import Process

MAJOR, CONTROL_MINOR = 195, 255  # nv-chardev-numbers.h
UVM_MAJOR = 235  # Linux picks a free one.


class NvidiaDriver:
    def __init__(self, host: MockHost, cards: Mapping[int, Card], options: Options) -> None:
        self._host = host
        self._options = options
        self._gpus = probe(cards, options)
        # By pid: a forked child starts afresh, and touches nothing of its parent's, not even a lock.
        self._processes: dict[int, Process] = {}
        self._creation_locks: dict[int, threading.Lock] = {}

    def install(self) -> None:
        host, denied = self._host, self._options.deny
        open_node, number = partial(self._open_node, None), (MAJOR, CONTROL_MINOR)
        host.add_device("/dev/nvidiactl", open_node, permitted=denied != "nvidiactl", number=number)
        for gpu in self._gpus:
            if not gpu.hidden:
                open_node, number = partial(self._open_node, gpu), (MAJOR, gpu.minor)
                host.add_device(f"/dev/nvidia{gpu.minor}", open_node, permitted=denied != "nvidia", number=number)
        if self._options.uvm == "loaded":
            host.add_device("/dev/nvidia-uvm", self._open_uvm, permitted=denied != "uvm", number=(UVM_MAJOR, 0))
        procfs.publish(host, self._gpus, self._options)
        host.unmaps.listeners.append(self._before_unmap)
        host.on_exit(self._exit_process)

    def _open_node(self, gpu: Gpu | None) -> DeviceFile:
        from baregpu.mockgpu.nvrm.escapes import NvidiaFile

        return NvidiaFile(self._process(), gpu)

    def _open_uvm(self) -> DeviceFile:
        from baregpu.mockgpu.nvrm.uvm import UvmFile

        return UvmFile(self._process())

    def _process(self) -> Process:
        from baregpu.mockgpu.nvrm.process import Process

        pid = os.getpid()
        with self._creation_locks.setdefault(pid, threading.Lock()):
            if pid not in self._processes:
                self._processes[pid] = Process(self._host, self._gpus, self._options)
            return self._processes[pid]

    def _before_unmap(self, address: int, size: int) -> None:
        if process := self._processes.get(os.getpid()):
            process.forget_user_pages(address, size)

    def _exit_process(self) -> None:
        if process := self._processes.pop(os.getpid(), None):
            process.release()
