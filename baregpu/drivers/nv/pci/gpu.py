"""A card's life: takeover, boot, unload (nova-core's gpu.rs and gsp/boot.rs give the order)."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from baregpu.autogen import nv_regs as regs
from baregpu.core.errors import DeviceTimeout, DeviceUnavailable, Error
from baregpu.drivers.nv.generation import GENERATIONS
from baregpu.drivers.nv.pci import layout, models, system
from baregpu.drivers.nv.pci.boot_memory import GSP_PAGE_BYTES, BootMemory, Libos, Radix3
from baregpu.drivers.nv.pci.booter import Booter
from baregpu.drivers.nv.pci.flush_page import FlushPage
from baregpu.drivers.nv.pci.fsp import Fsp
from baregpu.drivers.nv.pci.images.files import Firmware
from baregpu.drivers.nv.pci.memory import Memory, usable_regions
from baregpu.drivers.nv.pci.mmio import Mmio
from baregpu.drivers.nv.pci.report import report
from baregpu.drivers.nv.pci.rpc import Rpc
from baregpu.drivers.nv.pci.vram import Vram
from baregpu.host.interface import Host
from baregpu.host.pci.claim import claim
from baregpu.host.pci.sysfs import PciInfo


class Gpu:
    """Each attribute appears in the step that makes it."""

    def __init__(self, host: Host, info: PciInfo) -> None:
        """Claims the card. A bad firmware file is refused before that."""
        model = models.model_of(info)
        if model is None:
            raise DeviceUnavailable(f"PCI {info.address} cannot be used: {models.obstacle(host, info)}")
        self.model = model
        self.generation = GENERATIONS[model.sm_version]
        self._firmware = Firmware(host, model.name)
        self.firmware_report = self._firmware.report()
        self.steps: list[str] = []
        """Those begun so far."""
        self.notes: list[str] = []
        self._clock = host.clock
        self._owner = os.getpid()
        self._in_use = False
        """Whether the card may know an address of ours."""
        self._released = False
        self.function = claim(host, info, dma_bits=models.DMA_BITS)

    def start(self) -> None:
        """On failure the card is stopped and released."""
        step = self._boot_step
        step("map the registers", self._map_registers)
        step("identify the chip", self._identify)
        step("wait for the card's own boot", self._take_over)
        step("place the firmware in host memory", self._place_firmware)

        step("allow DMA", self._allow_dma)
        step("set the flush page", lambda: self._flush_page.set(self._flush_address))
        step("queue the system's description", self._introduce)
        for name, action in self.loader.boot():
            step(name, action)
        step("wait for the RISC-V core", lambda: self.loader.gsp.await_riscv(self._app_version))
        step("wait for the GSP's firmware", lambda: self.rpc.await_init_done(self.loader.run_sequence))

        step("ask for the card's description", self._describe)
        step("open VRAM", self._open_vram)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """One step of the boot. If it fails, the card is stopped and released, and the error says where it stood."""
        try:
            self._begin(name)
            yield
        except BaseException as error:
            try:
                lines, mailboxes = (report(self), self._mailboxes()) if isinstance(error, Exception) else ([], "")
            finally:
                stopped = self._stop()
                self._release(stopped, keep_mapped=False)
            if not isinstance(error, Error):
                error.add_note("\n".join(lines))
                raise
            address = self.function.info.address
            remedy = "try again, and if that fails" if stopped else "it could not be reset, so"
            advice = f"; {mailboxes}; {remedy} power-cycle the machine" if mailboxes else ""
            failure = DeviceUnavailable(f"PCI {address} did not boot, at the step {self.steps[-1]!r}: {error}{advice}")
            failure.add_note("\n".join(lines))
            raise failure from error

    def close(self, stop_work: Callable[[], object] = lambda: None) -> None:
        """Unload the firmware, or else reset the card; then let go of it. A forked child leaves it to the parent.

        `stop_work` must end every channel, or raise: the next owner does not reset a card that was unloaded.
        """
        if os.getpid() != self._owner or self._released:
            return
        try:
            self._unload(stop_work)
        except Error as error:
            self.mmio.note(f"the step {self.steps[-1]!r} failed, so the card is reset: {error}")
        finally:
            self._release(self._stop(), keep_mapped=True)

    def abandon(self, reason: str) -> None:
        """Stop a card that did not recover. Its host memory stays until `close`."""
        self._stop()
        self.mmio.lost = self.mmio.lost or reason

    def _boot_step(self, name: str, action: Callable[[], object]) -> None:
        with self.stage(name):
            action()

    def _begin(self, name: str) -> None:
        self.steps.append(name)
        if hasattr(self, "mmio"):
            self.mmio.note(f"step: {name}")

    def _map_registers(self) -> None:
        function = self.function
        function.resize_bar(models.vram_bar(function.info))  # The driver also works through 256 MiB.
        self.mmio = Mmio(function.map_registers(models.REGISTER_BAR), self._clock, function.info.address)

    def _identify(self) -> None:
        """The PCI id has chosen the firmware, but only the chip can say what it is."""
        mmio, model = self.mmio, self.model
        chip_id = mmio.field(regs.PMC_BOOT_42, "CHIP_ID")
        if chip_id != model.chip_id:
            raise DeviceUnavailable(
                f"its chip is {models.chip_name(chip_id)}, not the {model.name} of its PCI id; load nvidia to use it"
            )
        self._memory = BootMemory(self.function)
        self._flush_page = FlushPage(mmio, model)
        self.loader = (Fsp if model.cot_version else Booter)(mmio, model, self._memory)

    def _take_over(self) -> None:
        """Bus mastering has been off since the claim, so whatever still runs cannot reach host memory."""
        try:
            self.loader.await_own_boot()
        except DeviceTimeout as error:
            if not self._flush_page.is_set():
                raise DeviceUnavailable(f"{error}; check its power cables, and power-cycle the machine") from None
            self._reset("its own firmware is stuck")
        if sign := ("WPR2 is up" if layout.wpr2(self.mmio) is not None else self.loader.sign_of_use()):
            self._reset(sign)
        elif self._flush_page.is_set():
            # Nothing runs, and nvidia leaves its page set too. So a card that cannot be reset is worth a try.
            self._reset("a flush page is set", needed=False)
        self.function.reclaim_abandoned_memory()

    def _reset(self, sign: str, *, needed: bool = True) -> None:
        self._begin("reset the card")
        try:
            self.function.reset()
        except DeviceUnavailable as error:
            if needed:
                raise DeviceUnavailable(f"{sign}, but {error}; power-cycle the machine") from None
            self.notes.append(f"{sign}, but {error}")
            return
        self.notes.append(f"the card was reset, because {sign}")
        self.loader.await_own_boot()
        if layout.wpr2(self.mmio) is not None:
            methods = f"{self.function.info.folder}/reset_method"
            raise DeviceUnavailable(f"WPR2 is up even after a reset; write `bus` to {methods}, or power-cycle")

    def _place_firmware(self) -> None:
        """All that can be wrong with the VBIOS, the fuses or host memory shows here, before any register is written."""
        mmio, function, firmware = self.mmio, self.function, self._firmware
        self._vram_bytes = layout.vram_bytes(mmio)
        self._flush_address, _ = self._memory.take(GSP_PAGE_BYTES)
        self._image = Radix3(function, firmware.gsp.image)
        interrupt = regs.PGSP_QUEUE_HEAD.at(0)
        self.rpc = Rpc(function, self._clock, notify=lambda: mmio.write(interrupt, 0), check=mmio.check_on_bus)
        self.libos = Libos(self._memory, self.rpc.arguments())
        meta = layout.describe_images(self._memory, firmware, self._image.root)
        self.loader.prepare(firmware, meta, self._vram_bytes, self.libos.address)
        self._app_version = firmware.bootloader.app_version
        del self._firmware  # It is large.

    def _allow_dma(self) -> None:
        self._in_use = True
        self.function.set_bus_master(True)

    def _introduce(self) -> None:
        system.introduce(self.rpc, self.function.info, self.model.config_mirror)

    def _describe(self) -> None:
        self.static_info = self.rpc.static_info()
        self._image.free()

    def _open_vram(self) -> None:
        self.vram = Vram(self.mmio, self.function, self._vram_bytes, self.model.mmu_version)
        self.memory = Memory(self.vram, usable_regions(self.static_info.fbRegionInfoParams))

    def _unload(self, stop_work: Callable[[], object]) -> None:
        for name, action in (
            ("stop the channels", stop_work),
            ("unload the GSP's firmware", self._suspend),
            *self.loader.unload(),
            ("check that WPR2 is down", self._await_no_wpr2),
            ("clear the flush page", lambda: self._flush_page.set(0)),
        ):
            self._begin(name)
            action()
        self._in_use = False

    def _suspend(self) -> None:
        self.mmio.check_on_bus()
        self.rpc.unload()
        self.loader.gsp.await_suspension()

    def _await_no_wpr2(self) -> None:
        self.mmio.wait(regs.PFB_PRI_MMU_WPR2_ADDR_HI, what="the end of WPR2", VAL=0)

    def _stop(self) -> bool:
        """Whether it is certain that the card will not touch our memory again. A reset turns off DMA first."""
        if self._in_use:
            with suppress(DeviceUnavailable):
                self.function.reset()
                self._in_use = False
        return not self._in_use

    def _release(self, stopped: bool, *, keep_mapped: bool) -> None:
        self._released = True
        if hasattr(self, "mmio"):
            with self.mmio.lock:  # Another thread may be writing page tables through the BAR.
                self.mmio.lost = self.mmio.lost or "the card was shut down"
        if hasattr(self, "libos"):
            del self.libos  # A report must not read its logs any more.
        self.function.release(stopped=stopped, keep_mapped=keep_mapped)

    def _mailboxes(self) -> str:
        """Empty before the card has run anything of ours, and once it is off the bus: those errors have a remedy."""
        with suppress(DeviceUnavailable):
            if self._in_use:
                self.mmio.check_on_bus()
                return ", ".join(self.loader.mailboxes())
        return ""
