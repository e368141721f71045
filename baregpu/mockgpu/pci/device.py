"""What a mock PCI card implements, and what it is given.

The machine builds a card with `create_device(card, slot)` of `mockgpu.amd.pci.device` or `mockgpu.nv.pci.device`, and
shows it as `host.cards[n]`, where n is the GPU's number. It adds the bridges above the card and its audio function.
"""

from __future__ import annotations

import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.pci.bus import Bus, DmaWindow
from baregpu.mockgpu.pci.config import Bar, ConfigSpace, Identity
from baregpu.mockgpu.pci.storage import Storage
from baregpu.mockgpu.spec import Options

BUS_FAULTS = (
    "offbus",  # After the Nth register write, everything reads as all ones.
    "die",  # After the Nth register write, the process is killed.
)


class Slot(NamedTuple):
    host: MockHost
    """For `log`, `buffers` and `fabric`."""
    address: str
    options: Options
    bus: Bus
    storage: Storage


class PciDevice(ABC):
    """Function 0 of a card.

    Register accesses arrive on the client's threads, and only while the card decodes them. While it is off the bus,
    asleep, without memory decoding, or has lost its BARs in a reset, the machine gives all ones and drops writes.

    With `state=DIR` a process that only probes builds the card too, perhaps while another one drives it. So
    `__init__` may fill in fresh storage, but whatever else touches stored state belongs in `attach`.
    """

    switch: Sequence[Identity] = ()
    """The upstream and the downstream port of a switch that is part of the card."""
    audio: Identity | None = None

    def __init__(self, slot: Slot, identity: Identity, bars: Sequence[Bar]) -> None:
        self.slot = slot
        self.bus = slot.bus
        self.config = ConfigSpace(identity, bars, slot.storage.memory("config", ConfigSpace.STORED_BYTES))
        if slot.options.fault in (("offbus", 0), ("offbus", None)):
            self.config.on_bus = False

    def strike(self, writes: int) -> bool:
        """Apply BUS_FAULTS, after so many register writes. True if the card fell off the bus, and must halt."""
        fault = self.slot.options.fault
        if not fault or fault.name not in BUS_FAULTS or writes < (fault.at or 0):
            return False
        if fault.name == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        self.slot.host.log.add(f"card {self.slot.address}: it fell off the bus, as fault=offbus asks")
        self.config.on_bus = False
        return True

    @abstractmethod
    def read_register(self, bar: int, offset: int) -> int:
        """An aligned 32-bit load, `offset` bytes into a BAR that has no `memory`."""

    @abstractmethod
    def write_register(self, bar: int, offset: int, value: int, width: int) -> None:
        """An aligned store of 4 or 8 bytes."""

    def peer_registers(self, bar: int) -> DmaWindow | None:
        """The part of a BAR of registers that other cards may write, by its offsets. The mock models no more."""
        return None

    def resets_alone(self) -> bool:
        """Whether it has a function-level reset. Its bus is shared with its audio, so Linux has no other way."""
        return self.config.identity.function_reset

    @abstractmethod
    def reset(self) -> None:
        """A reset of the function or of its bus, as when vfio-pci's user has gone. It leaves config space alone."""

    @abstractmethod
    def attach(self) -> None:
        """This process is about to reach the card for the first time: take up the stored state."""

    @abstractmethod
    def detach(self) -> None:
        """The process ends in good order: stop the card's threads, but leave its state as it is."""

    @abstractmethod
    def firmware_files(self) -> Mapping[str, Callable[[], bytes]]:
        """What makes each stand-in file, by its name under /lib/firmware, such as "amdgpu/psp_13_0_0_sos.bin".

        The machine applies `firmware=DIR|missing|truncated|zst|xz`. `firmware=foreign` is for the card to apply.
        """
