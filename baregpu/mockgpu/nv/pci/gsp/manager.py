"""The firmware's half of the resource manager. NVIDIA builds both halves from one source, and so does the mock."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.core.units import MIB
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.gsp.interrupts import InterruptTree
from baregpu.mockgpu.nv.pci.handover import Handover
from baregpu.mockgpu.nv.pci.mmu import Mmu
from baregpu.mockgpu.nv.pci.physical import Aperture, Unreachable
from baregpu.mockgpu.nvrm.gpu import PAGE, Gpu
from baregpu.mockgpu.nvrm.groups import Group
from baregpu.mockgpu.nvrm.objects import Client, Device, Handler, Resource, Site, Subdevice
from baregpu.mockgpu.nvrm.process import Process
from baregpu.mockgpu.nvrm.status import Failed
from baregpu.mockgpu.nvrm.usermode import TOKEN_CHANNEL_MASK
from baregpu.mockgpu.worker import Worker

if TYPE_CHECKING:
    from baregpu.mockgpu.nv.pci.gsp.channels import FirmwareChannel
    from baregpu.mockgpu.nv.pci.gsp.context import Buffer

RELEASE = "570.144"
INTERNAL_CLIENT, INTERNAL_DEVICE, INTERNAL_SUBDEVICE = 0xC2000006, 0xABCD0080, 0xABCD2080
OWN_BYTES = 16 * MIB
"""What it keeps below its heaps. Real firmware keeps some too (r535_gsp_get_static_info_fb); the size is made up."""

CONTROLS: dict[int, tuple[Any, Callable[[Any, Any], None]]] = {}
"""The controls that differ from the kernel's, or that it lacks: the struct of the parameters, and the handler."""


def control(command: int, layout: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        CONTROLS[command] = layout, handler
        return handler

    return register


class Manager(Process):
    def __init__(
        self, core: Core, mmu: Mmu, handover: Handover, interrupts: InterruptTree, event: Callable[[int, bytes], None]
    ) -> None:
        gpu = Gpu(core.card, core.slot.bus.number, minor=0)
        super().__init__(core.slot.host, [gpu], dataclasses.replace(core.slot.options, nvidia=RELEASE, container=None))
        self.core, self.mmu, self.handover, self.interrupts, self.event = core, mmu, handover, interrupts, event
        self.adapter = self.adapters[gpu]
        self.adapter.instance, self.adapter.open_nodes = 0, 1
        self.usable = range(max((handover.reserved.start - OWN_BYTES) // MIB * MIB, 0))
        """The VRAM that is the driver's."""
        self.bar_directories = self.usable.stop, self.usable.stop + PAGE
        """Of BAR1 and BAR2."""
        self.channels: dict[int, FirmwareChannel] = {}
        self.contexts: weakref.WeakKeyDictionary[Group, dict[int, Buffer]] = weakref.WeakKeyDictionary()
        self.global_buffers: dict[int, Buffer] | None = None
        """Those that all contexts use, once the golden context is made."""
        self.shared_data: int | None = None
        self.boosted = False
        self.poller: Worker | None = None
        client = Client(self, None, INTERNAL_CLIENT)
        client.insert()
        device = Device(Site(client, INTERNAL_DEVICE, rm.NV01_DEVICE_0), None)
        device.insert()
        Subdevice(Site(device, INTERNAL_SUBDEVICE, rm.NV20_SUBDEVICE_0), None).insert()

    def set_up_bars(self) -> None:
        for directory in self.bar_directories:
            self.mmu.memory.write(Aperture.VRAM, directory, bytes(PAGE))
        self.core.transact(self.mmu.bind_bar1)

    def check_memory(self, what: str, aperture: Aperture, address: int, size: int, alignment: int) -> None:
        """Memory that the driver hands over by its physical address."""
        if address % alignment:
            raise Failed(nv.NV_ERR_INVALID_ADDRESS, f"{what} at {address:#x} is not aligned to {alignment:#x} bytes")
        if aperture is Aperture.VRAM and address + size > self.usable.stop:
            reason = f"{what} at {address:#x} is outside the VRAM that fbRegionInfoParams leaves to the driver"
            raise Failed(nv.NV_ERR_INVALID_ADDRESS, f"{reason} (r535_gsp_get_static_info_fb)")
        try:
            end = address + size
            while address < end:
                address = self.mmu.memory.window(aperture, address).end
        except Unreachable as error:
            raise Failed(nv.NV_ERR_INVALID_ADDRESS, f"{what} is out of reach: {error}") from None

    def ring(self, token: int) -> None:
        channel = self.channels.get(token & TOKEN_CHANNEL_MASK)
        if channel and channel.token == token:
            channel.ring()
            return
        known = f"that of channel {channel.id:#x} is {channel.token:#x}" if channel else "no channel has its id"
        reason = f"the token {token:#x} is lost: {known} (kfifoGenerateWorkSubmitToken)"
        self.core.transact(self.core.refuse, "doorbell", reason)

    def lose_memory(self, addresses: range) -> None:
        """These DMA addresses are about to lead nowhere."""
        for channel in list(self.channels.values()):
            channel.lose_memory(addresses)

    def stop_polling(self) -> None:
        if self.poller:
            self.poller.stop()
            self.poller.join()

    def stop_work(self) -> None:
        """On return nothing touches memory unasked."""
        self.stop_polling()
        for channel in self.channels.values():
            channel.hardware.stop()
        for channel in self.channels.values():
            channel.hardware.join()

    def release(self) -> None:
        self.stop_work()
        for client in list(self.clients.values()):
            client.free()
        super().release()


def manager_of(resource: Resource) -> Manager:
    assert isinstance(resource.process, Manager)
    return resource.process
