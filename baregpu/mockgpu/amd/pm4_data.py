"""The PM4 packets that set registers, move data, wait, and work on caches. pm4.py names the sources.

gfx12 reserves the bits of the L1 and metadata caches, but ignores them: gfx_v12_0_emit_mem_sync still sets them.
"""

from __future__ import annotations

import time
from array import array

from baregpu.autogen import pm4, pm4_gfx9
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.amd.card import clock_counter
from baregpu.mockgpu.amd.dispatch import ComputeRegisters
from baregpu.mockgpu.amd.mmio import HostDataPath
from baregpu.mockgpu.amd.packets import Fields, IllegalPacket, Words, comparison
from baregpu.mockgpu.amd.processor import Handler, Processor, Wiring
from baregpu.mockgpu.memory import Access, FaultReason, MemoryFault
from baregpu.mockgpu.sanitizer.caches import Path

REGISTER_MASK = 0x3FFFF

# RELEASE_MEM values that PAL has and nvd.h lacks.
DATA_SEL_SYSTEM_CLOCK = 4
DATA_SEL_ATOMIC_ADD_32 = 7
INT_SEL_UNCONDITIONAL = 4
_INTERRUPTING = {
    pm4.PACKET3_RELEASE_MEM__INT_SEL__SEND_INTERRUPT_ONLY,
    pm4.PACKET3_RELEASE_MEM__INT_SEL__SEND_INTERRUPT_AFTER_WRITE_CONFIRM,
    INT_SEL_UNCONDITIONAL,
}

# The events of a compute queue, each with the index that it needs (PAL's gfx9CmdUtil.cpp).
_RELEASE_EVENTS = {
    pm4.CACHE_FLUSH_TS: pm4.PACKET3_RELEASE_MEM__EVENT_INDEX__END_OF_PIPE,
    pm4.CACHE_FLUSH_AND_INV_TS_EVENT: pm4.PACKET3_RELEASE_MEM__EVENT_INDEX__END_OF_PIPE,
    pm4.BOTTOM_OF_PIPE_TS: pm4.PACKET3_RELEASE_MEM__EVENT_INDEX__END_OF_PIPE,
    pm4.CS_DONE: pm4.PACKET3_RELEASE_MEM__EVENT_INDEX__SHADER_DONE,
}
_PLAIN_EVENTS = {
    pm4.CS_PARTIAL_FLUSH: pm4.PACKET3_EVENT_WRITE__EVENT_INDEX__CS_PARTIAL_FLUSH,
    pm4.PIPELINESTAT_START: pm4.PACKET3_EVENT_WRITE__EVENT_INDEX__OTHER,
    pm4.PIPELINESTAT_STOP: pm4.PACKET3_EVENT_WRITE__EVENT_INDEX__OTHER,
    pm4.THREAD_TRACE_MARKER: pm4.PACKET3_EVENT_WRITE__EVENT_INDEX__OTHER,
}
_DMA_MEMORY = (pm4.PACKET3_DMA_DATA__SEL__ADDRESS, pm4.PACKET3_DMA_DATA__SEL__ADDRESS_USING_L2)
_SH_REGISTER_MASK = (1 << pm4.SET_SH_REG["reg_offset"].width) - 1


