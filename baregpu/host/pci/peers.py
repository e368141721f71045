"""Whether one function's reads and writes arrive at another (drivers/pci/p2pdma.c).

PCIe promises that only within a switch. Many root complexes drop such reads, and nothing reports it.
"""

from contextlib import suppress

from baregpu.host.interface import Host
from baregpu.host.pci import sysfs

AMD_PROCESSORS = 0x1022
"""All since Zen pass them on, and older ones have no BAR that could show all of a card's memory."""
INTEL = 0x8086
INTEL_HOST_BRIDGES = (0x2020, 0x2030, 0x2031, 0x2032, 0x2033, 0x09A2)
"""Xeons from Skylake on."""


def routed(host: Host, first: str, second: str) -> bool:
    chains = [sysfs.bridges_above(host, address) for address in (first, second)]
    if not all(chains):
        return False  # In a virtual machine, there is no telling what lies between them.
    # For an IOMMU, Linux has switches send everything up to the root complex (ACS).
    if not set(chains[0]).isdisjoint(chains[1]) and not host.exists(f"{sysfs.DEVICES}/{first}/iommu_group"):
        return True
    return all(_root_forwards(host, chain[-1]) for chain in chains)


def _root_forwards(host: Host, port: str) -> bool:
    for address in (port, f"{port.rpartition(':')[0]}:00.0"):
        with suppress(OSError):
            bridge = sysfs.describe(host, address)
            if bridge.vendor == AMD_PROCESSORS or (bridge.vendor == INTEL and bridge.device in INTEL_HOST_BRIDGES):
                return True
    return False
