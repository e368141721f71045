"""What the booter and FMC check before they start GSP-RM: its image, and its place at the top of VRAM."""

import ctypes
import struct
import zlib
from itertools import pairwise
from typing import TypeVar

from baregpu.autogen import nv_gsp
from baregpu.autogen.nv_gsp import GspFwWprMeta
from baregpu.core.units import KIB, MIB
from baregpu.mockgpu.nv.pci import signing
from baregpu.mockgpu.nv.pci.board import WPR_GRANULE
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.physical import Aperture, PhysicalMemory, Unreachable
from baregpu.mockgpu.pci.core import Refused

PAGE_BYTES = 4 * KIB
PAGE_ENTRIES = PAGE_BYTES // 8
FRTS_BYTES = MIB
MIN_HEAP_BYTES = 88 * MIB
"""GSP_FW_HEAP_SIZE_OVERRIDE_LIBOS3_BAREMETAL_MIN_MB of a release build."""
SCRUBBED_BYTES = 256 * MIB
"""At the top of VRAM, by the card's own firmware. More takes the scrubber, which the mock does not model."""
MAX_PART_BYTES = MIB
LAYOUT = "gsp_fw_wpr_meta.h"

Layout = TypeVar("Layout", bound=ctypes.Structure)


def fetch(memory: PhysicalMemory, what: str, address: int, size: int, aperture: Aperture = Aperture.SYSTEM) -> bytes:
    try:
        return memory.read(aperture, address, size)
    except Unreachable as error:
        raise Refused(f"cannot read {what}: {error}") from None


def fetch_record(
    memory: PhysicalMemory, layout: type[Layout], address: int, aperture: Aperture = Aperture.SYSTEM
) -> Layout:
    return layout.from_buffer_copy(fetch(memory, layout.__name__, address, ctypes.sizeof(layout), aperture))


def read_meta(memory: PhysicalMemory, address: int, aperture: Aperture = Aperture.SYSTEM) -> GspFwWprMeta:
    meta = fetch_record(memory, GspFwWprMeta, address, aperture)
    if (meta.magic, meta.revision) != (nv_gsp.GSP_FW_WPR_META_MAGIC, nv_gsp.GSP_FW_WPR_META_REVISION):
        raise Refused(
            f"the WPR metadata at {address:#x} has magic {meta.magic:#x}, revision {meta.revision} ({LAYOUT})"
        )
    return meta


def check_images(core: Core, memory: PhysicalMemory, meta: GspFwWprMeta) -> None:
    releases = signing.releases(core.asic)
    release = next((release for release in releases if release.seals["image"].size == meta.sizeOfRadix3Elf), None)
    if release is None:
        raise Refused(f"sizeOfRadix3Elf is {meta.sizeOfRadix3Elf:#x}, and no signed .fwimage has that size")
    if _image_crc(memory, meta.sysmemAddrOfRadix3Elf, meta.sizeOfRadix3Elf) != release.seals["image"].crc:
        raise Refused("the pages that the radix-3 table lists are not the signed .fwimage (kgspCreateRadix3)")
    parts = (
        ("signature", core.asic.signature_section, meta.sysmemAddrOfSignature, meta.sizeOfSignature),
        ("bootloader", "boot loader", meta.sysmemAddrOfBootloader, meta.sizeOfBootloader),
    )
    for part, title, address, size in parts:
        if address % 256:
            raise Refused(f"the {title} at {address:#x} is not aligned for a falcon's DMA (FLCN_BLK_ALIGNMENT)")
        if not release.seals[part].begins(fetch(memory, f"the {title}", address, min(size, MAX_PART_BYTES))):
            raise Refused(f"the {size} bytes at {address:#x} are not {core.asic.name}'s {title} for this image")
    if (meta.bootloaderManifestOffset, meta.bootloaderDataOffset, meta.bootloaderCodeOffset) != release.bootloader:
        raise Refused("the boot loader's offsets are not those of its monitor and manifest (RM_RISCV_UCODE_DESC)")
    core.counters.firmware_loads += 1
    core.record("firmware", "gsp", meta.sizeOfRadix3Elf)


