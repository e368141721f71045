"""Command buffers as pushbuffers. Kernels that follow each other form a chain of QMDs, which needs one method."""

from collections.abc import Sequence
from typing import NamedTuple

from baregpu.core.image import Dim3
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import GIB, GpuAddress
from baregpu.drivers.nv import methods, qmd
from baregpu.drivers.nv.kernel import NvKernel
from baregpu.hcq.encoder import Encoder, Kernel, chunks
from baregpu.hcq.stream import Late, Operand, Stream, displaced

MAX_TRANSFER_BYTES = 2 * GIB


class CopyEncoder(Encoder):
    """All but kernels: the host's semaphores, and the copy engine."""

    local_bytes = 0
    """The most local memory that a thread of its kernels needs."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._copying = False
        """Whether there has been a transfer since the last barrier."""

    def emit(self, words: bytes) -> int:
        content = self.stream.commands.content
        content += words
        return len(content) - len(words)

    def dispatch(self, kernel: Kernel, args: Sequence[Operand | bytes], grid: Dim3, block: Dim3, shared: int) -> None:
        raise ValueError("a copy queue cannot run kernels")

    def copy(self, destination: Operand, source: Operand, size: int) -> None:
        for offset, length in chunks(size, MAX_TRANSFER_BYTES):
            self._transfer(methods.COPY_ADDRESSES, (source, destination), offset, length, fill=False)

    def fill(self, destination: Operand, pattern: int, size: int) -> None:
        self.emit(methods.fill_pattern(pattern))
        for offset, length in chunks(size, MAX_TRANSFER_BYTES):
            self._transfer(methods.FILL_ADDRESS, (destination,), offset, length, fill=True)

    def _transfer(self, setup: bytes, addresses: Sequence[Operand], offset: int, size: int, fill: bool) -> None:
        place = self.emit(setup + methods.transfer(size, fill=fill, ordered=not self._copying))
        self._copying = True
        for address in addresses:
            for shift in (32, 0):
                place += WORD_BYTES
                self.stream.commands.place(place, displaced(address, offset), WORD_BYTES, shift)

    def barrier(self) -> None:
        self._copying = False

    def wait(self, signal: GpuAddress, value: int) -> None:
        self.emit(methods.semaphore(methods.ACQUIRE, signal, value))

    def signal(self, signal: GpuAddress, value: int) -> None:
        self.emit(methods.semaphore(methods.RELEASE, signal, value))

    def timestamp(self, address: GpuAddress) -> None:
        self.emit(methods.semaphore(methods.RELEASE_WITH_TIMESTAMP, address, 0))

    def mark(self, address: GpuAddress, value: int) -> None:
        self.emit(methods.semaphore(methods.STORE_WORD, address, value))


class Link(NamedTuple):
    """The last QMD of a chain. It is written once we know what follows it."""

    offset: int
    qmd: int
    grid: Dim3
    bank: Late


class ComputeEncoder(CopyEncoder):
    """A chain runs its kernels one by one, and nothing else runs beside it. So a barrier inside it costs nothing."""

    def __init__(self, stream: Stream, form: qmd.QmdFormat) -> None:
        super().__init__(stream)
        self._form = form
        self._last: Link | None = None
        self._mark: tuple[int, int] | None = None
        """For the last kernel to store when it ends."""
        self._launched = False
        self._copied = False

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
            before += b"" if self._launched else methods.INVALIDATE_CACHES
            start = self.emit(before + methods.LAUNCH) + len(before)
            stream.commands.place(start + WORD_BYTES, stream.data_address(offset), WORD_BYTES, qmd.POINTER_SHIFT)
            self._launched, self._copied = True, False
        self._last = Link(offset, kernel.qmd(block, shared), grid, kernel.place_bank(stream, args, grid, block, shared))

    def _transfer(self, setup: bytes, addresses: Sequence[Operand], offset: int, size: int, fill: bool) -> None:
        super()._transfer(setup, addresses, offset, size, fill)
        self._copied = True

    def mark(self, address: GpuAddress, value: int) -> None:
        if self._last is None:
            super().mark(address, value)
        else:
            self._mark = (address, value)

    def finish(self) -> None:
        # The submission ends with a signal, which waits for the chain.
        if self._last is not None:
            self._end_link(self._form.ends_chain)

    def _end_link(self, ending: int) -> None:
        assert self._last is not None
        offset, fields, grid, bank = self._last
        self._form.write(self.stream.data, offset, fields | ending, grid, bank, self._mark)
        self._last = self._mark = None
