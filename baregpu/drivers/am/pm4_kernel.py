"""All that the command processor would derive from an AQL packet, for queues that take PM4."""

from collections.abc import Sequence
from dataclasses import dataclass

from baregpu.core.image import Dim3
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import ceil_div
from baregpu.drivers.am import pm4
from baregpu.drivers.am.kernel import KERNARG_ADDRESS, AmdKernel, Program, place_record
from baregpu.drivers.am.metadata import KernelMetadata
from baregpu.drivers.am.transport import Card
from baregpu.hcq.device import Device
from baregpu.hcq.stream import Late, Operand, Stream

PROGRAM_SHIFT = 8
MAX_CACHED_LAUNCHES = 64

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


@dataclass(frozen=True, eq=False, slots=True)
class Launch:
    """The packets that select a kernel with one block and one amount of shared memory."""

    registers: bytes


class Pm4Kernel(AmdKernel):
    def __init__(self, device: Device, card: Card, program: Program, metadata: KernelMetadata) -> None:
        super().__init__(device, card, program, metadata)
        self._launches: dict[tuple[Dim3, int], Launch] = {}
        generation, properties = card.generation, self._properties
        self.initiator = generation.register("COMPUTE_DISPATCH_INITIATOR").encode(
            COMPUTE_SHADER_EN=1, FORCE_START_AT_000=1, CS_W32_EN=properties["ENABLE_WAVEFRONT_SIZE32"]
        )

        words: list[int] = []
        first_word = {}
        for name, count in USER_SGPRS.items():
            if properties[name]:
                first_word[name] = len(words)
                words += [self._private_bytes if name == "ENABLE_SGPR_PRIVATE_SEGMENT_SIZE" else 0] * count
        self.user_data = pm4.set_registers(generation, "COMPUTE_USER_DATA_0", *words) if words else b""
        """The packet that sets those registers, but for the pointers that `place_inputs` returns."""
        offsets = {name: len(self.user_data) - WORD_BYTES * (len(words) - word) for name, word in first_word.items()}
        self._arguments_pointer = offsets.get("ENABLE_SGPR_KERNARG_SEGMENT_PTR")
        self._dispatch_pointer = offsets.get("ENABLE_SGPR_DISPATCH_PTR")
        self._queue_pointer = offsets.get("ENABLE_SGPR_QUEUE_PTR")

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

    def place_inputs(
        self, stream: Stream, args: Sequence[Operand | bytes], grid: Dim3, block: Dim3, shared: int
    ) -> list[tuple[int, Late]]:
        """Write all that one dispatch reads. Returns each pointer to it, with its offset in `user_data`."""
        arguments = self.place_arguments(stream, args, grid, block, shared)
        pointers = []
        if self._arguments_pointer is not None:
            pointers.append((self._arguments_pointer, arguments))
        if self._dispatch_pointer is not None:
            pointers.append((self._dispatch_pointer, self._place_packet(stream, arguments, grid, block, shared)))
        if self._queue_pointer is not None:
            pointers.append((self._queue_pointer, self._place_queue(stream)))
        return pointers

    def _place_packet(self, stream: Stream, arguments: Late, grid: Dim3, block: Dim3, shared: int) -> Late:
        """The AQL packet that would have launched this dispatch, from which kernels read their sizes."""
        start = place_record(stream, self.dispatch_packet(grid, block, shared))
        stream.data.place(start + KERNARG_ADDRESS, arguments, 8)
        return stream.data_address(start)
