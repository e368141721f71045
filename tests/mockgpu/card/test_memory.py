"""Page tables, the TLB, and what a fault leaves behind."""

import random
import struct

import pytest

from baregpu.mockgpu.amd.pci.walker import Translator
from baregpu.mockgpu.pages import GARBAGE_WORD
from tests.mockgpu.card.rig import (
    DATA,
    FB,
    HUGE,
    MIB,
    PAGE,
    READ,
    RWX,
    SNOOPED,
    SYSTEM,
    TMR,
    VALID,
    ComputeQueue,
    CopyQueue,
    payload,
)
from tests.mockgpu.client import halves, sdma_copy, sdma_fence, write_data

HERE = 0x1234_8000_0000
GIB = 1 << 30
SMU, PREPARE_FOR_UNLOAD = 18, 0x2E
ON_BUS = RWX | VALID | SYSTEM | SNOOPED


@pytest.mark.parametrize("shift", [12, 21, 30])
def test_pages_of_each_size(cold, chip, shift):
    rig = cold(chip).boot()
    rig.map(HERE, GIB, 2 << shift, shift=shift, fragment=shift - 11)
    ComputeQueue(rig).run(write_data(HERE + (2 << shift) - 4, 7), write_data(HERE + 8, 9))
    assert (rig.word(GIB + (2 << shift) - 4), rig.word(GIB + 8)) == (7, 9)


def test_scattered_pages_match_a_plain_model(rig):
    chance, pages = random.Random(3), []
    while len(pages) < 1200:
        first = GIB // PAGE + chance.randrange(1 << 14)
        pages += range(first, first + chance.randrange(1, 40))
    pages = list(dict.fromkeys(pages))
    for number, page in enumerate(pages):
        rig.map(HERE + number * PAGE, page * PAGE, flush=False)
    size = len(pages) * PAGE
    rig.map(HERE + GIB, 20 * GIB, 4 * HUGE, shift=21)
    rig.put(20 * GIB, data := chance.randbytes(size))
    CopyQueue(rig).run(sdma_copy(HERE, HERE + GIB, size))
    assert b"".join(rig.vram[page * PAGE : (page + 1) * PAGE] for page in pages) == data


def test_a_contiguous_gibibyte_is_one_miss(rig):
    queue = CopyQueue(rig)
    queue.run()
    rig.map(HERE, GIB, GIB, shift=21, fragment=9)
    before = rig.card.counters.tlb_misses
    queue.run(*(sdma_fence(HERE + offset, 1) for offset in (500 * MIB, 0, GIB - 4)))
    assert rig.card.counters.tlb_misses == before + 1


def test_the_tlb_is_stale_until_it_is_invalidated(rig):
    queue = ComputeQueue(rig)
    rig.map(HERE, DATA)
    queue.run(write_data(HERE, 1))
    rig.map(HERE, DATA + HUGE)
    rig.map(HERE + PAGE, DATA + HUGE + PAGE)
    assert rig.invalidate(vmid=2) == 1 << 2
    rig.invalidate(caches=0xF)
    assert "INVALIDATE_L1_PTES is clear" in rig.log
    queue.run(write_data(HERE + PAGE, 5), write_data(HERE, 2))
    assert (rig.word(DATA), rig.word(DATA + HUGE + PAGE)) == (2, 5)
    assert rig.invalidate() == 1 << 1
    queue.run(write_data(HERE, 3))
    assert (rig.word(DATA), rig.word(DATA + HUGE)) == (2, 3)
    rig.map(HERE, 0, flags=0)
    rig.invalidate()
    assert "is not valid" in queue.fails(write_data(HERE, 4))


def test_invalidation_needs_its_range_and_on_the_mm_hub_its_semaphore(cold):
    rig = cold().boot(skip=["invalidation_ranges"])
    rig.invalidate()
    assert "ADDR_RANGE is not all addresses" in rig.log
    rig.invalidation_ranges()
    assert rig.invalidate(0, "MM") == 0
    assert "SEM is not held" in rig.log
    assert [rig.read("MMVM_INVALIDATE_ENG17_SEM") for _ in range(2)] == [1, 0]
    assert rig.invalidate(0, "MM") == 1
    rig.write("MMVM_INVALIDATE_ENG17_SEM", 0)
    assert rig.read("MMVM_INVALIDATE_ENG17_SEM") == 1


