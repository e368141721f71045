"""What a card has been told and has done, for tests and benchmarks. None of it outlives the process."""

from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

JOURNAL_ENTRIES = 1 << 16

Kind = Literal["write", "firmware", "reset", "refusal", "psp", "smu", "stage", "rpc", "event", "member"]
"""Only AMD's card has "psp" and "smu", and only NVIDIA's has the last four."""


class Entry(NamedTuple):
    kind: Kind
    name: str
    """The register, command, message, stage, member, firmware type or thing reset; for a refusal, its reason."""
    value: int = 0
    """What was written, the message's argument, or the firmware's size."""


@dataclass(slots=True)
class CardCounters:
    register_reads: int = 0
    register_writes: int = 0
    """Without doorbells. `fault=die@N` and `fault=offbus@N` count these."""
    firmware_loads: int = 0
    resets: int = 0
    """Of the whole card."""
    engine_resets: int = 0
    """Of a queue, a pipe, an engine or a falcon."""
    tlb_invalidations: int = 0
    tlb_misses: int = 0
    interrupts: int = 0
    faults: int = 0
    """Queues or channels that failed."""
    refusals: int = 0


def new_journal() -> deque[Entry]:
    return deque(maxlen=JOURNAL_ENTRIES)
