"""The ring in which the card lists its interrupts (ih_v6_0.c, ih_v7_0.c, kfd_int_process_v11.c).

It lies in VRAM, so a card that outlives its process writes to nobody's memory.
"""

import struct
from collections import deque

from baregpu.autogen import amd_ih
from baregpu.core.errors import DeviceFault
from baregpu.core.registers import WORD_BYTES, BitFields
from baregpu.core.units import GpuAddress
from baregpu.drivers.am.pci.chip import Chip
from baregpu.drivers.am.pci.hubs import PAGE_SHIFT, VMID
from baregpu.host.pci.mmio import ALL_ONES

ENTRY = struct.Struct("<8I")
ORIGIN = BitFields("IV", {"client": (0, 8), "source": (8, 8), "ring": (16, 8)})
SHADER_MESSAGE = BitFields("SQ", {"error": (21, 4), "encoding": (38, 2)})
SHADER_ERROR_ENCODING = 2
SHADER_ERRORS = ("an uncorrectable memory error", "an illegal instruction", "a memory violation", "poisoned data")
GRAPHICS_CLIENTS = (amd_ih.SOC21_IH_CLIENTID_GFX, amd_ih.SOC21_IH_CLIENTID_GRBM_CP)
ROUTINE = ("CP_EOP_INTERRUPT", "SDMA_TRAP", "SDMA_FENCE", "SDMA_CTXEMPTY")
FATAL = {
    "CP_BAD_OPCODE_ERROR": "a command that the compute queue does not know",
    "CP_PRIV_REG_FAULT": "a command that writes a privileged register",
    "CP_PRIV_INSTR_FAULT": "a privileged command",
    "CP_PM4_PKT_RSVD_BIT_ERROR": "a command with reserved bits set",
    "SDMA_SRBMWRITE": "a command that the copy queue may not run",
    "SDMA_VM_HOLE": "a copy at an address outside the address space",
    **dict.fromkeys(
        ("UTCL2_DATA_POISONING", "SDMA_ECC", "SDMA_SRAM_ECC", "CP_ECC_ERROR", "CP_FUE_ERROR", "RLC_GC_FED_INTERRUPT"),
        "an uncorrectable memory error",
    ),
}
THROUGH_MM_HUB = 4
STORM_DELAY = 3
REMEMBERED = 16


class InterruptRing:
    def __init__(self, chip: Chip) -> None:
        self.signalled = False
        """Whether the host takes MSIs."""
        self._chip = chip
        self._registers = chip.block("OSSSYS").within("IH_")
        self._ring = chip.layout.interrupt_ring
        self._write_pointer = self._registers.address("RB_WPTR")
        self._position = 0
        self._sources = {
            value: name.partition("__SRCID__")[2]
            for name, value in vars(chip.family.soc).items()
            if "__SRCID__" in name
        }
        self._unusual: deque[str] = deque(maxlen=REMEMBERED)

    def enable(self, signalled: bool) -> None:
        """ih_v6_0_irq_init, with one ring."""
        chip, registers = self._chip, self._registers
        self.signalled = signalled
        self.disable()
        registers.write_pair("RB_BASE", "RB_BASE_HI", chip.mc_address(self._ring.address) >> 8)
        registers.update(
            "RB_CNTL",
            MC_SPACE=THROUGH_MM_HUB,
            MC_VMID=VMID,
            MC_SNOOP=1,
            MC_RO=0,
            RB_SIZE=(self._ring.size // WORD_BYTES).bit_length() - 1,
            WPTR_OVERFLOW_ENABLE=1,
            WPTR_WRITEBACK_ENABLE=0,
            RPTR_REARM=signalled,
        )
        unused = chip.mc_address(chip.layout.interrupt_pointer.address)  # `drain` reads the register
        registers.write_pair("RB_WPTR_ADDR_LO", "RB_WPTR_ADDR_HI", unused)
        registers.write("RB_WPTR", 0)
        registers.write("RB_RPTR", 0)
        self._position = 0
        registers.write("DOORBELL_RPTR", ENABLE=0)
        registers.update("STORM_CLIENT_LIST_CNTL", CLIENT18_IS_STORM_CLIENT=1)
        registers.update("INT_FLOOD_CNTL", FLOOD_CNTL_ENABLE=1)
        registers.update("MSI_STORM_CTRL", DELAY=STORM_DELAY)
        self._clear_overflow()
        registers.update("RB_CNTL", RB_ENABLE=1, ENABLE_INTR=1)
        registers.wait_for("RB_CNTL", "the interrupt ring's start", RB_ENABLE=1)

    def disable(self) -> None:
        self._registers.update("RB_CNTL", RB_ENABLE=0, ENABLE_INTR=0)

    def drain(self) -> DeviceFault | None:
        """Take the new entries, which allows the next MSI, and return the first fault among them."""
        size = self._ring.size
        # Polls stay out of the history.
        if (word := self._chip.mmio.peek(self._write_pointer)) == ALL_ONES:
            self._chip.mmio.check_on_bus()
        overflowed = self._registers["RB_WPTR"]["RB_OVERFLOW"].decode(word)
        end = word % size // ENTRY.size * ENTRY.size
        if overflowed:
            # Nobody had to wait for a long time. The oldest entry that survives follows the newest (ih_v6_0_get_wptr).
            self._position = (end + ENTRY.size) % size
            self._clear_overflow()
        if self._position == end:
            return None
        fault = None
        while self._position != end:
            found = self._decode(self._ring.address + self._position)
            fault = fault or found
            self._position = (self._position + ENTRY.size) % size
        self._registers.write("RB_RPTR", end)
        return fault

    def report(self) -> list[str]:
        return [*self._registers.status("RB_CNTL", "RB_RPTR", "RB_WPTR", "STATUS"), *self._unusual]

    def _clear_overflow(self) -> None:
        control = self._registers.read("RB_CNTL")
        for level in (0, 1, 0):
            self._registers.write("RB_CNTL", control, WPTR_OVERFLOW_CLEAR=level)

    def _decode(self, offset: int) -> DeviceFault | None:
        origin = self._chip.vram.word(offset)  # reading VRAM is slow, and for most entries this is enough
        client, source = ORIGIN["client"].decode(origin), ORIGIN["source"].decode(origin)
        name = self._sources.get(source, "") if client in GRAPHICS_CLIENTS else ""
        if name in ROUTINE:
            return None
        words = ENTRY.unpack(self._chip.vram.read(offset, ENTRY.size))
        self._unusual.append(f"interrupt {name} {ORIGIN.describe(origin)}: {' '.join(f'{w:08x}' for w in words)}")
        data = words[5] << 32 | words[4]
        if name == "UTCL2_FAULT" or client == amd_ih.SOC21_IH_CLIENTID_VMC:
            address = GpuAddress(data % (1 << 36) << PAGE_SHIFT)
            hub = "GFX" if name else "MM"
            return DeviceFault(f"a memory fault in the page at {address:#x} (through the {hub} hub)", address=address)
        if name == "SQ_INTERRUPT_ID" and SHADER_MESSAGE["encoding"].decode(data) == SHADER_ERROR_ENCODING:
            error = SHADER_MESSAGE["error"].decode(data)
            return DeviceFault(SHADER_ERRORS[error] if error < len(SHADER_ERRORS) else f"shader error {error}")
        return DeviceFault(FATAL[name]) if name in FATAL else None
