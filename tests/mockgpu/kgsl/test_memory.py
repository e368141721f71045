"""KGSL's memory objects, their addresses, and the CPU's cache."""

import ctypes

import numpy as np
import pytest

from baregpu.autogen import kgsl
from baregpu.core.units import GIB, MIB
from tests.mockgpu.kgsl.rig import PAGE, WRITE_BACK, copy_word, eventually, refused, store, wait_for

SVM = kgsl.KGSL_MEMFLAGS_USE_CPU_MAP
CLEAN, INVALIDATE, RANGE = kgsl.KGSL_GPUMEM_CACHE_CLEAN, kgsl.KGSL_GPUMEM_CACHE_INV, kgsl.KGSL_GPUMEM_CACHE_RANGE


def aligned(shift):
    return shift << kgsl.KGSL_MEMALIGN_SHIFT


def sync(client, buffer, operation, offset=0, length=0):
    client.call("GPUMEM_SYNC_CACHE", "gpumem_sync_cache", id=buffer.id, op=operation, offset=offset, length=length)


def import_pages(client, address, size=PAGE, **fields):
    fields = {"memtype": kgsl.KGSL_USER_MEM_TYPE_ADDR} | fields
    return client.call("MAP_USER_MEM", "map_user_mem", hostptr=address, len=size, **fields)


def test_objects_are_zeroed_whole_pages_packed_from_the_bottom(client):
    first, second, third = client.buffer(1), client.buffer(PAGE + 1), client.buffer(1, aligned(20))
    assert [each.address - 0x5_0000_0000 for each in (first, second, third)] == [0, PAGE, MIB]
    assert second.words.nbytes == 2 * PAGE and not second.words.any()
    assert client.info(client.allocate(1, kgsl.KGSL_MEMFLAGS_FORCE_32BIT).id).gpuaddr < 1 << 32


@pytest.mark.parametrize(
    ("asked", "granted"),
    [
        (kgsl.KGSL_MEMFLAGS_GPUWRITEONLY | kgsl.KGSL_MEMFLAGS_VBO, aligned(12)),
        (kgsl.KGSL_CACHEMODE_WRITETHROUGH << kgsl.KGSL_CACHEMODE_SHIFT, WRITE_BACK | aligned(12)),
        (aligned(40) | kgsl.KGSL_MEMFLAGS_IOCOHERENT, aligned(25) | kgsl.KGSL_MEMFLAGS_IOCOHERENT),
    ],
)
def test_the_flags_come_back_as_granted(client, asked, granted):
    assert client.allocate(1, asked).flags == granted


@pytest.mark.parametrize("size", [0, 4 * GIB - 1, 4 * GIB + PAGE])
def test_an_object_is_smaller_than_4_gib(client, size):
    with refused("EINVAL"):
        client.allocate(size)


