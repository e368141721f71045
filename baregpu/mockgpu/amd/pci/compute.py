"""The compute micro-engine (MEC): its pipes, and the hardware queue descriptors (HQDs) on them."""

from __future__ import annotations

from functools import partial

from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.amd.packets import IllegalPacket
from baregpu.mockgpu.amd.pci.firmware import RS64_START_ADDRESS
from baregpu.mockgpu.amd.pci.nbio import GC_PORTS
from baregpu.mockgpu.amd.pci.queue import RING_SHIFT, Links, Queue, Setup
from baregpu.mockgpu.amd.pm4 import Pm4Processor
from baregpu.mockgpu.amd.processor import Ring
from baregpu.mockgpu.memory import Access, MemoryFault
from baregpu.mockgpu.pci.core import Refused

MEC = 1  # GRBM_GFX_CNTL.MEID
QUEUES_PER_PIPE = 4
CONTROL = "CP_MEC_RS64_CNTL"
START = ("CP_MEC_RS64_PRGRM_CNTR_START", "CP_MEC_RS64_PRGRM_CNTR_START_HI")
RESET_WAVES = 2  # hqd_dequeue_request_type
MIN_RING_WORDS = 256
CPF, TCP, SQC_INSTRUCTIONS = 4, 8, 9  # gfxhub_client_ids
# A wave's error, as kfd_int_process_v11.c decodes it.
SQ_ERROR, SQ_ILLEGAL_INSTRUCTION, SQ_MEMORY_VIOLATION = 2 << 6, 1 << 21, 2 << 21
_FIXED_WHILE_ACTIVE = ("CP_HQD_PQ_BASE", "CP_HQD_PQ_BASE_HI", "CP_HQD_VMID", "CP_HQD_PQ_RPTR", "CP_MQD_BASE_ADDR")
_PROGRESS = ("CP_HQD_PQ_RPTR", "CP_HQD_PQ_WPTR_LO", "CP_HQD_PQ_WPTR_HI")


