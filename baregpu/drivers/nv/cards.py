"""NVIDIA's cards on the bus, for the probes of `nv` and `cuda`. Only reads."""

from baregpu.host.interface import Host
from baregpu.host.pci import lock, sysfs

NVIDIA_VENDOR_ID = 0x10DE
DISPLAY_BASE_CLASS = 0x03
KERNEL_DRIVER = "nvidia"
MODULE_FOLDER = "/proc/driver/nvidia"


def scan(host: Host) -> list[sysfs.PciInfo]:
    return [info for info in sysfs.scan(host, NVIDIA_VENDOR_ID) if info.class_code >> 16 == DISPLAY_BASE_CLASS]


def module_must_stay_unloaded(host: Host) -> bool:
    """Whether nvidia is unloaded, and would take a card that somebody drives bare, or that we could.

    Its device files outlast it, and opening one loads it again (MODULE_ALIAS_CHARDEV_MAJOR in nv.c). So does cuInit.
    """
    return not host.exists(MODULE_FOLDER) and any(_is_for_bare_use(host, info) for info in scan(host))


def _is_for_bare_use(host: Host, info: sysfs.PciInfo) -> bool:
    from baregpu.drivers.nv.pci import models

    if info.driver:
        return False
    try:
        return models.obstacle(host, info) is None or lock.held_elsewhere(host, info)
    except OSError:
        return False
