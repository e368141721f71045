"""Hopper and Blackwell: the FSP, a security processor, checks the FMC and starts it on the GSP, where it does the rest.

The sources are nova-core's fsp.rs and gsp/hal/gh100.rs, and nouveau's fsp/gh100.c and gsp/gh100.c.
"""

import ctypes
import struct
from collections.abc import Sequence

from baregpu.autogen import nv_fsp as fsp
from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_regs as regs
from baregpu.core.errors import DeviceUnavailable
from baregpu.core.registers import WORD_BITS, WORD_BYTES
from baregpu.core.units import MIB, align_up
from baregpu.drivers.nv.pci import layout
from baregpu.drivers.nv.pci.boot_memory import BootMemory
from baregpu.drivers.nv.pci.falcon import RISCV_SECONDS
from baregpu.drivers.nv.pci.images.files import Firmware
from baregpu.drivers.nv.pci.loader import OWN_BOOT_SECONDS, Loader, Step
from baregpu.drivers.nv.pci.mmio import Mmio, refused
from baregpu.drivers.nv.pci.models import GH100, Model

REPLY_SECONDS = 10.0
LOCKDOWN_SECONDS = 30.0
FRTS_ALIGNMENT = 2 * MIB
HEADERS = struct.Struct("<II")
"""MCTP's, of the packet and of the message."""
CHANNEL = fsp.FSP_EMEM_CHANNEL_RM
PORT, DATA = regs.PFSP_EMEMC.at(CHANNEL), regs.PFSP_EMEMD.at(CHANNEL)
COMMAND_HEAD, COMMAND_TAIL = regs.PFSP_QUEUE_HEAD.at(CHANNEL), regs.PFSP_QUEUE_TAIL.at(CHANNEL)
REPLY_HEAD, REPLY_TAIL = regs.PFSP_MSGQ_HEAD.at(CHANNEL), regs.PFSP_MSGQ_TAIL.at(CHANNEL)
CONFIDENTIAL = regs.PGC6_AON_SECURE_SCRATCH_GROUP_20_CC
ERRORS = [regs.PFSP_FALCON_COMMON_SCRATCH_GROUP_2.at(index) for index in range(4)]


