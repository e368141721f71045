"""A card's life: boot, warm start, shutdown (amdgpu_device_ip_init gives the order)."""

from collections.abc import Callable

from baregpu.core.errors import DeviceUnavailable, Error
from baregpu.drivers.am.pci import discovery, gating
from baregpu.drivers.am.pci.chip import Chip
from baregpu.drivers.am.pci.engines import Engines
from baregpu.drivers.am.pci.family import Family
from baregpu.drivers.am.pci.firmware import Firmware
from baregpu.drivers.am.pci.gfx import GFX
from baregpu.drivers.am.pci.handover import Handover
from baregpu.drivers.am.pci.hubs import GfxHub, MmHub
from baregpu.drivers.am.pci.interrupts import InterruptRing
from baregpu.drivers.am.pci.memory import AddressSpace
from baregpu.drivers.am.pci.mmio import Mmio
from baregpu.drivers.am.pci.models import DOORBELL_BAR, MODELS, REGISTER_BAR, VRAM_BAR
from baregpu.drivers.am.pci.nbio import Nbio
from baregpu.drivers.am.pci.psp import Psp
from baregpu.drivers.am.pci.smu import Smu
from baregpu.drivers.am.pci.vram import GPU_PAGE_BYTES, Vram
from baregpu.hcq.ranges import Run
from baregpu.host.clock import Clock
from baregpu.host.pci.function import PciFunction

RETURN_SECONDS = 5.0
"""For a card to answer again after a reset."""


