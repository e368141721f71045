"""The two rings in shared memory, and the records in them (msgq.c, message_queue_cpu.c)."""

import ctypes
import functools
import operator
from array import array
from typing import NamedTuple

from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_rpc as rpc
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import align_up
from baregpu.mockgpu.nv.pci.physical import Aperture, PhysicalMemory
from baregpu.mockgpu.pci.core import Refused

PAGE = 4096
"""Also the size of an element."""
MAX_PAGES = 1 << 14  # The mock's own limit. Drivers use 129.
POINTER_BYTES = 8
MAX_RECORD_BYTES = 16 * PAGE  # GSP_MSG_QUEUE_ELEMENT_SIZE_MAX
HEADER_BYTES = ctypes.sizeof(gsp.GSP_MSG_QUEUE_ELEMENT)
RPC_HEADER_BYTES = ctypes.sizeof(gsp.rpc_message_header_v03_00)
MAX_PAYLOAD_BYTES = MAX_RECORD_BYTES - HEADER_BYTES
HEADER_VERSION = 3 << 24
RING_HEADER_BYTES = ctypes.sizeof(gsp.msgqTxHeader)
WRITE_POINTER = vars(gsp.msgqTxHeader)["writePtr"].offset


class Record(NamedTuple):
    function: int
    payload: bytes
    result: int = rpc.NV_VGPU_MSG_RESULT_SUCCESS
    sequence: int = 0
    """The RPC's own number, which a reply repeats. The queue counts its records apart from that."""
    corrupt: bool = False


def checksum(data: bytes) -> int:
    """_checkSum32, of a whole number of 64-bit words."""
    return functools.reduce(operator.xor, array("I", data), 0)


class SharedMemory:
    """Pages that need not be contiguous. The first of them list all (GspMsgQueuesInit)."""

    def __init__(self, memory: PhysicalMemory, table: int, count: int) -> None:
        if not 0 < count <= MAX_PAGES or table % PAGE:
            raise Refused(f"the queues cannot have a table of {count} pages at {table:#x} (GspMsgQueuesInit)")
        self._memory, self._pages = memory, array("Q", [table])
        self.size = count * PAGE
        listed = array("Q")
        for start in range(0, count * POINTER_BYTES, PAGE):
            listed.frombytes(self.read(start, min(PAGE, count * POINTER_BYTES - start)))
            self._pages = listed
        if listed[0] != table or any(page % PAGE or not page for page in listed) or len(set(listed)) < count:
            raise Refused("the queues' table must list distinct, aligned pages, and itself first (GspMsgQueuesInit)")

    def read(self, offset: int, size: int) -> bytes:
        return b"".join(self._memory.read(Aperture.SYSTEM, *piece) for piece in self._pieces(offset, size))

    def write(self, offset: int, data: bytes) -> None:
        for address, size in self._pieces(offset, len(data)):
            self._memory.write(Aperture.SYSTEM, address, data[:size])
            data = data[size:]

    def load(self, offset: int) -> int:
        return int.from_bytes(self.read(offset, WORD_BYTES), "little")

    def store(self, offset: int, value: int) -> None:
        self.write(offset, value.to_bytes(WORD_BYTES, "little"))

    def _pieces(self, offset: int, size: int) -> list[tuple[int, int]]:
        pieces, end = [], offset + size
        while offset < end:
            page, within = divmod(offset, PAGE)
            pieces.append((self._pages[page] + within, min(PAGE - within, end - offset)))
            offset += PAGE - within
        return pieces


class Ring:
    def __init__(self, start: int, header: gsp.msgqTxHeader) -> None:
        self.start, self.count = start, header.msgCount
        self.read_pointer = start + header.rxHdrOff
        self.position = self.sequence = 0
        self._entries = start + header.entryOff

    def element(self, ahead: int) -> int:
        return self._entries + (self.position + ahead) % self.count * PAGE

    def advance(self, elements: int) -> None:
        self.position = (self.position + elements) % self.count
        self.sequence += 1


