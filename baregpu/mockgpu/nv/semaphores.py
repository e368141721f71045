"""Semaphore releases, which the host, both engines and QMDs make alike (SEM_EXECUTE in dev_pbdma.ref)."""

from __future__ import annotations

from typing import NamedTuple

from baregpu.mockgpu.engine.host_atomics import AtomicOperation
from baregpu.mockgpu.fabric import MemoryWorker
from baregpu.mockgpu.memory import MemoryFault
from baregpu.mockgpu.nv.card import timer_nanoseconds
from baregpu.mockgpu.nv.failures import Refused
from baregpu.mockgpu.sanitizer.caches import Flush, Path

STAMPED_BYTES = 16
TIMESTAMP_OFFSET = 8
STRUCTURE_BYTES = {"FOUR_WORDS": STAMPED_BYTES, "TWO_WORDS": 8, "ONE_WORD": 4}

_ATOMICS: dict[str, AtomicOperation] = {"XOR": "xor", "AND": "and", "OR": "or", "ADD": "add"}
_EXTREMES: dict[tuple[str, bool], AtomicOperation] = {
    ("MIN", True): "min",
    ("MIN", False): "umin",
    ("MAX", True): "max",
    ("MAX", False): "umax",
}
_REDUCTIONS = {prefix + name: name for name in (*_ATOMICS, "MIN", "MAX", "INC", "DEC") for prefix in ("", "I", "RED_")}


class Release(NamedTuple):
    address: int
    payload: int
    payload_bytes: int
    structure_bytes: int
    """With STAMPED_BYTES, a timestamp follows the payload."""
    reduction: str | int | None = None
    """As any of the classes names it."""
    signed: bool = False

    def checked(self, refusal: type[Refused]) -> Release:
        check_aligned(self.address, self.structure_bytes, refusal)
        if self.reduction is not None:
            operation, wide = _REDUCTIONS.get(str(self.reduction)), self.payload_bytes == 8
            if operation is None:
                raise refusal(f"the reduction {self.reduction} is reserved, or the mock does not model it")
            if (operation in ("INC", "DEC") and (wide or self.signed)) or (operation == "ADD" and wide and self.signed):
                kind = f"{'signed' if self.signed else 'unsigned'} {8 * self.payload_bytes}-bit"
                raise refusal(f"there is no {kind} reduction {operation} (SEM_EXECUTE in dev_pbdma.ref)")
        return self

    def perform(self, worker: MemoryWorker, *after: Path) -> None:
        """An engine's release follows that engine's work."""
        try:
            with worker.order.releasing(self.address, *after, flush=Flush.WRITE_BACK_L2):
                self._write(worker)
        except MemoryFault as fault:
            fault.add_note("in a semaphore's release")
            raise
        worker.fabric.written()

    def _write(self, worker: MemoryWorker) -> None:
        size = min(self.payload_bytes, self.structure_bytes)
        payload = self.payload & (1 << 8 * size) - 1
        if self.structure_bytes == STAMPED_BYTES:  # First, so that whoever sees the payload can trust it.
            worker.space.store64(self.address + TIMESTAMP_OFFSET, timer_nanoseconds())
        if self.reduction is None:
            worker.space.atomic("store", self.address, min(self.structure_bytes, TIMESTAMP_OFFSET), payload)
            return
        operation = _REDUCTIONS[str(self.reduction)]
        if atomic := _ATOMICS.get(operation) or _EXTREMES.get((operation, self.signed)):
            worker.space.atomic(atomic, self.address, size, payload)
        else:
            while True:
                old = worker.space.load32(self.address)
                if worker.space.atomic("cmpxchg", self.address, size, _step(operation, old, payload), old) == old:
                    break


def check_aligned(address: int, size: int, refusal: type[Refused]) -> None:
    if address % size:
        raise refusal(f"the semaphore at {address:#x} is not aligned to its {size} bytes (dev_pbdma.ref)")


def structure_bytes(name: str | int, refusal: type[Refused]) -> int:
    """Of a STRUCTURE_SIZE field of the compute class or a QMD."""
    if size := STRUCTURE_BYTES.get(str(name).removeprefix("SEMAPHORE_")):
        return size
    raise refusal(f"a semaphore's STRUCTURE_SIZE of {name} is reserved")


def _step(operation: str, value: int, limit: int) -> int:
    """INC and DEC go round from 0 to `limit`."""
    if operation == "INC":
        return 0 if value >= limit else value + 1
    return limit if value == 0 or value > limit else value - 1