def lay_out(meta: GspFwWprMeta, frts: range, vram_bytes: int) -> None:
    """FMC is given only sizes, and places the parts itself (kgspCalculateFbLayout_GH100)."""
    parts = meta.sizeOfBootloader + meta.sizeOfRadix3Elf + meta.gspFwHeapSize + meta.nonWprHeapSize
    if parts + 4 * MIB > frts.start:
        raise Refused(f"the GSP's {parts // MIB} MiB do not fit below FRTS")
    if meta.vgaWorkspaceSize + meta.pmuReservedSize > vram_bytes - frts.stop:
        raise Refused(
            "frtsVidmemOffset leaves no room for the VGA workspace and the PMU's reserve (kfspSendBootCommands)"
        )
    meta.fbSize, meta.vgaWorkspaceOffset = vram_bytes, vram_bytes - meta.vgaWorkspaceSize
    meta.frtsOffset, meta.gspFwWprEnd = frts.start, frts.stop
    meta.bootBinOffset = _align_down(frts.start - meta.sizeOfBootloader, PAGE_BYTES)
    meta.gspFwOffset = _align_down(meta.bootBinOffset - meta.sizeOfRadix3Elf, 64 * KIB)
    meta.gspFwHeapOffset = _align_down(meta.gspFwOffset - meta.gspFwHeapSize, MIB)
    meta.gspFwWprStart = meta.gspFwHeapOffset - MIB
    meta.gspFwRsvdStart = meta.nonWprHeapOffset = _align_down(meta.gspFwWprStart - meta.nonWprHeapSize, MIB)


def check_layout(core: Core, meta: GspFwWprMeta) -> None:
    """WPR2 holds only FRTS so far."""
    if meta.fbSize != core.vram.size:
        raise Refused(f"fbSize is {meta.fbSize:#x}, but the card has {core.vram.size:#x} bytes ({LAYOUT})")
    if range(meta.frtsOffset, meta.frtsOffset + meta.frtsSize) != core.wpr2:
        raise Refused(
            f"frtsOffset and frtsSize do not name the FRTS region, which is at {core.wpr2.start:#x} ({LAYOUT})"
        )
    upwards = (
        ("nonWprHeapOffset", meta.nonWprHeapSize, PAGE_BYTES),
        ("gspFwWprStart", ctypes.sizeof(meta), WPR_GRANULE),
        ("gspFwHeapOffset", meta.gspFwHeapSize, MIB),
        ("gspFwOffset", meta.sizeOfRadix3Elf, 64 * KIB),
        ("bootBinOffset", meta.sizeOfBootloader, PAGE_BYTES),
        ("frtsOffset", meta.frtsSize, PAGE_BYTES),
        ("gspFwWprEnd", 0, WPR_GRANULE),
        ("vgaWorkspaceOffset", meta.vgaWorkspaceSize, 1),
        ("fbSize", 0, 1),
    )
    for (name, size, alignment), (above, _, _) in pairwise(upwards):
        start = getattr(meta, name)
        if start % alignment:
            raise Refused(f"{name} is {start:#x}, and not a multiple of {alignment:#x} (kgspCalculateFbLayout_TU102)")
        if start + size > getattr(meta, above):
            raise Refused(f"the {size:#x} bytes at {name} reach beyond {above} ({LAYOUT})")
    if meta.gspFwRsvdStart != meta.nonWprHeapOffset or not meta.nonWprHeapSize:
        raise Refused(f"the GSP's reserve must begin with its heap outside WPR2 ({LAYOUT})")
    if meta.gspFwHeapSize < MIN_HEAP_BYTES:
        raise Refused(f"a heap of {meta.gspFwHeapSize // MIB} MiB is less than {MIN_HEAP_BYTES // MIB} (gsp_fw_heap.h)")
    if not core.asic.has_fsp and meta.fbSize - meta.gspFwRsvdStart > SCRUBBED_BYTES:
        raise Refused(
            f"the layout reaches below the top {SCRUBBED_BYTES // MIB} MiB, which alone are scrubbed ({LAYOUT})"
        )


def _image_crc(memory: PhysicalMemory, root: int, size: int) -> int:
    pages, count = [root], -(-size // PAGE_BYTES)
    for level in range(3):
        _check_aligned(pages)
        wanted = -(-count // PAGE_ENTRIES ** (2 - level))
        what = f"level {level} of the radix-3 table"
        table = b"".join(
            fetch(memory, what, page, 8 * min(PAGE_ENTRIES, wanted - index * PAGE_ENTRIES))
            for index, page in enumerate(pages)
        )
        pages = list(struct.unpack(f"<{wanted}Q", table))
    _check_aligned(pages)
    crc = 0
    for index, page in enumerate(pages):
        crc = zlib.crc32(fetch(memory, "the GSP's image", page, min(PAGE_BYTES, size - index * PAGE_BYTES)), crc)
    return crc


def _check_aligned(pages: list[int]) -> None:
    for page in pages:
        if page % PAGE_BYTES:
            raise Refused(f"the radix-3 table names {page:#x}, which is no page (kgspCreateRadix3)")


def _align_down(value: int, alignment: int) -> int:
    return value - value % alignment
