"""AMD GPUs: PM4 and SDMA encoders over a transport. docs/amd.md explains the choices.

Probing runs whenever a program asks for the default device, so it imports little.
"""

import functools
from collections.abc import Callable

from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import format_bytes
from baregpu.drivers.am.kfd import topology
from baregpu.hcq.device import Device
from baregpu.hcq.registry import Candidate
from baregpu.host.interface import Host

PCI_DEVICES = "/sys/bus/pci/devices"
AMDGPU_DEVICES = "/sys/bus/pci/drivers/amdgpu"
AMD_VENDOR_ID = 0x1002
GPU_BASE_CLASSES = (0x03, 0x12)
"""Display controllers, and the accelerators that have no display."""


def probe(host: Host) -> list[Candidate]:
    """Every AMD GPU in the order of its PCI address, so that its number does not depend on who drives it."""
    nodes = topology.gpu_nodes(host)
    found: list[tuple[str, Callable[[str], Candidate]]] = [
        (node.pci_address, functools.partial(_kfd_candidate, host, node)) for node in nodes
    ]
    offered = {node.pci_address for node in nodes}
    for address in _pci_gpus(host):
        if address not in offered:
            found.append((address, functools.partial(_candidate_without_kfd, host, address)))
    found.sort(key=lambda entry: entry[0])
    return [describe(f"amd:{number}") for number, (_, describe) in enumerate(found)]


def _kfd_candidate(host: Host, node: topology.Node, name: str) -> Candidate:
    def open_device() -> Device:
        from baregpu.drivers.am.device import AmdDevice
        from baregpu.drivers.am.kfd.transport import KfdTransport

        return AmdDevice(host, name, KfdTransport(host, node))

    description = f"{node.compute_units} CUs, {format_bytes(node.vram_bytes)}, PCI {node.pci_address}, KFD"
    return Candidate(name, node.chip, description, open_device, topology.obstacle(host, node))


def _candidate_without_kfd(host: Host, address: str, name: str) -> Candidate:
    if host.exists(f"{AMDGPU_DEVICES}/{address}"):
        problem = (
            "amdgpu drives it, but KFD does not offer it to this process; in a container, pass "
            "`--device /dev/kfd --device /dev/dri`, and otherwise see why with `sudo dmesg | grep -i kfd`"
        )
    elif host.exists(f"{PCI_DEVICES}/{address}/driver"):
        problem = (
            "a driver other than amdgpu holds it; hand it over with "
            f"`echo {address} | sudo tee {PCI_DEVICES}/{address}/driver/unbind {AMDGPU_DEVICES}/bind`"
        )
    elif host.exists(AMDGPU_DEVICES):
        problem = f"amdgpu has not taken it; run `echo {address} | sudo tee {AMDGPU_DEVICES}/bind`"
    else:
        problem = "amdgpu is not loaded; run `sudo modprobe amdgpu`"

    def refuse() -> Device:
        raise DeviceUnavailable(f"{name} cannot be used: {problem}")

    return Candidate(name, "unknown", f"PCI {address}", refuse, problem)


def _pci_gpus(host: Host) -> list[str]:
    """From what Linux noted at boot: reading these files does not reach the devices."""

    def is_amd_gpu(address: str) -> bool:
        try:
            return (
                int(host.read_text(f"{PCI_DEVICES}/{address}/vendor"), 16) == AMD_VENDOR_ID
                and int(host.read_text(f"{PCI_DEVICES}/{address}/class"), 16) >> 16 in GPU_BASE_CLASSES
            )
        except OSError:
            return False  # it was unplugged meanwhile

    return list(filter(is_amd_gpu, host.list_dir(PCI_DEVICES))) if host.exists(PCI_DEVICES) else []