class FspQueue:
    """One packet at a time each way, at the start of the FSP's EMEM. A tail is the offset of the last word."""

    def __init__(self, mmio: Mmio) -> None:
        self._mmio = mmio

    def is_idle(self) -> bool:
        read = self._mmio.read
        return read(COMMAND_HEAD) == read(COMMAND_TAIL) and read(REPLY_HEAD) == read(REPLY_TAIL)

    def call(self, kind: int, payload: bytes, name: str) -> None:
        self._send(HEADERS.pack(fsp.MCTP_HEADER.encode(SOM=1, EOM=1), _message_header(kind)) + payload)
        packet = self._receive(name)
        packet_header, message_header = HEADERS.unpack_from(packet)
        reply = fsp.NVDM_PAYLOAD_COMMAND_RESPONSE.from_buffer_copy(packet, HEADERS.size)
        whole = fsp.MCTP_HEADER.update(packet_header, SOM=1, EOM=1) == packet_header
        if not whole or _message_header(fsp.NVDM_TYPE_FSP_RESPONSE, message_header) != message_header:
            raise DeviceUnavailable(f"the FSP's reply to {name} has wrong headers: {packet.hex(' ', WORD_BYTES)}")
        if reply.commandNvdmType != kind:
            raise DeviceUnavailable(f"the FSP answered {name} as a message of type {reply.commandNvdmType:#x}")
        if reply.errorCode:
            meaning = fsp.ERROR_NAMES.get(reply.errorCode, "an unknown error")
            raise DeviceUnavailable(f"the FSP refused {name}: {meaning} ({reply.errorCode:#x})")

    def _send(self, packet: bytes) -> None:
        mmio = self._mmio
        mmio.clock.wait_until(self.is_idle, seconds=REPLY_SECONDS, what="an empty queue at the FSP")
        mmio.write(PORT, AINCW="TRUE")
        for (word,) in struct.iter_unpack("<I", packet):
            mmio.write(DATA, word)
        mmio.write(COMMAND_TAIL, len(packet) - WORD_BYTES)
        mmio.write(COMMAND_HEAD, 0)  # This one interrupts the FSP.

    def _receive(self, name: str) -> bytes:
        mmio = self._mmio
        what = f"the FSP's reply to {name}"
        mmio.wait_until(REPLY_TAIL, lambda tail: tail != mmio.read(REPLY_HEAD), what=what, seconds=REPLY_SECONDS)
        size = mmio.read(REPLY_TAIL) - mmio.read(REPLY_HEAD) + WORD_BYTES
        least = HEADERS.size + ctypes.sizeof(fsp.NVDM_PAYLOAD_COMMAND_RESPONSE)
        if size % WORD_BYTES or not least <= size <= fsp.FSP_EMEM_CHANNEL_RM_SIZE:
            raise DeviceUnavailable(f"{what} has {size} bytes")
        mmio.write(PORT, AINCR="TRUE")
        words = [mmio.read(DATA) for _ in range(size // WORD_BYTES)]
        mmio.write(REPLY_TAIL, 0)
        mmio.write(REPLY_HEAD, 0)
        return struct.pack(f"<{len(words)}I", *words)


class Fsp(Loader):
    def __init__(self, mmio: Mmio, model: Model, memory: BootMemory) -> None:
        super().__init__(mmio, model, memory)
        self._queue = FspQueue(mmio)
        hopper, later = regs.THERM_I2CS_SCRATCH_FSP_BOOT_COMPLETE, regs.GB202_THERM_I2CS_SCRATCH_FSP_BOOT_COMPLETE
        self._progress = hopper if model is GH100 else later

    def await_own_boot(self) -> None:
        self._mmio.wait(self._progress, what="the FSP's secure boot", seconds=OWN_BOOT_SECONDS, STATUS="SUCCESS")
        if self._model is GH100 and self._mmio.fact(CONFIDENTIAL, "MODE_ENABLED"):  # gpuIsCCEnabledInHw_GH100
            raise DeviceUnavailable("it is in confidential-computing mode; turn that off with NVIDIA's gpu-admin-tools")

    def sign_of_use(self) -> str | None:
        return None if self._queue.is_idle() else "a message waits at the FSP"

    def prepare(self, firmware: Firmware, meta: gsp.GspFwWprMeta, vram_bytes: int, libos: int) -> None:
        assert firmware.fmc is not None
        model, memory, fmc = self._model, self._memory, firmware.fmc
        layout.ask_for_sizes(meta, model, vram_bytes)
        arguments = gsp.GSP_FMC_BOOT_PARAMS()
        loading, running = arguments.bootGspRmParams, arguments.gspRmParams
        loading.gspRmDescOffset, loading.gspRmDescSize = memory.put(bytes(meta)), ctypes.sizeof(meta)
        loading.target, loading.bIsGspRmBoot = gsp.GSP_DMA_TARGET_COHERENT_SYSTEM, 1
        running.target, running.bootArgsOffset = gsp.GSP_DMA_TARGET_COHERENT_SYSTEM, libos
        self._chain = chain = fsp.NVDM_PAYLOAD_COT(
            version=model.cot_version,
            size=ctypes.sizeof(fsp.NVDM_PAYLOAD_COT),
            gspFmcSysmemOffset=memory.put(fmc.image),
            frtsVidmemOffset=align_up(model.non_wpr_heap_bytes + model.pmu_bytes, FRTS_ALIGNMENT),  # from the end
            frtsVidmemSize=layout.FRTS_BYTES,
            gspBootArgsSysmemOffset=memory.put(bytes(arguments)),
        )
        for array, content in (
            (chain.hash384, fmc.hash),
            (chain.publicKey, fmc.public_key),
            (chain.signature, fmc.signature),
        ):
            memoryview(array).cast("B")[: len(content)] = content

    def boot(self) -> Sequence[Step]:
        return (
            ("send the chain of trust", lambda: self._queue.call(fsp.NVDM_TYPE_COT, bytes(self._chain), "the FMC")),
            ("wait for the end of lockdown", self._await_release),
        )

    def run_sequence(self, payload: bytes) -> None:
        raise DeviceUnavailable(f"the GSP asks for the CPU sequencer, which {self._model.name} does not have")

    def unload(self) -> Sequence[Step]:
        return (("wait for the GSP to halt", self._await_halt),)

    def mailboxes(self) -> list[str]:
        return [*self.gsp.mailboxes(), *self._mmio.status(*ERRORS)]

    def report(self) -> list[str]:
        queues = COMMAND_HEAD, COMMAND_TAIL, REPLY_HEAD, REPLY_TAIL
        return [*self.gsp.report(), *self._mmio.status(self._progress, *ERRORS, *queues)]

    def _await_release(self) -> None:
        """First only the FSP may reach the GSP's registers; then the lockdown lasts until the FMC is done."""
        mmio, register = self._mmio, self.gsp[regs.PFALCON_FALCON_HWCFG2]

        def released(value: int) -> bool:
            if not value or refused(value):
                return False
            if low := self.gsp.mailbox():
                # Until the FMC clears them, the mailboxes hold its argument. Anything else is its error.
                both = mmio.read(self.gsp[regs.PFALCON_FALCON_MAILBOX1]) << WORD_BITS | low
                early = both == self._chain.gspBootArgsSysmemOffset or refused(low)
                if not early and self.gsp.mailbox() == low:  # or it cleared them between our two reads
                    raise DeviceUnavailable(f"the FMC failed with error {low:#x}")
                return False
            return not register["RISCV_BR_PRIV_LOCKDOWN"].decode(value)

        mmio.wait_until(register, released, what="the end of the GSP's lockdown", seconds=LOCKDOWN_SECONDS)

    def _await_halt(self) -> None:
        """The FMC takes WPR2 down by itself."""
        control = self.gsp[regs.PRISCV_RISCV_CPUCTL]
        self._mmio.wait(control, what="the GSP's halt", seconds=RISCV_SECONDS, HALTED="TRUE")


def _message_header(kind: int, others: int = 0) -> int:
    return fsp.MCTP_MSG_HEADER.update(others, TYPE="VENDOR_PCI", VENDOR_ID="NV", NVDM_TYPE=kind)
