"""The packets that wait, flush caches, and move words between memory and registers.

What each cache operation is good for follows turnip's tu_flush_for_access. UCHE is the sanitizer's L2.
"""

from __future__ import annotations

import operator
from array import array
from collections.abc import Callable

from baregpu.autogen import adreno_pm4 as pm4
from baregpu.core.registers import WORD_BITS, WORD_BYTES
from baregpu.mockgpu.adreno.card import always_on_counter
from baregpu.mockgpu.adreno.packets import Fields, IllegalPacket, Words
from baregpu.mockgpu.adreno.processor import SIGN, Processor, at_least
from baregpu.mockgpu.adreno.registers import WORD_MASK
from baregpu.mockgpu.adreno.uche import StateFetches
from baregpu.mockgpu.fabric import Fabric
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.sanitizer.caches import NO_FLUSH, Flush, Path

COUNTER_BYTES = 8
ADDRESS_WORDS = 2

_COMPARISONS: dict[int, Callable[[int, int], bool]] = {
    pm4.WRITE_ALWAYS: lambda value, reference: True,
    pm4.WRITE_LT: operator.lt,
    pm4.WRITE_LE: operator.le,
    pm4.WRITE_EQ: operator.eq,
    pm4.WRITE_NE: operator.ne,
    pm4.WRITE_GE: operator.ge,
    pm4.WRITE_GT: operator.gt,
}
# Those that store a word when they are done, and the others (fd_gpu_events in freedreno_gpu_event.h).
_STORING_EVENTS = {
    pm4.CACHE_FLUSH_TS: Flush.WRITE_BACK_L2,
    pm4.PC_CCU_FLUSH_COLOR_TS: NO_FLUSH,  # Only draws and blits write through the CCU.
    pm4.PC_CCU_FLUSH_DEPTH_TS: NO_FLUSH,
    pm4.PC_CCU_RESOLVE_TS: NO_FLUSH,
    pm4.RB_DONE_TS: NO_FLUSH,
}
_SILENT_EVENTS = (
    pm4.CACHE_INVALIDATE,
    pm4.PC_CCU_INVALIDATE_COLOR,
    pm4.PC_CCU_INVALIDATE_DEPTH,
    pm4.DEBUG_LABEL,
    pm4.START_COMPUTE_CTRS,
    pm4.STOP_COMPUTE_CTRS,
)


