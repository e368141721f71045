"""What the compute and copy processors share: fetching packets from a ring, and waiting."""

from __future__ import annotations

from abc import abstractmethod
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.amd.caches import Caches
from baregpu.mockgpu.amd.card import Card
from baregpu.mockgpu.amd.packets import IllegalPacket, Words, check_aligned, decode_atomic
from baregpu.mockgpu.fabric import Fabric, MemoryWorker
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.sanitizer.caches import NO_FLUSH, Flush, Path

LENGTH_IN_BODY = -1
PREFETCH_WORDS = 1024
REPORT_WORDS = 64  # A busy queue reports its read pointer this often: RPTR_BLOCK_SIZE in kfd_mqd_manager_v11.c.

GUARDED = -1
"""In place of an address, for packets within another."""

Handler = Callable[[Words], None]


class Doorbell(Protocol):
    @property
    def announced(self) -> bool:
        """Whether the client's writes wake the processor, so that it need hardly poll."""

    def read(self) -> int:
        """The write pointer that was last rung."""


class Ring(NamedTuple):
    address: int
    words: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Wiring:
    """All that a processor is connected to. A kernel driver or a PCI card supplies it."""

    name: str
    card: Card
    space: AddressSpace
    fabric: Fabric
    doorbell: Doorbell
    read_pointer_address: int
    interrupt: Callable[[int], None]
    """Takes the context id of an end-of-pipe or trap interrupt."""
    on_failure: Callable[[Exception], None]


class Chain(Exception):
    """Leaves an indirect buffer for another one, never to return."""

    def __init__(self, address: int, words: int) -> None:
        self.address, self.words = address, words


