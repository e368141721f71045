"""What every driver's register access has: a trace, a history for reports, polls with a deadline, and a lost card."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from baregpu.core import settings
from baregpu.core.errors import DeviceTimeout, DeviceUnavailable
from baregpu.core.registers import WORD_BITS, BitFields
from baregpu.host.clock import Clock

ALL_ONES = 0xFFFFFFFF
HISTORY_LENGTH = 64


def halves(value: int) -> tuple[int, int]:
    """The low word, then the high one."""
    return value & ALL_ONES, value >> WORD_BITS


def describe(register: BitFields, value: int) -> str:
    whole_word = len(register.fields) <= 1 and register.mask in (0, ALL_ONES)
    fields = "" if whole_word else register.describe(value).partition(" ")[2]
    return f"{register.name} = {value:#010x} {fields}".rstrip()


class BaseMmio(ABC):
    def __init__(self, clock: Clock, card: str) -> None:
        self.clock = clock
        self.lock = threading.RLock()
        """Held around every sequence of accesses that another thread must not break up."""
        self.lost: str | None = None
        """Why no more accesses are possible."""
        self._card = card
        self._tracing = settings.debugging("mmio")
        self._history: deque[tuple[str, BitFields, int]] = deque(maxlen=HISTORY_LENGTH)
        self._polled: dict[int, int] = {}

    @abstractmethod
    def _read_witness(self) -> int:
        """A register whose true value is never all ones."""

    def check_on_bus(self) -> None:
        if self._read_witness() == ALL_ONES:
            self.lost = (
                f"the card at {self._card} is off the bus: its registers read as all ones; "
                "check its power cables and its slot or riser, then power-cycle the machine"
            )
            raise DeviceUnavailable(self.lost)

    def poll(
        self, register: BitFields, read: Callable[[], int], test: Callable[[int], object], what: str, seconds: float
    ) -> int:
        """The first value that passes. A timeout shows the last one."""
        value = 0

        def passes() -> object:
            nonlocal value
            value = read()
            return test(value)

        try:
            self.clock.wait_until(passes, seconds=seconds, what=what)
        except DeviceTimeout as error:
            raise DeviceTimeout(f"{error} ({describe(register, value)})") from None
        return value

    def history(self) -> list[str]:
        return [f"{verb} {describe(register, value)}" for verb, register, value in self._history.copy()]

    def note(self, text: str) -> None:
        if self._tracing:
            settings.log("mmio", f"{self._card} {text}")

    def _was_read(self, register: BitFields, address: int, value: int) -> int:
        # A poll appears once, and again when its answer changes.
        if self._polled.get(address) != value:
            self._polled[address] = value
            self._record("read ", register, value)
        if value == ALL_ONES:
            self.check_on_bus()
        return value

    def _will_write(self, register: BitFields, value: int) -> None:
        if value >> WORD_BITS:
            raise ValueError(f"{value:#x} does not fit {register.name}")
        self._polled.clear()
        self._record("write", register, value)

    def _record(self, verb: str, register: BitFields, value: int) -> None:
        self._history.append((verb, register, value))
        if self._tracing:
            self.note(f"{verb} {describe(register, value)}")
