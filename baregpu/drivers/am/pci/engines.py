"""The compute and copy engines together: their rings, their test, and their recovery."""

from collections.abc import Mapping

from baregpu.core.errors import DeviceFault, DeviceTimeout, DeviceUnavailable, Error
from baregpu.drivers.am import pm4, sdma
from baregpu.drivers.am.pci.chip import Chip
from baregpu.drivers.am.pci.copy_engines import CopySlots
from baregpu.drivers.am.pci.gfx import Gfx
from baregpu.drivers.am.pci.hubs import GfxHub
from baregpu.drivers.am.pci.interrupts import InterruptRing
from baregpu.drivers.am.pci.mec import ComputeSlots
from baregpu.drivers.am.pci.memory import AddressSpace
from baregpu.drivers.am.pci.nbio import DOORBELL_BYTES
from baregpu.drivers.am.pci.queues import QueueSlots, RingPlace
from baregpu.drivers.am.pci.vram import GPU_PAGE_BYTES
from baregpu.hcq.queue import QueueKind
from baregpu.host.memory import Mapping as CpuMapping
from baregpu.host.memory import Registers

# Offsets in the page that follows a ring, each in a cache line of its own.
WRITE_POINTER = 0
READ_POINTER = 64
TEST_WORD = 128
MAILBOX = 192
TEST_VALUE = 0xDEADBEEF
TEST_SECONDS = 5.0


