"""The graphics engine's context buffers, which the driver allocates and promotes (nouveau's r535/gr.c)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from baregpu.autogen import nv_gsp_rm as internal
from baregpu.autogen import nv_rpc as rpc
from baregpu.autogen import nv_status as nv
from baregpu.core.units import KIB, align_up
from baregpu.mockgpu.nv.card import Card
from baregpu.mockgpu.nv.pci.gsp.manager import Manager, control, manager_of
from baregpu.mockgpu.nv.pci.gsp.spaces import DriverSpace
from baregpu.mockgpu.nv.pci.physical import Aperture, Unreachable
from baregpu.mockgpu.nvrm import engines
from baregpu.mockgpu.nvrm.channels import GpuChannel
from baregpu.mockgpu.nvrm.gpu import BIG_PAGE, PAGE
from baregpu.mockgpu.nvrm.groups import SUBCONTEXTS, Group
from baregpu.mockgpu.nvrm.objects import Subdevice
from baregpu.mockgpu.nvrm.status import Failed, not_modelled
from baregpu.mockgpu.pci.tlb import Miss

ABSENT = 0xFFFFFFFF
STATE = b"GR context state"
"""What an initialised buffer starts and ends with."""
SOURCE = "(r535_gr_promote_ctx)"


class Kind(NamedTuple):
    """The sizes are made up, and as uneven as a real card's."""

    engine: str
    """Its place in the table of sizes: the end of NV0080_CTRL_FIFO_GET_ENGINE_CONTEXT_PROPERTIES_ENGINE_ID_*."""
    fixed_bytes: int
    bytes_per_tpc: int = 0
    alignment: int = PAGE
    initialised: bool = True
    mapped: bool = True

    def size(self, card: Card) -> int:
        return self.fixed_bytes + self.bytes_per_tpc * card.tpcs


def _id(name: str) -> int:
    return int(getattr(internal, f"NV2080_CTRL_GPU_PROMOTE_CTX_BUFFER_ID_{name}"))


KINDS = {
    "MAIN": Kind("GRAPHICS", 0x48700, 0x3000),
    "PATCH": Kind("GRAPHICS_PATCH", 0x3E00, 0x40),
    "BUFFER_BUNDLE_CB": Kind("GRAPHICS_BUNDLE_CB", 0x3000, alignment=0x100, initialised=False),
    "PAGEPOOL": Kind("GRAPHICS_PAGEPOOL_GLOBAL", 0x20000, alignment=0x100, initialised=False),
    "ATTRIBUTE_CB": Kind("GRAPHICS_ATTRIBUTE_CB", 0x1200, 0x18000, initialised=False),
    "RTV_CB_GLOBAL": Kind("GRAPHICS_RTV_CB_GLOBAL", 0x80000, alignment=0x100, initialised=False),
    "FECS_EVENT": Kind("GRAPHICS_FECS_EVENT", 64 * KIB),
    "PRIV_ACCESS_MAP": Kind("GRAPHICS_PRIV_ACCESS_MAP", 512 * KIB, mapped=False),
    "UNRESTRICTED_PRIV_ACCESS_MAP": Kind("GRAPHICS_PRIV_ACCESS_MAP", 512 * KIB),
}
"""The golden context needs them all."""
PRIVATE = ("MAIN", "PATCH")
"""Each later context needs its own. nouveau maps the others for it too, but tinygrad computes without."""
NAMES = {_id(name): name for name in (*KINDS, "PM", "GFXP_POOL", "GFXP_CTRL_BLK", "GLOBAL_PRIV_ACCESS_MAP")}


@dataclass(frozen=True, slots=True)
class Buffer:
    """Its two halves may come in separate calls."""

    physical: tuple[Aperture, int] | None = None
    virtual: int = 0


def required_bytes(name: str, card: Card) -> int:
    """A header for each subcontext follows the main buffer (kgraphicsGetMainCtxBufferSize)."""
    size = KINDS[name].size(card)
    return align_up(size, PAGE) + SUBCONTEXTS * PAGE if name == "MAIN" else size


def check_context(channel: GpuChannel, *, golden: bool) -> None:
    """Raise Failed unless the engine could load the channel's context."""
    manager = manager_of(channel)
    buffers = manager.contexts.get(channel.group, {})
    whose = "the golden context, which the first graphics object makes," if golden else "the channel's context"
    for name, kind in KINDS.items():
        buffer, needed = buffers.get(_id(name), Buffer()), golden or name in PRIVATE
        if needed and kind.initialised and not buffer.physical:
            raise Failed(nv.NV_ERR_INVALID_STATE, f"{whose} needs {name} promoted with bInitialize {SOURCE}")
        if needed and kind.mapped and not buffer.virtual:
            raise Failed(nv.NV_ERR_INVALID_STATE, f"{whose} needs {name} promoted with a virtual address {SOURCE}")
        if buffer.virtual:
            _check_mapping(channel, name, buffer)
    for number, buffer in (*(manager.global_buffers or {}).items(), *buffers.items()):
        try:
            intact = not buffer.physical or manager.mmu.memory.read(*buffer.physical, len(STATE)) == STATE
        except Unreachable:
            intact = False
        if not intact:
            raise Failed(nv.NV_ERR_INVALID_STATE, f"{NAMES[number]} has lost what the firmware wrote to it {SOURCE}")


