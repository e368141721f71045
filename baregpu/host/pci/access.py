"""The two ways into a function have this in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

from baregpu.host.interface import DeviceFile, Host
from baregpu.host.pci.config import ConfigSpace
from baregpu.host.pci.dma import DmaSource
from baregpu.host.pci.sysfs import PciInfo


class Access(ABC):
    """Failures are OSErrors, unless there is more to say."""

    name: str
    isolated = False
    dma_bits: int
    config: ConfigSpace
    dma: DmaSource

    def __init__(self, host: Host, info: PciInfo) -> None:
        self.host = host
        self.info = info
        self.files = ExitStack()
        """Closing them writes nothing, so a forked child may do it."""

    @abstractmethod
    def open(self, dma_bits: int) -> None:
        """Set `config` and `dma`, and have Linux power the function up."""

    @abstractmethod
    def bar_file(self, bar: int) -> AbstractContextManager[tuple[DeviceFile, int]]:
        """The file that maps a BAR uncached, and the BAR's offset in it."""

    @abstractmethod
    def reset(self) -> None:
        """Have Linux reset the function. It saves config space, waits for the function's return, and restores it."""

    def route_interrupts(self, eventfd: int) -> bool:
        return False

    def shut_down(self) -> None:  # noqa: B027
        """Undo what closing the files does not."""

    @contextmanager
    def sysfs_bar_file(self, name: str) -> Iterator[tuple[DeviceFile, int]]:
        with closing(self.host.open(f"{self.info.folder}/{name}")) as file:
            yield file, 0
