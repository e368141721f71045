"""The GPU addresses of a 64-bit process (kgsl_iommu.h, setup_64bit_pagetable), and which of them are taken."""

import bisect
from collections.abc import Iterable

from baregpu.core.units import MIB, align_up

PAGE_SHIFT = 12
PAGE = 1 << PAGE_SHIFT
GLOBAL_BASE = 0xFC00_0000
"""The kernel's own buffers lie from here on, in every process."""
SECURE_BYTES = 256 * MIB

LOW = range(0x30_0000, GLOBAL_BASE - SECURE_BYTES)
"""For FORCE_32BIT."""
OWN = range(0x5_0000_0000, 0x6_0000_0000)
"""KGSL chooses from these."""
SVM = range(0x7_0000_0000, 0x8_0000_0000)
"""For USE_CPU_MAP, with which an object has the same address on the CPU."""


def in_a_window(address: int) -> bool:
    return address in OWN or address in SVM or address in LOW


def fits_svm(address: int, size: int) -> bool:
    return any(address in window and address + size <= window.stop for window in (SVM, LOW))


class Addresses:
    def __init__(self) -> None:
        self._taken: list[tuple[int, int]] = []
        """Starts and ends, in order."""

    def take(self, address: int, size: int) -> bool:
        index = bisect.bisect_left(self._taken, (address + size, 0))
        if index and self._taken[index - 1][1] > address:
            return False
        self._taken.insert(index, (address, address + size))
        return True

    def give_back(self, address: int) -> None:
        del self._taken[bisect.bisect_left(self._taken, (address, 0))]

    def start_of(self, address: int) -> int | None:
        """Of the range that holds an address."""
        index = bisect.bisect_left(self._taken, (address + 1, 0))
        return self._taken[index - 1][0] if index and address < self._taken[index - 1][1] else None

    def lowest_gap(self, window: range, size: int, alignment: int) -> int | None:
        address = align_up(window.start, alignment)
        for start, end in self._taken:
            if address + size <= start:
                break
            if end > address:
                address = align_up(end, alignment)
        return address if address + size <= window.stop else None

    def highest_gap(self, window: range, size: int, alignment: int, others: Iterable[tuple[int, int]]) -> int | None:
        """It also avoids the `others`."""
        address = (window.stop - size) // alignment * alignment
        for start, end in sorted([*self._taken, *others], key=lambda span: -span[1]):
            if end <= address:
                break
            if start < address + size:
                address = (start - size) // alignment * alignment
        return address if address >= window.start else None
