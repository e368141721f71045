"""The copy engines (SDMA), and the queues in their registers (sdma_v6_0.c, sdma_v7_0.c)."""

from __future__ import annotations

from functools import partial

from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.amd.packets import IllegalPacket
from baregpu.mockgpu.amd.pci.nbio import SDMA_PORTS
from baregpu.mockgpu.amd.pci.queue import RING_SHIFT, Links, Queue, Setup
from baregpu.mockgpu.amd.processor import Ring
from baregpu.mockgpu.amd.sdma import SdmaProcessor
from baregpu.mockgpu.memory import MemoryFault
from baregpu.mockgpu.pci.core import Refused

QUEUES_PER_ENGINE = 8
FIRST_CLIENT = 13  # gfxhub_client_ids
MIN_RING_WORDS = 64


class CopyQueue(Queue[SdmaProcessor]):
    def __init__(self, links: Links, engine: int, number: int) -> None:
        # sdma_v6_0_process_trap_irq takes the ring id apart.
        super().__init__(links, f"SDMA{engine} queue {number}", engine << 4 | number)
        self._engine = engine
        self._prefix = prefix = f"SDMA{engine}_QUEUE{number}_"
        self._core_name = "MCU" if links.core.asic.generation >= 12 else "F32"
        self._poll_address: int | None = None
        registers = self._registers
        registers.writers[prefix + "RB_CNTL"] = self._write_control
        registers.readers[prefix + "CONTEXT_STATUS"] = self._read_status
        registers.watch(prefix + "IB_CNTL", self._indirect_written)
        registers.watch(prefix + "DOORBELL_OFFSET", self.listen)
        for name in ("RB_BASE", "RB_BASE_HI", "RB_RPTR"):
            registers.writers[prefix + name] = partial(self._write_fixed, prefix + name)
        for name in ("RB_RPTR", "RB_RPTR_HI", "RB_WPTR", "RB_WPTR_HI"):
            registers.readers[prefix + name] = partial(self._read_progress, prefix + name)

    @property
    def enabled(self) -> bool:
        return bool(self._field("RB_CNTL", "RB_ENABLE"))

    def reset(self) -> None:
        self.halt()
        self.hung = False
        self._registers.update(self._prefix + "RB_CNTL", RB_ENABLE=0)

    def doorbell_offset(self) -> int:
        return self._field("DOORBELL_OFFSET", "OFFSET") * WORD_BYTES

    def deaf(self) -> str:
        if not self._field("DOORBELL", "ENABLE"):
            return f"{self._prefix}DOORBELL.ENABLE is clear (sdma_v6_0_gfx_resume_instance)"
        return self._links.nbio.misrouted(SDMA_PORTS, self.doorbell_offset())

    def stalled(self) -> str:
        control = f"SDMA{self._engine}_{self._core_name}_CNTL"
        reset = "RESET" if self._core_name == "MCU" else "TH1_RESET"
        if not self._core.state["autoloaded"]:
            return "the firmware has gone with the PSP's trusted region (psp_tmr_terminate)"
        if self._registers.field(control, "HALT") or self._registers.field(control, reset):
            return f"{control} has HALT or {reset} set (sdma_v6_0_gfx_resume_instance)"
        return ""

    def save_pointers(self, position: int, write_pointer: int) -> None:
        for name, value in (("RB_RPTR", position * WORD_BYTES), ("RB_WPTR", write_pointer)):
            self._registers.set_pair(self._prefix + name, f"{self._prefix}{name}_HI", value)

    def completion(self) -> str | None:
        return "SDMA_TRAP" if self._registers.field(f"SDMA{self._engine}_CNTL", "TRAP_ENABLE") else None

    def client(self, fault: MemoryFault) -> int:
        return FIRST_CLIENT + self._engine

    def complaint(self, error: Exception) -> None:
        """Linux expects no interrupt for a bad packet (sdma_v6_0_process_illegal_inst_irq)."""

    def check_doorbell(self, value: int) -> None:
        if self._poll_address is None:
            return
        if (stored := self._links.hub.translator(self._setup.vmid).load64(self._poll_address)) < value:
            raise IllegalPacket(
                f"the doorbell says {value}, but the write pointer that the engine polls is {stored}; "
                "it must be stored first (sdma_v6_0_ring_set_wptr)"
            )

    def _write_control(self, value: int) -> None:
        name = self._prefix + "RB_CNTL"
        control = self._registers.layouts[name].decode(value)
        if control["RB_ENABLE"] and not self.enabled:
            self._start(control)
        elif self.enabled and not control["RB_ENABLE"]:
            # The engine finishes its packet, which one that waits on memory may never do.
            self.hung |= self.processor in self._core.slot.host.fabric.waiting
            self.halt()
        self._registers.set(name, value)

    def _start(self, control: dict[str, int]) -> None:
        if self.hung:
            raise Refused(f"{self.name} is stuck in a packet until it is reset (sdma_v6_0_soft_reset)")
        ring = Ring(self._pair("RB_BASE", "") << RING_SHIFT, 1 << control["RB_SIZE"])
        if not ring.address or ring.words < MIN_RING_WORDS:
            raise Refused(f"{self.name} is enabled before it has a ring (sdma_v6_0_gfx_resume_instance)")
        polls = control["WPTR_POLL_ENABLE"] or control[f"{self._core_name}_WPTR_POLL_ENABLE"]
        self._poll_address = self._pair("RB_WPTR_POLL_ADDR", "_LO") if polls else None
        setup = Setup(
            ring,
            vmid=control["RB_VMID"],
            read_pointer_address=self._pair("RB_RPTR_ADDR", "_LO") if control["RPTR_WRITEBACK_ENABLE"] else None,
            position=self._pair("RB_RPTR", "") // WORD_BYTES,
            write_pointer=self._pair("RB_WPTR", ""),
        )
        self.launch(setup, partial(SdmaProcessor, indirect_enabled=bool(self._field("IB_CNTL", "IB_ENABLE"))))

    def _write_fixed(self, name: str, value: int) -> None:
        if self.enabled:
            raise Refused(f"{name} is written while the queue is enabled (sdma_v6_0_gfx_stop)")
        self._registers.set(name, value)

    def _indirect_written(self) -> None:
        if self.processor:
            self.processor.indirect_enabled = bool(self._field("IB_CNTL", "IB_ENABLE"))

    def _read_progress(self, name: str) -> int:
        self.show_progress()
        return self._registers.get(name)

    def _read_status(self) -> int:
        return self._registers.layouts[self._prefix + "CONTEXT_STATUS"].encode(IDLE=not self.busy)

    def _field(self, name: str, field: str) -> int:
        return self._registers.field(self._prefix + name, field)

    def _pair(self, name: str, low: str) -> int:
        return self._registers.pair(self._prefix + name + low, f"{self._prefix}{name}_HI")


