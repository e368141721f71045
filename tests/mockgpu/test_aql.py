"""AQL queues, on each chip."""

import struct

import pytest

from baregpu.mockgpu.rdna import Engine
from tests.mockgpu import aql_client as aql
from tests.mockgpu.aql_client import AqlQueue, Signal, barrier, barrier_value, dispatch, kernel
from tests.mockgpu.client import UNMAPPED, Client, eventually, halves, settle, write_data

STORE_IDS = {  # Shift v0 left by 2 into v1; store v0 at s[0:1] + v1; end.
    "gfx1100": [0x30020082, 0xDC6A0000, 0x00000001, 0xBFB00000],
    "gfx1201": [0x30020082, 0xEE068000, 0x00000000, 0x00000001, 0xBFB00000],
    "gfx942": [0x24020082, 0xDC708000, 0x00000001, 0xBF810000],
}
each_chip = pytest.mark.parametrize("chip", STORE_IDS)


@pytest.fixture
def chip():
    return "gfx1100"


@pytest.fixture
def client(machine, chip):
    return Client(machine(chip))


@pytest.fixture
def queue(client):
    return AqlQueue(client)


@pytest.fixture
def launches(monkeypatch):
    seen = []
    monkeypatch.setattr(Engine, "run", lambda self, launch, *_, **__: seen.append(launch))
    return seen


@each_chip
def test_a_kernel_runs_with_a_partial_workgroup(client, queue, data, chip):
    queue.run(dispatch(kernel(client, STORE_IDS[chip]), data.address, grid=(70, 1, 1), block=(128, 1, 1)))
    assert list(data.words[:71]) == [*range(70), 0]


@each_chip
def test_every_user_register_is_set_in_order(client, queue, launches):
    code = kernel(client, properties=0x7F, user_sgprs=15)
    queue.pointers.bytes[144:160] = struct.pack("<4I", 11, 12, 13, 14)
    queue.give_scratch(0x5_0000_0100, 0, 0, 64)
    queue.run(barrier(), dispatch(code, 0x7_0000_0040, (100, 4, 1), (32, 2, 1), private=18, shared=513))
    (launch,) = launches
    pointers = (queue.ring.address + 64, queue.pointers.address, 0x7_0000_0040, 1, 0x5_0000_0100)
    assert launch.user_sgprs == (11, 12, 13, 14, *(half for pointer in pointers for half in halves(pointer)), 20)
    assert (launch.program_address, launch.lds_bytes, launch.wave_size) == (code + 256, 1024, 64)
    assert (launch.grid, launch.block, launch.last_block) == ((4, 2, 1), (32, 2, 1), (4, 0, 0))


@pytest.mark.parametrize("chip", ["gfx942"])
def test_arguments_are_preloaded_and_their_prologue_is_skipped(client, queue, launches):
    arguments, code = client.buffer(words=[5, 6, 7, 8]), kernel(client, user_sgprs=4, preload=2 | 1 << 7, rsrc3=1)
    queue.run(dispatch(code, arguments.address))
    (launch,) = launches
    assert (launch.user_sgprs[2:], launch.program_address, launch.accum_offset) == ((6, 7), code + 512, 8)


def test_the_ring_wraps_and_used_slots_become_invalid(client, queue):
    count = Signal(client, 200)
    for _ in range(200):
        queue.submit(barrier(completion=count))
    eventually(lambda: count.value == 0)
    assert queue.read_pointer == 200 and set(queue.ring.words[::16]) == {aql.INVALID}


def test_a_packet_waits_for_its_doorbell_and_for_the_slots_before_it(client, queue):
    first, second = Signal(client), Signal(client)
    queue.put(barrier(completion=first))
    settle()
    assert first.value == 1
    queue.position += 1  # Another producer has reserved this slot.
    queue.submit(barrier(completion=second))
    eventually(lambda: first.value == 0)
    settle()
    assert second.value == 1
    queue.write(1, barrier())
    queue.doorbells.write64(queue.doorbell, 1)
    eventually(lambda: second.value == 0)


def test_the_write_index_comes_before_the_doorbell(client, queue):
    queue.write(0, barrier())
    queue.doorbells.write64(queue.doorbell, 0)
    assert "the write index in memory is 0" in client.hang()


@pytest.mark.parametrize(("kind", "needed"), [(aql.BARRIER_AND, 2), (aql.BARRIER_OR, 1)])
def test_barriers_wait_for_zeros(client, queue, kind, needed):
    signals = [Signal(client), Signal(client)]
    done = queue.start(barrier(signals[0], None, signals[1], kind=kind))
    for signal in signals[::-1][:needed]:
        settle()
        assert not done()
        signal.value = 0
    eventually(done)


