"""The card's flash, as the PROM window shows it: a chain of PCI images, with FWSEC in the last two.

The layout is that of Linux's Documentation/gpu/nova/core/vbios.rst and fwsec.rst.
"""

import struct
from functools import cache
from typing import NamedTuple

from baregpu.core.units import KIB, align_up
from baregpu.mockgpu.nv.card import VENDOR_ID
from baregpu.mockgpu.nv.pci.signing import RSA3K_BYTES, noise

FWSEC_ENGINE, FWSEC_UCODE_ID = 0x400, 9
FWSEC_FUSE_VERSIONS = (0, 1, 3)
"""In the order of its signatures. The gap tells a version from an index."""
# In FWSEC's data.
INTERFACE, MAPPER, SIGNATURE, COMMAND = 0x1C, 0x560, 0x5A4, 0x740
INIT_COMMAND = MAPPER + 0x2C
COMMAND_BYTES = 0x40

BLOCK_BYTES = 512
PC_AT, EFI, EXTENSION = 0x00, 0x03, 0xE0
PC_AT_BYTES, EFI_BYTES, FIRST_EXTENSION_BYTES = 8 * KIB, 5 * KIB, 3 * KIB
BIT_OFFSET = 0x1B0
LICENCE, FWSEC_DEBUG, FWSEC_PRODUCTION = 0x05, 0x45, 0x85
_CODE_BYTES, _DATA_BYTES = 0x1100, 0x800
_DESCRIPTOR = struct.Struct("<9IHBBHH")
_HEADERS_BYTES = 0x1A0
_LAST = 0x80


class Fwsec(NamedTuple):
    code: bytes
    data: bytes
    signatures: dict[int, bytes]
    """By fuse version."""


@cache
def fwsec(chip: str, application: int = FWSEC_PRODUCTION) -> Fwsec:
    label = f"{chip} fwsec {application}"
    data = bytearray(noise(f"{label} data", _DATA_BYTES))
    # FALCON_APPLICATION_INTERFACE_HEADER_V1 and its entries, of which number 4 is the DMEM mapper.
    struct.pack_into("<4B4I", data, INTERFACE, 1, 4, 8, 2, 5, 0x100, 4, MAPPER)
    mapper = struct.pack("<4sHH4I", b"DMAP", 3, SIGNATURE - MAPPER - 4, COMMAND, COMMAND_BYTES, COMMAND + 0x40, 0x40)
    data[MAPPER : COMMAND + COMMAND_BYTES] = mapper.ljust(COMMAND + COMMAND_BYTES - MAPPER, b"\0")
    signatures = {version: noise(f"{label} signature {version}", RSA3K_BYTES) for version in FWSEC_FUSE_VERSIONS}
    return Fwsec(noise(f"{label} code", _CODE_BYTES), bytes(data), signatures)


@cache
def build_rom(chip: str, device_id: int) -> bytes:
    """Pointers count from the first image, but leave out the EFI image. Those to FWSEC reach beyond the first
    extension image, into the second."""
    table_at = PC_AT_BYTES + _HEADERS_BYTES
    ucodes = {application: _descriptor(fwsec(chip, application)) for application in (FWSEC_DEBUG, FWSEC_PRODUCTION)}
    entries, second = [(0, 0), (LICENCE, 0), (0, 0)], b""
    for application, ucode in ucodes.items():
        entries.append((application, PC_AT_BYTES + FIRST_EXTENSION_BYTES + _HEADERS_BYTES + len(second)))
        second += ucode
    table = struct.pack("<6B", 1, 6, 6, len(entries), 1, 0x30)
    table += b"".join(struct.pack("<BBI", application, 7 if at else 0, at) for application, at in entries)
    second_bytes = align_up(_HEADERS_BYTES + len(second) + 1, BLOCK_BYTES)
    return b"".join(
        (
            _image(PC_AT, device_id, PC_AT_BYTES, bytes(BIT_OFFSET - _HEADERS_BYTES) + _bit_table(table_at)),
            _image(EFI, device_id, EFI_BYTES, noise("efi", 4 * KIB)),
            _image(EXTENSION, device_id, FIRST_EXTENSION_BYTES, table),
            _image(EXTENSION, device_id, second_bytes, second, last=True),
        )
    )


def _descriptor(ucode: Fwsec) -> bytes:
    """FALCON_UCODE_DESC_V3, then the signatures, the code and the data."""
    signatures = b"".join(ucode.signatures.values())
    header = (_DESCRIPTOR.size + len(signatures)) << 16 | 3 << 8 | 1
    places = (len(ucode.code) + len(ucode.data), SIGNATURE, INTERFACE, 0, len(ucode.code), 0, 0)
    versions = sum(1 << version for version in ucode.signatures)
    signing = (FWSEC_ENGINE, FWSEC_UCODE_ID, len(ucode.signatures), versions, 0)
    fixed = _DESCRIPTOR.pack(header, *places, len(ucode.data), *signing)
    return fixed + signatures + ucode.code + ucode.data


def _bit_table(falcon_table: int) -> bytes:
    """The BIOS information table: its header, its tokens, and what they point to."""
    tokens = {
        "2": (1, bytes(4)),
        "B": (2, struct.pack("<IB", 0x95021800, 0x01).ljust(0x25, b"\0")),
        "N": (0, b""),
        "S": (2, bytes(0x18)),
        "p": (2, struct.pack("<I", falcon_table)),
        "u": (1, bytes(0x11)),
    }
    header = struct.pack("<H4sHBBB", 0xB8FF, b"BIT", 0x100, 12, 6, len(tokens))
    table, contents = _summed(header), b""
    start = BIT_OFFSET + len(table) + 6 * len(tokens)
    for name, (version, content) in tokens.items():
        table += struct.pack("<cBHH", name.encode(), version, len(content), start + len(contents) if content else 0)
        contents += content
    return table + contents


def _image(kind: int, device_id: int, size: int, content: bytes, *, last: bool = False) -> bytes:
    """To a PC's firmware the EFI image is the last. Only NVIDIA's extension, NPDE, tells that more follow."""
    standard, blocks = kind != EXTENSION, size // BLOCK_BYTES
    data_at = {PC_AT: 0x170, EFI: 0x1C, EXTENSION: 0x20}[kind]
    header = struct.pack("<HB21xH", 0xAA55 if standard else 0x4E56, blocks if standard else 0, data_at)
    identity = (b"PCIR" if standard else b"NPDS", VENDOR_ID, device_id, 0, 0x18, 0, b"\0\0\3")
    data = struct.pack("<4sHHHHB3sHHBBH", *identity, blocks, 1, kind, _LAST * (kind == EFI or last), 0)
    headers = (header.ljust(data_at, b"\0") + data).ljust(align_up(data_at + len(data), 16), b"\0")
    headers += struct.pack("<4sHHHBB", b"NPDE", 0x101, 0x10, blocks, _LAST * last, 0)
    return _summed((headers.ljust(_HEADERS_BYTES, b"\0") + content).ljust(size - 1, b"\xff"))


def _summed(data: bytes) -> bytes:
    """With one more byte, which makes the sum of all zero."""
    return data + bytes([-sum(data) & 0xFF])
