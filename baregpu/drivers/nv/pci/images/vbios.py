"""The card's flash: its chain of PCI ROM images, and the way through the BIT table to FWSEC.

The sources are nova-core's vbios.rs, and NVIDIA's kernel_gsp_vbios_tu102.c and kernel_gsp_fwsec.c.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from baregpu.core.units import KIB, MIB, align_up, format_bytes
from baregpu.drivers.nv.pci.images import fwsec
from baregpu.drivers.nv.pci.images.blob import Blob, Origin

ROM_BYTES = MIB
"""What BAR 0 shows of the flash."""
ORIGIN = Origin("the card's VBIOS", "power-cycle the machine, and if that does not help, restore the vendor's VBIOS")

IFR_SIGNATURE = b"NVGI"
FLASH_STATUS_BYTES = 4 * KIB
DIRECTORY_SIGNATURE = b"RFRD"

ROM_SIGNATURES = (b"\x55\xaa", b"VN", b"\x77\xbb")
DATA_POINTER = 0x18
DATA_SIGNATURES = (b"PCIR", b"NPDS", b"RGIS")
EXTENSION_SIGNATURE = b"NPDE"
EXTENSION_REVISIONS = (0x100, 0x101)
EXTENSION_WITH_FLAG_BYTES = 11
IMAGE_UNIT = 512
LAST_IMAGE = 0x80
PC_AT, NOTEBOOK, EXTENDED = 0x00, 0x70, 0xE0

BIT_SIGNATURE = b"\xff\xb8BIT\0"
BIT_HEADER_BYTES = 12
BIT_REACH = 64 * KIB
"""The table lies in the first image, which 16-bit pointers span."""
SEARCH_BYTES = KIB
BIOS_DATA, FALCON_DATA = 0x42, 0x70
FWSEC_PRODUCTION = 0x85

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


class Token(NamedTuple):
    version: int
    size: int
    pointer: int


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

    def has(self, what: str, offset: int, *signatures: bytes) -> bool:
        return bytes(self.part(what, offset, len(signatures[0])).data) in signatures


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
    if not flash.has("first header", 0, IFR_SIGNATURE):
        return 0
    version, fixed_size, total_size = flash.part("IFR header", 0, 12).numbers("IFR header", "5xBHI")
    if version in (1, 2):
        start = flash.word("IFR header", (fixed_size & 0x7FFF) + 4)
    elif version == 3:
        directory = flash.word("IFR header", total_size & 0xFFFFF) + FLASH_STATUS_BYTES
        if not flash.has("ROM directory", directory, DIRECTORY_SIGNATURE):
            raise ORIGIN.refusal(f"is damaged: there is no ROM directory at {directory:#x}")
        start = flash.word("ROM directory", directory + 8)
    else:
        raise ORIGIN.refusal(f"has an IFR header of version {version}, which baregpu cannot read")
    if start % 4 or start >= ROM_BYTES:
        raise ORIGIN.refusal(f"is damaged: its IFR header places the first image at {start:#x}")
    return start


def _images(rom: Rom) -> Iterator[Image]:
    if not rom.has("first image", 0, *ROM_SIGNATURES):
        raise ORIGIN.refusal(f"cannot be read: it starts with {rom.word('first image', 0):#010x}, not with a PCI ROM")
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
    data = offset + rom.part(what, offset + DATA_POINTER, 2).numbers(what, "H")[0]
    if not rom.has(what, data, *DATA_SIGNATURES):
        raise ORIGIN.refusal(f"is truncated or damaged: its {what} has no PCI data structure")
    length, units, kind, flags = rom.part(what, data, 22).numbers(what, "10xH4xH2xBB")
    last = bool(flags & LAST_IMAGE)
    # NVIDIA's extension tells of the images that it hides from the PC's firmware.
    extension = offset + align_up(data - offset + length, 16)
    if rom.has(what, extension, EXTENSION_SIGNATURE):
        revision, length, own_units, flags = rom.part(what, extension, 11).numbers(what, "4xHHHB")
        if revision in EXTENSION_REVISIONS:
            last = bool(flags & LAST_IMAGE) if length >= EXTENSION_WITH_FLAG_BYTES else last and own_units >= units
            units = own_units
    return Image(offset, units * IMAGE_UNIT, kind, last)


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


def _tokens(rom: Rom) -> dict[int, Token]:
    what = "BIT table"
    for start in _bit_candidates(rom):
        header_size, stride, count = rom.part(what, start, BIT_HEADER_BYTES).numbers(what, "8x3B")
        if header_size >= BIT_HEADER_BYTES and sum(rom.part(what, start, header_size).data) % 256 == 0:
            table = rom.part(what, start + header_size, stride * count)
            rows = table.rows(what, "BBHI" if stride >= 8 else "BBHH", 0, stride, count)
            return {name: Token(*token) for name, *token in reversed(list(rows))}
    raise ORIGIN.refusal("is damaged: it has no BIT table with a right checksum")


def _version(rom: Rom, tokens: dict[int, Token]) -> str:
    token = tokens.get(BIOS_DATA)
    if token is None or token.version not in (1, 2) or token.size < 5 or token.pointer + 5 > rom.size:
        return "unknown"
    *number, vendors = rom.part("version", token.pointer, 5).data
    return ".".join(f"{part:02X}" for part in (*reversed(number), vendors))


def _fwsec_pointer(rom: Rom, tokens: dict[int, Token], shift: int) -> int:
    what = "table of falcon programs"
    token = tokens.get(FALCON_DATA)
    if token is None or token.version != 2 or token.size < 4:
        raise ORIGIN.refusal(f"has no {what}")
    start = shift + rom.word(what, token.pointer)
    version, header_size, stride, count = rom.part(what, start, 4).numbers(what, "4B")
    if version != 1:
        raise ORIGIN.refusal(f"has a {what} of version {version}, which baregpu cannot read")
    for application, pointer in rom.part(what, start + header_size, stride * count).rows(what, "BxI", 0, stride, count):
        if application == FWSEC_PRODUCTION:
            return pointer
    raise ORIGIN.refusal("has no FWSEC for production cards")
