"""The cards of NVIDIA's kernel driver. Only its control file is opened, which starts no GPU."""

import contextlib
import ctypes
from dataclasses import dataclass

from baregpu.autogen import nv_abi, nv_rm
from baregpu.drivers.nv.rm.files import CONTROL_NODE, UVM_NODE, denied, escape, gpu_node, missing, open_node
from baregpu.host.interface import Host


@dataclass(frozen=True, kw_only=True)
class Node:
    version: str
    """The driver's."""
    gpu_id: int
    minor: int
    device_id: int
    pci_address: str


class Cards(ctypes.Structure):
    _fields_ = (("cards", nv_rm.nv_ioctl_card_info_t * nv_rm.NV_MAX_DEVICES),)


def gpu_nodes(host: Host) -> list[Node]:
    """In the order of their PCI addresses."""
    with contextlib.closing(open_node(host, CONTROL_NODE)) as control:
        version, listing = nv_rm.nv_ioctl_rm_api_version_t(cmd=nv_rm.NV_RM_API_VERSION_CMD_QUERY), Cards()
        escape(control, "CHECK_VERSION_STR", version)
        escape(control, "CARD_INFO", listing)
    nodes = [
        Node(
            version=bytes(version.versionString).partition(b"\0")[0].decode(errors="replace"),
            gpu_id=card.gpu_id,
            minor=card.minor_number,
            device_id=pci.device_id,
            pci_address=f"{pci.domain:04x}:{pci.bus:02x}:{pci.slot:02x}.{pci.function}",
        )
        for card in listing.cards
        if card.valid and (pci := card.pci_info)
    ]
    # In a container the driver lists all the machine's cards, but only ours have files.
    ours = [node for node in nodes if host.exists(gpu_node(node.minor))]
    return sorted(ours or nodes, key=lambda node: node.pci_address)


def obstacle(host: Host, node: Node) -> str | None:
    try:
        nv_abi.select(node.version)
    except ValueError as error:
        return f"{error}; use the card through libcuda, as a cuda device"
    for path, option in ((gpu_node(node.minor), f"-c {node.minor}"), (UVM_NODE, "-u -c 0")):
        if not host.exists(path):
            return missing(path, option)
        if not host.may_open(path):
            return denied(path)
    return None
