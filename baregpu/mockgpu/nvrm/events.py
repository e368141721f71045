"""Events, which make a file readable for poll(2) (event.c, event_notification.c, nv_post_event)."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.nvrm import engines
from baregpu.mockgpu.nvrm.objects import Resource, Site, Subdevice, control
from baregpu.mockgpu.nvrm.process import Adapter
from baregpu.mockgpu.nvrm.status import Failed, not_modelled

INDEX_MASK = 0xFFFF  # NV0005_NOTIFY_INDEX_INDEX
KERNEL_POINTER = 0xFFFF888000000000
TIMER_NOTIFIER = 11
NOTIFIER_COUNT = 198
DISABLE = rm.NV2080_CTRL_EVENT_SET_NOTIFICATION_ACTION_DISABLE
SINGLE = rm.NV2080_CTRL_EVENT_SET_NOTIFICATION_ACTION_SINGLE
REPEAT = rm.NV2080_CTRL_EVENT_SET_NOTIFICATION_ACTION_REPEAT


class Mailbox:
    """A file's events. One with data keeps it readable until it is fetched; the others wake a single poll."""

    def __init__(self) -> None:
        self._queued: deque[rm.NvUnixEvent] = deque()
        self._dataless = False
        self.listener: Callable[[], None] | None = None
        # A bare lock as a semaphore: Ctrl-C inside a Condition's wait can leave that broken.
        self._alarm = threading.Lock()

    def post(self, data: rm.NvUnixEvent | None) -> None:
        if data is None:
            self._dataless = True
        else:
            self._queued.append(data)
        with contextlib.suppress(RuntimeError):  # Nobody has waited since the last one.
            self._alarm.release()
        if self.listener:
            self.listener()

    def poll(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (self._dataless or self._queued):
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._alarm.acquire(timeout=min(left, threading.TIMEOUT_MAX))
        self._dataless = False
        return True

    def fetch(self) -> tuple[rm.NvUnixEvent, bool]:
        """The oldest event, and whether there are more."""
        if not self._queued:
            raise Failed(nv.NV_ERR_OPERATING_SYSTEM, "no event with data is waiting (get_os_event_data)")
        return self._queued.popleft(), bool(self._queued)


@dataclass(eq=False, slots=True)
class OsEvent:
    mailbox: Mailbox
    """That of the file which took NV_ESC_ALLOC_OS_EVENT, whatever descriptor the call named."""
    active: bool = True


class Event(Resource):
    parents = (Resource,)
    parameters = "NV0005_ALLOC_PARAMETERS"

    def __init__(self, site: Site, params: rm.NV0005_ALLOC_PARAMETERS) -> None:
        super().__init__(site)
        if site.number == rm.NV01_EVENT and params.hClass != rm.NV01_EVENT_OS_EVENT:
            raise Failed(nv.NV_ERR_ILLEGAL_ACTION, "a process can have only OS events (eventConstruct)")
        self.index = params.notifyIndex & INDEX_MASK
        self.non_stall = bool(params.notifyIndex & rm.NV01_EVENT_NONSTALL_INTR)
        self._with_data = not params.notifyIndex & rm.NV01_EVENT_WITHOUT_EVENT_DATA
        # The parent is the source, whatever hSrcResource says (rmapiFixupAllocParams).
        if not isinstance(site.parent, Subdevice):
            if self.non_stall:
                reason = "non-stall interrupts come from a subdevice (registerEventNotification)"
                raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
            raise not_modelled(f"events of {site.parent}")
        self.source = site.parent
        os_event = self.process.os_events.get((self.client.handle, params.data))
        if not os_event:
            reason = f"NV_ESC_ALLOC_OS_EVENT must come first for the file {params.data} (osUserHandleToKernelPtr)"
            raise Failed(nv.NV_ERR_OBJECT_NOT_FOUND, reason)
        self._os_event = os_event
        last_copy = rm.NV2080_NOTIFIERS_CE9
        sources = (rm.NV2080_NOTIFIERS_FIFO_EVENT_MTHD, rm.NV2080_NOTIFIERS_GR0)
        if self.non_stall and self.index not in sources and not rm.NV2080_NOTIFIERS_CE0 <= self.index <= last_copy:
            reason = f"the notifier {self.index} is no engine's (eventGetEngineTypeFromSubNotifyIndex)"
            raise Failed(nv.NV_ERR_NOT_SUPPORTED, reason)
        self.adapter.events += (self,)
        params.data = KERNEL_POINTER  # RM leaves its own pointer in the caller's struct.

    def post(self, info32: int = 0) -> None:
        if self._os_event.active:
            data = rm.NvUnixEvent(hObject=self.handle, NotifyIndex=self.index, info32=info32)
            self._os_event.mailbox.post(data if self._with_data else None)

    def destroy(self) -> None:
        self.adapter.events = tuple(event for event in self.adapter.events if event is not self)


def raise_non_stall(adapter: Adapter, engine: int) -> None:
    """The host's notifier fires for every engine, and neither needs arming (intrServiceNotificationRecords)."""
    indices = engines.notifier(engine), rm.NV2080_NOTIFIERS_FIFO_EVENT_MTHD
    for event in adapter.events:
        if event.non_stall and event.index in indices:
            event.post()


def notify_subdevices(adapter: Adapter, index: int, info32: int) -> None:
    """gpuNotifySubDeviceEvent"""
    armed = [event for event in adapter.events if event.index == index and event.source.notify_actions.get(index)]
    for event in armed:
        if event.source.notify_actions[index] == SINGLE:
            event.source.notify_actions[index] = DISABLE
        event.post(info32)


@control(rm.NV2080_CTRL_CMD_EVENT_SET_NOTIFICATION)
def _set_notification(subdevice: Subdevice, params: rm.NV2080_CTRL_EVENT_SET_NOTIFICATION_PARAMS) -> None:
    source = "(subdeviceCtrlCmdEventSetNotification)"
    if not any(event.source is subdevice for event in subdevice.adapter.events):
        raise Failed(nv.NV_ERR_INVALID_STATE, f"the subdevice has no event yet {source}")
    if params.event >= NOTIFIER_COUNT or params.event == TIMER_NOTIFIER or params.action > REPEAT:
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"unknown notifier or action {source}")
    if params.action != DISABLE and subdevice.notify_actions.get(params.event):
        raise Failed(nv.NV_ERR_INVALID_STATE, f"the notifier is already armed {source}")
    subdevice.notify_actions[params.event] = params.action