@pytest.mark.parametrize(
    ("pieces", "shift", "fragment"),
    [
        ([(0, DATA, 3 * PAGE)], 12, 2),
        ([(0, DATA, PAGE), (PAGE, DATA + 5 * PAGE, PAGE)], 12, 1),
        ([(0x11000, DATA, HUGE)], 12, 9),
        ([(0, DATA, HUGE)], 12, 10),
        ([(0, DATA, HUGE)], 21, 10),
    ],
    ids=["short", "scattered", "misaligned", "beyond its table", "huge"],
)
def test_a_fragment_that_lies_faults(rig, pieces, shift, fragment):
    for offset, physical, size in pieces:
        rig.map(HERE + offset, physical, size, shift=shift, fragment=fragment)
    line = ComputeQueue(rig).fails(write_data(HERE + pieces[0][0], 1))
    assert f"promises a fragment of {PAGE << fragment} bytes" in line


def test_a_lie_does_not_hide_behind_an_honest_neighbour(rig):
    rig.map(HERE, DATA, 2 * PAGE, fragment=1)
    rig.map(HERE + 2 * PAGE, DATA + 2 * PAGE, fragment=1)
    rig.map(HERE + GIB, DATA, 2 * HUGE, fragment=10)
    queue = ComputeQueue(rig)
    queue.run(write_data(HERE, 1), write_data(HERE + GIB + HUGE, 1))
    assert "promises a fragment" in queue.fails(write_data(HERE + 2 * PAGE, 1))


@pytest.mark.parametrize(
    ("physical", "flags", "complaint"),
    [
        (FB + DATA, RWX | VALID, "beyond VRAM: entries hold offsets"),
        (TMR, RWX | VALID, "the PSP's trusted region"),
        (24 * GIB - PAGE, RWX | VALID, "what the boot firmware reserves"),
        (DATA, READ | VALID, "does not permit it"),
        (DATA, RWX | VALID | SYSTEM, "unsnooped"),
        (DATA, ON_BUS, "DMA read at"),
    ],
)
def test_a_wrong_entry_faults(rig, physical, flags, complaint):
    rig.map(HERE, physical, flags=flags)
    assert complaint in CopyQueue(rig).fails(sdma_fence(HERE, 1))


def test_gfx12_marks_its_pages_with_bit_63(cold):
    rig = cold("gfx1201").boot()
    rig.leaf = 0
    rig.map(HERE, DATA)
    assert "lacks bit 63" in ComputeQueue(rig).fails(write_data(HERE, 1))


def test_a_table_that_was_not_cleared_holds_garbage(rig):
    assert rig.word(DATA) == GARBAGE_WORD
    rig.entry_offset(HERE, 21)
    rig.entry_offset(HERE, clear=False)
    rig.map(HERE, DATA)
    assert "it was not cleared" in ComputeQueue(rig).fails(write_data(HERE, 1))


def test_an_entry_needs_an_hdp_flush(rig):
    queue = ComputeQueue(rig)
    rig.map(HERE, DATA)
    queue.run(write_data(HERE, 1))
    rig.map(HERE + PAGE, DATA, flush=False)
    assert "no HDP flush" in queue.fails(write_data(HERE + PAGE, 1))


def test_an_entry_that_is_written_and_flushed_during_a_walk_counts_as_flushed(rig, monkeypatch):
    queue, check = ComputeQueue(rig), Translator._check_flushed
    rig.map(HERE, DATA)
    table = rig.entry_offset(HERE) & -PAGE

    def overtaken(translator, address, *rest):
        if address == table:
            monkeypatch.setattr(Translator, "_check_flushed", check)
            rig.map(HERE + PAGE, DATA, flush=False)
            rig.flush_hdp()
        check(translator, address, *rest)

    monkeypatch.setattr(Translator, "_check_flushed", overtaken)
    queue.run(write_data(HERE, 1))
    queue.run(write_data(HERE + PAGE, 2))
    assert rig.word(DATA) == 2


@pytest.mark.parametrize("options", ["", "iommu"])
@pytest.mark.parametrize("loss", ["free", "bus master"])
def test_system_memory_is_reached_through_the_bus(cold, options, loss):
    rig = cold(options=options).boot()
    memory = rig.function.allocate_dma(8 * PAGE)
    for number, page in enumerate(memory.pages()):
        rig.map(HERE + number * PAGE, page, flags=ON_BUS)
    rig.map(HERE + HUGE, DATA, 8 * PAGE)
    memory.mapping.view()[:] = data = random.Random(1).randbytes(8 * PAGE)
    queue = CopyQueue(rig)
    queue.run(sdma_copy(HERE + HUGE, HERE, 8 * PAGE))
    assert rig.vram[DATA : DATA + 8 * PAGE] == data
    memory.free() if loss == "free" else rig.function.set_bus_master(False)
    assert "DMA" in queue.fails(sdma_fence(HERE, 1))


