"""What each firmware file holds (nova-core's firmware/{booter,riscv,gsp,fsp}.rs; nouveau's gsp/{ga102,gh100}.c)."""

import ctypes
import hashlib
import zlib
from typing import NamedTuple

from baregpu.autogen import nv_gsp
from baregpu.core.units import MIB, format_bytes
from baregpu.drivers.nv.pci.images.blob import Blob
from baregpu.drivers.nv.pci.images.containers import Section, elf_sections, open_container, text
from baregpu.drivers.nv.pci.images.program import (
    SIGNATURE_BYTES,
    FalconProgram,
    Segment,
    split_signatures,
    whole_blocks,
)

VERSION = "570.144"
"""The layouts of the GSP's messages change with every release."""
MAX_SMALL_IMAGE_BYTES = 2 * MIB
"""Of all that the card reads as one run of memory, which is all but the GSP's image. The largest has 196 KiB."""
MAX_SIGNATURES = 17
"""A version fuse has 16 bits."""


class Bootloader(NamedTuple):
    """What starts the GSP's RISC-V core. The offsets count from the start of the image."""

    image: memoryview
    code_offset: int
    data_offset: int
    manifest_offset: int
    app_version: int


class GspImage(NamedTuple):
    image: memoryview
    signature: memoryview


class Fmc(NamedTuple):
    """What the FSP checks, and then starts on the GSP."""

    image: memoryview
    hash: bytes
    public_key: bytes
    signature: bytes


def parse_booter(file: Blob) -> FalconProgram:
    """booter_load, booter_unload, or any other signed program for SEC2."""
    start, payload = open_container(file)
    _require_small(file, "image", payload.data)
    header = file.record("header", nv_gsp.nvfw_hs_header_v2, start)
    # Several of its members say where a number is, not what it is.
    newest, engine_mask, ucode_id = file.numbers("signatures' header", "3I", header.meta_data_offset)
    count = file.word("number of signatures", header.num_sig)
    if count > MAX_SIGNATURES or header.sig_prod_size != count * SIGNATURE_BYTES:
        raise file.origin.refusal(f"is damaged: it has {count} signatures in {header.sig_prod_size} bytes")
    signatures = split_signatures(file, header.sig_prod_offset + file.word("first signature", header.patch_sig), count)
    # The newest comes first, and a card with no fuse blown takes the last.
    by_version = {newest - index: signature for index, signature in enumerate(signatures) if index < newest}
    load = file.record("load header", nv_gsp.nvfw_hs_load_header_v2, header.header_offset)
    if not load.num_apps:
        raise file.origin.refusal("is damaged: it lists no program")
    code = file.record("load header", nv_gsp.nvfw_hs_load_header_v2_app, header.header_offset + ctypes.sizeof(load))
    return FalconProgram(
        file.origin,
        bytes(payload.data).ljust(whole_blocks(len(payload)), b"\0"),
        code=Segment(code.offset, whole_blocks(code.size), 0),
        data=Segment(load.os_data_offset, whole_blocks(load.os_data_size), 0),
        entry=code.offset,
        signature_offset=file.word("place for the signature", header.patch_loc) - load.os_data_offset,
        engine_mask=engine_mask,
        ucode_id=ucode_id,
        signatures=by_version | {0: signatures[-1]} if signatures else {},
    ).checked("SEC2")


def parse_bootloader(file: Blob) -> Bootloader:
    start, payload = open_container(file)
    _require_small(file, "image", payload.data)
    descriptor = file.record("descriptor", nv_gsp.RM_RISCV_UCODE_DESC, start)
    places = {
        "code": (descriptor.monitorCodeOffset, descriptor.monitorCodeSize),
        "data": (descriptor.monitorDataOffset, descriptor.monitorDataSize),
        "manifest": (descriptor.manifestOffset, descriptor.manifestSize),
    }
    for what, place in places.items():
        if not payload.part(what, *place):
            raise file.origin.refusal(f"is damaged: it has no {what}")
    code, data, manifest = (offset for offset, _ in places.values())
    return Bootloader(payload.data, code, data, manifest, descriptor.appVersion)


def parse_gsp(file: Blob, family: str) -> GspImage:
    """One image serves many families of chips, with a signature for each."""
    sections = elf_sections(file)
    version = text(_content(file, sections, ".fwversion"))
    if version != VERSION:
        raise file.origin.refusal(f"is of version {version!r}, not {VERSION}")
    name = f".fwsignature_{family}"
    if name not in sections:
        raise file.origin.refusal(f"is for other chips: it has no signature for {family}")
    signature = _content(file, sections, name)
    _require_small(file, "signature", signature)
    return GspImage(_content(file, sections, ".fwimage"), signature)


def parse_fmc(file: Blob, key_bytes: int, signature_bytes: int) -> Fmc:
    """The sizes are those of the FSP's kind of signature."""
    sections = elf_sections(file)
    parts = {name: _content(file, sections, name) for name in ("image", "hash", "publickey", "signature")}
    for name, data in parts.items():
        _require_small(file, name, data)
        if sections[name].info not in (0, zlib.crc32(data)):
            raise file.origin.refusal(f"is damaged: the checksum of its section {name!r} is wrong")
    image, digest, key, signature = parts.values()
    if (len(key), len(signature)) != (key_bytes, signature_bytes):
        raise file.origin.refusal(
            f"is for another chip: its key and signature have {len(key)} and {len(signature)} bytes, "
            f"not {key_bytes} and {signature_bytes}"
        )
    if hashlib.sha384(image).digest() != digest:
        raise file.origin.refusal("is damaged: its image does not have the hash that is signed")
    return Fmc(image, bytes(digest), bytes(key), bytes(signature))


def _content(file: Blob, sections: dict[str, Section], name: str) -> memoryview:
    if name not in sections or not sections[name].data:
        raise file.origin.refusal(f"is damaged or of another kind: it lacks the section {name!r}")
    return sections[name].data


def _require_small(file: Blob, what: str, data: memoryview) -> None:
    if len(data) > MAX_SMALL_IMAGE_BYTES:
        raise file.origin.refusal(f"is damaged: its {what} is larger than {format_bytes(MAX_SMALL_IMAGE_BYTES)}")