class Queues:
    """The CPU has made the command queue. The firmware links to that, and makes the status queue."""

    def __init__(self, memory: PhysicalMemory, arguments: gsp.MESSAGE_QUEUE_INIT_ARGUMENTS) -> None:
        self._shared = shared = SharedMemory(memory, arguments.sharedMemPhysAddr, arguments.pageTableEntryCount)
        commands, status = arguments.cmdQueueOffset, arguments.statQueueOffset
        in_order = arguments.pageTableEntryCount * POINTER_BYTES <= commands < status
        if commands % PAGE or status % PAGE or not in_order or shared.size - status < MAX_RECORD_BYTES + 2 * PAGE:
            places = f"queues at {commands:#x} and {status:#x} of {shared.size:#x} bytes"
            raise Refused(f"{places} do not follow the table and each other in whole pages (GspMsgQueuesInit)")
        theirs = gsp.msgqTxHeader.from_buffer_copy(shared.read(commands, RING_HEADER_BYTES))
        _check_header(theirs, status - commands)
        size = shared.size - status
        ours = gsp.msgqTxHeader(version=rpc.MSGQ_VERSION, size=size, msgSize=PAGE, msgCount=size // PAGE - 1)
        ours.flags, ours.rxHdrOff, ours.entryOff = rpc.MSGQ_FLAGS_SWAP_RX, RING_HEADER_BYTES, PAGE
        self._commands, self._status = Ring(commands, theirs), Ring(status, ours)
        if theirs.flags & rpc.MSGQ_FLAGS_SWAP_RX:  # Then each side writes only to its own queue.
            self._commands.read_pointer, self._status.read_pointer = (
                self._status.read_pointer,
                self._commands.read_pointer,
            )
        shared.store(self._commands.read_pointer, 0)
        shared.write(status, bytes(ours))

    def receive(self) -> Record | None:
        shared, ring = self._shared, self._commands
        written = shared.load(ring.start + WRITE_POINTER)
        if written >= ring.count:
            raise Refused(
                f"the write pointer is {written}, in a queue of {ring.count} elements (msgqRxGetReadAvailable)"
            )
        if not (available := (written - ring.position) % ring.count):
            return None
        data = shared.read(ring.element(0), PAGE)
        element = gsp.GSP_MSG_QUEUE_ELEMENT.from_buffer_copy(data)
        header, size = element.rpc, HEADER_BYTES - RPC_HEADER_BYTES + element.rpc.length
        what = f"record {ring.sequence}"
        if not HEADER_BYTES <= size <= MAX_RECORD_BYTES or element.elemCount != -(-size // PAGE):
            sizes = f"{header.length} bytes in {element.elemCount} elements"
            raise Refused(f"{what} cannot have {sizes} (GspMsgQueueSendCommand)")
        if element.elemCount > available:
            raise Refused(f"the write pointer covers only a part of {what} (msgqTxSubmitBuffers)")
        data += b"".join(shared.read(ring.element(index), PAGE) for index in range(1, element.elemCount))
        if checksum(data[: align_up(size, POINTER_BYTES)]):
            raise Refused(f"{what} has a bad checksum (GspMsgQueueSendCommand)")
        if element.seqNum != ring.sequence:
            raise Refused(f"{what} has the sequence number {element.seqNum} (GspMsgQueueSendCommand)")
        if (header.header_version, header.signature) != (HEADER_VERSION, rpc.NV_VGPU_MSG_SIGNATURE_VALID):
            found = f"version {header.header_version:#x} and signature {header.signature:#x}"
            raise Refused(f"{what} is no RPC, with its {found} (rpcWriteCommonHeader)")
        ring.advance(element.elemCount)
        shared.store(ring.read_pointer, ring.position)
        return Record(header.function, data[HEADER_BYTES:size], sequence=header.sequence)

    def send(self, record: Record) -> bool:
        """False if the CPU has yet to make room."""
        shared, ring = self._shared, self._status
        count = -(-(HEADER_BYTES + len(record.payload)) // PAGE)
        read = shared.load(ring.read_pointer)
        if read >= ring.count or (read - ring.position - 1) % ring.count < count:
            return False
        element = gsp.GSP_MSG_QUEUE_ELEMENT(seqNum=ring.sequence, elemCount=count)
        header = element.rpc
        header.header_version, header.signature = HEADER_VERSION, rpc.NV_VGPU_MSG_SIGNATURE_VALID
        header.length, header.function = RPC_HEADER_BYTES + len(record.payload), record.function
        header.rpc_result = header.rpc_result_private = record.result
        header.sequence = record.sequence
        payload = record.payload.ljust(align_up(len(record.payload), POINTER_BYTES), b"\0")
        element.checkSum = checksum(bytes(element) + payload) ^ record.corrupt
        data = bytes(element) + payload
        for index in range(count):
            shared.write(ring.element(index), data[index * PAGE : (index + 1) * PAGE])
        ring.advance(count)
        shared.store(ring.start + WRITE_POINTER, ring.position)
        return True


def _check_header(header: gsp.msgqTxHeader, size: int) -> None:
    rules = {
        "version": header.version == rpc.MSGQ_VERSION,
        "size": header.size == size,
        "msgSize": header.msgSize == PAGE,
        "rxHdrOff": RING_HEADER_BYTES <= header.rxHdrOff < size,
        "entryOff": header.rxHdrOff + WORD_BYTES <= header.entryOff <= size - PAGE,
        "msgCount": header.msgCount == (size - header.entryOff) // PAGE,
    }
    for name, holds in rules.items():
        if not holds:
            raise Refused(f"the command queue of {size:#x} bytes has {getattr(header, name):#x} as {name} (msgqRxLink)")
