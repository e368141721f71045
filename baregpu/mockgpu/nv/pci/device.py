"""The card as its bus sees it. Until somebody opens it, it is only an identity and empty BARs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from baregpu.autogen import pci_regs
from baregpu.core.registers import WORD_BITS, WORD_BYTES
from baregpu.mockgpu.nv.card import SMALL_BAR_BYTES, VENDOR_ID, Card
from baregpu.mockgpu.nv.pci.asic import ASICS, REVISION
from baregpu.mockgpu.nv.pci.core import Core, Counters
from baregpu.mockgpu.pci.config import AUDIO_CLASS, Bar, Identity
from baregpu.mockgpu.pci.core import ALL_ONES
from baregpu.mockgpu.pci.device import BUS_FAULTS, PciDevice, Slot
from baregpu.mockgpu.pci.journal import new_journal
from baregpu.mockgpu.pci.vram import Vram

if TYPE_CHECKING:
    from baregpu.mockgpu.nv.pci.chip import Chip

REGISTER_BAR = 0
VGA_CLASS, HEADLESS_CLASS = 0x030000, 0x030200
FAULTS = (
    *BUS_FAULTS,
    "gfw-silent",  # The card's own firmware never finishes its boot.
    "gsp-silent",  # From the Nth RPC on, the GSP does not answer. Without N, it never finishes its boot.
    "gsp-checksum",  # From the Nth RPC on, its messages have a wrong checksum.
    "gsp-slow",  # From the Nth RPC on, it answers later, from a thread of its own.
    "rpc-refused",  # From the Nth on, RPCs fail.
)
SEC2_FAULTS = (
    "vbios",  # The flash is blank.
    "scrub-silent",  # A falcon never comes out of its reset.
    "sequencer-early",  # The GSP suspends for its sequencer before the driver has seen it active.
    "dma-silent",  # A falcon's DMA never ends.
    *(f"{stage}-{how}" for stage in ("fwsec", "booter", "resume", "unload") for how in ("silent", "refused")),
)
FSP_FAULTS = tuple(f"{stage}-{how}" for stage in ("fsp", "fmc") for how in ("silent", "refused"))


class NvidiaDevice(PciDevice):
    def __init__(self, card: Card, slot: Slot) -> None:
        self.card, self.asic = card, (asic := ASICS[card.chip.name])
        self.counters = Counters()
        self.journal = new_journal()
        """The latest register writes, stages of the boot, firmware loads, RPCs, resets and refusals, in order."""
        self.vram = Vram(card.vram_bytes, slot.storage)
        self.audio = Identity(VENDOR_ID, asic.audio_id, AUDIO_CLASS, REVISION) if asic.audio_id else None
        self._chip: Chip | None = None
        largest = self.vram.memory.size
        sizes = [1 << bits for bits in range(min(SMALL_BAR_BYTES, largest).bit_length() - 1, largest.bit_length())]
        bars = (
            Bar(REGISTER_BAR, asic.register_bar_bytes, prefetchable=asic.vram_bar > 1),
            Bar(asic.vram_bar, min(card.bar_bytes, largest), prefetchable=True, memory=self.vram.memory, sizes=sizes),
            Bar(asic.instance_bar, asic.instance_bar_bytes, prefetchable=True),
        )
        kind = VGA_CLASS if asic.display else HEADLESS_CLASS
        port = pci_regs.PCI_EXP_TYPE_LEG_END if asic.display else pci_regs.PCI_EXP_TYPE_ENDPOINT
        identity = Identity(VENDOR_ID, card.device_id, kind, REVISION, VENDOR_ID, asic.subsystem_id, port, True)
        super().__init__(slot, identity, bars)

    @property
    def chip(self) -> Chip:
        if self._chip is None:
            # Here, so that a card that nobody opens does not pay for the blocks and their bindings.
            from baregpu.mockgpu.nv.pci.chip import Chip

            self._chip = Chip(Core(self.card, self.slot, self.config, self.vram, self.counters, self.journal))
        return self._chip

    def attach(self) -> None:
        _ = self.chip

    def detach(self) -> None:
        if self._chip:
            self._chip.close()

    def reset(self) -> None:
        self.chip.reset()

    def firmware_files(self) -> Mapping[str, Callable[[], bytes]]:
        from baregpu.mockgpu.nv.pci.firmware import firmware_files

        return firmware_files(self.asic, foreign=self.slot.options.firmware == "foreign")

    def read_register(self, bar: int, offset: int) -> int:
        return self.chip.read(offset) if bar == REGISTER_BAR else self.chip.read_instance_bar(offset)

    def write_register(self, bar: int, offset: int, value: int, width: int) -> None:
        chip = self.chip
        write = chip.write if bar == REGISTER_BAR else chip.write_instance_bar
        for word in range(width // WORD_BYTES):
            write(offset + word * WORD_BYTES, value >> word * WORD_BITS & ALL_ONES)
        if self.strike(self.counters.register_writes):
            chip.halt()


def faults_of(chip: str) -> tuple[str, ...]:
    return FAULTS + (FSP_FAULTS if ASICS[chip].has_fsp else SEC2_FAULTS)


def create_device(card: Card, slot: Slot) -> NvidiaDevice:
    return NvidiaDevice(card, slot)
