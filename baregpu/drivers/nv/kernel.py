"""A loaded kernel, and the QMD and constant bank that launch it."""

import functools
import math
import struct
from collections.abc import Sequence

from baregpu.core.errors import CompileError
from baregpu.core.image import Dim3
from baregpu.core.units import MIB, align_up, ceil_div
from baregpu.drivers.nv.cubin import RESERVED_SHARED_BYTES, WARP_THREADS, KernelInfo, damaged, warps_per_sm
from baregpu.drivers.nv.program import BANK_ALIGNMENT, Bank, Program
from baregpu.drivers.nv.qmd import BANK_SIZE_UNIT, qmd_format
from baregpu.drivers.nv.transport import LOCAL_WINDOW, SHARED_WINDOW, Card
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Kernel
from baregpu.hcq.stream import Late, Operand, Stream

LOCAL_TOP = 16 * MIB
"""A thread's local addresses end here, and its stack grows down."""
ABOVE_STACK_BYTES = 0x240
"""What libcuda leaves between the first stack pointer and the top."""
LOCAL_GRANULE = 16
SHARED_GRANULE = 128
USER_CONSTANTS_BANK = 3
MAX_CACHED_LAUNCHES = 64
SIZES = struct.Struct("<3I")
WORD = struct.Struct("<I")
ADDRESS = struct.Struct("<Q")


class NvKernel(Kernel):
    def __init__(self, device: Device, card: Card, program: Program, info: KernelInfo) -> None:
        super().__init__(device, info.signature)
        layout = self._layout = card.generation.bank
        if info.clustered:
            raise CompileError(f"kernel {self.name!r} is launched in clusters, which {device.name} cannot do")
        if info.parameters and info.parameters.start != layout.parameters:
            raise damaged(f"its parameters are at {info.parameters.start:#x}, and not at {layout.parameters:#x}")
        self.program = program
        self.local_bytes = align_up(info.stack_bytes + ABOVE_STACK_BYTES, LOCAL_GRANULE) if info.stack_bytes else 0
        """For each thread."""
        banks = program.banks(self.name)
        self._bank = _blank_bank(card, len(info.parameters), banks.get(USER_CONSTANTS_BANK))
        code = program.address_of(info.code)
        qmd = qmd_format(card.generation).of_kernel(
            range(code, code + info.code.size),
            info.registers,
            info.barriers,
            self.local_bytes,
            {0: Bank(0, len(self._bank)), **banks},
        )
        # It does not refer to the kernel, so that the kernel's memory goes as soon as the kernel does.
        self.qmd = functools.lru_cache(MAX_CACHED_LAUNCHES)(functools.partial(_launch, card, info, qmd))
        """The QMD for a block and an amount of dynamic shared memory."""

    def place_bank(self, stream: Stream, args: Sequence[Operand | bytes], grid: Dim3, block: Dim3, shared: int) -> Late:
        data, layout = stream.data, self._layout
        start = data.reserve(0, BANK_ALIGNMENT)
        data.content += self._bank
        SIZES.pack_into(data.content, start + layout.block, *block)
        SIZES.pack_into(data.content, start + layout.grid, *grid)
        WORD.pack_into(data.content, start + layout.dynamic_shared_bytes, shared)
        if layout.clusters:
            SIZES.pack_into(data.content, start + layout.clusters.grid, *grid)
        if layout.shared_scratch:
            end = align_up(self.signature.shared_bytes + shared, SHARED_GRANULE)
            WORD.pack_into(data.content, start + layout.shared_scratch, end)
        data.place(start + layout.own_address, stream.data_address(start + layout.own_address_bias), ADDRESS.size)
        data.place_arguments(start + layout.parameters, self.signature, args)
        return stream.data_address(start)


def _blank_bank(card: Card, parameter_bytes: int, user_constants: Bank | None) -> bytes:
    layout = card.generation.bank
    bank = bytearray(align_up(layout.parameters + parameter_bytes, BANK_SIZE_UNIT))
    ADDRESS.pack_into(bank, layout.shared_window, SHARED_WINDOW)
    ADDRESS.pack_into(bank, layout.local_window, LOCAL_WINDOW)
    ADDRESS.pack_into(bank, layout.user_constants, user_constants.address if user_constants else 0)
    WORD.pack_into(bank, layout.stack_pointer, LOCAL_TOP - ABOVE_STACK_BYTES)
    WORD.pack_into(bank, layout.reserved_shared_bytes, RESERVED_SHARED_BYTES)
    WORD.pack_into(bank, layout.sm_count, card.sm_count)
    if layout.clusters:  # Each block is a cluster by itself.
        SIZES.pack_into(bank, layout.clusters.size, 1, 1, 1)
        struct.pack_into("<3f", bank, layout.clusters.inverse_size, 1, 1, 1)
        WORD.pack_into(bank, layout.clusters.blocks, 1)
    return bytes(bank)


def _launch(card: Card, info: KernelInfo, qmd: int, block: Dim3, dynamic_shared_bytes: int) -> int:
    generation = card.generation
    shared = RESERVED_SHARED_BYTES + info.signature.shared_bytes + dynamic_shared_bytes
    warps = min(card.warps_per_sm, warps_per_sm(info.registers))
    blocks = min(generation.blocks_per_sm, warps // ceil_div(math.prod(block), WARP_THREADS))
    return qmd | qmd_format(generation).of_block(block, align_up(shared, SHARED_GRANULE), blocks)