def test_a_fault_is_latched_and_sent_to_the_interrupt_ring(cold, chip):
    rig = cold(chip).boot()
    address = 0x6543_2100_0000
    assert "write fault at 0x654321000008" in CopyQueue(rig).fails(sdma_fence(address + 8, 1))
    status = rig.fault_status()
    assert (status["VMID"], status["RW"], status["CID"], status["MORE_FAULTS"]) == (1, 1, 13, 0)
    assert rig.events() == [(0xA, 0, 0, 1, address >> 12 & 0xFFFFFFFF, 0x20 | 6)]
    ComputeQueue(rig).fails(write_data(HERE, 1))
    low, high = (rig.read(f"GCVM_L2_PROTECTION_FAULT_ADDR_{half}32") for half in ("LO", "HI"))
    assert ((high << 32 | low) << 12, rig.fault_status()["MORE_FAULTS"]) == (address, 1)
    rig.update("GCVM_L2_PROTECTION_FAULT_CNTL", CLEAR_PROTECTION_FAULT_STATUS_ADDR=1)
    assert not any(rig.fault_status().values())
    assert rig.card.counters.refusals == 0


def test_vram_can_be_mapped_at_a_chosen_address(rig):
    rig.put(GIB + PAGE, b"before")
    place = rig.host.reserve(4 * PAGE).address
    rig.function.map_memory(0, GIB + PAGE, PAGE, place)
    view = rig.function.map_memory(0, GIB, 3 * PAGE, place + PAGE).view()
    rig.map(HERE, GIB, 3 * PAGE)
    ComputeQueue(rig).run(write_data(HERE + 2 * PAGE, 7))
    assert (bytes(view[PAGE : PAGE + 6]), struct.unpack_from("<I", view, 2 * PAGE)) == (b"before", (7,))


def test_vmid_0_has_a_flat_table_and_an_agp_window(cold, chip):
    """As amdgpu uses them for the PSP's buffers."""
    rig = cold(chip).boot(until="smu_firmware")
    memory, image = rig.function.allocate_dma(PAGE), payload(rig.file("smu"))
    memory.mapping.view()[: len(image)] = image
    gart, agp = 0x7FFF_0000_0000, 0x100_0000_0000
    rig.put(DATA, struct.pack("<1000Q", *[0] * 999, memory.address() | ON_BUS | rig.new << 63))
    for name, value in (("BASE", DATA | VALID), ("START", gart // PAGE), ("END", gart // PAGE + 999)):
        rig.write_pair(f"MMVM_CONTEXT0_PAGE_TABLE_{name}_ADDR", value)
    rig.write("MMVM_CONTEXT0_CNTL", ENABLE_CONTEXT=1)
    rig.write("MMMC_VM_AGP_BOT", agp >> 24)
    rig.write("MMMC_VM_AGP_TOP", 16 * agp >> 24)
    rig.write("MMMC_VM_SYSTEM_APERTURE_HIGH_ADDR", 16 * agp >> 18)
    assert rig.submit(6, *halves(gart + 1000 * PAGE), len(image), SMU).status and "covers only" in rig.log
    for address in (gart + 999 * PAGE, agp + memory.address()):
        assert rig.submit(6, *halves(address), len(image), SMU).status == 0, rig.log
        rig.message(PREPARE_FOR_UNLOAD)


def test_a_large_copy_of_zeros_clears_what_was_there(rig):
    rig.map(HERE, GIB, GIB, shift=30)
    rig.put(GIB + 9 * MIB - 1, b"x")
    rig.put(GIB + 17 * MIB - 1, b"y")
    CopyQueue(rig).run(sdma_copy(HERE + 8 * MIB, HERE, MIB), sdma_copy(HERE + 32 * MIB, HERE + 16 * MIB, MIB))
    assert (rig.vram[GIB + 9 * MIB - 1], rig.vram[GIB + 33 * MIB - 1]) == (0, ord("y"))


@pytest.mark.parametrize(("table", "complaint"), [(FB + DATA, "beyond VRAM"), (TMR, "trusted region")])
def test_a_table_must_lie_in_the_drivers_vram(rig, table, complaint):
    rig.put(rig.entry_offset(HERE, 21), struct.pack("<Q", table | VALID))
    rig.flush_hdp()
    assert complaint in ComputeQueue(rig).fails(write_data(HERE, 1))
