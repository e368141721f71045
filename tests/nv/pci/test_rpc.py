"""The rings against a scripted firmware, which can do what the mock's never does."""

import ctypes
import functools
import operator
import random
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import baregpu as bg
from baregpu.autogen import nv_gsp as gsp
from baregpu.drivers.nv.pci import rings, rpc, system
from baregpu.host.clock import Clock
from baregpu.host.memory import map_anonymous
from baregpu.host.pci.dma import DmaMemory, DmaRun

PAGE, PAGES, LARGEST = 4096, 63, 65536 - 80
CONTROL, FREE = gsp.NV_VGPU_MSG_FUNCTION_GSP_RM_CONTROL, gsp.NV_VGPU_MSG_FUNCTION_FREE
CONTINUATION = gsp.NV_VGPU_MSG_FUNCTION_CONTINUATION_RECORD


def sized(body):
    """As in a control, the head says how much follows."""
    return struct.pack("<I", len(body) + 4) + body


def folded(data):
    return functools.reduce(operator.xor, memoryview(bytes(data) + bytes(-len(data) % 8)).cast("I"))


class Firmware(Clock):
    """It answers a call with its bytes reversed, and works only while the driver sleeps."""

    def __init__(self):
        self.time, self.silent, self.lost = 0.0, False, False
        self.received = self.sent = 0
        self.calls, self.partial, self.unsent = [], None, []
        self.rpc = rpc.Rpc(self, self, notify=lambda: None, check=self.check)
        arguments = self.rpc.arguments()
        self.commands, self.status = (self.bytes[at:] for at in (arguments.cmdQueueOffset, arguments.statQueueOffset))
        self.theirs, self.ours = (gsp.msgqTxHeader.from_buffer(queue) for queue in (self.commands, self.status))
        self.ours.rxHdrOff = 64
        self.our_read = gsp.msgqRxHeader.from_buffer(self.status, 64)
        self.their_read = gsp.msgqRxHeader.from_buffer(self.commands, self.theirs.rxHdrOff)

    def allocate_dma(self, size):
        mapping = map_anonymous(size)
        self.bytes = mapping.view()
        return DmaMemory(mapping, [DmaRun(2 * at + PAGE, PAGE) for at in range(0, size, PAGE)], mapping.unmap)

    def check(self):
        if self.lost:
            raise bg.DeviceUnavailable("off the bus")

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += 1 if self.silent else seconds
        if not self.silent:
            self.serve()

    def serve(self):
        while (at := self.our_read.readPtr) != self.theirs.writePtr:
            pages = struct.unpack_from("<I", self.commands, (1 + at) * PAGE + 40)[0]
            data = b"".join(self.commands[(1 + (at + page) % PAGES) * PAGE :][:PAGE] for page in range(pages))
            element = gsp.GSP_MSG_QUEUE_ELEMENT.from_buffer_copy(data)
            assert (folded(data[: 48 + element.rpc.length]), element.seqNum) == (0, self.received)
            assert (element.rpc.function == CONTINUATION) == (self.partial is not None)
            function, payload = self.partial or (element.rpc.function, b"")
            self.partial = (function, payload := payload + data[80 : 48 + element.rpc.length])
            self.our_read.readPtr, self.received = (at + pages) % PAGES, self.received + 1
            if len(payload) == struct.unpack_from("<I", payload)[0]:
                self.calls.append(payload)
                self.partial = None
                for start in range(0, len(payload), LARGEST):
                    self.say(CONTINUATION if start else function, payload[::-1][start : start + LARGEST])
        self.flush()

    def say(self, function, payload, result=0):
        self.unsent.append((function, bytes(payload), result))

    def flush(self):
        while self.unsent:
            function, payload, result = self.unsent[0]
            pages, at = (80 + len(payload) + PAGE - 1) // PAGE, self.ours.writePtr
            if pages > (self.their_read.readPtr - at - 1) % PAGES:
                return
            element = gsp.GSP_MSG_QUEUE_ELEMENT(seqNum=self.sent, elemCount=pages)
            element.rpc.length, element.rpc.function, element.rpc.rpc_result = 32 + len(payload), function, result
            element.checkSum = folded(bytes(element) + payload)
            data = (bytes(element) + payload + bytes(-len(payload) % 8)).ljust(pages * PAGE, b"\xee")
            for page in range(pages):
                self.status[(1 + (at + page) % PAGES) * PAGE :][:PAGE] = data[page * PAGE :][:PAGE]
            self.ours.writePtr, self.sent = (at + pages) % PAGES, self.sent + 1
            del self.unsent[0]

    def assert_answers(self, body):
        assert self.rpc.call(CONTROL, sized(body)) == sized(body)[::-1]


@pytest.fixture
def firmware():
    return Firmware()


def test_calls_of_any_size_go_round_the_rings(firmware):
    generator = random.Random(0)
    edges = [0, 1, PAGE - 85, PAGE - 84, PAGE - 83, LARGEST - 4, LARGEST - 3, 2 * LARGEST - 4, 5 * LARGEST]
    for size in [*edges, *(generator.randrange(30_000) for _ in range(40))]:
        firmware.assert_answers(generator.randbytes(size))


