"""One life of the firmware, from its start to its unloading: the order of things, and each RPC (rpc.c)."""

import ctypes
import enum
import threading
from collections.abc import Callable
from functools import partial

from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_rpc as rpc
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.gsp import arguments, calls, facts
from baregpu.mockgpu.nv.pci.gsp.interrupts import InterruptTree
from baregpu.mockgpu.nv.pci.gsp.manager import Manager
from baregpu.mockgpu.nv.pci.gsp.outbox import Outbox
from baregpu.mockgpu.nv.pci.gsp.queues import MAX_PAYLOAD_BYTES, Queues, Record
from baregpu.mockgpu.nv.pci.handover import Handover, Processor
from baregpu.mockgpu.nv.pci.mmu import Mmu
from baregpu.mockgpu.nv.pci.physical import Unreachable
from baregpu.mockgpu.nvrm.status import Failed
from baregpu.mockgpu.pci.core import Refused

SYSTEM_INFO, REGISTRY = gsp.NV_VGPU_MSG_FUNCTION_GSP_SET_SYSTEM_INFO, gsp.NV_VGPU_MSG_FUNCTION_SET_REGISTRY
UNLOADING = gsp.NV_VGPU_MSG_FUNCTION_UNLOADING_GUEST_DRIVER
MAX_MESSAGE_BYTES = 16 << 20  # The mock's own limit
SEQUENCER_BUFFER_WORDS = 0x3FE2
NOCAT_RECORD_BYTES = 1208


class Stage(enum.Enum):
    SETTINGS = enum.auto()
    SEQUENCER = enum.auto()
    RESUMED = enum.auto()
    READY = enum.auto()
    HALTED = enum.auto()


