"""From an AQL dispatch packet and its kernel descriptor to COMPUTE registers (LLVM's AMDGPUUsage)."""

from __future__ import annotations

import ctypes
import math
from array import array
from collections.abc import Iterable

from baregpu.autogen import amdhsa, hsa, kfd
from baregpu.autogen import gc_11_0_0 as gc
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import align_up, ceil_div
from baregpu.mockgpu.amd.dispatch import (
    ADDRESS_SHIFT,
    LDS_GRANULE_BYTES,
    USER_DATA_REGISTERS,
    ComputeRegisters,
    Triple,
)
from baregpu.mockgpu.amd.packets import IllegalPacket
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.pages import GARBAGE_WORD

DESCRIPTOR_ALIGNMENT = 64
PRELOAD_PROLOGUE_BYTES = 256
"""Code that loads the arguments itself, for firmware that cannot. Firmware that can starts behind it."""
WIDEST_WAVE = 64
_DIMENSIONS_MASK = (1 << hsa.HSA_KERNEL_DISPATCH_PACKET_SETUP_WIDTH_DIMENSIONS) - 1
_WAVE32 = amdhsa.KERNEL_CODE_PROPERTY["ENABLE_WAVEFRONT_SIZE32"].mask
# The fields that are used here are the same in every generation that has them.
_INITIATOR = gc.COMPUTE_DISPATCH_INITIATOR.encode(COMPUTE_SHADER_EN=1, FORCE_START_AT_000=1, USE_THREAD_DIMENSIONS=1)
_INITIATOR_WAVE32 = gc.COMPUTE_DISPATCH_INITIATOR["CS_W32_EN"].mask


class Request:
    """One dispatch packet, which lies at `address` and is the queue's packet number `index`."""

    def __init__(self, packet: bytes, address: int, index: int, space: AddressSpace) -> None:
        self.packet = request = hsa.hsa_kernel_dispatch_packet_t.from_buffer_copy(packet)
        self._address, self._index, self._space = address, index, space
        if not request.setup & _DIMENSIONS_MASK:
            raise IllegalPacket("a grid has 1 to 3 dimensions, not 0 (hsa.h)", kfd.EC_QUEUE_PACKET_DISPATCH_DIM_INVALID)
        if not request.kernel_object or request.kernel_object % DESCRIPTOR_ALIGNMENT:
            raise IllegalPacket(
                f"kernel_object {request.kernel_object:#x} is null, or not aligned to {DESCRIPTOR_ALIGNMENT} bytes "
                "(AMDGPUUsage)",
                kfd.EC_QUEUE_PACKET_DISPATCH_CODE_INVALID,
            )
        raw = space.read(request.kernel_object, ctypes.sizeof(amdhsa.kernel_descriptor_t))
        self._kernel = amdhsa.kernel_descriptor_t.from_buffer_copy(raw)
        self.wave_size = 32 if self._kernel.kernel_code_properties & _WAVE32 else WIDEST_WAVE

    def scratch_shortage(self, queue: hsa.amd_queue_t) -> str | None:
        needed, had = self.packet.private_segment_size, queue.scratch_wave64_lane_byte_size
        had = had * WIDEST_WAVE // self.wave_size
        return f"each thread needs {needed} bytes of scratch, but the queue has {had}" if needed > had else None

    def program(self, registers: ComputeRegisters, queue: hsa.amd_queue_t, queue_address: int) -> tuple[Triple, int]:
        """Set the registers, and return the grid in threads and the dispatch initiator."""
        packet, kernel, card = self.packet, self._kernel, registers.card
        block = (packet.workgroup_size_x, packet.workgroup_size_y, packet.workgroup_size_z)
        if not 1 <= math.prod(block) <= card.chip.max_block_threads:
            raise IllegalPacket(
                f"a workgroup of {block} does not have 1 to {card.chip.max_block_threads} threads (ISA manual)",
                kfd.EC_QUEUE_PACKET_DISPATCH_WORK_GROUP_SIZE_INVALID,
            )
        if packet.group_segment_size > card.chip.max_shared_bytes:
            raise IllegalPacket(
                f"{packet.group_segment_size} bytes of LDS exceed a workgroup's {card.chip.max_shared_bytes} "
                "(ISA manual)",
                kfd.EC_QUEUE_PACKET_DISPATCH_GROUP_SEGMENT_SIZE_INVALID,
            )
        entry = packet.kernel_object + kernel.kernel_code_entry_byte_offset
        user_data = self._user_data(queue, queue_address)
        if preloaded := self._preloaded_arguments(card.cdna):
            user_data += preloaded
            entry += PRELOAD_PROLOGUE_BYTES
        user_data += [GARBAGE_WORD] * USER_DATA_REGISTERS
        lds_size = ceil_div(packet.group_segment_size, LDS_GRANULE_BYTES)
        rsrc2 = gc.COMPUTE_PGM_RSRC2.update(kernel.compute_pgm_rsrc2, LDS_SIZE=lds_size)
        registers.set("COMPUTE_PGM_LO", *_halves(entry >> ADDRESS_SHIFT))
        registers.set("COMPUTE_PGM_RSRC1", kernel.compute_pgm_rsrc1, rsrc2)
        registers.set("COMPUTE_PGM_RSRC3", kernel.compute_pgm_rsrc3)
        registers.set("COMPUTE_NUM_THREAD_X", *block)
        registers.set("COMPUTE_USER_DATA_0", *user_data[:USER_DATA_REGISTERS])
        scratch = queue.scratch_backing_memory_location
        registers.set("COMPUTE_DISPATCH_SCRATCH_BASE_LO", *_halves(scratch >> ADDRESS_SHIFT))
        registers.set("COMPUTE_TMPRING_SIZE", queue.compute_tmpring_size if packet.private_segment_size else 0)
        initiator = _INITIATOR | (_INITIATOR_WAVE32 if self.wave_size < WIDEST_WAVE else 0)
        return (packet.grid_size_x, packet.grid_size_y, packet.grid_size_z), initiator

    def _user_data(self, queue: hsa.amd_queue_t, queue_address: int) -> list[int]:
        offered: dict[str, Iterable[int]] = {
            "ENABLE_SGPR_PRIVATE_SEGMENT_BUFFER": queue.scratch_resource_descriptor,
            "ENABLE_SGPR_DISPATCH_PTR": _halves(self._address),
            "ENABLE_SGPR_QUEUE_PTR": _halves(queue_address),
            "ENABLE_SGPR_KERNARG_SEGMENT_PTR": _halves(self.packet.kernarg_address),
            "ENABLE_SGPR_DISPATCH_ID": _halves(self._index),
            "ENABLE_SGPR_FLAT_SCRATCH_INIT": _halves(queue.scratch_backing_memory_location),
            "ENABLE_SGPR_PRIVATE_SEGMENT_SIZE": _halves(align_up(self.packet.private_segment_size, WORD_BYTES))[:1],
        }
        wanted = amdhsa.KERNEL_CODE_PROPERTY.decode(self._kernel.kernel_code_properties)
        return [word for name, words in offered.items() if wanted[name] for word in words]

    def _preloaded_arguments(self, supported: bool) -> list[int]:
        preload = amdhsa.KERNARG_PRELOAD_SPEC.decode(self._kernel.kernarg_preload)
        if not (supported and preload["LENGTH"]):
            return []
        start = self.packet.kernarg_address + preload["OFFSET"] * WORD_BYTES
        return list(array("I", self._space.read(start, preload["LENGTH"] * WORD_BYTES)))


def _halves(value: int) -> tuple[int, int]:
    return value & 0xFFFFFFFF, value >> 32 & 0xFFFFFFFF