class Processor(MemoryWorker):
    """Runs one queue's packets in order, each to its end."""

    pointer_scale: int
    """What a word counts for in the write pointer."""
    spare_words: int
    """The part of a ring that must stay free."""

    def __init__(self, wiring: Wiring) -> None:
        super().__init__(wiring.name, wiring.on_failure, wiring.space, wiring.fabric)
        self.wiring = wiring
        self.caches = Caches(wiring.card)
        self.in_indirect_buffer = False
        self.position = 0
        """The ring's words before the current packet. It never wraps."""
        self.reports_read_pointer = True
        self._reported = 0
        self.ring: Ring | None = None
        self._decoded: dict[int, tuple[int, Handler]] = {}

    @abstractmethod
    def decode(self, header: int) -> tuple[int, Handler]:
        """The length in words and the handler of a packet. LENGTH_IN_BODY leaves the answer to `measure`."""

    def measure(self, words: Words, start: int) -> int:
        """The length of a packet whose header does not tell, or a lower bound if too little of it is there."""
        raise NotImplementedError

    @abstractmethod
    def packet_name(self, header: int) -> str: ...

    @abstractmethod
    def store_read_pointer(self, ring: Ring) -> None: ...

    def set_ring(self, ring: Ring | None) -> None:
        """From any thread. Without a ring, the queue rests before its next packet."""
        self.ring = ring
        self.wake()

    def work(self) -> None:
        needed = 1
        while True:
            ring = self._await_words(needed)
            count = min(self._pending_words(ring), max(needed, PREFETCH_WORDS))
            start = self.position % ring.words
            before_wrap = min(count, ring.words - start)
            words = self._fetch(ring.address + start * WORD_BYTES, before_wrap)
            if count > before_wrap:
                words += self._fetch(ring.address, count - before_wrap)
            _, needed = self._run_packets(words, None)

    def run_indirect_buffer(self, address: int, size: int) -> None:
        self.in_indirect_buffer = True
        needed = 1
        while size:
            if needed > size:
                raise IllegalPacket(f"the packet at {address:#x} takes {needed} words, but its buffer has {size} left")
            try:
                words = self._fetch(address, min(size, max(needed, PREFETCH_WORDS)))
                done, needed = self._run_packets(words, address)
                address, size = address + done * WORD_BYTES, size - done
            except Chain as chain:
                address, size, needed = chain.address, chain.words, 1
        self.in_indirect_buffer = False

    def run_guarded(self, words: Words) -> None:
        """Run the packets that lie within the current one."""
        done, needed = self._run_packets(words, GUARDED)
        if done < len(words):
            raise IllegalPacket(f"a packet takes {needed} words, but only {len(words) - done} more are guarded")

    def wait(self, condition: Callable[[], bool]) -> None:
        """Stall the queue until a condition on memory holds."""
        if condition():
            return
        self._report()

        def look() -> bool:
            if ring := self.ring:
                self._pending_words(ring)  # A stalled queue is the one that a careless producer overruns.
            return condition()

        self.watch_until(look)

    def wait_for_word(self, address: int, size: int, holds: Callable[[int], bool]) -> None:
        self.wait(lambda: holds(self.space.atomic("load", address, size)))
        self.order.acquired(address, holds)

    def store_words(self, address: int, words: Words) -> None:
        if len(words) <= 2:  # Perhaps a signal, which the CPU must never see torn.
            self.store(address, len(words) * WORD_BYTES, int.from_bytes(words, "little"))
        else:
            self.write(address, words.tobytes())

    def atomic(
        self, code: int, address: int, value: int, compare: int, *after: Path, loop: bool, flush: Flush = NO_FLUSH
    ) -> int:
        """Apply a TC_OP as `store` would, and return the old value. With `loop`, repeat until that equals `compare`."""
        operation, size = decode_atomic(code)
        check_aligned(address, size, "an atomic needs natural alignment")
        compare &= (1 << 8 * size) - 1
        old = 0

        def attempt() -> bool:
            nonlocal old
            with self.order.releasing(address, *after, flush=flush):
                old = self.space.atomic(operation, address, size, value, compare)
            return not loop or old == compare

        self.wait(attempt)
        if loop:
            self.order.acquired(address, lambda _: False)
        self.fabric.written()
        return old

    def skip(self, words: Words) -> None:
        """The handler of packets that have no effect here."""

    def _fetch(self, address: int, count: int) -> Words:
        return array("I", self.space.read(address, count * WORD_BYTES))

    def _run_packets(self, words: Words, address: int | None) -> tuple[int, int]:
        """Run the whole packets among words from the ring, or from the indirect buffer at `address`.

        Returns how many words they took, and how many the next packet needs at least.
        """
        start, end, decoded = 0, len(words), self._decoded
        try:
            while start < end:
                if self.stopped or not self.ring:
                    self.sleep_until(lambda: self.ring, announced=True)
                header = words[start]
                if header not in decoded:
                    decoded[header] = self.decode(header)
                length, handler = decoded[header]
                if length < 0:
                    length = self.measure(words, start)
                if start + length > end:
                    return start, length
                if address is None:
                    self.order.reach(self.position * self.pointer_scale)
                handler(words[start : start + length])
                start += length
                if address is None:
                    self.position += length
                    if self.position - self._reported >= REPORT_WORDS:
                        self._report()
        except Chain:
            raise
        except Exception as error:
            place = f"word {self.position} of the ring" if address is None else f"{address + start * WORD_BYTES:#x}"
            error.add_note(f"in {self.packet_name(words[start])}" + ("" if address == GUARDED else f" at {place}"))
            raise
        return start, 1

    def _await_words(self, needed: int) -> Ring:
        while not ((ring := self.ring) and self._pending_words(ring) >= needed):
            self._report()
            announced = self.wiring.doorbell.announced
            self.sleep_until(lambda: (now := self.ring) and self._pending_words(now) >= needed, announced=announced)
            if not self.wiring.doorbell.announced:
                self.announce(self.wiring.doorbell.read())
        return ring

    def _pending_words(self, ring: Ring) -> int:
        pointer = self.wiring.doorbell.read()
        written, remainder = divmod(pointer, self.pointer_scale)
        pending = written - self.position
        if remainder:
            raise IllegalPacket(f"the doorbell's {pointer} bytes are not whole words (sdma_v6_0_ring_set_wptr)")
        if pending < 0:
            raise IllegalPacket(
                f"the write pointer went back from word {self.position} to {written}; "
                "it has 64 bits and never wraps (kq_submit_packet)"
            )
        if pending > ring.words - self.spare_words:
            raise IllegalPacket(
                f"ring overrun: {pending} words are pending, and this ring holds {ring.words - self.spare_words} "
                "(kq_acquire_packet_buffer)"
            )
        return pending

    def _report(self) -> None:
        if self._reported != self.position and (ring := self.ring):
            self._reported = self.position
            if self.reports_read_pointer:
                self.store_read_pointer(ring)
