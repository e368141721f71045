"""The compute engine's context buffers. We allocate and map them, and the GSP fills them (nouveau's r535/gr.c).

To tell it where they are is to promote them. The first context ever is the golden one, of which all others are copies.
"""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from baregpu.autogen import nv_gsp_rm as names
from baregpu.autogen import nv_rpc
from baregpu.core.units import KIB, MIB, align_up
from baregpu.drivers.nv.pci.memory import Memory
from baregpu.drivers.nv.pci.page_tables import Tables
from baregpu.drivers.nv.pci.queries import FirmwareGpu
from baregpu.drivers.nv.rm.groups import GRAPHICS
from baregpu.drivers.nv.rm.interface import Handle
from baregpu.hcq.ranges import Run

PAGE_SIZES = (2 * MIB, 64 * KIB, 4 * KIB)
SUBCONTEXT_HEADER_BYTES = 64 * 4 * KIB
ABSENT = (0, 0xFFFFFFFF)
"""The sizes of a buffer that a chip does not have."""
UNCACHED_VRAM = nv_rpc.NV2080_CTRL_GPU_INITIALIZE_CTX.encode(APERTURE="VIDMEM", GPU_CACHEABLE="NO")


class Kind(NamedTuple):
    name: str
    """After NV2080_CTRL_GPU_PROMOTE_CTX_BUFFER_ID_."""
    sized_as: str
    """After NV0080_CTRL_FIFO_GET_ENGINE_CONTEXT_PROPERTIES_ENGINE_ID_."""
    initialised: bool = False
    """By the GSP, which wants it zeroed."""
    read_only: bool = False


MAIN = Kind("MAIN", "GRAPHICS", initialised=True)
PATCH = Kind("PATCH", "GRAPHICS_PATCH", initialised=True)
ATTRIBUTES = Kind("ATTRIBUTE_CB", "GRAPHICS_ATTRIBUTE_CB")
EVENTS = Kind("FECS_EVENT", "GRAPHICS_FECS_EVENT", initialised=True)
ACCESS_MAP = Kind("PRIV_ACCESS_MAP", "GRAPHICS_PRIV_ACCESS_MAP", initialised=True, read_only=True)
GOLDEN = (
    MAIN,
    PATCH,
    Kind("BUFFER_BUNDLE_CB", "GRAPHICS_BUNDLE_CB"),
    Kind("PAGEPOOL", "GRAPHICS_PAGEPOOL_GLOBAL"),  # as kgraphics_gm200.c has it; nouveau takes another size
    ATTRIBUTES,
    Kind("RTV_CB_GLOBAL", "GRAPHICS_RTV_CB_GLOBAL"),
    EVENTS,
    ACCESS_MAP,
    ACCESS_MAP._replace(name="UNRESTRICTED_PRIV_ACCESS_MAP"),
)
PRIVATE = (MAIN, PATCH)
SHARED = (EVENTS, ACCESS_MAP)
"""With `PRIVATE`, all that a channel without graphics needs (kgrobjGetPromoteIds_FWCLIENT)."""


class ContextBuffer(NamedTuple):
    kind: Kind
    size: int
    run: Run
    address: int = 0
    """Where it is mapped, if it is."""

    def entry(self, *, physical: bool, virtual: bool) -> Any:
        number = getattr(names, f"NV2080_CTRL_GPU_PROMOTE_CTX_BUFFER_ID_{self.kind.name}")
        entry = names.NV2080_CTRL_GPU_PROMOTE_CTX_BUFFER_ENTRY(bufferId=number)
        if virtual and self.address:
            entry.gpuVirtAddr = self.address
        else:
            entry.bNonmapped = 1
        if physical and self.kind.initialised:
            entry.gpuPhysAddr, entry.size, entry.physAttr = self.run.address, self.size, UNCACHED_VRAM
            entry.bInitialize = 1
        return entry


class Contexts:
    def __init__(self, gpu: FirmwareGpu, memory: Memory) -> None:
        self._gpu = gpu
        self._memory = memory
        self._sizes = gpu.context_sizes()

    def allocate(self, kinds: Iterable[Kind], undo: contextlib.ExitStack) -> list[ContextBuffer]:
        """Those that the chip has."""
        buffers = []
        for kind in kinds:
            size = self._sizes[
                getattr(names, f"NV0080_CTRL_FIFO_GET_ENGINE_CONTEXT_PROPERTIES_ENGINE_ID_{kind.sized_as}")
            ]
            if size not in ABSENT:
                if kind is MAIN:
                    size = align_up(size, PAGE_SIZES[-1]) + SUBCONTEXT_HEADER_BYTES
                page = _page_for(size)
                run = self._memory.contiguous(align_up(size, page), page, zero=kind.initialised)
                undo.callback(self._memory.release, run)
                buffers.append(ContextBuffer(kind, size, run))
        return buffers

    def map(self, buffer: ContextBuffer, undo: contextlib.ExitStack, tables: Tables | None = None) -> ContextBuffer:
        """Privileged, so that no kernel can touch it."""
        kind, size, run, _ = buffer
        alignment = 1 << (size - 1).bit_length() if kind is ATTRIBUTES else _page_for(size)
        window = self._memory.map_vram(run, alignment, privileged=True, read_only=kind.read_only, tables=tables)
        undo.callback(window.close)
        return buffer._replace(address=window.address)

    def promote(
        self, channel: Handle, buffers: list[ContextBuffer], *, physical: bool = False, virtual: bool = False
    ) -> None:
        rm = self._gpu.rm
        rm.control(
            self._gpu.subdevice,
            "NV2080_CTRL_CMD_GPU_PROMOTE_CTX",
            engineType=GRAPHICS,
            hChanClient=rm.client,
            hObject=channel,
            entryCount=len(buffers),
            promoteEntry=tuple(buffer.entry(physical=physical, virtual=virtual) for buffer in buffers),
        )


def _page_for(size: int) -> int:
    return next((page for page in PAGE_SIZES if size >= page), PAGE_SIZES[-1])
