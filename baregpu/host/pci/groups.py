"""IOMMU groups: the sets of functions that an IOMMU cannot tell apart (Documentation/driver-api/vfio.rst)."""

from typing import NamedTuple

from baregpu.host.interface import Host
from baregpu.host.pci import sysfs

CONTAINER = "/dev/vfio/vfio"
HARMLESS_DRIVERS = (None, sysfs.VFIO_DRIVER, "pci-stub", "pcieport")
"""They do no DMA through the kernel (driver_managed_dma), and so leave a group to VFIO."""


class Group(NamedTuple):
    number: str
    domain: str
    """The kind of translation that Linux sets up by default: "identity", "DMA", "DMA-FQ"..."""
    fake: bool
    """VFIO made it up, in its no-IOMMU mode."""
    drivers: dict[str, str | None]
    """Of each member, by address."""

    @property
    def node(self) -> str:
        return f"/dev/vfio/{'noiommu-' if self.fake else ''}{self.number}"


def group_of(host: Host, address: str) -> Group | None:
    folder = f"{sysfs.DEVICES}/{address}/iommu_group"
    number = sysfs.link_name(host, folder)
    if number is None:
        return None
    members = host.list_dir(f"{folder}/devices")
    drivers = {member: sysfs.link_name(host, f"{folder}/devices/{member}/driver") for member in members}
    fake = host.optional_text(f"{folder}/name") == "vfio-noiommu"
    return Group(number, host.optional_text(f"{folder}/type"), fake, drivers)
