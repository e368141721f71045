"""AQL packets and queues by hand, with the offsets of hsa.h and amd_hsa_queue.h spelled out."""

import struct

from baregpu.autogen import kfd
from tests.mockgpu.client import AQL, EXECUTABLE, GTT, PAGE, Queue, eventually, indirect_buffer

VENDOR, INVALID, DISPATCH, BARRIER_AND, AGENT_DISPATCH, BARRIER_OR = range(6)
DISPATCH_PTR, QUEUE_PTR, KERNARG_PTR, DISPATCH_ID, WAVE32 = 2, 4, 8, 16, 1 << 10
PROFILING, SCRATCH_ONCE = 8, 16
# In amd_queue_t, in words
WRITE_INDEX, READ_INDEX, BASE_OFFSET, TMPRING_SIZE, SCRATCH, LANE_BYTES = 14, 32, 34, 35, 40, 44
PROPERTIES, INACTIVE_SIGNAL = 45, 48


class Signal:
    def __init__(self, client, value=1, event=None):
        self.memory = client.buffer()
        self.handle, self.value = self.memory.address, value
        if event:
            self.memory.quads[2], self.memory.quads[3] = event

    @property
    def value(self):
        return self.memory.bytes.cast("q")[1]

    @value.setter
    def value(self, value):
        self.memory.bytes.cast("q")[1] = value


def mailbox_event(client):
    """The address of an event's slot, and its id. Once for each client."""
    page = client.buffer(kfd.KFD_SIGNAL_EVENT_LIMIT * 8)
    event = client.event(event_page_offset=page.handle)
    return page.address + 8 * event, event


class AqlQueue(Queue):
    def __init__(self, client, **overrides):
        super().__init__(client, AQL, **overrides)
        self.words = self.pointers.words
        self.words[BASE_OFFSET] = 4 * READ_INDEX
        for slot in range(0, len(self.ring.words), 16):
            self.ring.words[slot] = INVALID

    @property
    def read_pointer(self):
        return self.words[READ_INDEX]

    def listen(self, event=None):
        """Give the queue a signal for what it wants of its runtime."""
        signal = Signal(self.client, 0, event)
        self.pointers.quads[INACTIVE_SIGNAL // 2] = signal.handle
        return signal

    def give_scratch(self, address, waves, wave_units, lane_bytes):
        self.words[TMPRING_SIZE], self.words[LANE_BYTES] = wave_units << 12 | waves, lane_bytes
        self.pointers.quads[SCRATCH // 2] = address

    def write(self, index, packet):
        start = index * 64 % len(self.ring.bytes)
        self.ring.bytes[start + 4 : start + 64] = packet[4:]
        self.ring.words[start // 4] = int.from_bytes(packet[:4], "little")

    def put(self, *packets):
        for packet in packets:
            eventually(lambda: self.position - self.read_pointer < len(self.ring.bytes) // 64)
            self.write(self.position, packet)
            self.position += 1
            self.words[WRITE_INDEX] = self.position

    def submit(self, *packets):
        self.put(*packets)
        self.doorbells.write64(self.doorbell, self.position - 1)

    def start(self, *packets):
        done = Signal(self.client)
        self.submit(*packets, barrier(completion=done))
        return lambda: done.value == 0

    def pm4(self, *packets):
        words = [word for packet in packets for word in packet]
        return call_pm4(self.client.buffer(words=words).address, len(words))


def handle(signal):
    return signal.handle if signal else 0


def barrier(*signals, kind=BARRIER_AND, completion=None):
    handles = [*map(handle, signals), *[0] * (5 - len(signals))]
    return struct.pack("<H6x5Q8xQ", kind, *handles, handle(completion))


def barrier_value(signal, condition, value, mask=-1):
    return struct.pack("<HB5xQqqI28x", VENDOR, 2, handle(signal), value, mask, condition)


def call_pm4(address, words, remain=10):
    return struct.pack("<HH5I40x", VENDOR, 1, *indirect_buffer(address, words), remain)


def dispatch(kernel, arguments=0, grid=(1, 1, 1), block=(1, 1, 1), private=0, shared=0, setup=3, completion=None):
    fields = (DISPATCH, setup, *block, *grid, private, shared, kernel, arguments, handle(completion))
    return struct.pack("<5H2x5I2Q8xQ", *fields)


def kernel(client, code=(), properties=KERNARG_PTR, user_sgprs=2, rsrc1=0xF0000, rsrc2=0, rsrc3=0, preload=0):
    """The address of a descriptor, whose code starts 256 bytes behind it."""
    memory = client.buffer(PAGE, GTT | EXECUTABLE, words=[0] * 64 + list(code))
    memory.bytes[:64] = struct.pack("<16xq20x3I2H4x", 256, rsrc3, rsrc1, rsrc2 | user_sgprs << 1, properties, preload)
    return memory.address
