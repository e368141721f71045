"""The copy engine. Methods are as in clc7b5.h and its successors, and are used as in UVM's uvm_maxwell_ce.c."""

from __future__ import annotations

import functools
import importlib

from baregpu.mockgpu.fabric import MemoryWorker
from baregpu.mockgpu.nv.failures import CopyError
from baregpu.mockgpu.nv.semaphores import STAMPED_BYTES, Release
from baregpu.mockgpu.nv.unit import Action, Backlog, Fields, Job, Unit, fields
from baregpu.mockgpu.nv.wiring import Wiring
from baregpu.mockgpu.sanitizer.caches import Path

_NUMBERS = {"ONE": 1, "TWO": 2, "THREE": 3, "FOUR": 4}
_KEPT = (
    "NOP SET_SEMAPHORE_A SET_SEMAPHORE_B SET_SEMAPHORE_PAYLOAD SET_SEMAPHORE_PAYLOAD_UPPER SET_SRC_PHYS_MODE "
    "SET_DST_PHYS_MODE OFFSET_IN_UPPER OFFSET_IN_LOWER OFFSET_OUT_UPPER OFFSET_OUT_LOWER PITCH_IN PITCH_OUT "
    "LINE_LENGTH_IN LINE_COUNT SET_REMAP_CONST_A SET_REMAP_CONST_B SET_REMAP_COMPONENTS"
)


class CopyEngine(Unit):
    refusal = CopyError

    def __init__(self, wiring: Wiring, worker: MemoryWorker, backlog: Backlog) -> None:
        number = wiring.card.copy_class
        self._class = importlib.import_module(f"baregpu.autogen.nv_{number:x}")
        self._worker, self._backlog = worker, backlog
        self._interrupt = functools.partial(wiring.interrupt, number)
        actions: dict[str, Action | None] = {**dict.fromkeys(_KEPT.split()), "LAUNCH_DMA": self._launch}
        super().__init__(number, self._class.METHODS, actions)

    def _launch(self, word: int) -> None:
        launch = fields(self._class.LAUNCH_DMA, word)
        self.require(
            launch,
            DATA_TRANSFER_TYPE=("NONE", "PIPELINED", "NON_PIPELINED"),
            SEMAPHORE_TYPE=("NONE", "RELEASE_SEMAPHORE_NO_TIMESTAMP", "RELEASE_SEMAPHORE_WITH_TIMESTAMP"),
            INTERRUPT_TYPE=("NONE", "NON_BLOCKING"),
            SRC_TYPE=("VIRTUAL",),
            DST_TYPE=("VIRTUAL",),
            VPRMODE=("VPR_NONE",),
            COPY_TYPE=("PROT2PROT",),  # Which is also DEFAULT
            MEMORY_SCRUB_ENABLE=(0,),
            RESERVED_START_OF_COPY=(0,),
            RESERVED_ERR_CODE=(0,),
        )
        if launch["DATA_TRANSFER_TYPE"] != "NONE":
            # UVM_PUSH_FLAG_CE_NEXT_PIPELINED in uvm_push.h: it may start before the previous transfer has ended.
            self._backlog.add_overlapping(self._transfer(launch), overtakes=launch["DATA_TRANSFER_TYPE"] == "PIPELINED")
        if launch["SEMAPHORE_TYPE"] != "NONE":
            self._backlog.add(functools.partial(self._semaphore(launch).perform, self._worker, Path.MEMORY))
        if launch["INTERRUPT_TYPE"] != "NONE":
            self._backlog.add(self._interrupt)

    def _transfer(self, launch: Fields) -> Job:
        engine, worker = self._class, self._worker
        element_bytes, pattern = self._remapping() if launch["REMAP_ENABLE"] else (1, b"")
        self.require(launch, DST_MEMORY_LAYOUT=("PITCH",))
        if not pattern:
            self.require(launch, SRC_MEMORY_LAYOUT=("PITCH",))
        source = self.pair(engine.OFFSET_IN_UPPER, engine.OFFSET_IN_LOWER)
        destination = self.pair(engine.OFFSET_OUT_UPPER, engine.OFFSET_OUT_LOWER)
        size = self.value(engine.LINE_LENGTH_IN) * element_bytes
        lines = self.value(engine.LINE_COUNT) if launch["MULTI_LINE_ENABLE"] else 1
        pitch_in, pitch_out = self.value(engine.PITCH_IN), self.value(engine.PITCH_OUT)

        def transfer() -> None:
            if launch["DATA_TRANSFER_TYPE"] == "NON_PIPELINED":
                worker.order.drain(Path.MEMORY)
            try:
                for line in range(lines if size else 0):
                    if pattern:
                        worker.fill(destination + line * pitch_out, pattern, size)
                    else:
                        worker.copy(destination + line * pitch_out, source + line * pitch_in, size)
            except Exception as error:
                what = "a fill" if pattern else f"a copy from {source:#x}"
                error.add_note(f"in {what} of {lines * size} bytes to {destination:#x}")
                raise

        return transfer

    def _remapping(self) -> tuple[int, bytes]:
        """The size of an element, in which lengths then count, and its bytes if it is made of constants."""
        engine = self._class
        remap = fields(engine.SET_REMAP_COMPONENTS, self.value(engine.SET_REMAP_COMPONENTS))
        size, axes = _NUMBERS[remap["COMPONENT_SIZE"]], "XYZW"[: _NUMBERS[remap["NUM_DST_COMPONENTS"]]]
        sources = [remap[f"DST_{axis}"] for axis in axes]
        if sources == [f"SRC_{axis}" for axis in axes] and remap["NUM_SRC_COMPONENTS"] == remap["NUM_DST_COMPONENTS"]:
            return size * len(axes), b""
        self.require(remap, **{f"DST_{axis}": ("CONST_A", "CONST_B") for axis in axes})
        constants = (self.value(getattr(engine, f"SET_REMAP_{source}")) for source in sources)
        return size * len(axes), b"".join(constant.to_bytes(4, "little")[:size] for constant in constants)

    def _semaphore(self, launch: Fields) -> Release:
        engine = self._class
        size = 8 if launch["SEMAPHORE_PAYLOAD_SIZE"] == "TWO_WORD" else 4
        return Release(
            self.pair(engine.SET_SEMAPHORE_A, engine.SET_SEMAPHORE_B),
            self.pair(engine.SET_SEMAPHORE_PAYLOAD_UPPER, engine.SET_SEMAPHORE_PAYLOAD),
            size,
            STAMPED_BYTES if launch["SEMAPHORE_TYPE"] == "RELEASE_SEMAPHORE_WITH_TIMESTAMP" else size,
            launch["SEMAPHORE_REDUCTION"] if launch["SEMAPHORE_REDUCTION_ENABLE"] else None,
            launch["SEMAPHORE_REDUCTION_SIGN"] == "SIGNED",
        ).checked(CopyError)
