"""VRAM, host memory and page tables."""

import numpy as np
import pytest

import baregpu as bg
from baregpu.core.units import GIB, KIB, MIB
from baregpu.drivers.am.pci.hubs import FIRST_ADDRESS
from baregpu.drivers.am.pci.memory import TablePool
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.ranges import Run
from tests.am.kernels import words
from tests.am.pci.machines import assert_computes, counters, store


def at(card, address, nbytes):
    """A buffer for addresses that the test maps itself."""
    return Buffer(card.alloc(4).allocation, address, nbytes)


def test_a_gibibyte_behind_a_small_bar(machines):
    card = machines.open("bar=small")
    gpu = card.transport.gpu
    assert gpu.chip.vram.visible == 256 * MIB
    before = gpu.memory.tables.entries_written
    buffer = card.alloc(GIB)
    assert gpu.memory.tables.entries_written - before <= 600
    # Touching all of it would only cost the test machine's memory.
    places = [*range(0, GIB, 31 * MIB), GIB - 4]
    numbers, back = card.alloc(4 * len(places), host=True), card.alloc(4 * len(places), host=True)
    numbers.write(np.uint32(places))
    commands = card.commands("copy")
    for index, place in enumerate(places):
        commands.copy(buffer[place : place + 4], numbers[4 * index : 4 * index + 4])
    for index, place in enumerate(places):
        commands.copy(back[4 * index : 4 * index + 4], buffer[place : place + 4])
    card.submit(commands).wait(30)
    assert words(back) == places
    data = np.random.default_rng(0).bytes(9 * MIB)
    buffer[-len(data) :].write(data)
    assert buffer[-len(data) :].read() == data

    with pytest.raises(bg.Error, match="not visible to the CPU"):
        buffer.view()
    with pytest.raises(bg.Error, match=r"the BAR shows only the first 256\.0 MiB"):
        gpu.chip.vram.view(*buffer.allocation.block.region.vram[0])


def test_page_tables_stay_reachable_when_vram_is_full(machines):
    card = machines.open("bar=small,vram=1G")
    assert_computes(card)
    free = card.free_bytes(host=False)
    rest = card.allocate_region(free // (64 * KIB) * (64 * KIB), host=False)
    with pytest.raises(bg.OutOfMemory):
        card.allocate_region(MIB, host=False)
    host = card.alloc(3 * MIB, host=True)
    store(card, host[-4:]).wait(30)
    store(card, np.uint64(rest.address + rest.size - 4)).wait(30)
    assert words(host[-4:]) == [7]
    card.free_region(rest)
    assert card.free_bytes(host=False) == free


def test_a_buffer_is_pieced_together_from_holes(machines):
    card = machines.open("vram=1G")
    assert_computes(card)
    regions = [card.allocate_region(8 * MIB, host=False) for _ in range(card.free_bytes(host=False) // (8 * MIB) - 1)]
    for region in regions[::2]:
        card.free_region(region)
    buffer, data = card.alloc(20 * MIB), np.random.default_rng(0).bytes(20 * MIB)
    assert len(buffer.allocation.block.region.vram) > 1
    buffer.write(data)
    assert buffer.read() == data


@pytest.mark.parametrize("skew", [0, 0x11000, 0x1000])
def test_a_huge_mapping_at_0x11000_beside_a_small_one(card, skew):
    """The mock refuses a fragment that promises too much."""
    memory = card.transport.gpu.memory
    backing = memory.heap.allocate(6 * MIB, 2 * MIB).address
    memory.tables.map(0x10000, [Run(backing + 4 * MIB, 4 * KIB)], False)
    memory.tables.map(0x11000, [Run(backing + skew, 2 * MIB)], False)
    both, data = at(card, FIRST_ADDRESS + 0x10000, 4 * KIB + 2 * MIB), np.random.default_rng(0).bytes(4 * KIB + 2 * MIB)
    both.write(data)
    assert both.read() == data
    vram = card.transport.gpu.chip.vram
    assert vram.read(backing + 4 * MIB, 4 * KIB) + vram.read(backing + skew, 2 * MIB) == data
    assert counters(card).refusals == 0


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("size", [4 * KIB, 2 * MIB])
def test_access_after_unmapping_faults(card, host, size):
    assert_computes(card)
    region = card.allocate_region(size, host)
    store(card, np.uint64(region.address)).wait(30)
    card.free_region(region)
    with pytest.raises(bg.DeviceFault, match="not mapped") as fault:
        store(card, np.uint64(region.address)).wait(30)
    assert fault.value.address == region.address


def test_it_is_the_flush_that_makes_that_access_fault(card, monkeypatch):
    assert_computes(card)
    region = card.allocate_region(4 * KIB, host=False)
    store(card, np.uint64(region.address)).wait(30)
    monkeypatch.setattr(TablePool, "flush", lambda pool: card.transport.gpu.chip.flush_hdp())
    card.free_region(region)
    store(card, np.uint64(region.address)).wait(30)
    assert counters(card).faults == 0


def test_running_off_a_region_meets_its_guard(card):
    assert_computes(card)
    first, _ = (card.allocate_region(64 * KIB, host=False) for _ in range(2))
    with pytest.raises(bg.DeviceFault) as fault:
        store(card, np.uint64(first.address + first.size)).wait(30)
    assert fault.value.address == first.address + first.size


def test_an_iommu_stops_dma_to_memory_that_is_not_the_card_s(machines):
    card = machines.open("iommu")
    assert_computes(card)
    gpu = card.transport.gpu
    dma = gpu.function.allocate_dma(4 * KIB)
    gpu.memory.tables.map(0x10000, dma.runs, True)
    store(card, np.uint64(FIRST_ADDRESS + 0x10000)).wait(30)
    assert dma.mapping.view()[0] == 7
    dma.free()
    with pytest.raises(bg.DeviceFault, match="IOMMU"):
        store(card, np.uint64(FIRST_ADDRESS + 0x10000)).wait(30)
    assert_computes(card)
