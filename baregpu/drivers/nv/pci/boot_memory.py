"""Host memory that the card reads while it boots, and the logs that it writes (nova-core's gsp.rs, firmware/gsp.rs)."""

import struct

import numpy as np

from baregpu.autogen import nv_gsp as gsp
from baregpu.core.units import KIB, MIB, align_up
from baregpu.host.pci.contiguous import contiguous_dma
from baregpu.host.pci.dma import DmaMemory
from baregpu.host.pci.function import PciFunction

GSP_PAGE_BYTES = 4 * KIB
CHUNK_BYTES = MIB
"""Holds all small things of one boot."""
LOG_NAMES = ("LOGINIT", "LOGINTR", "LOGRM")
LOG_BYTES = 64 * KIB
WORD = struct.Struct("<Q")


class BootMemory:
    """Small things, each contiguous and on pages of its own. They stay until the card is released."""

    def __init__(self, function: PciFunction) -> None:
        self._function = function
        self._address = 0
        self._room = memoryview(b"")

    def take(self, size: int) -> tuple[int, memoryview]:
        """Zeroed: the card's address, and the CPU's view."""
        size = align_up(size, GSP_PAGE_BYTES)
        if size > len(self._room):
            chunk = contiguous_dma(self._function, max(size, CHUNK_BYTES))
            self._address, self._room = chunk.address(), chunk.mapping.view()
        taken = self._address, self._room[:size]
        self._address, self._room = self._address + size, self._room[size:]
        return taken

    def put(self, content: bytes | memoryview) -> int:
        address, view = self.take(len(content))
        view[: len(content)] = content
        return address


class Radix3:
    """The GSP's image, on scattered pages, behind three levels of tables whose root is one page with one entry."""

    def __init__(self, function: PciFunction, image: memoryview) -> None:
        self._memories: list[DmaMemory] = []
        content = image
        for _ in range(4):
            memory = function.allocate_dma(len(content))
            self._memories.append(memory)
            memory.mapping.view()[: len(content)] = content
            pages = np.fromiter(memory.pages(GSP_PAGE_BYTES), "<u8")[: -(-len(content) // GSP_PAGE_BYTES)]
            content = memoryview(pages.tobytes())
        self.root = self._memories[-1].address()

    def free(self) -> None:
        """Once the GSP runs, from its copy in VRAM."""
        for memory in self._memories:
            memory.free()


class Libos:
    """The arguments of the GSP's operating system: a list of named regions (r535_gsp_libos_init)."""

    def __init__(self, memory: BootMemory, queues: gsp.MESSAGE_QUEUE_INIT_ARGUMENTS) -> None:
        self._logs: dict[str, memoryview] = {}
        regions = []
        for name in LOG_NAMES:
            address, log = memory.take(LOG_BYTES)
            # A log starts with its write position, and then the addresses of its own pages.
            for index, page in enumerate(range(address, address + LOG_BYTES, GSP_PAGE_BYTES), start=1):
                WORD.pack_into(log, index * WORD.size, page)
            self._logs[name] = log
            regions.append(_region(name, address, LOG_BYTES))
        arguments = gsp.GSP_ARGUMENTS_CACHED(messageQueueInitArguments=queues, bDmemStack=1)
        regions.append(_region("RMARGS", memory.put(bytes(arguments)), GSP_PAGE_BYTES))
        self.address = memory.put(b"".join(regions))

    def report(self) -> list[str]:
        """Only NVIDIA can decode the logs, but their lengths show how far the firmware got."""
        return [f"{name}: {WORD.unpack_from(log)[0]} words written" for name, log in self._logs.items()]


def _region(name: str, address: int, size: int) -> bytes:
    region = gsp.LibosMemoryRegionInitArgument(
        id8=int.from_bytes(name.encode(), "big"),
        pa=address,
        size=size,
        kind=gsp.LIBOS_MEMORY_REGION_CONTIGUOUS,
        loc=gsp.LIBOS_MEMORY_REGION_LOC_SYSMEM,
    )
    return bytes(region)
