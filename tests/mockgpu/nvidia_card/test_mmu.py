"""The memory system's registers, at the addresses that nouveau and NVIDIA's dev_vm.h give them."""

import struct

import pytest

from baregpu.mockgpu.memory import Access, MemoryFault
from baregpu.mockgpu.nv.pci.physical import Aperture

CHIPS = "sm_89", "sm_90", "sm_120"
PRAMIN, MIB = 0x700000, 1 << 20
WINDOW = {"sm_89": 0x1700, "sm_90": 0x10FD40, "sm_120": 0x10FD40}
PDB, UPPER_PDB, INVALIDATE = 0xB830A0, 0xB830A4, 0xB830B0
TRIGGER, ALL_VA, ALL_PDB, HUB_ONLY = 1 << 31, 1, 2, 4
PBUS_BAR1, VF_BAR1, BAR1_LOW, BAR1_HIGH = 0x1704, 0xB80F40, 0xB80F60, 0xB80F64
ROOT, PAGE = 4 * MIB, 8 * MIB


def map_address_zero(rig):
    """To a page of 2 MiB. Gives the address space, and where the page's entry lies."""
    shift, directories = (4, 3) if rig.chip == "sm_89" else (0, 4)
    tables = [ROOT + 4096 * depth for depth in range(directories + 1)]
    entries = [*(table >> shift | 2 for table in tables[1:]), PAGE >> shift | 1]
    for table, entry in zip(tables, entries, strict=True):
        rig.card.vram.write(table, struct.pack("<Q4088x", entry))
    return rig.card.chip.mmu.space(Aperture.VRAM, ROOT), tables[-1]


def translates(space):
    try:
        space.find(0, Access.READ)
    except MemoryFault:
        return False
    return True


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("root", "command", "forgets"),
    [
        (ROOT, TRIGGER | ALL_VA, True),
        (0, TRIGGER | ALL_VA | ALL_PDB, True),
        (ROOT + 4096, TRIGGER | ALL_VA, False),
        (ROOT | 1 << 40, TRIGGER | ALL_VA, False),
        (ROOT | 2 << 8, TRIGGER | ALL_VA, False),  # The same address in system memory
        (ROOT, TRIGGER | ALL_VA | HUB_ONLY, False),
        (ROOT, TRIGGER, False),
        (ROOT, ALL_VA, False),
    ],
)
def test_only_the_right_invalidation_drops_a_translation(cold, chip, root, command, forgets):
    rig = cold(chip)
    space, entry = map_address_zero(rig)
    assert translates(space)
    rig.card.vram.write(entry, bytes(8))
    rig.write(PDB, root >> 8 & 0xFFFFFFFF)
    rig.write(UPPER_PDB, root >> 40)
    rig.write(INVALIDATE, command)
    assert not rig.read(INVALIDATE) & TRIGGER
    assert translates(space) != forgets


@pytest.mark.parametrize(
    ("chip", "writes", "physical"),
    [
        ("sm_89", [], False),
        ("sm_89", [(PBUS_BAR1, 0)], True),
        ("sm_89", [(VF_BAR1, 0)], True),
        ("sm_89", [(PBUS_BAR1, 1 << 31)], False),
        ("sm_90", [(BAR1_LOW, 0)], False),
        ("sm_90", [(BAR1_LOW, 0), (BAR1_HIGH, 0)], True),
        ("sm_90", [(BAR1_LOW, 1 << 9), (BAR1_HIGH, 0)], False),
        ("sm_120", [(PBUS_BAR1, 0)], False),
        ("sm_120", [(BAR1_LOW, 0)], True),
    ],
)
def test_tables_count_only_once_bar1_is_physical(cold, chip, writes, physical):
    rig = cold(chip, "boot=nvidia")
    space, _ = map_address_zero(rig)
    for address, value in writes:
        rig.write(address, value)
    assert translates(space) == physical


@pytest.mark.parametrize("chip", CHIPS)
def test_pramin_shows_vram_but_neither_wpr2_nor_what_lies_beyond(cold, chip):
    rig = cold(chip, "boot=nvidia")
    rig.write(WINDOW[chip], 0x1_2345_0000 >> 16)
    rig.write(PRAMIN + MIB - 4, 0x04030201)
    assert rig.card.vram.read(0x1_2345_0000 + MIB - 4, 4) == b"\1\2\3\4"
    assert rig.read(PRAMIN + MIB - 4) == 0x04030201
    for place, reason in ((rig.top - 2 * MIB, "WPR2"), (rig.top, "beyond")):
        rig.write(WINDOW[chip], place >> 16)
        assert rig.read(PRAMIN) >> 20 == 0xBAD
        assert reason in rig.host.kernel_log()[-1]


def test_bar2_is_refused(cold):
    rig = cold()
    assert rig.function.map_registers(3).read32(0) >> 20 == 0xBAD
    assert "does not model BAR2" in rig.log
