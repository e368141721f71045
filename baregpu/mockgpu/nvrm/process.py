"""All that the driver keeps for one process, which has the cards to itself."""

from __future__ import annotations

import ctypes
import errno
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from baregpu.autogen import nv_abi, nv_status
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.host import MockFile, MockHost
from baregpu.mockgpu.nvrm.gpu import Gpu
from baregpu.mockgpu.nvrm.status import Failed
from baregpu.mockgpu.spec import Options

if TYPE_CHECKING:
    from baregpu.mockgpu.nvrm.channels import GpuChannel
    from baregpu.mockgpu.nvrm.events import Event, OsEvent
    from baregpu.mockgpu.nvrm.memory import UserPages
    from baregpu.mockgpu.nvrm.objects import Client

FIRST_CLIENT_HANDLE = 0xC1D00000  # RS_CLIENT_HANDLE_BASE


class Adapter:
    """What changes about a GPU. Channels' threads read `channels` and `events`, so these are replaced whole."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.card = gpu.card
        self.instance: int | None = None
        """RM numbers the GPUs in the order in which they are first opened."""
        self.open_nodes = 0
        self.vram_used = 0
        self.bar1_used = 0
        self.channels: dict[int, GpuChannel] = {}
        self.events: tuple[Event, ...] = ()
        self.unseen_doorbells = False
        """The doorbell is mapped as plain memory, in which a store tells nobody."""

    @property
    def attached(self) -> bool:
        return self.gpu.hidden or self.open_nodes > 0


class Process:
    def __init__(self, host: MockHost, gpus: Sequence[Gpu], options: Options) -> None:
        self.pid = os.getpid()
        self.host = host
        self.options = options
        self.lock = threading.RLock()
        self.user = host.new_caller()
        # A release that we have no bindings of gets the ABI of the branch before it.
        major = int(options.nvidia.partition(".")[0])
        self.abi = nv_abi.select(max(branch for branch in nv_abi.BRANCHES if branch <= max(major, nv_abi.BRANCHES[0])))
        self.sandboxed = options.container == "gvisor"
        self.adapters = {gpu: Adapter(gpu) for gpu in gpus}
        self.clients: dict[int, Client] = {}
        self.client_handles = itertools.count(FIRST_CLIENT_HANDLE)
        self.os_events: dict[tuple[int, int], OsEvent] = {}
        """By client and descriptor."""
        self.files: list[DriverFile] = []
        self.user_pages: set[UserPages] = set()
        self.system_memory_used = 0
        for adapter in self.adapters.values():
            if adapter.gpu.hidden:
                self.number(adapter)

    def number(self, adapter: Adapter) -> None:
        if adapter.instance is None:
            adapter.instance = sum(other.instance is not None for other in self.adapters.values())

    def client(self, handle: int) -> Client:
        if handle not in self.clients:
            raise Failed(nv_status.NV_ERR_INVALID_CLIENT, f"no client has the handle {handle:#x} (rs_server.c)")
        return self.clients[handle]

    def read(self, address: int, size: int) -> bytes:
        with _bad_pointer_as_status():
            return self.user.read(address, size)

    def write(self, address: int, data: bytes) -> None:
        with _bad_pointer_as_status():
            self.user.write(address, data)

    @contextmanager
    def parameters(self, address: int, layout: Any) -> Iterator[Any]:
        """A copy of the caller's struct or array, which goes back if all goes well."""
        copy = layout.from_buffer_copy(self.read(address, ctypes.sizeof(layout)))
        yield copy
        self.write(address, bytes(copy))

    def forget_user_pages(self, address: int, size: int) -> None:
        """The process is about to unmap a range."""
        for pages in self.user_pages.copy():
            if pages.address < address + size and address < pages.address + pages.size:
                with self.lock:
                    pages.revoke()

    def release(self) -> None:
        with self.lock:
            for file in self.files[::-1]:
                file.close()
            self.user.close()


class DriverFile(MockFile):
    """A file of either module. As in Linux, it lives on after close(2) while another file refers to it."""

    def __init__(self, process: Process, name: str) -> None:
        super().__init__(process.host, name)
        self.process = process
        self.held: DriverFile | None = None
        self._references = 1
        process.files.append(self)

    def hold(self, other: DriverFile) -> None:
        self.held = other
        other._references += 1

    def release(self) -> None:
        """The last reference is gone."""

    def close(self) -> None:
        was_open = self.fd >= 0
        super().close()
        if was_open and self.process.pid == os.getpid():
            with self.process.lock:
                self.process.files.remove(self)
                self._put()

    def own_process(self) -> Process:
        if self.process.pid != os.getpid():
            raise Refusal(errno.EBADF, "the mock does not model a file that was inherited through fork")
        return self.process

    def _put(self) -> None:
        self._references -= 1
        if not self._references:
            self.release()
            if self.held:
                self.held._put()


@contextmanager
def _bad_pointer_as_status() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Failed(nv_status.NV_ERR_INVALID_ADDRESS, f"{refusal} (os_memcpy_from_user)") from None
