"""DMA memory, behind an IOMMU and without one."""

import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from baregpu.core.errors import DeviceUnavailable, OutOfMemory
from baregpu.core.units import GIB, MIB
from baregpu.host.pci import process
from baregpu.host.pci.contiguous import contiguous_dma
from baregpu.mockgpu.pci.bus import DmaFault
from tests.host.toy import FIRST, SECOND, take


def master(host, address=FIRST, **arguments):
    function = take(host, address, **arguments)
    function.set_bus_master(True)
    return function


@pytest.mark.parametrize("size", [1, 5 * 4096, 2 * MIB, 5 * MIB + 4096])
def test_both_ways(any_host, size):
    memory, bus = master(any_host).allocate_dma(size), any_host.cards[0].bus
    view, data = memory.mapping.view(), random.Random(size).randbytes(memory.size)
    assert view == bytes(memory.size) and sum(run.size for run in memory.runs) == memory.size >= size
    view[:] = data
    assert b"".join(bus.read(*run) for run in memory.runs) == data
    assert list(memory.pages()) == [memory.address(offset) for offset in range(0, memory.size, 4096)]
    bus.write(memory.address(memory.size - 3), b"end")
    assert view[-3:] == b"end"
    with pytest.raises(IndexError):
        memory.address(memory.size)


def test_contiguous_memory_is_one_run(any_host):
    function = take(any_host)
    for size in (1, *[5 * 4096] * 9):  # Without an IOMMU, the mock scatters one huge page in eight.
        (run,) = contiguous_dma(function, size).runs
        assert run.size >= size


def test_memory_that_stays_scattered_names_the_remedy(machine, monkeypatch):
    function = take(machine())
    allocate, given = function.allocate_dma, []
    monkeypatch.setattr(function, "allocate_dma", lambda _: given.append(allocate(3 * 4096)) or given[-1])
    with pytest.raises(OutOfMemory, match=r"contiguous host memory.*VFIO"):
        contiguous_dma(function, 3 * 4096)
    assert not any(memory.mapping.size for memory in given)


def test_dma_needs_bus_mastering_and_live_memory(any_host):
    function, bus = take(any_host), any_host.cards[0].bus
    memory, told = function.allocate_dma(4096), []
    bus.unmap_listeners.append(lambda start, size: told.append(range(start, start + size)))
    with pytest.raises(DmaFault, match="bus mastering is off"):
        bus.read(memory.address(), 4)
    function.set_bus_master(True)
    with pytest.raises(DmaFault):
        bus.read(memory.address() + 4096, 4)
    bus.read(memory.address(), 4)
    memory.free()
    assert memory.address() in told[0]
    with pytest.raises(DmaFault, match="IO_PAGE_FAULT" if function.isolated else "somebody else's"):
        bus.write(memory.address(), b"late")
    function.set_bus_master(False)
    assert told[1] == range(1 << 64) and len(bus.faults) == 3


def test_physical_memory_is_mostly_huge_pages_but_not_always(machine):
    function = master(machine())
    counts = [len(function.allocate_dma(2 * MIB).runs) for _ in range(64)]
    assert counts.count(1) > 40 and max(counts) > 8
    assert len(function.allocate_dma(4 * 4096).runs) == 4


def test_pages_that_are_not_pinned_are_out_of_reach(machine):
    host = machine()
    master(host)
    file = host.create("/dev/shm/loose")
    file.grow(4096)
    [frame] = process.page_frames(host.open_for_reading(process.PAGEMAP), file.map(0, 4096))
    with pytest.raises(DmaFault, match="it has moved"):
        host.cards[0].bus.read(frame * 4096, 4)


def test_memory_in_a_reservation(any_host):
    place = any_host.reserve(4 * MIB)
    memory = master(any_host).allocate_dma(4 * MIB, at=place.address)
    any_host.cards[0].bus.write(memory.address(3 * MIB), b"here")
    assert place.view()[3 * MIB : 3 * MIB + 4] == b"here"


def test_addresses_stay_valid_and_apart(machine):
    """With 32 bits they must go round the window for interrupts and the card's own registers."""
    host = machine("iommu")
    function, chance, live = master(host, dma_bits=32), random.Random(1), []
    for _ in range(300):
        if len(live) > 40:
            live.pop(chance.randrange(len(live))).free()
        live.append(function.allocate_dma(chance.choice([4096, MIB, 17 * MIB, 60 * MIB])))
        [(address, size)] = live[-1].runs
        assert address + size <= 1 << 32 and not address <= function.info.bars[5].address < address + size
        assert host.cards[0].bus.translate(address)[:3] == (address, address + size, live[-1].mapping.address)
    with pytest.raises(OutOfMemory, match="no free addresses"):
        function.allocate_dma(4 * GIB)


def test_physical_memory_beyond_the_cards_reach(machine):
    host = machine()
    with pytest.raises(DeviceUnavailable, match="beyond the 32 address bits"):
        master(host, dma_bits=32).allocate_dma(1)
    assert not host.list_dir("/dev/shm") and not host.kernel.process.pinned