class ComputeQueue(Queue[Pm4Processor]):
    def __init__(self, links: Links, pipe: int, number: int) -> None:
        # gfx_v11_0_eop_irq takes the ring id apart.
        super().__init__(links, f"compute queue {MEC}.{pipe}.{number}", number << 4 | MEC << 2 | pipe)
        self.pipe = pipe
        self.bank = f"@{MEC}.{pipe}.{number}"

    @property
    def active(self) -> bool:
        return bool(self._get("CP_HQD_ACTIVE"))

    @property
    def stuck(self) -> bool:
        return self._core.injected("stuck-queue") and not self._core.counters.resets and self.busy

    def activate(self) -> None:
        registers, bank = self._registers, self.bank
        control = registers.layouts["CP_HQD_PQ_CONTROL"].decode(self._get("CP_HQD_PQ_CONTROL"))
        ring = Ring(self._pair("CP_HQD_PQ_BASE") << RING_SHIFT, 2 << control["QUEUE_SIZE"])
        if not (ring.address and self._pair("CP_MQD_BASE_ADDR")) or ring.words < MIN_RING_WORDS:
            raise Refused("CP_HQD_ACTIVE must follow the MQD's address and a ring of 1 KiB or more (hqd_load_v11)")
        if self._get("CP_HQD_AQL_CONTROL") & 1 or control["SLOT_BASED_WPTR"]:
            raise Refused("the mock does not model AQL queues")
        if registers.field("CP_HQD_DEQUEUE_REQUEST", "DEQUEUE_REQ", bank):
            raise Refused("CP_HQD_DEQUEUE_REQUEST still asks it to stop (gfx_v11_0_kiq_init_register)")
        written = registers.pair("CP_HQD_PQ_WPTR_LO", "CP_HQD_PQ_WPTR_HI", bank)
        setup = Setup(
            ring,
            vmid=registers.field("CP_HQD_VMID", "VMID", bank),
            read_pointer_address=None if control["NO_UPDATE_RPTR"] else self._pair("CP_HQD_PQ_RPTR_REPORT_ADDR"),
            position=written - (written - self._get("CP_HQD_PQ_RPTR")) % ring.words,
            write_pointer=written,
        )
        self.launch(setup, partial(Pm4Processor, has_eop_buffer=bool(self._pair("CP_HQD_EOP_BASE_ADDR"))))
        registers.set("CP_HQD_ACTIVE", 1, bank)

    def deactivate(self) -> None:
        self.halt()
        self.hung = False
        self._registers.set("CP_HQD_ACTIVE", 0, self.bank)
        self._registers.set("CP_HQD_DEQUEUE_REQUEST", 0, self.bank)

    def dequeue(self, *, kill_waves: bool) -> None:
        """Act on a request to stop, as far as that is possible now."""
        if not self.active:
            return
        if self.stuck:
            self._core.log(self.name, "it does not stop, as fault=stuck-queue asks")
        elif reason := self._pipe_stopped():
            self._core.refuse(self.name, f"nobody serves its request to stop: {reason}")
        elif kill_waves:
            self._core.reset_engine(self.name)
            self.deactivate()
        elif self.hung:
            self._core.log(self.name, "it has failed, so it never drains: it takes RESET_WAVES (hqd_destroy_v11)")
        elif self.processor and self.processor.running_program is not None:
            self.processor.set_ring(None)
        else:
            self.deactivate()

    def doorbell_offset(self) -> int:
        return self._registers.field("CP_HQD_PQ_DOORBELL_CONTROL", "DOORBELL_OFFSET", self.bank) * WORD_BYTES

    def deaf(self) -> str:
        registers, offset = self._registers, self.doorbell_offset()
        lower, upper = (
            registers.field(f"CP_MEC_DOORBELL_RANGE_{end}", f"DOORBELL_RANGE_{end}") * WORD_BYTES
            for end in ("LOWER", "UPPER")
        )
        if reason := self._links.nbio.misrouted(GC_PORTS, offset):
            return reason
        if not lower <= offset <= upper or not upper:
            return f"byte {offset:#x} is outside CP_MEC_DOORBELL_RANGE (gfx_v11_0_cp_set_doorbell_range)"
        if not registers.field("CP_HQD_PQ_DOORBELL_CONTROL", "DOORBELL_EN", self.bank):
            return "CP_HQD_PQ_DOORBELL_CONTROL.DOORBELL_EN is clear (hqd_load_v11)"
        return ""

    def stalled(self) -> str:
        if not self._registers.get("SH_MEM_CONFIG", f"@vmid{self._setup.vmid}"):
            return f"SH_MEM_CONFIG is not set for VMID {self._setup.vmid} (gfx_v11_0_constants_init)"
        return self._pipe_stopped()

    def save_pointers(self, position: int, write_pointer: int) -> None:
        self._registers.set("CP_HQD_PQ_RPTR", position % self._setup.ring.words, self.bank)
        self._registers.set_pair("CP_HQD_PQ_WPTR_LO", "CP_HQD_PQ_WPTR_HI", write_pointer, self.bank)

    def completion(self) -> str | None:
        return "CP_EOP_INTERRUPT" if self._interrupt_enabled("TIME_STAMP_INT_ENABLE") else None

    def client(self, fault: MemoryFault) -> int:
        return SQC_INSTRUCTIONS if fault.access & Access.EXECUTE else TCP if fault.where else CPF

    def complaint(self, error: Exception) -> tuple[str, tuple[int, int]] | None:
        if isinstance(error, IllegalPacket):
            return ("CP_BAD_OPCODE_ERROR", (0, 0)) if self._interrupt_enabled("OPCODE_ERROR_INT_ENABLE") else None
        kind = SQ_MEMORY_VIOLATION if isinstance(error, MemoryFault) else SQ_ILLEGAL_INSTRUCTION
        return "SQ_INTERRUPT_ID", (kind, SQ_ERROR)

    def check_doorbell(self, value: int) -> None:
        """With no scheduler to take it off the hardware, the queue goes by its doorbell alone."""

    def _pipe_stopped(self) -> str:
        state, field, pipe = self._core.state, partial(self._registers.field, CONTROL), self.pipe
        if not state["autoloaded"]:
            return "the firmware has gone with the PSP's trusted region (psp_tmr_terminate)"
        if not state[f"loaded RS64_MEC_P{pipe}_STACK"]:
            return f"the PSP never got RS64_MEC_P{pipe}_STACK (amdgpu_gfx_cp_init_microcode)"
        if not state[f"pipe {pipe} started"]:
            return f"pipe {pipe} was not reset with the firmware's entry in {START[0]} (gfx_v11_0_config_gfx_rs64)"
        if field("MEC_HALT") or field(f"MEC_PIPE{pipe}_RESET") or not field(f"MEC_PIPE{pipe}_ACTIVE"):
            return f"{CONTROL} leaves pipe {pipe} halted, inactive or in reset (gfx_v11_0_cp_compute_enable)"
        return ""

    def _interrupt_enabled(self, field: str) -> bool:
        """amdgpu sets the pipe's own register, and KFD selects the pipe and sets the shared name."""
        own, shared = f"CP_ME1_PIPE{self.pipe}_INT_CNTL", "CPC_INT_CNTL"
        return bool(self._registers.field(own, field) or self._registers.field(shared, field, f"@{MEC}.{self.pipe}"))

    def _get(self, name: str) -> int:
        return self._registers.get(name, self.bank)

    def _pair(self, name: str) -> int:
        return self._registers.pair(name, f"{name}_HI", self.bank)


