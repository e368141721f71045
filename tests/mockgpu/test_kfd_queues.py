"""Creating queues, their rings and doorbells, and what a fault does to them."""

import random

import pytest

from tests.mockgpu.client import (
    COMPUTE,
    PAGE,
    SDMA,
    UNMAPPED,
    USERPTR,
    WRITABLE,
    Client,
    Queue,
    eventually,
    indirect_buffer,
    pm4,
    sdma_fence,
    sdma_poll,
    settle,
    wait_reg_mem,
    wave_save_sizes,
    write_data,
)

STACK, AREA, _ = wave_save_sizes(96)


@pytest.mark.parametrize(
    ("fields", "code", "reason"),
    [
        ({"queue_percentage": 101}, "EINVAL", "percentage"),
        ({"queue_priority": 16}, "EINVAL", "priority"),
        ({"ring_size": 3000}, "EINVAL", "power of two"),
        ({"ring_size": 2 * PAGE}, "EINVAL", "the ring needs a mapping of exactly 8192"),
        ({"ring_base_address": UNMAPPED}, "EINVAL", "the ring at"),
        ({"read_pointer_address": 0}, "EINVAL", "the read pointer at"),
        ({"write_pointer_address": 0}, "EINVAL", "the write pointer at"),
        ({"eop_buffer_size": 2048}, "EINVAL", "EOP buffer needs 4096"),
        ({"eop_buffer_address": UNMAPPED}, "EINVAL", "the EOP buffer at"),
        ({"ctl_stack_size": STACK + PAGE}, "EINVAL", f"must be {STACK}"),
        ({"ctx_save_restore_size": AREA - PAGE}, "EINVAL", f"below {AREA}"),
        ({"ctx_save_restore_size": AREA + PAGE}, "EINVAL", "wave-save area"),
        ({"ctx_save_restore_address": 0}, "EINVAL", "wave-save area"),
        ({"gpu_id": 1}, "EINVAL", "no GPU"),
        ({"queue_type": 3}, "ENOMEM", "XGMI"),
        ({"queue_type": 4, "sdma_engine_id": 2}, "EINVAL", "no SDMA engine 2"),
        ({"queue_type": 9}, 524, "unknown queue type"),
    ],
)
def test_refused_queues(client, fields, code, reason):
    with client.refused(code, reason):
        Queue(client, **fields)


@pytest.mark.parametrize("compute_units", [2, 60, 84, 128])
def test_the_wave_save_area_follows_the_compute_units(machine, compute_units):
    client = Client(machine("1", f"cus={compute_units}"))
    Queue(client).run()
    with client.refused("EINVAL", "ctx_save_restore_size"):
        Queue(client, ctx_save_restore_size=wave_save_sizes(compute_units)[1] - PAGE)


def test_where_the_write_pointer_may_live(machine):
    host = machine("1*2")
    client, peer = Client(host), Client(host, node=2)
    with client.refused("EINVAL", "exactly 4096"):
        Queue(client, SDMA, write_pointer_address=client.buffer(2 * PAGE).address)
    user = client.allocate(flags=USERPTR | WRITABLE, mmap_offset=host.allocate(PAGE).address)
    client.map(user)
    with client.refused("EPERM", "pinned"):
        Queue(client, SDMA, write_pointer_address=user.va_addr)
    foreign = peer.buffer()
    peer.map(foreign, client.gpu_id)
    with client.refused("EINVAL", "another GPU"):
        Queue(client, SDMA, write_pointer_address=foreign.address)


def test_newer_kernels_want_a_page_for_a_small_ring(machine):
    old, new = Client(machine()), Client(machine("1", "linux=7.2"))
    assert Queue(old, SDMA, 2 * PAGE, ring_size=256).args.ring_size == 1024
    with new.refused("EINVAL", "exactly 4096"):
        Queue(new, SDMA, 2 * PAGE, ring_size=256)


