"""A loaded kernel, and all that the command processor would derive from an AQL packet to launch it."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

from baregpu.autogen import amdhsa, hsa
from baregpu.core.errors import CompileError
from baregpu.core.image import Dim3
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import KIB, align_up, ceil_div, format_bytes
from baregpu.drivers.am import pm4, scratch
from baregpu.drivers.am.code_object import CODE_ALIGNMENT, CodeObject
from baregpu.drivers.am.metadata import DYNAMIC_SHARED_POINTER, KernelMetadata
from baregpu.drivers.am.transport import Card
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Kernel
from baregpu.hcq.stream import Late, Operand, Stream

PREFETCH_BYTES = 512
"""Instruction fetch runs up to three cache lines past the last instruction, and faults if they are unmapped."""
PROGRAM_SHIFT = 8
ARGUMENT_ALIGNMENT = 16
DYNAMIC_STACK_BYTES = 4 * KIB
"""Per thread, for kernels whose recursion or indirect calls the compiler cannot bound."""
MAX_CACHED_LAUNCHES = 64
AXES = "xyz"

USER_SGPRS = {
    "ENABLE_SGPR_PRIVATE_SEGMENT_BUFFER": 4,
    "ENABLE_SGPR_DISPATCH_PTR": 2,
    "ENABLE_SGPR_QUEUE_PTR": 2,
    "ENABLE_SGPR_KERNARG_SEGMENT_PTR": 2,
    "ENABLE_SGPR_DISPATCH_ID": 2,
    "ENABLE_SGPR_FLAT_SCRATCH_INIT": 2,
    "ENABLE_SGPR_PRIVATE_SEGMENT_SIZE": 1,
}
"""The registers that a kernel may ask to start with, in their order."""
OLDER_SCRATCH_SGPRS = ("ENABLE_SGPR_PRIVATE_SEGMENT_BUFFER", "ENABLE_SGPR_FLAT_SCRATCH_INIT")


class Program:
    """A code object in VRAM."""

    def __init__(self, device: Device, code: CodeObject) -> None:
        self.code = code
        slack = code.alignment - CODE_ALIGNMENT
        self.buffer = device.alloc(slack + len(code.memory) + PREFETCH_BYTES, name="code")
        self.address = align_up(self.buffer.address, code.alignment)
        # Every submission starts by invalidating the instruction cache.
        self.buffer[self.address - self.buffer.address :].write(code.placed_at(self.address) + bytes(PREFETCH_BYTES))


@dataclass(frozen=True, eq=False, slots=True)
class Launch:
    """The packets that select a kernel with one block and one amount of shared memory."""

    registers: bytes


class AmdKernel(Kernel):
    def __init__(self, device: Device, card: Card, program: Program, metadata: KernelMetadata) -> None:
        super().__init__(device, metadata.signature)
        self.program = program
        self._card = card
        self._metadata = metadata
        self._launches: dict[tuple[Dim3, int], Launch] = {}
        self._argument_bytes = align_up(metadata.argument_bytes, ARGUMENT_ALIGNMENT)
        self._argument_alignment = max(metadata.argument_alignment, ARGUMENT_ALIGNMENT)

        generation = card.generation
        properties = amdhsa.KERNEL_CODE_PROPERTY.decode(metadata.descriptor.kernel_code_properties)
        wave32 = properties["ENABLE_WAVEFRONT_SIZE32"]
        self._private_bytes = metadata.descriptor.private_segment_fixed_size
        self._private_bytes += DYNAMIC_STACK_BYTES * properties["USES_DYNAMIC_STACK"]
        self.scratch_bytes_per_wave = align_up(self._private_bytes, WORD_BYTES) * (32 if wave32 else 64)
        self._check_resources(properties)
        self.initiator = generation.register("COMPUTE_DISPATCH_INITIATOR").encode(
            COMPUTE_SHADER_EN=1, FORCE_START_AT_000=1, CS_W32_EN=wave32
        )

        words: list[int] = []
        first_word = {}
        for name, count in USER_SGPRS.items():
            if properties[name]:
                first_word[name] = len(words)
                words += [self._private_bytes if name == "ENABLE_SGPR_PRIVATE_SEGMENT_SIZE" else 0] * count
        self.user_data = pm4.set_registers(generation, "COMPUTE_USER_DATA_0", *words) if words else b""
        """The packet that sets those registers, but for the pointers that `place_arguments` returns."""
        offsets = {name: len(self.user_data) - WORD_BYTES * (len(words) - word) for name, word in first_word.items()}
        self._arguments_pointer = offsets.get("ENABLE_SGPR_KERNARG_SEGMENT_PTR")
        self._dispatch_pointer = offsets.get("ENABLE_SGPR_DISPATCH_PTR")
        self._queue_pointer = offsets.get("ENABLE_SGPR_QUEUE_PTR")

    def _check_resources(self, properties: dict[str, int]) -> None:
        generation = self._card.generation
        chip = generation.chip
        if self.signature.shared_bytes > chip.max_shared_bytes:
            raise CompileError(
                f"kernel {self.name!r} needs {self.signature.shared_bytes} bytes of shared memory, "
                f"but {chip.name} has {chip.max_shared_bytes}"
            )
        if self.scratch_bytes_per_wave > scratch.max_bytes_per_wave(generation):
            raise CompileError(
                f"kernel {self.name!r} needs {format_bytes(self._private_bytes)} of private memory per thread, "
                f"more than {chip.name} can address"
            )
        if self._metadata.descriptor.kernarg_preload or any(properties[name] for name in OLDER_SCRATCH_SGPRS):
            raise CompileError(f"kernel {self.name!r} asks for initial registers that {chip.name} does not provide")

    def launch(self, block: Dim3, shared: int) -> Launch:
        launch = self._launches.get((block, shared))
        if launch is None:
            if len(self._launches) >= MAX_CACHED_LAUNCHES:
                self._launches.clear()
            launch = self._launches[block, shared] = Launch(self._select(block, shared))
        return launch

    def _select(self, block: Dim3, shared: int) -> bytes:
        generation, descriptor = self._card.generation, self._metadata.descriptor
        entry_high, entry_low = divmod((self.program.address + self._metadata.entry_offset) >> PROGRAM_SHIFT, 1 << 32)
        rsrc1 = generation.register("COMPUTE_PGM_RSRC1").update(
            descriptor.compute_pgm_rsrc1, PRIV=generation.privileged_waves
        )
        second = generation.register("COMPUTE_PGM_RSRC2")
        rsrc2 = second.update(
            descriptor.compute_pgm_rsrc2,
            LDS_SIZE=ceil_div(self.signature.shared_bytes + shared, generation.lds_granule),
        )
        if "TRAP_PRESENT" in second.fields:  # gfx12 gives the bit another meaning
            rsrc2 = second.update(rsrc2, TRAP_PRESENT=self._card.has_trap_handler)
        if not self.scratch_bytes_per_wave:
            # With no scratch memory set up, a wave that asked for a slot would never start.
            rsrc2 = second.update(rsrc2, SCRATCH_EN=0)
        return (
            pm4.set_registers(generation, "COMPUTE_PGM_LO", entry_low, entry_high)
            + pm4.set_registers(generation, "COMPUTE_PGM_RSRC1", rsrc1, rsrc2)
            + pm4.set_registers(generation, "COMPUTE_PGM_RSRC3", descriptor.compute_pgm_rsrc3)
            + pm4.set_registers(generation, "COMPUTE_NUM_THREAD_X", *block)
        )

    def place_arguments(
        self, stream: Stream, args: Sequence[Operand | bytes], grid: Dim3, block: Dim3, shared: int
    ) -> list[tuple[int, Late]]:
        """Write all that one dispatch reads. Returns each pointer to it, with its offset in `user_data`."""
        start = stream.data.reserve(self._argument_bytes, self._argument_alignment)
        stream.data.place_arguments(start, self.signature, args)
        arguments = stream.data_address(start)
        if self._metadata.hidden:
            self._place_hidden(stream, start, grid, block, shared)
        pointers = []
        if self._arguments_pointer is not None:
            pointers.append((self._arguments_pointer, arguments))
        if self._dispatch_pointer is not None:
            pointers.append((self._dispatch_pointer, self._place_packet(stream, arguments, grid, block, shared)))
        if self._queue_pointer is not None:
            pointers.append((self._queue_pointer, self._place_queue(stream)))
        return pointers

    def _place_hidden(self, stream: Stream, start: int, grid: Dim3, block: Dim3, shared: int) -> None:
        """The others stay zero: offsets and remainders, and pointers to services such as printf."""
        values = {
            "hidden_grid_dims": _dimensions(grid, block),
            "hidden_dynamic_lds_size": shared,
            "hidden_shared_base": self._card.shared_aperture >> 32,
            "hidden_private_base": self._card.private_aperture >> 32,
            DYNAMIC_SHARED_POINTER: self.signature.shared_bytes,
        }
        for axis, groups, threads in zip(AXES, grid, block, strict=True):
            values[f"hidden_block_count_{axis}"] = groups
            values[f"hidden_group_size_{axis}"] = threads
        for kind, (offset, size) in self._metadata.hidden.items():
            if kind in values:
                stream.data.place(start + offset, values[kind], size)
            elif kind == "hidden_queue_ptr":
                stream.data.place(start + offset, self._place_queue(stream), size)

    def _place_packet(self, stream: Stream, arguments: Late, grid: Dim3, block: Dim3, shared: int) -> Late:
        """The AQL packet that would have launched this dispatch, from which kernels read their sizes."""
        packet = hsa.hsa_kernel_dispatch_packet_t(
            header=hsa.HSA_PACKET_TYPE_KERNEL_DISPATCH,
            setup=_dimensions(grid, block),
            private_segment_size=self._private_bytes,
            group_segment_size=self.signature.shared_bytes + shared,
            kernel_object=self.program.address + self._metadata.descriptor_offset,
        )
        packet.workgroup_size_x, packet.workgroup_size_y, packet.workgroup_size_z = block
        packet.grid_size_x, packet.grid_size_y, packet.grid_size_z = (g * b for g, b in zip(grid, block, strict=True))
        start = _place_record(stream, packet)
        stream.data.place(start + type(packet).__dict__["kernarg_address"].offset, arguments, 8)
        return stream.data_address(start)

    def _place_queue(self, stream: Stream) -> Late:
        """Kernels read only the apertures from it."""
        queue = hsa.amd_queue_t(
            group_segment_aperture_base_hi=self._card.shared_aperture >> 32,
            private_segment_aperture_base_hi=self._card.private_aperture >> 32,
        )
        return stream.data_address(_place_record(stream, queue))


def _place_record(stream: Stream, record: ctypes.Structure) -> int:
    start = stream.data.reserve(0, hsa.AMD_QUEUE_ALIGN_BYTES)
    stream.data.content += bytes(record)
    return start


def _dimensions(grid: Dim3, block: Dim3) -> int:
    return 3 if grid[2] * block[2] > 1 else 2 if grid[1] * block[1] > 1 else 1
