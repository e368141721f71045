"""What all blocks of a chip share."""

from collections import deque
from dataclasses import dataclass

from baregpu.mockgpu.amd.card import Card
from baregpu.mockgpu.amd.pci.asic import Asic
from baregpu.mockgpu.amd.pci.registers import RegisterFile
from baregpu.mockgpu.pci.core import CardCore
from baregpu.mockgpu.pci.device import Slot
from baregpu.mockgpu.pci.journal import CardCounters, Entry
from baregpu.mockgpu.pci.vram import Vram


@dataclass(slots=True)
class Counters(CardCounters):
    psp_commands: int = 0
    """To the boot loader, to the secure OS's mailbox and through its ring."""
    smu_messages: int = 0
    hdp_flushes: int = 0


class Core(CardCore[Counters]):
    def __init__(
        self, card: Card, asic: Asic, slot: Slot, vram: Vram, counters: Counters, journal: deque[Entry]
    ) -> None:
        super().__init__(slot, vram, counters, journal)
        self.card, self.asic = card, asic
        self.registers = RegisterFile(asic, self.state)
