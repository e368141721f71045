"""Commands as packets. A wait is no packet: it cuts the commands, and the CPU holds back what follows."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from baregpu.core.image import Dim3
from baregpu.core.units import GpuAddress, ceil_div
from baregpu.drivers.qcom import movers, pm4
from baregpu.drivers.qcom.kernel import CONSTANT_GRANULE_BYTES, QcomKernel, launch_packets
from baregpu.hcq.encoder import Kernel, chunks
from baregpu.hcq.pieces import PieceEncoder
from baregpu.hcq.stream import Operand, Stream, displaced

if TYPE_CHECKING:
    from baregpu.drivers.qcom.device import QcomDevice


class QcomEncoder(PieceEncoder):
    def __init__(self, stream: Stream, device: QcomDevice) -> None:
        super().__init__(stream, pm4.MAX_IB_BYTES)
        self.has_timestamps = False
        self._device = device
        self._wait_offsets: list[int] = []
        self._state: bytes | None = None

    def dispatch(self, kernel: Kernel, args: Sequence[Operand | bytes], grid: Dim3, block: Dim3, shared: int) -> None:
        assert isinstance(kernel, QcomKernel)
        commands, data = self.stream.commands, self.stream.data
        state = kernel.state(shared)
        # Selecting a kernel also makes the GPU forget the descriptors that it has cached.
        if state is not self._state or kernel.textures:
            self.emit(state)
            self._state = state
        constants = data.reserve(0, CONSTANT_GRANULE_BYTES)
        data.content += kernel.constants
        data.place_arguments(constants, kernel.signature, args)
        if textures := kernel.textures:
            descriptors, start = textures.place(data, args), self.emit(textures.packets)
            for offset in textures.pointers:
                commands.place(start + offset, descriptors, pm4.ADDRESS_BYTES)
        before = kernel.before_launch + kernel.load_constants
        end = self.emit(before + launch_packets(grid, block) + kernel.after_launch) + len(before)
        commands.place(end - pm4.ADDRESS_BYTES, Stream.data_address(constants), pm4.ADDRESS_BYTES)

    def copy(self, destination: Operand, source: Operand, size: int) -> None:
        self._move(self._device.copy_kernel, destination, lambda offset: displaced(source, offset), size)

    def fill(self, destination: Operand, pattern: int, size: int) -> None:
        self._move(self._device.fill_kernel, destination, lambda _: pattern, size)

    def _move(self, kernel: Kernel, destination: Operand, source_at: Callable[[int], Operand], size: int) -> None:
        for offset, length in chunks(size, movers.MAX_BYTES):
            grid = (ceil_div(length, movers.GROUP_BYTES), 1, 1)
            self.dispatch(kernel, [displaced(destination, offset), source_at(offset), length], grid, movers.BLOCK, 0)

    def barrier(self) -> None:
        self.emit(self._device.barrier)

    def wait(self, signal: GpuAddress, value: int) -> None:
        self._wait_offsets.append(self.cut())
        self._state = None

    def signal(self, signal: GpuAddress, value: int) -> None:
        self.emit(pm4.DRAIN + pm4.release(signal, value))

    def timestamp(self, address: GpuAddress) -> None:
        self.has_timestamps = True
        self.emit(pm4.timestamp(address))

    def mark(self, address: GpuAddress, value: int) -> None:
        self.emit(pm4.write_word(address, value))

    def finish(self) -> None:
        super().finish()
        self.stretches: list[list[tuple[int, int]]] = [[] for _ in range(len(self._wait_offsets) + 1)]
        """The offset and size of the pieces before the first wait, and of those after each."""
        for start, end in self.pieces:
            self.stretches[bisect.bisect_right(self._wait_offsets, start)].append((start, end - start))
