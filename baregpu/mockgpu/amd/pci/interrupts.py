"""The interrupt handler (IH): a ring of events in memory, and the MSI that announces them (ih_v6_0.c)."""

import struct
from typing import NamedTuple

from baregpu.autogen import amd_ih
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.amd.card import clock_counter
from baregpu.mockgpu.amd.pci.asic import bindings
from baregpu.mockgpu.amd.pci.core import Core
from baregpu.mockgpu.amd.pci.doorbells import Doorbells
from baregpu.mockgpu.amd.pci.hub import Hub
from baregpu.mockgpu.amd.pci.nbio import IH_PORTS, Nbio
from baregpu.mockgpu.pci.bus import DmaFault
from baregpu.mockgpu.pci.core import Refused

ENTRY = struct.Struct("<4BQ3I8x")  # As amdgpu_ih_decode_iv_helper reads it.
TIMESTAMP_MASK = (1 << 48) - 1
BASE_SHIFT = 8
BUS_SPACE, VIRTUAL_SPACE = 2, 4  # MC_SPACE (ih_v6_0_rb_cntl)
CONTROL = "IH_RB_CNTL"


class Event(NamedTuple):
    source: str
    """As in irqsrcs_gfx_11_0_0.h."""
    ring: int
    vmid: int
    data: tuple[int, int] = (0, 0)


class InterruptRing:
    """Ring 0. Ring 1 takes only retried faults, which the mock never has."""

    def __init__(self, core: Core, hub: Hub, nbio: Nbio, doorbells: Doorbells) -> None:
        self._core, self._registers = core, core.registers
        self._hub, self._nbio, self._doorbells = hub, nbio, doorbells
        self._sources = bindings(core.asic.sources)
        self._rung = 0
        core.registers.watch(CONTROL, self._control_written)
        core.registers.watch("IH_RB_RPTR", self._consumed)
        core.registers.watch("IH_DOORBELL_RPTR", self._doorbell_moved)
        core.registers.readers["IH_STATUS"] = lambda: core.registers.layouts["IH_STATUS"].encode(IDLE=1)

    def post(self, event: Event) -> None:
        """Within a transaction."""
        registers = self._registers
        if not registers.field(CONTROL, "RB_ENABLE"):
            self._core.log("IH", f"{event.source} is lost: {CONTROL}.RB_ENABLE is clear (ih_v6_0_irq_init)")
            return
        self._poll_doorbell()
        size, pointer = WORD_BYTES << registers.field(CONTROL, "RB_SIZE"), self._pointer("IH_RB_WPTR")
        following = (pointer + ENTRY.size) % size
        word = following | registers.field("IH_RB_WPTR", "RB_OVERFLOW")
        if following == self._pointer("IH_RB_RPTR"):
            if not registers.field(CONTROL, "WPTR_OVERFLOW_ENABLE"):
                self._core.log("IH", f"{event.source} is lost: the ring is full (ih_v6_0_set_rptr)")
                return
            word |= registers.layouts["IH_RB_WPTR"]["RB_OVERFLOW"].mask
        try:
            self._store((registers.pair("IH_RB_BASE", "IH_RB_BASE_HI") << BASE_SHIFT) + pointer, self._encode(event))
            registers.set("IH_RB_WPTR", word)
            if registers.field(CONTROL, "WPTR_WRITEBACK_ENABLE"):
                self._store(registers.pair("IH_RB_WPTR_ADDR_LO", "IH_RB_WPTR_ADDR_HI"), struct.pack("<I", word))
        except (Refused, DmaFault) as error:
            self._core.refuse("IH", f"{event.source} is lost: {error}")
            return
        self._core.counters.interrupts += 1
        self._signal()

    def rung(self, offset: int) -> bool:
        """Whether this is the ring's doorbell, which has then been heard."""
        if offset != self._doorbell_offset():
            return False
        self._poll_doorbell(announced=True)
        return True

    def _encode(self, event: Event) -> bytes:
        source = getattr(self._sources, self._core.asic.source_prefix + event.source)
        # gfx_v11_0_sw_init, sdma_v6_0_sw_init, gmc_v11_0_sw_init and kfd_int_process_v11.c say who sends what.
        client = amd_ih.SOC21_IH_CLIENTID_GRBM_CP if event.source.startswith("CP_") else amd_ih.SOC21_IH_CLIENTID_GFX
        pasid = self._registers.get(f"IH_VMID_{event.vmid}_LUT") & 0xFFFF
        return ENTRY.pack(client, source, event.ring, event.vmid, clock_counter() & TIMESTAMP_MASK, pasid, *event.data)

    def _store(self, address: int, data: bytes) -> None:
        space = self._registers.field(CONTROL, "MC_SPACE")
        if space == VIRTUAL_SPACE:
            self._hub.write(address, data)
        elif space == BUS_SPACE:
            self._core.slot.bus.write(address, data)
        else:
            raise Refused(f"{CONTROL}.MC_SPACE is {space}, and not 2 or 4 (ih_v6_0_rb_cntl)")

    def _signal(self) -> None:
        """With RPTR_REARM, one interrupt is all until the driver has written the read pointer."""
        state, registers = self._core.state, self._registers
        if registers.field(CONTROL, "ENABLE_INTR") and not state["ih disarmed"]:
            state["ih disarmed"] = registers.field(CONTROL, "RPTR_REARM")
            self._core.slot.bus.interrupt()

    def _pointer(self, name: str) -> int:
        return self._registers.field(name, "OFFSET") * WORD_BYTES

    def _consumed(self) -> None:
        was_disarmed, self._core.state["ih disarmed"] = self._core.state["ih disarmed"], 0
        if was_disarmed and self._pointer("IH_RB_RPTR") != self._pointer("IH_RB_WPTR"):
            self._signal()

    def _control_written(self) -> None:
        if self._registers.field(CONTROL, "WPTR_OVERFLOW_CLEAR"):
            self._registers.update("IH_RB_WPTR", RB_OVERFLOW=0)

    def _doorbell_offset(self) -> int | None:
        if not self._registers.field("IH_DOORBELL_RPTR", "ENABLE"):
            return None
        offset = self._registers.field("IH_DOORBELL_RPTR", "OFFSET") * WORD_BYTES
        return offset if offset < self._doorbells.size else None

    def _doorbell_moved(self) -> None:
        if (offset := self._doorbell_offset()) is not None:
            self._rung = self._doorbells.words[offset // WORD_BYTES]

    def _poll_doorbell(self, *, announced: bool = False) -> None:
        if (offset := self._doorbell_offset()) is None:
            return
        value = self._doorbells.words[offset // WORD_BYTES]
        if announced or value != self._rung:
            self._rung = value
            if reason := self._nbio.misrouted(IH_PORTS, offset):
                self._core.refuse("IH", f"its doorbell is lost: {reason}")
            else:
                self._registers.set("IH_RB_RPTR", value)
                self._consumed()
