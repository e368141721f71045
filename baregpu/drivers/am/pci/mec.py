"""Compute queues, written straight to the MEC (kfd_mqd_manager_v11.c, amdgpu_amdkfd_gfx_v11.c).

With no MES to swap them, there are only as many as the hardware has slots.
"""

import contextlib
import ctypes

from baregpu.autogen import amd_doorbell
from baregpu.core.errors import DeviceTimeout
from baregpu.core.registers import WORD_BYTES, Register
from baregpu.drivers.am.pci.chip import Chip
from baregpu.drivers.am.pci.gfx import MEC, Gfx
from baregpu.drivers.am.pci.hubs import VMID
from baregpu.drivers.am.pci.mmio import fixed_register
from baregpu.drivers.am.pci.nbio import WORDS_PER_DOORBELL
from baregpu.drivers.am.pci.queues import BASE_SHIFT, QueueSlots, RingPlace
from baregpu.drivers.am.pci.vram import GPU_PAGE_BYTES
from baregpu.hcq.ranges import Run
from baregpu.host.pci.mmio import ALL_ONES, halves

QUEUES_PER_PIPE = 4
DESCRIPTOR_HEADER = 0xC0310800
SHADER_ENGINE_MASKS = 8
PRELOAD_SIZE = 0x55
SET_UP_DISPATCH_POINTER = 1 << 14
NORMAL_PIPE_PRIORITY = 1
NORMAL_QUEUE_PRIORITY = 7
RESET_WAVES = 2


