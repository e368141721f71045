"""FWSEC, the VBIOS's program for the GSP's falcon. It does what the command that is patched into its data says.

The sources are nova-core's firmware/fwsec.rs, and NVIDIA's kernel_gsp_fwsec.c and kernel_gsp_frts_tu102.c.
"""

import struct
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from baregpu.drivers.nv.pci.images.blob import Blob
from baregpu.drivers.nv.pci.images.program import FalconProgram, Segment, patched, split_signatures, whole_blocks

DESCRIPTOR_BYTES = 44
DESCRIPTOR_VERSION = 3
"""Version 2, with a loader of its own, is Turing's and the A100's."""
HAS_VERSION = 1

DMEM_MAPPER = 4
MAPPER_BYTES = 64
MAPPER_ARGUMENTS, MAPPER_COMMAND = 8, 44
FRTS, SECURE_BOOT = 0x15, 0x19

READ_VBIOS = struct.pack("<IIQII", 1, 24, 0, 0, 2)
"""Every command starts with this: a version, its size, no image of ours, and the flags that all drivers give."""
REGION = struct.Struct("<5I")
REGION_UNIT = 4096
IN_VRAM = 2


class Fwsec(NamedTuple):
    program: FalconProgram
    command_offset: int
    arguments_offset: int

    def frts(self, address: int, size: int) -> FalconProgram:
        """Sets up WPR2 over this part of VRAM, and puts the firmware's run-time tables there."""
        if address % REGION_UNIT or size % REGION_UNIT:
            raise ValueError(f"the FRTS region, {size:#x} bytes at {address:#x}, is not made of whole pages")
        region = REGION.pack(1, REGION.size, address // REGION_UNIT, size // REGION_UNIT, IN_VRAM)
        return self._with_command(FRTS, READ_VBIOS + region)

    def secure_boot(self) -> FalconProgram:
        """SB: brings back the programs that ran before any driver did."""
        return self._with_command(SECURE_BOOT, READ_VBIOS)

    def _with_command(self, command: int, arguments: bytes) -> FalconProgram:
        image = patched(self.program.image, self.command_offset, struct.pack("<I", command))
        return replace(self.program, image=patched(image, self.arguments_offset, arguments))


def parse(part: Callable[[str, int, int], Blob]) -> Fwsec:
    """`part(what, offset, size)` reads the VBIOS from FWSEC's descriptor on: its signatures and image follow."""
    what = "FWSEC descriptor"
    descriptor = part(what, 0, DESCRIPTOR_BYTES)
    origin = descriptor.origin._replace(name=f"FWSEC in {descriptor.origin.name}")
    flags, version, header_size, stored_size, signature_offset, interface = descriptor.numbers(what, "BBHIII")
    code_target, code_size, entry, data_target, data_size = descriptor.numbers(what, "5I", 16)
    engine_mask, ucode_id, count, version_mask = descriptor.numbers(what, "HBBH", 36)
    if not flags & HAS_VERSION or version != DESCRIPTOR_VERSION:
        raise origin.refusal(
            f"has a descriptor of version {version * (flags & HAS_VERSION)}, which baregpu cannot read"
        )
    signatures = split_signatures(part(what, 0, header_size), DESCRIPTOR_BYTES, count)
    fuse_versions = [bit for bit in range(16) if version_mask >> bit & 1]
    program = FalconProgram(
        origin,
        bytes(part("FWSEC image", header_size, whole_blocks(stored_size)).data),
        code=Segment(0, code_size, code_target),
        data=Segment(code_size, whole_blocks(data_size), data_target),
        entry=entry,
        signature_offset=signature_offset,
        engine_mask=engine_mask,
        ucode_id=ucode_id,
        signatures=dict(zip(fuse_versions, signatures, strict=False)),
    ).checked("GSP")
    data = Blob(origin, memoryview(program.image)).part("data", code_size, data_size)
    mapper = _find_mapper(data, interface)
    arguments = data.part("DMEM mapper", mapper, MAPPER_BYTES).word("DMEM mapper", MAPPER_ARGUMENTS)
    data.part("place for a command", arguments, len(READ_VBIOS) + REGION.size)
    return Fwsec(program, code_size + mapper + MAPPER_COMMAND, code_size + arguments)


def _find_mapper(data: Blob, interface: int) -> int:
    what = "application interface"
    version, header_size, stride, count = data.numbers(what, "4B", interface)
    if version != 1:
        raise data.origin.refusal(f"has an {what} of version {version}, which baregpu cannot read")
    for kind, offset in data.rows(what, "II", interface + header_size, stride, count):
        if kind == DMEM_MAPPER:
            return offset
    raise data.origin.refusal(f"takes no commands: its {what} has no DMEM mapper")
