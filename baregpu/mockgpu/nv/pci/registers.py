"""BAR0: which registers exist, what they hold, and who reacts to them. Addresses are in bytes."""

from collections.abc import Callable
from typing import NamedTuple

from baregpu.mockgpu.pci.core import UnknownRegister
from baregpu.mockgpu.pci.state import State


class Port(NamedTuple):
    """One register."""

    name: str
    read: Callable[[], int]
    write: Callable[[int], None]
    doorbell: bool


class Window(NamedTuple):
    """A range of BAR0 that shows something else. Its functions take offsets into it, and move one word."""

    name: str
    span: range
    read: Callable[[int], int]
    write: Callable[[int, int], None]


def ignore(*values: int) -> None:
    """What a write to something read-only does."""


class RegisterFile:
    """Each block adds its own, by NVIDIA's names. Readers and writers may raise Refused."""

    def __init__(self, state: State) -> None:
        self.ports: dict[int, Port] = {}
        self._windows: list[Window] = []
        self._state = state

    def add(
        self,
        name: str,
        address: int,
        *,
        read: Callable[[], int] | None = None,
        write: Callable[[int], None] | None = None,
        doorbell: bool = False,
    ) -> None:
        """Without `read` and `write`, the register is `state[name]`. Each takes the place of the plain access.

        A write to a doorbell is neither counted nor journalled, and runs outside any transaction.
        """
        if address in self.ports:
            raise ValueError(f"{name} and {self.ports[address].name} both lie at {address:#x}")
        state = self._state
        self.ports[address] = Port(
            name, read or (lambda: state[name]), write or (lambda value: state.__setitem__(name, value)), doorbell
        )

    def add_constant(self, name: str, address: int, value: int) -> None:
        self.add(name, address, read=lambda: value, write=ignore)

    def add_window(
        self, name: str, span: range, read: Callable[[int], int], write: Callable[[int, int], None] = ignore
    ) -> None:
        """Writes to a window are neither counted nor journalled."""
        self._windows.append(Window(name, span, read, write))

    def window_at(self, address: int) -> Window:
        """For an address that is no register's."""
        for window in self._windows:
            if address in window.span:
                return window
        nearest = min(self.ports, key=lambda known: abs(known - address))
        raise UnknownRegister(
            f"the mock has no register at {address:#x} (the nearest is {self.ports[nearest].name}, at {nearest:#x})"
        )