def make_golden_context(channel: GpuChannel) -> dict[int, Buffer]:
    """Gives the buffers that must outlive the channel (r535_gr_oneinit)."""
    check_context(channel, golden=True)
    buffers = manager_of(channel).contexts[channel.group]
    return {_id(name): buffers[_id(name)] for name in KINDS if name not in PRIVATE}


def _check_mapping(channel: GpuChannel, name: str, buffer: Buffer) -> None:
    assert isinstance(channel.space, DriverSpace)
    size = required_bytes(name, channel.adapter.card)
    for offset in (*range(0, size, BIG_PAGE), size - 1):
        where = f"byte {offset:#x} of {name}, at {buffer.virtual + offset:#x},"
        try:
            aperture, address = channel.space.translator.resolve(buffer.virtual + offset)
        except Miss as miss:
            raise Failed(nv.NV_ERR_INVALID_STATE, f"{where} is not mapped: {miss} {SOURCE}") from None
        if buffer.physical and (aperture, address - offset) != buffer.physical:
            raise Failed(nv.NV_ERR_INVALID_STATE, f"{where} does not lead to its gpuPhysAddr {SOURCE}")


@control(
    internal.NV2080_CTRL_CMD_INTERNAL_STATIC_KGR_GET_CONTEXT_BUFFERS_INFO,
    internal.NV2080_CTRL_INTERNAL_STATIC_GR_GET_CONTEXT_BUFFERS_INFO_PARAMS,
)
def _describe_buffers(subdevice: Subdevice, params: Any) -> None:
    table, prefix = (
        params.engineContextBuffersInfo[0].engine,
        "NV0080_CTRL_FIFO_GET_ENGINE_CONTEXT_PROPERTIES_ENGINE_ID_",
    )
    for entry in table:
        entry.size = entry.alignment = ABSENT
    # nouveau takes the page pool's size from another entry than NVIDIA's driver, and that works.
    for kind in (*KINDS.values(), KINDS["PAGEPOOL"]._replace(engine="GRAPHICS_PAGEPOOL")):
        entry = table[getattr(internal, prefix + kind.engine)]
        entry.size, entry.alignment = kind.size(subdevice.adapter.card), kind.alignment


@control(internal.NV2080_CTRL_CMD_GPU_PROMOTE_CTX, internal.NV2080_CTRL_GPU_PROMOTE_CTX_PARAMS)
def _promote(subdevice: Subdevice, params: internal.NV2080_CTRL_GPU_PROMOTE_CTX_PARAMS) -> None:
    manager = manager_of(subdevice)
    target = manager.client(params.hChanClient).lookup(params.hObject)
    group = target.group if isinstance(target, GpuChannel) else target
    if params.engineType != engines.GRAPHICS:
        raise not_modelled("contexts of other engines than the graphics engine")
    if not isinstance(group, Group) or group.engine != engines.GRAPHICS:
        raise Failed(nv.NV_ERR_INVALID_OBJECT, f"{target} is no channel or group of the graphics engine {SOURCE}")
    if not 0 < params.entryCount <= len(params.promoteEntry) or params.hVirtMemory or params.virtAddress or params.size:
        reason = "it takes 1 to 16 entries, and then no hVirtMemory, virtAddress or size (ctrl2080gpu.h)"
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
    buffers = dict(manager.contexts.get(group, {}))
    for entry in params.promoteEntry[: params.entryCount]:
        buffers[entry.bufferId] = _take_entry(manager, entry, buffers.get(entry.bufferId, Buffer()))
    manager.contexts[group] = buffers


def _take_entry(manager: Manager, entry: Any, known: Buffer) -> Buffer:
    if entry.bufferId not in NAMES:
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"no buffer has the id {entry.bufferId} (ctrl2080gpu.h)")
    name, physical = NAMES[entry.bufferId], known.physical
    kind = KINDS.get(name)
    if kind and entry.gpuVirtAddr % kind.alignment:
        reason = f"{name} at {entry.gpuVirtAddr:#x} is not aligned to {kind.alignment:#x} bytes {SOURCE}"
        raise Failed(nv.NV_ERR_INVALID_ADDRESS, reason)
    if entry.bInitialize:
        size = required_bytes(name, manager.core.card) if kind else len(STATE)
        if entry.size < size:
            reason = f"{name} needs {size:#x} bytes, not {entry.size:#x} (r535_gr_get_ctxbuf_info)"
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
        in_vram = rpc.NV2080_CTRL_GPU_INITIALIZE_CTX.named(entry.physAttr)["APERTURE"] == "VIDMEM"
        physical = aperture, address = Aperture.VRAM if in_vram else Aperture.SYSTEM, entry.gpuPhysAddr
        manager.check_memory(name, aperture, address, entry.size, PAGE)
        for place in (address, address + size - len(STATE)):
            manager.mmu.memory.write(aperture, place, STATE)
    return Buffer(physical, known.virtual if entry.bNonmapped else entry.gpuVirtAddr or known.virtual)
