"""Allocating, mapping and freeing memory."""

import math
import mmap
import struct
from pathlib import Path

import pytest

from baregpu.host.memory import MAP_PRIVATE_ANONYMOUS, map_pages
from tests.mockgpu.client import (
    AQL_QUEUE_MEM,
    DOORBELL,
    GTT,
    MMIO,
    PAGE,
    PUBLIC,
    SDMA,
    USERPTR,
    VRAM,
    WRITABLE,
    Client,
    Queue,
    eventually,
    release_mem,
    sdma_copy,
    sdma_fence,
)

MIB, GIB = 1 << 20, 1 << 30


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_vram_starts_as_nan_and_gtt_as_zeros(client):
    vram = client.buffer(3 * MIB, VRAM | PUBLIC)
    assert len(set(vram.words)) == 1
    assert all(math.isnan(struct.unpack_from(code, vram.bytes)[0]) for code in "efd")
    assert not any(client.buffer().bytes)


def test_filling_the_card_is_cheap_and_leaves_garbage_at_both_ends(client, sdma, data):
    before = resident_bytes()
    buffers = [client.buffer(size, VRAM, cpu=False) for size in [GIB] * 2 + [32 * MIB] * 600]
    assert resident_bytes() - before < 64 * MIB
    first, last = buffers[0].address, buffers[-1].address
    sources = (first, first + GIB - 4, last, last + 32 * MIB - 4)
    sdma.run(*(sdma_copy(data.address + 4 * index, source, 4) for index, source in enumerate(sources)))
    assert all(data.words[:4])


def test_vram_is_accounted(machine):
    client = Client(machine("1", "vram=64M"))
    held = client.allocate(41 * MIB, VRAM)
    assert client.call("AVAILABLE_MEMORY", gpu_id=client.gpu_id).available == 14 * MIB
    with client.refused("ENOMEM", "16.0 MiB of VRAM asked, 15.0 MiB free"):
        client.allocate(16 * MIB, VRAM)
    client.free(held)
    client.allocate(56 * MIB, VRAM)
    with client.refused("ENOMEM", "of GTT asked"):
        client.allocate(1 << 40, address=PAGE)


@pytest.mark.parametrize(
    ("size", "flags", "reason"),
    [
        (0, VRAM, "size is zero"),
        (PAGE, WRITABLE, "no kind of memory"),
        (PAGE, DOORBELL, "exactly 8192"),
        (2 * PAGE, MMIO, "exactly 4096"),
        (PAGE, USERPTR, "pointer is null"),
        (PAGE, VRAM | PUBLIC, "large BAR"),
    ],
)
def test_bad_allocations(machine, size, flags, reason):
    client = Client(machine("1", "bar=small"))
    with client.refused("EINVAL", reason):
        client.allocate(size, flags)


@pytest.mark.parametrize(
    ("address", "reason"),
    [(0, "no virtual address"), (0x100010, "not page-aligned"), ((1 << 48) - PAGE, "leaves the address space")],
)
def test_addresses_are_checked_when_mapped(client, address, reason):
    memory = client.allocate(address=address)
    with client.refused("EINVAL", reason):
        client.map(memory)


def test_overlap(client):
    first, second = client.allocate(2 * PAGE, address=MIB), client.allocate(address=MIB + PAGE)
    client.map(first)
    client.map(first)
    with client.refused("EINVAL", "overlap"):
        client.map(second)
    client.unmap(first)
    client.map(second)


def test_life_cycle(client, data):
    with client.refused("EBUSY", "still mapped"):
        client.free(data)
    client.unmap(data)
    with client.refused("EINVAL", "not mapped there"):
        client.unmap(data)
    data.words[0] = 7
    client.free(data)
    assert data.words[0] == 7  # The CPU's mapping keeps the pages.
    with client.refused("EINVAL", "no buffer has the handle"):
        client.free(data)
    with client.refused("ENOMEM", "no buffer has the handle"):
        client.map(data)


def test_device_lists(client):
    memory = client.allocate()
    with client.refused("EINVAL", "n_devices is 0"):
        client.map(memory, n_devices=0)
    with client.refused("EINVAL", "n_success 2"):
        client.map(memory, n_success=2)
    with client.refused("ENOMEM", "limit"):
        client.map(memory, n_devices=1 << 30)
    with client.refused("EFAULT", "cannot read"):
        client.map(memory, device_ids_array_ptr=client.host.reserve(PAGE).address)
    with client.refused("EINVAL", "no GPU has the id 5"):
        client.map(memory, 5)
    assert client.map(memory, 5, client.gpu_id, n_success=1).n_success == 2


