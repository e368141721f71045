"""FSP, the root of trust since Hopper: its queues in EMEM, and the MCTP packets and NVDM messages in them."""

import struct
from collections.abc import Callable

from baregpu.autogen import nv_fsp
from baregpu.autogen import nv_regs as regs
from baregpu.autogen.nv_fsp import MCTP_HEADER, MCTP_MSG_HEADER
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.nv.card import VENDOR_ID
from baregpu.mockgpu.nv.pci.board import Board
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.falcon import elements
from baregpu.mockgpu.nv.pci.fmc import ChainOfTrust, Rejected
from baregpu.mockgpu.pci.core import Refused

CHANNEL_BYTES = nv_fsp.FSP_EMEM_CHANNEL_RM_SIZE
CONTROL, DATA, COMMAND_HEAD, COMMAND_TAIL, REPLY_HEAD, REPLY_TAIL = (
    register.at(nv_fsp.FSP_EMEM_CHANNEL_RM)
    for register in (
        *(regs.PFSP_EMEMC, regs.PFSP_EMEMD, regs.PFSP_QUEUE_HEAD, regs.PFSP_QUEUE_TAIL),
        *(regs.PFSP_MSGQ_HEAD, regs.PFSP_MSGQ_TAIL),
    )
)
VENDOR_DEFINED = MCTP_MSG_HEADER.value("TYPE", "VENDOR_PCI")
MAX_MESSAGE_BYTES = 4 * CHANNEL_BYTES


class Fsp:
    """Only the driver's channel is there. A tail is the offset of a packet's last word."""

    def __init__(self, core: Core, board: Board, chain: ChainOfTrust) -> None:
        self._core, self._board = core, board
        self._handlers: dict[int, Callable[[bytes], None]] = {nv_fsp.NVDM_TYPE_COT: chain.boot}
        self._emem = core.slot.storage.memory("fsp", CHANNEL_BYTES).view()[:CHANNEL_BYTES]
        self._words = self._emem.cast("I")
        self._message: bytes | None = None
        self._packets = 0
        add = core.registers.add
        for register in (CONTROL, COMMAND_TAIL, REPLY_HEAD, REPLY_TAIL):
            add(register.name, register.offset)
        add(DATA.name, DATA.offset, read=lambda: self._words[self._step("AINCR")], write=self._write_word)
        add(COMMAND_HEAD.name, COMMAND_HEAD.offset, write=self._submit)
        for group in (regs.PFSP_FALCON_COMMON_SCRATCH_GROUP_2, regs.PFSP_FALCON_COMMON_SCRATCH_GROUP_3):
            for register in elements(group):
                core.registers.add_constant(register.name, register.offset, 0)

    def power_on(self) -> None:
        self._emem[:], self._message = bytes(CHANNEL_BYTES), None

    def _step(self, increment: str) -> int:
        state = self._core.state
        control = state[CONTROL.name]
        offset = control & (CONTROL["OFFS"].mask | CONTROL["BLK"].mask)
        if offset >= CHANNEL_BYTES:
            raise Refused(f"EMEM at {offset:#x} is not the driver's (FSP_EMEM_CHANNEL_RM_SIZE)")
        if CONTROL[increment].decode(control):
            state[CONTROL.name] += WORD_BYTES
        return offset // WORD_BYTES

    def _write_word(self, value: int) -> None:
        self._words[self._step("AINCW")] = value

    def _submit(self, head: int) -> None:
        """The write of the head is what interrupts FSP."""
        core, state = self._core, self._core.state
        state[COMMAND_HEAD.name], tail = head, state[COMMAND_TAIL.name]
        self._board.need_booted()
        if state[REPLY_HEAD.name] != state[REPLY_TAIL.name]:
            raise Refused("its last reply has not been taken (kfspCanSendPacket_GH100)")
        if not head < tail < CHANNEL_BYTES or (head | tail) % WORD_BYTES:
            raise Refused(f"no packet lies from {head:#x} to {tail:#x}; the tail comes first (kfspSendPacket_GH100)")
        if core.injected("fsp-silent"):
            return
        state[COMMAND_HEAD.name] = tail
        header = MCTP_HEADER.decode(self._words[head // WORD_BYTES])
        if message := self._assemble(header, bytes(self._emem[head + WORD_BYTES : tail + WORD_BYTES])):
            self._answer(header, message)

    def _assemble(self, header: dict[str, int], body: bytes) -> bytes | None:
        so_far, self._message = self._message, None
        if header["SOM"]:
            so_far, self._packets = b"", header["SEQ"]
        if so_far is None or header["SEQ"] != self._packets % 4 or len(so_far) > MAX_MESSAGE_BYTES:
            raise Refused("the packet neither starts a message nor goes on with one (kfspCreateMctpHeader)")
        self._packets += 1
        if header["EOM"]:
            return so_far + body
        self._message = so_far + body
        return None

    def _answer(self, header: dict[str, int], message: bytes) -> None:
        core = self._core
        fields = MCTP_MSG_HEADER.decode(int.from_bytes(message[:WORD_BYTES], "little"))
        if (fields["TYPE"], fields["VENDOR_ID"]) != (VENDOR_DEFINED, VENDOR_ID):
            raise Refused("the message is not one of NVIDIA's vendor-defined ones (kfspCreateNvdmHeader)")
        core.counters.fsp_messages += 1
        kind, code = fields["NVDM_TYPE"], nv_fsp.FSP_OK
        try:
            if kind not in self._handlers:
                raise Rejected(nv_fsp.FSP_ERR_IFS_ERR_NOT_SUPPORTED, f"the mock knows no message of type {kind:#x}")
            self._handlers[kind](message[WORD_BYTES:])
        except Rejected as rejection:
            code = rejection.code
            core.refuse("FSP", rejection)
        reply = struct.pack(
            "<5I",
            MCTP_HEADER.encode(SOM=1, EOM=1, TAG=header["TAG"], DEID=header["SEID"]),
            MCTP_MSG_HEADER.encode(TYPE=VENDOR_DEFINED, VENDOR_ID=VENDOR_ID, NVDM_TYPE=nv_fsp.NVDM_TYPE_FSP_RESPONSE),
            *(0, kind, code),
        )
        self._emem[: len(reply)] = reply
        core.state[REPLY_HEAD.name], core.state[REPLY_TAIL.name] = 0, len(reply) - WORD_BYTES
