"""A signed program for a falcon: FWSEC or a booter (kernel_gsp_falcon_ga102.c says how one is loaded)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from baregpu.autogen import nv_vbios
from baregpu.core.units import MIB, align_up
from baregpu.drivers.nv.pci.images.blob import Blob, Origin

BLOCK_BYTES = 256
"""A falcon's DMA moves whole blocks."""
SIGNATURE_BYTES = nv_vbios.BCRT30_RSA3K_SIG_SIZE
"""RSA-3072, the only kind that the boot ROM is told to check."""
MEMORY_LIMIT = 16 * MIB
"""The DMA registers hold offsets of 24 bits."""
UCODE_IDS = range(1, 17)
"""An engine has a version fuse for each."""
ENGINE_MASKS = {"SEC2": 0x1, "GSP": 0x400}


class Segment(NamedTuple):
    offset: int
    """In the image."""
    size: int
    target: int
    """In the falcon's IMEM or DMEM."""


@dataclass(frozen=True)
class FalconProgram:
    """All offsets and sizes of its segments are whole blocks, and lie in the image."""

    origin: Origin
    image: bytes = field(repr=False)
    """Without a signature yet."""
    code: Segment
    data: Segment
    entry: int
    """The code's virtual address: the tag of its first block, and the boot vector."""
    signature_offset: int
    """From the start of the data."""
    engine_mask: int
    ucode_id: int
    signatures: Mapping[int, bytes] = field(repr=False)
    """By fuse version."""

    def signed(self, fuse_version: int) -> bytes:
        """The image, for a card whose fuse of `ucode_id` has a value of `fuse_version` significant bits."""
        if fuse_version not in self.signatures:
            known = ", ".join(map(str, sorted(self.signatures)))
            raise self.origin.refusal(f"has no signature for the card's fuse version {fuse_version}, only for {known}")
        return patched(self.image, self.data.offset + self.signature_offset, self.signatures[fuse_version])

    def checked(self, engine: str) -> "FalconProgram":
        image = Blob(self.origin, memoryview(self.image))
        for what, segment in (("code", self.code), ("data", self.data)):
            image.part(what, segment.offset, segment.size)
            if not segment.size or any(value % BLOCK_BYTES for value in segment):
                raise self.origin.refusal(f"is damaged: its {what} is not made of whole blocks of {BLOCK_BYTES} bytes")
            if segment.target + segment.size > MEMORY_LIMIT:
                raise self.origin.refusal(f"is damaged: its {what} does not fit a falcon's memory")
        if self.entry % BLOCK_BYTES or self.entry + self.code.size > MEMORY_LIMIT:
            raise self.origin.refusal(f"is damaged: its code cannot start at {self.entry:#x}")
        data = image.part("data", self.data.offset, self.data.size)
        data.part("place for the signature", self.signature_offset, SIGNATURE_BYTES)
        if not self.signatures:
            raise self.origin.refusal("is not signed")
        if not self.engine_mask & ENGINE_MASKS[engine] or self.ucode_id not in UCODE_IDS:
            raise self.origin.refusal(
                f"is not a program for {engine}: it has the engine mask {self.engine_mask:#x} and id {self.ucode_id}"
            )
        return self


def whole_blocks(size: int) -> int:
    return align_up(size, BLOCK_BYTES)


def split_signatures(blob: Blob, offset: int, count: int) -> list[bytes]:
    table = blob.part("list of signatures", offset, count * SIGNATURE_BYTES).data
    return [bytes(table[start : start + SIGNATURE_BYTES]) for start in range(0, len(table), SIGNATURE_BYTES)]


def patched(image: bytes, offset: int, content: bytes) -> bytes:
    return image[:offset] + content + image[offset + len(content) :]
