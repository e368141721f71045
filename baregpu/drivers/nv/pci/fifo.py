"""What comes before the first channel: the golden context and our address space (nouveau's r535/gr.c and vmm.c)."""

import contextlib
import itertools
import threading
from typing import Any

from baregpu.autogen import nv_gsp_rm as names
from baregpu.autogen import nv_rpc
from baregpu.drivers.nv.pci import context
from baregpu.drivers.nv.pci.context import ContextBuffer, Contexts
from baregpu.drivers.nv.pci.memory import Memory
from baregpu.drivers.nv.pci.page_tables import SERVER_RANGE, Tables
from baregpu.drivers.nv.pci.queries import FirmwareGpu
from baregpu.drivers.nv.rm.groups import GRAPHICS
from baregpu.drivers.nv.rm.interface import Handle
from baregpu.drivers.nv.transport import GPFIFO_ENTRY_BYTES
from baregpu.hcq.ranges import Run

INSTANCE_BYTES = 0x1000
RAMFC_BYTES = 0x200
"""The part of the instance block that holds the channel's state."""
USERD_BYTES = 0x200
USERDS_PER_PAGE = 8
RUN_QUEUES = 2
"""Of a group (kfifoGetNumRunqueues). Our channels use the first."""
UNCACHED = 1
"""NV_MEMORY_UNCACHED"""
DIRECTORY_IN_VRAM = 1
"""GMMU_APERTURE_VIDEO"""
GOLDEN_CHANNEL = 1
"""The firmware keeps 0 for itself (r570/fifo.c)."""
GOLDEN_RING_BYTES = 0x1000
CHANNEL_IDS = range(GOLDEN_CHANNEL + 1, 128)


class ChannelMemory:
    """What the hardware keeps of one channel, in VRAM. The kernel half of RM allocates it (kernel_channel.c)."""

    def __init__(self, gpu: FirmwareGpu, memory: Memory, undo: contextlib.ExitStack) -> None:
        def take(size: int, visible: bool = False) -> Run:
            run = memory.contiguous(size, visible=visible)
            undo.callback(memory.release, run)
            return run

        self._gpu = gpu
        self.instance = take(INSTANCE_BYTES)
        self.userd = take(USERD_BYTES, visible=True)
        self.methods = [take(gpu.method_buffer_bytes) for _ in range(RUN_QUEUES)]
        """Where a copy engine keeps its methods when it faults."""

    def promote_methods(self, group: Handle) -> None:
        """As the kernel half does for each group that a client makes (kernel_channel_group_api.c)."""
        size, name = self._gpu.method_buffer_bytes, "NVA06C_CTRL_CMD_INTERNAL_PROMOTE_FAULT_METHOD_BUFFERS"
        buffers = tuple(
            nv_rpc.NV2080_CTRL_INTERNAL_MEMDESC_INFO(
                base=run.address, size=size, alignment=1, addressSpace=nv_rpc.ADDR_FBMEM, cpuCacheAttrib=UNCACHED
            )
            for run in self.methods
        )
        self._gpu.rm.control(group, name, methodBufferMemdesc=buffers, numValidEntries=len(buffers))

    def parameters(self, number: int, engine: int, ring: Run, *, privileged: bool = False) -> Any:
        """The place of a USERD among all is how the firmware is told the channel's id."""
        abi = self._gpu.rm.abi

        def in_vram(run: Run, size: int) -> Any:
            kind = dict(abi.NV_CHANNEL_ALLOC_PARAMS._fields_)["instanceMem"]
            return kind(base=run.address, size=size, addressSpace=nv_rpc.ADDR_FBMEM, cacheAttrib=UNCACHED)

        page, index = divmod(number, USERDS_PER_PAGE)
        return abi.NV_CHANNEL_ALLOC_PARAMS(
            gpFifoOffset=ring.address,
            gpFifoEntries=ring.size // GPFIFO_ENTRY_BYTES,
            engineType=engine,
            flags=abi.NVOS04_FLAGS.encode(
                PRIVILEGED_CHANNEL=int(privileged),
                CHANNEL_USERD_INDEX_VALUE=index,
                CHANNEL_USERD_INDEX_PAGE_VALUE=page,
                CHANNEL_USERD_INDEX_PAGE_FIXED="TRUE",
            ),
            internalFlags=names.NV_KERNELCHANNEL_ALLOC_INTERNALFLAGS.encode(
                PRIVILEGE="ADMIN" if privileged else "USER",
                ERROR_NOTIFIER_TYPE=names.ERROR_NOTIFIER_TYPE_NONE,
                ECC_ERROR_NOTIFIER_TYPE=names.ERROR_NOTIFIER_TYPE_NONE,
            ),
            instanceMem=in_vram(self.instance, INSTANCE_BYTES),
            ramfcMem=in_vram(self.instance, RAMFC_BYTES),
            userdMem=in_vram(self.userd, USERD_BYTES),
            mthdbufMem=in_vram(self.methods[0], self._gpu.method_buffer_bytes),
        )


