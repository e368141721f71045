"""Calls to the GSP's firmware (nouveau's r535/rpc.c; _issueRpcLarge in NVIDIA's vgpu/rpc.c)."""

import collections
import ctypes
import threading
from collections.abc import Callable
from typing import NamedTuple

from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_status
from baregpu.core import settings
from baregpu.core.errors import DeviceTimeout, DeviceUnavailable
from baregpu.drivers.nv.pci.events import Events, name_of, parse
from baregpu.drivers.nv.pci.rings import LARGEST_PAYLOAD, Position, Record, Rings
from baregpu.host.clock import Clock
from baregpu.host.pci.function import PciFunction

CALL_SECONDS = 10
LONG_SECONDS = 30
"""For the firmware's start, and for ending a channel, which may take a reset of its engine."""
CHECK_SECONDS = 0.05
"""A card that is off the bus just falls silent, so a wait asks this often whether it is still there."""
KEPT_RECORDS = 16
CONTINUATION = gsp.NV_VGPU_MSG_FUNCTION_CONTINUATION_RECORD
UNANSWERED = (gsp.NV_VGPU_MSG_FUNCTION_GSP_SET_SYSTEM_INFO, gsp.NV_VGPU_MSG_FUNCTION_SET_REGISTRY)


class Outbox(NamedTuple):
    position: Position = Position()
    waiting: tuple[Record, ...] = ()
    """Not yet in the ring. The rest of an abandoned call must still go, for the GSP waits for it."""
    calls: int = 0
    numbered: int = 0


class Inbox(NamedTuple):
    position: Position = Position()
    replies: int = 0
    reply: Record | None = None
    """The latest, with the continuation records so far."""


