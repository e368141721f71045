"""Stand-ins for the files of linux-firmware: the real formats (nouveau's include/nvfw), around small contents."""

import hashlib
import struct
import zlib
from collections.abc import Callable, Mapping
from functools import partial

from baregpu.core.units import align_up
from baregpu.mockgpu.nv.card import VENDOR_ID
from baregpu.mockgpu.nv.pci import signing
from baregpu.mockgpu.nv.pci.asic import ASICS, Asic

BOOTER_CODE_ADDRESS = 0x100
"""Its secure code follows a loader that only chips before GA102 need."""
BOOTER_ENGINE, BOOTER_UCODE_ID = 0x1, 3
SIBLINGS = {"ga102": "sm_89", "ad102": "sm_86", "gh100": "sm_120", "gb202": "sm_90"}
FOREIGN_VERSION, FOREIGN_SECTIONS = "535.113.01", (".fwsignature_tu10x", ".fwsignature_tu11x")
OTHER_SECTIONS = (".fwsignature_cc_gb10x", ".fwsignature_gb10x", ".fwsignature_cc_gh100")

_BINARY_HEADER_BYTES = 24
_SIGNED_HEADER_BYTES = 36
_PROGBITS, _STRTAB = 1, 3
_RELOCATABLE, _RISCV = 1, 243
_FMC_SECTION_FLAGS = 0xFFF00102


def firmware_files(asic: Asic, *, foreign: bool) -> Mapping[str, Callable[[], bytes]]:
    """Foreign files are another chip's, and the GSP's own is Turing's, of an older release."""
    source = ASICS[SIBLINGS[asic.name]] if foreign else asic
    makers: dict[str, Callable[[], bytes]] = {
        "gsp": partial(_gsp, source, foreign=foreign),
        "bootloader": partial(_bootloader, source),
    }
    if asic.has_fsp:
        makers["fmc"] = partial(_fmc, source)
    else:
        makers |= {name: partial(_booter, source, name) for name in signing.BOOTERS}
    files = {f"nvidia/{asic.name}/gsp/{name}-{signing.VERSION}.bin": make for name, make in makers.items()}
    # In linux-firmware, every later chip's GSP file is a link to this one.
    return files | {f"nvidia/ga102/gsp/gsp-{signing.VERSION}.bin": makers["gsp"]}


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *values)


def _binary(headers: bytes, payload: bytes) -> bytes:
    """nvfw_bin_hdr. As in the real files, the size that it states is rounded up beyond the file's end."""
    start = _BINARY_HEADER_BYTES + len(headers)
    size = align_up(start + len(payload), 0x100)
    return _words(VENDOR_ID, 1, size, _BINARY_HEADER_BYTES, start, len(payload)) + headers + payload


def _booter(asic: Asic, name: str) -> bytes:
    """nvfw_hs_header_v2, the signatures, the words that it points to, and nvfw_hs_load_header_v2."""
    parts = signing.stand_in_parts(asic)
    code, data = parts[f"{name} code"], parts[f"{name} data"]
    versions = signing.BOOTER_FUSE_VERSIONS
    signatures = b"".join(parts[f"{name} signature {version}"] for version in versions)
    data_offset = BOOTER_CODE_ADDRESS + len(code)
    patch = _words(data_offset + signing.BOOTER_SIGNATURE_OFFSET, 0)
    meta = _words(max(versions), BOOTER_ENGINE, BOOTER_UCODE_ID)
    load = _words(0, BOOTER_CODE_ADDRESS, data_offset, len(data), 1)
    load += _words(BOOTER_CODE_ADDRESS, len(code), BOOTER_CODE_ADDRESS, 0)
    signatures_at = _BINARY_HEADER_BYTES + _SIGNED_HEADER_BYTES
    patch_at = signatures_at + len(signatures)
    meta_at = patch_at + len(patch)
    count_at = meta_at + len(meta)
    header = _words(signatures_at, len(signatures), patch_at, patch_at + 4, meta_at, len(meta), count_at)
    header += _words(count_at + 4, len(load))
    headers = header + signatures + patch + meta + _words(len(versions)) + load
    return _binary(headers, signing.noise("loader", BOOTER_CODE_ADDRESS) + code + data)


def _bootloader(asic: Asic) -> bytes:
    """RM_RISCV_UCODE_DESC, version 5."""
    image = signing.stand_in_parts(asic)["bootloader"]
    manifest, data, code = signing.STAND_IN_OFFSETS
    end = len(image) if asic.has_fsp else len(image) - 0x1000
    loader = (0, 0, 0, 0) if asic.has_fsp else (end, 0x880, end + 0x880, 0x10)
    monitor = (manifest, data - manifest, data, code - data, code, end - code, 1)
    return _binary(_words(5, *loader, 0, 0, 0, *monitor, 0, 0, 0, 0, 0 if asic.has_fsp else len(image), 0), image)


def _gsp(asic: Asic, *, foreign: bool) -> bytes:
    """One file serves every chip since GA102. Its section headers come last, and no section is aligned."""
    version = FOREIGN_VERSION if foreign else signing.VERSION
    signed = FOREIGN_SECTIONS if foreign else (*OTHER_SECTIONS, *(chip.signature_section for chip in ASICS.values()))
    sections = {".fwimage": signing.stand_in_parts(asic)["image"], ".fwversion": version.encode() + b"\0"}
    sections |= {name: signing.image_signature(name) for name in signed}
    names = _string_table(*sections, ".shstrtab")
    header, entry = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQIIQQ")
    body, table = b"", bytes(entry.size)
    for name, content in (sections | {".shstrtab": names}).items():
        kind = _STRTAB if content is names else _PROGBITS
        table += entry.pack(_name_at(names, name), kind, 0, 0, header.size + len(body), len(content), 0, 0, 1, 0)
        body += content
    body = body.ljust(align_up(len(body), 8), b"\0")
    count = len(table) // entry.size
    places = (0, 0, header.size + len(body), 0, header.size, 0, 0, entry.size, count, count - 1)
    return header.pack(b"\x7fELF\2\1\1", _RELOCATABLE, _RISCV, 1, *places) + body + table


def _fmc(asic: Asic) -> bytes:
    """A 32-bit ELF file whose section headers come first, each with its CRC-32 (nouveau's elf_validate_sections)."""
    parts = signing.stand_in_parts(asic)
    sections = {"hash": hashlib.sha384(parts["fmc image"]).digest()}
    sections |= {name: parts[f"fmc {name}"] for name in ("signature", "publickey", "image")}
    names = _string_table(".shstrtab", *sections)
    header, entry = struct.Struct("<16sHHIIIIIHHHHHH"), struct.Struct("<10I")
    count = len(sections) + 2
    start = header.size + count * entry.size
    body, table = names, bytes(entry.size) + entry.pack(1, _STRTAB, 0x20, 0, start, len(names), 0, 0, 1, 1)
    for name, content in sections.items():
        body = body.ljust(align_up(len(body), 4), b"\0")
        place = (start + len(body), len(content))
        table += entry.pack(
            _name_at(names, name), _PROGBITS, _FMC_SECTION_FLAGS, 0, *place, 0, zlib.crc32(content), 4, 0
        )
        body += content
    places = (0, 0, header.size, 0, header.size, 0, 0, entry.size, count, 1)
    return header.pack(b"\x7fELF\1\1\1", 0, 0, 1, *places) + table + body


def _string_table(*names: str) -> bytes:
    return "\0".join(("", *names, "")).encode()


def _name_at(table: bytes, name: str) -> int:
    return table.index(f"\0{name}\0".encode()) + 1
