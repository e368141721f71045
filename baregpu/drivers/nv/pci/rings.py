"""The two rings that carry records between us and the GSP (message_queue_cpu.c, msgq.c).

Ctrl-C can come between any two statements. So each side's progress is one tuple that is replaced whole, and the
pointers in shared memory are only copies of it, which the next call writes again.
"""

import ctypes
import struct
from typing import NamedTuple

import numpy as np

from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_rpc
from baregpu.core.errors import DeviceUnavailable
from baregpu.host.pci.function import PciFunction
from baregpu.native.fence import memory_fence

PAGE_BYTES = 4096
QUEUE_BYTES = 64 * PAGE_BYTES
"""A page of pointers, and then the ring."""
RING_PAGES = QUEUE_BYTES // PAGE_BYTES - 1
WRITE_POINTER = gsp.msgqTxHeader.writePtr.offset  # type: ignore[attr-defined]
READ_POINTER = ctypes.sizeof(gsp.msgqTxHeader)
COMMANDS, STATUS = PAGE_BYTES, PAGE_BYTES + QUEUE_BYTES
"""Where the queues lie, behind the table of all the pages."""

ELEMENT = struct.Struct("<32xIII4x")
"""GSP_MSG_QUEUE_ELEMENT: checksum, sequence number, pages. What it skips serves confidential computing."""
HEADER = struct.Struct("<7I4x")
"""rpc_message_header_v: version, signature, length, function, result, private result, sequence number."""
HEADER_VERSION = 3 << 24
SIGNATURE = nv_rpc.NV_VGPU_MSG_SIGNATURE_VALID
PENDING = nv_rpc.NV_VGPU_MSG_RESULT_RPC_PENDING
LARGEST_RECORD_PAGES = 16
LARGEST_PAYLOAD = LARGEST_RECORD_PAGES * PAGE_BYTES - ELEMENT.size - HEADER.size


class Record(NamedTuple):
    function: int
    payload: bytes
    result: int = PENDING
    sequence: int = 0
    """Of the call, as opposed to the element's, which counts the records of a ring."""


class Position(NamedTuple):
    page: int = 0
    records: int = 0

    def after(self, record: Record) -> "Position":
        return Position((self.page + pages_of(len(record.payload))) % RING_PAGES, self.records + 1)


def pages_of(payload_bytes: int) -> int:
    return -(-(ELEMENT.size + HEADER.size + payload_bytes) // PAGE_BYTES)


def checksum(element: bytes | bytearray) -> int:
    """Zero for an element that holds its own."""
    return int(np.bitwise_xor.reduce(np.frombuffer(element + bytes(-len(element) % 4), "<u4")))


class Rings:
    """The shared memory. It keeps no position, and takes no lock."""

    def __init__(self, function: PciFunction) -> None:
        self.memory = function.allocate_dma(STATUS + QUEUE_BYTES)
        self._bytes = self.memory.mapping.view()
        self._words = self._bytes.cast("I")
        self._table = list(self.memory.pages(PAGE_BYTES))[: (STATUS + QUEUE_BYTES) // PAGE_BYTES]
        struct.pack_into(f"<{len(self._table)}Q", self._bytes, 0, *self._table)
        header = gsp.msgqTxHeader(
            size=QUEUE_BYTES,
            msgSize=PAGE_BYTES,
            msgCount=RING_PAGES,
            flags=nv_rpc.MSGQ_FLAGS_SWAP_RX,  # each side keeps its read pointer in the queue that it writes
            rxHdrOff=READ_POINTER,
            entryOff=PAGE_BYTES,
        )
        self._bytes[COMMANDS : COMMANDS + READ_POINTER] = bytes(header)

    def arguments(self) -> gsp.MESSAGE_QUEUE_INIT_ARGUMENTS:
        return gsp.MESSAGE_QUEUE_INIT_ARGUMENTS(
            sharedMemPhysAddr=self._table[0],
            pageTableEntryCount=len(self._table),
            cmdQueueOffset=COMMANDS,
            statQueueOffset=STATUS,
        )

    def has_room(self, at: Position, record: Record) -> bool:
        # The GSP chooses the place of its read pointer. Until it has, that is 0, where its version of 0 lies.
        place = self._word(STATUS + gsp.msgqTxHeader.rxHdrOff.offset)  # type: ignore[attr-defined]
        if place >= PAGE_BYTES:
            raise DeviceUnavailable(f"the GSP keeps its read pointer at {place:#x}, outside its header")
        return (self._word(STATUS + place) - at.page - 1) % RING_PAGES >= pages_of(len(record.payload))

    def write(self, at: Position, record: Record) -> None:
        """The GSP sees it only after `publish`."""
        pages, length = pages_of(len(record.payload)), HEADER.size + len(record.payload)
        element = bytearray(pages * PAGE_BYTES)
        header = HEADER.pack(HEADER_VERSION, SIGNATURE, length, record.function, PENDING, PENDING, record.sequence)
        element[ELEMENT.size : ELEMENT.size + length] = header + record.payload
        numbers = (at.records % (1 << 32), pages)
        ELEMENT.pack_into(element, 0, 0, *numbers)
        ELEMENT.pack_into(element, 0, checksum(element), *numbers)
        for page in range(pages):
            self._page(COMMANDS, at.page + page)[:] = element[page * PAGE_BYTES : (page + 1) * PAGE_BYTES]

    def publish(self, end: Position) -> None:
        self._set_word(COMMANDS + WRITE_POINTER, end.page)

    def has_news(self, at: Position) -> bool:
        return self._word(STATUS + WRITE_POINTER) != at.page

    def read(self, at: Position) -> Record | None:
        """None until all of it is there. It keeps its place until `consume`."""
        end = self._word(STATUS + WRITE_POINTER)
        if end >= RING_PAGES:
            raise DeviceUnavailable(f"the GSP's write pointer is {end}, but its ring has {RING_PAGES} pages")
        if end == at.page:
            return None
        memory_fence()
        first = bytes(self._page(STATUS, at.page))
        _, number, pages = ELEMENT.unpack_from(first)
        _, _, length, function, result, _, sequence = HEADER.unpack_from(first, ELEMENT.size)
        if not 0 <= length - HEADER.size <= LARGEST_PAYLOAD or pages != pages_of(length - HEADER.size):
            raise DeviceUnavailable(f"the GSP's record {at.records} claims {length} bytes in {pages} pages")
        if pages > (end - at.page) % RING_PAGES:
            return None
        element = first + b"".join(self._page(STATUS, at.page + page) for page in range(1, pages))
        # The sum is over whole 64-bit words.
        if checksum(element[: ELEMENT.size + length + -length % 8]):
            raise DeviceUnavailable(f"the GSP's record {at.records} has a wrong checksum")
        if number != at.records % (1 << 32):
            raise DeviceUnavailable(f"the GSP's record {at.records} has the sequence number {number}")
        return Record(function, element[ELEMENT.size + HEADER.size : ELEMENT.size + length], result, sequence)

    def consume(self, end: Position) -> None:
        self._set_word(COMMANDS + READ_POINTER, end.page)

    def _page(self, queue: int, page: int) -> memoryview:
        start = queue + (1 + page % RING_PAGES) * PAGE_BYTES
        return self._bytes[start : start + PAGE_BYTES]

    def _word(self, offset: int) -> int:
        if not self.memory.mapping.size:
            raise DeviceUnavailable("the card was shut down")
        return self._words[offset // 4]

    def _set_word(self, offset: int, value: int) -> None:
        memory_fence()
        self._words[offset // 4] = value
