"""The GPUs that KFD lists in sysfs (kfd_topology.c)."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from baregpu.autogen import kfd
from baregpu.core.chips import CHIPS
from baregpu.host.interface import Host

KFD_DEVICE = "/dev/kfd"
NODES = "/sys/devices/virtual/kfd/kfd/topology/nodes"
VRAM_HEAP_TYPES = (1, 2)
"""The frame buffer, with and without CPU access."""


@dataclass(frozen=True)
class Node:
    gpu_id: int
    properties: Mapping[str, int]
    vram_bytes: int
    number: int = 0
    links: Mapping[int, int] = field(default_factory=dict)
    """The type of its link to each node whose memory it reaches. KFD has weighed BAR sizes, chipset and IOMMU."""

    def link_to(self, other: "Node") -> int | None:
        link = self.links.get(other.number)
        # Over PCIe, the driver knows how to make writes arrive only for RDNA.
        if link != kfd.HSA_IOLINK_TYPE_XGMI and "gfx942" in (self.chip, other.chip):
            return None
        return link

    @property
    def chip(self) -> str:
        version = self.properties.get("gfx_target_version", 0)
        return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else "unknown"

    @property
    def pci_address(self) -> str:
        location = self.properties["location_id"] & ~self._partition
        return f"{self.properties.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 0x1F:02x}.{location & 7}"

    @property
    def _partition(self) -> int:
        """An MI300 can be split into several nodes, whose numbers stand in for the PCI function."""
        return self.properties.get("location_id", 0) & 7 if self.chip == "gfx942" else 0

    @property
    def render_node(self) -> str:
        return f"/dev/dri/renderD{self.properties['drm_render_minor']}"

    @property
    def compute_units(self) -> int:
        return self.properties["simd_count"] // self.properties["simd_per_cu"]

    @property
    def xccs(self) -> int:
        return self.properties.get("num_xcc") or 1

    @property
    def shader_engines(self) -> int:
        return self.properties["array_count"] // self.properties["simd_arrays_per_engine"]


def gpu_nodes(host: Host) -> list[Node]:
    nodes = []
    for name in sorted(host.list_dir(NODES), key=int) if host.exists(NODES) else []:
        try:
            gpu_id = int(host.read_text(f"{NODES}/{name}/gpu_id"))
            if gpu_id:  # CPUs are nodes too
                folder = f"{NODES}/{name}"
                properties = _read_properties(host, folder)
                nodes.append(Node(gpu_id, properties, _vram_bytes(host, folder), int(name), _links(host, folder)))
        except PermissionError:
            continue  # a container's device cgroup hides this GPU
    return nodes


def obstacle(host: Host, node: Node) -> str | None:
    """Why this process cannot use the GPU, and the remedy."""
    if node.chip not in CHIPS:
        supported = ", ".join(chip.name for chip in CHIPS.values() if chip.vendor == "amd")
        if node.chip == "unknown":
            return f"this kernel does not name the chip; baregpu drives {supported}, from Linux 6.1 on"
        return f"{node.chip} is not supported; baregpu drives {supported}"
    for path in (KFD_DEVICE, node.render_node):
        if not host.exists(path):
            return (
                f"{path} is missing; in a container, pass `--device {KFD_DEVICE} --device {node.render_node}`, "
                "and otherwise run `sudo udevadm trigger`"
            )
        if not host.may_open(path):
            return f"no permission to open {path}; run `sudo usermod -aG render,video $USER`, and log in again"
    return None


def _read_properties(host: Host, folder: str) -> dict[str, int]:
    rows = (line.split() for line in host.read_text(f"{folder}/properties").splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdigit()}


def _links(host: Host, folder: str) -> dict[int, int]:
    links = {}
    for kind in ("p2p_links", "io_links"):
        for name in host.list_dir(f"{folder}/{kind}") if host.exists(f"{folder}/{kind}") else []:
            with contextlib.suppress(PermissionError):  # it leads to a GPU that the container hides
                link = _read_properties(host, f"{folder}/{kind}/{name}")
                links[link["node_to"]] = link["type"]
    return links


def _vram_bytes(host: Host, folder: str) -> int:
    names = host.list_dir(f"{folder}/mem_banks") if host.exists(f"{folder}/mem_banks") else []
    banks = [_read_properties(host, f"{folder}/mem_banks/{name}") for name in names]
    return sum(bank["size_in_bytes"] for bank in banks if bank["heap_type"] in VRAM_HEAP_TYPES)
