"""A card as the kernel driver knows it, and the kernel's version."""

from dataclasses import dataclass
from typing import NamedTuple

from baregpu.core.units import GIB, align_up
from baregpu.mockgpu.amd.card import Card
from baregpu.mockgpu.pci.kernel import card_bus

PAGE = 4096
"""The page size of the GPU, and of the mock machine's kernel."""
SYSTEM_MEMORY_BYTES = 128 * GIB
FIRST_RENDER_MINOR = 128
SDMA_QUEUES_PER_ENGINE = 8

# The wave-save area of one XCC, as kfd_queue_ctx_save_restore_size lays it out.
RDNA_SAVED_WAVES_PER_CU = 32
CDNA_SAVED_WAVES_PER_CU = 40
SAVED_BYTES_PER_CU_BESIDES_VGPRS = 0x4000 + 0x10000 + 0x1000  # SGPRs, LDS, hardware registers
VGPR_BYTES = 32 * 4
RDNA_CONTROL_STACK_BYTES_PER_WAVE = 12
CDNA_CONTROL_STACK_BYTES_PER_WAVE = 8
CONTROL_STACK_FIXED_BYTES = 40 + 8
DEBUGGER_BYTES_PER_WAVE = 32
EOP_BUFFER_BYTES = 4096


class Kernel(NamedTuple):
    """How the versions of Linux differ. kfd_ioctl.h lists what each ABI version added."""

    release: str
    abi_minor: int

    def drives(self, card: Card) -> bool:
        return card.gfx_version[0] == 11 or self.abi_minor >= 17

    @property
    def has_event_ages(self) -> bool:
        return self.abi_minor >= 14

    @property
    def has_runtime_enable(self) -> bool:
        return self.abi_minor >= 13

    @property
    def has_sdma_engine_choice(self) -> bool:
        return self.abi_minor >= 17

    @property
    def publishes_queue_sizes(self) -> bool:
        return self.abi_minor >= 17

    @property
    def rounds_ring_size_up(self) -> bool:
        """Whether kfd_queue_acquire_buffers wants a ring of less than a page to have a page to itself."""
        return self.abi_minor >= 23


KERNELS = {kernel.release: kernel for kernel in (Kernel("6.1", 11), Kernel("6.12", 17), Kernel("7.2", 23))}


@dataclass(frozen=True, slots=True)
class Gpu:
    index: int
    card: Card
    place: int
    """Its number among all GPUs of the machine, those that amdgpu does not hold included."""
    has_peers: bool = True
    """Whether the chipset passes PCIe between cards, and CDNA cards are joined by XGMI."""

    def shares_hive(self, other: "Gpu") -> bool:
        return self.has_peers and self.card.cdna and other.card.cdna

    @property
    def open_to_peers(self) -> bool:
        """Over PCIe (amdgpu_device_is_peer_accessible)."""
        return self.has_peers and self.card.large_bar

    @property
    def gpu_id(self) -> int:
        """A 16-bit hash on real machines. Here too it is unlike any index."""
        return 0xB3E1 - 0x0A17 * self.index

    @property
    def node(self) -> int:
        """Its place in the topology, after the CPU."""
        return self.index + 1

    @property
    def render_minor(self) -> int:
        return FIRST_RENDER_MINOR + self.index

    @property
    def pci_bus(self) -> int:
        return card_bus(self.place)

    @property
    def pci_address(self) -> str:
        return f"0000:{self.pci_bus:02x}:00.0"

    @property
    def reserved_sdma_queues(self) -> int:
        """On each engine, for paging and graphics (kfd_device.c)."""
        return 0 if self.card.cdna else 2

    @property
    def control_stack_bytes(self) -> int:
        per_wave = CDNA_CONTROL_STACK_BYTES_PER_WAVE if self.card.cdna else RDNA_CONTROL_STACK_BYTES_PER_WAVE
        return align_up(self._saved_waves * per_wave + CONTROL_STACK_FIXED_BYTES, PAGE)

    @property
    def wave_save_bytes(self) -> int:
        card = self.card
        per_cu = card.simds_per_compute_unit * card.vgprs_per_simd * VGPR_BYTES + SAVED_BYTES_PER_CU_BESIDES_VGPRS
        return self.control_stack_bytes + align_up(card.compute_units // card.xccs * per_cu, PAGE)

    @property
    def debugger_bytes(self) -> int:
        return self._saved_waves * DEBUGGER_BYTES_PER_WAVE

    @property
    def _saved_waves(self) -> int:
        card = self.card
        return card.compute_units // card.xccs * (CDNA_SAVED_WAVES_PER_CU if card.cdna else RDNA_SAVED_WAVES_PER_CU)
