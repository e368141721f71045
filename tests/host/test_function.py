"""Scanning, config space, BARs, links, interrupts and forks, on the mock's sysfs and VFIO."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from baregpu.autogen import pci_regs as pci
from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import GIB, MIB
from baregpu.host.pci import sysfs
from baregpu.mockgpu.machine import create_host
from tests.host.toy import FIRST, ONES, SECOND, VRAM_BYTES, take


def test_scanning(machine):
    host = machine("iommu", cards=2)
    found = {info.address: info for info in sysfs.scan(host, vendor=0x1002)}
    assert [address for address, info in found.items() if info.class_code == 0x030000] == [FIRST, SECOND]
    info = found[FIRST]
    assert (info.device, info.revision, info.subsystem_vendor, info.driver) == (0x744C, 0xC8, 0x1DA2, "vfio-pci")
    sizes = {index: (bar.size, bar.prefetchable) for index, bar in info.bars.items()}
    assert sizes == {0: (4 * GIB, True), 2: (2 * MIB, True), 5: (MIB, False)}
    assert sysfs.bridges_above(host, SECOND) == ["0000:05:00.0", "0000:04:00.0", "0000:00:02.1"]
    assert len(sysfs.scan(host)) == 10 and host.cards[0].config_writes == []


def test_a_mixed_machine_is_numbered_in_order():
    host = create_host("gfx1100:pci,gfx1201,gfx1201:pci*2,gfx1100", "")
    drivers = [info.driver for info in sysfs.scan(host) if info.class_code >> 16 == 3]
    assert drivers == [None, "amdgpu", None, None, "amdgpu"] and list(host.cards) == [0, 2, 3]
    host.exit_process()


def test_registers_and_memory(any_host):
    function, card = take(any_host), any_host.cards[0]
    registers = function.map_registers(5)
    registers.write32(8, 0x1234)
    function.map_registers(2, 0, 4096).write64(16, 1 << 40)
    assert (registers.read32(8), card.words[4]) == (0x1234, 1 << 40)
    place = any_host.reserve(MIB)
    window = function.map_memory(0, 2 * GIB, MIB, at=place.address)
    window.view()[:2] = b"hi"
    assert window.address == place.address and card.vram.view()[2 * GIB : 2 * GIB + 2] == b"hi"
    place.unmap()


@pytest.mark.parametrize(("offset", "size"), [(256 * MIB, 4096), (0, 256 * MIB + 1), (1, 4096), (0, 0), (-4096, 4096)])
def test_a_mapping_outside_the_window(machine, offset, size):
    with pytest.raises(ValueError, match="not pages of BAR 0"):
        take(machine("bar=small")).map_memory(0, offset, size)


@pytest.mark.parametrize(
    ("options", "wanted", "size"),
    [
        ("bar=resizable", VRAM_BYTES, 4 * GIB),
        ("bar=resizable", None, 8 * GIB),
        ("bar=resizable", 1 << 50, 8 * GIB),
        ("bar=resizable,iommu", VRAM_BYTES, 256 * MIB),
        ("bar=small", VRAM_BYTES, 256 * MIB),
        ("bar=large", GIB, 4 * GIB),
    ],
)
def test_resizing(machine, options, wanted, size):
    function = take(machine(options))
    assert function.resize_bar(0, wanted) == function.info.bars[0].size == function.map_memory(0).size == size
    assert function.map_registers(5).read32(0) == 0


def test_resizing_under_a_mapping_is_refused(machine):
    function = take(machine("bar=resizable"))
    function.map_registers(5)
    with pytest.raises(ValueError, match="while a BAR is mapped"):
        function.resize_bar(0)


def test_config_space(any_host):
    config = take(any_host).config
    assert config.read(pci.PCI_VENDOR_ID, 4) == 0x744C1002
    assert config.read(config.capability(pci.PCI_CAP_ID_MSI), 1) == pci.PCI_CAP_ID_MSI
    assert config.extended_capability(pci.PCI_EXT_CAP_ID_REBAR) == 0x200
    assert config.capability(pci.PCI_CAP_ID_MSIX) is None is config.extended_capability(pci.PCI_EXT_CAP_ID_SRIOV)
    for offset, width in ((1, 2), (0, 3), (4096, 1), (-4, 4)):
        with pytest.raises(ValueError, match="config space has no"):
            config.read(offset, width)


@pytest.mark.parametrize("options", ["", "aspm", "iommu", "iommu=noiommu", "user,bar=small"])
def test_a_reset_is_undone(machine, options):
    host = machine(options)
    function, card = take(host), host.cards[0]
    registers, signalled = function.map_registers(5), function.enable_interrupts()
    function.set_bus_master(True)
    saved = function.config.save()
    card.config.on_bus = False
    card.config.reset()
    assert not function.config.responds()
    card.config.on_bus = True
    assert function.config.responds() and registers.read32(0) == ONES
    function.config.restore(saved)
    card.bus.interrupt()
    assert (registers.read32(0), card.config.bus_master, function.interrupt_count) == (0, True, signalled)


def test_a_bar_size_that_vfio_cannot_restore_is_reported(machine):
    host = machine("user")
    function = take(host)
    saved = function.config.save()
    host.cards[0].config.reset()
    with pytest.raises(DeviceUnavailable, match="a reset shrank a BAR"):
        function.config.restore(saved)


@pytest.mark.parametrize("options", ["aspm", "aspm=firmware", "aspm,iommu", "aspm=firmware,iommu"])
def test_the_link_is_kept_awake(machine, options):
    host = machine(options)
    function = take(host)
    registers = function.map_registers(5)
    assert registers.read32(0) == 0
    # The link in the slot, above the card's own switch, goes to sleep again.
    for bridge in ("0000:01:00.0", "0000:00:01.1"):
        host.open(f"{sysfs.DEVICES}/{bridge}/config").write(0x74, bytes([pci.PCI_EXP_LNKCTL_ASPM_L1]))
    assert registers.read32(0) == ONES and "ASPM L1" in host.kernel_log()[-1]
    function.keep_link_awake()
    assert registers.read32(0) == 0


def test_a_card_that_was_left_in_d3_is_woken(machine):
    host = machine()
    host.write_text(f"{sysfs.DEVICES}/{FIRST}/enable", "1")
    host.cards[0].config.write(0x50 + pci.PCI_PM_CTRL, 2, 3)
    assert take(host).map_registers(5).read32(0) == 0


def test_an_interrupt_wakes_every_thread(machine):
    host = machine("iommu")
    function, bus = take(host), host.cards[0].bus
    assert function.enable_interrupts() and function.enable_interrupts()
    bus.interrupt()
    assert function.wait_for_interrupt(0, 0.01) == 0, "an MSI is DMA, and needs bus mastering"
    function.set_bus_master(True)
    with ThreadPoolExecutor(4) as pool:
        for seen in range(20):
            waits = [pool.submit(function.wait_for_interrupt, seen, 60) for _ in range(4)]
            threading.Timer(0.002, bus.interrupt).start()
            assert [wait.result(10) for wait in waits] == [seen + 1] * 4
        waits = [pool.submit(function.wait_for_interrupt, 20, 60) for _ in range(4)]
        host.clock.sleep(0.05)
        function.release()
        assert all(isinstance(wait.exception(10), DeviceUnavailable | None) for wait in waits)


def test_without_vfio_a_wait_is_a_short_pause(machine):
    function = take(machine())
    assert not function.enable_interrupts()
    assert function.wait_for_interrupt(function.interrupt_count, 3600) == 0


def test_release_leaves_nothing(any_host):
    function, card = take(any_host), any_host.cards[0]
    registers, window, memory = function.map_registers(5), function.map_memory(0), function.allocate_dma(MIB)
    function.set_bus_master(True)
    function.enable_interrupts()
    function.release()
    function.release()
    memory.free()
    assert (registers.mapping.size, window.size, memory.mapping.size, card.config.bus_master) == (0, 0, 0, False)
    assert not any_host.open_files and not any_host.list_dir("/dev/shm") and not any_host.kernel.process.pinned
    assert card.resets == (function.access != "sysfs")
    with pytest.raises(DeviceUnavailable, match="has been released"):
        function.allocate_dma(1)
    take(any_host)


def test_a_forked_child_does_no_harm_and_keeps_no_lock(any_host):
    function, card = take(any_host), any_host.cards[0]
    registers, memory = function.map_registers(5), function.allocate_dma(4096)
    function.set_bus_master(True)
    (from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(to_child)
            memory.free()
            function.release()
            with pytest.raises(DeviceUnavailable, match="forked"):
                function.set_bus_master(False)
            with pytest.raises(DeviceUnavailable):
                function.config.write(pci.PCI_COMMAND, 2, 0)
            with pytest.raises(IndexError):
                registers.write32(0, 1)
            os.write(to_parent, b"ok")
            os.read(from_parent, 1)
        finally:
            os._exit(0)
    os.close(to_parent)
    try:
        assert os.read(from_child, 2) == b"ok"
        card.bus.write(memory.address(), b"alive")
        assert memory.mapping.view()[:5] == b"alive"
        function.release()
        take(any_host)
    finally:
        for fd in (to_child, from_child, from_parent):
            os.close(fd)
        os.waitpid(child, 0)
