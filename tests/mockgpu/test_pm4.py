"""The compute processor's packets, other than dispatches."""

import pytest

from tests.mockgpu.client import (
    GTT,
    PAGE,
    UNMAPPED,
    Queue,
    eventually,
    halves,
    indirect_buffer,
    pm4,
    release_mem,
    settle,
    wait_reg_mem,
    write_data,
)

CHAIN = 1 << 23 | 1 << 20
HDP_REQUEST, HDP_DONE = 0xE26, 0xE27


def copy_data(source, destination, src_sel=2, dst_sel=2, wide=False):
    return pm4(0x40, src_sel | dst_sel << 8 | wide << 16, *halves(source), *halves(destination))


def dma_data(destination, source, size, src_sel=3, dst_sel=3):
    return pm4(0x50, src_sel << 29 | dst_sel << 20, *halves(source), *halves(destination), size)


def atomic_mem(operation, address, value, compare=0, command=0):
    return pm4(0x1E, operation | command << 8, *halves(address), *halves(value), *halves(compare), 0)


def test_release_mem_writes_each_width(compute, data):
    data.quads[0] = data.quads[2] = 0x1111111111111111
    compute.run(
        release_mem(data.address, 0xAAAAAAAA_BBBBBBBB),
        release_mem(data.address + 8, 0xAAAAAAAA_BBBBBBBB, data_sel=2, event=0x528),
        release_mem(data.address + 16, 2, data_sel=7, event=0x62F),
        release_mem(0, 0, data_sel=0, int_sel=2),
    )
    assert list(data.quads[:3]) == [0x11111111_BBBBBBBB, 0xAAAAAAAA_BBBBBBBB, 0x11111111_11111113]


def test_timestamps_follow_the_clock_counter(client, compute, data):
    before = client.call("GET_CLOCK_COUNTERS", gpu_id=client.gpu_id).gpu_clock_counter
    compute.run(release_mem(data.address, 0, data_sel=3), copy_data(0, data.address + 8, src_sel=9, wide=True))
    after = client.call("GET_CLOCK_COUNTERS", gpu_id=client.gpu_id).gpu_clock_counter
    assert before <= data.quads[0] <= data.quads[1] <= after


def test_nops_and_flushes_are_skipped(compute, data):
    acquire = pm4(0x58, 0, 0xFFFFFFFF, 0xFF, 0, 0, 0, 0xC3B1)
    compute.run([0xFFFF1000], pm4(0x10, *write_data(data.address, 1)), acquire, pm4(0x46, 0x407))
    assert data.words[0] == 0


def test_write_data(compute, data):
    compute.run(write_data(data.address, 1, 2, 3), write_data(data.address + 16, 7, 8, control=2 << 8 | 1 << 16))
    assert list(data.words[:6]) == [1, 2, 3, 0, 8, 0]


def test_copy_data(compute, data):
    data.quads[0] = 5 << 32 | 4
    at = data.address
    compute.run(copy_data(at, at + 8), copy_data(at, at + 16, wide=True), copy_data(9, at + 24, src_sel=5))
    assert list(data.quads[1:4]) == [4, 5 << 32 | 4, 9]


def test_dma_data_copies_fills_and_prefetches(compute, data):
    data.bytes[:5] = b"hello"
    at = data.address
    compute.run(dma_data(at + 9, at, 5), dma_data(at + 16, 0x64636261, 8, src_sel=2), dma_data(0, at, 64, dst_sel=2))
    assert bytes(data.bytes[8:25]) == b"\0hello\0\0abcdabcd\0"


