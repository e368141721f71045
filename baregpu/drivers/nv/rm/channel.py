"""Channels through the kernel driver."""

import contextlib
import ctypes
from collections.abc import Callable
from dataclasses import dataclass

from baregpu.autogen import nv_rm
from baregpu.core.errors import DeviceFault, DeviceUnavailable
from baregpu.drivers.nv.rm import groups
from baregpu.drivers.nv.rm.address_space import AddressSpace
from baregpu.drivers.nv.rm.gpu import Gpu
from baregpu.drivers.nv.rm.groups import GP_GET, GP_PUT
from baregpu.drivers.nv.rm.interface import Handle
from baregpu.drivers.nv.rm.interrupts import Interrupts
from baregpu.drivers.nv.rm.memory import Memory
from baregpu.drivers.nv.transport import GPFIFO_ENTRY_BYTES, Channel
from baregpu.host.memory import Registers
from baregpu.native.fence import write_combining_fence


@dataclass(frozen=True)
class Services:
    """What all the channels of a card use."""

    gpu: Gpu
    space: AddressSpace
    memory: Memory
    interrupts: Interrupts
    usermode: Registers


class RmChannel(Channel):
    def __init__(self, services: Services, engine: int, ring_bytes: int) -> None:
        self._services = services
        self._engine = engine
        self._group: Handle | None = None
        self._flush = write_combining_fence()  # The kernel driver maps BAR1 write-combined.
        memory = services.memory
        with contextlib.ExitStack() as undo:
            self._gpfifo = memory.allocate(ring_bytes, host=True)
            undo.callback(memory.free, self._gpfifo)
            assert self._gpfifo.mapping is not None
            self.ring = self._gpfifo.mapping.view()[:ring_bytes]
            # In VRAM, as libcuda has it: before Hopper, its physical address has only 40 bits.
            self._userd_memory, userd = memory.page(undo, host=False)
            self._userd = Registers(userd)
            self._error_memory, errors = memory.page(undo, host=True)
            self._error = nv_rm.NvNotification.from_address(errors.address)
            self.start()
            undo.pop_all()

    def publish(self, position: int) -> None:
        self._userd.write32(GP_PUT, position % len(self.ring) // GPFIFO_ENTRY_BYTES)
        self._flush()
        self._services.usermode.write32(nv_rm.NVC361_NOTIFY_CHANNEL_PENDING, self._token)
        self._flush()

    def sleep(self, done: Callable[[], bool], seconds: float) -> None:
        self._services.interrupts.sleep(lambda: done() or bool(self._error.status), seconds)

    def start(self) -> None:
        gpu, space = self._services.gpu, self._services.space
        self._clear_error()
        for offset in (GP_GET, GP_PUT):
            self._userd.write32(offset, 0)
        parameters = gpu.rm.abi.NV_CHANNEL_ALLOC_PARAMS(
            hObjectError=self._error_memory,
            gpFifoOffset=self._gpfifo.address,
            gpFifoEntries=len(self.ring) // GPFIFO_ENTRY_BYTES,
            hUserdMemory=(self._userd_memory,),
            engineType=self._engine,
        )
        with contextlib.ExitStack() as undo:
            group = groups.open_group(gpu, space.handle, self._engine, undo)
            self._channel = groups.add_channel(gpu, space.handle, group, parameters)
            groups.add_engines(gpu, self._channel, self._engine)
            space.register(self._channel)
            undo.callback(space.unregister, self._channel)
            groups.schedule(gpu, group)
            self._token = gpu.rm.control(self._channel, "NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN").workSubmitToken
            self._group = group
            undo.pop_all()

    def stop(self) -> None:
        gpu = self._services.gpu
        if self._group is not None:
            try:
                self._services.space.unregister(self._channel)
                gpu.rm.free(gpu.device, self._group)
            except DeviceUnavailable as error:
                raise DeviceUnavailable(f"a channel cannot be stopped ({error}); restart the process") from None
            self._group = None
        self._clear_error()

    def fault(self) -> DeviceFault | None:
        """RM writes the error notifier when it has shut a failed channel down (rc/kernel_rc_notification.c)."""
        if not self._error.status:
            return None
        xid = self._error.info32
        return groups.channel_fault(xid, self._fault_address() if xid == groups.MEMORY_FAULT else None)

    def _fault_address(self) -> int | None:
        with contextlib.suppress(DeviceUnavailable):  # gVisor does not pass this call on
            found = self._services.gpu.rm.control(self._channel, "NV906F_CTRL_CMD_GET_MMU_FAULT_INFO")
            return int(found.addrHi << 32 | found.addrLo)
        return None

    def describe(self) -> str:
        if self._group is None:
            return f"a channel on engine {self._engine}: stopped"
        pointers = f"GP_GET {self._userd.read32(GP_GET)}, GP_PUT {self._userd.read32(GP_PUT)}"
        return f"channel {self._token:#x} on engine {self._engine}: {pointers}, {self.fault() or 'no error'}"

    def _clear_error(self) -> None:
        ctypes.memset(ctypes.addressof(self._error), 0, ctypes.sizeof(self._error))
