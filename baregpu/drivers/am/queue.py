"""What compute and copy queues share: a channel, its ring, and waiting."""

from collections.abc import Callable, Iterable

from baregpu.core import settings
from baregpu.drivers.am.transport import Channel
from baregpu.hcq.device import Device
from baregpu.hcq.epochs import EpochSignal
from baregpu.hcq.queue import Queue, QueueKind
from baregpu.hcq.ring import Ring

PIECES_PER_RING = 4
SPIN_SECONDS = 20e-6
"""Short work ends sooner than an interrupt could wake a thread."""


class AmdQueue(Queue):
    def __init__(self, device: Device, kind: QueueKind, channel: Channel) -> None:
        super().__init__(device, kind)
        self.timeline = EpochSignal(device, f"{kind} timeline")
        self.channel = channel
        self.ring = Ring(channel.ring)
        self.tracing = settings.debugging("packets")

    def ring_doorbell(self) -> None:
        self.channel.publish(self.ring.written)

    def await_room(self, size: int) -> None:
        """For rings that hold the commands themselves, and whose read pointer tells what is free."""
        ring = self.ring

        def has_room() -> bool:
            ring.consumed = max(ring.consumed, self.channel.fetched())
            return ring.room >= size

        if ring.room < size and not has_room():
            self.wait_until(has_room)

    def stream(
        self, pieces: Iterable[bytes | memoryview], send: Callable[[bytes | memoryview], None], end: Callable[[], None]
    ) -> None:
        """Commands may be longer than the ring, so the engine works on some while the rest wait for room."""
        ring, start = self.ring, self.ring.written
        try:
            for piece in pieces:
                send(piece)
        finally:
            # After Ctrl-C too, or the part that was sent would never retire. Not if the work was cancelled.
            if ring.written != start and self.ring is ring and self.device.failure is None:
                end()

    def wait_for(self, value: int, timeout: float | None = None) -> None:
        super().wait_for(value, timeout)
        if self.channel.faulted():
            self.device.check_fault()

    def sleep(self, value: int, seconds: float) -> None:
        timeline, now = self.timeline, self.device.host.clock.now
        end_of_spin = now() + min(SPIN_SECONDS, seconds)
        while now() < end_of_spin:
            if timeline.value >= value:
                return
        if self.channel.sleep(lambda: timeline.value >= value, seconds):
            # A faulting kernel can run to its end before its queue is stopped, and must not count as done.
            self.device.check_fault()

    def stop(self) -> None:
        self.channel.stop()

    def restart(self) -> None:
        self.channel.start()
        self.ring = Ring(self.channel.ring)

    def log(self, title: str, lines: Iterable[str]) -> None:
        settings.log("packets", "\n    ".join([f"{self.device.name} {self.kind} queue, {title}:", *lines]))
