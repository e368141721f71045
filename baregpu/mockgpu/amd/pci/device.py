"""The card as its bus sees it. Until somebody opens it, it is only an identity and empty BARs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from baregpu.autogen import pci_regs
from baregpu.core.registers import WORD_BITS, WORD_BYTES
from baregpu.mockgpu.amd.card import SMALL_BAR_BYTES, VENDOR_ID, Card
from baregpu.mockgpu.amd.pci.asic import ASICS
from baregpu.mockgpu.amd.pci.core import Core, Counters
from baregpu.mockgpu.amd.pci.doorbells import DOORBELL_BYTES, Doorbells
from baregpu.mockgpu.amd.pci.firmware import firmware_files
from baregpu.mockgpu.pci.bus import DmaWindow
from baregpu.mockgpu.pci.config import AUDIO_CLASS, BRIDGE_CLASS, Bar, Identity
from baregpu.mockgpu.pci.device import BUS_FAULTS, PciDevice, Slot
from baregpu.mockgpu.pci.journal import new_journal
from baregpu.mockgpu.pci.vram import Vram
from baregpu.mockgpu.traffic import FLUSH_REGISTERS

if TYPE_CHECKING:
    from baregpu.mockgpu.amd.pci.chip import Chip

VRAM_BAR, DOORBELL_BAR, REGISTER_BAR = 0, 2, 5
REMAP_PAGE = range(0x7F000, 0x80000)
"""The hole among the registers to which drivers move the HDP flush (nbio_v4_3_set_reg_remap)."""
FAULTS = (
    *BUS_FAULTS,
    "psp-silent",  # From its Nth command on, the PSP does not answer.
    "smu-silent",  # From its Nth message on, the SMU does not answer.
    "load-refused",  # The PSP refuses the Nth image, and all after it.
    "rlc-silent",  # The RLC's autoload never completes.
    "discovery",  # A bit of the discovery table is wrong.
    "stuck-queue",  # A busy compute queue survives everything short of the first mode-1 reset.
    "reset-loses-bars",  # A mode-1 reset loses all of config space, and even VRAM's pages of zeros.
)


class AmdDevice(PciDevice):
    switch = (
        Identity(VENDOR_ID, 0x1478, BRIDGE_CLASS, port_type=pci_regs.PCI_EXP_TYPE_UPSTREAM),
        Identity(VENDOR_ID, 0x1479, BRIDGE_CLASS, port_type=pci_regs.PCI_EXP_TYPE_DOWNSTREAM),
    )
    audio = Identity(VENDOR_ID, 0xAB30, AUDIO_CLASS)

    def __init__(self, card: Card, slot: Slot) -> None:
        self.card, self.asic = card, ASICS[card.chip.name]
        self.counters = Counters()
        self.journal = new_journal()
        """The latest register writes, mailbox messages, firmware loads, resets and refusals, in order."""
        self.vram = Vram(card.vram_bytes, slot.storage)
        self._chip: Chip | None = None
        self._remap_page = ctypes.create_string_buffer(len(REMAP_PAGE))
        doorbells = slot.storage.memory("doorbells", self.asic.doorbell_bar_bytes)
        self._doorbells = Doorbells(doorbells)
        largest = self.vram.memory.size
        sizes = [1 << bits for bits in range(min(SMALL_BAR_BYTES, largest).bit_length() - 1, largest.bit_length())]
        bars = (
            Bar(VRAM_BAR, min(card.bar_bytes, largest), prefetchable=True, memory=self.vram.memory, sizes=sizes),
            Bar(DOORBELL_BAR, doorbells.size, prefetchable=True, memory=doorbells, doorbells=True),
            Bar(REGISTER_BAR, self.asic.register_bar_bytes),
        )
        identity = Identity(VENDOR_ID, card.device_id, revision=self.asic.revision, subsystem_vendor=VENDOR_ID)
        super().__init__(slot, identity, bars)

    def attach(self) -> None:
        self._attached()

    def detach(self) -> None:
        if self._chip:
            self._chip.close()

    def reset(self) -> None:
        self._attached().reset("bus")

    def firmware_files(self) -> Mapping[str, Callable[[], bytes]]:
        return firmware_files(self.asic, foreign=self.slot.options.firmware == "foreign")

    def peer_registers(self, bar: int) -> DmaWindow | None:
        if bar != REGISTER_BAR:
            return None
        return DmaWindow(REMAP_PAGE.start, REMAP_PAGE.stop, ctypes.addressof(self._remap_page), FLUSH_REGISTERS)

    def read_register(self, bar: int, offset: int) -> int:
        return self._attached().read(offset // WORD_BYTES) if bar == REGISTER_BAR else 0

    def write_register(self, bar: int, offset: int, value: int, width: int) -> None:
        chip = self._attached()
        if bar == DOORBELL_BAR:
            cells = self._doorbells.values if width == DOORBELL_BYTES else self._doorbells.words
            cells[offset // width] = value
            chip.ring(offset)
            return
        for word in range(width // WORD_BYTES):
            chip.write(offset // WORD_BYTES + word, value >> word * WORD_BITS & (1 << WORD_BITS) - 1)
        if self.strike(self.counters.register_writes):
            chip.halt()

    def _attached(self) -> Chip:
        if self._chip is None:
            # Here, so that a card that nobody opens does not pay for the blocks and their bindings.
            from baregpu.mockgpu.amd.pci.chip import Chip

            core = Core(self.card, self.asic, self.slot, self.vram, self.counters, self.journal)
            self._chip = Chip(core, self._doorbells, self.config)
        return self._chip


def create_device(card: Card, slot: Slot) -> AmdDevice:
    return AmdDevice(card, slot)
