"""The card's flash: its chain of PCI ROM images, and the way through the BIT table to FWSEC.

The sources are nova-core's vbios.rs, and NVIDIA's kernel_gsp_vbios_tu102.c and kernel_gsp_fwsec.c.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from baregpu.autogen import nv_vbios as abi
from baregpu.core.units import KIB, MIB, align_up, format_bytes
from baregpu.drivers.nv.pci.images import fwsec
from baregpu.drivers.nv.pci.images.blob import Blob, Origin, Record

ROM_BYTES = MIB
"""What BAR 0 shows of the flash."""
ORIGIN = Origin("the card's VBIOS", "power-cycle the machine, and if that does not help, restore the vendor's VBIOS")

IFR_SIGNATURE = int.from_bytes(b"NVGI", "little")
FLASH_STATUS_BYTES = 4 * KIB

ROM_SIGNATURES = (abi.PCI_EXP_ROM_SIGNATURE, abi.PCI_EXP_ROM_SIGNATURE_NV, abi.PCI_EXP_ROM_SIGNATURE_NV2)
DATA_SIGNATURES = (abi.PCI_DATA_STRUCT_SIGNATURE, abi.PCI_DATA_STRUCT_SIGNATURE_NV, abi.PCI_DATA_STRUCT_SIGNATURE_NV2)
EXTENSION_REVISIONS = (abi.NV_PCI_DATA_EXT_REV_10, abi.NV_PCI_DATA_EXT_REV_11)
PC_AT = abi.NV_BCRT_HASH_INFO_BASE_CODE_TYPE_VBIOS_BASE
EXTENDED = abi.NV_BCRT_HASH_INFO_BASE_CODE_TYPE_VBIOS_EXT
NOTEBOOK = 0x70

BIT_SIGNATURE = struct.pack("<HI", abi.BIT_HEADER_ID, abi.BIT_HEADER_SIGNATURE)
BIT_REACH = 64 * KIB
"""The table lies in the first image, which 16-bit pointers span."""
SEARCH_BYTES = KIB

Tokens = dict[int, abi.BIT_TOKEN_V1_00]

Read = Callable[[int, int], bytes]
"""Gives `size` bytes of the flash from `offset` on. Both are multiples of 4, and stay within ROM_BYTES."""


class Vbios(NamedTuple):
    version: str
    fwsec: fwsec.Fwsec


class Image(NamedTuple):
    offset: int
    size: int
    kind: int
    last: bool


class Rom(NamedTuple):
    """A stretch of the flash. Each word costs a slow read of a register, so only what is asked for is read."""

    read: Read
    start: int
    size: int

    def part(self, what: str, offset: int, size: int) -> Blob:
        if offset + size > self.size:
            raise ORIGIN.refusal(f"is damaged: its {what} ({size} bytes at {offset:#x}) lies beyond its end")
        skipped = (self.start + offset) % 4
        words = self.read(self.start + offset - skipped, align_up(skipped + size, 4))
        return Blob(ORIGIN, memoryview(words)).part(what, skipped, size)

    def word(self, what: str, offset: int) -> int:
        return self.part(what, offset, 4).word(what, 0)

    def record(self, what: str, kind: type[Record], offset: int) -> Record:
        return self.part(what, offset, ctypes.sizeof(kind)).record(what, kind)

    def rows(self, what: str, kind: type[Record], offset: int, stride: int, count: int) -> list[Record]:
        table = self.part(what, offset, stride * count)
        return [row.record(what, kind) for row in table.rows(what, 0, stride, count)]


def parse(read: Read) -> Vbios:
    start = _first_image(Rom(read, 0, ROM_BYTES))
    images = list(_images(Rom(read, start, ROM_BYTES - start)))
    rom = Rom(read, start, images[-1].offset + images[-1].size)
    tokens = _tokens(rom)
    shift = _pointer_shift(images)
    descriptor = shift + _fwsec_pointer(rom, tokens, shift)
    return Vbios(_version(rom, tokens), fwsec.parse(lambda what, at, size: rom.part(what, descriptor + at, size)))


def _first_image(flash: Rom) -> int:
    """Most chips hide the flash's own header ("init from ROM") from BAR 0. Where it shows, it points to the images."""
    if flash.word("first header", 0) != IFR_SIGNATURE:
        return 0
    version, fixed_size, total_size = flash.part("IFR header", 0, 12).numbers("IFR header", "5xBHI")
    if version in (1, 2):
        start = flash.word("IFR header", (fixed_size & 0x7FFF) + 4)
    elif version == 3:
        directory = flash.word("IFR header", total_size & 0xFFFFF) + FLASH_STATUS_BYTES
        if flash.word("ROM directory", directory) != abi.NV_ROM_DIRECTORY_IDENTIFIER:
            raise ORIGIN.refusal(f"is damaged: there is no ROM directory at {directory:#x}")
        start = flash.word("ROM directory", directory + 8)
    else:
        raise ORIGIN.refusal(f"has an IFR header of version {version}, which baregpu cannot read")
    if start % 4 or start >= ROM_BYTES:
        raise ORIGIN.refusal(f"is damaged: its IFR header places the first image at {start:#x}")
    return start


