"""How an arithmetic opcode is described: a name, a signature and a function.

A signature reads `outputs = inputs`. Each slot is a type, and after `@` a role if the operand is not
simply the next one in the encoding:

    dst    the destination, read as an input       src    the first source, written as an output
    k      the literal after the instruction       imm    a field of the instruction
    scc, vcc, exec    that register                mask   VCC, or the SGPR that VOP3 names in its place
    s      one scalar for all lanes                all    written in inactive lanes too
    raw    a float whose denormals are never flushed
    fixed  like imm, but the function gets a Python int, and each value has a handler of its own

`bit` is SCC's type in scalar opcodes, and a lane mask's in vector ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from baregpu.mockgpu.engine.ir import BIT, Type, Value

Function = Callable[..., Value | tuple[Value, ...]]

_SHORTHANDS = {"scc": "bit@scc", "mask": "bit@mask"}


class Slot(NamedTuple):
    type: Type
    role: str


@dataclass(frozen=True, slots=True)
class Opcode:
    name: str
    outputs: tuple[Slot, ...]
    inputs: tuple[Slot, ...]
    function: Function
    saturating: Function | None  # What an integer opcode does under the clamp modifier

    @property
    def is_vector(self) -> bool:
        return not self.name.startswith("s_")


BY_NAME: dict[str, Opcode] = {}


class Table(dict[int, Opcode]):
    """The opcodes of one encoding, by number."""

    def add(self, number: int, name: str, signature: str, function: Function, clamp: Function | None = None) -> None:
        outputs, inputs = (tuple(map(_slot, side.split())) for side in signature.split("="))
        self[number] = BY_NAME[name] = Opcode(name, outputs, inputs, function, clamp)


def _slot(text: str) -> Slot:
    name, _, role = _SHORTHANDS.get(text, text).partition("@")
    return Slot(BIT if name == "bit" else Type(name[0], int(name[1:])), role)
