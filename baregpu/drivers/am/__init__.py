"""AMD GPUs: PM4, AQL and SDMA encoders over a transport. docs/amd.md explains the choices.

Probing runs whenever a program asks for the default device, so it imports little.
"""

import functools
from collections.abc import Callable

from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import format_bytes
from baregpu.drivers.am.kfd import topology
from baregpu.drivers.am.kfd.sensors import read_sensors
from baregpu.drivers.am.pci import models
from baregpu.hcq.device import Device
from baregpu.hcq.registry import Candidate
from baregpu.host.interface import Host
from baregpu.host.pci import sysfs

AMDGPU = f"{sysfs.DRIVERS}/amdgpu"
AMD_VENDOR_ID, NVIDIA_VENDOR_ID = 0x1002, 0x10DE
GPU_BASE_CLASSES = (0x03, 0x12)
"""Display controllers, and the accelerators that have no display."""
OTHER_DRIVERS = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/kgsl-3d0")
"""Signs of GPUs that may come to share host memory with ours."""


def probe(host: Host) -> list[Candidate]:
    """Every AMD GPU in the order of its PCI address, so that its number does not depend on who drives it."""
    nodes = topology.gpu_nodes(host)
    offered = {node.pci_address for node in nodes}
    others = [
        info
        for info in sysfs.scan(host, AMD_VENDOR_ID)
        if info.class_code >> 16 in GPU_BASE_CLASSES and info.address not in offered
    ]
    mixed = any(info.driver != "amdgpu" for info in others) or (bool(nodes) and _has_other_vendors(host))
    found: list[tuple[str, Callable[[str], Candidate]]] = [
        *((node.pci_address, functools.partial(_kfd_candidate, host, node, mixed)) for node in nodes),
        *((info.address, functools.partial(_candidate_without_kfd, host, info)) for info in others),
    ]
    found.sort(key=lambda entry: entry[0])
    return [describe(f"amd:{number}") for number, (_, describe) in enumerate(found)]


def _has_other_vendors(host: Host) -> bool:
    """A bare NVIDIA card shows only on the bus."""
    return any(map(host.exists, OTHER_DRIVERS)) or any(
        info.class_code >> 16 in GPU_BASE_CLASSES and info.driver in (None, sysfs.VFIO_DRIVER)
        for info in sysfs.scan(host, NVIDIA_VENDOR_ID)
    )


def _kfd_candidate(host: Host, node: topology.Node, mixed: bool, name: str) -> Candidate:
    def open_device() -> Device:
        from baregpu.drivers.am.device import AmdDevice
        from baregpu.drivers.am.kfd.transport import KfdTransport

        return AmdDevice(host, name, KfdTransport(host, node, mixed))

    description = f"{node.compute_units} CUs, {format_bytes(node.vram_bytes)}, PCI {node.pci_address}, KFD"
    sensors = functools.partial(read_sensors, host, node)
    return Candidate(name, node.chip, description, open_device, topology.obstacle(host, node), sensors)


def _candidate_without_kfd(host: Host, info: sysfs.PciInfo, name: str) -> Candidate:
    model = models.MODELS.get(info.device)
    description = f"PCI {info.address}"
    problem: str | None
    if info.driver == "amdgpu":
        problem = (
            "amdgpu drives it, but KFD does not offer it to this process; in a container, pass "
            "`--device /dev/kfd --device /dev/dri`, and otherwise see why with `sudo dmesg | grep -i kfd`"
        )
        if model:
            problem += f"; or free it for bare PCIe with `echo {info.address} | sudo tee {info.folder}/driver/unbind`"
    elif model is None:
        known = " and ".join(known.name for known in models.MODELS.values())
        problem = f"without amdgpu, baregpu drives only Radeon {known} cards, not device {info.device:#06x}; "
        problem += _way_to_amdgpu(host, info)
    else:
        description = f"{model.name}, {description}, bare PCIe"
        problem = models.obstacle(host, info)

    def open_device() -> Device:
        if problem is not None:
            raise DeviceUnavailable(f"{name} cannot be used: {problem}")
        from baregpu.drivers.am.pci.device import PciDevice

        return PciDevice(host, name, info)

    return Candidate(name, model.chip if model else "unknown", description, open_device, problem, bare=True)


def _way_to_amdgpu(host: Host, info: sysfs.PciInfo) -> str:
    if info.driver:
        return f"hand it over with `echo {info.address} | sudo tee {info.folder}/driver/unbind {AMDGPU}/bind`"
    return (
        f"run `echo {info.address} | sudo tee {AMDGPU}/bind`" if host.exists(AMDGPU) else "run `sudo modprobe amdgpu`"
    )
