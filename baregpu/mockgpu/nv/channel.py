"""A channel: its GPFIFO, and the pushbuffers that it points to (dev_pbdma.ref; FIFO_DMA in dev_ram.ref)."""

from __future__ import annotations

import struct
from array import array

from baregpu.autogen import nv_c56f
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.fabric import MemoryWorker
from baregpu.mockgpu.nv.compute import ComputeEngine
from baregpu.mockgpu.nv.copy import CopyEngine
from baregpu.mockgpu.nv.failures import ClassError, HostError
from baregpu.mockgpu.nv.host import Host, host_class
from baregpu.mockgpu.nv.unit import Backlog, Fields, Unit, Words, fields
from baregpu.mockgpu.nv.wiring import Wiring

ENTRY = struct.Struct("<II")
SEGMENT_ADDRESS_BITS = 40
FIRST_ENGINE_METHOD = 0x100
METHOD_LIMIT = 0x4000
COMPUTE_SUBCHANNEL, COPY_SUBCHANNEL = 1, 4
RESERVED_HEADER_BIT = 1 << 12
SUBDEVICE_BIT = 1 << 4  # The first of the mask's bits, which stands for a lone GPU
BLACKWELL_CHANNEL = 0xC96F  # From here on, USERD has only GPPut (clc96f.h).

_GET = nv_c56f.GP_ENTRY0["GET"].mask
_CONDITIONAL = nv_c56f.GP_ENTRY0["FETCH"].mask
_SEQUENCES = ("INC_METHOD", "NON_INC_METHOD", "ONE_INC")


