"""An Adreno behind KGSL as an HCQ device."""

import weakref
from contextlib import AbstractContextManager

from baregpu.core import settings
from baregpu.core.chips import Chip
from baregpu.core.errors import DeviceFault, DeviceUnavailable, Error
from baregpu.drivers.qcom import movers, pm4, state, sysfs, trace
from baregpu.drivers.qcom.faults import PageFaults
from baregpu.drivers.qcom.feeder import Feeder
from baregpu.drivers.qcom.file import KgslFile
from baregpu.drivers.qcom.kernel import QcomKernel, read_kernel
from baregpu.drivers.qcom.memory import MAX_BUFFER_BYTES, Memory
from baregpu.drivers.qcom.private_memory import PrivatePool
from baregpu.drivers.qcom.queue import MAX_SUSPECTS, QcomQueue
from baregpu.hcq import silent_faults
from baregpu.hcq.allocator import Region, Window
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device
from baregpu.hcq.queue import Queue, QueueKind
from baregpu.hcq.signal import Word
from baregpu.host.interface import Host
from baregpu.host.memory import Mapping


class QcomDevice(Device):
    ticks_per_second = pm4.TICKS_PER_SECOND
    restarts_together = True
    max_buffer_bytes = MAX_BUFFER_BYTES

    def __init__(self, host: Host, name: str, chip: Chip) -> None:
        super().__init__(host, name, chip)
        self.page_faults = PageFaults(host, name)
        self.file = KgslFile(host)
        try:
            if problem := sysfs.other_generation(self.file.chip_name()):
                raise DeviceUnavailable(f"{name} cannot be used: {problem}")
            self._start()
        except Error:
            self.file.close()
            raise
        silent_faults.devices.append(weakref.ref(self))

    def _start(self) -> None:
        self.memory = Memory(self.host, self.file)
        self._private = PrivatePool(self)
        self._scrap = Word(self, "flush marker")
        self._border = self.alloc(state.BORDER_COLOUR_BYTES, host=True, name="border colour")
        self._border.write(bytes(state.BORDER_COLOUR_BYTES))
        self.barrier = state.barrier(self._scrap.address)
        packets = state.preamble(self._scrap.address, self._border.address)
        self._preamble = self.alloc(len(packets), host=True, name="preamble")
        self._preamble.write(packets)
        if settings.debugging("packets"):
            settings.log("packets", "\n    ".join([f"{self.name}, before each command:", *trace.lines(packets)]))
        # Now, since there may be no memory for them when a copy is needed to make room.
        self.copy_kernel = QcomKernel(self, movers.mover(copies=True), self._private)
        self.fill_kernel = QcomKernel(self, movers.mover(copies=False), self._private)
        self.feeder = Feeder(self, (self._preamble.address, len(packets)))

    def allocate_region(self, size: int, host: bool) -> Region:
        return self.memory.allocate(size, host)

    def free_region(self, region: Region) -> None:
        self.memory.free(region)

    def free_bytes(self, host: bool) -> int:
        return self.memory.free_bytes()

    def open_window(self, owner: Device, region: Region) -> Window:
        assert region.cpu_address is not None
        return self.memory.import_pages(Mapping(region.cpu_address, region.size))

    def cpu_access(self, buffer: Buffer, *, write: bool) -> AbstractContextManager[memoryview] | None:
        return super().cpu_access(buffer, write=write) or self.memory.cpu_access(buffer, write)

    def open_queue(self, kind: QueueKind, ring_bytes: int) -> Queue:
        queue = QcomQueue(self, kind, ring_bytes)
        self.feeder.queues.append(queue)
        return queue

    def load_kernel(self, image: bytes, name: str) -> QcomKernel:
        return QcomKernel(self, read_kernel(image, name, self.chip), self._private)

    def keep_clock_running(self, owner: object) -> None:
        self.feeder.keep_clock_running(owner)

    def let_clock_stop(self, owner: object) -> None:
        self.feeder.clock_users.discard(owner)

    # Faults.

    def silent_fault(self) -> Error | None:
        """In a forked child, the lock of the log may be held for good."""
        return self.page_faults.first if not self._forked and self.page_faults.poll() else None

    def poll_fault(self) -> DeviceFault | None:
        context = self.feeder.context
        failure = context.failure() if context else None
        self.page_faults.poll()
        if (address := self.page_faults.address) is None:
            return DeviceFault(failure) if failure else None
        message = f"page fault at {address:#x}"
        if not sysfs.halts_on_page_fault(self.host) and self.count_suspects() > MAX_SUSPECTS:
            remedy = f"echo {sysfs.HALT_ON_PAGE_FAULT} | sudo tee {sysfs.PAGE_FAULT_POLICY}"
            message += f" in one of {self.count_suspects()} kernels; `{remedy}` makes the GPU stop at it"
        return DeviceFault(message, address=address)

    def count_suspects(self) -> int:
        return len({name for queue in self.feeder.queues for name in queue.issued_kernels()})

    def report(self) -> list[str]:
        lines = [
            f"{queue.name} queue: {queue.submitted} submitted, {queue.timeline.load()} finished"
            + ", more held back" * queue.holds_work()
            for queue in self.feeder.queues
        ]
        try:
            if context := self.feeder.context:
                lines.append(f"context {context.id}: {context.issued} commands issued, {context.retired()} retired")
                lines.append(context.failure() or "KGSL has not reset it")
        except Error as error:
            lines.append(str(error))
        lines.append(f"I/O coherence: {self.memory.snoops}")
        settings_of_kgsl = ("gpu_model", "gpuclk", "ft_pagefault_policy", "preemption")
        return lines + [f"{name}: {self.host.optional_text(f'{sysfs.GPU}/{name}')}" for name in settings_of_kgsl]
