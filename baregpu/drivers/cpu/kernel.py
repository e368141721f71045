"""Loading host object files as kernels. `core.image.CPU_LAYOUT_SECTION` describes the format."""

from typing import Any

import msgpack
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from baregpu.core.errors import CompileError
from baregpu.core.image import CPU_LAYOUT_SECTION, ArgKind, ArgSlot, Signature
from baregpu.core.units import KIB
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Kernel
from baregpu.native.llvm import host_target
from baregpu.native.loader import Library
from baregpu.native.objects import read_object

MAX_ARGUMENT_BYTES = 64 * KIB


class CpuKernel(Kernel):
    def __init__(self, device: Device, signature: Signature, address: int) -> None:
        super().__init__(device, signature)
        self.address = address
        self.argument_bytes = max((slot.offset + slot.size for slot in signature.args), default=0)


def load_kernel(device: Device, image: bytes, name: str) -> CpuKernel:
    try:
        layout = _read_layout(read_object(image), image)
        if layout["machine"] != host_target().cache_key:
            raise CompileError("the image was compiled for another processor; compile it again on this machine")
        if name not in layout["kernels"]:
            raise CompileError(f"the image has no kernel {name!r}, only {', '.join(map(repr, layout['kernels']))}")
        entry = layout["kernels"][name]
        args = tuple(ArgSlot(offset, size, ArgKind(kind)) for offset, size, kind in entry["args"])
        x, y, z = entry["block"]
        symbol = entry["symbol"]
        numbers = [x, y, z, *(number for slot in args for number in (slot.offset, slot.size))]
        if not all(isinstance(number, int) and 0 <= number <= MAX_ARGUMENT_BYTES for number in numbers):
            raise ValueError("its block or its arguments are out of range")
        if not isinstance(symbol, str) or not symbol.isascii() or any(slot.size not in (4, 8) for slot in args):
            raise ValueError("its symbol or its arguments are malformed")
    except (ELFError, ValueError, KeyError, TypeError, OverflowError) as error:
        raise CompileError(f"not a kernel image for cpu: {error}") from None
    address = Library(image, [symbol]).addresses[symbol]
    return CpuKernel(device, Signature(name, args, required_block=(x, y, z)), address)


def _read_layout(elf: ELFFile, image: bytes) -> Any:
    section = elf.get_section_by_name(CPU_LAYOUT_SECTION)
    if section is None:
        raise ValueError(f"it has no {CPU_LAYOUT_SECTION} section")
    return msgpack.unpackb(image[section["sh_offset"] :][: section["sh_size"]])
