"""The copy engine's packets."""

import pytest

from baregpu.mockgpu.amd.sdma import SdmaProcessor
from tests.mockgpu.client import (
    PAGE,
    SDMA,
    UNMAPPED,
    Queue,
    eventually,
    halves,
    release_mem,
    sdma_copy,
    sdma_fence,
    sdma_poll,
    settle,
    wait_reg_mem,
)


def fill(address, value, count, size=2):
    return [11 | size << 30, *halves(address), value, count]


def indirect(address, words):
    return [4, *halves(address), words, 0, 0]


@pytest.fixture
def kernel_ring(client, monkeypatch):
    """A queue with IB_ENABLE set, as amdgpu's own have."""
    original = SdmaProcessor.__init__
    monkeypatch.setattr(
        SdmaProcessor, "__init__", lambda self, wiring, **_: original(self, wiring, indirect_enabled=True)
    )
    return Queue(client, SDMA)


def test_copy_of_odd_size_and_alignment(sdma, data):
    data.bytes[:8] = b"abcdefgh"
    sdma.run(sdma_copy(data.address + 17, data.address + 1, 5))
    assert bytes(data.bytes[16:23]) == b"\0bcdef\0"


def test_large_fill_and_copy(client, sdma):
    size = (17 << 20) + PAGE
    source, target = client.buffer(size), client.buffer(size)
    sdma.run(fill(source.address, 0x04030201, size - 1), sdma_copy(target.address, source.address, size))
    assert bytes(target.bytes) == b"\1\2\3\4" * (size // 4)


def test_fill_counts(sdma, data):
    at = data.address
    sdma.run(fill(at, 0x64636261, 7), fill(at + 12, 0x64636261, 4), fill(at + 21, 0x7778, 2, size=0))
    assert bytes(data.bytes[:25]) == b"abcdabcd\0\0\0\0abcdabcd\0xxx\0"


def test_write_nop_and_flushes(sdma, data):
    write = [2, *halves(data.address), 2, 7, 8, 9]
    rocr_hdp_flush, hdp_flush = (
        [8, 0, 0x80000000, 0, 0, 0],
        [8 | 1 << 26 | 3 << 28, 0xE27 * 4, 0xE26 * 4, 1, 1, 0xFFF0000],
    )
    sdma.submit(write[:2])
    settle()
    sdma.run(write[2:], [4 << 16], sdma_fence(data.address, 0), [0x111, 0, 0, 0, 0], rocr_hdp_flush, hdp_flush)
    assert list(data.words[:4]) == [7, 8, 9, 0]


def test_atomic_and_timestamp(client, sdma, data):
    before = client.call("GET_CLOCK_COUNTERS", gpu_id=client.gpu_id).gpu_clock_counter
    data.quads[0] = 1 << 32
    decrement = [10 | 47 << 25, *halves(data.address), 0xFFFFFFFF, 0xFFFFFFFF, 0, 0, 0]
    sdma.run(decrement, [13 | 2 << 8, *halves(data.address + 8)])
    assert data.quads[0] == 0xFFFFFFFF
    assert before <= data.quads[1] <= client.call("GET_CLOCK_COUNTERS", gpu_id=client.gpu_id).gpu_clock_counter


@pytest.mark.parametrize("flag", [0, 1])
def test_conditional_execution(sdma, data, flag):
    data.words[0] = flag
    condition = [9, *halves(data.address), 1, 4]
    sdma.submit(condition[:1])
    settle()
    sdma.run(condition[1:], sdma_fence(data.address + 4, 1), sdma_fence(data.address + 8, 1))
    assert list(data.words[1:3]) == [flag, 1]


def test_queues_wait_for_each_other(compute, sdma, data):
    done = sdma.start(*(sdma_poll(data.address, n) + sdma_fence(data.address + 4, n) for n in range(1, 30)))
    settle()
    assert data.words[1] == 0
    compute.run(*(release_mem(data.address, n) + wait_reg_mem(data.address + 4, n) for n in range(1, 30)))
    eventually(done)


def test_a_poll_with_few_retries_is_no_wait(sdma, data):
    sdma.run(sdma_poll(data.address, 0, retries=3))
    assert "would give up after 3 retries" in sdma.rejects(sdma_poll(data.address, 1, retries=3))


def test_a_copy_faults_where_the_mapping_ends(client, sdma, data):
    assert sdma.faults(sdma_copy(data.address, client.buffer(2 * PAGE).address, PAGE + 1)).va == data.address + PAGE


@pytest.mark.parametrize(
    ("packet", "reason"),
    [
        ([0x7F], "packet 0x7f"),
        ([14, 0, 0], "SRBM_WRITE"),
        ([1 | 1 << 8], "sub_op 1"),
        ([1 | 1 << 27, 0, 0, 0, 0, 0, 0], "broadcast=1"),
        (sdma_copy(UNMAPPED, UNMAPPED, (1 << 30) + 1), "overflows its 30 bits"),
        (fill(UNMAPPED, 0, 1 << 30), "overflows its 30 bits"),
        (fill(UNMAPPED + 2, 0, 3), "not aligned to 4"),
        (fill(UNMAPPED, 0, 3, size=1), "fillsize=1"),
        (sdma_fence(UNMAPPED + 2, 0), "not aligned to 4"),
        (sdma_poll(UNMAPPED + 2, 0), "not aligned to 4"),
        (sdma_poll(UNMAPPED, 0, function=7), "function 7"),
        ([9, UNMAPPED + 2, 0, 1, 0], "not aligned to 4"),
        ([2, UNMAPPED + 1, 0, 0, 0], "not aligned to 4"),
        ([13 | 2 << 8, UNMAPPED + 4, 0], "not aligned to 8"),
        ([0, 0, *indirect(UNMAPPED, 8)], "IB_ENABLE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_illegal_packets_are_named(sdma, packet, reason):
    assert reason in sdma.rejects(packet)


def test_indirect_buffer(client, kernel_ring, data):
    commands = client.buffer(words=sdma_fence(data.address, 5))
    kernel_ring.run([0, 0], indirect(commands.address, 8))
    assert data.words[0] == 5


@pytest.mark.parametrize(
    ("padding", "offset", "words", "reason"),
    [(0, 0, 8, "must end on"), (2, 4, 8, "not aligned to 32"), (2, 0, 6, "not padded"), (2, 0, 8, "do not nest")],
)
def test_bad_indirect_buffers(client, kernel_ring, padding, offset, words, reason):
    commands = client.buffer(words=[0, 0, *indirect(UNMAPPED, 8)])
    assert reason in kernel_ring.rejects([0] * padding, indirect(commands.address + offset, words))
