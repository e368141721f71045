"""The packet processor of an AQL queue (the HSA system architecture specification; ROCr's amd_aql_queue.cpp).

It is the MEC with other firmware entry points: a dispatch packet programs the COMPUTE registers, and a vendor packet
calls PM4. Every XCC of the card runs the queue. They share out a dispatch's workgroups, and each runs all of the PM4.
"""

from __future__ import annotations

import ctypes
import operator
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from baregpu.autogen import hsa, kfd, pm4
from baregpu.mockgpu.amd import aql_dispatch
from baregpu.mockgpu.amd.aql_header import HEADER_MASK, TYPE_MASK, Header
from baregpu.mockgpu.amd.card import clock_counter
from baregpu.mockgpu.amd.packets import IllegalPacket, constant_name
from baregpu.mockgpu.amd.pm4 import Pm4Processor
from baregpu.mockgpu.amd.processor import Ring, Wiring
from baregpu.mockgpu.amd.symbols import KernelNames
from baregpu.mockgpu.memory import AddressSpace, MemoryFault
from baregpu.mockgpu.rdna import IllegalInstruction, Launch
from baregpu.mockgpu.sanitizer.caches import NO_FLUSH, Path

if TYPE_CHECKING:
    from baregpu.mockgpu.counts.results import Log
    from baregpu.mockgpu.sanitizer.shadow import Checks

PACKET_WORDS = 16
PACKET_BYTES = 64
WORDS_AFTER_JUMP = 10

# What the firmware stores in queue_inactive_signal (ROCr's DynamicQueueEventsHandler).
SCRATCH_WANTED = {64: 0x1, 32: 0x400}
SCRATCH_RETURNED = 0x200
INACTIVE_CODES = {
    kfd.EC_QUEUE_PACKET_DISPATCH_DIM_INVALID: 0x2,
    kfd.EC_QUEUE_PACKET_DISPATCH_GROUP_SEGMENT_SIZE_INVALID: 0x4,
    kfd.EC_QUEUE_PACKET_DISPATCH_CODE_INVALID: 0x8,
    kfd.EC_QUEUE_PACKET_UNSUPPORTED: 0x20,
    kfd.EC_QUEUE_PACKET_DISPATCH_WORK_GROUP_SIZE_INVALID: 0x40,
    kfd.EC_QUEUE_PACKET_DISPATCH_REGISTER_INVALID: 0x80,
    kfd.EC_QUEUE_PACKET_VENDOR_UNSUPPORTED: 0x100,
    kfd.EC_QUEUE_WAVE_ILLEGAL_INSTRUCTION: 0x40000000,  # This one is the trap handler's.
}

_CONDITIONS: dict[int, Callable[[int, int], bool]] = {
    hsa.HSA_SIGNAL_CONDITION_EQ: operator.eq,
    hsa.HSA_SIGNAL_CONDITION_NE: operator.ne,
    hsa.HSA_SIGNAL_CONDITION_LT: operator.lt,
    hsa.HSA_SIGNAL_CONDITION_GTE: operator.ge,
}
_VALUE, _START_TIME, _END_TIME = (vars(hsa.amd_signal_t)[name].offset for name in ("value", "start_ts", "end_ts"))
_READ_INDEX: int = vars(hsa.amd_queue_t)["read_dispatch_id"].offset
_PROFILING = hsa.AMD_QUEUE_PROPERTIES["ENABLE_PROFILING"].mask
_SCRATCH_ONCE = hsa.AMD_QUEUE_PROPERTIES["USE_SCRATCH_ONCE"].mask


