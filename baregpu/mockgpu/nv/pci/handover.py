"""Where the boot ends and GSP-RM begins: what each side may ask of the other. All calls are within a transaction."""

from collections.abc import Callable
from typing import NamedTuple, Protocol


class Handover(NamedTuple):
    """What the booter or FMC leaves for GSP-RM, after it checked the image and the layout."""

    libos_arguments: int
    """The bus address of the array of LibosMemoryRegionInitArgument. Nobody has read it yet."""
    reserved: range
    """The top of VRAM, from the heap outside WPR2 on, which is not the driver's to use."""
    frts_offset: int


class Processor(Protocol):
    """The GSP's core, as the firmware on it sees it."""

    def sequence(self, resumed: Callable[[], None]) -> list[int]:
        """Stop the core, and give the words of a GSP_RUN_CPU_SEQUENCER that revives it. Only before Hopper.

        `resumed` is called once the CPU has carried out all of them. Until then the firmware must do nothing.
        """

    def interrupt(self) -> None:
        """Raise SWGEN0, as for each message to the CPU."""

    def suspend(self) -> None:
        """The last act after UNLOADING_GUEST_DRIVER. The firmware's `stop` is called."""


class Firmware(Protocol):
    """GSP-RM. It belongs to the process that started it: the next one finds the core active, but never answering."""

    def start(self, handover: Handover) -> None:
        """May raise Refused, and the core then halts."""

    def stop(self) -> None:
        """The core was reset or suspended, the card left the bus, or the process ends. It may not have started."""
