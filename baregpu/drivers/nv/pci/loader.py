"""What the two ways to start the GSP have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_regs as regs
from baregpu.drivers.nv.pci.boot_memory import BootMemory
from baregpu.drivers.nv.pci.falcon import Falcon
from baregpu.drivers.nv.pci.images.files import Firmware
from baregpu.drivers.nv.pci.mmio import Mmio
from baregpu.drivers.nv.pci.models import Model

OWN_BOOT_SECONDS = 10.0
"""Training the memory takes up to 3 s after a reset. Linux and NVIDIA's driver allow at least 4 s."""

Step = tuple[str, Callable[[], object]]


class Loader(ABC):
    def __init__(self, mmio: Mmio, model: Model, memory: BootMemory) -> None:
        self.gsp = Falcon(mmio, "GSP", regs.NV_PGSP_BASE)
        self._mmio = mmio
        self._model = model
        self._memory = memory

    @abstractmethod
    def await_own_boot(self) -> None:
        """After power or a reset, the card runs firmware from its flash. Little may be touched until that is done."""

    @abstractmethod
    def sign_of_use(self) -> str | None:
        """What another driver may have left, besides WPR2, that only a reset clears."""

    @abstractmethod
    def prepare(self, firmware: Firmware, meta: gsp.GspFwWprMeta, vram_bytes: int, libos: int) -> None:
        """Complete the metadata, and put all that `boot` and `unload` need in host memory. It writes no register."""

    @abstractmethod
    def boot(self) -> Sequence[Step]:
        """Up to the start of the GSP's RISC-V core."""

    @abstractmethod
    def run_sequence(self, payload: bytes) -> None:
        """What the GSP asks for while it starts."""

    @abstractmethod
    def unload(self) -> Sequence[Step]:
        """From a GSP that has suspended itself, to a card without WPR2."""

    @abstractmethod
    def mailboxes(self) -> list[str]:
        """Where firmware leaves its errors."""

    @abstractmethod
    def report(self) -> list[str]: ...