class Gpu:
    """Each attribute appears in the step that makes it."""

    def __init__(self, function: PciFunction, clock: Clock, family: Family, firmware: Firmware) -> None:
        self.function = function
        self.firmware = firmware
        self.model = MODELS[function.info.device]
        self.steps: list[str] = []
        """Those begun so far."""
        self._clock = clock
        self._family = family
        self._reservations: list[Run] = []

    def start(self) -> None:
        self._step("map the BARs", self._map_bars)
        self._step("discover the blocks", self._discover)
        if self.psp.secure_os_is_alive():
            if self._try_warm_start():
                return
            self._step("reset the card", self._reset)
        self._boot()

    def _boot(self) -> None:
        step, psp = self._step, self.psp
        self._prepare_memory()

        step("load the PSP's keys and drivers", psp.load_boot_components)
        step("start the secure OS", psp.start_secure_os)
        step("create the PSP ring", psp.create_ring)
        step("learn what VRAM the firmware keeps", lambda: self._reserve(psp.reservations()))
        step("load the table of contents", psp.load_table_of_contents)
        step("load the SMU firmware", psp.load_smu)
        step("set up trusted memory", psp.set_up_trusted_memory)
        step("load the graphics firmware", psp.load_graphics_firmware)
        step("start the RLC autoload", psp.start_autoload)

        step("connect to the SMU", self.smu.connect)
        step("enable the SMU's features", self.smu.enable_features)

        step("wait for the RLC autoload", self.gfx.wait_for_autoload)
        step("keep the graphics core powered", self.smu.keep_graphics_powered)
        step("point the processors at their firmware", self.gfx.point_at_firmware)
        step("enable the GFX hub", lambda: self.gfx_hub.enable(self.memory.tables.root, self._dummy_page))
        step("set the graphics constants", self.gfx.set_constants)
        step("route the doorbells", self.nbio.route_doorbells)
        step("start the RLC", self.gfx.start_rlc)
        step("start the MEC", self.gfx.start_mec)
        step("start the copy engines", self.engines.copy.start_engines)
        step("gate the memory paths' clocks", lambda: gating.gate_memory_paths(self.chip))
        self._finish()

    def _warm_start(self, reservations: list[Run]) -> None:
        """The firmware runs on. Only what names the last process's memory is set up again."""
        step = self._step
        self._prepare_memory()
        self._reserve(reservations)
        self.gfx.powered = True  # the mark was read from one of its registers
        step("enable the GFX hub", lambda: self.gfx_hub.enable(self.memory.tables.root, self._dummy_page))
        step("reset the engines", self.engines.reset)
        self._finish()

    def _prepare_memory(self) -> None:
        step = self._step
        step("set up the bus interface", self.nbio.set_up)
        step("open the doorbells", self.nbio.open_doorbells)
        step("make the page tables", self._make_address_space)
        step("enable the MM hub", lambda: self.mm_hub.enable(self.memory.tables.root, self._dummy_page))
        step("enable the interrupt ring", self._enable_interrupts)
        step("allow DMA", lambda: self.function.set_bus_master(True))

    def _finish(self) -> None:
        self._step("test the rings", self.engines.test)
        self._step("raise the clocks", self.smu.raise_clocks)
        self._step("gate the graphics clocks", lambda: gating.gate_graphics(self.chip, self.gfx))
        self.compute_units = self.gfx.count_compute_units()
        # Not sooner: only now is it certain that no queue of a killed process is left.
        self.function.reclaim_abandoned_memory()

    def shut_down(self) -> None:
        """Stop all work, and leave the card ready for a warm start."""
        self._step("stop the engines", self.engines.stop)
        self._step("release the clocks", self.smu.release_clocks)
        self._step("disable the interrupt ring", self.interrupts.disable)
        self._step("leave the mark", lambda: self._handover.leave(self._reservations))

    def _step(self, name: str, action: Callable[[], object]) -> None:
        self.steps.append(name)
        if hasattr(self, "mmio"):
            self.mmio.note(f"step: {name}")
        action()

    def _map_bars(self) -> None:
        function = self.function
        function.resize_bar(VRAM_BAR)  # as amdgpu does; the driver also works through 256 MiB
        self.mmio = Mmio(function.map_registers(REGISTER_BAR), self._clock, function.info.address)
        self._doorbells = function.map_registers(DOORBELL_BAR)
        self.window = function.map_memory(VRAM_BAR)

    def _discover(self) -> None:
        vram = Vram(self.mmio, self.window, discovery.wait_for_vram(self.mmio))
        self.discovery = discovery.discover(vram)
        discovery.check_versions(self.discovery, self.model)
        self.chip = chip = Chip(self._family, self.mmio, vram, self.discovery)
        self.nbio = Nbio(chip)
        self.psp = Psp(chip, self.firmware)
        self.smu = Smu(chip)
        self.interrupts = InterruptRing(chip)
        self.gfx = GFX[self.model.chip](chip, self.firmware.entry_points)
        self.mm_hub, self.gfx_hub = MmHub(chip), GfxHub(chip)
        self._handover = Handover(chip, self.firmware.checksum())

    def _try_warm_start(self) -> bool:
        reservations = self._handover.take()
        if reservations is None:
            return False
        try:
            self._warm_start(reservations)
        except Error as error:
            self.mmio.check_on_bus()
            self.chip.notes.append(f"the warm start failed at {self.steps[-1]!r}: {error}")
            return False
        return True

    def _reset(self) -> None:
        """amdgpu_device_mode1_reset. Like amdgpu, go on without it if the boot before never got as far as the SMU."""
        if not self.smu.can_reset():
            return
        config = self.function.config
        self.function.set_bus_master(False)
        saved = config.save()
        self.smu.reset_card()
        self.gfx.powered = self.mm_hub.enabled = self.gfx_hub.enabled = False
        self._clock.wait_until(config.responds, seconds=RETURN_SECONDS, what="the card's return to the bus")
        config.restore(saved)
        discovery.wait_for_vram(self.mmio)
        self.psp.wait_for_boot_loader()
        if self.psp.secure_os_is_alive():
            raise DeviceUnavailable("the card ignored a mode-1 reset; power-cycle the machine")

    def _make_address_space(self) -> None:
        self.chip.locate_vram()
        self._dummy_page = self.function.allocate_dma(GPU_PAGE_BYTES).address()
        self.memory = AddressSpace(self.chip, self.function, (self.gfx_hub, self.mm_hub), self.window)
        self.engines = Engines(self.chip, self.gfx, self.gfx_hub, self.interrupts, self.memory, self._doorbells)

    def _enable_interrupts(self) -> None:
        self.nbio.prepare_interrupts(self._dummy_page)
        self.interrupts.enable(self.function.enable_interrupts())

    def _reserve(self, reservations: list[Run]) -> None:
        self._reservations = reservations
        self.memory.keep_out_of(reservations)
