"""What runs in the guest, as root, in order. Each check leaves one line of JSON on descriptor 3."""

import ctypes
import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from baregpu.autogen import pci_regs as pci
from baregpu.core.errors import DeviceUnavailable, OutOfMemory
from baregpu.core.units import MIB
from baregpu.host.pci import process, sysfs
from baregpu.host.pci.claim import claim
from baregpu.host.pci.obstacles import obstacle
from tests.outside.qemu import edu
from tests.outside.qemu.edu import HOST, Edu

# A card with an audio function, a PCIe display with a prefetchable BAR, and two cards that share an IOMMU group.
CARD, AUDIO, DISPLAY, TWINS = "0000:01:00.0", "0000:01:00.1", "0000:02:00.0", ("0000:00:08.0", "0000:00:08.1")
NOBODY = 65534
SYS_MIGRATE_PAGES = 256
CAPABILITY_VERSION_3 = 0x20080522
libc = ctypes.CDLL(None, use_errno=True)


def shell(command):
    done = subprocess.run(["/bin/sh", "-ec", command], capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout


def status():
    return HOST.read_text("/proc/self/status")


def problem(address=CARD):
    return obstacle(HOST, sysfs.describe(HOST, address))


def expect(cause, address=CARD):
    text = problem(address)
    assert cause in (text or ""), text
    return text


def mend(cause, address=CARD):
    """Run the printed remedy, word for word."""
    shell(re.search("`(.*?)`", expect(cause, address))[1])
    assert problem(address) is None, problem(address)


@contextmanager
def raises(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def in_child(action, code=0):
    if (child := os.fork()) == 0:
        try:
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == code


def become_nobody(memlock):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (memlock, memlock))
    os.setgid(NOBODY)
    os.setuid(NOBODY)


def drop(capability):
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << capability)
    assert libc.capset(header, sets) == 0


def round_trip(card, memory):
    view, data = memory.mapping.view(), os.urandom(2048)
    view[:2048] = data
    card.copy(memory.address(), memory.address(memory.size - 2048), 2048)
    assert view[-2048:] == data


def scanning():
    cards = {info.address: info for info in sysfs.scan(HOST, vendor=0x1234)}
    assert cards.keys() == {CARD, DISPLAY, *TWINS}, cards
    card, display = cards[CARD], cards[DISPLAY]
    assert (card.device, card.revision, card.driver, card.bars[0].size) == (0x11E8, 0x10, None, MIB)
    assert (display.class_code, display.bars[0][1:]) == (0x038000, (16 * MIB, True))
    assert sysfs.bridges_above(HOST, CARD) == ["0000:00:04.0"]


def registers_and_dma():
    with Edu(CARD) as card:
        card.registers.write32(edu.INVERTER, 0x12345678)
        assert card.registers.read32(edu.IDENTITY) == 0x010000ED and card.registers.read32(edu.INVERTER) == 0xEDCBA987
        for size in (4096, 5 * 4096):
            round_trip(card, card.function.allocate_dma(size))
        began = time.monotonic()
        large = [card.function.allocate_dma(4 * MIB) for _ in range(8)]
        seconds = (time.monotonic() - began) / len(large)
        round_trip(card, large[-1])
        runs = [len(memory.runs) for memory in large]
    assert not os.listdir("/dev/shm")
    # Linux 6.1 drops the pins of io_uring a second later.
    HOST.clock.wait_until(lambda: not re.search(r"Vm(Pin|Lck):\s+[1-9]", status()), seconds=10, what="unpinning")
    return f"{card.function.access}: 4 MiB in {seconds * 1000:.0f} emulated ms, runs {runs}, at {large[0].address():#x}"


def write_combining_and_reset():
    function = claim(HOST, sysfs.describe(HOST, DISPLAY))
    try:
        window, registers = function.map_memory(0, MIB, MIB), function.map_registers(2)
        window.view()[:5] = b"hello"
        assert function.map_memory(0).view()[MIB : MIB + 5] == b"hello"
        assert "resource0_wc" in HOST.read_text("/proc/self/maps")
        assert function.resize_bar(0) == 16 * MIB and function.config.capability(pci.PCI_CAP_ID_EXP)
        saved, before = function.config.save(), registers.read32(0x500)
        # A reset behind Linux's back, as a card's own firmware would do it.
        with closing(HOST.open(f"{sysfs.DEVICES}/0000:00:05.0/config")) as bridge:
            for control in (pci.PCI_BRIDGE_CTL_BUS_RESET, 0):
                bridge.write(pci.PCI_BRIDGE_CONTROL, bytes([control]))
        assert function.config.save() != saved
        function.config.restore(saved)
        assert function.config.save() == saved and registers.read32(0x500) == before != 0
    finally:
        function.release()