def test_each_range_of_addresses_holds_4_gib(client):
    client.allocate(3 * GIB)
    with refused("ENOMEM"):
        client.allocate(2 * GIB)
    client.buffer(3 * GIB, SVM).mapping.unmap()
    with refused("ENOMEM"):
        client.buffer(3 * GIB // 2, SVM)


def test_memory_runs_out_and_comes_back(connect):
    client = connect("vram=64M")
    large = client.allocate(48 * MIB)
    assert "MemAvailable:      16384 kB" in client.host.read_text("/proc/meminfo")
    with refused("ENOMEM"):
        client.allocate(32 * MIB)
    client.free(large.id)
    assert client.allocate(64 * MIB).id == large.id


def test_a_shared_address_comes_from_mmap(client, context):
    new = client.allocate(2 * PAGE, SVM | aligned(16))
    assert client.info(new.id).gpuaddr == 0
    with refused("ERANGE"):
        client.file.map(new.id * PAGE, PAGE)
    elsewhere = client.host.reserve(2 * PAGE)
    with refused("ENOMEM"):
        client.file.map(new.id * PAGE, 2 * PAGE, elsewhere.address)
    mapping = client.file.map(new.id * PAGE, 2 * PAGE)
    assert client.info(new.id).gpuaddr == mapping.address and mapping.address % (1 << 16) == 0
    assert mapping.address in range(0x7_0000_0000, 0x8_0000_0000)
    with refused("EBUSY"):
        client.file.map(new.id * PAGE, 2 * PAGE)
    client.run(context, store(mapping.address + PAGE, 7))
    assert mapping.view()[PAGE] == 7
    mapping.unmap()
    elsewhere.unmap()


def test_two_machines_in_a_process_keep_off_each_others_mappings(connect):
    first, second = connect().buffer(flags=SVM), connect().buffer(flags=SVM)
    first.words[0] = 1
    assert first.address != second.address and second.words[0] == 0


def test_a_mapping_keeps_a_freed_object_alive(client, context, data):
    client.run(context, store(data.address, 1))
    client.free(data.id)
    with refused("EINVAL"):
        client.info(data.id)
    client.run(context, store(data.address, 2))
    assert data.words[0] == 2
    data.mapping.unmap()
    client.run(context, store(data.address, 3))
    assert client.page_faults() == [data.address]


@pytest.mark.parametrize("deferred", [False, True])
def test_only_a_free_on_a_timestamp_waits_for_the_gpu(client, context, data, deferred):
    gate = client.submit(context, wait_for(data.address, 1))
    new = client.allocate()
    address = client.info(new.id).gpuaddr
    event = kgsl.kgsl_gpu_event_timestamp(context, client.submit(context, store(address, 1)))
    client.free(new.id, flags=deferred, type=kgsl.KGSL_GPU_EVENT_TIMESTAMP, priv=ctypes.addressof(event), len=8)
    data.words[0] = 1
    client.wait(context, gate + 1)
    assert client.page_faults() == ([] if deferred else [address])
    eventually(lambda: client.host.read_text("/sys/class/kgsl/kgsl/page_alloc") == f"{17 * PAGE}\n")


def test_the_older_calls_name_the_same_objects(client):
    new = client.call("GPUMEM_ALLOC_ID", "gpumem_alloc_id", size=2 * PAGE)
    assert client.call("GPUMEM_GET_INFO", "gpumem_get_info", gpuaddr=new.gpuaddr + PAGE).id == new.id
    client.call("GPUMEM_FREE_ID", "gpumem_free_id", id=new.id)
    oldest = client.call("GPUMEM_ALLOC", "gpumem_alloc", size=PAGE, flags=SVM)
    assert oldest.gpuaddr == new.gpuaddr
    client.file.map(oldest.gpuaddr, PAGE).unmap()
    client.call("SHAREDMEM_FREE", "sharedmem_free", gpuaddr=oldest.gpuaddr)
    with refused("EINVAL"):
        client.call("SHAREDMEM_FREE", "sharedmem_free", gpuaddr=oldest.gpuaddr)


def test_the_callers_pages_can_be_imported_both_ways(client, context):
    pages = client.host.allocate(2 * PAGE)
    source = kgsl.kgsl_gpuobj_import_useraddr(pages.address + PAGE)
    fields = {"priv": ctypes.addressof(source), "priv_len": PAGE, "type": kgsl.KGSL_USER_MEM_TYPE_ADDR}
    new = client.call("GPUOBJ_IMPORT", "gpuobj_import", flags=WRITE_BACK, **fields)
    assert not new.flags & WRITE_BACK
    first, second = import_pages(client, pages.address).gpuaddr, client.info(new.id).gpuaddr
    client.run(context, store(first, 1), store(second, 2))
    assert list(pages.view()[::PAGE]) == [1, 2]
    with refused("EINVAL"):
        client.file.map(new.id * PAGE, PAGE)


def test_the_older_import_cannot_ask_for_a_low_address(client):
    pages = client.host.allocate(PAGE)
    new = import_pages(client, pages.address, flags=kgsl.KGSL_MEMFLAGS_FORCE_32BIT)
    assert (new.gpuaddr >> 32, new.flags & kgsl.KGSL_MEMFLAGS_FORCE_32BIT) == (5, 0)


def test_bad_imports(client, data):
    pages, nothing = client.host.allocate(2 * PAGE), client.host.reserve(PAGE)
    for code, address, fields in (
        ("EINVAL", pages.address + 64, {}),
        ("EINVAL", pages.address, {"size": 100}),
        ("EINVAL", pages.address, {"offset": PAGE}),
        ("ENOTSUP", pages.address, {"memtype": kgsl.KGSL_USER_MEM_TYPE_ASHMEM}),
        ("ENOMEM", pages.address, {"flags": SVM}),
        ("EFAULT", nothing.address, {}),
        ("EFAULT", data.mapping.address, {}),
    ):
        with refused(code):
            import_pages(client, address, **fields)


@pytest.mark.parametrize("options", ["sanitize", "kgsl=incoherent"])
def test_write_back_memory_is_stale_without_maintenance(connect, options):
    client = connect(options)
    context, cached, plain = client.context(), client.buffer(flags=WRITE_BACK), client.buffer()
    cached.words[0] = 5
    client.run(context, copy_word(plain.address, cached.address), store(cached.address + 64, 6))
    assert (plain.words[0], cached.words[16]) == (0, 0)
    sync(client, cached, CLEAN)
    client.run(context, copy_word(plain.address, cached.address))
    assert (plain.words[0], cached.words[16]) == (5, 0)
    sync(client, cached, INVALIDATE | RANGE, 64, 4)
    assert cached.words[16] == 6


def test_a_stale_line_is_written_back_whole(connect):
    client = connect("kgsl=incoherent")
    context, cached = client.context(), client.buffer(flags=WRITE_BACK)
    client.run(context, *(store(cached.address + offset, 9) for offset in (4, 64, 128)))
    cached.words[[0, 16]] = 1, 0
    sync(client, cached, CLEAN | RANGE, 0, 68)
    item = kgsl.kgsl_gpuobj_sync_obj(id=cached.id, op=INVALIDATE)
    client.call("GPUOBJ_SYNC", "gpuobj_sync", objs=ctypes.addressof(item), obj_len=ctypes.sizeof(item), count=1)
    np.testing.assert_array_equal(cached.words[[0, 1, 16, 32]], [1, 0, 0, 9])


@pytest.mark.parametrize(("options", "seen"), [("sanitize", 1), ("kgsl=incoherent", 0)])
def test_coherence_is_had_only_where_it_is_granted(connect, options, seen):
    client = connect(options)
    cached = client.buffer(flags=WRITE_BACK | kgsl.KGSL_MEMFLAGS_IOCOHERENT)
    client.run(client.context(), store(cached.address, 1))
    assert bool(client.info(cached.id).flags & kgsl.KGSL_MEMFLAGS_IOCOHERENT) == cached.words[0] == seen


def test_bad_maintenance(client, data):
    cached = client.buffer(flags=WRITE_BACK)
    for code, *arguments in (("EINVAL", RANGE), ("EINVAL", CLEAN | RANGE), ("ERANGE", CLEAN | RANGE, 1, PAGE)):
        with refused(code):
            sync(client, cached, *arguments)
    sync(client, data, CLEAN | RANGE, 1, PAGE)
