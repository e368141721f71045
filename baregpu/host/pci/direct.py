"""A function that no driver holds, reached through its files in sysfs (drivers/pci/pci-sysfs.c)."""

from contextlib import AbstractContextManager, closing

from baregpu.host.interface import DeviceFile
from baregpu.host.pci.access import Access
from baregpu.host.pci.config import ConfigSpace
from baregpu.host.pci.pinned import PinnedMemory


class SysfsAccess(Access):
    name = "sysfs"

    def open(self, dma_bits: int) -> None:
        host, info = self.host, self.info
        self.config = ConfigSpace(info.address, self.files.enter_context(closing(host.open(f"{info.folder}/config"))))
        self.dma = self.files.enter_context(closing(PinnedMemory(host, info.address, dma_bits)))
        # With no driver to say that the card is busy, Linux may suspend the bridges above it.
        if host.optional_text(f"{info.folder}/power/control") == "auto":
            host.write_text(f"{info.folder}/power/control", "on")
        # This is a count, which an owner that was killed has left at 1.
        if not self._enabled():
            host.write_text(f"{info.folder}/enable", "1")

    def bar_file(self, bar: int) -> AbstractContextManager[tuple[DeviceFile, int]]:
        return self.sysfs_bar_file(f"resource{bar}")

    def reset(self) -> None:
        self.host.write_text(f"{self.info.folder}/reset", "1")

    def shut_down(self) -> None:
        if self._enabled():
            self.host.write_text(f"{self.info.folder}/enable", "0")

    def _enabled(self) -> bool:
        return int(self.host.read_text(f"{self.info.folder}/enable")) > 0
