"""The PCI functions of a machine, from what Linux noted when it found them. Reading this wakes no device."""

import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple

from baregpu.host.interface import Host

DEVICES = "/sys/bus/pci/devices"
DRIVERS = "/sys/bus/pci/drivers"
VFIO_DRIVER = "vfio-pci"
BAR_COUNT = 6

# include/linux/ioport.h
IORESOURCE_MEM = 0x200
IORESOURCE_PREFETCH = 0x2000
IORESOURCE_UNSET = 0x20000000

_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


class Bar(NamedTuple):
    """A window of the device's memory or registers."""

    address: int
    """Where it lies in the CPU's physical address space."""
    size: int
    prefetchable: bool


class PciInfo(NamedTuple):
    address: str
    """Such as "0000:03:00.0"."""
    vendor: int
    device: int
    revision: int
    subsystem_vendor: int
    subsystem_device: int
    class_code: int
    """Base class, subclass and programming interface, a byte each: 0x030000 is a VGA controller."""
    driver: str | None
    """The kernel driver that is bound to it."""
    bars: Mapping[int, Bar]
    """The memory BARs that have an address, by index."""

    @property
    def folder(self) -> str:
        return f"{DEVICES}/{self.address}"


def scan(host: Host, vendor: int | None = None) -> list[PciInfo]:
    """Every function, or those of one vendor, in the order of their addresses."""
    found = []
    for address in host.list_dir(DEVICES) if host.exists(DEVICES) else []:
        try:
            if vendor is None or _number(host, address, "vendor") == vendor:
                found.append(describe(host, address))
        except OSError:
            continue  # It was unplugged meanwhile.
    return found


def describe(host: Host, address: str) -> PciInfo:
    """One function as it is now. OSError if there is none."""
    names = ("vendor", "device", "revision", "subsystem_vendor", "subsystem_device", "class")
    vendor, device, revision, subvendor, subdevice, class_code = (_number(host, address, name) for name in names)
    driver = link_name(host, f"{DEVICES}/{address}/driver")
    bars = {index: bar for index, bar in _resources(host, address).items() if index < BAR_COUNT}
    return PciInfo(address, vendor, device, revision, subvendor, subdevice, class_code, driver, bars)


def bridges_above(host: Host, address: str) -> list[str]:
    """The bridges between a function and its root complex, the nearest first."""
    parents = host.read_link(f"{DEVICES}/{address}").split("/")[:-1]
    return [name for name in reversed(parents) if _ADDRESS.fullmatch(name)]


def windows(host: Host, address: str) -> list[range]:
    """The physical addresses that a function answers to or, if it is a bridge, passes on."""
    return [range(bar.address, bar.address + bar.size) for bar in _resources(host, address).values()]


def link_name(host: Host, path: str) -> str | None:
    """The last part of a link's target, or None if there is no such link."""
    try:
        return posixpath.basename(host.read_link(path))
    except FileNotFoundError:
        return None


def _number(host: Host, address: str, name: str) -> int:
    return int(host.read_text(f"{DEVICES}/{address}/{name}"), 16)


def _resources(host: Host, address: str) -> dict[int, Bar]:
    bars = {}
    for index, line in enumerate(host.read_text(f"{DEVICES}/{address}/resource").splitlines()):
        start, end, flags = (int(word, 16) for word in line.split())
        if start and flags & IORESOURCE_MEM and not flags & IORESOURCE_UNSET:
            bars[index] = Bar(start, end - start + 1, bool(flags & IORESOURCE_PREFETCH))
    return bars