@pytest.mark.parametrize(
    ("operation", "value", "compare", "expected"),
    [
        (0x07, 3, 0, 3),
        (0x08, 3, 0xFFFFFFFE, 3),
        (0x08, 3, 1, 0xFFFFFFFE),
        (0x0F, 3, 0, 1),
        (0x2F, 3, 0, 0x1_00000001),
        (0x10, 3, 0, 0xFFFFFFFB),
        (0x11, 3, 0, 0xFFFFFFFE),
        (0x12, 3, 0, 3),
        (0x13, 3, 0, 3),
        (0x14, 3, 0, 0xFFFFFFFE),
        (0x15, 3, 0, 2),
        (0x16, 3, 0, 0xFFFFFFFF),
        (0x17, 3, 0, 0xFFFFFFFD),
    ],
)
def test_atomic_mem(compute, data, operation, value, compare, expected):
    data.quads[0] = 0xFFFFFFFE
    compute.run(atomic_mem(operation, data.address, value, compare), copy_data(0, data.address + 8, src_sel=6))
    assert list(data.quads[:2]) == [expected, 0xFFFFFFFE]


def test_looping_compare_and_swap_is_a_lock(compute, data):
    data.words[0] = 1
    done = compute.start(atomic_mem(0x08, data.address, 2, compare=0, command=1))
    settle()
    assert not done()
    data.words[0] = 0
    eventually(done)
    assert data.words[0] == 2


@pytest.mark.parametrize(
    ("function", "blocks", "passes"), [(1, 5, 4), (2, 6, 5), (3, 4, 5), (4, 5, 6), (5, 4, 5), (6, 5, 0x80000000)]
)
def test_wait_compares_masked_and_unsigned(compute, data, function, blocks, passes):
    data.words[0] = blocks | 0x100
    done = compute.start(wait_reg_mem(data.address, 5, function, mask=0xFFFFFEFF))
    settle()
    assert not done()
    data.words[0] = passes | 0x100
    eventually(done)


def test_wait_on_64_bits(compute, data):
    data.quads[0] = 0xFFFFFFFF
    done = compute.start(pm4(0x93, 0x15, *halves(data.address), 0, 1, 0xFFFFFFFF, 0xFFFFFFFF, 4))
    settle()
    assert not done()
    data.quads[0] = 1 << 32
    eventually(done)


