"""FWSEC, the VBIOS's program for the GSP's falcon. It does what the command that is patched into its data says.

The sources are nova-core's firmware/fwsec.rs, and NVIDIA's kernel_gsp_fwsec.c and kernel_gsp_frts_tu102.c.
"""

import ctypes
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from baregpu.autogen import nv_vbios as abi
from baregpu.drivers.nv.pci.images.blob import Blob
from baregpu.drivers.nv.pci.images.program import FalconProgram, Segment, patched, split_signatures, whole_blocks

DESCRIPTOR_VERSION = 3
"""Version 2, with a loader of its own, is Turing's and the A100's."""
FUSE_VERSIONS = range(16)
REGION_UNIT = 4096
MAPPER = abi.FALCON_APPLICATION_INTERFACE_DMEM_MAPPER_V3
COMMAND_OFFSET: int = vars(MAPPER)["init_cmd"].offset
READ_VBIOS = bytes(
    abi.FWSECLIC_READ_VBIOS_DESC(
        version=1, size=ctypes.sizeof(abi.FWSECLIC_READ_VBIOS_DESC), flags=abi.FWSECLIC_READ_VBIOS_STRUCT_FLAGS
    )
)
"""Every command's arguments start with this."""
REGION_BYTES = ctypes.sizeof(abi.FWSECLIC_FRTS_REGION_DESC)


class Fwsec(NamedTuple):
    program: FalconProgram
    command_offset: int
    arguments_offset: int

    def frts(self, address: int, size: int) -> FalconProgram:
        """Sets up WPR2 over this part of VRAM, and puts the firmware's run-time tables there."""
        if address % REGION_UNIT or size % REGION_UNIT:
            raise ValueError(f"the FRTS region, {size:#x} bytes at {address:#x}, is not made of whole pages")
        region = abi.FWSECLIC_FRTS_REGION_DESC(
            version=1,
            size=REGION_BYTES,
            frtsRegionOffset4K=address // REGION_UNIT,
            frtsRegionSize=size // REGION_UNIT,
            frtsRegionMediaType=abi.FWSECLIC_FRTS_REGION_MEDIA_FB,
        )
        return self._with_command(abi.FALCON_APPLICATION_INTERFACE_DMEM_MAPPER_V3_CMD_FRTS, READ_VBIOS + bytes(region))

    def secure_boot(self) -> FalconProgram:
        """SB: brings back the programs that ran before any driver did."""
        return self._with_command(abi.FALCON_APPLICATION_INTERFACE_DMEM_MAPPER_V3_CMD_SB, READ_VBIOS)

    def _with_command(self, command: int, arguments: bytes) -> FalconProgram:
        image = patched(self.program.image, self.command_offset, struct.pack("<I", command))
        return replace(self.program, image=patched(image, self.arguments_offset, arguments))


def parse(part: Callable[[str, int, int], Blob]) -> Fwsec:
    """`part(what, offset, size)` reads the VBIOS from FWSEC's descriptor on: its signatures and image follow."""
    what = "FWSEC descriptor"
    start = part(what, 0, abi.FALCON_UCODE_DESC_V3_SIZE_44)
    origin = start.origin._replace(name=f"FWSEC in {start.origin.name}")
    descriptor = start.record(what, abi.FALCON_UCODE_DESC_V3)
    header = abi.VDESC.decode(descriptor.Hdr.vDesc)
    version = header["VERSION"] if header["FLAGS_VERSION"] else 1
    if version != DESCRIPTOR_VERSION:
        raise origin.refusal(f"has a descriptor of version {version}, which baregpu cannot read")
    signatures = split_signatures(part(what, 0, header["SIZE"]), len(start), descriptor.SignatureCount)
    fuse_versions = [bit for bit in FUSE_VERSIONS if descriptor.SignatureVersions >> bit & 1]
    code_size = descriptor.IMEMLoadSize
    program = FalconProgram(
        origin,
        bytes(part("FWSEC image", header["SIZE"], whole_blocks(descriptor.StoredSize)).data),
        code=Segment(0, code_size, descriptor.IMEMPhysBase),
        data=Segment(code_size, whole_blocks(descriptor.DMEMLoadSize), descriptor.DMEMPhysBase),
        entry=descriptor.IMEMVirtBase,
        signature_offset=descriptor.PKCDataOffset,
        engine_mask=descriptor.EngineIdMask,
        ucode_id=descriptor.UcodeId,
        signatures=dict(zip(fuse_versions, signatures, strict=False)),
    ).checked("GSP")
    data = Blob(origin, memoryview(program.image)).part("data", code_size, descriptor.DMEMLoadSize)
    mapper = _find_mapper(data, descriptor.InterfaceOffset)
    arguments = data.record("DMEM mapper", MAPPER, mapper).cmd_in_buffer_offset
    data.part("place for a command", arguments, len(READ_VBIOS) + REGION_BYTES)
    return Fwsec(program, code_size + mapper + COMMAND_OFFSET, code_size + arguments)


def _find_mapper(data: Blob, interface: int) -> int:
    what = "application interface"
    header = data.record(what, abi.FALCON_APPLICATION_INTERFACE_HEADER_V1, interface)
    if header.version != 1:
        raise data.origin.refusal(f"has an {what} of version {header.version}, which baregpu cannot read")
    for row in data.rows(what, interface + header.headerSize, header.entrySize, header.entryCount):
        entry = row.record(what, abi.FALCON_APPLICATION_INTERFACE_ENTRY_V1)
        if entry.id == abi.FALCON_APPLICATION_INTERFACE_ENTRY_ID_DMEMMAPPER:
            return entry.dmemOffset
    raise data.origin.refusal(f"takes no commands: its {what} has no DMEM mapper")
