"""The native thread of feeder.ll, which turns a queue's packets into calls of libcuda."""

import enum
import functools
import os
import struct
from pathlib import Path

from baregpu.core.errors import DeviceUnavailable
from baregpu.drivers.nv.cuda.api import Api, Status
from baregpu.drivers.nv.cuda.context import Context
from baregpu.hcq.words import RING_ENTRY, Opcode
from baregpu.host.memory import Mapping
from baregpu.native.loader import Library, ffi, load_ir
from baregpu.native.threads import threaded_ir

PACKET = struct.Struct("<10Q")


class CudaOpcode(enum.IntEnum):
    """A packet's operands follow each name. A failure is also noted by these."""

    LAUNCH = 5  # function, the array of pointers to its arguments, grid, block, dynamic shared bytes
    MARK = 6  # address, value
    QUERY = 7  # not a packet
    ENTER = 8  # not a packet


CALLS: dict[int, str] = {
    CudaOpcode.LAUNCH: "cuLaunchKernel",
    Opcode.COPY: "cuMemcpyAsync",
    Opcode.FILL: "cuMemsetD32Async",
    Opcode.SIGNAL: "cuStreamWriteValue64_v2",
    CudaOpcode.MARK: "cuStreamWriteValue32_v2",
    CudaOpcode.QUERY: "cuStreamQuery",
    CudaOpcode.ENTER: "cuCtxSetCurrent",
}


class Field(enum.IntEnum):
    """The 64-bit words of a feeder's state."""

    DOORBELL = 0  # an event of futex.ll
    WRITTEN = 1  # bytes put in the ring
    RING = 2
    RING_BYTES = 3
    TIMELINE = 4
    CONTEXT = 5
    STREAM = 6
    ORDER = 7  # 0, or an Order
    FAILURE = 8  # 0, or an Opcode << 32 | a status
    BUSY = 9  # whether the stream may have work
    LAST_MARK = 10  # its value plus one
    LAST_STATUS = 11  # of the stream, when the thread ended
    ENDED = 12


class Order(enum.IntEnum):
    DRAIN = 1  # Feed no more, and end once the stream is empty.
    ABANDON = 2  # End now.


class Feeder:
    def __init__(self, context: Context, stream: int, ring: Mapping, timeline: int) -> None:
        self._api, native = context.api, library(context.api)
        self._kick, self._sleep = native.function("feeder_kick", 3), native.function("feeder_sleep", 3)
        self._state = native.function("feeder_create", 0)()
        self._words = words = ffi.cast("uint64_t *", self._state)
        words[Field.RING], words[Field.RING_BYTES], words[Field.TIMELINE] = ring.address, ring.size, timeline
        words[Field.CONTEXT], words[Field.STREAM] = context.handle, stream
        if errno := native.function("feeder_start", 1)(self._state):
            raise DeviceUnavailable(f"cannot start a thread: {os.strerror(errno)}; raise `ulimit -u`")

    def kick(self, written: int) -> None:
        self._kick(self._state, Field.WRITTEN, written)

    def order(self, order: Order) -> None:
        self._kick(self._state, Field.ORDER, order)

    def sleep(self, value: int, seconds: float) -> None:
        self._sleep(self._state, value, int(seconds * 1e9))

    def failure(self) -> str | None:
        """The call at which the thread gave up."""
        opcode, status = divmod(self._words[Field.FAILURE], 1 << 32)
        return f"{CALLS[opcode]} failed with {self._api.describe(status)}" if status else None

    def ended(self) -> bool:
        return bool(self._words[Field.ENDED])

    def stream_status(self) -> int:
        """Once the thread has ended."""
        return int(self._words[Field.LAST_STATUS])


@functools.cache
def library(api: Api) -> Library:
    ir = threaded_ir(
        Path(__file__).with_name("feeder.ll"),
        PACKET_BYTES=PACKET.size,
        ENTRY_BYTES=RING_ENTRY.size,
        FIELDS=len(Field),
        NOT_READY=Status.CUDA_ERROR_NOT_READY.value,
        **{member.name: member.value for member in (*Opcode, *CudaOpcode, *Field, *Order)},
    )
    exports = [f"feeder_{verb}" for verb in ("create", "start", "kick", "sleep", "time_launches")]
    return load_ir(ir, exports, {name: api.addresses[name] for name in CALLS.values()})
