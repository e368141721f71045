"""Passes hcq's notes on to those who use them: the kernel log, the sanitizer and the seeded order of queues."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from baregpu.core.units import CpuAddress, GpuAddress
from baregpu.host.interface import LaunchNote, Temporary
from baregpu.mockgpu.diagnostics import BufferNames
from baregpu.mockgpu.sanitizer.aliases import Alias
from baregpu.mockgpu.turns import Turns

if TYPE_CHECKING:
    from baregpu.mockgpu.sanitizer.machine import Sanitizer

CPU = "cpu"
"""The one device that shares the host, but is no mock."""
WAIT_ON_THE_CPU = (CPU, "cuda:")
"""The devices whose queues have a thread of the process poll their signals."""


class SeededNotes(BufferNames):
    def __init__(self, turns: Turns | None) -> None:
        super().__init__()
        self._turns = turns

    def created(self, device: str, address: GpuAddress, size: int, name: str) -> None:
        super().created(device, address, size, name)
        if self._turns:
            self._turns.client_reports_waits()

    def awaited(self, device: str, address: GpuAddress) -> None:
        if self._turns:
            self._turns.client_waits()


class SanitizerNotes(SeededNotes):
    wanted = True

    def __init__(self, turns: Turns | None, sanitizer: Sanitizer) -> None:
        super().__init__(turns)
        self._sanitizer, self._buffers = sanitizer, sanitizer.shadow.buffers

    def guarded(self, device: str, address: GpuAddress, room: int, cpu_address: CpuAddress | None) -> None:
        if device != CPU:
            _, size, name = self._live[device, address]
            self._buffers.created(address, size, name, block=(address, address + room), cpu_address=cpu_address)
            self._sanitizer.order.cpu_reports_waits = True
            self._sanitizer.order.cpu_stored(address)

    def planned(self, device: str, address: GpuAddress, temporaries: Sequence[Temporary]) -> None:
        if device != CPU:
            self._buffers.planned(address, temporaries)

    def released(self, device: str, address: GpuAddress) -> None:
        super().released(device, address)
        if device != CPU:
            self._buffers.released(address)
            self._sanitizer.order.polled.discard(address)

    def shared(self, device: str, address: GpuAddress, owner: str, owners_address: GpuAddress, size: int) -> None:
        order, alias = self._sanitizer.order, Alias(address, address + size, None if owner == CPU else owners_address)
        with order.lock:
            if device != CPU and alias.home != address and order.aliases.add(device, alias):
                if alias.home is None:
                    self._buffers.adopted(address, size, "memory of cpu")
                else:
                    self._buffers.aliased(address, alias.home, size)

    def unshared(self, device: str, address: GpuAddress) -> None:
        order = self._sanitizer.order
        with order.lock:
            if alias := order.aliases.remove(device, address):
                if alias.home is None:
                    self._buffers.returned(address, alias.end - address)
                else:
                    self._buffers.unaliased(address)

    def polled(self, device: str, address: GpuAddress) -> None:
        if device.startswith(WAIT_ON_THE_CPU):
            self._sanitizer.order.polled.add(address)
            self._sanitizer.order.cpu_awaited(address)

    def returned(self, device: str, address: GpuAddress, size: int) -> None:
        if device != CPU:
            self._buffers.returned(address, size)

    def launches(self, device: str, address: GpuAddress, launches: Sequence[LaunchNote]) -> None:
        if device != CPU:
            self._sanitizer.note_launches(address, launches)

    def accessed(self, device: str, address: GpuAddress, size: int, *, write: bool) -> None:
        if device != CPU and size:
            self._sanitizer.cpu_access(address, size, write)

    def signalled(self, device: str, address: GpuAddress) -> None:
        self._sanitizer.order.cpu_stored(address)

    def awaited(self, device: str, address: GpuAddress) -> None:
        super().awaited(device, address)
        self._sanitizer.order.cpu_awaited(address)

    def check(self) -> None:
        self._sanitizer.reports.check()
