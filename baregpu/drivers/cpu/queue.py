"""A cpu queue: packets for the native command processor of processor.ll."""

import enum
import functools
import os
import struct
from collections.abc import Sequence
from pathlib import Path

from baregpu.core.errors import DeviceTimeout, DeviceUnavailable
from baregpu.core.image import Dim3
from baregpu.core.units import GpuAddress
from baregpu.drivers.cpu.kernel import CpuKernel
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Encoder, Kernel
from baregpu.hcq.queue import Queue, QueueKind
from baregpu.hcq.ring import Ring
from baregpu.hcq.stream import Operand, Stream
from baregpu.hcq.words import RING_ENTRY, Opcode, WordEncoder
from baregpu.native.loader import Library, load_ir
from baregpu.native.threads import ThreadPool, threaded_ir

PACKET = struct.Struct("<6Q")
ARGUMENT_ALIGNMENT = 16
STOP_SECONDS = 2.0


class CpuOpcode(enum.IntEnum):
    DISPATCH = 5
    TIMESTAMP = 6


class CpuEncoder(WordEncoder):
    layout = PACKET

    def dispatch(self, kernel: Kernel, args: Sequence[Operand | bytes], grid: Dim3, block: Dim3, shared: int) -> None:
        assert isinstance(kernel, CpuKernel)
        offset = self.stream.data.reserve(kernel.argument_bytes, ARGUMENT_ALIGNMENT)
        self.stream.data.place_arguments(offset, kernel.signature, args)
        self.packet(CpuOpcode.DISPATCH, kernel.address, self.stream.data_address(offset), *grid)

    def timestamp(self, address: GpuAddress) -> None:
        self.packet(CpuOpcode.TIMESTAMP, address)

    def mark(self, address: GpuAddress, value: int) -> None:
        self.packet(Opcode.SIGNAL, address, value)


class CpuQueue(Queue):
    def __init__(self, device: Device, kind: QueueKind, ring_bytes: int) -> None:
        super().__init__(device, kind)
        self._ring_memory = device.alloc(ring_bytes, name=f"{kind} ring")
        self._pool = ThreadPool(None if kind == "compute" else 1)
        self._kick = _processor().function("processor_kick", 2)
        self._sleep = _processor().function("processor_sleep", 3)
        self.restart()

    def encoder(self, stream: Stream) -> Encoder:
        return CpuEncoder(stream)

    def push(self, commands: Buffer, encoder: Encoder, value: int) -> None:
        self.make_room(RING_ENTRY.size)
        self.ring.write(RING_ENTRY.pack(commands.address, commands.nbytes, value, 0))
        self.ring_doorbell()

    def ring_doorbell(self) -> None:
        self._kick(self._state, self.ring.written)

    def sleep(self, value: int, seconds: float) -> None:
        self._sleep(self._state, value, int(seconds * 1e9))

    def stop(self) -> None:
        halt = _processor().function("processor_halt", 1)
        try:
            self.device.host.clock.wait_until(lambda: halt(self._state), seconds=STOP_SECONDS, what="the queue's halt")
        except DeviceTimeout:
            raise DeviceTimeout("a kernel on cpu cannot be interrupted; restart the process") from None

    def restart(self) -> None:
        ring, pool = self._ring_memory, self._pool
        self.ring = Ring(ring.view())
        create = _processor().function("processor_create", 5)
        self._state = create(ring.address, ring.nbytes, self.timeline.address, pool.address, pool.run_address)
        if errno := _processor().function("processor_start", 1)(self._state):
            raise DeviceUnavailable(f"cannot start a thread: {os.strerror(errno)}; raise `ulimit -u`")


@functools.cache
def _processor() -> Library:
    ir = threaded_ir(
        Path(__file__).with_name("processor.ll"),
        PACKET_BYTES=PACKET.size,
        ENTRY_BYTES=RING_ENTRY.size,
        **{opcode.name: opcode.value for opcode in (*Opcode, *CpuOpcode)},
    )
    return load_ir(ir, [f"processor_{verb}" for verb in ("create", "start", "kick", "sleep", "halt")])
