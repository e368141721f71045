"""What the firmware sends: replies and events, from any thread, in order."""

import threading
from collections import deque
from collections.abc import Callable

from baregpu.autogen import nv_gsp as gsp
from baregpu.mockgpu.nv.pci.gsp.queues import MAX_PAYLOAD_BYTES, Queues, Record
from baregpu.mockgpu.nv.pci.physical import Unreachable
from baregpu.mockgpu.worker import Worker


class Outbox(Worker):
    """Nothing announces that the CPU has made room. So once the queue has been full, a thread watches it."""

    def __init__(self, queues: Queues, announce: Callable[[], None], on_failure: Callable[[Exception], None]) -> None:
        """`announce` follows new records."""
        super().__init__("GSP", on_failure)
        self._queues, self._announce = queues, announce
        self._waiting: deque[Record] = deque()
        self._lock = threading.RLock()
        self._watching = False

    def post(self, message: Record) -> None:
        """A long one goes on in continuation records, which count on from its number (_issueRpcLarge)."""
        with self._lock:
            for index, start in enumerate(range(0, len(message.payload) or 1, MAX_PAYLOAD_BYTES)):
                function = gsp.NV_VGPU_MSG_FUNCTION_CONTINUATION_RECORD if index else message.function
                part, sequence = message.payload[start : start + MAX_PAYLOAD_BYTES], message.sequence + index
                self._waiting.append(message._replace(function=function, payload=part, sequence=sequence))
        try:
            self._flush()
        except Unreachable as error:
            self._on_failure(error)

    def work(self) -> None:
        self.sleep_until(self._flush)

    def _flush(self) -> None:
        sent = False
        with self._lock:
            while self._waiting and not self.stopped and self._queues.send(self._waiting[0]):
                self._waiting.popleft()
                sent = True
            if self._waiting and not (self._watching or self.stopped):
                self._watching = True
                self.start()
        if sent:
            self._announce()
