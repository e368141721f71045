"""The signed images inside firmware files, which are all that the PSP sees of them.

Linux passes them on unread. The layout here is what every image of both chips has in linux-firmware 20250410:
a header of 256 bytes that gives the type, the size and the digest of the body; the body; a signature.
The digest is a SHA-256, or on Navi 48 mostly a SHA-384.
"""

import hashlib
import struct
from collections.abc import Callable, Collection
from typing import NamedTuple

from baregpu.mockgpu.amd.pci.asic import ASICS
from baregpu.mockgpu.pci.core import Refused

MAGIC = b"$PS1"
HEADER = struct.Struct("<16x4sII44xI12xH6xI4s4xI96x48s")
SIGNATURE_BYTES = 256
STAND_IN_BYTES = 1536

# By the name of the firmware type in amdgpu_ucode.h or psp_gfx_if.h. SDMA 7 has one image in place of two.
TYPES: dict[str, tuple[int, ...]] = {
    "SOS": (0x0009,),
    "SYS_DRV": (0x000A,),
    "KDB": (0x004F,),
    "SPL": (0x0056,),
    "RL": (0x0135,),
    "REG_LIST": (0x0135,),
    "SOC_DRV": (0x014A,),
    "DBG_DRV": (0x014B,),
    "INTF_DRV": (0x014C,),
    "RAS_DRV": (0x0152,),
    "IPKEYMGR_DRV": (0x01E1,),
    "SMU": (0x1001,),
    "RLC_G": (0x2009,),
    "RLC_V": (0x200A,),
    "RLC_RESTORE_LIST_GPM_MEM": (0x200B,),
    "RLC_RESTORE_LIST_SRM_MEM": (0x200C,),
    "TOC": (0x200E,),
    "RLC_P": (0x200F,),
    "RLC_IRAM": (0x2016,),
    "RLC_DRAM_BOOT": (0x2017,),
    "IMU_I": (0x203B,),
    "IMU_D": (0x203C,),
    "SDMA_UCODE_TH0": (0x203E, 0x2025),
    "SDMA_UCODE_TH1": (0x203F,),
    "RS64_PFP": (0x2044,),
    "RS64_ME": (0x2046,),
    "RS64_MEC": (0x2048,),
    **{f"RS64_PFP_P{pipe}_STACK": (0x2045,) for pipe in range(2)},
    **{f"RS64_ME_P{pipe}_STACK": (0x2047,) for pipe in range(2)},
    **{f"RS64_MEC_P{pipe}_STACK": (0x2049,) for pipe in range(4)},
}


class Header(NamedTuple):
    magic: bytes
    body_bytes: int
    encrypted: int
    compressed: int
    type: int
    version: int
    chip: bytes
    """Its tag, backwards. Most real images leave it out."""
    unpadded_bytes: int
    """Where this is less than header and body, the digest ends there."""
    digest: bytes


def make_image(name: str, tag: str, version: int) -> bytes:
    body = hashlib.shake_128(f"{tag} {name}".encode()).digest(STAND_IN_BYTES)
    kind = TYPES.get(name, (0,))[0]
    header = Header(MAGIC, len(body), 0, 0, kind, version, tag.encode()[::-1], 0, hashlib.sha256(body).digest())
    return HEADER.pack(*header) + body + bytes(SIGNATURE_BYTES)


def verify(read: Callable[[int], bytes], size: int, names: Collection[str], tag: str) -> Header:
    """Check an image that must have one of these types. `read` gives its first bytes, of which there are `size`."""
    header = Header(*HEADER.unpack(read(HEADER.size)))
    if header.magic != MAGIC and header.type not in TYPES["KDB"]:  # Navi 31's key database lacks the magic.
        raise Refused("no signed image starts there (amdgpu_ucode_init_single_fw finds them in a file)")
    if (needed := HEADER.size + header.body_bytes + SIGNATURE_BYTES) > size:
        raise Refused(f"the image takes {needed} bytes, but has only {size} (amdgpu_ucode_init_single_fw)")
    expected = [kind for name in names for kind in TYPES.get(name, ())]
    if expected and header.type not in expected:
        found = next((name for name, kinds in TYPES.items() if header.type in kinds), f"type {header.type:#x}")
        raise Refused(f"the image is signed as {found} (amdgpu_psp_get_fw_type, parse_sos_bin_descriptor)")
    signed_for = header.chip[::-1].decode("latin-1")
    if signed_for != tag and any(signed_for == asic.tag for asic in ASICS.values()):
        raise Refused(f"the image is signed for {signed_for}, and this is {tag} (amdgpu_ucode_ip_version_decode)")
    if not (header.encrypted or header.compressed):
        body = read(HEADER.size + header.body_bytes)[HEADER.size :]
        unpadded = body[: max(header.unpadded_bytes - HEADER.size, 0)]
        digests = (hashing(part).digest() for hashing in (hashlib.sha256, hashlib.sha384) for part in (body, unpadded))
        if not any(map(header.digest.startswith, digests)):
            raise Refused("the image does not match its digest: it is damaged, or was copied in part (psp_copy_fw)")
    return header