def one_owner_and_forks():
    def child():
        memory.free()
        card.function.release()
        expect("another process holds it")
        become_nobody(0)
        expect("another process holds it")

    with Edu(CARD) as card:
        memory = card.function.allocate_dma(4096)
        in_child(child)
        round_trip(card, memory)
    assert problem() is None


def pinned_pages_stay_while_locked_ones_move():
    with Edu(CARD) as card, closing(HOST.open_for_reading(process.PAGEMAP)) as pagemap:
        memories, locked = [card.function.allocate_dma(size) for size in (16 * 4096, 2 * MIB)], HOST.allocate(MIB)
        assert libc.mlock(ctypes.c_size_t(locked.address), ctypes.c_size_t(locked.size)) == 0
        before = process.page_frames(pagemap, locked)
        for nodes in ((1, 2), (2, 1)):
            masks = (ctypes.byref(ctypes.c_ulong(mask)) for mask in nodes)
            assert libc.syscall(SYS_MIGRATE_PAGES, 0, ctypes.c_ulong(8), *masks) >= 0
            shell("echo 1 > /proc/sys/vm/compact_memory")
            for memory in memories:
                assert [frame * 4096 for frame in process.page_frames(pagemap, memory.mapping)] == list(memory.pages())
        moved = sum(old != new for old, new in zip(before, process.page_frames(pagemap, locked), strict=True))
        locked.unmap()
        assert moved
        round_trip(card, memories[0])
    return f"{moved} of {len(before)} locked pages moved, and no pinned one"


def die_during_dma():
    card = Edu(CARD)
    memory = card.function.allocate_dma(4096)
    memory.mapping.view()[:4] = b"late"
    card.start(memory.address(), edu.BUFFER, 4)
    card.finish()
    card.start(edu.BUFFER, memory.address(8), 4)
    os.kill(os.getpid(), signal.SIGKILL)


def a_killed_owners_dma_lands_in_its_file():
    in_child(die_during_dma, -signal.SIGKILL)
    [left] = Path("/dev/shm").iterdir()
    HOST.clock.wait_until(lambda: left.read_bytes()[8:12] == b"late", seconds=10, what="the dead owner's DMA")
    function = claim(HOST, sysfs.describe(HOST, CARD))
    assert not function.config.read(pci.PCI_COMMAND, 2) & pci.PCI_COMMAND_MASTER and left.exists()
    function.reclaim_abandoned_memory()
    function.release()
    assert not left.exists() and HOST.read_text(f"{sysfs.DEVICES}/{CARD}/enable") == "0\n"


def obstacles_without_an_iommu():
    in_child(lambda: (become_nobody(64 * MIB), expect("no permission to write")))
    in_child(lambda: (drop(process.CAP_SYS_ADMIN), expect("without CAP_SYS_ADMIN")))
    in_child(lambda: (drop(process.CAP_IPC_LOCK), expect("RLIMIT_MEMLOCK allows 8.0 MiB")))
    shell("sysctl kernel.io_uring_disabled=2")
    mend("io_uring is not available")
    shell("mount -o remount,ro /sys")
    expect("sysfs is mounted read-only")
    shell("mount -o remount,rw /sys; modprobe snd_hda_intel")
    mend("the kernel driver snd_hda_intel holds it", AUDIO)


def a_full_tmpfs():
    shell("mount -o remount,size=4M /dev/shm")
    with Edu(CARD) as card:
        with raises(OutOfMemory, "/dev/shm is full"):
            card.function.allocate_dma(8 * MIB)
        with raises(OutOfMemory, "are free"):
            card.function.allocate_dma(4096 * MIB)
        assert not os.listdir("/dev/shm")
    shell("mount -o remount,size=75% /dev/shm")


def two_cards_share_memory():
    with Edu(TWINS[0]) as first, Edu(TWINS[1]) as second:
        memory = first.function.allocate_dma(8192)
        shared = second.function.share_dma(memory)
        round_trip(second, shared)
        shared.free()
        round_trip(first, memory)
        first.function.release()
        round_trip(second, second.function.allocate_dma(4096))


def interrupts():
    with Edu(CARD) as card, ThreadPoolExecutor(3) as pool:
        function = card.function
        assert function.enable_interrupts()
        for seen in range(3):
            waits = [pool.submit(function.wait_for_interrupt, seen, 30) for _ in range(3)]
            time.sleep(0.1)
            assert not any(wait.done() for wait in waits)
            card.interrupt()
            assert [wait.result(10) for wait in waits] == [seen + 1] * 3
            function.config.restore(function.config.save())


