"""What all blocks of a chip share."""

import ctypes
from collections import deque
from dataclasses import dataclass
from typing import Any

from baregpu.mockgpu.nv.card import Card
from baregpu.mockgpu.nv.pci.asic import ASICS
from baregpu.mockgpu.nv.pci.registers import RegisterFile
from baregpu.mockgpu.pci.config import ConfigSpace
from baregpu.mockgpu.pci.core import CardCore
from baregpu.mockgpu.pci.device import Slot
from baregpu.mockgpu.pci.journal import CardCounters, Entry
from baregpu.mockgpu.pci.vram import Vram


@dataclass(slots=True)
class Counters(CardCounters):
    fsp_messages: int = 0
    gsp_boots: int = 0
    rpcs: int = 0
    events: int = 0
    """Messages that the GSP sent unasked."""


class Core(CardCore[Counters]):
    def __init__(
        self, card: Card, slot: Slot, config: ConfigSpace, vram: Vram, counters: Counters, journal: deque[Entry]
    ) -> None:
        super().__init__(slot, vram, counters, journal)
        self.card, self.asic, self.config = card, ASICS[card.chip.name], config
        self.registers = RegisterFile(self.state)

    def record_members(self, given: Any, name: str = "") -> None:
        """Each number in a struct that the driver gave, but for inner parts that are all zero, and a union's others."""
        name = name or type(given).__name__
        if isinstance(given, ctypes.Array):
            # A context buffer has no fixed place in its list.
            parts = [(f"{name}[{getattr(part, 'bufferId', index)}]", part) for index, part in enumerate(given)]
        else:
            members = [member for member, *_ in given._fields_[: 1 if isinstance(given, ctypes.Union) else None]]
            parts = [(name if each[0] == "_" else f"{name}.{each}", getattr(given, each)) for each in members]
        for label, part in parts:
            if isinstance(part, int):
                self.record("member", label, part)
            elif part and any(bytes(part)):
                self.record_members(part, label)

    @property
    def wpr2(self) -> range:
        """The write-protected region of VRAM that only secure firmware reaches. It is empty while it is down."""
        return range(self.state["WPR2 start"], self.state["WPR2 end"])

    @wpr2.setter
    def wpr2(self, region: range) -> None:
        self.state["WPR2 start"], self.state["WPR2 end"] = region.start, region.stop