class CopyEngine:
    def __init__(self, links: Links, number: int) -> None:
        self.name = name = f"SDMA{number}"
        self._core, self._registers = links.core, links.core.registers
        self._control = f"{name}_{'MCU' if links.core.asic.generation >= 12 else 'F32'}_CNTL"
        known = (
            queue for queue in range(QUEUES_PER_ENGINE) if f"{name}_QUEUE{queue}_RB_CNTL" in self._registers.layouts
        )
        self.queues = [CopyQueue(links, number, queue) for queue in known]
        self._registers.watch(self._control, self._refresh)
        self._registers.writers[f"{name}_QUEUE_RESET_REQ"] = self._reset_queues
        self._registers.readers[f"{name}_STATUS_REG"] = self._read_status

    def power_on(self) -> None:
        self._registers.update(self._control, HALT=1)

    def reset(self) -> None:
        self._core.reset_engine(self.name)
        for queue in self.queues:
            queue.reset()

    def _refresh(self) -> None:
        for queue in self.queues:
            queue.refresh()

    def _reset_queues(self, mask: int) -> None:
        for number, queue in enumerate(self.queues):
            if mask >> number & 1:
                self._core.reset_engine(queue.name)
                queue.reset()

    def _read_status(self) -> int:
        idle = not any(queue.busy for queue in self.queues)
        return self._registers.layouts[f"{self.name}_STATUS_REG"].encode(IDLE=idle, RB_EMPTY=idle)