class DataProcessor(Processor):
    def __init__(self, name: str, on_failure: Callable[[Exception], None], space: AddressSpace, fabric: Fabric) -> None:
        super().__init__(name, on_failure, space, fabric)
        self.fetches = StateFetches(space)
        sums = range(1 + 2 * ADDRESS_WORDS, pm4.CP_MEM_TO_MEM.words + 1, ADDRESS_WORDS)
        self.handlers |= {
            pm4.CP_EVENT_WRITE.opcode: ((1, pm4.CP_EVENT_WRITE.words), self._event_write),
            pm4.CP_MEM_WRITE.opcode: (at_least(ADDRESS_WORDS + 1), self._mem_write),
            pm4.CP_MEM_TO_MEM.opcode: (sums, self._mem_to_mem),
        }
        for layout, handler in (
            (pm4.CP_WAIT_FOR_IDLE, self.wait_for_idle),
            (pm4.CP_WAIT_FOR_ME, self.skip),
            (pm4.CP_WAIT_MEM_WRITES, self._wait_mem_writes),
            (pm4.CP_WAIT_REG_MEM, self._wait_reg_mem),
            (pm4.CP_WAIT_MEM_GTE, self._wait_mem_gte),
            (pm4.CP_COND_WRITE5, self._cond_write),
            (pm4.CP_MEMCPY, self._memcpy),
            (pm4.CP_MEM_TO_REG, self._mem_to_reg),
            (pm4.CP_REG_TO_MEM, self._reg_to_mem),
            (pm4.CP_REG_RMW, self._reg_rmw),
        ):
            self.handlers[layout.opcode] = (layout.words,), handler

    def wait_for_idle(self, words: Words | None = None) -> None:
        # Turnip does nothing else between a kernel's stores and the next one's loads, through textures or not.
        self.order.drain(Path.SHADER, flush=Flush.NEAR)

    def invalidate(self) -> None:
        self.order.post(Flush.L2 | Flush.NEAR)
        self.fetches.invalidate()

    def flush_and_store(self, flush: Flush, address: int, size: int, value: int) -> None:
        self.order.post(flush | Flush.NEAR)
        self.store(address, size, value, Path.SHADER)

    def _event_write(self, words: Words) -> None:
        packet = Fields(pm4.CP_EVENT_WRITE, words)
        event = packet["EVENT"]
        name = pm4.EVENT_NAMES.get(event) or f"{event:#x}"
        if event not in _STORING_EVENTS and event not in _SILENT_EVENTS:
            raise IllegalPacket(f"the mock does not model the event {name}")
        if (event in _STORING_EVENTS) != (len(words) > 1):
            raise IllegalPacket(f"{name} {'takes no' if len(words) > 1 else 'needs an'} address (fd_gpu_events)")
        if event == pm4.CACHE_INVALIDATE:
            self.invalidate()
        elif event in _STORING_EVENTS:
            size, value = (COUNTER_BYTES, always_on_counter()) if packet["TIMESTAMP"] else (WORD_BYTES, words[-1])
            self.flush_and_store(_STORING_EVENTS[event], _word_address(packet, "ADDR"), size, value)

    def _wait_mem_writes(self, words: Words) -> None:
        self.order.drain(Path.QUEUED, flush=Flush.QUEUED_WRITES)

    def _wait_reg_mem(self, words: Words) -> None:
        packet = Fields(pm4.CP_WAIT_REG_MEM, words)
        packet.refuse("WRITE_MEMORY")
        holds = _condition(packet)
        if packet["POLL"] == pm4.POLL_MEMORY:
            self._wait_for_word(_word_address(packet, "POLL_ADDR"), holds)
        else:
            self.watch_until(lambda: holds(self._poll(packet)))

    def _wait_mem_gte(self, words: Words) -> None:
        packet = Fields(pm4.CP_WAIT_MEM_GTE, words)
        least = packet["REF"] ^ SIGN
        self._wait_for_word(_word_address(packet, "POLL_ADDR"), lambda value: value & WORD_MASK ^ SIGN >= least)

    def _wait_for_word(self, address: int, holds: Callable[[int], bool]) -> None:
        if not holds(self.space.load32(address)):
            self.watch_until(lambda: holds(self.space.load32(address)))
        self.order.acquired(address, holds)

    def _poll(self, packet: Fields) -> int:
        if packet["POLL"] == pm4.POLL_MEMORY:
            return self.space.load32(_word_address(packet, "POLL_ADDR"))
        if packet["POLL"] != pm4.POLL_REGISTER:
            raise IllegalPacket("the mock models only POLL_MEMORY and POLL_REGISTER")
        return self.registers.read(packet["POLL_ADDR"])[0]

    def _cond_write(self, words: Words) -> None:
        packet = Fields(pm4.CP_COND_WRITE5, words)
        if not _condition(packet)(self._poll(packet)):
            return
        if packet["WRITE_MEMORY"]:
            self._store_words(_word_address(packet, "WRITE_ADDR"), words[-1:])
        else:
            self.write_registers([packet["WRITE_ADDR"]], words[-1:])

    def _mem_write(self, words: Words) -> None:
        self._store_words(_word_address(Fields(pm4.CP_MEM_WRITE, words), "ADDR"), words[ADDRESS_WORDS:])

    def _mem_to_mem(self, words: Words) -> None:
        packet = Fields(pm4.CP_MEM_TO_MEM, words)
        if packet["WAIT_FOR_MEM_WRITES"]:
            self._wait_mem_writes(words)
        size, total = WORD_BYTES << packet["DOUBLE"], 0
        for source in "ABC"[: len(words) // ADDRESS_WORDS - 1]:
            value = self.space.atomic("load", _word_address(packet, f"SRC_{source}"), size)
            total += -value if packet[f"NEG_{source}"] else value
        result = array("I", (total % (1 << 8 * size)).to_bytes(size, "little"))
        self._store_words(_word_address(packet, "DST"), result)

    def _memcpy(self, words: Words) -> None:
        packet = Fields(pm4.CP_MEMCPY, words)
        destination, source = _word_address(packet, "DST"), _word_address(packet, "SRC")
        self.fetches.bypassed()
        self.copy(destination, source, packet["DWORDS"] * WORD_BYTES, Path.QUEUED)
        self.order.drain(Path.QUEUED)

    def _mem_to_reg(self, words: Words) -> None:
        packet = Fields(pm4.CP_MEM_TO_REG, words)
        count, shift = max(packet["CNT"], 1), 2 * packet["SHIFT_BY_2"]
        values = array("I", self.space.read(_word_address(packet, "SRC"), count * WORD_BYTES))
        self.write_registers(range(packet["REG"], packet["REG"] + count), (v << shift & WORD_MASK for v in values))

    def _reg_to_mem(self, words: Words) -> None:
        packet = Fields(pm4.CP_REG_TO_MEM, words)
        packet.refuse("ACCUMULATE")
        count = max(packet["CNT"], 1)
        count += packet["64B"] and count % 2
        self._store_words(_word_address(packet, "DEST"), array("I", self.registers.read(packet["REG"], count)))

    def _reg_rmw(self, words: Words) -> None:
        packet = Fields(pm4.CP_REG_RMW, words)
        mask, other = (
            self.registers.read(packet[name])[0] if packet[f"{name}_IS_REG"] else packet[name]
            for name in ("SRC0", "SRC1")
        )
        value = (self.registers.read(packet["DST_REG"])[0] & mask if mask else 0) << packet["ROTATE"]
        value = (value | value >> WORD_BITS) & WORD_MASK
        self.wait_for_idle()  # It implies one (adreno_pm4.xml).
        self.write_registers(
            [packet["DST_REG"]], [(value + other) & WORD_MASK if packet["SRC1_ADD"] else value | other]
        )

    def _store_words(self, address: int, words: Words) -> None:
        self.fetches.bypassed()
        if len(words) <= ADDRESS_WORDS:  # Perhaps a signal, which the CPU must never see torn.
            self.store(address, len(words) * WORD_BYTES, int.from_bytes(words, "little"))
        elif not self.sanitizer or self.sanitizer.allows_write(address, len(words) * WORD_BYTES, Path.QUEUED):
            self.order.drain(Path.QUEUED)
            self.space.write(address, words.tobytes())
            self.fabric.written()


def _word_address(packet: Fields, name: str) -> int:
    return packet.aligned(name, WORD_BYTES, "the command processor moves whole words: qrisc/README.rst")


def _condition(packet: Fields) -> Callable[[int], bool]:
    if (compare := _COMPARISONS.get(packet["FUNCTION"])) is None:
        raise IllegalPacket(f"there is no comparison {packet['FUNCTION']} (cp_cond_function in adreno_pm4.xml)")
    # Flipping the sign bit of both sides turns an unsigned comparison into a signed one.
    mask, flip = packet["MASK"], SIGN * packet["SIGNED_COMPARE"]
    reference = packet["REF"] ^ flip
    return lambda value: compare(value & mask ^ flip, reference)
