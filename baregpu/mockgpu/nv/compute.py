"""The compute engine's front end: the methods of clc7c0.h and its successors."""

from __future__ import annotations

import functools
import importlib
from array import array

from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import align_up
from baregpu.mockgpu.fabric import MemoryWorker
from baregpu.mockgpu.nv.dispatch import Dispatcher
from baregpu.mockgpu.nv.failures import ClassError
from baregpu.mockgpu.nv.qmd import ADDRESS_SHIFT
from baregpu.mockgpu.nv.semaphores import Release, structure_bytes
from baregpu.mockgpu.nv.unit import Action, Backlog, Fields, Unit, Words, fields
from baregpu.mockgpu.nv.wiring import Context, Wiring
from baregpu.mockgpu.sanitizer.caches import Path

_KEPT = (
    "NO_OPERATION PM_TRIGGER SEND_PCAS_A SEND_PCAS_B SET_QMD_VERSION SET_SPA_VERSION SET_CWD_REF_COUNTER "
    "SET_CWD_SLOT_COUNT SET_SHADER_CACHE_CONTROL SET_SHADER_EXCEPTIONS LINE_LENGTH_IN LINE_COUNT OFFSET_OUT_UPPER "
    "OFFSET_OUT PITCH_OUT"
)
# After the last of these, a real H100 too runs nothing and raises no error: the QMD awaits a SCHEDULE.
_PREPARING_ACTIONS = ("NOP", "INVALIDATE", "PREFETCH", "INVALIDATE_PREFETCH_COPY_FORCE_REQUIRE_SCHEDULING")
_SCHEDULING_ACTIONS = ("SCHEDULE", "INVALIDATE_COPY_SCHEDULE", "PREFETCH_SCHEDULE", "INVALIDATE_PREFETCH_COPY_SCHEDULE")