class Session:
    """A mistake in the queues or the settings halts it without a word. Any later one gets an error for a reply."""

    def __init__(
        self, core: Core, mmu: Mmu, processor: Processor, interrupts: InterruptTree, handover: Handover
    ) -> None:
        self._core, self._mmu, self._processor, self._interrupts = core, mmu, processor, interrupts
        try:
            given = arguments.read_arguments(core, mmu.memory, handover.libos_arguments)
            self._queues = Queues(mmu.memory, given.messageQueueInitArguments)
        except Unreachable as error:
            raise Refused(f"its arguments or queues are out of reach: {error} (kgspSetupLibosInitArgs)") from None
        self._outbox = Outbox(self._queues, partial(core.transact, self._interrupt), self._crash)
        self.manager = Manager(core, mmu, handover, interrupts, self._event)
        self.registry: dict[str, int | bytes] = {}
        self._stage = Stage.SETTINGS
        self._missing = [SYSTEM_INFO, REGISTRY]
        self._unfinished: Record | None = None
        self._lock = threading.RLock()

    def serve(self) -> None:
        """Do all that can be done now. Outside any transaction."""
        with self._lock:
            try:
                while self._step():
                    pass
            except (Refused, Unreachable) as error:
                self._crash(error)

    def halt(self) -> None:
        """It does not wait."""
        self._stage = Stage.HALTED
        self._outbox.stop()

    def close(self) -> None:
        with self._lock:
            self.manager.release()

    def _step(self) -> bool:
        if self._stage is Stage.RESUMED:
            self._finish_start()
            return True
        if self._stage not in (Stage.SETTINGS, Stage.READY) or not (record := self._queues.receive()):
            return False
        if message := self._assemble(record):
            self._core.transact(self._note, "rpc", calls.describe(message), len(message.payload))
            if self._stage is Stage.SETTINGS:
                self._take_setting(message)
            elif self._core.injected("gsp-silent", self._core.counters.rpcs):
                self.halt()
            else:
                self._answer(message)
        return True

    def _assemble(self, record: Record) -> Record | None:
        """Only a message's own size tells that more must follow a full record (_issueRpcLarge)."""
        first, self._unfinished = self._unfinished, None
        if (record.function == gsp.NV_VGPU_MSG_FUNCTION_CONTINUATION_RECORD) != (first is not None):
            what = f"{calls.describe(first)} lacks its" if first else "no long message came before this"
            raise Refused(f"{what} continuation record (_issueRpcLarge)")
        message = first._replace(payload=first.payload + record.payload) if first else record
        if len(record.payload) == MAX_PAYLOAD_BYTES and len(message.payload) < calls.stated_size(message):
            if len(message.payload) > MAX_MESSAGE_BYTES:
                raise Refused(f"the mock takes no message of more than {MAX_MESSAGE_BYTES} bytes")
            self._unfinished = message
            return None
        return message

    def _take_setting(self, message: Record) -> None:
        """These get no reply."""
        if message.function == SYSTEM_INFO:
            arguments.check_system_info(self._core, message.payload)
        elif message.function == REGISTRY:
            self.registry |= arguments.read_registry(self._core, message.payload)
        else:
            missing = calls.function_name(self._missing[0])
            raise Refused(f"{missing} must come before {calls.describe(message)} (kgspQueueAsyncInitRpcs)")
        self._missing = [function for function in self._missing if function != message.function]
        if self._missing:
            return
        if self._core.injected("gsp-silent", self._core.counters.rpcs):
            self.halt()
        elif self._core.asic.has_fsp:
            self._stage = Stage.RESUMED
        else:
            self._stage = Stage.SEQUENCER
            words = self._core.transact(self._processor.sequence, self._resume)
            header = gsp.rpc_run_cpu_sequencer_v17_00(bufferSizeDWord=SEQUENCER_BUFFER_WORDS, cmdIndex=len(words))
            commands = (ctypes.c_uint32 * len(words))(*words)
            self._event(gsp.NV_VGPU_MSG_EVENT_GSP_RUN_CPU_SEQUENCER, bytes(header) + bytes(commands))

    def _resume(self) -> None:
        if self._stage is Stage.SEQUENCER:
            self._stage = Stage.RESUMED
            self._core.afterwards(self.serve)

    def _finish_start(self) -> None:
        """Real firmware, too, sends events that a driver has no use for (r570_gsp_drop_post_nocat_record)."""
        self._stage = Stage.READY
        self.manager.set_up_bars()
        self._event(gsp.NV_VGPU_MSG_EVENT_GSP_POST_NOCAT_RECORD, bytes(NOCAT_RECORD_BYTES))
        self._event(gsp.NV_VGPU_MSG_EVENT_GSP_LOCKDOWN_NOTICE, bytes(rpc.rpc_gsp_lockdown_notice_v17_00()))
        self._event(gsp.NV_VGPU_MSG_EVENT_GSP_INIT_DONE, bytes(ctypes.c_uint32()))

    def _answer(self, message: Record) -> None:
        """A reply is as long as its request. A control's failure shows only in its own status (rpcRmApiControl_GSP)."""
        core, result = self._core, rpc.NV_VGPU_MSG_RESULT_SUCCESS
        payload = message.payload
        handler: Callable[[Manager, bytes], bytes] | None = calls.FUNCTIONS.get(message.function)
        try:
            if not handler:
                result = rpc.NV_VGPU_MSG_RESULT_RPC_UNKNOWN_FUNCTION
                self._refuse(f"{calls.describe(message)}: the running firmware lacks it, or the mock does not model it")
            elif core.injected("rpc-refused", core.counters.rpcs) and message.function != UNLOADING:
                raise Failed(nv.NV_ERR_INVALID_STATE, "as fault=rpc-refused asks")
            else:
                payload = handler(self.manager, payload)
        except Failed as failure:
            self._refuse(f"{calls.describe(message)}: {nv.NAMES[failure.status]}: {failure}")
            payload = calls.with_status(message, failure.status)
            if message.function != gsp.NV_VGPU_MSG_FUNCTION_GSP_RM_CONTROL:
                result = failure.status
        except Refused as error:
            self._refuse(f"{calls.describe(message)}: {error}")
            result = rpc.NV_VGPU_MSG_RESULT_RPC_INVALID_MESSAGE_FORMAT
        corrupt = core.injected("gsp-checksum", core.counters.rpcs)
        self._outbox.post(Record(message.function, payload, result, message.sequence, corrupt))
        if message.function == UNLOADING and not result:
            core.transact(self._processor.suspend)

    def _event(self, function: int, payload: bytes) -> None:
        self._core.transact(self._note, "event", calls.function_name(function), len(payload))
        self._outbox.post(Record(function, payload))

    def _note(self, kind: str, name: str, size: int) -> None:
        counters = self._core.counters
        if kind == "rpc":
            counters.rpcs += 1
            self._core.record("rpc", name, size)
        else:
            counters.events += 1
            self._core.record("event", name, size)

    def _interrupt(self) -> None:
        if self._stage is not Stage.HALTED:
            self._processor.interrupt()
            self._interrupts.trigger(facts.GSP_VECTOR)

    def _refuse(self, reason: object) -> None:
        self._core.transact(self._core.refuse, "GSP", reason)

    def _crash(self, error: Exception) -> None:
        self.halt()
        self._refuse(f"{error}; the firmware answers no more")
