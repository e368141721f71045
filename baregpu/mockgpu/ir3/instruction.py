"""A decoded instruction."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

INSTRUCTION_BYTES = 8
COMPONENTS = 4

# A register's number is four times its vector's, plus its component.
FIRST_SHARED = 48 * COMPONENTS
SHARED_END = 56 * COMPONENTS
A0 = 61 * COMPONENTS
A1 = A0 + 1
P0 = 62 * COMPONENTS


class Refused(Exception):
    """The instruction is invalid, or the engine does not implement it."""


class Operand(NamedTuple):
    file: Literal["register", "constant", "immediate", "float"]
    number: int
    """Or an immediate's value, an index into the table of floats, or a relative operand's distance from a0.x."""
    half: bool = False
    count: int = 1  # type: ignore[assignment]
    """Consecutive registers, as of an address or a vector."""
    relative: bool = False
    advances: bool = False
    """Each repetition takes the next one."""
    negated: bool = False
    absolute: bool = False

    def after(self, count: int) -> "Operand":
        """The single register or constant that lies so many further on."""
        return Operand(self.file, self.number + count, self.half, 1, *self[4:])

    def __str__(self) -> str:
        if self.file in ("immediate", "float"):
            return str(self.number)
        letters = "h" * self.half + self.file[0]
        if self.relative:
            return f"{letters}<a0.x + {self.number}>"
        if self.file == "register" and self.number in (A0, A1):
            return f"a{self.number - A0}.x"
        vector, component = divmod(self.number, COMPONENTS)
        name = "p0" if self.file == "register" and vector == P0 // COMPONENTS else f"{letters}{vector}"
        return f"{name}.{'xyzw'[component]}"


class Instruction(NamedTuple):
    name: str
    """As in autogen/ir3.py, but every form of mov and cov is "mov". Empty if the word is no instruction."""
    category: int
    fields: Mapping[str, int]
    """As in autogen/ir3.py. SS, SY and JP are among them, where the category has them."""
    destinations: tuple[Operand, ...] = ()
    sources: tuple[Operand, ...] = ()
    """In the assembler's order, with the predicates of cat0. An operand that is relative also reads a0.x."""
    repeat: int = 0
    """It runs so many more times."""
    nops: int = 0
    """Of (nopN)."""
    distance: int | None = None
    """From a branch to its target, in instructions."""