class Channel(MemoryWorker):
    """Its thread starts at once, and does nothing before `enable`."""

    def __init__(self, wiring: Wiring) -> None:
        super().__init__(wiring.name, wiring.on_failure, wiring.space, wiring.fabric)
        self.wiring = wiring
        self._userd = nv_c56f.Nvc56fControl.from_address(wiring.userd_host_address)
        self._reports = wiring.card.channel_class < BLACKWELL_CHANNEL
        self._class = host_class(wiring.card)
        self._enabled = self._rung = self._polls = self._busy = False
        self._get = self._fetched = 0
        self._extended_base = 0
        self._unfinished: Words = array("I")  # A header whose data goes on in the next segment
        self._selected = self._stored_selection = True
        self._backlog = Backlog(self)
        self._host = Host(wiring, self, self._backlog, self._set_reference)
        self._copy = CopyEngine(wiring, self, self._backlog)
        self._compute = ComputeEngine(wiring, wiring.context, self, self._backlog) if wiring.context else None
        self._engine: Unit | None = None
        self.start()

    @property
    def idle(self) -> bool:
        """Whether it has finished all that it was told of."""
        return self.stopped or not (self._has_news() or self._busy)

    def ring(self) -> None:
        """The doorbell, from any thread. Only now does the channel read GP_PUT."""
        self._rung = True
        if not self.stopped:  # Or else USERD may be gone.
            fetched = self._fetched
            self.announce(fetched + (self._userd.GPPut - fetched) % self.wiring.gpfifo_entries)

    def poll_doorbell(self) -> None:
        """For a client whose stores to the doorbell nobody sees: from now on, a new GP_PUT is enough."""
        self._polls = True
        self.wake()

    def enable(self) -> None:
        self._enabled = True
        self.ring()

    def disable(self) -> None:
        """The channel rests before its next GPFIFO entry."""
        self._enabled = False

    def stop(self) -> None:
        super().stop()
        if self._compute:
            self._compute.dispatcher.stop()

    def work(self) -> None:
        entries = self.wiring.gpfifo_entries
        while True:
            self.sleep_until(lambda: self._polls or self._may_run(), announced=True)
            if self._polls:
                self.sleep_until(self._may_run)
            if not self._rung:
                self.ring()
            self._busy, self._rung = True, False
            put = self._userd.GPPut
            if put >= entries:
                raise HostError(f"GP_PUT is {put}, in a GPFIFO of {entries} entries (GPPTR in dev_pbdma.ref)")
            while self._get != put and self._enabled:
                self.check_stopped()
                self._run_entry()
            self._backlog.finish()
            self._busy = False

    def _may_run(self) -> bool:
        return self._enabled and self._has_news()

    def _has_news(self) -> bool:
        return self._rung or (self._polls and self._userd.GPPut != self._get)

    def _run_entry(self) -> None:
        index = self._get
        self._backlog.before_learning()
        self.order.reach(self._fetched)
        self._fetched += 1
        try:
            low, high = ENTRY.unpack(self.space.read(self.wiring.gpfifo_address + index * ENTRY.size, ENTRY.size))
            # GP_GET frees the entry. It says nothing of the segment, let alone of the engines.
            self._get = (index + 1) % self.wiring.gpfifo_entries
            if self._reports:
                self._userd.GPGet = self._get
            entry = fields(self._class.GP_ENTRY1, high)
            if not entry["LENGTH"]:
                self._control(entry, low)
                return
            if low & _CONDITIONAL and not self._selected:
                return
            address, size = entry["GET_HI"] << 32 | low & _GET, entry["LENGTH"] * WORD_BYTES
            if (address + size) >> SEGMENT_ADDRESS_BITS:
                raise HostError(
                    f"the segment at {address:#x} reaches the end of its 40 bits (GPENTRY in dev_pbdma.ref)"
                )
            address |= self._extended_base
            words = array("I", self.space.read(address, size))
        except Exception as error:
            error.add_note(f"in GPFIFO entry {index}")
            raise
        self._run_segment(self._unfinished + words, address - len(self._unfinished) * WORD_BYTES)

    def _control(self, entry: Fields, operand: int) -> None:
        if entry["OPCODE"] == "SET_PB_SEGMENT_EXTENDED_BASE":
            self._extended_base = (
                self._class.GP_ENTRY0["PB_EXTENDED_BASE_OPERAND"].decode(operand) << SEGMENT_ADDRESS_BITS
            )
        elif entry["OPCODE"] != "NOP":
            raise HostError(
                f"an entry of length 0 has the opcode {entry['OPCODE']}, which is illegal or the mock does not model "
                "(GPENTRY in dev_pbdma.ref)"
            )

    def _run_segment(self, words: Words, address: int) -> None:
        position, end = 0, len(words)
        while position < end:
            word = words[position]
            header = fields(nv_c56f.DMA, word)
            operation = header["SEC_OP"]
            place = address + position * WORD_BYTES
            if operation in _SEQUENCES:
                after = position + 1 + header["METHOD_COUNT"]
                if after > end:
                    break
                self._run_methods(word, header, words[position + 1 : after], place)
                position = after
                continue
            if operation == "IMMD_DATA_METHOD":
                self._run_methods(word, header, array("I", [header["IMMD_DATA"]]), place)
            elif operation == "END_PB_SEGMENT":
                position = end
            elif word:  # Zero is the universal NOP.
                self._select(word, header, place)
            position += 1
        self._unfinished = words[position:]

    def _select(self, word: int, header: Fields, place: int) -> None:
        operation = header["TERT_OP"] if header["SEC_OP"] == "GRP0_USE_TERT" else None
        if operation == "GRP0_SET_SUB_DEV_MASK":
            self._selected = bool(word & SUBDEVICE_BIT)
        elif operation == "GRP0_STORE_SUB_DEV_MASK":
            self._stored_selection = bool(word & SUBDEVICE_BIT)
        elif operation == "GRP0_USE_SUB_DEV_MASK":
            self._selected = self._stored_selection
        else:
            raise HostError(f"{word:#010x} at {place:#x} is no header, or an obsolete one (PBENTRY in dev_pbdma.ref)")

    def _run_methods(self, word: int, header: Fields, data: Words, place: int) -> None:
        if not (data and self._selected):
            return
        self.check_stopped()
        offset, subchannel = header["METHOD_ADDRESS"] * WORD_BYTES, header["METHOD_SUBCHANNEL"]
        # Each of these words goes to a method of its own, and the rest all go to the next.
        steps = (
            len(data) - 1 if header["SEC_OP"] == "INC_METHOD" else int(header["SEC_OP"] == "ONE_INC" and len(data) > 1)
        )
        if word & RESERVED_HEADER_BIT or offset + steps * WORD_BYTES >= METHOD_LIMIT:
            raise HostError(f"the header {word:#010x} at {place:#x} goes beyond the last method (dev_pbdma.ref)")
        unit: Unit = self._host
        for index in range(steps + 1):
            engine = self._switch(subchannel, place) if offset >= FIRST_ENGINE_METHOD or not offset else None
            unit = engine if engine and offset else self._host
            try:
                if engine and not offset:
                    self._set_object(engine, data[index])
                elif index < len(data) - 1 and index == steps:
                    unit.write_all(offset, data[index:])
                else:
                    unit.write(offset, data[index])
            except Exception as error:
                if not hasattr(error, "__notes__"):  # Or else it is that of an earlier job, which this one waited for.
                    error.add_note(f"in {unit.method_name(offset)} at {place:#x}")
                raise
            offset += WORD_BYTES

    def _switch(self, subchannel: int, place: int) -> Unit:
        """Subchannels have fixed engines, and the host idles one before it turns to the other (dev_ram.ref)."""
        engine: Unit
        if subchannel == COPY_SUBCHANNEL or (subchannel < COPY_SUBCHANNEL and not self._compute):
            engine = self._copy
        elif subchannel == COMPUTE_SUBCHANNEL and self._compute:
            engine = self._compute
        else:
            user = "software methods" if subchannel > COPY_SUBCHANNEL else "a graphics class"
            raise HostError(
                f"the header at {place:#x} names subchannel {subchannel}, which is for {user} (dev_ram.ref)"
            )
        if engine is not self._engine:
            number = self._class_of(engine)
            if number not in self.wiring.classes:
                raise ClassError(
                    f"the method at {place:#x} is for class {number:#x}, of which the channel has no object"
                )
            self._backlog.wait_for_idle()
            if self._engine and self._compute and engine is self._compute:
                self._compute.dispatcher.invalidate(instructions=True, constants=True, data=True)
            self._engine = engine
        return engine

    def _set_object(self, engine: Unit, word: int) -> None:
        number = nv_c56f.SET_OBJECT["NVCLASS"].decode(word)
        if number != self._class_of(engine):
            raise ClassError(
                f"the subchannel's engine has class {self._class_of(engine):#x}, not {number:#x} (dev_pbdma.ref)"
            )

    def _class_of(self, engine: Unit) -> int:
        return self.wiring.card.copy_class if engine is self._copy else self.wiring.card.compute_class

    def _set_reference(self, word: int) -> None:
        self._backlog.wait_for_idle()
        if self._reports:
            self._userd.Reference = word