def lockdown():
    shell(f"echo integrity > {process.LOCKDOWN}")
    expect("locked down (integrity)", TWINS[0])


def passthrough():
    expect("an IOMMU translates its DMA")
    kind = f"{sysfs.DEVICES}/{CARD}/iommu_group/type"
    HOST.write_text(kind, "identity")
    try:
        return registers_and_dma()
    finally:
        HOST.write_text(kind, "DMA")


def remedies_lead_to_vfio():
    shell("modprobe vfio_iommu_type1; modprobe snd_hda_intel")
    mend("an IOMMU translates its DMA")
    shell(f"cd {sysfs.DEVICES}/{AUDIO}; echo > driver_override; echo {AUDIO} > driver/unbind")
    shell(f"echo {AUDIO} > {sysfs.DRIVERS}/snd_hda_intel/bind")
    mend(f"snd_hda_intel holds its audio function {AUDIO}")
    for address in (DISPLAY, TWINS[0]):
        mend("an IOMMU translates its DMA", address)


def the_iommu_stops_stray_dma():
    with Edu(CARD) as card:
        memory = card.function.allocate_dma(4096)
        assert card.function.isolated
        stale = memory.address()
        round_trip(card, memory)
        memory.free()
        card.start(edu.BUFFER, stale, 4)
        card.finish()
    [fault] = [line for line in shell("dmesg").splitlines() if f"fault addr {stale:#x}" in line]
    assert "DMA Write" in fault and CARD[5:] in fault
    return fault


def a_killed_owner_leaves_nothing():
    in_child(die_during_dma, -signal.SIGKILL)
    assert not os.listdir("/dev/shm")
    with Edu(CARD) as card:
        round_trip(card, card.function.allocate_dma(4096))


def an_ordinary_user():
    def work():
        become_nobody(64 * MIB)
        interrupts()
        with Edu(CARD) as card:
            round_trip(card, card.function.allocate_dma(MIB))
            with raises(OutOfMemory, "RLIMIT_MEMLOCK allows 64.0 MiB"):
                card.function.allocate_dma(64 * MIB)

    in_child(lambda: (become_nobody(64 * MIB), expect("no permission to open /dev/vfio/")))
    node = f"/dev/vfio/{sysfs.link_name(HOST, f'{sysfs.DEVICES}/{CARD}/iommu_group')}"
    os.chown(node, NOBODY, NOBODY)
    in_child(lambda: (become_nobody(8 * MIB), expect("RLIMIT_MEMLOCK allows 8.0 MiB")))
    in_child(work)
    with closing(HOST.open(node)), raises(DeviceUnavailable, f"fuser -v {node}"):
        Edu(CARD)


def vfio_under_lockdown():
    shell(f"echo integrity > {process.LOCKDOWN}")
    function = claim(HOST, sysfs.describe(HOST, DISPLAY))
    window = function.map_memory(0)
    window.view()[:2] = b"ok"
    assert window.view()[:2] == b"ok" and "resource0_wc" not in HOST.read_text("/proc/self/maps")
    function.release()
    return registers_and_dma()


def from_lockdown_to_vfio():
    shell(f"modprobe vfio_iommu_type1; echo integrity > {process.LOCKDOWN}")
    mend("locked down (integrity)")
    return registers_and_dma()


SCENARIOS = {
    "bare": [
        scanning,
        registers_and_dma,
        write_combining_and_reset,
        one_owner_and_forks,
        pinned_pages_stay_while_locked_ones_move,
        a_killed_owners_dma_lands_in_its_file,
        obstacles_without_an_iommu,
        a_full_tmpfs,
        two_cards_share_memory,
        lockdown,
    ],
    "old": [registers_and_dma, from_lockdown_to_vfio, interrupts],
    "iommu": [
        passthrough,
        remedies_lead_to_vfio,
        registers_and_dma,
        write_combining_and_reset,
        interrupts,
        the_iommu_stops_stray_dma,
        one_owner_and_forks,
        two_cards_share_memory,
        a_killed_owner_leaves_nothing,
        an_ordinary_user,
        vfio_under_lockdown,
    ],
}


def main():
    # These checks rebind drivers and change the kernel's settings.
    if "baregpu.guest" not in HOST.read_text("/proc/cmdline").split():
        sys.exit("this runs only in the guest that tests/outside/test_qemu_host.py boots")
    for check in SCENARIOS[sys.argv[1]]:
        try:
            report = {"note": check()}
        except Exception:
            report = {"failure": traceback.format_exc()}
        os.write(3, json.dumps({"check": check.__name__, **report}).encode() + b"\n")


if __name__ == "__main__":
    main()