def test_more_than_one_pin_can_hold(machine):
    host = machine()
    memory = master(host).allocate_dma(GIB + 4096)
    host.cards[0].bus.write(memory.address(GIB), b"far")
    assert memory.mapping.view()[GIB : GIB + 3] == b"far" and host.kernel.process.pinned == memory.size


def test_limits_are_named(machine):
    host = machine()
    host.kernel.memory.capacity = 64 * MIB
    function = master(host)
    with pytest.raises(OutOfMemory, match=r"/dev/shm is full; run `sudo mount -o remount"):
        function.allocate_dma(65 * MIB)
    assert not host.list_dir("/dev/shm")
    host.add_text("/proc/meminfo", "MemAvailable: 1024 kB\n")
    with pytest.raises(OutOfMemory, match=r"1\.0 MiB are free"):
        function.allocate_dma(64 * MIB)
    with pytest.raises(ValueError, match="0 bytes"):
        function.allocate_dma(0)
    host = machine("user")
    host.kernel.process.memlock = 64 * MIB
    with pytest.raises(OutOfMemory, match=r"RLIMIT_MEMLOCK allows 64\.0 MiB"):
        master(host).allocate_dma(65 * MIB)


def test_two_cards_share_memory_only_when_asked(any_host):
    first, second, bus = master(any_host), master(any_host, SECOND), any_host.cards[1].bus
    memory = first.allocate_dma(3 * 4096)
    if first.isolated:
        with pytest.raises(DmaFault):
            bus.read(memory.address(), 4)
    shared = second.share_dma(memory)
    bus.write(shared.address(8192), b"peer")
    shared.free()
    assert memory.mapping.view()[8192:8196] == b"peer"


def test_a_card_reaches_anothers_bar_through_an_iommu_only_when_asked(any_host):
    first, second, bus = master(any_host), master(any_host, SECOND), any_host.cards[1].bus
    window, physical = first.map_memory(0, 4096, 4096), first.info.bars[0].address + 4096
    if second.isolated:
        with pytest.raises(DmaFault):
            bus.read(physical, 4)
    assert second.reaches(first)
    grant = second.reach_bar(window, physical)
    bus.write(grant.address(8), b"peer")
    assert window.view()[8:12] == b"peer"
    bus.routes_to_peers = False
    with pytest.raises(DmaFault, match="root complex"):
        bus.read(grant.address(), 4)


def test_memory_of_a_card_that_did_not_stop_is_left_to_the_next_owner(machine):
    host = machine(cards=2)
    first, second, bus = master(host), master(host, SECOND), host.cards[1].bus
    memory = first.allocate_dma(4096)
    second.share_dma(memory)
    first.release()
    second.release(stopped=False)
    take(host).reclaim_abandoned_memory()
    heir = master(host, SECOND)
    own = heir.allocate_dma(4096)
    bus.write(memory.address(), b"harmless")
    heir.reclaim_abandoned_memory()
    with pytest.raises(DmaFault):
        bus.write(memory.address(), b"harmful")
    assert [f"/dev/shm/{name}" for name in host.list_dir("/dev/shm")] == [own.file]


VICTIM = """
import os, sys
from tests.host import toy
function = toy.take(toy.build(sys.argv[1]))
function.resize_bar(0)
function.map_registers(5).write32(0, 77)
function.set_bus_master(True)
memory = function.allocate_dma(4096)
memory.mapping.view()[:4] = b"ring"
print(memory.address(), flush=True)
os.kill(os.getpid(), 9)
"""


def kill_an_owner(options):
    root = Path(__file__).parents[2]
    victim = subprocess.run([sys.executable, "-c", VICTIM, options], cwd=root, capture_output=True, timeout=60)
    assert victim.returncode == -signal.SIGKILL, victim.stderr
    return int(victim.stdout)


def test_a_killed_owners_pages_stay_until_they_are_reclaimed(machine, tmp_path):
    address = kill_an_owner(f"state={tmp_path},bar=resizable")
    host = machine(f"state={tmp_path},bar=resizable")
    card = host.cards[0]
    assert card.config.bus_master and card.bus.read(address, 4) == b"ring"
    function = take(host)
    assert not card.config.bus_master and function.info.bars[0].size == 8 * GIB
    assert function.map_registers(5).read32(0) == 77 and function.allocate_dma(4096).address() != address
    function.reclaim_abandoned_memory()
    function.set_bus_master(True)
    with pytest.raises(DmaFault):
        card.bus.read(address, 4)
    function.release()
    assert not host.list_dir("/dev/shm") and host.read_text(f"{function.info.folder}/enable") == "0\n"


def test_vfio_shuts_out_and_resets_a_killed_owners_card(machine, tmp_path):
    address = kill_an_owner(f"state={tmp_path},iommu")
    host = machine(f"state={tmp_path},iommu")
    master(host)
    assert host.cards[0].resets == 1
    with pytest.raises(DmaFault, match="IO_PAGE_FAULT"):
        host.cards[0].bus.read(address, 4)
