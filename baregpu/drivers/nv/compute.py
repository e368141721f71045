"""Command buffers with kernels. Those that follow each other form a chain of QMDs, which one method launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from baregpu.core.image import Dim3
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import GpuAddress, ceil_div
from baregpu.drivers.nv import copy_kernel, methods, qmd
from baregpu.drivers.nv.encoder import CopyEncoder
from baregpu.drivers.nv.kernel import NvKernel
from baregpu.hcq.encoder import Kernel
from baregpu.hcq.stream import DATA_SLOT, Late, Operand, Stream, displaced

if TYPE_CHECKING:
    from baregpu.drivers.nv.queue import NvQueue

FEWEST_KERNELS_FOR_VRAM = 8
"""Fetching a QMD and its bank over PCIe delays each kernel. From this many on, one copy of them all costs less."""


class Link(NamedTuple):
    """The last QMD of a chain. It is written once we know what follows it."""

    offset: int
    qmd: int
    grid: Dim3
    bank: Late
    stamp: int = 0
    """The fields that store a timestamp."""


class ComputeEncoder(CopyEncoder):
    """A chain runs its kernels one by one, and nothing else runs beside it. So a barrier inside it costs nothing."""

    qmd_offsets: list[int]

    def __init__(self, stream: Stream, queue: NvQueue) -> None:
        super().__init__(stream)
        self.qmd_offsets = []
        self._queue = queue
        self._form = qmd.qmd_format(queue.device.card.generation)
        self._last: Link | None = None
        self._mark: tuple[int, int] | None = None
        """For the last kernel to store when it ends."""
        self._copied = False
        """Whether the copy engine has had work since the last chain."""

    def emit(self, words: bytes) -> int:
        if self._last is not None:
            self._end_link(self._form.ends_chain)
            self.stream.commands.content += methods.WAIT_FOR_IDLE
        return super().emit(words)

    def dispatch(self, kernel: Kernel, args: Sequence[Operand | bytes], grid: Dim3, block: Dim3, shared: int) -> None:
        assert isinstance(kernel, NvKernel)
        stream, form = self.stream, self._form
        self.local_bytes = max(self.local_bytes, kernel.local_bytes)
        offset = stream.data.reserve(form.size, qmd.ALIGNMENT)
        if last := self._last:
            self._end_link(form.has_successor)
            form.link(stream.data, last.offset, stream.data_address(offset))
        else:
            before = methods.WAIT_FOR_IDLE if self._copied else b""
            # Nothing that the caches of code and constants hold changes within a submission.
            before += b"" if self.qmd_offsets else methods.INVALIDATE_CACHES
            start = self.emit(before + methods.LAUNCH) + len(before)
            stream.commands.place(start + WORD_BYTES, stream.data_address(offset), WORD_BYTES, qmd.POINTER_SHIFT)
            self._copied = False
        self.qmd_offsets.append(offset)
        self._last = Link(offset, kernel.qmd(block, shared), grid, kernel.place_bank(stream, args, grid, block, shared))

    def copy(self, destination: Operand, source: Operand, size: int) -> None:
        whole = 0
        if size >= copy_kernel.SMALLEST_BYTES and (kernel := self._queue.device.copy_kernel):
            whole = size - size % copy_kernel.UNIT_BYTES
            blocks = ceil_div(whole, copy_kernel.UNIT_BYTES * copy_kernel.BLOCK[0])
            self.dispatch(kernel, (destination, source, whole), (blocks, 1, 1), copy_kernel.BLOCK, 0)
        super().copy(displaced(destination, whole), displaced(source, whole), size - whole)

    def transfer(self, setup: bytes, addresses: Sequence[Operand], offset: int, size: int, fill: bool) -> None:
        super().transfer(setup, addresses, offset, size, fill)
        self._copied = True

    def timestamp(self, address: GpuAddress) -> None:
        if self._last is None or self._last.stamp:
            super().timestamp(address)
        else:
            self._last = self._last._replace(stamp=self._form.of_timestamp(address))

    def mark(self, address: GpuAddress, value: int) -> None:
        if self._last is None:
            super().mark(address, value)
        else:
            self._mark = (address, value)

    def finish(self) -> None:
        # The submission ends with a signal, which waits for the chain.
        if self._last is not None:
            self._end_link(self._form.ends_chain)
        if len(self.qmd_offsets) >= FEWEST_KERNELS_FOR_VRAM:
            self._run_from_vram()
        if self.local_bytes:
            # Now, as an allocation during `push` might wait for the very submission that is being pushed.
            self._queue.reserve_local_memory(self.local_bytes)

    def _end_link(self, ending: int) -> None:
        assert self._last is not None
        offset, fields, grid, bank, stamp = self._last
        self._form.write(self.stream.data, offset, fields | stamp | ending, grid, bank, self._mark)
        self._last = self._mark = None

    def _run_from_vram(self) -> None:
        """Start by copying the data section, and point to the copy. One will do, as submissions never overlap."""
        stream, opening = self.stream, CopyEncoder(Stream())
        self._vram = self._queue.device.alloc(len(stream.data.content), name="launch descriptors")
        for section in (stream.commands, stream.data):
            section.bind(DATA_SLOT, self._vram.address)
        opening.copy(self._vram.address, stream.data_address(0), self._vram.nbytes)
        opening.emit(methods.WAIT_FOR_IDLE)
        stream.commands.prepend(opening.stream.commands)
