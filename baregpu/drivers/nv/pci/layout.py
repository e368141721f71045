"""What the firmware keeps at the top of VRAM, and the WPR metadata that tells it so.

From the top down: the VGA workspace; then WPR2, the region that only secure firmware may write, with FRTS (tables from
the VBIOS), the boot loader, the GSP's image, its heap and the metadata; then a heap outside WPR2.
The sources are nova-core's fb.rs, and nouveau's gsp/tu102.c and gsp/gh100.c.
"""

import ctypes

from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_regs as regs
from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import GIB, KIB, MIB, align_up, format_bytes
from baregpu.drivers.nv.pci.boot_memory import BootMemory
from baregpu.drivers.nv.pci.images.files import Firmware
from baregpu.drivers.nv.pci.mmio import Mmio, refused
from baregpu.drivers.nv.pci.models import Model

FRTS_BYTES = MIB
VGA_WORKSPACE_BYTES = 128 * KIB
VGA_ADDRESS_SHIFT = 16
WPR_ADDRESS_SHIFT = 12
SCRUBBED_BYTES = 256 * MIB
"""What the card's own firmware has cleared at the top. To use more, Ada would need NVIDIA's scrubber."""


def vram_bytes(mmio: Mmio) -> int:
    value = mmio.fact(regs.USABLE_FB_SIZE_IN_MB, "VALUE")
    if value * MIB <= SCRUBBED_BYTES:
        raise DeviceUnavailable(f"its {value} MiB of VRAM leave no room beside the GSP's firmware")
    return value * MIB


def wpr2(mmio: Mmio) -> range | None:
    """None while it is down. The upper register holds the start of the last protected unit."""
    last = mmio.fact(regs.PFB_PRI_MMU_WPR2_ADDR_HI, "VAL")
    if not last:
        return None
    return range(mmio.field(regs.PFB_PRI_MMU_WPR2_ADDR_LO, "VAL") << WPR_ADDRESS_SHIFT, last << WPR_ADDRESS_SHIFT)


def describe_images(memory: BootMemory, firmware: Firmware, radix3: int) -> gsp.GspFwWprMeta:
    """The half of the metadata that is about host memory."""
    loader = firmware.bootloader
    return gsp.GspFwWprMeta(
        magic=gsp.GSP_FW_WPR_META_MAGIC,
        revision=gsp.GSP_FW_WPR_META_REVISION,
        sysmemAddrOfRadix3Elf=radix3,
        sizeOfRadix3Elf=len(firmware.gsp.image),
        sysmemAddrOfBootloader=memory.put(loader.image),
        sizeOfBootloader=len(loader.image),
        bootloaderCodeOffset=loader.code_offset,
        bootloaderDataOffset=loader.data_offset,
        bootloaderManifestOffset=loader.manifest_offset,
        sysmemAddrOfSignature=memory.put(firmware.gsp.signature),
        sizeOfSignature=len(firmware.gsp.signature),
    )


def ask_for_sizes(meta: gsp.GspFwWprMeta, model: Model, size: int) -> None:
    """From Hopper on, the firmware chooses the places."""
    meta.vgaWorkspaceSize = VGA_WORKSPACE_BYTES
    meta.pmuReservedSize = model.pmu_bytes
    meta.frtsSize = FRTS_BYTES
    meta.gspFwHeapSize = _heap_bytes(gsp.GSP_FW_HEAP_PARAM_BASE_RM_SIZE_GH100, size)
    meta.nonWprHeapSize = model.non_wpr_heap_bytes


def choose_places(meta: gsp.GspFwWprMeta, model: Model, size: int, vga_workspace: int) -> None:
    """Before Hopper the driver does, and the booter checks them."""
    meta.fbSize = size
    meta.vgaWorkspaceOffset, meta.vgaWorkspaceSize = vga_workspace, size - vga_workspace
    meta.gspFwWprEnd = _below(vga_workspace, 0, 128 * KIB)
    meta.frtsOffset, meta.frtsSize = meta.gspFwWprEnd - FRTS_BYTES, FRTS_BYTES
    meta.bootBinOffset = _below(meta.frtsOffset, meta.sizeOfBootloader, 4 * KIB)
    meta.gspFwOffset = _below(meta.bootBinOffset, meta.sizeOfRadix3Elf, 64 * KIB)
    meta.gspFwHeapSize = _heap_bytes(gsp.GSP_FW_HEAP_PARAM_BASE_RM_SIZE_TU10X, size)
    meta.gspFwHeapOffset = _below(meta.gspFwOffset, meta.gspFwHeapSize, MIB)
    meta.gspFwWprStart = _below(meta.gspFwHeapOffset, ctypes.sizeof(meta), MIB)
    meta.nonWprHeapSize = model.non_wpr_heap_bytes
    meta.gspFwRsvdStart = meta.nonWprHeapOffset = meta.gspFwWprStart - meta.nonWprHeapSize
    if size - meta.gspFwRsvdStart > SCRUBBED_BYTES:
        raise DeviceUnavailable(f"the GSP's image and heap do not fit the last {format_bytes(SCRUBBED_BYTES)} of VRAM")


def vga_workspace(mmio: Mmio, size: int) -> int:
    """Where the VBIOS has put it. One that lies lower than the last MiB is moved to the very top."""
    last_mib, register = size - MIB, regs.PDISP_VGA_WORKSPACE_BASE
    if mmio.field(regs.FUSE_STATUS_OPT_DISPLAY, "DATA") != regs.FUSE_STATUS_OPT_DISPLAY.value("DATA", "ENABLE"):
        return last_mib
    value = mmio.read(register)
    if refused(value) or not register["STATUS"].decode(value):
        return last_mib
    address = register["ADDR"].decode(value) << VGA_ADDRESS_SHIFT
    return address if last_mib <= address < size else size - VGA_WORKSPACE_BYTES


def _heap_bytes(base: int, size: int) -> int:
    """For the operating system, RM itself, its book-keeping of VRAM, and one client (tu102_gsp_wpr_heap_size)."""
    for_vram = align_up(gsp.GSP_FW_HEAP_PARAM_SIZE_PER_GB_FB * -(-size // GIB), MIB)
    for_client = align_up(gsp.GSP_FW_HEAP_PARAM_CLIENT_ALLOC_SIZE, MIB)
    return gsp.GSP_FW_HEAP_PARAM_OS_SIZE_LIBOS3_BAREMETAL + base + for_vram + for_client


def _below(end: int, size: int, alignment: int) -> int:
    return (end - size) // alignment * alignment