class HardwareRing:
    """A ring in host memory, and the slot that runs it."""

    def __init__(self, memory: AddressSpace, doorbells: Registers, size: int) -> None:
        self.region = region = memory.allocate(size + GPU_PAGE_BYTES, host=True)
        assert region.dma is not None
        view = region.dma.mapping.view()
        self.commands = view[:size]
        self.words = view[size:].cast("Q")
        self.words_address = region.address + size
        self._place = RingPlace(
            region.address, size, self.words_address + READ_POINTER, self.words_address + WRITE_POINTER
        )
        self._pointers = Registers(CpuMapping(region.dma.mapping.address, region.size))
        self._write_pointer = size + WRITE_POINTER
        self._doorbells = doorbells

    def load(self, slots: QueueSlots, slot: int) -> None:
        for offset in (WRITE_POINTER, READ_POINTER, TEST_WORD):
            self._pointers.write64(self._place.size + offset, 0)
        self._bytes_per_unit = slots.bytes_per_unit
        self._doorbell = slots.doorbell(slot) * DOORBELL_BYTES
        slots.load(slot, self._place)

    def word(self, offset: int) -> int:
        return self.words[offset // self.words.itemsize]

    def publish(self, position: int) -> None:
        units = position // self._bytes_per_unit
        self._pointers.write64(self._write_pointer, units)
        self._doorbells.write64(self._doorbell, units)


class Engines:
    def __init__(
        self, chip: Chip, gfx: Gfx, hub: GfxHub, interrupts: InterruptRing, memory: AddressSpace, doorbells: Registers
    ) -> None:
        self.compute = ComputeSlots(chip, gfx)
        self.copy = CopySlots(chip)
        self._chip = chip
        self._gfx = gfx
        self._hub = hub
        self._interrupts = interrupts
        self._memory = memory
        self._doorbells = doorbells
        self._slots: Mapping[QueueKind, QueueSlots] = {"compute": self.compute, "copy": self.copy}
        self._rings: Mapping[QueueKind, list[HardwareRing]] = {"compute": [], "copy": []}
        self._usable = {kind: list(range(slots.count)) for kind, slots in self._slots.items()}
        self._test_ring: HardwareRing | None = None
        self._fault: DeviceFault | None = None

    def open_ring(self, kind: QueueKind, size: int) -> HardwareRing:
        with self._chip.mmio.lock:
            usable, rings = self._usable[kind], self._rings[kind]
            if len(rings) == len(usable):
                raise Error(f"all {len(usable)} {kind} queues of the card are in use; share one of them")
            ring = HardwareRing(self._memory, self._doorbells, size)
            ring.load(self._slots[kind], usable[len(rings)])
            rings.append(ring)
            return ring

    def test(self) -> None:
        """Each pipe and engine should write a word to host memory (amdgpu_ring_test_helper). No ring may be loaded.

        Only the first of each kind must. Another that fails is left unused.
        """
        for kind, slots in self._slots.items():
            self._test_slot(kind, 0)
            # Real rings will reuse the tested slots. If that takes a reset on this card, `_passes` finds out.
            reusable = self._passes(kind, 0, "so its engine is reset between rings")
            for unit in range(1, slots.units):
                if unit in self._usable[kind] and not self._passes(kind, unit, "so that pipe or engine stays unused"):
                    self._usable[kind] = [slot for slot in self._usable[kind] if slot % slots.units != unit]
            if not reusable:
                self.reset()

    def poll_fault(self) -> DeviceFault | None:
        """The first one since the last reset. The hub knows more about a memory fault than its interrupt tells."""
        with self._chip.mmio.lock:
            reported = self._interrupts.drain()
            self._fault = self._fault or self._hub.fault() or reported
            return self._fault

    def may_have_fault(self) -> bool:
        return self._fault is not None or self._hub.may_have_fault()

    def stop(self) -> None:
        """Abandon all work. On return, no engine touches memory."""
        stopped = self.compute.stop_all()
        self.copy.reset_engines()
        if not stopped:
            self._gfx.reset_mec()
            self.compute.deactivate_all()
        self._gfx.wait_for_waves()

    def reset(self) -> None:
        """Start over with the firmware that is loaded."""
        self.stop()
        self._gfx.reset_mec()
        self._interrupts.drain()
        self._hub.clear_fault()
        self._hub.invalidate()
        self._fault = None
        self._gfx.start_mec()
        self.copy.start_engines()

    def need_recovery(self) -> bool:
        """False right after one, however many queues ask for it."""
        used = any(ring.word(WRITE_POINTER) for rings in self._rings.values() for ring in rings)
        return used or self.poll_fault() is not None

    def recover(self) -> None:
        """Run every ring again, empty."""
        self.reset()
        self.test()
        for kind, rings in self._rings.items():
            if len(rings) > len(self._usable[kind]):
                raise DeviceUnavailable(f"only {len(self._usable[kind])} of its {kind} queues still work")
            for slot, ring in zip(self._usable[kind], rings, strict=False):
                ring.load(self._slots[kind], slot)

    def report(self) -> list[str]:
        lines = self.copy.report_engines()
        for kind, slots in self._slots.items():
            for slot in sorted({*range(slots.units), *self._usable[kind][: len(self._rings[kind])]}):
                lines += slots.report(slot)
        return lines

    def _test_slot(self, kind: QueueKind, slot: int) -> None:
        ring = self._test_ring = self._test_ring or HardwareRing(self._memory, self._doorbells, GPU_PAGE_BYTES)
        write_word = pm4.write_word if kind == "compute" else sdma.Fences(self._chip.family.generation).write_word
        packet = write_word(ring.words_address + TEST_WORD, TEST_VALUE)

        def written() -> bool:
            if fault := self.poll_fault():
                raise DeviceUnavailable(f"the test of {kind} queue {slot} met {fault}")
            return ring.word(TEST_WORD) == TEST_VALUE

        ring.load(self._slots[kind], slot)
        ring.commands[: len(packet)] = packet
        ring.publish(len(packet))
        self._chip.clock.wait_until(written, seconds=TEST_SECONDS, what=f"the test of {kind} queue {slot}")
        try:
            self._slots[kind].unload(slot)
        except DeviceTimeout as error:
            self._chip.notes.append(f"{error}, so the engines were reset")
            self.reset()

    def _passes(self, kind: QueueKind, slot: int, otherwise: str) -> bool:
        """A test that may fail. The engines are then reset, and the report tells."""
        try:
            self._test_slot(kind, slot)
        except (DeviceTimeout, DeviceUnavailable) as error:
            self._chip.mmio.check_on_bus()
            self._chip.notes += [f"{error}, {otherwise}", *self._slots[kind].report(slot)]
            self.reset()
            return False
        return True