def test_the_table_lists_every_scattered_page(firmware):
    arguments = firmware.rpc.arguments()
    assert list(firmware.bytes.cast("Q")[: arguments.pageTableEntryCount]) == [(2 * n + 1) * PAGE for n in range(129)]
    assert arguments.sharedMemPhysAddr == PAGE


def test_threads_get_their_own_replies(firmware):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(firmware.assert_answers, (bytes([n]) * (n * 700) for n in range(100))))


def test_ctrl_c_at_any_line_leaves_the_next_call_right(firmware):
    def interrupted_at(line):
        def trace(frame, event, _):
            nonlocal line
            if frame.f_code.co_filename not in (rpc.__file__, rings.__file__):
                return None
            # Unlike a signal, a tracer can raise between the end of a `with` block and the release of its lock.
            if event == "line" and frame.f_code.co_name != "exchange" and (line := line - 1) < 0:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            firmware.rpc.call(FREE, sized(bytes(LARGEST)))
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    line = 0
    while interrupted_at(line):
        firmware.assert_answers(b"next %d" % line)
        line += 1
    assert line > 100


def test_events_never_fill_the_queue(firmware):
    for _ in range(200):
        firmware.say(gsp.NV_VGPU_MSG_EVENT_GSP_POST_NOCAT_RECORD, bytes(5000))
    firmware.say(gsp.NV_VGPU_MSG_EVENT_GSP_LOCKDOWN_NOTICE, b"\1")
    firmware.say(gsp.NV_VGPU_MSG_EVENT_OS_ERROR_LOG, gsp.rpc_os_error_log_v17_00(exceptType=13))
    for xid in (31, 45):
        fault = gsp.rpc_rc_triggered_v17_02(chid=7, exceptType=xid, mmuFaultAddrHi=1, mmuFaultAddrLo=0x2000)
        firmware.say(gsp.NV_VGPU_MSG_EVENT_RC_TRIGGERED, fault)
    firmware.assert_answers(b"behind them")
    events = firmware.rpc.events
    assert events.errors == {7: (31, 0x1_0000_2000)} and events.log[0].startswith("Xid 13")


def test_the_sequencer_runs_before_the_start_is_done(firmware):
    firmware.say(gsp.NV_VGPU_MSG_EVENT_GSP_RUN_CPU_SEQUENCER, b"commands")
    firmware.rpc.await_init_done(lambda commands: firmware.say(gsp.NV_VGPU_MSG_EVENT_GSP_INIT_DONE, commands))
    assert firmware.rpc.events.initialised


@pytest.mark.parametrize(
    ("flips", "message"),
    [
        ({PAGE + 80: 1}, "wrong checksum"),
        ({PAGE + 36: 1, PAGE + 32: 1}, "sequence number 1"),
        ({PAGE + 40: 2}, "in 3 pages"),
        ({PAGE + 59: 0x80}, "claims 21474"),
        ({19: 1}, "write pointer"),
    ],
)
def test_a_damaged_record_ends_all_calls(firmware, flips, message):
    firmware.say(gsp.NV_VGPU_MSG_EVENT_GSP_POST_NOCAT_RECORD, bytes(8))
    firmware.flush()
    for offset, bits in flips.items():
        firmware.status[offset] ^= bits
    for attempt in (firmware.rpc.watch, lambda: firmware.assert_answers(b"")):
        with pytest.raises(bg.DeviceUnavailable, match=message):
            attempt()


@pytest.mark.parametrize(
    ("size", "lost", "message"),
    [(0, False, "reply to GSP_RM_CONTROL did not"), (5 * LARGEST, False, "room in"), (0, True, "off the bus")],
)
def test_silence_has_a_deadline(firmware, size, lost, message):
    firmware.silent, firmware.lost = True, lost
    with pytest.raises(bg.DeviceUnavailable, match=message):
        firmware.assert_answers(bytes(size))


def test_a_refusal_is_named(firmware):
    firmware.serve = lambda: firmware.say(FREE, b"", result=0x56) or firmware.flush()
    with pytest.raises(bg.DeviceUnavailable, match="refused FREE: NV_ERR_NOT_SUPPORTED"):
        firmware.rpc.call(FREE, b"")


@pytest.mark.parametrize("numbers", [(0, 1, 3), (0, 2, 4)])
def test_system_info_finds_the_bars_of_geforce_and_hopper(numbers):
    bars = {number: SimpleNamespace(address=place) for place, number in enumerate(numbers, 1)}
    ids = {"vendor": 0x10DE, "device": 0x2330, "revision": 1, "subsystem_vendor": 2, "subsystem_device": 3}
    info = system.system_info(SimpleNamespace(address="0001:c1:02.0", bars=bars, **ids), 0x92000)
    assert (info.gpuPhysAddr, info.gpuPhysFbAddr, info.gpuPhysInstAddr) == (1, 2, 3)
    assert (info.nvDomainBusDeviceFunc, info.PCIDeviceID) == (0xC110, 0x233010DE)


def test_our_headers_are_those_of_the_bindings():
    assert rings.ELEMENT.size + rings.HEADER.size == ctypes.sizeof(gsp.GSP_MSG_QUEUE_ELEMENT)
    assert system.TABLE.size == ctypes.sizeof(gsp.PACKED_REGISTRY_TABLE)