class Mec:
    def __init__(self, links: Links) -> None:
        self._core, self._registers = links.core, links.core.registers
        self._pipes = range(links.core.asic.mec_pipes)
        queues = [ComputeQueue(links, pipe, number) for pipe in self._pipes for number in range(QUEUES_PER_PIPE)]
        self.queues = {queue.bank: queue for queue in queues}
        registers = self._registers
        # Drivers copy a queue's descriptor over this whole range, the gaps included (hqd_load_v11).
        for address in range(registers.addresses["CP_MQD_BASE_ADDR"], registers.addresses["CP_HQD_PQ_WPTR_HI"] + 1):
            if address not in registers.names:
                registers.add(f"CP_HQD_RESERVED_{address:X}", address, "GC")
        for name in registers.addresses:
            if name.startswith(("CP_HQD_", "CP_MQD_")):
                registers.banks[name] = self._queue_bank
            elif name.startswith("SH_MEM_"):
                registers.banks[name] = lambda: f"@vmid{registers.field('GRBM_GFX_CNTL', 'VMID')}"
            elif "_PRGRM_CNTR_START" in name or name == "CPC_INT_CNTL":
                registers.banks[name] = lambda: self._queue_bank().rpartition(".")[0]
        for name in _FIXED_WHILE_ACTIVE:
            registers.writers[name] = partial(self._write_fixed, name)
        for name in _PROGRESS:
            registers.readers[name] = partial(self._read_progress, name)
        registers.readers["CP_HQD_ACTIVE"] = self._read_active
        # gfx_v11_0_reset_compute_pipe looks for a pipe at its start address.
        registers.readers["CP_MEC_RS64_INSTR_PNTR"] = lambda: registers.load(START[0])
        registers.writers["CP_HQD_ACTIVE"] = self._write_active
        registers.writers["SPI_COMPUTE_QUEUE_RESET"] = self._reset_waves
        registers.writers[CONTROL] = self._write_control
        registers.watch("CP_HQD_DEQUEUE_REQUEST", self._serve_request)
        registers.watch("CP_HQD_PQ_DOORBELL_CONTROL", self._doorbell_written)
        registers.watch("SH_MEM_CONFIG", self._refresh)

    def power_on(self) -> None:
        self._registers.update(CONTROL, MEC_HALT=1, **{f"MEC_PIPE{pipe}_RESET": 1 for pipe in self._pipes})

    def reset(self) -> None:
        self._core.reset_engine("MEC")
        for queue in self.queues.values():
            self._reset_queue(queue)

    def _reset_queue(self, queue: ComputeQueue) -> None:
        if not queue.stuck:
            queue.deactivate()

    def _queue_bank(self) -> str:
        selected = self._registers.layouts["GRBM_GFX_CNTL"].decode(self._registers.get("GRBM_GFX_CNTL"))
        return f"@{selected['MEID']}.{selected['PIPEID']}.{selected['QUEUEID']}"

    def _selected(self) -> ComputeQueue | None:
        return self.queues.get(self._queue_bank())

    def _write_fixed(self, name: str, value: int) -> None:
        if (queue := self._selected()) and queue.active:
            raise Refused(f"{name} is written while {queue.name} is active (gfx_v11_0_kiq_init_register stops it)")
        self._registers.set(name, value, self._queue_bank())

    def _read_progress(self, name: str) -> int:
        if queue := self._selected():
            queue.show_progress()
        return self._registers.get(name, self._queue_bank())

    def _read_active(self) -> int:
        self._serve_request()
        return self._registers.get("CP_HQD_ACTIVE", self._queue_bank())

    def _write_active(self, value: int) -> None:
        queue, wanted = self._selected(), bool(value & 1)
        if queue is None:
            if wanted:
                place = self._queue_bank()[1:]
                raise Refused(f"GRBM_GFX_CNTL selects {place}, which is no compute queue (soc21_grbm_select)")
        elif wanted and not queue.active:
            queue.activate()
        elif queue.active and not wanted:
            if queue.busy:
                raise Refused(f"{queue.name} has work, so it stops only on a dequeue request (hqd_destroy_v11)")
            queue.deactivate()

    def _serve_request(self) -> None:
        request = self._registers.field("CP_HQD_DEQUEUE_REQUEST", "DEQUEUE_REQ", self._queue_bank())
        if request and (queue := self._selected()):
            queue.dequeue(kill_waves=request == RESET_WAVES)

    def _reset_waves(self, value: int) -> None:
        queue = self._selected()
        if value & 1 and queue and self._registers.field("CP_HQD_DEQUEUE_REQUEST", "DEQUEUE_REQ", queue.bank):
            queue.dequeue(kill_waves=True)

    def _doorbell_written(self) -> None:
        if queue := self._selected():
            queue.listen()

    def _write_control(self, value: int) -> None:
        """A pipe that leaves reset jumps to its start address. One that enters it forgets its queues."""
        registers = self._registers
        old, new = (registers.layouts[CONTROL].decode(word) for word in (registers.get(CONTROL), value))
        registers.set(CONTROL, value)
        for pipe in self._pipes:
            before, now = old[f"MEC_PIPE{pipe}_RESET"], new[f"MEC_PIPE{pipe}_RESET"]
            if before and not now:
                start = registers.pair(*START, f"@{MEC}.{pipe}") * WORD_BYTES
                self._core.state[f"pipe {pipe} started"] = start == RS64_START_ADDRESS
            elif now and not before:
                self._core.reset_engine(f"MEC pipe {pipe}")
                for queue in self.queues.values():
                    if queue.pipe == pipe:
                        self._reset_queue(queue)
        self._refresh()

    def _refresh(self) -> None:
        for queue in self.queues.values():
            queue.refresh()
