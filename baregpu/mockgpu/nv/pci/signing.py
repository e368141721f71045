"""What the chip trusts. Silicon checks NVIDIA's signatures; the mock knows each part's size and CRC-32 instead.

It knows two releases: its own stand-ins, and NVIDIA's 570.144.
"""

import hashlib
import zlib
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from baregpu.mockgpu.nv.pci.asic import Asic

VERSION = "570.144"
RSA3K_BYTES = 384
BOOTERS = ("booter_load", "booter_unload")
BOOTER_FUSE_VERSIONS = (1, 0)
"""In the order of a booter's signatures."""
BOOTER_SIGNATURE_OFFSET = 0x10
"""In its data."""
FMC_PART_BYTES = {1: (RSA3K_BYTES, RSA3K_BYTES), 2: (96, 97)}
"""The signature and the public key, by the version of the chain of trust: RSA-3072, then ECDSA P-384."""


class Seal(NamedTuple):
    size: int
    crc: int

    @classmethod
    def of(cls, data: bytes) -> "Seal":
        return cls(len(data), zlib.crc32(data))

    def begins(self, data: bytes) -> bool:
        return len(data) >= self.size and zlib.crc32(data[: self.size]) == self.crc


class BootloaderOffsets(NamedTuple):
    manifest: int
    data: int
    code: int


class Release(NamedTuple):
    seals: Mapping[str, Seal]
    bootloader: BootloaderOffsets


STAND_IN_OFFSETS = BootloaderOffsets(0, 0xA00, 0x1800)
STAND_IN_IMAGE_BYTES = 0x203000
"""Enough for a second page in the last level of the radix-3 table."""


def noise(label: str, size: int) -> bytes:
    """Stands for code, which is encrypted, or for a signature."""
    return hashlib.shake_128(label.encode()).digest(size)


@cache
def stand_in_parts(asic: Asic) -> dict[str, bytes]:
    sizes = {"bootloader": 0x3000}
    if asic.has_fsp:
        signature, key = FMC_PART_BYTES[asic.cot_version]
        sizes |= {"fmc image": 0x2A48, "fmc signature": signature, "fmc publickey": key}
    else:
        for booter, size in zip(BOOTERS, (0xD00, 0x900), strict=True):
            sizes |= {f"{booter} code": size, f"{booter} data": 0x600}
            sizes |= {f"{booter} signature {version}": RSA3K_BYTES for version in BOOTER_FUSE_VERSIONS}
    parts = {name: noise(f"{asic.name} {name}", size) for name, size in sizes.items()}
    for name in parts.keys() & {f"{booter} data" for booter in BOOTERS}:
        parts[name] = unsigned(parts[name], BOOTER_SIGNATURE_OFFSET)
    return parts | {"image": _stand_in_image(), "signature": image_signature(asic.signature_section)}


def image_signature(section: str) -> bytes:
    return noise(section, 0x885).ljust(0x1000, b"\0")


def unsigned(data: bytes, offset: int) -> bytes:
    """With zeros in the place of the signature."""
    return data[:offset] + bytes(RSA3K_BYTES) + data[offset + RSA3K_BYTES :]


@cache
def releases(asic: Asic) -> tuple[Release, Release]:
    stand_ins = {name: Seal.of(part) for name, part in stand_in_parts(asic).items()}
    offsets, seals = _REAL[asic.name]
    real = {name: Seal(*seal) for name, seal in seals.items()} | {"image": _REAL_IMAGE}
    return Release(stand_ins, STAND_IN_OFFSETS), Release(real, BootloaderOffsets(*offsets))


@cache
def _stand_in_image() -> bytes:
    """No two pages are alike, so that a table which swaps some is noticed."""
    page = noise("image", 0xFFC)
    return b"".join(number.to_bytes(4, "little") + page for number in range(STAND_IN_IMAGE_BYTES >> 12))


# Measured on the files of Debian's firmware-nvidia-graphics.
_REAL_IMAGE = Seal(0x3C99000, 0x9DF7502E)
_REAL = {
    "ga102": (
        (0x0, 0x800, 0x1800),
        {
            "signature": (0x1000, 0xF1445B3E),
            "bootloader": (0x6000, 0xE38AE148),
            "booter_load code": (0x8900, 0xF1C36B83),
            "booter_load data": (0x6200, 0xE2CE1E0A),
            "booter_load signature 1": (0x180, 0xB397C3B5),
            "booter_load signature 0": (0x180, 0x88BAD147),
            "booter_unload code": (0x4F00, 0xACAC497D),
            "booter_unload data": (0x4D00, 0xBBE550D2),
            "booter_unload signature 1": (0x180, 0x06CC213F),
            "booter_unload signature 0": (0x180, 0x88BAD147),
        },
    ),
    "ad102": (
        (0x0, 0x800, 0x4800),
        {
            "signature": (0x1000, 0xCA2A160F),
            "bootloader": (0x9000, 0xD5ED6A26),
            "booter_load code": (0x7D00, 0xED8375B8),
            "booter_load data": (0x6000, 0xEDEA907A),
            "booter_load signature 1": (0x180, 0x40782209),
            "booter_load signature 0": (0x180, 0x1A8569C6),
            "booter_unload code": (0x4F00, 0xF7BDDB10),
            "booter_unload data": (0x4E00, 0xAC1B3358),
            "booter_unload signature 1": (0x180, 0x2A21EE31),
            "booter_unload signature 0": (0x180, 0x1A512818),
        },
    ),
    "gh100": (
        (0x0, 0xA00, 0xB100),
        {
            "signature": (0x1000, 0x5BA770C0),
            "bootloader": (0x29000, 0x7FDED547),
            "fmc signature": (0x180, 0x222D07D6),
            "fmc publickey": (0x180, 0x588048DB),
            "fmc image": (0x28648, 0xF9326FED),
        },
    ),
    "gb202": (
        (0x0, 0xA00, 0xB200),
        {
            "signature": (0x1000, 0x0C7EE8E5),
            "bootloader": (0x31000, 0xFB847315),
            "fmc signature": (0x60, 0x877BDEF9),
            "fmc publickey": (0x61, 0x704DAE4B),
            "fmc image": (0x30A48, 0x7ED85D13),
        },
    ),
}
