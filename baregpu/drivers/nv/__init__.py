"""NVIDIA GPUs: GPFIFO and QMD encoders over a transport. docs/nvidia.md explains the choices.

Probing runs whenever a program asks for the default device, so it imports little.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from baregpu.core.errors import DeviceUnavailable
from baregpu.drivers.nv import cards
from baregpu.drivers.nv.rm.files import CONTROL_NODE, denied, missing
from baregpu.hcq.device import Device
from baregpu.hcq.registry import Candidate
from baregpu.host.interface import Host
from baregpu.host.pci import sysfs

if TYPE_CHECKING:
    from baregpu.drivers.nv.rm.probing import Node

DEVICE_IDS = {
    "sm_86": (range(0x2200, 0x2300), range(0x2400, 0x2600)),
    "sm_89": (range(0x2680, 0x2900),),
    "sm_90": (range(0x2300, 0x2380),),
    "sm_120": (range(0x2B80, 0x2E00), range(0x2F00, 0x2F80)),
}
"""A chip's PCI device ids lie together (g_nv_name_released.h). Opening the card asks RM."""


def probe(host: Host) -> list[Candidate]:
    """The kernel driver's cards come first, so that a bare card beside them does not change their numbers."""
    on_bus = cards.scan(host)
    others = [info for info in on_bus if info.driver != cards.KERNEL_DRIVER]
    held = [info for info in on_bus if info.driver == cards.KERNEL_DRIVER]
    found = _through_kernel_driver(host)
    if isinstance(found, str):
        problem = found
        found = [_held_candidate(info, f"nv:{number}", problem) for number, info in enumerate(held)]
        if not on_bus and host.exists(CONTROL_NODE):
            found = [_unusable("nv:0", "unknown", CONTROL_NODE, problem)]
    return found + [
        _bare_candidate(host, info, f"nv:{number}", spare=bool(held)) for number, info in enumerate(others, len(found))
    ]


def _through_kernel_driver(host: Host) -> list[Candidate] | str:
    """Its cards, or why it cannot be asked."""
    if not host.exists(CONTROL_NODE):
        return missing(CONTROL_NODE, "-u -c 0")
    if not host.may_open(CONTROL_NODE):
        return denied(CONTROL_NODE)
    if cards.module_must_stay_unloaded(host):
        return "the nvidia module is not loaded"
    from baregpu.drivers.nv.rm import probing

    try:
        nodes = probing.gpu_nodes(host)
    except DeviceUnavailable as error:
        return str(error)
    return [_candidate(host, node, f"nv:{number}", probing.obstacle(host, node)) for number, node in enumerate(nodes)]


def _chip(device_id: int) -> str:
    return next((chip for chip, spans in DEVICE_IDS.items() if any(device_id in span for span in spans)), "unknown")


def _candidate(host: Host, node: Node, name: str, problem: str | None) -> Candidate:
    def open_device() -> Device:
        from baregpu.drivers.nv.device import NvDevice
        from baregpu.drivers.nv.rm.transport import IoctlTransport

        return NvDevice(host, name, IoctlTransport(host, node))

    chip = _chip(node.device_id)
    if chip == "unknown":
        problem = f"baregpu drives only {', '.join(DEVICE_IDS)}, not device {node.device_id:#06x}"
    return Candidate(name, chip, f"PCI {node.pci_address}, NVIDIA's driver {node.version}", open_device, problem)


def _bare_candidate(host: Host, info: sysfs.PciInfo, name: str, *, spare: bool) -> Candidate:
    from baregpu.drivers.nv.pci import models

    model, problem = models.model_of(info), models.obstacle(host, info)

    def open_device() -> Device:
        if problem is not None:
            raise DeviceUnavailable(f"{name} cannot be used: {problem}")
        from baregpu.drivers.nv.pci.device import PciDevice

        return PciDevice(host, name, info)

    description = f"{model.name}, PCI {info.address}, bare PCIe" if model else f"PCI {info.address}"
    return Candidate(name, _chip(info.device), description, open_device, problem, bare=True, spare=spare)


def _held_candidate(info: sysfs.PciInfo, name: str, problem: str) -> Candidate:
    from baregpu.drivers.nv.pci import models

    if models.model_of(info):
        problem += f"; or free it for bare PCIe with `echo {info.address} | sudo tee {info.folder}/driver/unbind`"
    return _unusable(name, _chip(info.device), f"PCI {info.address}", problem)


def _unusable(name: str, chip: str, description: str, problem: str) -> Candidate:
    def refuse() -> Device:
        raise DeviceUnavailable(problem)

    return Candidate(name, chip, description, refuse, problem)
