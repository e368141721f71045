"""One card over bare PCIe."""

import os
from collections.abc import Callable
from dataclasses import replace

from baregpu.core.errors import DeviceFault, DeviceUnavailable, Error
from baregpu.core.units import GpuAddress
from baregpu.drivers.am.pci.engines import MAILBOX, READ_POINTER, HardwareRing
from baregpu.drivers.am.pci.family import FAMILIES
from baregpu.drivers.am.pci.firmware import Firmware
from baregpu.drivers.am.pci.gpu import Gpu
from baregpu.drivers.am.pci.models import MODELS
from baregpu.drivers.am.pci.report import report
from baregpu.drivers.am.transport import PRIVATE_APERTURE, SHARED_APERTURE, Card, Channel, Interrupt, Transport
from baregpu.hcq.bare_memory import BareMemoryTransport
from baregpu.hcq.queue import QueueKind
from baregpu.hcq.sensors import Sensors
from baregpu.host.clock import FIRST_PAUSE_SECONDS
from baregpu.host.interface import Host
from baregpu.host.pci.claim import claim
from baregpu.host.pci.sysfs import PciInfo, scan


class PciChannel(Channel):
    def __init__(self, transport: "PciTransport", ring: HardwareRing) -> None:
        self.ring = ring.commands
        # Nobody reads the mailbox. It makes the packets those that KFD's queues are known to run.
        self.interrupt = Interrupt(context=0, mailbox=GpuAddress(ring.words_address + MAILBOX))
        self._transport = transport
        self._ring = ring

    def publish(self, position: int) -> None:
        self._ring.publish(position)

    def fetched(self) -> int:
        return self._ring.word(READ_POINTER)

    def sleep(self, done: Callable[[], bool], seconds: float) -> bool:
        return self._transport.sleep(done, seconds)

    def faulted(self) -> bool:
        return self._transport.faulted()

    def stop(self) -> None:
        self._transport.recover()

    def start(self) -> None:
        """The recovery has loaded every ring again."""


class PciTransport(BareMemoryTransport[Channel], Transport):
    def __init__(self, host: Host, info: PciInfo) -> None:
        family = FAMILIES[MODELS[info.device].chip]()
        firmware = Firmware(host, info, family)  # a bad file is refused before the card is touched
        self._host = host
        self._owner = os.getpid()
        self._closed = False
        self._fault_report: list[str] = []
        self.gpu = gpu = Gpu(claim(host, info), host.clock, family, firmware)
        try:
            gpu.start()
        except BaseException as error:
            lines = report(gpu) if isinstance(error, Exception) else []
            gpu.function.release(stopped=False)
            if not isinstance(error, Error):
                error.add_note("\n".join(lines))
                raise
            failure = DeviceUnavailable(f"PCI {info.address} did not boot, at the step {gpu.steps[-1]!r}: {error}")
            failure.add_note("\n".join(lines))
            raise failure from error
        self.memory = gpu.memory
        self.flushes_peers = sum(card.device in MODELS for card in scan(host, info.vendor)) > 1
        shaders = gpu.discovery.shaders
        self.card = Card(
            family.generation,
            gpu.compute_units,
            shaders.gc_num_se,
            scratch_waves_per_cu=shaders.gc_max_scratch_slots_per_cu,
            shared_aperture=SHARED_APERTURE,
            private_aperture=PRIVATE_APERTURE,
            has_trap_handler=False,
        )

    def open_channel(self, kind: QueueKind, ring_bytes: int) -> Channel:
        return PciChannel(self, self.gpu.engines.open_ring(kind, ring_bytes))

    def poll_fault(self) -> DeviceFault | None:
        return self.gpu.engines.poll_fault()

    def faulted(self) -> bool:
        return self.gpu.mmio.lost is not None or self.gpu.engines.may_have_fault()

    def sleep(self, done: Callable[[], bool], seconds: float) -> bool:
        """True if a fault cut it short. All queues share one interrupt."""
        function, clock = self.gpu.function, self._host.clock
        deadline = clock.now() + seconds
        pause = seconds if self.gpu.interrupts.signalled else FIRST_PAUSE_SECONDS
        while not done():
            seen = function.interrupt_count
            try:
                if self.poll_fault():
                    return True
            except DeviceUnavailable:
                return True  # the device asks again, and then gives up
            if done() or (left := deadline - clock.now()) <= 0:
                break
            function.wait_for_interrupt(seen, min(left, pause))
            pause = min(2 * pause, seconds)
        return False

    def recover(self) -> None:
        gpu = self.gpu
        with gpu.mmio.lock:
            if not gpu.engines.need_recovery():
                return
            self._fault_report = report(gpu)  # the reset wipes the evidence
            try:
                gpu.engines.recover()
            except BaseException as error:
                gpu.function.set_bus_master(False)
                self._closed = True  # with no mark, so that the next process resets the whole card
                if isinstance(error, Error) and not gpu.mmio.lost:
                    raise DeviceUnavailable(f"the card did not recover: {error}; restart the process") from error
                raise

    def sensors(self) -> Sensors:
        total = self.gpu.chip.vram.size
        used = total - self.free_bytes(host=False)
        return replace(self.gpu.smu.sensors(), memory_used_bytes=used, memory_total_bytes=total)

    def report(self) -> list[str]:
        if not self._fault_report:
            return report(self.gpu)
        return ["Before the last recovery:", *self._fault_report, "Now:", *report(self.gpu)]

    def close(self) -> None:
        """Stop the card, then let go of it and of its host memory. A forked child leaves it to the parent."""
        if os.getpid() != self._owner:
            return
        gpu, stopped = self.gpu, False
        with gpu.mmio.lock:
            try:
                if not self._closed:
                    self._closed = True
                    gpu.shut_down()
                    stopped = True
            except Error as error:
                gpu.mmio.note(f"the shutdown failed, so the next process will reset the card: {error}")
            finally:
                gpu.mmio.lost = gpu.mmio.lost or "the card was shut down"
                gpu.function.release(stopped=stopped, keep_mapped=True)
