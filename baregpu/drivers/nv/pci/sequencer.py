"""The CPU sequencer: register accesses that the GSP asks of the host, because it must be reset while they are made.

The sources are nova-core's gsp/sequencer.rs and NVIDIA's kgspExecuteSequencerBuffer.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator
from functools import partial

from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_regs as regs
from baregpu.core.errors import DeviceUnavailable
from baregpu.core.nvidia_bits import NvRegister
from baregpu.core.registers import WORD_BYTES
from baregpu.drivers.nv.pci.falcon import Falcon
from baregpu.drivers.nv.pci.mmio import Mmio

DEFAULT_SECONDS = 4.0
LONGEST_SECONDS = 30.0
"""Of a delay or a poll, whatever the command says."""
MICROSECOND = 1e-6


class Sequencer:
    def __init__(self, mmio: Mmio, processor: Falcon, sec2: Falcon, libos: int, app_version: int) -> None:
        self._mmio = mmio
        self._gsp = processor
        self._sec2 = sec2
        self._libos = libos
        self._app_version = app_version
        # By opcode: what does it, how many words follow, and whether the first of them is a register.
        self._commands: dict[int, tuple[Callable[..., object], int, bool]] = {
            gsp.GSP_SEQ_BUF_OPCODE_REG_WRITE: (mmio.write, 2, True),
            gsp.GSP_SEQ_BUF_OPCODE_REG_MODIFY: (self._modify, 3, True),
            gsp.GSP_SEQ_BUF_OPCODE_REG_POLL: (self._poll, 5, True),
            gsp.GSP_SEQ_BUF_OPCODE_DELAY_US: (self._delay, 1, False),
            gsp.GSP_SEQ_BUF_OPCODE_REG_STORE: (self._store, 2, True),
            gsp.GSP_SEQ_BUF_OPCODE_CORE_RESET: (self._reset, 0, False),
            gsp.GSP_SEQ_BUF_OPCODE_CORE_START: (processor.start, 0, False),
            gsp.GSP_SEQ_BUF_OPCODE_CORE_WAIT_FOR_HALT: (partial(processor.await_halt, "the GSP's program"), 0, False),
            gsp.GSP_SEQ_BUF_OPCODE_CORE_RESUME: (self._resume, 0, False),
        }

    def run(self, payload: bytes) -> None:
        """Nothing is done unless all of it is well formed."""
        for command in list(self._parse(payload)):
            command()

    def _parse(self, payload: bytes) -> Iterator[Callable[[], object]]:
        start = ctypes.sizeof(gsp.rpc_run_cpu_sequencer_v17_00)
        count = gsp.rpc_run_cpu_sequencer_v17_00.from_buffer_copy(payload.ljust(start, b"\0")).cmdIndex
        if start + count * WORD_BYTES > len(payload):
            raise _malformed("is cut short")
        words, index = struct.unpack_from(f"<{count}I", payload, start), 0
        while index < count:
            if words[index] not in self._commands:
                raise _malformed(f"has the unknown command {words[index]:#x}")
            action, length, has_register = self._commands[words[index]]
            operands = words[index + 1 : index + 1 + length]
            if len(operands) < length:
                raise _malformed("ends inside a command")
            index += 1 + length
            if has_register:
                yield partial(action, self._register(operands[0]), *operands[1:])
            else:
                yield partial(action, *operands)

    def _register(self, offset: int) -> NvRegister:
        if offset % WORD_BYTES or offset >= self._mmio.window.mapping.size:
            raise _malformed(f"names {offset:#x}, which is no register")
        return NvRegister(f"sequencer's {offset:#x}", offset, {}, {})

    def _modify(self, register: NvRegister, mask: int, value: int) -> None:
        self._mmio.write(register, self._mmio.read(register) & ~mask | value)

    def _poll(self, register: NvRegister, mask: int, value: int, microseconds: int, error: int) -> None:
        what = f"the value {value:#x} under the mask {mask:#x} (the GSP's error {error:#x})"
        seconds = min(microseconds * MICROSECOND or DEFAULT_SECONDS, LONGEST_SECONDS)
        self._mmio.wait_until(register, lambda found: found & mask == value, what=what, seconds=seconds)

    def _delay(self, microseconds: int) -> None:
        self._mmio.clock.sleep(min(microseconds * MICROSECOND, LONGEST_SECONDS))

    def _store(self, register: NvRegister, _slot: int) -> None:
        """The value goes to the host's copy of the message, where nobody looks."""
        self._mmio.read(register)

    def _reset(self) -> None:
        self._gsp.reset()
        self._gsp.allow_physical_dma()

    def _resume(self) -> None:
        """The booter has left a program in SEC2 that starts the GSP again (kgspExecuteSequencerCommand_GA102)."""
        self._gsp.reset_into_riscv(self._libos)
        self._sec2.start()
        self._mmio.wait(
            regs.PGC6_BSI_SECURE_SCRATCH_14,
            what="SEC2's handover to the GSP",
            seconds=DEFAULT_SECONDS,
            BOOT_STAGE_3_HANDOFF="VALUE_DONE",
        )
        if error := self._sec2.mailbox():
            raise DeviceUnavailable(f"SEC2 did not resume the GSP: error {error:#x}")
        self._gsp.await_riscv(self._app_version)


def _malformed(reason: str) -> DeviceUnavailable:
    return DeviceUnavailable(f"the GSP's sequence of register accesses {reason}")
