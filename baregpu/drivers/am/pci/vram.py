"""The CPU's way into VRAM, and where the driver keeps its own structures there."""

import struct
from typing import NamedTuple

from baregpu.autogen import amd_ih, amd_psp
from baregpu.core.errors import DeviceUnavailable, Error
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import KIB, MIB, align_up, format_bytes
from baregpu.drivers.am.pci.mmio import Mmio, fixed_register
from baregpu.hcq.bare_memory import CONSOLE_BYTES, TABLE_POOL_BYTES
from baregpu.hcq.ranges import RangeAllocator, Run
from baregpu.host.memory import Mapping

GPU_PAGE_BYTES = 4 * KIB

INDEX = fixed_register("MM_INDEX", 0)
DATA = fixed_register("MM_DATA", 1)
INDEX_HIGH = fixed_register("MM_INDEX_HI", 6)
INDEX_BITS = 31
INDEX_SELECTS_VRAM = 1 << INDEX_BITS

FIRMWARE_BYTES = 128 * MIB
"""The end of VRAM is the firmware's. Only the video BIOS knows how much, so this is generous."""
TMR_BYTES = 64 * MIB
MAX_COMPUTE_QUEUES = 16


class Vram:
    """Offsets count from the start of VRAM."""

    def __init__(self, mmio: Mmio, window: Mapping, size: int) -> None:
        self.size = size
        self.visible = min(window.size, size)
        self._mmio = mmio
        self._window = window.view()

    def view(self, offset: int, size: int) -> memoryview:
        """What the CPU writes here reaches the card's engines after an HDP flush."""
        if self._mmio.lost:
            raise DeviceUnavailable(self._mmio.lost)
        if not 0 <= offset <= offset + size <= self.visible:
            raise Error(
                f"the CPU cannot map {format_bytes(size)} of VRAM at {offset:#x}: "
                f"the BAR shows only the first {format_bytes(self.visible)}"
            )
        return self._window[offset : offset + size]

    def store(self, place: Run, content: bytes = b"") -> None:
        """Fill `place`: `content`, then zeros."""
        self.view(*place)[:] = content.ljust(place.size, b"\0")

    def word(self, offset: int) -> int:
        return self.view(offset, WORD_BYTES).cast("I")[0]

    def read(self, offset: int, size: int) -> bytes:
        """From anywhere: beyond the BAR, a word at a time through an index register (amdgpu_device_mm_access)."""
        if offset + size <= self.visible:
            return bytes(self.view(offset, size))
        start = offset - offset % WORD_BYTES
        words, high = [], None
        with self._mmio.lock:
            for address in range(start, offset + size, WORD_BYTES):
                self._mmio.write(INDEX, address % INDEX_SELECTS_VRAM | INDEX_SELECTS_VRAM)
                if high != address >> INDEX_BITS:
                    high = address >> INDEX_BITS
                    self._mmio.write(INDEX_HIGH, high)
                words.append(self._mmio.read(DATA))
        return struct.pack(f"<{len(words)}I", *words)[offset - start :][:size]


class Layout(NamedTuple):
    """The same in every process, because firmware that keeps running remembers these places."""

    psp_staging: Run
    psp_ring: Run
    psp_command: Run
    psp_fence: Run
    smu_table: Run
    smu_log: Run
    interrupt_ring: Run
    interrupt_pointer: Run
    default_page: Run
    handover: Run
    queue_descriptors: Run
    end_of_pipe_buffers: Run
    page_tables: Run
    heap: Run
    tmr: Run


def lay_out(vram: Vram, own_tmr: bool) -> Layout:
    """All that the CPU writes comes first, inside even a 256 MiB BAR."""
    ranges = RangeAllocator(CONSOLE_BYTES, vram.size)

    def take(size: int = GPU_PAGE_BYTES, alignment: int = GPU_PAGE_BYTES) -> Run:
        return ranges.allocate(size, alignment)

    # The PSP prefers trusted memory that is aligned to its size (psp_tmr_init).
    end = (vram.size - FIRMWARE_BYTES) // TMR_BYTES * TMR_BYTES
    tmr = Run(end - TMR_BYTES, TMR_BYTES) if own_tmr else Run(end, 0)
    layout = Layout(
        psp_staging=take(amd_psp.PSP_1_MEG, amd_psp.PSP_1_MEG),
        psp_ring=take(),
        psp_command=take(amd_psp.PSP_CMD_BUFFER_SIZE),
        psp_fence=take(amd_psp.PSP_FENCE_BUFFER_SIZE),
        smu_table=take(64 * KIB),
        smu_log=take(128 * KIB),
        interrupt_ring=take(amd_ih.IH_RING_SIZE),
        interrupt_pointer=take(),
        default_page=take(),
        handover=take(),
        queue_descriptors=take(MAX_COMPUTE_QUEUES * GPU_PAGE_BYTES),
        end_of_pipe_buffers=take(MAX_COMPUTE_QUEUES * GPU_PAGE_BYTES),
        page_tables=(tables := take(TABLE_POOL_BYTES)),
        heap=Run(start := align_up(tables.end, 2 * MIB), tmr.address - start),
        tmr=tmr,
    )
    if layout.heap.size <= 0:
        raise DeviceUnavailable(f"its {format_bytes(vram.size)} of VRAM leave no room beside what the firmware keeps")
    if tables.end > vram.visible:
        raise DeviceUnavailable(
            f"its BAR shows {format_bytes(vram.visible)} of {format_bytes(vram.size)} of VRAM, but the driver needs "
            f"{format_bytes(tables.end)}; enable Above 4G Decoding in the BIOS"
        )
    return layout