class ComputeEngine(Unit):
    refusal = ClassError

    def __init__(self, wiring: Wiring, context: Context, worker: MemoryWorker, backlog: Backlog) -> None:
        number = wiring.card.compute_class
        self._class = importlib.import_module(f"baregpu.autogen.nv_{number:x}")
        self._wiring, self._context, self._worker, self._backlog = wiring, context, worker, backlog
        self.dispatcher = Dispatcher(wiring, context, worker)
        self._inline = bytearray()
        self._inline_bytes = 0  # What the last LAUNCH_DMA takes in all, until it has got that
        actions: dict[str, Action | None] = dict.fromkeys(_KEPT.split())
        for offset, method in self._class.METHODS.items():
            if method.name.startswith(("SET_SHADER_LOCAL_MEMORY", "SET_SHADER_SHARED_MEMORY")):
                actions[method.name] = functools.partial(self._set_context, offset)
            elif method.name.startswith("INVALIDATE_") and not method.name.endswith("_NO_WFI"):
                actions[method.name] = backlog.wait_for_idle
            elif method.name.startswith(("INVALIDATE_", "SET_REPORT_SEMAPHORE_")):
                actions[method.name] = None
        actions |= {
            "WAIT_FOR_IDLE": backlog.wait_for_idle,
            "INVALIDATE_SKED_CACHES": None,
            "INVALIDATE_SHADER_CACHES": self._invalidate_when_idle,
            "INVALIDATE_SHADER_CACHES_NO_WFI": self._invalidate,
            "SEND_SIGNALING_PCAS_B": self._signal,
            "SEND_SIGNALING_PCAS2_B": self._signal_action,
            "REPORT_SEMAPHORE_EXECUTE": self._report,
            "SET_REPORT_SEMAPHORE_D": self._old_report,
            "LAUNCH_DMA": self._start_inline,
            "LOAD_INLINE_DATA": lambda word: self._load_inline(array("I", [word])),
        }
        super().__init__(number, self._class.METHODS, actions)

    def write(self, offset: int, word: int) -> None:
        if self._inline_bytes and offset != self._class.LOAD_INLINE_DATA.offset:
            missing = self._inline_bytes - len(self._inline)
            raise ClassError(f"the last LAUNCH_DMA still lacks {missing} bytes of LOAD_INLINE_DATA ({self.header})")
        super().write(offset, word)

    def write_all(self, offset: int, words: Words) -> None:
        if offset == self._class.LOAD_INLINE_DATA.offset:
            self._load_inline(words)
        else:
            super().write_all(offset, words)

    def _set_context(self, offset: int, word: int) -> None:
        self._backlog.wait_for_idle()
        self._context.methods[offset] = word

    def _invalidate_when_idle(self, word: int) -> None:
        self._backlog.wait_for_idle()
        caches = fields(self._class.INVALIDATE_SHADER_CACHES, word)
        self.dispatcher.invalidate(
            instructions=caches["INSTRUCTION"], constants=caches["CONSTANT"], data=caches["DATA"]
        )

    def _invalidate(self, word: int) -> None:
        caches = fields(self._class.INVALIDATE_SHADER_CACHES_NO_WFI, word)
        # In its place among the grids: those that come after it must not find what those before it had cached.
        self._backlog.add(
            functools.partial(
                self.dispatcher.invalidate,
                instructions=caches["INSTRUCTION"],
                constants=caches["CONSTANT"],
                data=caches["GLOBAL_DATA"],
            )
        )

    def _signal(self, word: int) -> None:
        if fields(self._class.SEND_SIGNALING_PCAS_B, word)["SCHEDULE"]:
            self._schedule()

    def _signal_action(self, word: int) -> None:
        signal = fields(self._class.SEND_SIGNALING_PCAS2_B, word)
        self.require(signal, PCAS_ACTION=_PREPARING_ACTIONS + _SCHEDULING_ACTIONS)
        if signal["PCAS_ACTION"] in _SCHEDULING_ACTIONS:
            self._schedule()

    def _schedule(self) -> None:
        if self._class.SEND_PCAS_A.offset not in self.values:
            raise ClassError(f"no SEND_PCAS_A has named a QMD ({self.header})")
        address = self.value(self._class.SEND_PCAS_A) << ADDRESS_SHIFT
        # Grids overlap unless they are chained, or the engine idles between them (NVK's nvk_cmd_flush_wait_dep).
        self._backlog.add_overlapping(functools.partial(self.dispatcher.run, address), overtakes=True)

    def _report(self, word: int) -> None:
        engine = self._class
        report = fields(engine.REPORT_SEMAPHORE_EXECUTE, word)
        self.require(report, TRAP_TYPE=("TRAP_NONE",))
        address = self.pair(engine.SET_REPORT_SEMAPHORE_ADDRESS_UPPER, engine.SET_REPORT_SEMAPHORE_ADDRESS_LOWER)
        payload = self.pair(engine.SET_REPORT_SEMAPHORE_PAYLOAD_UPPER, engine.SET_REPORT_SEMAPHORE_PAYLOAD_LOWER)
        self._release(report, address, payload, 8 if report["PAYLOAD_SIZE64"] else 4)

    def _old_report(self, word: int) -> None:
        engine = self._class
        report = fields(engine.SET_REPORT_SEMAPHORE_D, word)
        self.require(report, CONDITIONAL_TRAP=(0,))
        address = self.pair(engine.SET_REPORT_SEMAPHORE_A, engine.SET_REPORT_SEMAPHORE_B)
        self._release(report, address, self.value(engine.SET_REPORT_SEMAPHORE_C), 4)

    def _release(self, report: Fields, address: int, payload: int, size: int) -> None:
        self.require(report, OPERATION=("RELEASE",))
        release = Release(
            address,
            payload,
            size,
            structure_bytes(report["STRUCTURE_SIZE"], ClassError),
            report["REDUCTION_OP"] if report["REDUCTION_ENABLE"] else None,
            report["REDUCTION_FORMAT"] in ("SIGNED", "SIGNED_32"),
        ).checked(ClassError)
        self._backlog.add(functools.partial(release.perform, self._worker, Path.SHADER))
        if report["AWAKEN_ENABLE"]:
            self._backlog.add(functools.partial(self._wiring.interrupt, self._wiring.card.compute_class))

    def _start_inline(self, word: int) -> None:
        engine = self._class
        self.require(
            fields(engine.LAUNCH_DMA, word),
            DST_MEMORY_LAYOUT=("PITCH",),
            COMPLETION_TYPE=("FLUSH_DISABLE", "FLUSH_ONLY"),
            INTERRUPT_TYPE=("NONE",),
            REDUCTION_ENABLE=(0,),
        )
        length, lines = self.value(engine.LINE_LENGTH_IN), self.value(engine.LINE_COUNT)
        if lines > 1 and length % WORD_BYTES:
            raise ClassError(f"the mock does not model several lines of {length} bytes, which are not whole words")
        self._inline_bytes = align_up(length * lines, WORD_BYTES)

    def _load_inline(self, words: Words) -> None:
        """The front end writes this itself, without waiting for the grids that it has launched."""
        engine = self._class
        self._inline += words.tobytes()
        if (excess := len(self._inline) - self._inline_bytes) > 0:
            raise ClassError(f"no LAUNCH_DMA has asked for {excess} of these bytes ({self.header})")
        if excess == 0:
            address, length = self.pair(engine.OFFSET_OUT_UPPER, engine.OFFSET_OUT), self.value(engine.LINE_LENGTH_IN)
            for line in range(self.value(engine.LINE_COUNT)):
                data = bytes(self._inline[line * length : (line + 1) * length])
                self._worker.write(address + line * self.value(engine.PITCH_OUT), data)
            self._inline.clear()
            self._inline_bytes = 0
