"""What a card has been told and has done, for tests and benchmarks. None of it outlives the process."""

from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

JOURNAL_ENTRIES = 1 << 16

Kind = Literal["write", "psp", "smu", "firmware", "reset", "refusal"]


class Entry(NamedTuple):
    kind: Kind
    name: str
    """The register, command, message, firmware type or thing reset; for a refusal, its reason."""
    value: int = 0
    """What was written, the message's argument, or the firmware's size."""


@dataclass(slots=True)
class Counters:
    register_reads: int = 0
    register_writes: int = 0
    """Without doorbells. `fault=die@N` and `fault=offbus@N` count these."""
    psp_commands: int = 0
    """To the boot loader, to the secure OS's mailbox and through its ring."""
    smu_messages: int = 0
    firmware_loads: int = 0
    resets: int = 0
    """Of the whole card: mode 1, or by the bus."""
    engine_resets: int = 0
    """Of a queue, a pipe or an engine."""
    hdp_flushes: int = 0
    tlb_invalidations: int = 0
    tlb_misses: int = 0
    interrupts: int = 0
    faults: int = 0
    """Queues that failed."""
    refusals: int = 0


def new_journal() -> deque[Entry]:
    return deque(maxlen=JOURNAL_ENTRIES)
