"""Puts cards into a mock machine: the bridges above each, its audio function, and Linux's files for them all."""

import os
from collections.abc import Callable, Mapping
from functools import partial

from baregpu.autogen import pci_regs as pci
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.pci import sysfs
from baregpu.mockgpu.pci.bus import Bus, Domain
from baregpu.mockgpu.pci.config import BRIDGE_CLASS, LINK_CONTROL, ConfigSpace, Identity
from baregpu.mockgpu.pci.device import PciDevice, Slot
from baregpu.mockgpu.pci.files import FileLock, PlainFile
from baregpu.mockgpu.pci.firmware import firmware_mount
from baregpu.mockgpu.pci.function import CardFunction, Function
from baregpu.mockgpu.pci.physical import PhysicalMemory
from baregpu.mockgpu.pci.process import Process
from baregpu.mockgpu.pci.storage import Storage
from baregpu.mockgpu.pci.vfio import UNMAPPED, ContainerFile, Group, GroupFile
from baregpu.mockgpu.spec import Options

# A Ryzen's root port.
ROOT_PORT = Identity(0x1022, 0x14DB, BRIDGE_CLASS, port_type=pci.PCI_EXP_TYPE_ROOT_PORT)
DESKTOP_ROOT_PORT = Identity(0x8086, 0xA70D, BRIDGE_CLASS, port_type=pci.PCI_EXP_TYPE_ROOT_PORT)
"""Of an Intel Core, which Linux does not trust to pass requests between cards."""
KERNEL_DRIVERS = {0x1002: "amdgpu", 0x10DE: "nvidia"}
FIRST_GROUP = 14


def card_bus(number: int) -> int:
    """Each GPU takes three buses, for it may have a switch."""
    return 3 * (number + 1)


def publish_held_card(host: MockHost, number: int, who: Identity, windows: Mapping[int, range]) -> None:
    """The little that shows of a GPU behind its kernel driver."""
    folder = f"{sysfs.DEVICES}/0000:{card_bus(number):02x}:00.0"
    sysfs.publish_identity(host, folder, who, KERNEL_DRIVERS[who.vendor])
    host.add_text(f"{folder}/resource", sysfs.resource_table(windows))


class PciKernel:
    def __init__(self, host: MockHost, options: Options) -> None:
        self._host = host
        self._options = options
        self._iommu = options.iommu or ("on" if options.user or options.obstacle == "audio" else None)
        if options.obstacle == "translated":
            self._iommu = "on"
        self._vfio = self._iommu in ("on", "noiommu") and options.obstacle not in ("translated", "driver")
        self._storages: list[Storage] = []
        self._cards: list[CardFunction] = []
        self._rival_locks: list[FileLock] = []
        self.process = Process.of(options)
        self.memory = PhysicalMemory(host, self.process, self._storage("machine"))

    def install(self, cards: Mapping[int, Callable[[Slot], PciDevice]]) -> None:
        """`cards` builds each, by its number among the machine's GPUs."""
        host = self._host
        self.process.publish(host)
        self.memory.install()
        self.memory.domain.bars = lambda at: next(filter(None, (card.window_at(at) for card in self._cards)), None)
        if self._vfio:
            host.add_device("/dev/vfio/vfio", partial(ContainerFile, host, self.process, self._cards))
        host.on_exit(self._exit_process)
        for number, build in cards.items():
            self._add_card(number, build)
        host.add_mount("/lib/firmware", firmware_mount(list(host.cards.values()), self._options.firmware))

    def _add_card(self, number: int, build: Callable[[Slot], PciDevice]) -> None:
        host, options, bus = self._host, self._options, card_bus(number)
        address = f"0000:{bus:02x}:00.0"
        domain = Domain(UNMAPPED) if self._iommu == "on" else self.memory.domain
        device = host.cards[number] = build(
            Slot(host, address, options, Bus(address, host.log, domain), self._storage(address))
        )
        root = DESKTOP_ROOT_PORT if options.p2p == "off" else ROOT_PORT
        bridge = self._add_plain(f"0000:00:{number + 1:02x}.1", root, None, "pcieport")
        for its_bus, port in enumerate(device.switch, bus - len(device.switch)):
            bridge = self._add_plain(f"0000:{its_bus:02x}:00.0", port, bridge, "pcieport")
        audio_driver = "vfio-pci" if self._vfio and options.obstacle != "audio" else "snd_hda_intel"
        audio = [self._add_plain(f"0000:{bus:02x}:00.1", device.audio, bridge, audio_driver)] if device.audio else []
        card = CardFunction(device, number, bridge)
        self._cards.append(card)
        if options.obstacle == "driver":
            card.driver = KERNEL_DRIVERS[card.config.identity.vendor]
        elif self._vfio:
            card.driver = "vfio-pci"
        if card.memory.fresh and options.aspm:
            card.kept.may_suspend = True
            for function in card.upwards():
                function.config.update(LINK_CONTROL, set=pci.PCI_EXP_LNKCTL_ASPM_L1)
        sysfs.Folder(host, self.process, options, card).publish()
        if options.obstacle == "busy":
            self._rival_locks.append(FileLock(card.memory))
            self._rival_locks[-1].take()
        if self._iommu:
            fake = self._iommu == "noiommu"
            self._add_group(Group(FIRST_GROUP + number, card, [card] if fake else [card, *audio], fake=fake))

    def _add_plain(self, address: str, who: Identity, parent: Function | None, driver: str) -> Function:
        storage = self._storage(address)
        config = ConfigSpace(who, (), storage.memory("config", ConfigSpace.STORED_BYTES))
        function = Function(address, config, storage, parent)
        function.driver = driver
        if function.memory.fresh:
            function.enable()
            config.update(pci.PCI_COMMAND, set=pci.PCI_COMMAND_MASTER)
        sysfs.Folder(self._host, self.process, self._options, function).publish()
        return function

    def _add_group(self, group: Group) -> None:
        host, folder = self._host, f"/sys/kernel/iommu_groups/{group.number}"
        kind = {"on": "DMA-FQ", "passthrough": "identity"}.get(self._iommu or "", "unknown")
        host.add_text(f"{folder}/type", f"{kind}\n")
        if group.fake:
            host.add_text(f"{folder}/name", "vfio-noiommu\n")
        for member in group.members:
            host.add_link(f"{folder}/devices/{member.address}", member.folder)
            host.add_link(f"{member.folder}/iommu_group", folder)
        if self._vfio:
            node = f"/dev/vfio/{'noiommu-' if group.fake else ''}{group.number}"
            permitted = self._options.obstacle != "permission"
            host.add_device(node, partial(GroupFile, host, self.process, group), permitted=permitted)

    def _storage(self, name: str) -> Storage:
        self._storages.append(Storage(self._options.state and os.path.join(self._options.state, name)))
        return self._storages[-1]

    def _exit_process(self) -> None:
        for card in self._cards:
            card.exit_process()
        for file in reversed(list(self._host.open_files.values())):
            if isinstance(file, PlainFile):
                file.close()
        for lock in self._rival_locks:
            lock.close()
        for storage in self._storages:
            storage.close()