class Rpc:
    """Any thread may call. The GSP answers in order, so counting tells a reply from that of an abandoned call."""

    def __init__(
        self, function: PciFunction, clock: Clock, *, notify: Callable[[], None], check: Callable[[], None]
    ) -> None:
        """`notify` interrupts the GSP, and `check` raises if the card is off the bus."""
        self.events = Events()
        self.failure: str | None = None
        """Why there can be no more calls."""
        self._rings = Rings(function)
        self._clock = clock
        self._notify = notify
        self._check = check
        self._next_check = 0.0
        self._lock = threading.RLock()
        self._outbox = Outbox()
        self._inbox = Inbox()
        self._history: collections.deque[str] = collections.deque(maxlen=KEPT_RECORDS)

    def arguments(self) -> gsp.MESSAGE_QUEUE_INIT_ARGUMENTS:
        return self._rings.arguments()

    def post(self, function: int, payload: bytes) -> None:
        """One of the messages that wait in the ring for the GSP's start."""
        assert function in UNANSWERED
        with self._lock:
            self._send(function, payload)

    def exchange(self, function: int, payload: bytes, seconds: float = CALL_SECONDS) -> Record:
        """The reply, whatever its result. That to a long call is as long."""
        with self._lock:
            self._send(function, payload)
            least = len(payload) if len(payload) > LARGEST_PAYLOAD else 0

            def answered() -> bool:
                _, replies, reply = self._inbox
                return replies == self._outbox.calls and reply is not None and len(reply.payload) >= least

            self._wait(answered, seconds, f"the GSP's reply to {name_of(function)}")
            reply = self._inbox.reply
            assert reply is not None
            if reply.function != function:
                raise self._fail(f"the GSP answered {name_of(function)} with {name_of(reply.function)}")
            return reply

    def call(self, function: int, payload: bytes, seconds: float = CALL_SECONDS) -> bytes:
        reply = self.exchange(function, payload, seconds)
        if reply.result:
            status = nv_status.NAMES.get(reply.result, "an unknown status")
            raise DeviceUnavailable(f"the GSP refused {name_of(function)}: {status} ({reply.result:#x})")
        return reply.payload

    def await_init_done(self, sequencer: Callable[[bytes], None]) -> None:
        with self._lock:
            self.events.sequencer = sequencer
            self._wait(lambda: self.events.initialised, LONG_SECONDS, "the start of the GSP's firmware")
            self.events.sequencer = None

    def static_info(self) -> gsp.GspStaticConfigInfo:
        function = gsp.NV_VGPU_MSG_FUNCTION_GET_GSP_STATIC_INFO
        payload = self.call(function, bytes(ctypes.sizeof(gsp.GspStaticConfigInfo)))
        return parse(gsp.GspStaticConfigInfo, Record(function, payload))

    def unload(self) -> None:
        """The firmware then suspends its processor."""
        function = gsp.NV_VGPU_MSG_FUNCTION_UNLOADING_GUEST_DRIVER
        with self._lock:
            self.call(function, bytes(gsp.rpc_unloading_guest_driver_v1F_07()), LONG_SECONDS)
            self.failure = "the card was shut down"

    def poll(self) -> None:
        """Handle the events that have come. It never blocks: whoever holds the lock handles them."""
        if self._lock.acquire(blocking=False):
            try:
                self._receive()
            finally:
                self._lock.release()

    def watch(self) -> None:
        """As `poll`, and now and then it looks whether the card is still there."""
        if self.failure or self._rings.has_news(self._inbox.position):
            self.poll()
        self._check_card()

    def free(self) -> None:
        """Once the GSP has stopped."""
        with self._lock:
            self.failure = self.failure or "the card was shut down"
            self._rings.memory.free()

    def report(self) -> list[str]:
        state = f"{self._outbox.position.records} records sent, {self._inbox.position.records} received"
        return [state, *filter(None, [self.failure]), *list(self._history), *list(self.events.log)]

    def _send(self, function: int, payload: bytes) -> None:
        self._receive()
        outbox, answered = self._outbox, function not in UNANSWERED
        parts = [payload[start : start + LARGEST_PAYLOAD] for start in range(0, len(payload) or 1, LARGEST_PAYLOAD)]
        records = tuple(
            Record(CONTINUATION if index else function, part, sequence=(outbox.numbered + index) * answered % (1 << 32))
            for index, part in enumerate(parts)
        )
        self._outbox = Outbox(
            outbox.position, outbox.waiting + records, outbox.calls + answered, outbox.numbered + len(parts) * answered
        )
        while self._outbox.waiting:
            self._send_first()

    def _send_first(self) -> None:
        position, (record, *rest), calls, numbered = self._outbox
        if not self._rings.has_room(position, record):
            self._publish()  # Ctrl-C may have come just before the last time.
            self._wait(lambda: self._rings.has_room(position, record), CALL_SECONDS, "room in the GSP's command queue")
        self._rings.write(position, record)
        self._trace("->", record)
        self._outbox = Outbox(position.after(record), tuple(rest), calls, numbered)
        self._publish()

    def _publish(self) -> None:
        self._rings.publish(self._outbox.position)
        self._notify()

    def _receive(self) -> None:
        if self.failure:
            raise DeviceUnavailable(self.failure)
        try:
            while record := self._rings.read(self._inbox.position):
                self._trace("<-", record)
                self._inbox = self._take(record)
                self._rings.consume(self._inbox.position)
        except DeviceUnavailable as error:
            raise self._fail(str(error)) from None

    def _take(self, record: Record) -> Inbox:
        position, replies, reply = self._inbox
        if record.function >= gsp.NV_VGPU_MSG_EVENT_FIRST_EVENT:
            self.events.handle(record)
        elif record.function == CONTINUATION:
            if reply is None:
                raise DeviceUnavailable("the GSP continues a reply that it has not begun")
            reply = reply._replace(payload=reply.payload + record.payload, result=reply.result or record.result)
        elif record.function not in UNANSWERED:
            replies, reply = replies + 1, record
            if replies > self._outbox.calls:
                raise DeviceUnavailable(f"the GSP answered {name_of(record.function)}, which nobody has asked")
        return Inbox(position.after(record), replies, reply)

    def _wait(self, done: Callable[[], bool], seconds: float, what: str) -> None:
        def progress() -> bool:
            self._receive()
            if done():
                return True
            self._check_card()
            return False

        try:
            self._clock.wait_until(progress, seconds=seconds, what=what)
        except DeviceTimeout as error:
            said = f"; it last said {self.events.log[-1]!r}" if self.events.log else ""
            raise self._fail(f"{error}{said}") from None

    def _check_card(self) -> None:
        if (now := self._clock.now()) >= self._next_check:
            self._check()
            self._next_check = now + CHECK_SECONDS

    def _fail(self, reason: str) -> DeviceUnavailable:
        self.failure = reason
        return DeviceUnavailable(reason)

    def _trace(self, arrow: str, record: Record) -> None:
        line = f"{arrow} {name_of(record.function)}, {len(record.payload)} bytes"
        if arrow == "<-" and record.result:
            line += f", result {record.result:#x}"
        self._history.append(line)
        if settings.debugging("rpc"):
            settings.log("rpc", line)