def _size_field(nbytes: int) -> int:
    """The hardware takes 2^(field + 1) words."""
    return (nbytes // WORD_BYTES).bit_length() - 2


class ComputeSlots(QueueSlots):
    bytes_per_unit = WORD_BYTES

    def __init__(self, chip: Chip, gfx: Gfx) -> None:
        self.units = chip.family.compute_pipes
        self.count = self.units * QUEUES_PER_PIPE
        self._chip = chip
        self._gfx = gfx
        self._gc = gc = chip.gc
        # The end of a descriptor is an image of these registers, gaps included.
        first, last = gc["CP_MQD_BASE_ADDR"], gc["CP_HQD_PQ_WPTR_HI"]
        named = {register.offset: register for register in gc.table.REGISTERS if register.segment == first.segment}
        self._image: list[Register] = [
            named.get(offset) or fixed_register(f"CP_HQD_{offset:X}", offset)
            for offset in range(first.offset, last.offset + 1)
        ]

    def doorbell(self, slot: int) -> int:
        return amd_doorbell.AMDGPU_NAVI10_DOORBELL_MEC_RING0 + slot

    def load(self, slot: int, ring: RingPlace) -> None:
        """gfx_v11_0_kiq_init_register, with the registers copied as in hqd_load_v11."""
        chip, gc = self._chip, self._gc
        place = Run(chip.layout.queue_descriptors.address + slot * GPU_PAGE_BYTES, GPU_PAGE_BYTES)
        descriptor = bytes(self._descriptor(slot, ring, chip.mc_address(place.address)))
        chip.vram.store(place, descriptor)
        chip.flush_hdp()
        words = memoryview(descriptor)[chip.family.mqd.cp_mqd_base_addr_lo.offset :].cast("I")
        with self._selected(slot):
            gc.update("CP_PQ_WPTR_POLL_CNTL", EN=0)
            for number, register in enumerate(self._image):
                chip.mmio.write(register, words[number], gc.address("CP_MQD_BASE_ADDR") + number)
            gc.write("CP_HQD_ACTIVE", ACTIVE=1)
            gc.update("CP_PQ_STATUS", DOORBELL_ENABLE=1)
            gc.wait_for("CP_HQD_ACTIVE", f"the start of compute queue {slot}", ACTIVE=1)

    def unload(self, slot: int) -> None:
        """Its waves are killed (mes_v11_0_reset_queue_mmio)."""
        gc = self._gc
        with self._gfx.safe_mode(), self._selected(slot):
            gc.write("CP_HQD_DEQUEUE_REQUEST", RESET_WAVES)
            gc.write("SPI_COMPUTE_QUEUE_RESET", 1)
            gc.wait_for("CP_HQD_ACTIVE", f"the end of compute queue {slot}", ACTIVE=0)
            gc.write("CP_HQD_PQ_DOORBELL_CONTROL", 0)

    def stop_all(self) -> bool:
        """False if a queue stays active, which only a reset of the MEC can mend."""
        stopped = True
        for slot in self._active():
            try:
                self.unload(slot)
            except DeviceTimeout as error:
                self._chip.notes.append(str(error))
                stopped = False
        return stopped

    def deactivate_all(self) -> None:
        """While the MEC is halted."""
        for slot in self._active():
            with self._selected(slot):
                self._gc.write("CP_HQD_ACTIVE", 0)
                self._gc.wait_for("CP_HQD_ACTIVE", f"the end of compute queue {slot} after a reset", ACTIVE=0)

    def report(self, slot: int) -> list[str]:
        with self._selected(slot):
            lines = self._gc.within("CP_HQD_").status(
                *("ACTIVE", "ERROR", "PQ_RPTR", "PQ_WPTR_LO", "PQ_DOORBELL_CONTROL", "IB_BASE_ADDR", "IB_RPTR")
            )
        return [f"compute queue {slot}: {line}" for line in lines]

    def _selected(self, slot: int) -> contextlib.AbstractContextManager[None]:
        queue, pipe = divmod(slot, self.units)
        return self._gfx.selected(MEC, pipe, queue)

    def _active(self) -> list[int]:
        def is_active(slot: int) -> int:
            with self._selected(slot):
                return self._gc.field("CP_HQD_ACTIVE", "ACTIVE")

        return list(filter(is_active, range(self.count)))

    def _descriptor(self, slot: int, ring: RingPlace, address: int) -> ctypes.Structure:
        """KFD's init_mqd and update_mqd, without the saving of waves."""
        chip, hqd = self._chip, self._gc.within("CP_HQD_")
        end_of_pipe = chip.mc_address(chip.layout.end_of_pipe_buffers.address + slot * GPU_PAGE_BYTES)
        members = {f"compute_static_thread_mgmt_se{engine}": ALL_ONES for engine in range(SHADER_ENGINE_MASKS)}
        for name, value in {
            "cp_mqd_base_addr": address,
            "cp_hqd_pq_base": ring.base >> BASE_SHIFT,
            "cp_hqd_pq_rptr_report_addr": ring.read_pointer,
            "cp_hqd_pq_wptr_poll_addr": ring.write_pointer,
            "cp_hqd_eop_base_addr": end_of_pipe >> BASE_SHIFT,
        }.items():
            members[f"{name}_lo"], members[f"{name}_hi"] = halves(value)
        return chip.family.mqd(
            header=DESCRIPTOR_HEADER,
            compute_pipelinestat_enable=1,
            cp_mqd_control=self._gc["CP_MQD_CONTROL"].encode(PRIV_STATE=1),
            cp_hqd_vmid=VMID,
            cp_hqd_persistent_state=hqd["PERSISTENT_STATE"].encode(PRELOAD_REQ=1, PRELOAD_SIZE=PRELOAD_SIZE),
            cp_hqd_pipe_priority=NORMAL_PIPE_PRIORITY,
            cp_hqd_queue_priority=NORMAL_QUEUE_PRIORITY,
            cp_hqd_quantum=hqd["QUANTUM"].encode(QUANTUM_EN=1, QUANTUM_SCALE=1, QUANTUM_DURATION=1),
            cp_hqd_pq_control=hqd["PQ_CONTROL"].encode(
                QUEUE_SIZE=_size_field(ring.size), RPTR_BLOCK_SIZE=5, UNORD_DISPATCH=1
            ),
            cp_hqd_pq_doorbell_control=hqd["PQ_DOORBELL_CONTROL"].encode(
                DOORBELL_OFFSET=self.doorbell(slot) * WORDS_PER_DOORBELL, DOORBELL_EN=1
            ),
            cp_hqd_ib_control=hqd["IB_CONTROL"].encode(MIN_IB_AVAIL_SIZE=3),
            cp_hqd_eop_control=hqd["EOP_CONTROL"].encode(EOP_SIZE=_size_field(GPU_PAGE_BYTES)),
            cp_hqd_hq_status0=SET_UP_DISPATCH_POINTER,
            **members,
        )
