"""VRAM, host memory, the BAR and peers, on a booted card."""

import numpy as np
import pytest

import baregpu as bg
from baregpu import collectives, machine
from baregpu.core.units import GIB, KIB, MIB
from baregpu.drivers.nv.pci.page_tables import Page, TablePool
from baregpu.drivers.nv.pci.vram import Vram
from baregpu.hcq.buffer import Buffer
from baregpu.host.pci import link
from tests.conformance.kernels import WORDS, add, assert_works, filled, holding, launch, words
from tests.nv.pci.machines import CHIPS

NBYTES = 4 * WORDS


@pytest.fixture(params=CHIPS)
def card(request):
    """Behind a small BAR. The tests share it, so each leaves it as it was."""
    with machine.mocked(f"{request.param}:pci", "bar=small,vram=2G"):
        yield bg.device("nv:0")


def store(card, address):
    """A kernel writes sevens there."""
    card.submit(launch(card.commands(), add, np.uint64(address), filled(card), 7)).wait(30)


def test_a_gibibyte_behind_a_small_bar(card):
    memory = card.transport.memory
    assert memory.vram.visible == 256 * MIB
    before = memory.tables.entries_written
    buffer = card.alloc(GIB)
    assert memory.tables.entries_written - before <= 600
    # Touching all of it would only cost the test machine's memory.
    places = [*range(0, GIB, 61 * MIB), GIB - 4]
    numbers, back = holding(card, places, host=True), card.alloc(4 * len(places), host=True)
    commands = card.commands("copy")
    for index, place in enumerate(places):
        commands.copy(buffer[place : place + 4], numbers[4 * index : 4 * index + 4])
    commands.barrier()
    for index, place in enumerate(places):
        commands.copy(back[4 * index : 4 * index + 4], buffer[place : place + 4])
    card.submit(commands).wait(30)
    assert words(back) == places
    data = np.random.default_rng(0).bytes(3 * MIB)
    buffer[-len(data) :].write(data)
    assert buffer[-len(data) :].read() == data

    (run,) = buffer.allocation.region.vram
    with pytest.raises(bg.Error, match="not visible to the CPU"):
        buffer.view()
    with pytest.raises(bg.Error, match=r"the BAR shows only the first 256\.0 MiB"):
        memory.vram.view(*run)
    buffer.free()
    card.drop_caches()


def test_pramin_reaches_beyond_the_bar_and_across_its_own_edge(card):
    memory = card.transport.memory
    region, data = card.allocate_region(2 * MIB, host=False), np.random.default_rng(0).bytes(NBYTES)
    offset = MIB - NBYTES // 2
    place, seen = region.vram[0].address + offset, Buffer(card.alloc(4).allocation, region.address + offset, NBYTES)
    assert place > memory.vram.visible
    memory.vram.write(place, data)
    assert seen.read() == data
    seen.write(data[::-1])
    card.synchronize()
    assert memory.vram.read(place + 1, NBYTES - 2) == data[::-1][1:-1]
    with pytest.raises(ValueError, match="not whole words"):
        memory.vram.write(memory.vram.size, data)
    card.free_region(region)