@pytest.mark.parametrize(("condition", "held", "released"), [(0, 4, 0x105), (1, 0x105, 4), (2, 5, -512), (3, -512, 5)])
def test_a_barrier_on_a_value_is_masked_and_signed(client, queue, condition, held, released):
    signal = Signal(client, held)
    done = queue.start(barrier_value(None, 0, 9), barrier_value(signal, condition, 5, mask=~0x100))
    settle()
    assert not done()
    signal.value = released
    eventually(done)


def test_completion_raises_the_signal_s_event_and_is_timed_on_request(client, queue):
    event = aql.mailbox_event(client)
    plain, timed = Signal(client, 5), Signal(client, 1, event)
    queue.run(barrier(completion=plain))
    assert (plain.value, *plain.memory.quads[4:6]) == (4, 0, 0) and not client.wait(event[1])
    queue.words[aql.PROPERTIES] = aql.PROFILING
    queue.submit(barrier(completion=timed))
    assert client.wait(event[1], timeout=20_000)
    assert timed.value == 0 and 0 < timed.memory.quads[4] <= timed.memory.quads[5]


@each_chip
def test_a_vendor_packet_calls_pm4(queue, data):
    queue.run(queue.pm4(write_data(data.address, 7, 8)))
    assert list(data.words[:2]) == [7, 8]


@pytest.mark.parametrize(("wave", "code"), [(0, 1), (aql.WAVE32, 0x400)])
def test_the_queue_asks_for_scratch_and_gives_a_loan_back(client, queue, launches, wave, code):
    event, scratch = aql.mailbox_event(client), client.buffer(6 * 4096)
    request = queue.listen(event)
    done = queue.start(barrier(), dispatch(kernel(client, properties=wave, rsrc2=1), private=32))
    assert client.wait(event[1], timeout=20_000)
    assert (request.value, queue.read_pointer, queue.ring.words[16] & 0xFF) == (code, 1, aql.DISPATCH)
    queue.give_scratch(scratch.address, 2, 8, 16 if wave else 32)
    queue.words[aql.PROPERTIES] = aql.SCRATCH_ONCE
    request.value = 0
    eventually(lambda: request.value == 512)
    assert [(launch.scratch_address, launch.scratch_waves) for launch in launches] == [(scratch.address, 12)]
    request.value = 0
    settle()
    assert not done()
    queue.words[aql.PROPERTIES] = 0
    eventually(done)


def test_scratch_that_nobody_can_supply_is_an_error(client, queue):
    assert "needs 32 bytes of scratch, but the queue has 0" in queue.rejects(dispatch(kernel(client), private=32))


BAD_PACKETS = {  # The reason; the packet; the code in queue_inactive_signal, and KFD's.
    "1 to 3 dimensions": (lambda client: dispatch(kernel(client), setup=0), 2, 16),
    "65537 bytes of LDS": (lambda client: dispatch(kernel(client), shared=65537), 4, 17),
    "kernel_object 0x0": (lambda client: dispatch(0), 8, 18),
    "does not run this type": (lambda client: barrier(kind=aql.AGENT_DISPATCH), 32, 20),
    "fence scope 3": (lambda client: barrier(kind=aql.BARRIER_AND | 3 << 9), 32, 20),
    "1 to 1024 threads": (lambda client: dispatch(kernel(client), block=(64, 17, 1)), 64, 21),
    "of a SIMD's 1536": (lambda client: dispatch(kernel(client, rsrc1=63), block=(1024, 1, 1)), 128, 22),
    "INVALID, not zeros": (lambda client: bytes(64), 256, 23),
    "dw_cnt_remain is 0": (lambda client: aql.call_pm4(UNMAPPED, 1, remain=0), 256, 23),
    "unknown instruction": (lambda client: dispatch(kernel(client, [0xFFFFFFFF])), 1 << 30, 4),
}


@pytest.mark.parametrize("reason", BAD_PACKETS)
def test_a_runtime_hears_of_a_bad_packet_and_keeps_its_other_queues(client, queue, reason):
    packet, code, exception = BAD_PACKETS[reason]
    inactive, payload, event = queue.listen(), client.buffer(), client.event()
    queue.wave_save.bytes[24:36] = struct.pack("<QI", payload.address, event)
    done = queue.start(packet(client))
    assert client.wait(event, timeout=20_000)
    assert (inactive.value, payload.quads[0]) == (code, 1 << exception - 1)
    assert reason in client.host.kernel_log()[-1]
    AqlQueue(client).run()
    assert not done()


def test_without_a_listener_a_bad_packet_is_a_hardware_exception(queue):
    assert "in AQL packet 1, of type KERNEL_DISPATCH" in queue.rejects(barrier(), dispatch(0))


def test_a_page_fault_stops_the_process_s_queues_even_with_a_listener(queue):
    queue.listen()
    assert queue.faults(dispatch(UNMAPPED)).va == UNMAPPED


def test_destroy_ends_a_barrier(client, queue):
    done = queue.start(barrier(Signal(client)))
    settle()
    queue.destroy()
    assert not done() and not client.host.kernel_log()