def _images(rom: Rom) -> Iterator[Image]:
    first = rom.word("first image", 0)
    if first & 0xFFFF not in ROM_SIGNATURES:
        raise ORIGIN.refusal(f"cannot be read: it starts with {first:#010x}, not with a PCI ROM")
    offset, extended = 0, False
    while True:
        image = _image(rom, offset)
        offset += image.size
        if not image.size:
            raise ORIGIN.refusal(f"is damaged: its image at {image.offset:#x} is empty")
        if offset > rom.size:
            raise ORIGIN.refusal(f"is damaged: its images go on beyond {format_bytes(ROM_BYTES)}")
        yield image
        extended |= image.kind == EXTENDED
        # Linux stops at a notebook's image whatever its flag says, and NVIDIA's driver goes on.
        if image.last or (extended and image.kind == NOTEBOOK):
            return


def _image(rom: Rom, offset: int) -> Image:
    what = f"image at {offset:#x}"
    pointer = rom.record(what, abi.PCI_EXP_ROM_STANDARD, offset).pciDataStrucPtr
    data = rom.record(what, abi.PCI_DATA_STRUCT, offset + pointer)
    if data.sig not in DATA_SIGNATURES:
        raise ORIGIN.refusal(f"is truncated or damaged: its {what} has no PCI data structure")
    units, last = data.imageLen, bool(data.lastImage & abi.PCI_LAST_IMAGE)
    # NVIDIA's extension tells of the images that it hides from the PC's firmware.
    extension = rom.record(what, abi.NV_PCI_DATA_EXT_STRUCT, offset + align_up(pointer + data.pciDataStructLen, 16))
    if extension.signature == abi.NV_PCI_DATA_EXT_SIG and extension.nvPciDataExtRev in EXTENSION_REVISIONS:
        units = extension.subimageLen
        if extension.nvPciDataExtLen > abi.OFFSETOF_PCI_DATA_EXT_STRUCT_LAST_IMAGE:
            last = bool(extension.privLastImage & abi.PCI_LAST_IMAGE)
        elif units < data.imageLen:
            last = False
    return Image(offset, units * abi.PCI_ROM_IMAGE_BLOCK_SIZE, data.codeType, last)


def _pointer_shift(images: list[Image]) -> int:
    """Pointers count as if the extended images followed the PC's at once, with no EFI image in between."""
    base, extended = (next((image for image in images if image.kind == kind), None) for kind in (PC_AT, EXTENDED))
    return max(extended.offset - base.size, 0) if base and extended else 0


def _bit_candidates(rom: Rom) -> Iterator[int]:
    end = min(rom.size, BIT_REACH)
    for start in range(0, end, SEARCH_BYTES):
        text = bytes(rom.part("BIT table", start, min(SEARCH_BYTES + len(BIT_SIGNATURE) - 1, end - start)).data)
        found = -1
        while (found := text.find(BIT_SIGNATURE, found + 1)) >= 0:
            yield start + found


def _tokens(rom: Rom) -> Tokens:
    what = "BIT table"
    for start in _bit_candidates(rom):
        header = rom.record(what, abi.BIT_HEADER_V1_00, start)
        if header.HeaderSize >= ctypes.sizeof(header) and sum(rom.part(what, start, header.HeaderSize).data) % 256 == 0:
            first = start + header.HeaderSize
            tokens = rom.rows(what, abi.BIT_TOKEN_V1_00, first, header.TokenSize, header.TokenEntries)
            return {token.TokenId: token for token in reversed(tokens)}
    raise ORIGIN.refusal("is damaged: it has no BIT table with a right checksum")


def _version(rom: Rom, tokens: Tokens) -> str:
    token, size = tokens.get(abi.BIT_TOKEN_BIOSDATA), abi.BIT_DATA_BIOSDATA_BINVER_SIZE_5
    if token is None or token.DataVersion not in (1, 2) or token.DataSize < size or token.DataPtr + size > rom.size:
        return "unknown"
    found = rom.record("version", abi.BIT_DATA_BIOSDATA_BINVER, token.DataPtr)
    return (found.Version << 8 | found.OemVersion).to_bytes(size).hex(".").upper()


def _fwsec_pointer(rom: Rom, tokens: Tokens, shift: int) -> int:
    what = "table of falcon programs"
    token = tokens.get(abi.BIT_TOKEN_FALCON_DATA)
    if token is None or token.DataVersion != 2 or token.DataSize < abi.BIT_DATA_FALCON_DATA_V2_SIZE_4:
        raise ORIGIN.refusal(f"has no {what}")
    start = shift + rom.word(what, token.DataPtr)
    header = rom.record(what, abi.FALCON_UCODE_TABLE_HDR_V1, start)
    if header.Version != abi.FALCON_UCODE_TABLE_HDR_V1_VERSION:
        raise ORIGIN.refusal(f"has a {what} of version {header.Version}, which baregpu cannot read")
    first = start + header.HeaderSize
    for entry in rom.rows(what, abi.FALCON_UCODE_TABLE_ENTRY_V1, first, header.EntrySize, header.EntryCount):
        if entry.ApplicationID == abi.FALCON_UCODE_ENTRY_APPID_FWSEC_PROD:
            return entry.DescPtr
    raise ORIGIN.refusal("has no FWSEC for production cards")
