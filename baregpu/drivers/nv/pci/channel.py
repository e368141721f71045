"""A bare card's channels: the ioctl transport's objects, and what the kernel does for those (kernel_channel.c)."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from baregpu.autogen import nv_regs as regs
from baregpu.autogen import nv_rm
from baregpu.core.chips import SM_120
from baregpu.core.errors import DeviceFault, DeviceUnavailable
from baregpu.core.registers import WORD_BYTES
from baregpu.drivers.nv.pci import context
from baregpu.drivers.nv.pci.fifo import ChannelMemory, Fifo
from baregpu.drivers.nv.pci.rpc import Rpc
from baregpu.drivers.nv.rm import groups
from baregpu.drivers.nv.rm.groups import GP_GET, GP_PUT, GRAPHICS
from baregpu.drivers.nv.rm.interface import Handle, RmError
from baregpu.drivers.nv.transport import GPFIFO_ENTRY_BYTES, Channel
from baregpu.hcq.ranges import Run
from baregpu.host.clock import Clock
from baregpu.host.memory import Registers
from baregpu.native.fence import memory_fence
from baregpu.native.loader import view_of

FIRST_PAUSE_SECONDS = 100e-6
LONGEST_PAUSE_SECONDS = 1e-3
PAUSE_GROWTH = 1.25


@dataclass(frozen=True)
class Services:
    """What all the channels of a card use."""

    fifo: Fifo
    rpc: Rpc
    clock: Clock
    usermode: Registers
    """The page with the doorbell."""
    abandon: Callable[[str], None]
    """Stops the whole card."""


class PciChannel(Channel):
    """Its memory outlasts `stop`, so that a recovery needs none."""

    def __init__(self, services: Services, engine: int, ring_bytes: int) -> None:
        self._services = services
        self._engine = engine
        self._group: Handle | None = None
        self._id: int | None = None
        fifo, memory = services.fifo, services.fifo.memory
        with contextlib.ExitStack() as undo:
            gpfifo = memory.allocate(ring_bytes, host=True)
            undo.callback(memory.free, gpfifo)
            assert gpfifo.cpu_address is not None
            self.ring = view_of(gpfifo.cpu_address, ring_bytes)
            self._gpfifo = Run(gpfifo.address, ring_bytes)
            self._own = ChannelMemory(fifo.gpu, memory, undo)
            self._userd = memory.vram.view(*self._own.userd).cast("I")
            buffers = fifo.contexts.allocate(context.PRIVATE if engine == GRAPHICS else (), undo)
            self._buffers = [fifo.contexts.map(buffer, undo) for buffer in buffers]
            self._open()
            undo.pop_all()

    def publish(self, position: int) -> None:
        memory_fence()
        self._userd[GP_PUT // WORD_BYTES] = position % len(self.ring) // GPFIFO_ENTRY_BYTES
        # The doorbell is in another BAR, and could overtake (kbusFlushPcieForBar0Doorbell_GH100).
        self._services.fifo.memory.vram.flush()
        self._services.usermode.write32(nv_rm.NVC361_NOTIFY_CHANNEL_PENDING, self._token)

    def sleep(self, done: Callable[[], bool], seconds: float) -> None:
        """It polls, since without VFIO there are no interrupts."""
        rpc, clock = self._services.rpc, self._services.clock
        end, pause = clock.now() + seconds, FIRST_PAUSE_SECONDS
        with contextlib.suppress(DeviceUnavailable):  # the device asks again, and then gives up
            while not done() and self._id not in rpc.events.errors and (left := end - clock.now()) > 0:
                clock.sleep(min(pause, left))
                pause = min(PAUSE_GROWTH * pause, LONGEST_PAUSE_SECONDS)
                rpc.watch()

    def start(self) -> None:
        vram, own = self._services.fifo.memory.vram, self._own
        for run in (own.instance, own.userd, *own.methods, *(buffer.run for buffer in self._buffers)):
            vram.clear(run)
        vram.flush()
        self._open()

    def stop(self) -> None:
        """First off its engine, by a reset of that if it does not yield, as nvidia-uvm does (nvGpuOpsStopChannel)."""
        fifo = self._services.fifo
        if self._group is not None and self._id is not None:
            try:
                with contextlib.suppress(RmError):  # It may have failed already, and to free it is what counts.
                    fifo.gpu.rm.control(self._channel, "NVA06F_CTRL_CMD_STOP_CHANNEL", bImmediate=1)
                fifo.gpu.rm.free(fifo.gpu.device, self._group)
            except DeviceUnavailable as error:
                self._services.abandon(f"a channel could not be stopped: {error}")
                raise DeviceUnavailable(f"a channel cannot be stopped ({error}); restart the process") from None
            self._services.rpc.events.errors.pop(self._id, None)
            fifo.return_id(self._id)
            self._group = self._id = None

    def fault(self) -> DeviceFault | None:
        error = None if self._id is None else self._services.rpc.events.errors.get(self._id)
        if error is None:
            return None
        return groups.channel_fault(error.xid, error.address if error.xid == groups.MEMORY_FAULT else None)

    def describe(self) -> str:
        if self._group is None:
            return f"a channel on engine {self._engine}: stopped"
        pointers = f"GP_GET {self._userd[GP_GET // WORD_BYTES]}, GP_PUT {self._userd[GP_PUT // WORD_BYTES]}"
        return f"channel {self._token:#x} on engine {self._engine}: {pointers}, {self.fault() or 'no error'}"

    def _open(self) -> None:
        fifo, gpu = self._services.fifo, self._services.fifo.gpu
        with contextlib.ExitStack() as undo:
            number = fifo.take_id()
            undo.callback(fifo.return_id, number)
            self._services.rpc.events.errors.pop(number, None)
            parameters = self._own.parameters(number, self._engine, self._gpfifo)
            group = groups.open_group(gpu, fifo.space, self._engine, undo)
            self._own.promote_methods(group)
            channel = groups.add_channel(gpu, fifo.space, group, parameters)
            # In two steps, as RM and then nvidia-uvm do it (kgrobjPromoteContext, nvGpuOpsBindChannelResources).
            if self._buffers:
                fifo.contexts.promote(channel, self._buffers, physical=True)
            groups.add_engines(gpu, channel, self._engine)
            if self._buffers:
                fifo.contexts.promote(channel, self._buffers + fifo.shared_buffers, virtual=True)
            groups.schedule(gpu, group)
            # The kernel half makes the token (kernel_fifo_ga100.c, kernel_fifo_gb202.c).
            self._token = regs.VIRTUAL_FUNCTION_DOORBELL.encode(
                VECTOR=number,
                RUNLIST_ID=gpu.runlists[self._engine],
                RUNLIST_DOORBELL=int(gpu.card.generation.chip is SM_120),
            )
            self._group, self._channel, self._id = group, channel, number
            undo.pop_all()
