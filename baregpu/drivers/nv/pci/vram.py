"""The CPU's ways into VRAM: BAR1, and PRAMIN, a movable window of 1 MiB among the registers.

The GSP leaves BAR1 translated by page tables of its own. We bind it as physical instead, so that it shows VRAM from
the start, to the CPU and to other cards. BAR2 stays the GSP's.
"""

import os
import struct
from collections.abc import Iterator

import numpy as np

from baregpu.autogen import nv_regs as regs
from baregpu.core.errors import DeviceUnavailable, Error
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import CpuAddress, align_up, format_bytes
from baregpu.drivers.nv.pci.mmio import Mmio
from baregpu.drivers.nv.pci.models import vram_bar
from baregpu.hcq.ranges import Run
from baregpu.host.memory import Mapping
from baregpu.host.pci.function import PciFunction
from baregpu.native.fence import memory_fence

PROBE_BYTES = 16


class Vram:
    """Offsets count from the start of VRAM. `version` is that of the page tables: 3 from Hopper on."""

    def __init__(self, mmio: Mmio, function: PciFunction, size: int, version: int) -> None:
        self.mmio = mmio
        self.function = function
        self.size = size
        self.version = version
        self.visible = 0
        """How much the BAR shows: nothing before `open_bar`."""
        self.bar = Mapping(CpuAddress(0), 0)
        self.bar_address = 0
        self._bytes = memoryview(b"")
        self._flush_place: int | None = None

    def open_bar(self) -> None:
        """Once the GSP is up. The order and the wait are kbusBar1InstBlkBind_GH100's and _TU102's."""
        mmio = self.mmio
        if self.version == 3:
            status = regs.VIRTUAL_FUNCTION_PRIV_FUNC_BAR1_BLOCK_LOW_ADDR
            mmio.write(status, MODE="PHYSICAL", TARGET="VID_MEM")
            mmio.write(regs.VIRTUAL_FUNCTION_PRIV_FUNC_BAR1_BLOCK_HIGH_ADDR, PTR=0)  # This one starts the bind.
        else:
            status = regs.VIRTUAL_FUNCTION_PRIV_BIND_STATUS
            mmio.write(regs.PBUS_BAR1_BLOCK, MODE="PHYSICAL", TARGET="VID_MEM")
        mmio.wait(status, what="the binding of BAR1", BAR1_PENDING=0, BAR1_OUTSTANDING=0)
        number = vram_bar(self.function.info)
        self.bar = self.function.map_memory(number)
        self.bar_address = self.function.info.bars[number].address
        self._bytes = self.bar.view()
        self.visible = min(self.bar.size, self.size)

    def check_bar(self, offset: int) -> None:
        """Both ways must lead to the same bytes (kbusVerifyBar2_GM107). `offset` is ours, and `flush` reads it too."""
        pattern = os.urandom(PROBE_BYTES)
        self.view(offset, PROBE_BYTES)[:] = pattern
        self._flush_place = offset
        self.flush()
        if self._read_window(offset, PROBE_BYTES) != pattern:
            raise DeviceUnavailable(f"what the CPU wrote through BAR1 did not arrive in VRAM at {offset:#x}")

    def view(self, offset: int, size: int) -> memoryview:
        """What the CPU writes here reaches the card's engines after `flush`."""
        if self.mmio.lost:
            raise DeviceUnavailable(self.mmio.lost)
        if not 0 <= offset <= offset + size <= self.visible:
            raise Error(
                f"the CPU cannot map {format_bytes(size)} of VRAM at {offset:#x}: "
                f"the BAR shows only the first {format_bytes(self.visible)}"
            )
        return self._bytes[offset : offset + size]

    def flush(self) -> None:
        """A read cannot overtake earlier writes, as a write to another BAR can (kbusFlushSingle_GV100)."""
        memory_fence()
        if self._flush_place is not None:
            self.view(self._flush_place, WORD_BYTES).cast("I")[0]

    def store_entries(self, offset: int, entries: bytes) -> None:
        """In whole 64-bit words, for the MMU may be reading them."""
        np.frombuffer(self.view(offset, len(entries)), np.uint64)[:] = np.frombuffer(entries, np.uint64)

    def read(self, offset: int, size: int) -> bytes:
        """From anywhere: beyond the BAR, a word at a time."""
        if offset + size <= self.visible:
            return bytes(self.view(offset, size))
        skipped = offset % WORD_BYTES
        return self._read_window(offset - skipped, align_up(skipped + size, WORD_BYTES))[skipped:][:size]

    def write(self, offset: int, content: bytes) -> None:
        """Whole words, anywhere."""
        if offset + len(content) <= self.visible:
            self.view(offset, len(content))[:] = content
            return
        with self.mmio.lock:
            for place, part in self._through_window(offset, len(content)):
                for number, (word,) in enumerate(struct.iter_unpack("<I", content[part])):
                    self.mmio.poke(place + number * WORD_BYTES, word)
            self.mmio.peek(regs.NV_PRAMIN_BASE)  # The flush, for writes that went this way.

    def clear(self, run: Run) -> None:
        for offset in range(run.address, run.end, regs.NV_PRAMIN_SIZE):
            self.write(offset, bytes(min(regs.NV_PRAMIN_SIZE, run.end - offset)))

    def _read_window(self, offset: int, size: int) -> bytes:
        with self.mmio.lock:
            parts = self._through_window(offset, size)
            return b"".join(self.mmio.read_bytes(place, part.stop - part.start) for place, part in parts)

    def _through_window(self, offset: int, size: int) -> Iterator[tuple[int, slice]]:
        """Move PRAMIN along a range, and say where BAR0 shows each part (nouveau's instmem/nv50.c and gh100.c)."""
        if (offset | size) % WORD_BYTES or not 0 <= offset <= offset + size <= self.size:
            raise ValueError(f"{size:#x} bytes at {offset:#x} are not whole words of {format_bytes(self.size)} of VRAM")
        register = regs.XAL_EP_BAR0_WINDOW if self.version == 3 else regs.PBUS_BAR0_WINDOW
        for base in range(offset - offset % regs.NV_PRAMIN_SIZE, offset + size, regs.NV_PRAMIN_SIZE):
            self.mmio.write(register, BASE=base >> regs.NV_PBUS_BAR0_WINDOW_BASE_SHIFT)
            start, end = max(offset, base), min(offset + size, base + regs.NV_PRAMIN_SIZE)
            yield regs.NV_PRAMIN_BASE + start - base, slice(start - offset, end - offset)
