"""Fetches packets from indirect buffers, checks their form, and follows jumps and conditions.

Each packet runs to its end before the next: only the sanitizer misses a wait or a flush.
"""

from __future__ import annotations

from abc import abstractmethod
from array import array
from collections.abc import Callable, Container, Iterable
from functools import partial

from baregpu.autogen import adreno_pm4 as pm4
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.adreno.packets import Fields, IllegalPacket, Words, decode_header, packet_name
from baregpu.mockgpu.adreno.registers import WORD_MASK, Registers, check_access
from baregpu.mockgpu.fabric import Fabric, MemoryWorker
from baregpu.mockgpu.failures import page_fault
from baregpu.mockgpu.memory import AddressSpace, MemoryFault

DEEPEST_LEVEL = 2
LONGEST_PAYLOAD = pm4.TYPE7["COUNT"].mask
SIGN = 1 << 31

Handler = Callable[[Words], int | None]
"""Takes what follows the header, and may return how many words to skip after that."""


def at_least(words: int) -> range:
    return range(words, LONGEST_PAYLOAD + 1)


class Chain(Exception):
    """Leaves an indirect buffer for another one, never to return."""

    def __init__(self, address: int, words: int) -> None:
        self.address, self.words = address, words


class Processor(MemoryWorker):
    """The kernel driver's ring is a subclass: its `work` calls the clients' indirect buffers."""

    def __init__(self, name: str, on_failure: Callable[[Exception], None], space: AddressSpace, fabric: Fabric) -> None:
        super().__init__(name, on_failure, space, fabric)
        self.registers = Registers()
        self.payload_address = 0
        self.predicate: bool | None = None
        self.running_program: int | None = None
        """The address of the kernel that runs, or whose failure is being handled."""
        self._level = 0
        self._last = False
        self._decoded: dict[int, tuple[int, Handler]] = {}
        self.register_hooks: dict[int, Callable[[int], None]] = {}
        """What happens before a register takes a value."""
        self.handlers: dict[int, tuple[Container[int], Handler]] = {
            pm4.CP_NOP.opcode: (at_least(0), self.skip),
            pm4.CP_INDIRECT_BUFFER.opcode: ((pm4.CP_INDIRECT_BUFFER.words,), self._call),
            pm4.CP_INDIRECT_BUFFER_CHAIN.opcode: ((pm4.CP_INDIRECT_BUFFER.words,), self._chain),
            pm4.CP_COND_EXEC.opcode: ((pm4.CP_COND_EXEC.words,), self._cond_exec),
            pm4.CP_REG_TEST.opcode: ((pm4.CP_REG_TEST.words,), self._reg_test),
            pm4.CP_COND_REG_EXEC.opcode: ((pm4.CP_COND_REG_EXEC.words,), self._cond_reg_exec),
            pm4.CP_CONTEXT_REG_BUNCH.opcode: (range(0, LONGEST_PAYLOAD, 2), self._reg_bunch),
            pm4.CP_SET_DRAW_STATE.opcode: ((pm4.CP_SET_DRAW_STATE.words,), self._set_draw_state),
            pm4.CP_SET_MODE.opcode: ((1,), self._switch_off),
            pm4.CP_SKIP_IB2_ENABLE_GLOBAL.opcode: ((1,), self._switch_off),
            pm4.CP_SKIP_IB2_ENABLE_LOCAL.opcode: ((1,), self._switch_off),
        }
        """By opcode, with the lengths that the payload may have."""

    @abstractmethod
    def on_page_fault(self, fault: MemoryFault) -> None:
        """A packet's or a kernel's access has faulted. If this returns, the rest of that packet is dropped."""

    def run_indirect_buffer(self, address: int, words: int) -> None:
        self._level += 1
        try:
            while True:
                try:
                    return self._run_packets(address, self._fetch(address, words))
                except Chain as chain:
                    address, words = chain.address, chain.words
        finally:
            self._level -= 1

    def write_registers(self, offsets: Iterable[int], values: Iterable[int]) -> None:
        for offset, value in zip(offsets, values, strict=True):
            check_access(offset, write=True)
            if hook := self.register_hooks.get(offset):
                hook(value)
            self.registers[offset] = value

    def skip(self, words: Words) -> None:
        """The handler of packets that have no effect here."""

    def _fetch(self, address: int, words: int) -> Words:
        if address % WORD_BYTES:
            raise IllegalPacket(f"the indirect buffer at {address:#x} is not aligned to a word (tu_cs_emit_ib)")
        try:
            return array("I", self.space.read(address, words * WORD_BYTES))
        except MemoryFault as fault:
            fault.add_note("while fetching packets")
            raise

    def _run_packets(self, address: int, words: Words) -> None:
        start, end, decoded = 0, len(words), self._decoded
        while start < end:
            self.check_stopped()
            header, place = words[start], address + start * WORD_BYTES
            try:
                if header not in decoded:
                    decoded[header] = self._decode(header)
                count, handler = decoded[header]
                start += 1 + count
                if start > end:
                    raise IllegalPacket(f"it ends {start - end} words after its indirect buffer")
                self.payload_address, self._last = place + WORD_BYTES, start == end
                if (start := start + (handler(words[start - count : start]) or 0)) > end:
                    raise IllegalPacket("it skips beyond its indirect buffer (tu_cond_exec_start)")
            except Chain:
                raise
            except Exception as error:
                error.add_note(f"in {packet_name(header)} at {place:#x}")
                # What comes out of a call has been offered already, or is a fault in fetching.
                if not (fault := page_fault(error)) or handler == self._call:
                    raise
                self.on_page_fault(fault)
                self.running_program = None

    def _decode(self, word: int) -> tuple[int, Handler]:
        writes_registers, subject, count = decode_header(word)
        if writes_registers:
            return count, self._register_writer(range(subject, subject + count))
        if subject not in self.handlers:
            raise IllegalPacket("this opcode is not one of this chip's, or the mock does not model it")
        lengths, handler = self.handlers[subject]
        if count not in lengths:
            raise IllegalPacket(f"this packet cannot have {count} words after its header (adreno_pm4.xml)")
        return count, handler

    def _register_writer(self, offsets: range) -> Handler:
        if not offsets:
            raise IllegalPacket("a type-4 packet writes at least one register (pm4_pkt4_hdr)")
        if any(offset in self.register_hooks for offset in offsets):
            return partial(self.write_registers, offsets)
        for offset in offsets:
            check_access(offset, write=True)
        return lambda values: self.registers.update(zip(offsets, values, strict=True))

    def _reg_bunch(self, words: Words) -> None:
        self.write_registers(words[::2], words[1::2])

    def _switch_off(self, words: Words) -> None:
        if words[0]:
            raise IllegalPacket("the mock models only the value 0, since the others are for drawing")

    def _set_draw_state(self, words: Words) -> None:
        packet = Fields(pm4.CP_SET_DRAW_STATE, words)
        if packet["COUNT"] or not packet["DISABLE_ALL_GROUPS"]:
            raise IllegalPacket("the mock models only DISABLE_ALL_GROUPS")

    def _call(self, words: Words) -> None:
        if self._level >= DEEPEST_LEVEL:
            raise IllegalPacket("a submission is IB1 and may call IB2, but there is no third level (qrisc/README.rst)")
        self.run_indirect_buffer(*_target(words))

    def _chain(self, words: Words) -> None:
        if not self._last:
            raise IllegalPacket("it must be the last packet of its buffer (adreno_pm4.xml)")
        raise Chain(*_target(words))

    def _cond_exec(self, words: Words) -> int:
        packet = Fields(pm4.CP_COND_EXEC, words)
        flag, then = (
            self.space.load32(packet.aligned(name, WORD_BYTES, "it reads a word"))
            for name in ("BOOL_ADDR", "TIMESTAMP_ADDR")
        )
        return 0 if flag and (packet["ACTIVE_TIMESTAMP"] - then) & WORD_MASK < SIGN else packet["DWORDS"]

    def _reg_test(self, words: Words) -> None:
        packet = Fields(pm4.CP_REG_TEST, words)
        if name := packet.first_set("SOURCE PRED_BIT PRED_UPDATE"):
            raise IllegalPacket(f"{name} is for later chips (adreno_pm4.xml)")
        self.predicate = bool(self.registers.read(packet["REG"])[0] >> packet["BIT"] & 1)

    def _cond_reg_exec(self, words: Words) -> int:
        packet = Fields(pm4.CP_COND_REG_EXEC, words)
        if packet["MODE"] != pm4.PRED_TEST or packet["PRED_BIT"]:
            raise IllegalPacket("the mock models only the mode PRED_TEST, with this chip's one predicate")
        if self.predicate is None:
            raise IllegalPacket("no CP_REG_TEST of this submission has set the predicate (adreno_pm4.xml)")
        return 0 if self.predicate else packet["DWORDS"]


def _target(words: Words) -> tuple[int, int]:
    packet = Fields(pm4.CP_INDIRECT_BUFFER, words)
    if words[-1] != packet["IB_SIZE"] or not words[-1]:
        most = (1 << pm4.CP_INDIRECT_BUFFER["IB_SIZE"].width) - 1
        raise IllegalPacket(
            f"an indirect buffer has 1 to {most} words, not {words[-1]} (adreno_pm4.xml, tu_cs_emit_ib)"
        )
    return packet["IB_BASE"], packet["IB_SIZE"]