class Fifo:
    """What all channels share. Its memory lasts until the firmware is unloaded."""

    def __init__(self, gpu: FirmwareGpu, memory: Memory) -> None:
        self.gpu = gpu
        self.memory = memory
        self.contexts = Contexts(gpu, memory)
        self._lock = threading.Lock()
        self._ids = itertools.cycle(CHANNEL_IDS)
        self._ids_in_use: set[int] = set()
        kept = contextlib.ExitStack()
        golden = self.contexts.allocate(context.GOLDEN, kept)
        self._make_golden_context(golden)
        self.space = self._open_address_space()
        self.shared_buffers = [self.contexts.map(buffer, kept) for buffer in golden if buffer.kind in context.SHARED]

    def take_id(self) -> int:
        """In turn, so that a late report on one channel is not taken for its successor's."""
        with self._lock:
            number = next(number for number in self._ids if number not in self._ids_in_use)
            self._ids_in_use.add(number)
            return number

    def return_id(self, number: int) -> None:
        self._ids_in_use.discard(number)

    def close(self) -> None:
        """Once its channels have stopped. The firmware is left with no object of ours."""
        rm = self.gpu.rm
        rm.control(self.gpu.device, "NV0080_CTRL_CMD_DMA_UNSET_PAGE_DIRECTORY", hVASpace=self.space)
        rm.free(self.gpu.device, self.space)
        rm.free(rm.client, rm.client)

    def _make_golden_context(self, buffers: list[ContextBuffer]) -> None:
        """The first compute object makes the firmware run the engine's initialisation, and keep the result.

        A failure ends the boot, so nothing is undone then: the firmware may still be using it.
        """
        gpu, rm, undo = self.gpu, self.gpu.rm, contextlib.ExitStack()
        tables = self.memory.new_tables()
        undo.callback(tables.destroy)
        space = self._open_shared_space(tables)
        parameters = ChannelMemory(gpu, self.memory, undo).parameters(
            GOLDEN_CHANNEL, GRAPHICS, Run(0, GOLDEN_RING_BYTES), privileged=True
        )
        parameters.hVASpace = space
        channel = rm.alloc(gpu.device, gpu.card.generation.channel_class, parameters)
        # A privileged channel uses the unrestricted map.
        mapped = [
            each if each.kind is context.ACCESS_MAP else self.contexts.map(each, undo, tables) for each in buffers
        ]
        self.contexts.promote(channel, mapped, physical=True, virtual=True)
        rm.free(channel, rm.alloc(channel, gpu.card.generation.compute_class))
        rm.free(gpu.device, channel)
        rm.free(gpu.device, space)
        undo.close()

    def _open_shared_space(self, tables: Tables) -> Handle:
        """One in which the firmware has a range for itself, under our directories."""
        rm, abi = self.gpu.rm, self.gpu.rm.abi
        space = rm.alloc(self.gpu.device, abi.FERMI_VASPACE_A, abi.NV_VASPACE_ALLOCATION_PARAMETERS())
        level = names.NV90F1_CTRL_VASPACE_COPY_SERVER_RESERVED_PDES_PARAMS_levels
        levels = tuple(
            level(physAddress=address, size=size, aperture=DIRECTORY_IN_VRAM, pageShift=shift)
            for address, size, shift in tables.server_levels()
        )
        rm.control(
            space,
            "NV90F1_CTRL_CMD_VASPACE_COPY_SERVER_RESERVED_PDES",
            pageSize=SERVER_RANGE.size,
            virtAddrLo=SERVER_RANGE.address,
            virtAddrHi=SERVER_RANGE.end - 1,
            numLevelsToCopy=len(levels),
            levels=levels,
        )
        return space

    def _open_address_space(self) -> Handle:
        """Only we write its tables. Without ENABLE_PAGE_FAULTING a fault ends the channel instead of waiting for us."""
        rm, abi, tables = self.gpu.rm, self.gpu.rm.abi, self.memory.tables
        parameters = abi.NV_VASPACE_ALLOCATION_PARAMETERS(flags=abi.NV_VASPACE_ALLOCATION_FLAGS_IS_EXTERNALLY_OWNED)
        space = rm.alloc(self.gpu.device, abi.FERMI_VASPACE_A, parameters)
        rm.control(
            self.gpu.device,
            "NV0080_CTRL_CMD_DMA_SET_PAGE_DIRECTORY",
            physAddress=tables.root,
            numEntries=tables.root_entries,
            flags=names.NV0080_CTRL_DMA_SET_PAGE_DIRECTORY_FLAGS.encode(APERTURE="VIDMEM"),
            hVASpace=space,
        )
        return space
