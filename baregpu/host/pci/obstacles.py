"""Why this process cannot take a card, found without writing anything."""

from baregpu.host.interface import Host
from baregpu.host.pci.sysfs import PciInfo


def obstacle(host: Host, info: PciInfo) -> str | None:
    """None if `claim` should succeed. Otherwise one line, "cause; remedy", that calls the card "it".

    Any bound driver but vfio-pci is an obstacle, so ask about the vendor's own kernel driver first.
    """
    raise NotImplementedError