class DataProcessor(Processor):
    def __init__(self, wiring: Wiring, registers: ComputeRegisters, has_eop_buffer: bool) -> None:
        super().__init__(wiring)
        self.layouts = pm4_gfx9 if wiring.card.cdna else pm4
        """Has this generation's ACQUIRE_MEM and RELEASE_MEM, whose cache fields differ."""
        self.registers = registers
        self._has_eop_buffer = has_eop_buffer
        self._mmio = HostDataPath()
        self._atomic_result = 0
        self._fixed_length: dict[int, tuple[int, Handler]] = {
            pm4.PACKET3_ACQUIRE_MEM: (self.layouts.ACQUIRE_MEM.words, self._acquire_mem),
            pm4.PACKET3_ATOMIC_MEM: (pm4.ATOMIC_MEM.words, self._atomic_mem),
            pm4.PACKET3_COPY_DATA: (pm4.COPY_DATA.words, self._copy_data),
            pm4.PACKET3_DMA_DATA: (pm4.DMA_DATA.words, self._dma_data),
            pm4.PACKET3_RELEASE_MEM: (pm4.RELEASE_MEM.words, self._release_mem),
            pm4.PACKET3_WAIT_REG_MEM: (pm4.WAIT_REG_MEM.words, self._wait_reg_mem),
            pm4.PACKET3_WAIT_REG_MEM64: (pm4.WAIT_REG_MEM64.words, self._wait_reg_mem64),
        }
        self._least_length: dict[int, tuple[int, Handler]] = {
            pm4.PACKET3_NOP: (1, self.skip),
            pm4.PACKET3_EVENT_WRITE: (pm4.EVENT_WRITE.words, self._event_write),
            pm4.PACKET3_SET_SH_REG: (pm4.SET_SH_REG.words + 1, self._set_sh_reg),
            pm4.PACKET3_SET_SH_REG_INDEX: (pm4.SET_SH_REG.words + 1, self._set_sh_reg),
            pm4.PACKET3_SET_UCONFIG_REG: (pm4.SET_UCONFIG_REG.words + 1, self._set_uconfig_reg),
            pm4.PACKET3_WRITE_DATA: (pm4.WRITE_DATA.words + 1, self._write_data),
        }

    def _set_sh_reg(self, words: Words) -> None:
        self.registers.write(words[1] & _SH_REGISTER_MASK, words[2:])

    def _set_uconfig_reg(self, words: Words) -> None:
        first = pm4.PACKET3_SET_UCONFIG_REG_START + Fields(pm4.SET_UCONFIG_REG, words)["reg_offset"]
        self._write_registers(first, words[pm4.SET_UCONFIG_REG.words :])

    def _write_registers(self, first: int, values: Words) -> None:
        if pm4.PACKET3_SET_SH_REG_START <= first < pm4.PACKET3_SET_SH_REG_END:
            self.registers.write(first - pm4.PACKET3_SET_SH_REG_START, values)
        else:
            for register, value in enumerate(values, first):
                self._mmio.write(register, value)

    def _event_write(self, words: Words) -> None:
        packet = Fields(pm4.EVENT_WRITE, words)
        _check_event(packet, _PLAIN_EVENTS)
        if packet["event_type"] == pm4.CS_PARTIAL_FLUSH:
            self.order.drain(Path.SHADER)

    def _acquire_mem(self, words: Words) -> None:
        """It does not wait for kernels."""
        self.order.drain(flush=self.caches.controlled(self.layouts.ACQUIRE_MEM, int.from_bytes(words, "little")))

    def _release_mem(self, words: Words) -> None:
        packet = Fields(self.layouts.RELEASE_MEM, words)
        _check_event(packet, _RELEASE_EVENTS)
        if not self._has_eop_buffer:
            raise MemoryFault(0, Access.WRITE, FaultReason.UNMAPPED, "the queue has no EOP buffer to hold the event")
        if packet["dst_sel"] > pm4.PACKET3_RELEASE_MEM__DST_SEL__TC_L2:
            raise packet.unmodelled("dst_sel")
        interrupt = packet["int_sel"]
        if interrupt > INT_SEL_UNCONDITIONAL:
            raise packet.unmodelled("int_sel")
        selected = packet["data_sel"]
        flush = self.caches.controlled(self.layouts.RELEASE_MEM, int.from_bytes(words, "little"))

        def store(size: int, value: int) -> None:
            self.store(packet.aligned("address", size, "PAL"), size, value, Path.SHADER, flush=flush)

        if selected == pm4.PACKET3_RELEASE_MEM__DATA_SEL__SEND_32_BIT_LOW:
            store(4, packet["data"])
        elif selected == pm4.PACKET3_RELEASE_MEM__DATA_SEL__SEND_64_BIT_DATA:
            store(8, packet["data"])
        elif selected == pm4.PACKET3_RELEASE_MEM__DATA_SEL__SEND_GPU_CLOCK_COUNTER:
            store(8, clock_counter())
        elif selected == DATA_SEL_SYSTEM_CLOCK:
            store(8, time.monotonic_ns())
        elif selected == DATA_SEL_ATOMIC_ADD_32:
            self.atomic(
                pm4.TC_OP_ATOMIC_ADD_32, packet["address"], packet["data"], 0, Path.SHADER, loop=False, flush=flush
            )
        elif selected != pm4.PACKET3_RELEASE_MEM__DATA_SEL__NONE:
            raise packet.unmodelled("data_sel")
        if interrupt in _INTERRUPTING:
            self.wiring.interrupt(packet["int_ctxid"])

    def _wait_reg_mem(self, words: Words) -> None:
        self._wait_for(Fields(pm4.WAIT_REG_MEM, words), 4)

    def _wait_reg_mem64(self, words: Words) -> None:
        self._wait_for(Fields(pm4.WAIT_REG_MEM64, words), 8)

    def _wait_for(self, packet: Fields, size: int) -> None:
        holds, reference, mask = comparison(packet["function"]), packet["reference"], packet["mask"]
        operation = packet["operation"]
        if packet["mem_space"] == pm4.PACKET3_WAIT_REG_MEM__MEM_SPACE__MEMORY_SPACE:
            if operation != pm4.PACKET3_WAIT_REG_MEM__OPERATION__WAIT_MEM_PREEMPTABLE:
                packet.require_zero("operation")
            address = packet.aligned("address", size, "PAL")
            self.wait_for_word(address, size, lambda value: holds(value & mask, reference))
            return
        packet.require_zero("mem_space")
        register = packet["address"] & REGISTER_MASK
        if operation == pm4.PACKET3_WAIT_REG_MEM__OPERATION__WR_WAIT_WR_REG:
            self._mmio.write(register, reference)
            register = packet["address"] >> 32 & REGISTER_MASK
        else:
            packet.require_zero("operation")
        self.wait(lambda: holds(self._mmio.read(register) & mask, reference))

    def _write_data(self, words: Words) -> None:
        packet, data = Fields(pm4.WRITE_DATA, words), words[pm4.WRITE_DATA.words :]
        if packet["addr_incr"] == pm4.PACKET3_WRITE_DATA__ADDR_INCR__DO_NOT_INCREMENT_ADDRESS:
            data = data[-1:]
        if packet["dst_sel"] in (pm4.PACKET3_WRITE_DATA__DST_SEL__MEMORY, pm4.PACKET3_WRITE_DATA__DST_SEL__TC_L2):
            self.store_words(packet.aligned("address", 4, "PAL"), data)
        elif packet["dst_sel"] == pm4.PACKET3_WRITE_DATA__DST_SEL__MEM_MAPPED_REGISTER:
            self._write_registers(packet["address"] & REGISTER_MASK, data)
        else:
            raise packet.unmodelled("dst_sel")

    def _copy_data(self, words: Words) -> None:
        packet = Fields(pm4.COPY_DATA, words)
        size = 8 if packet["count_sel"] == pm4.PACKET3_COPY_DATA__COUNT_SEL__64_BITS_OF_DATA else 4
        value = self._copy_data_source(packet, size)
        if packet["dst_sel"] in (pm4.PACKET3_COPY_DATA__DST_SEL__TC_L2, pm4.PACKET3_COPY_DATA__DST_SEL__TC_L2_OBSOLETE):
            self.store(packet.aligned("dst", size, "PAL"), size, value)
        elif packet["dst_sel"] == pm4.PACKET3_COPY_DATA__DST_SEL__MEM_MAPPED_REGISTER:
            values = array("I", value.to_bytes(8, "little")[:size])
            self._write_registers(packet["dst"] & REGISTER_MASK, values)
        else:
            raise packet.unmodelled("dst_sel")

    def _copy_data_source(self, packet: Fields, size: int) -> int:
        match packet["src_sel"]:
            case pm4.PACKET3_COPY_DATA__SRC_SEL__TC_L2 | pm4.PACKET3_COPY_DATA__SRC_SEL__TC_L2_OBSOLETE:
                return self.space.atomic("load", packet.aligned("src", size, "PAL"), size)
            case pm4.PACKET3_COPY_DATA__SRC_SEL__IMMEDIATE_DATA:
                return packet["src"]
            case pm4.PACKET3_COPY_DATA__SRC_SEL__ATOMIC_RETURN_DATA:
                return self._atomic_result
            case pm4.PACKET3_COPY_DATA__SRC_SEL__GPU_CLOCK_COUNT:
                return clock_counter()
            case pm4.PACKET3_COPY_DATA__SRC_SEL__SYSTEM_CLOCK_COUNT:
                return time.monotonic_ns()
            case pm4.PACKET3_COPY_DATA__SRC_SEL__MEM_MAPPED_REGISTER:
                return self._mmio.read(packet["src"] & REGISTER_MASK)
        raise packet.unmodelled("src_sel")

    def _dma_data(self, words: Words) -> None:
        packet = Fields(pm4.DMA_DATA, words)
        packet.require_zero("sas", "das", "saic", "daic")
        size, path = packet["byte_count"], self.caches.dma_path
        if packet["raw_wait"]:
            self.order.drain(path)
        if packet["dst_sel"] == pm4.PACKET3_DMA_DATA__DST_SEL__NOWHERE and packet["src_sel"] in _DMA_MEMORY:
            self.space.check(packet["src"], size, Access.READ)  # A prefetch into L2.
        elif packet["dst_sel"] not in _DMA_MEMORY:
            raise packet.unmodelled("dst_sel")
        elif packet["src_sel"] in _DMA_MEMORY:
            self.copy(packet["dst"], packet["src"], size, path)
        elif packet["src_sel"] == pm4.PACKET3_DMA_DATA__SRC_SEL__DATA:
            source = "Mesa's si_cp_dma.c and radv_cp_dma.c"
            if size % WORD_BYTES:
                raise IllegalPacket(f"a fill of {size} bytes is not whole words ({source})")
            self.fill(packet.aligned("dst", 4, source), packet["src"].to_bytes(8, "little")[:WORD_BYTES], size, path)
        else:
            raise packet.unmodelled("src_sel")
        if packet["cp_sync"]:
            self.order.drain(path)

    def _atomic_mem(self, words: Words) -> None:
        packet = Fields(pm4.ATOMIC_MEM, words)
        if packet["command"] > pm4.PACKET3_ATOMIC_MEM__COMMAND__SEND_AND_CONTINUE:
            raise packet.unmodelled("command")
        loop = packet["command"] == pm4.PACKET3_ATOMIC_MEM__COMMAND__LOOP_UNTIL_COMPARE_SATISFIED
        self._atomic_result = self.atomic(
            packet["atomic"], packet["address"], packet["src_data"], packet["cmp_data"], loop=loop
        )


def _check_event(packet: Fields, indices: dict[int, int]) -> None:
    event, index = packet["event_type"], packet["event_index"]
    if event not in indices:
        raise packet.unmodelled("event_type")
    if index != indices[event]:
        raise IllegalPacket(f"event {event:#x} needs event_index {indices[event]}, not {index} (PAL)")