def test_the_gpu_outlives_the_cpu_mapping_but_not_its_own(client, sdma, data):
    source = client.buffer(words=[42])
    source.mapping.unmap()
    sdma.run(sdma_copy(data.address, source.address, 4))
    assert data.words[0] == 42
    client.unmap(source)
    assert sdma.faults(sdma_copy(data.address, source.address, 4)).va == source.address


def test_vram_mapped_late_keeps_its_contents(client, sdma):
    vram = client.buffer(40 * MIB, VRAM | WRITABLE, cpu=False)
    sdma.run(sdma_fence(vram.address + 20 * MIB, 1))
    words = client.render.map(vram.mmap_offset, 40 * MIB).view().cast("I")
    sdma.run(sdma_fence(vram.address, 2))
    assert (words[5 * MIB], words[0]) == (1, 2)


def test_bad_mmaps(client, data):
    for offset, size in ((data.mmap_offset + PAGE, PAGE), (data.mmap_offset, 2 * PAGE)):
        with client.refused("EINVAL", "no buffer"):
            client.render.map(offset, size)
    with client.refused("EINVAL", "not page-aligned"):
        client.render.map(data.mmap_offset + 8, PAGE)
    with client.refused("EACCES", "ACQUIRE_VM"):
        client.host.open(client.render_path).map(data.mmap_offset, PAGE)
    with client.refused("EINVAL", "exactly 8192"):
        client.kfd.map(3 << 62 | client.gpu_id << 46, PAGE)
    with client.refused("ENODEV", "names no GPU"):
        client.kfd.map(data.mmap_offset, PAGE)
    with client.refused("EINVAL", "APU"):
        client.kfd.map(1 << 62 | client.gpu_id << 46, PAGE)


def test_user_pointers(client, sdma):
    pages = client.host.allocate(PAGE)
    memory = client.allocate(flags=USERPTR | WRITABLE, mmap_offset=pages.address)
    client.map(memory)
    sdma.run(sdma_fence(memory.va_addr, 9))
    assert pages.view()[0] == 9
    with client.refused("EPERM", "cannot be mapped again"):
        client.render.map(memory.mmap_offset, PAGE)
    pages.unmap()
    assert sdma.faults(sdma_fence(memory.va_addr, 9)).va == memory.va_addr


def test_user_pointers_must_be_writable_memory(client):
    for address in (PAGE, client.host.reserve(PAGE).address):
        with client.refused("EFAULT", "has no memory"):
            client.allocate(flags=USERPTR, mmap_offset=address)
    with client.refused("EPERM", "read-only"):
        client.allocate(flags=USERPTR, mmap_offset=map_pages(PAGE, mmap.PROT_READ, MAP_PRIVATE_ANONYMOUS).address)


def test_aql_ring_memory_appears_twice(client, sdma):
    memory = client.allocate(2 * PAGE, GTT | WRITABLE | AQL_QUEUE_MEM)
    client.map(memory)
    sdma.run(sdma_fence(memory.va_addr + PAGE, 3))
    assert client.render.map(memory.mmap_offset, PAGE).view()[0] == 3


def test_one_queue_rings_another_through_a_doorbell_buffer(client, compute, sdma, data):
    doorbells = client.allocate(2 * PAGE, DOORBELL | WRITABLE)
    client.map(doorbells)
    sdma.put(sdma_fence(data.address, 1))
    compute.run(release_mem(doorbells.va_addr + sdma.doorbell, 16, data_sel=2))
    eventually(lambda: data.words[0] == 1)


def test_the_mmio_page_maps_through_kfd(client):
    memory = client.allocate(flags=MMIO | WRITABLE)
    assert memory.mmap_offset == client.gpu_id << 46
    client.kfd.map_registers(memory.mmap_offset, PAGE).write32(0, 1)


def test_peers_share_vram_only_through_a_large_bar(machine):
    host = machine("1*2")
    first, second = Client(host), Client(host, node=2)
    vram = first.buffer(flags=VRAM | PUBLIC | WRITABLE)
    first.map(vram, second.gpu_id)
    Queue(second, SDMA).run(sdma_fence(vram.address, 5))
    assert vram.words[0] == 5

    host = machine("1*2", "bar=small")
    first, second = Client(host), Client(host, node=2)
    first.map(first.allocate(), second.gpu_id)
    with first.refused("EINVAL", "no peers"):
        first.map(first.allocate(flags=VRAM), second.gpu_id)