def test_page_tables_and_channels_pages_stay_reachable_when_vram_is_full(card):
    assert_works(card)
    memory, source, free = card.transport.memory, filled(card), card.free_bytes(host=False)
    rest = card.allocate_region(free // (64 * KIB) * (64 * KIB) - 256 * KIB, host=False)
    with pytest.raises(bg.OutOfMemory):
        card.allocate_region(MIB, host=False)
    host, page = card.alloc(3 * MIB, host=True), memory.contiguous(4 * KIB, visible=True)
    card.submit(launch(card.commands(), add, host[-NBYTES:], source, 7)).wait(30)
    assert words(host[-NBYTES:]) == [7] * WORDS
    assert memory.vram.view(*page) == bytes(4 * KIB)
    memory.release(page)
    card.free_region(rest)
    assert card.free_bytes(host=False) == free


@pytest.mark.parametrize("skew", [0, 0x11000])
def test_a_huge_mapping_at_0x11000_beside_a_small_one(card, skew):
    """With the second skew, most of it is in 64 KiB pages, under the same dual entries as the small ones."""
    memory, virtual = card.transport.memory, 0x11000
    backing = memory.contiguous(6 * MIB, 2 * MIB)
    memory.tables.map(virtual - 4 * KIB, [(backing.address + 4 * MIB, 4 * KIB)], Page())
    memory.tables.map(virtual, [(backing.address + skew, 2 * MIB)], Page())
    data = np.random.default_rng(skew).bytes(4 * KIB + 2 * MIB)
    both = Buffer(card.alloc(4).allocation, virtual - 4 * KIB, len(data))
    both.write(data)
    assert both.read() == data
    small, huge = (
        memory.vram.view(backing.address + 4 * MIB, 4 * KIB),
        memory.vram.view(backing.address + skew, 2 * MIB),
    )
    assert bytes(small) + bytes(huge) == data
    memory.tables.unmap(virtual)
    assert both[: 4 * KIB].read() == data[: 4 * KIB]
    memory.tables.unmap(virtual - 4 * KIB)
    memory.release(backing)


@pytest.mark.parametrize(("size", "host"), [(4 * KIB, True), (64 * KIB, False), (2 * MIB, False)])
def test_access_after_unmapping_faults(card, size, host):
    assert_works(card)
    region = card.allocate_region(size, host)
    store(card, region.address)
    commands = launch(card.commands(), add, np.uint64(region.address), filled(card), 7)
    card.free_region(region)
    with pytest.raises(bg.DeviceFault) as fault:
        card.submit(commands).wait(30)
    assert region.address <= fault.value.address < region.address + NBYTES


def test_it_is_the_invalidation_that_makes_that_access_fault(card, monkeypatch):
    assert_works(card)
    region = card.allocate_region(4 * KIB, host=False)
    store(card, region.address)
    with monkeypatch.context() as patches:
        patches.setattr(TablePool, "flush", lambda pool: None)
        card.free_region(region)
    store(card, region.address)
    card.free_region(card.allocate_region(4 * KIB, host=False))


def test_running_off_a_region_meets_its_guard(card):
    assert_works(card)
    regions = [card.allocate_region(2 * MIB, host=False) for _ in range(2)]
    end = min(region.address for region in regions) + 2 * MIB
    with pytest.raises(bg.DeviceFault) as fault:
        store(card, end)
    assert end <= fault.value.address < end + NBYTES
    for region in regions:
        card.free_region(region)


def test_without_an_iommu_host_memory_is_pinned_in_a_file(card):
    region = card.allocate_region(5 * 4 * KIB, host=True)
    assert len(region.dma.runs) > 1
    assert card.host.exists(region.dma.file)
    store(card, region.address + 4 * KIB - NBYTES // 2)
    assert list(region.dma.mapping.view()[4 * KIB - NBYTES // 2 :][:NBYTES].cast("I")) == [7] * WORDS
    card.free_region(region)
    assert not card.host.exists(region.dma.file)


def test_all_that_the_firmware_may_write_would_outlive_the_process(card):
    """Queues and logs too. The mock moves a page that is not pinned, so a card that works has only pinned ones."""
    assert_works(card)
    memories = [memory for memory, owned in card.transport.memory.function._memories.items() if owned]
    assert len(memories) > 3
    assert all(card.host.exists(memory.file) for memory in memories)


def test_the_link_sleeps_unless_the_driver_prevents_it(machines, monkeypatch):
    assert_works(machines.open("aspm"))
    monkeypatch.setattr(link, "keep_awake", lambda *_: None)
    host = machines.host("aspm", doomed=True)
    with pytest.raises(bg.DeviceUnavailable, match="off the bus"):
        machines.open_on(host)
    assert "ASPM L1" in host.kernel_log()[0]


def test_an_iommu_stops_dma_to_memory_that_is_not_the_card_s(machines):
    card = machines.open("iommu")
    assert_works(card)
    memory = card.transport.memory
    dma = memory.function.allocate_dma(4 * KIB)
    memory.tables.map(0x10000, dma.runs, memory.on_bus)
    store(card, 0x10000)
    assert dma.mapping.view()[0] == 7
    dma.free()
    with pytest.raises(bg.DeviceFault):
        store(card, 0x10000)
    assert any("IOMMU" in line for line in card.host.kernel_log())
    assert_works(card)


def test_a_bar_that_can_grow_is_grown(machines):
    vram = machines.boot_on(machines.host("bar=resizable")).vram
    assert vram.visible == vram.size


def test_a_bar_that_the_gsp_still_translates_is_found_out(machines, monkeypatch):
    """The mock cannot send the CPU's stores astray, so the test does."""
    monkeypatch.setattr(Vram, "view", lambda vram, offset, size: memoryview(bytearray(size)))
    with pytest.raises(bg.DeviceUnavailable, match="through BAR1 did not arrive"):
        machines.boot_on(machines.host())


def sent(cards):
    """Bytes from each, to its peers and to the host."""
    return np.array([machine.host().fabric.traffic.of(number) for number in range(cards)])[:, [0, 2]].T


@pytest.mark.parametrize("options", ["bar=small", "p2p=off"])
def test_without_peer_access_a_copy_goes_through_the_host(options):
    names, array = ["nv:0", "nv:1", "nv:2"], np.arange(1 << 14, dtype=np.int32)
    with machine.mocked(",".join(f"{chip}:pci" for chip in CHIPS), options):
        x = bg.asarray(array, device=names[0])
        for source, target in zip(names, names[1:] + names[:1], strict=True):
            assert not bg.device(source).reaches(bg.device(target))
            bg.eval(x := x.to_device(target))
        to_peers, to_host = sent(3)
        assert not to_peers.any()
        assert (to_host >= array.nbytes).all()
        np.testing.assert_array_equal(x.numpy(), array)


@pytest.mark.mockgpu("sm_89:pci*4")
@pytest.mark.parametrize("host", [False, True])
def test_a_peer_cannot_write_to_memory_that_its_owner_gave_back(mockgpu, host):
    owner, peer = bg.device("nv:0"), bg.device("nv:1")
    buffer = owner.alloc(2 * MIB, host=host)
    peer.submit(peer.commands("copy").copy(buffer[:NBYTES], filled(peer, 5))).wait(30)
    assert words(buffer[:NBYTES]) == [5] * WORDS
    address = buffer.allocation.region.windows[peer].address
    store(peer, address)
    commands = launch(peer.commands(), add, np.uint64(address), filled(peer), 7)
    buffer.free()
    owner.drop_caches()
    with pytest.raises(bg.DeviceFault) as fault:
        peer.submit(commands).wait(30)
    assert address <= fault.value.address < address + NBYTES


@pytest.mark.mockgpu("sm_89:pci*4")
def test_an_all_reduce_goes_card_to_card(mockgpu):
    terms = np.random.default_rng(0).integers(-99, 99, (4, 1 << 16)).astype(np.float32)
    tensors = [bg.asarray(term, device=f"nv:{number}") for number, term in enumerate(terms)]
    bg.eval(*tensors)
    before = sent(4)
    bg.eval(*(results := collectives.all_reduce(tensors)))
    to_peers, to_host = sent(4) - before
    np.testing.assert_allclose(to_peers, 2 * terms[0].nbytes * 3 / 4, rtol=0.01)
    assert not to_host.any()
    for result in results:
        np.testing.assert_array_equal(result.numpy(), terms.sum(0))