def test_sdma_queues_run_out(client):
    queues = [Queue(client, SDMA) for _ in range(12)]
    assert [queue.doorbell // 8 for queue in queues[:4]] == [0x101, 0x10B, 0x301, 0x30B]
    with client.refused("ENOMEM", "no SDMA queue is left"):
        Queue(client, SDMA)
    queues[3].run()
    queues[3].destroy()
    again = Queue(client, SDMA, queue_type=4, sdma_engine_id=1)
    assert again.doorbell == queues[3].doorbell
    again.run()


def test_a_queue_holds_its_buffers(client, compute):
    held = (compute.ring, compute.pointers, compute.eop, compute.wave_save)
    for buffer in held:
        with client.refused("EBUSY", "a queue uses"):
            client.unmap(buffer)
    compute.destroy()
    for buffer in held:
        client.unmap(buffer)
    with client.refused("EINVAL", "no queue"):
        compute.destroy()


def test_update_pauses_and_resumes(client, compute):
    fields = {"queue_id": compute.args.queue_id, "ring_base_address": compute.ring.address, "ring_size": PAGE}
    client.call("UPDATE_QUEUE", queue_percentage=0, **fields)
    done = compute.start()
    settle()
    assert not done()
    client.call("UPDATE_QUEUE", queue_percentage=100, **fields)
    eventually(done)
    with client.refused("EFAULT", "the ring at"):
        client.call("UPDATE_QUEUE", **fields | {"ring_base_address": UNMAPPED})
    with client.refused("EFAULT", "no queue"):
        client.call("UPDATE_QUEUE", **fields | {"queue_id": 9})
    with client.refused("EINVAL", "not whole words"):
        client.call("SET_CU_MASK", queue_id=compute.args.queue_id, num_cu_mask=31)


def test_destroy_ends_a_wait_and_an_endless_chain(client, data):
    waiting, copier, looping = Queue(client), Queue(client, SDMA), Queue(client)
    loop = client.buffer()
    for index, word in enumerate(indirect_buffer(loop.address, 4, 1 << 23 | 1 << 20)):
        loop.words[index] = word
    fences = [
        waiting.start(wait_reg_mem(data.address, 1)),
        copier.start(sdma_poll(data.address, 1)),
        looping.start(indirect_buffer(loop.address, 4)),
    ]
    settle()
    for queue in (looping, waiting, copier):
        queue.destroy()
    data.words[0] = 1
    Queue(client).run()
    assert not any(done() for done in fences) and not client.host.kernel_log()


def test_compute_ring_wraps_and_so_does_its_read_pointer(compute, data):
    for index in range(200):
        compute.run(write_data(data.address + 4 * index, index))
    assert list(data.words[:200]) == list(range(200))
    eventually(lambda: compute.read_pointer == 200 * 13 % 1024)


def test_sdma_ring_wraps_but_its_read_pointer_counts_bytes(sdma, data):
    for index in range(200):
        sdma.run([0], sdma_fence(data.address + 4 * index, index))
    assert list(data.words[:200]) == list(range(200))
    eventually(lambda: sdma.read_pointer == 200 * 9 * 4)


def test_a_stalled_queue_reports_where_it_stands(compute, data):
    compute.start(pm4(0x10, 0, 0), wait_reg_mem(data.address, 1))
    eventually(lambda: compute.read_pointer == 3)


def test_only_the_doorbell_starts_work_and_a_plain_store_rings_it(compute, data):
    compute.put(write_data(data.address, 1))
    settle()
    assert data.words[0] == 0
    compute.doorbells.mapping.view().cast("Q")[compute.doorbell // 8] = compute.position
    eventually(lambda: data.words[0] == 1)


def test_half_a_packet_waits_for_its_rest(compute, data):
    packet = write_data(data.address, 1)
    compute.submit(packet[:2])
    settle()
    compute.run(packet[2:])
    assert data.words[0] == 1


@pytest.mark.parametrize(
    ("kind", "stored", "rung", "reason"),
    [
        (COMPUTE, 8, 16, "must be stored first"),
        (COMPUTE, 8, 4, "went back"),
        (COMPUTE, 1032, 1032, "ring overrun"),
        (SDMA, 18, 18, "not whole words"),
        (SDMA, 4116, 4116, "ring overrun"),
    ],
)
def test_bad_write_pointers(client, kind, stored, rung, reason):
    queue = Queue(client, kind)
    queue.run()
    queue.pointers.quads[0] = stored
    queue.doorbells.write64(queue.doorbell, rung)
    assert reason in client.hang()


def test_overrunning_a_stalled_ring(sdma, data):
    sdma.submit(sdma_poll(data.address, 1), [0] * 1018)  # Exactly full, which SDMA can tell from empty.
    settle()
    assert not sdma.client.host.kernel_log()
    assert "ring overrun" in sdma.rejects()


@pytest.mark.parametrize("kind", [COMPUTE, SDMA])
def test_random_packets_never_break_the_mock(machine, kind):
    generator = random.Random(kind)
    lengths = {0x15: 4, 0x16: 3, 0x1E: 8, 0x37: 5, 0x3C: 6, 0x3F: 3, 0x40: 5, 0x46: 1, 0x49: 7, 0x50: 6, 0x76: 4}
    explained = 0
    for _ in range(150):
        client = Client(machine("1", "cus=2"))
        queue, data = Queue(client, kind), client.buffer()
        address = data.address & 0xFFFFFFFF, data.address >> 32
        body = [generator.choice([0, 1, 0x514, *address, generator.getrandbits(32)]) for _ in range(8)]
        opcode = generator.choice(list(lengths))
        queue.start(pm4(opcode, *body[: lengths[opcode]]) if kind == COMPUTE else [generator.randrange(18), *body])
        if client.wait(client.memory_event, client.hardware_event, timeout=10):
            assert "the mock itself failed" not in client.host.kernel_log()[-1]
            explained += 1
        client.host.exit_process()
    assert explained


def test_a_fault_evicts_the_process_from_that_gpu_for_good(machine):
    host = machine("1*2")
    client, peer = Client(host), Client(host, node=2)
    guilty, bystander, data = Queue(client), Queue(client, SDMA), client.buffer()
    waiting = bystander.start(sdma_poll(data.address, 1))
    guilty.faults(write_data(UNMAPPED, 1))
    data.words[0] = 1
    guilty.destroy()
    fresh, elsewhere = Queue(client).start(), Queue(peer).start()
    eventually(elsewhere)
    settle()
    assert not waiting() and not fresh()


@pytest.mark.parametrize(
    ("offset", "released", "text"),
    [
        (8, False, "at offset 8 of buffer 'a\\nb'"),
        (8, True, "at offset 8 of the freed buffer"),
        (104, False, "4 bytes past the end of buffer"),
    ],
)
def test_a_fault_names_the_buffer_and_the_packet(client, compute, offset, released, text):
    client.host.buffers.created("amd:0", UNMAPPED, 100, "a\nb")
    if released:
        client.host.buffers.released("amd:0", UNMAPPED)
    compute.faults(write_data(UNMAPPED + offset, 1))
    (line,) = client.host.kernel_log()
    assert text in line and "WRITE_DATA" in line and "compute queue 0" in line
