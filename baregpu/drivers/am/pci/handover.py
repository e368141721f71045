"""What a process leaves for the next one, so that it can skip the boot.

The mark stands only between a clean shutdown and the next start, so a process that dies leaves none. It is in
a register, which a reset clears, and in VRAM, which a power cut loses.
"""

import struct
import zlib
from collections.abc import Sequence

from baregpu.drivers.am.pci.chip import Chip
from baregpu.hcq.ranges import Run

REVISION = 2
"""Raise it whenever a cold boot comes to leave the card in another state."""
MARK = "SCRATCH_REG7"
MAX_RESERVATIONS = 2
RECORD = struct.Struct(f"<I{2 * MAX_RESERVATIONS}Q")


class Handover:
    def __init__(self, chip: Chip, firmware_checksum: int) -> None:
        self._chip = chip
        self._signature = zlib.crc32(repr((REVISION, chip.layout)).encode(), firmware_checksum) >> 1 | 1

    def take(self) -> list[Run] | None:
        """The VRAM that firmware keeps, if this driver, with this firmware, shut the card down."""
        signature, *numbers = RECORD.unpack(self._chip.vram.read(self._chip.layout.handover.address, RECORD.size))
        # VRAM first: the register is in the graphics core, which may have no power.
        if signature != self._signature:
            return None
        self._chip.vram.store(self._chip.layout.handover)
        self._chip.flush_hdp()
        if self._chip.gc.read(MARK) != self._signature:
            return None
        self._chip.gc.write(MARK, 0)
        return [Run(address, size) for address, size in zip(numbers[::2], numbers[1::2], strict=True) if size]

    def leave(self, reservations: Sequence[Run]) -> None:
        padded = [*reservations, *[Run(0, 0)] * (MAX_RESERVATIONS - len(reservations))]
        record = RECORD.pack(self._signature, *(number for run in padded for number in run))
        self._chip.vram.store(self._chip.layout.handover, record)
        self._chip.flush_hdp()
        self._chip.gc.write(MARK, self._signature)
        self._chip.gc.read(MARK)
