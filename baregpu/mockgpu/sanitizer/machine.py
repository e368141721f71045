"""A machine's sanitizer: it brings the shadow of memory together with the order of queues and the client's notes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from baregpu.core.units import align_up
from baregpu.host.interface import LaunchNote
from baregpu.mockgpu.engine.errors import Finding
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.sanitizer.caches import Path
from baregpu.mockgpu.sanitizer.inbox import Reports
from baregpu.mockgpu.sanitizer.order import Order, QueueOrder
from baregpu.mockgpu.sanitizer.shadow import Checks, Shadow

ARGUMENT_ALIGNMENT = 16


class Sanitizer:
    def __init__(self, reports: Reports) -> None:
        self.shadow = Shadow()
        self.order = Order()
        self.reports = reports
        self._launches: dict[int, LaunchNote] = {}

    def follow(self, queue: str, space: AddressSpace) -> QueueSanitizer:
        return QueueSanitizer(self, queue, space)

    def note_launches(self, address: int, launches: Sequence[LaunchNote]) -> None:
        for launch in launches:
            first = align_up(address + launch.offsets.start, ARGUMENT_ALIGNMENT)
            self._launches.update(
                dict.fromkeys(range(first, address + launch.offsets.stop, ARGUMENT_ALIGNMENT), launch)
            )

    def launch_at(self, pointers: Iterable[int]) -> LaunchNote | None:
        """What the client said of the dispatch whose arguments one of these points to."""
        return next(filter(None, map(self._launches.get, pointers)), None)

    def cpu_access(self, address: int, size: int, write: bool) -> None:
        try:
            self.shadow.cpu_access(self.order.cpu_access(), address, size, write)
        except Finding as finding:
            self.reports.add(finding)
            self.reports.check()


class QueueSanitizer:
    """An operation with a finding is abandoned, and its queue goes on."""

    def __init__(self, machine: Sanitizer, name: str, space: AddressSpace) -> None:
        self.order = QueueOrder(machine.order, name, space)
        self._machine, self._shadow, self._space = machine, machine.shadow, space

    def allows_copy(self, destination: int, source: int, size: int, path: Path) -> bool:
        return self._passes(lambda: self._shadow.copy(self.order.begin(path), self._space, destination, source, size))

    def allows_write(self, address: int, size: int, path: Path) -> bool:
        return self._passes(lambda: self._shadow.write(self.order.begin(path), self._space, address, size))

    def dispatch(self, run: Callable[[Checks], None], pointers: Iterable[int]) -> None:
        note = self._machine.launch_at(pointers)
        checks = Checks(self._shadow, self.order.begin(Path.SHADER))
        if note:
            checks = replace(checks, kernel=note.kernel, shared_bytes=note.shared_bytes, command=note.command)
        self._passes(lambda: run(checks))

    def _passes(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Finding as finding:
            self._machine.reports.add(finding)
            return False
        return True