class AqlProcessor(Pm4Processor):
    """Its position counts packets."""

    def __init__(self, wiring: Wiring, *, has_eop_buffer: bool, write_index_address: int) -> None:
        super().__init__(wiring, has_eop_buffer=has_eop_buffer, xccs=range(wiring.card.xccs))
        self._write_index_address = write_index_address
        self._late_release = NO_FLUSH
        self._names = KernelNames(wiring.space)
        self._dispatched = hsa.hsa_kernel_dispatch_packet_t()
        self._rung = 0
        self._limit = 0
        """The packets before this one are known to the processor."""
        self._handlers: dict[int, Callable[[bytes, int], None]] = {
            hsa.HSA_PACKET_TYPE_KERNEL_DISPATCH: self._kernel_dispatch,
            hsa.HSA_PACKET_TYPE_BARRIER_AND: self._barrier_and,
            hsa.HSA_PACKET_TYPE_BARRIER_OR: self._barrier_or,
            hsa.HSA_PACKET_TYPE_VENDOR_SPECIFIC: self._vendor_packet,
        }

    def work(self) -> None:
        while True:
            address = self._await_packet()
            packet = self.space.read(address, PACKET_BYTES)
            header = Header.decode(int.from_bytes(packet[:2], "little"))
            try:
                self._run_packet(header, packet, address)
            except Exception as error:
                name = constant_name(hsa, "HSA_PACKET_TYPE_", header.kind)
                error.add_note(f"in AQL packet {self.position}, of type {name}")
                raise

    def wait(self, condition: Callable[[], bool]) -> None:
        """Producers may reserve more slots than the ring has, so there is no overrun to look for."""
        if not condition():
            self.watch_until(condition)

    def run_waves(
        self, launch: Launch, space: AddressSpace, checks: Checks | None = None, log: Log | None = None
    ) -> None:
        """The packet tells more than the registers do: the kernel's descriptor, and its exact shared memory."""
        packet = self._dispatched
        if checks and not checks.kernel:
            name = self._names.name(packet.kernel_object)
            checks = replace(checks, kernel=name, shared_bytes=packet.group_segment_size)
        try:
            super().run_waves(launch, space, checks, log)
        except (MemoryFault, IllegalInstruction) as error:
            if name := self._names.name(packet.kernel_object):
                error.add_note(f"in kernel {name!r}")
            raise

    def report_inactive(self, exception: int) -> bool:
        """Tell the runtime which of KFD's EC_QUEUE exceptions has halted the queue, if it gave a signal for that."""
        signal = self._descriptor().queue_inactive_signal.handle
        if signal:
            self._set_signal(signal, INACTIVE_CODES[exception])
        return bool(signal)

    def _await_packet(self) -> int:
        """The address of the next packet, once its producer has made it valid."""
        if self.stopped or not self._has_packet():
            self.sleep_until(self._has_packet, announced=self.wiring.doorbell.announced)
            if not self.wiring.doorbell.announced:
                self.announce(self._rung - 1)
        while not (address := self._valid_slot()):
            self.watch_until(lambda: bool(self._valid_slot()))
        if (written := self.space.load64(self._write_index_address)) <= self.position:
            raise IllegalPacket(
                f"the doorbell announces packet {self.position}, but the write index in memory is {written}; "
                "a producer advances it first (HSA system architecture, queue mechanics)"
            )
        return address

    def _has_packet(self) -> bool:
        if (rung := self.wiring.doorbell.read()) != self._rung:
            # Several producers ring in any order, and one's store may hide another's, so memory counts too.
            self._rung = rung
            self._limit = max(self._limit, rung, self.space.load64(self._write_index_address))
        return self.ring is not None and self.position < self._limit

    def _valid_slot(self) -> int | None:
        ring: Ring | None = self.ring
        if ring is None:
            return None
        address = ring.address + self.position % (ring.words // PACKET_WORDS) * PACKET_BYTES
        return None if self.space.load32(address) & TYPE_MASK == hsa.HSA_PACKET_TYPE_INVALID else address

    def _run_packet(self, header: Header, packet: bytes, address: int) -> None:
        if header.kind not in self._handlers:
            raise IllegalPacket("a GPU does not run this type (hsa.h)", kfd.EC_QUEUE_PACKET_UNSUPPORTED)
        if max(header.acquire, header.release) > hsa.HSA_FENCE_SCOPE_SYSTEM:
            raise IllegalPacket("fence scope 3 is undefined (hsa.h)", kfd.EC_QUEUE_PACKET_UNSUPPORTED)
        started = clock_counter()
        self._run_fenced(header, packet, address)
        # A kernel reads its packet in the ring, so the slot is given back only now.
        first_word = int.from_bytes(packet[:4], "little")
        self.space.store32(address, first_word & ~HEADER_MASK | hsa.HSA_PACKET_TYPE_INVALID)
        self.store(self.wiring.read_pointer_address, 8, self.position + 1)
        if signal := int.from_bytes(packet[-8:], "little"):
            self._complete(signal, started)
        if header.kind == hsa.HSA_PACKET_TYPE_KERNEL_DISPATCH:
            self._return_scratch(hsa.hsa_kernel_dispatch_packet_t.from_buffer_copy(packet))
        self.position += 1

    def _run_fenced(self, header: Header, packet: bytes, address: int) -> None:
        """Only a kernel lets later packets start before it ends, and so before its release fence."""
        acquire, release = self.caches.acquire(header.acquire), self.caches.release(header.release)
        self.order.reach(self.position - 1)  # The doorbell names the last packet, and not the one after it.
        if header.barrier:
            self.order.drain(*Path, flush=self._late_release)
            self._late_release = NO_FLUSH
        self.order.drain(flush=acquire)
        self._handlers[header.kind](packet, address)
        if header.kind == hsa.HSA_PACKET_TYPE_KERNEL_DISPATCH:
            self._late_release |= release
        else:
            self.order.drain(flush=acquire | release)  # A barrier packet acquires once its signals have come.

    def _complete(self, signal: int, started: int) -> None:
        if self._descriptor().queue_properties & _PROFILING:
            self.space.store64(signal + _START_TIME, started)
            self.space.store64(signal + _END_TIME, clock_counter())
        record = self._signal_record(signal)  # First: whoever sees the new value may free it.
        self.atomic(pm4.TC_OP_ATOMIC_SUB_64, signal + _VALUE, 1, 0, Path.SHADER, loop=False, flush=self._late_release)
        self._raise_event(record)

    def _set_signal(self, signal: int, value: int) -> None:
        record = self._signal_record(signal)
        self.store(signal + _VALUE, 8, value)
        self._raise_event(record)

    def _signal_record(self, signal: int) -> hsa.amd_signal_t:
        return hsa.amd_signal_t.from_buffer_copy(self.space.read(signal, ctypes.sizeof(hsa.amd_signal_t)))

    def _signal_value(self, signal: int) -> int:
        return ctypes.c_int64(self.space.load64(signal + _VALUE)).value

    def _raise_event(self, record: hsa.amd_signal_t) -> None:
        if record.event_mailbox_ptr:
            self.space.store64(record.event_mailbox_ptr, record.event_id)
            self.wiring.interrupt(record.event_id)

    def _descriptor(self) -> hsa.amd_queue_t:
        """The firmware's part of amd_queue_t, which follows the read index. The rest is left zero."""
        tail = self.space.read(self.wiring.read_pointer_address, ctypes.sizeof(hsa.amd_queue_t) - _READ_INDEX)
        return hsa.amd_queue_t.from_buffer_copy(bytes(_READ_INDEX) + tail)

    def _kernel_dispatch(self, packet: bytes, address: int) -> None:
        request = aql_dispatch.Request(packet, address, self.position, self.space)
        queue = self._descriptor()
        while shortage := request.scratch_shortage(queue):
            signal = queue.queue_inactive_signal.handle
            if not signal:
                raise IllegalPacket(f"{shortage}, and no queue_inactive_signal to ask for more (amd_hsa_queue.h)")
            self._ask_runtime(signal, SCRATCH_WANTED[request.wave_size])
            queue = self._descriptor()
        queue_address = self.wiring.read_pointer_address - queue.read_dispatch_id_field_base_byte_offset
        self._dispatched = request.packet
        self.dispatch(*request.program(self.registers, queue, queue_address))

    def _ask_runtime(self, signal: int, code: int) -> None:
        self._set_signal(signal, code)
        self.wait(lambda: self._signal_value(signal) == 0)

    def _return_scratch(self, packet: hsa.hsa_kernel_dispatch_packet_t) -> None:
        """Scratch that was lent for one dispatch goes back, and the queue rests until the runtime has taken it."""
        if packet.private_segment_size:
            queue = self._descriptor()
            if queue.queue_properties & _SCRATCH_ONCE and queue.queue_inactive_signal.handle:
                self._set_signal(queue.queue_inactive_signal.handle, SCRATCH_RETURNED)
                self.wait(lambda: not self._descriptor().queue_properties & _SCRATCH_ONCE)

    def _barrier_and(self, packet: bytes, address: int) -> None:
        for signal in _dependencies(packet):
            self._await_any([signal], operator.not_)

    def _barrier_or(self, packet: bytes, address: int) -> None:
        """A null signal is never satisfied here (hsa.h)."""
        self._await_any(_dependencies(packet), operator.not_)

    def _await_any(self, signals: list[int], holds: Callable[[int], bool]) -> None:
        ready: list[int] = []

        def look() -> bool:
            ready[:] = [signal for signal in signals if holds(self._signal_value(signal))]
            return bool(ready)

        self.wait(look)
        for signal in ready:
            self.order.acquired(signal + _VALUE, lambda value: holds(ctypes.c_int64(value).value))

    def _vendor_packet(self, packet: bytes, address: int) -> None:
        kind = hsa.hsa_amd_vendor_packet_header_t.from_buffer_copy(packet).AmdFormat
        if kind == hsa.HSA_AMD_PACKET_TYPE_PM4_IB:
            self._call_pm4(hsa.amd_aql_pm4_ib_t.from_buffer_copy(packet))
        elif kind == hsa.HSA_AMD_PACKET_TYPE_BARRIER_VALUE:
            self._barrier_value(hsa.hsa_amd_barrier_value_packet_t.from_buffer_copy(packet))
        else:
            hint = "" if any(packet) else "; a slot that is not ready has the type INVALID, not zeros"
            raise _unsupported(f"AMD's format {kind} is unknown (hsa_ext_amd.h){hint}")

    def _call_pm4(self, packet: hsa.amd_aql_pm4_ib_t) -> None:
        jump = array("I", packet.ib_jump_cmd)
        header = pm4.HEADER.decode(jump[0])
        if any(header[name] != value for name, value in pm4.INDIRECT_BUFFER.header.items()):
            raise _unsupported(f"{jump[0]:#010x} is not the header of INDIRECT_BUFFER (ROCr's ExecutePM4)")
        if packet.dw_cnt_remain != WORDS_AFTER_JUMP:
            raise _unsupported(f"dw_cnt_remain is {packet.dw_cnt_remain}, not {WORDS_AFTER_JUMP} (ROCr's ExecutePM4)")
        self.indirect_buffer(jump)

    def _barrier_value(self, packet: hsa.hsa_amd_barrier_value_packet_t) -> None:
        if packet.cond not in _CONDITIONS:
            raise _unsupported(f"condition {packet.cond} is undefined (hsa.h)")
        if signal := packet.signal.handle:
            self._await_any([signal], lambda value: _CONDITIONS[packet.cond](value & packet.mask, packet.value))


def _dependencies(packet: bytes) -> list[int]:
    """Both kinds of barrier have one layout."""
    return [
        signal.handle for signal in hsa.hsa_barrier_and_packet_t.from_buffer_copy(packet).dep_signal if signal.handle
    ]


def _unsupported(reason: str) -> IllegalPacket:
    return IllegalPacket(reason, kfd.EC_QUEUE_PACKET_VENDOR_UNSUPPORTED)
