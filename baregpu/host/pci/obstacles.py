"""Why this process cannot take a card, found without writing anything."""

import errno
from collections.abc import Iterable

from baregpu.core.units import MIB, format_bytes
from baregpu.host.interface import Host
from baregpu.host.pci import groups, link, lock, process, sysfs
from baregpu.host.pci.sysfs import PciInfo

MIN_PINNED_BYTES = 64 * MIB
"""Enough for rings, firmware and the buffers that copies pass through."""
SHARED_MEMORY = "/dev/shm"
AUDIO_CLASS = 0x0403


def obstacle(host: Host, info: PciInfo) -> str | None:
    """None if `claim` should succeed, or has. Otherwise one line, "cause; remedy", that calls the card "it".

    Any bound driver but vfio-pci is an obstacle, so ask about the vendor's own kernel driver first.
    """
    if lock.held_here(host, info.address):
        return None
    if info.driver not in (None, sysfs.VFIO_DRIVER):
        return (
            f"the kernel driver {info.driver} holds it; "
            f"run `echo {info.address} | sudo tee {info.folder}/driver/unbind`, or unload that driver"
        )
    try:
        if lock.held_elsewhere(host, info):
            return lock.busy_message(lock.path(info))
        if not info.bars:
            return "its BARs have no addresses; turn on Above 4G Decoding in the firmware, or boot with `pci=realloc`"
        group = groups.group_of(host, info.address)
        problem = _vfio_obstacle(host, info, group) if info.driver else _sysfs_obstacle(host, info, group)
        return problem or link.obstacle(host, info.address)
    except OSError as error:
        return f"its files cannot be read ({error}); see whether `lspci -s {info.address}` still lists it"


def _sysfs_obstacle(host: Host, info: PciInfo, group: groups.Group | None) -> str | None:
    if group and group.domain != "identity":
        return (
            "an IOMMU translates its DMA, which only VFIO can set up; "
            f"run {_bind_to_vfio(host, _own_functions(info, group))}, or boot with `iommu=pt`"
        )
    through_vfio = f"use VFIO: {_bind_to_vfio(host, _own_functions(info, group))}" if group else ""
    if mode := process.lockdown(host):
        return (
            f"the kernel is locked down ({mode}), which forbids mapping its BARs; "
            f"turn off Secure Boot, or {through_vfio or 'turn on the IOMMU and bind it to vfio-pci'}"
        )
    if process.sysfs_is_read_only(host):
        return "sysfs is mounted read-only; start the container with `--privileged`"
    if not all(host.may_open(f"{info.folder}/{name}") for name in ("config", "enable")):
        remedy = f"run the program with `sudo -E`{through_vfio and ', or '}{through_vfio}"
        return f"this user has no permission to write {info.folder}/config; {remedy}"
    return _pinning_obstacle(host) or _memlock_obstacle(host)


def _vfio_obstacle(host: Host, info: PciInfo, group: groups.Group | None) -> str | None:
    if group is None:
        return "vfio-pci holds it, but it has no IOMMU group; see why with `sudo dmesg | grep -i -e vfio -e iommu`"
    if others := [member for member, driver in group.drivers.items() if driver not in groups.HARMLESS_DRIVERS]:
        held = ", ".join(f"{group.drivers[member]} holds {_member_name(host, info, member)}" for member in others)
        return f"VFIO needs all of its IOMMU group, but {held}; run {_bind_to_vfio(host, others)}"
    for node in (groups.CONTAINER, group.node):
        if not host.exists(node):
            return f"{node} is missing; in a container, pass `--device {groups.CONTAINER} --device {group.node}`"
        if not host.may_open(node):
            return f"this user has no permission to open {node}; run `sudo setfacl -m u:$USER:rw {node}`"
    if group.fake and not process.has_capability(host, process.CAP_SYS_RAWIO):
        return "VFIO's no-IOMMU mode needs CAP_SYS_RAWIO; run the program with `sudo -E`, or turn on the IOMMU"
    if not any(lock.held_here(host, member) for member in group.drivers):
        try:
            host.open(group.node).close()  # A virtual machine, for one, does not take our lock.
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return lock.busy_message(group.node)
    return (_pinning_obstacle(host) if group.fake else None) or _memlock_obstacle(host)


def _pinning_obstacle(host: Host) -> str | None:
    if not process.sees_physical_addresses(host):
        return (
            f"without CAP_SYS_ADMIN, {process.PAGEMAP} hides the physical addresses that its DMA needs; "
            "run the program with `sudo -E`, or give a container `--cap-add SYS_ADMIN`"
        )
    try:
        host.open_pin_table(1).close()
    except OSError as error:
        return _memlock_obstacle(host) or (
            f"pages cannot be pinned for its DMA, because io_uring is not available ({error.strerror}); on Linux 5.13 "
            "or later, run `sudo sysctl kernel.io_uring_disabled=0`, or give a container "
            "`--security-opt seccomp=unconfined`"
        )
    if not host.may_open(SHARED_MEMORY):
        return f"its DMA memory cannot be kept in {SHARED_MEMORY}; run `sudo mount -t tmpfs tmpfs {SHARED_MEMORY}`"
    return None


def _memlock_obstacle(host: Host) -> str | None:
    limit = process.pin_limit(host)
    if limit is None or limit >= MIN_PINNED_BYTES:
        return None
    return (
        f"RLIMIT_MEMLOCK allows {format_bytes(limit)} of DMA memory, and it needs {format_bytes(MIN_PINNED_BYTES)} "
        f"or more; {process.MEMLOCK_REMEDY}"
    )


def _own_functions(info: PciInfo, group: groups.Group) -> list[str]:
    return [member for member in group.drivers if _same_device(member, info.address)]


def _same_device(one: str, other: str) -> bool:
    return one.rpartition(".")[0] == other.rpartition(".")[0]


def _member_name(host: Host, info: PciInfo, member: str) -> str:
    if _same_device(member, info.address) and sysfs.describe(host, member).class_code >> 8 == AUDIO_CLASS:
        return f"its audio function {member}"
    return member


def _bind_to_vfio(host: Host, addresses: Iterable[str]) -> str:
    steps = ["sudo modprobe vfio-pci"]
    for address in addresses:
        folder = f"{sysfs.DEVICES}/{address}"
        steps.append(f"echo vfio-pci | sudo tee {folder}/driver_override")
        if host.exists(f"{folder}/driver"):
            steps.append(f"echo {address} | sudo tee {folder}/driver/unbind")
        steps.append(f"echo {address} | sudo tee /sys/bus/pci/drivers_probe")
    return f"`{' && '.join(steps)}`"