def test_hdp_flush(compute, data):
    handshake = pm4(0x3C, 1 << 6 | 3, HDP_REQUEST, HDP_DONE, 4, 4, 0x20)
    compute.run(handshake, write_data(0x7F000 // 4, 0, control=0), copy_data(HDP_DONE, data.address, src_sel=0))
    assert data.words[0] == 4


def test_indirect_buffers_chain_and_return_to_the_ring(client, compute, data):
    second = client.buffer(words=write_data(data.address + 4, 2))
    words = write_data(data.address, 1) + indirect_buffer(second.address, 5, CHAIN) + write_data(data.address + 12, 9)
    first = client.buffer(words=words)
    compute.run(indirect_buffer(first.address, len(words)), write_data(data.address + 8, 3))
    assert list(data.words[:4]) == [1, 2, 3, 0]


def test_packets_longer_than_the_prefetch(client, compute):
    target = client.buffer(4 * PAGE)
    words = [word for _ in range(300) for word in pm4(0x10, 0, 0)] + write_data(target.address, *range(3000))
    commands = client.buffer(4 * PAGE, words=words)
    compute.run(indirect_buffer(commands.address, len(words)))
    assert list(target.words[:3000]) == list(range(3000))


def test_indirect_buffers_do_not_nest(client, compute, data):
    outer = client.buffer(words=indirect_buffer(data.address, 2))
    assert "do not nest" in compute.rejects(indirect_buffer(outer.address, 4))


def test_indirect_buffer_that_ends_inside_a_packet(client, compute, data):
    commands = client.buffer(words=write_data(data.address, 1))
    assert "takes 5 words, but its buffer has 4 left" in compute.rejects(indirect_buffer(commands.address, 4))
    assert data.words[0] == 0


@pytest.mark.parametrize(
    ("packet", "reason"),
    [
        ([0], "not a type-3 header"),
        ([0x80000000], "not a type-3 header"),
        (pm4(0x2D, 0, 0), "DRAW_INDEX_AUTO"),
        (pm4(0xEE, 0), "packet 0xee"),
        (pm4(0x58, 0, 0, 0, 0, 0, 0), "says 7 words, but this packet has 8"),
        (pm4(0x76, 0x20C), "at least 3"),
        (pm4(0x76, 0x8, 1), "register 0x2c08 is not a COMPUTE register"),
        (pm4(0x76, 0x24F, 1, 1), "register 0x2e50"),
        (pm4(0x79, 0x200, 1), "writing register 0xc200"),
        (pm4(0x46, 0x007), "needs event_index 4"),
        (pm4(0x46, 0x410), "event_type=16"),
        (release_mem(UNMAPPED, 0, event=0x014), "needs event_index 5"),
        (release_mem(UNMAPPED + 2, 0), "not aligned to 4"),
        (release_mem(UNMAPPED + 4, 0, data_sel=2), "not aligned to 8"),
        (release_mem(UNMAPPED, 0, data_sel=5), "data_sel=5"),
        (release_mem(UNMAPPED, 0, int_sel=5), "int_sel=5"),
        (release_mem(UNMAPPED, 0, dst_sel=2), "dst_sel=2"),
        (wait_reg_mem(UNMAPPED, 0, function=7), "function 7"),
        (wait_reg_mem(UNMAPPED + 1, 0), "not aligned to 4"),
        (pm4(0x93, 0x15, UNMAPPED + 4, 0, 0, 0, 0, 0, 4), "not aligned to 8"),
        (pm4(0x3C, 0x55, UNMAPPED, 0, 0, 0, 4), "operation=1"),
        (pm4(0x3C, 0x23, 0, 0, 0, 0, 4), "mem_space=2"),
        (pm4(0x3C, 3, 0x1234, 0, 0, 0, 4), "reading register 0x1234"),
        (write_data(0, 0, control=3 << 8), "dst_sel=3"),
        (write_data(UNMAPPED + 2, 0), "not aligned to 4"),
        (copy_data(0, UNMAPPED, src_sel=4), "src_sel=4"),
        (copy_data(0, 0, src_sel=5, dst_sel=3), "dst_sel=3"),
        (dma_data(UNMAPPED, UNMAPPED, 1 << 26), "sas=1"),
        (dma_data(UNMAPPED, 0, 3, src_sel=2), "not whole words"),
        (dma_data(UNMAPPED, 0, 4, src_sel=1), "src_sel=1"),
        (dma_data(0, UNMAPPED, 4, dst_sel=1), "dst_sel=1"),
        (atomic_mem(0x01, UNMAPPED, 0), "TC_OP 0x1"),
        (atomic_mem(0x2F, UNMAPPED + 4, 0), "not aligned to 8"),
        (atomic_mem(0x0F, UNMAPPED, 0, command=4), "command=4"),
        (indirect_buffer(UNMAPPED, 4, flags=0), "VALID"),
        (indirect_buffer(UNMAPPED + 2, 4), "not aligned to 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_illegal_packets_are_named(compute, packet, reason):
    assert reason in compute.rejects(packet)


@pytest.mark.parametrize(
    ("packet", "writes"),
    [
        (write_data(UNMAPPED + 8, 1), True),
        (wait_reg_mem(UNMAPPED + 8, 1), False),
        (indirect_buffer(UNMAPPED + 8, 4), False),
        (dma_data(0, UNMAPPED + 8, 4, dst_sel=2), False),
    ],
)
def test_unmapped_addresses_fault_with_their_page(client, compute, packet, writes):
    fault = compute.faults(packet)
    assert (fault.va, fault.gpu_id) == (UNMAPPED, client.gpu_id)
    assert (fault.failure.NotPresent, fault.failure.ReadOnly) == (1, writes)
    assert f"{UNMAPPED + 8:#x}" in client.host.kernel_log()[-1]


def test_read_only_memory_faults(client, compute):
    constant = client.buffer(flags=GTT)
    failure = compute.faults(write_data(constant.address, 1)).failure
    assert (failure.NotPresent, failure.ReadOnly, constant.words[0]) == (0, 1, 0)


def test_release_mem_needs_an_eop_buffer(client):
    assert Queue(client, eop_buffer_address=0).faults().va == 0
    assert "no EOP buffer" in client.host.kernel_log()[-1]
