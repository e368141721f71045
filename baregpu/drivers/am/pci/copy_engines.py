"""The SDMA engines and their queues (sdma_v6_0.c, sdma_v7_0.c, amdgpu_amdkfd_gfx_v11.c)."""

from baregpu.core.registers import WORD_BYTES
from baregpu.drivers.am.pci.chip import Chip
from baregpu.drivers.am.pci.hubs import VMID
from baregpu.drivers.am.pci.mmio import Block
from baregpu.drivers.am.pci.nbio import DOORBELLS_PER_COPY_ENGINE, FIRST_COPY_DOORBELL, WORDS_PER_DOORBELL
from baregpu.drivers.am.pci.queues import BASE_SHIFT, QueueSlots, RingPlace

QUEUES_PER_ENGINE = 8
WATCHDOG_TENTHS_OF_SECONDS = 100
RESET_SECONDS = 0.01
READ_WITHOUT_ALLOCATING = 2
WRITE_PAST_L2 = 3
CONTEXT_QUANTUM = 32
"""How long a queue keeps its engine while others wait: amdgpu's sdma_phase_quantum."""


class CopySlots(QueueSlots):
    bytes_per_unit = 1

    def __init__(self, chip: Chip) -> None:
        self.units = chip.discovery.copy_engines
        self.count = self.units * QUEUES_PER_ENGINE
        self._chip = chip
        self._engines = [chip.gc.within(f"SDMA{number}_") for number in range(self.units)]
        self._core = chip.family.sdma_core

    def start_engines(self) -> None:
        """sdma_v6_0_start, and the part of sdma_v6_0_gfx_resume that is not about one queue."""
        for engine in self._engines:
            policy = {"RD_L2_POLICY": READ_WITHOUT_ALLOCATING, "WR_L2_POLICY": WRITE_PAST_L2}
            if self._core == "F32":
                engine.write("SEM_WAIT_FAIL_TIMER_CNTL", 0)
                policy["LLC_NOALLOC"] = 1
            engine.update("WATCHDOG_CNTL", QUEUE_HANG_COUNT=WATCHDOG_TENTHS_OF_SECONDS)
            engine.update("UTCL1_CNTL", RESP_MODE=3, REDO_DELAY=9)
            engine.update("UTCL1_PAGE", **policy)
            engine.update(f"{self._core}_CNTL", HALT=0, **{self._chip.family.sdma_core_reset: 0})
            engine.update("CNTL", TRAP_ENABLE=1)

    def reset_engines(self) -> None:
        """Abandon whatever they do. Unlike sdma_v6_0_soft_reset, this leaves the firmware's own core alone."""
        gc = self._chip.gc
        for slot in range(self.count):
            self._disable(self._queue(slot))
        gc.write("GRBM_SOFT_RESET", **{f"SOFT_RESET_SDMA{number}": 1 for number in range(self.units)})
        gc.read("GRBM_SOFT_RESET")
        self._chip.clock.sleep(RESET_SECONDS)
        gc.write("GRBM_SOFT_RESET", 0)
        gc.read("GRBM_SOFT_RESET")

    def doorbell(self, slot: int) -> int:
        queue, engine = divmod(slot, self.units)
        return FIRST_COPY_DOORBELL + engine * DOORBELLS_PER_COPY_ENGINE + queue

    def load(self, slot: int, ring: RingPlace) -> None:
        """sdma_v6_0_gfx_resume, with the quantum of KFD's update_mqd_sdma."""
        queue = self._queue(slot)
        control = queue["RB_CNTL"].encode(
            RB_SIZE=(ring.size // WORD_BYTES).bit_length() - 1,
            RB_VMID=VMID,
            RB_PRIV=1,
            RPTR_WRITEBACK_ENABLE=1,
            RPTR_WRITEBACK_TIMER=4,
            **{f"{self._core}_WPTR_POLL_ENABLE": 1},
        )
        queue.write("RB_CNTL", control)
        queue.write("MINOR_PTR_UPDATE", 1)  # or the write pointer could only grow
        queue.write_pair("RB_RPTR", "RB_RPTR_HI", 0)
        queue.write_pair("RB_WPTR", "RB_WPTR_HI", 0)
        queue.write_pair("RB_WPTR_POLL_ADDR_LO", "RB_WPTR_POLL_ADDR_HI", ring.write_pointer)
        queue.write_pair("RB_RPTR_ADDR_LO", "RB_RPTR_ADDR_HI", ring.read_pointer)
        queue.write_pair("RB_BASE", "RB_BASE_HI", ring.base >> BASE_SHIFT)
        queue.update("DOORBELL_OFFSET", OFFSET=self.doorbell(slot) * WORDS_PER_DOORBELL)
        queue.update("DOORBELL", ENABLE=1)
        queue.write("MINOR_PTR_UPDATE", 0)
        queue.update("SCHEDULE_CNTL", CONTEXT_QUANTUM=CONTEXT_QUANTUM)
        queue.write("RB_CNTL", control, RB_ENABLE=1)
        queue.update("IB_CNTL", IB_ENABLE=1)
        queue.wait_for("RB_CNTL", f"the start of copy queue {slot}", RB_ENABLE=1)

    def unload(self, slot: int) -> None:
        """hqd_sdma_destroy_v11."""
        queue = self._queue(slot)
        self._disable(queue)
        queue.wait_for("CONTEXT_STATUS", f"the end of copy queue {slot}", IDLE=1)

    def report(self, slot: int) -> list[str]:
        return self._queue(slot).status("RB_CNTL", "RB_RPTR", "RB_WPTR", "DOORBELL", "CONTEXT_STATUS")

    def report_engines(self) -> list[str]:
        names = (f"{self._core}_CNTL", "STATUS_REG", "STATUS1_REG", "UTCL1_RD_STATUS", "UTCL1_WR_STATUS")
        return [line for engine in self._engines for line in engine.status(*names)]

    def _queue(self, slot: int) -> Block:
        queue, engine = divmod(slot, self.units)
        return self._engines[engine].within(f"QUEUE{queue}_")

    def _disable(self, queue: Block) -> None:
        if queue.field("RB_CNTL", "RB_ENABLE"):
            queue.update("RB_CNTL", RB_ENABLE=0)
            queue.update("IB_CNTL", IB_ENABLE=0)
            queue.update("DOORBELL", ENABLE=0)
