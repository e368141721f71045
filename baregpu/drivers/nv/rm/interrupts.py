"""Sleeping until a channel runs NON_STALL_INTERRUPT (rmapi/event.c)."""

import contextlib
from collections.abc import Callable

from baregpu.drivers.nv.rm.client import Client
from baregpu.drivers.nv.rm.files import escape
from baregpu.drivers.nv.rm.gpu import Gpu
from baregpu.drivers.nv.rm.interface import check
from baregpu.host.clock import Clock
from baregpu.host.interface import DeviceFile


class Interrupts:
    """A poll takes the event from its file, so each thread that sleeps has a file to itself."""

    def __init__(self, client: Client, gpu: Gpu, clock: Clock) -> None:
        self._client = client
        self._gpu = gpu
        self._clock = clock
        self._idle = [self._subscribe()]
        client.control(
            gpu.subdevice,
            "NV2080_CTRL_CMD_EVENT_SET_NOTIFICATION",
            event=client.abi.NV2080_NOTIFIERS_FIFO_EVENT_MTHD,
            action=client.abi.NV2080_CTRL_EVENT_SET_NOTIFICATION_ACTION_REPEAT,
        )

    def sleep(self, done: Callable[[], bool], seconds: float) -> None:
        try:
            file = self._idle.pop()
        except IndexError:
            file = self._subscribe()
        try:
            end = self._clock.now() + seconds
            while not done() and (left := end - self._clock.now()) > 0:
                file.wait_readable(left)
        finally:
            self._idle.append(file)

    def _subscribe(self) -> DeviceFile:
        client, abi = self._client, self._client.abi
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(contextlib.closing(client.open_gpu_file()))
            request = abi.nv_ioctl_alloc_os_event_t(hClient=client.client, hDevice=self._gpu.device, fd=file.fd)
            escape(file, "ALLOC_OS_EVENT", request)
            check("ALLOC_OS_EVENT", request.Status, request)
            event = abi.NV0005_ALLOC_PARAMETERS(
                hParentClient=client.client,
                hSrcResource=self._gpu.subdevice,
                hClass=abi.NV01_EVENT_OS_EVENT,
                notifyIndex=abi.NV2080_NOTIFIERS_FIFO_EVENT_MTHD
                | abi.NV01_EVENT_NONSTALL_INTR
                | abi.NV01_EVENT_WITHOUT_EVENT_DATA,
                data=file.fd,
            )
            client.alloc(self._gpu.subdevice, abi.NV01_EVENT_OS_EVENT, event)
            undo.pop_all()
        return file
