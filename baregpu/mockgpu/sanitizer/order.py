"""Which of a machine's operations are certain to precede which, however its queues happen to run."""

from __future__ import annotations

import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from baregpu.mockgpu.memory import Access, AddressSpace, MemoryFault
from baregpu.mockgpu.sanitizer.aliases import Aliases
from baregpu.mockgpu.sanitizer.caches import NO_FLUSH, Clock, Flush, Path, View
from baregpu.mockgpu.sanitizer.operation import MAX_SOURCES, Operation
from baregpu.mockgpu.sanitizer.ordering import Ordering
from baregpu.mockgpu.sanitizer.releases import BLOCK_BYTES, WORD_BYTES, Release, Releases

PATHS_PER_QUEUE = 4
_NO_OPERATIONS = array("Q", bytes(8 * MAX_SOURCES))
_KINDS = {Path.SHADER: "a kernel", Path.PACKET: "a packet", Path.QUEUED: "a packet"}


@dataclass(eq=False, slots=True)
class Source:
    index: int
    path: Path = Path.MEMORY
    name: str = ""
    queue: QueueOrder | None = None
    count: int = 0
    """It goes on when the index is used again, so that old operations stay in the past."""


class Order:
    """The machine's side. The CPU is one source, whatever its threads do."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.releases = Releases()
        self.aliases = Aliases()
        self.polled: set[int] = set()
        """The signals that native threads wait for. Those are unseen, so the CPU counts as looking always."""
        self.sources = [Source(0), Source(1, name="the CPU")]
        self.cpu = View()
        self.cpu_reports_waits = False
        """Otherwise it must be assumed to see each signal at once."""
        self._unused: deque[Source] = deque()

    def cpu_access(self) -> Operation:
        with self.lock:
            source = self.sources[1]
            operation = self.begin(source, self.cpu)
            self.cpu = self.cpu.after({source.index: source.count}, Path.MEMORY)
            return operation

    def cpu_awaited(self, gpu_address: int) -> None:
        with self.lock:
            for release in self.releases.latest(gpu_address):
                self.tell_cpu(release.view)

    def cpu_stored(self, gpu_address: int) -> None:
        with self.lock:
            self.releases.forget(gpu_address)

    def tell_cpu(self, view: View) -> None:
        with self.lock:
            self.cpu = self.cpu.hearing(view, same_gpu=False)

    def begin(self, source: Source, view: View) -> Operation:
        source.count += 1
        visible = _table(view.seen_through(source.path))
        uniformly = _table(view.scalar) if source.path is Path.SHADER else visible
        history = _History(self.sources, view)
        return Operation(source.index, source.count, _table(view.ended), visible, uniformly, history)

    def everything(self) -> View:
        """As if all that has begun had ended, and had reached memory."""
        return View().after({source.index: source.count for source in self.sources}, Path.MEMORY)

    def open_source(self, queue: QueueOrder, name: str, path: Path) -> Source:
        with self.lock:
            if len(self.sources) < MAX_SOURCES:
                self.sources.append(source := Source(len(self.sources)))
            elif self._unused:
                source = self._unused.popleft()
            else:
                raise RuntimeError(f"the sanitizer can follow at most {MAX_SOURCES // PATHS_PER_QUEUE} queues at once")
            source.queue, source.name, source.path = queue, name, path
            return source

    def close_source(self, source: Source) -> None:
        with self.lock:
            self.tell_cpu(View().after({source.index: source.count}, Path.MEMORY))
            self._unused.append(source)


class QueueOrder(Ordering):
    """One queue's side."""

    def __init__(self, order: Order, name: str, space: AddressSpace) -> None:
        self.view = View()
        self._order, self._name, self._space = order, name, space
        self._sources: dict[Path, Source] = {}
        self._rings: deque[tuple[int, View]] = deque()
        self._posted: View | None = None

    def begin(self, path: Path) -> Operation:
        if path not in self._sources:
            kind = _KINDS.get(path, "a copy or fill")
            self._sources[path] = self._order.open_source(self, f"{kind} on {self._name}", path)
        return self._order.begin(self._sources[path], self.view)

    def _drained(self, paths: tuple[Path, ...], flush: Flush) -> View:
        view = self.view
        if self._posted and Path.SHADER in paths:
            view = view.hearing(self._posted, same_gpu=True)
        for path in paths:
            if source := self._sources.get(path):
                sent_on = path is Path.QUEUED and Flush.QUEUED_WRITES in flush
                view = view.after({source.index: source.count}, Path.MEMORY if sent_on else path)
        return view.flushed(flush)

    def drain(self, *paths: Path, flush: Flush = NO_FLUSH) -> None:
        self.view = self._drained(paths, flush)

    def post(self, flush: Flush) -> None:
        self._posted = self._drained((Path.SHADER,), flush)

    def rung(self, position: int) -> None:
        with self._order.lock:
            if not self._rings or self._rings[-1][0] != position:
                self._rings.append((position, self._order.cpu))

    def reach(self, position: int) -> None:
        with self._order.lock:
            while self._rings and self._rings[0][0] <= position:
                self._rings.popleft()
            self.hear(self._rings[0][1] if self._rings else self._order.cpu)

    def hear(self, view: View) -> None:
        self.view = self.view.hearing(view, same_gpu=False)
        # Other stacks invalidate L2 before a write, which is enough as long as nothing loads its lines again.
        if not self._order.cpu_reports_waits:
            self.view = self.view.flushed(Flush.L2)

    @contextmanager
    def releasing(self, address: int, *paths: Path, flush: Flush = NO_FLUSH) -> Iterator[None]:
        order, view = self._order, self._drained(paths, flush)
        with order.lock:
            word, before = self._word(address, Access.WRITE)
            yield
            home = order.aliases.home(address)
            if home is not None:
                with suppress(MemoryFault):  # Whoever waited for it may have freed it already.
                    after = self._word(address, Access.WRITE)[1]
                    order.releases.add(word, home, before, Release(after, view, self._space))
            if not order.cpu_reports_waits or home is None or home - home % BLOCK_BYTES in order.polled:
                order.tell_cpu(view)

    def acquired(self, address: int, holds: Callable[[int], bool]) -> None:
        order, shift = self._order, 8 * (address % WORD_BYTES)
        with order.lock:
            release = order.releases.awaited(*self._word(address, Access.READ), lambda word: holds(word >> shift))
            if release is None:  # The CPU or a kernel stored it, and there is no telling what that meant.
                self.hear(order.everything())
                return
            self.view = self.view.hearing(release.view, same_gpu=release.gpu is self._space)
            if not order.cpu_reports_waits:  # It may have stored the same value since.
                self.hear(order.cpu)

    def show_cpu(self) -> None:
        self._order.tell_cpu(self.view)

    def close(self) -> None:
        """Whoever destroys a queue waits for it, and flushes its caches."""
        while self._sources:
            self._order.close_source(self._sources.popitem()[1])

    def _word(self, address: int, access: Access) -> tuple[int, int]:
        """The host address and the value of the aligned word, which other GPUs may know by other addresses."""
        mapping, start = self._space.find(address, access), address - address % WORD_BYTES
        value = int.from_bytes(self._space.read(start, WORD_BYTES, access), "little")
        return mapping.host_address + start - mapping.start, value


class _History(NamedTuple):
    sources: list[Source]
    view: View

    def name(self, source: int, number: int) -> str:
        return self.sources[source].name

    def missing(self, source: int, number: int, later: Operation) -> str:
        first, second = self.sources[source], self.sources[later.source]
        if self.view.ended.get(source, 0) >= number:
            return self.view.missing_flush(source, number, first.path, second.path)
        if first.queue is second.queue:
            return "no barrier lies between them"
        if second.queue is None:
            return "the CPU did not wait for it"
        return "no signal orders them"


def _table(clock: Clock) -> array[int]:
    table = _NO_OPERATIONS[:]
    for source, number in clock.items():
        table[source] = number
    return table
