"""A card as the kernel driver knows it before anybody has opened it."""

import enum
import hashlib
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from baregpu.core.units import MIB, align_up
from baregpu.mockgpu.nv.card import Card
from baregpu.mockgpu.pci.function import HIGH_WINDOW_BYTES, LOW_WINDOW_BYTES, LOW_WINDOWS
from baregpu.mockgpu.pci.kernel import card_bus
from baregpu.mockgpu.spec import MAX_GPUS, Options

PAGE = 4096
BIG_PAGE = 64 << 10
HUGE_PAGE = 2 * MIB
REGISTER_BYTES = 16 * MIB
HIDDEN_GPUS = 2
"""The cards of other containers. They have the first minors, so that a container has no /dev/nvidia0."""
RESERVED_VRAM_DIVISOR = 128  # The GSP and RM keep about this share for themselves.
HOPPER = 0x180


class Link(enum.Enum):
    PCIE = enum.auto()
    NVLINK = enum.auto()


@dataclass(frozen=True, slots=True)
class Gpu:
    card: Card
    place: int
    """Its number among all GPUs of the machine, those of other vendors included."""
    minor: int
    hidden: bool = False

    @property
    def pci_bus(self) -> int:
        return card_bus(self.place)

    @property
    def pci_address(self) -> str:
        return f"0000:{self.pci_bus:02x}:00.0"

    @property
    def gpu_id(self) -> int:
        """Domain, bus and slot (gpuGenerate32BitId)."""
        return self.pci_bus << 8

    @property
    def uuid(self) -> bytes:
        return hashlib.sha256(f"{self.card.name} at {self.pci_address}".encode()).digest()[:16]

    @property
    def uuid_text(self) -> str:
        return f"GPU-{uuid.UUID(bytes=self.uuid)}"

    @property
    def registers(self) -> range:
        start = LOW_WINDOWS + self.place * LOW_WINDOW_BYTES
        return range(start, start + REGISTER_BYTES)

    @property
    def bar1(self) -> range:
        start = (self.place + 1) * HIGH_WINDOW_BYTES
        return range(start, start + self.card.bar_bytes)

    @property
    def heap_bytes(self) -> int:
        return self.card.vram_bytes - align_up(self.card.vram_bytes // RESERVED_VRAM_DIVISOR, HUGE_PAGE)

    @property
    def hopper_or_later(self) -> bool:
        """Ada's architecture number is above Hopper's, but its MMU and host are Ampere's."""
        return self.card.compute_capability >= (9, 0)

    @property
    def address_bits(self) -> int:
        return 57 if self.hopper_or_later else 49

    @property
    def channel_address_limit(self) -> int:
        """Of a GPFIFO, and of a context's buffers (max_channel_va in uvm_ampere.c and uvm_hopper.c)."""
        return 1 << (57 if self.hopper_or_later else 40)


def peer_link(first: Card, second: Card, options: Options) -> Link | None:
    """H100s are joined by NVLink. GeForce cards have none, unless a patched driver sends it through a large BAR1."""
    if options.p2p == "off" or first.architecture != second.architecture:
        return None
    if first.architecture == HOPPER:
        return Link.NVLINK
    whole_bars = all(card.bar_bytes >= card.vram_bytes for card in (first, second))
    return Link.PCIE if options.p2p == "patched" and whole_bars else None


def probe(cards: Mapping[int, Card], options: Options) -> list[Gpu]:
    first = next(iter(cards.values()))
    hidden = [Gpu(first, MAX_GPUS + minor, minor, True) for minor in range(HIDDEN_GPUS if options.container else 0)]
    return hidden + [Gpu(card, place, minor) for minor, (place, card) in enumerate(cards.items(), len(hidden))]
