"""A queue: one stream of libcuda, and the packets that its feeder turns into calls."""

import contextlib
from collections.abc import Callable, Sequence

from baregpu.core.errors import DeviceTimeout, DeviceUnavailable
from baregpu.core.image import Dim3
from baregpu.core.units import GpuAddress
from baregpu.drivers.nv.cuda.context import LOST, Context
from baregpu.drivers.nv.cuda.feeder import PACKET, CudaOpcode, Feeder, Order
from baregpu.drivers.nv.cuda.kernel import CudaKernel
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Encoder, Kernel
from baregpu.hcq.queue import Queue, QueueKind
from baregpu.hcq.ring import Ring
from baregpu.hcq.stream import Operand, Stream
from baregpu.hcq.words import RING_ENTRY, WordEncoder
from baregpu.host.memory import Mapping

ARGUMENT_ALIGNMENT = 16
POINTER_BYTES = 8
ONE = (1, 1, 1)
STOP_SECONDS = 2.0
"""How long a stream that is to stop may go without progress."""
EXIT_SECONDS = 0.5


class CudaEncoder(WordEncoder):
    layout = PACKET

    def __init__(self, stream: Stream, clock_kernel: Callable[[], CudaKernel]) -> None:
        super().__init__(stream)
        self._clock_kernel = clock_kernel

    def dispatch(self, kernel: Kernel, args: Sequence[Operand | bytes], grid: Dim3, block: Dim3, shared: int) -> None:
        assert isinstance(kernel, CudaKernel)
        data, slots = self.stream.data, kernel.signature.args
        values = data.reserve(kernel.argument_bytes, ARGUMENT_ALIGNMENT)
        data.place_arguments(values, kernel.signature, args)
        # Given a pointer to each argument, libcuda lays them out by its own reading of the cubin.
        pointers = data.reserve(POINTER_BYTES * len(slots), POINTER_BYTES)
        for number, slot in enumerate(slots):
            data.place(pointers + POINTER_BYTES * number, Stream.data_address(values + slot.offset), POINTER_BYTES)
        self.packet(
            CudaOpcode.LAUNCH, kernel.function, Stream.data_address(pointers) if slots else 0, *grid, *block, shared
        )

    def timestamp(self, address: GpuAddress) -> None:
        self.dispatch(self._clock_kernel(), [address], ONE, ONE, 0)

    def mark(self, address: GpuAddress, value: int) -> None:
        self.packet(CudaOpcode.MARK, address, value)


class CudaQueue(Queue):
    def __init__(
        self, device: Device, kind: QueueKind, ring_bytes: int, context: Context, clock_kernel: Callable[[], CudaKernel]
    ) -> None:
        super().__init__(device, kind)
        self._context = context
        self._clock_kernel = clock_kernel
        self._stream = context.create_stream()
        self._ring_memory = Mapping(device.host.allocate(ring_bytes).address, ring_bytes)  # a page may be larger
        self.restart()

    def encoder(self, stream: Stream) -> Encoder:
        return CudaEncoder(stream, self._clock_kernel)

    def push(self, commands: Buffer, encoder: Encoder, value: int) -> None:
        self.make_room(RING_ENTRY.size)
        self.ring.write(RING_ENTRY.pack(commands.address, commands.nbytes, value, 0))
        self.ring_doorbell()

    def ring_doorbell(self) -> None:
        self.feeder.kick(self.ring.written)

    def sleep(self, value: int, seconds: float) -> None:
        self.feeder.sleep(value, seconds)

    def stop(self) -> None:
        self.feeder.order(Order.DRAIN)
        while not self.feeder.ended():
            self._await_progress()
        if self.feeder.stream_status():
            raise DeviceUnavailable(LOST)

    def restart(self) -> None:
        self.ring = Ring(self._ring_memory.view())
        self.feeder = Feeder(self._context, self._stream, self._ring_memory, self.timeline.address)

    def abandon(self) -> None:
        """Make no more calls, and leave what the stream holds to the end of the process."""
        self.feeder.order(Order.ABANDON)
        with contextlib.suppress(DeviceTimeout):
            self.device.host.clock.wait_until(self.feeder.ended, seconds=EXIT_SECONDS, what="the feeder's end")

    def _await_progress(self) -> None:
        def state() -> tuple[int, int]:
            return self.timeline.value, self.phase.value

        seen = state()
        try:
            self.device.host.clock.wait_until(
                lambda: self.feeder.ended() or state() != seen, seconds=STOP_SECONDS, what="the stream's end"
            )
        except DeviceTimeout:
            raise DeviceTimeout("libcuda cannot interrupt a kernel; restart the process") from None
