"""What PM4 and SDMA packets have in common."""

from __future__ import annotations

import operator
from array import array
from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias

from baregpu.autogen import pm4
from baregpu.core.registers import Packet
from baregpu.mockgpu.engine.host_atomics import AtomicOperation

Words: TypeAlias = "array[int]"

ALWAYS = pm4.PACKET3_WAIT_REG_MEM__FUNCTION__ALWAYS_PASS
_COMPARISONS: dict[int, Callable[[int, int], bool]] = {
    ALWAYS: lambda value, reference: True,
    pm4.PACKET3_WAIT_REG_MEM__FUNCTION__LESS_THAN_REF_VALUE: operator.lt,
    pm4.PACKET3_WAIT_REG_MEM__FUNCTION__LESS_THAN_EQUAL_TO_THE_REF_VALUE: operator.le,
    pm4.PACKET3_WAIT_REG_MEM__FUNCTION__EQUAL_TO_THE_REFERENCE_VALUE: operator.eq,
    pm4.PACKET3_WAIT_REG_MEM__FUNCTION__NOT_EQUAL_REFERENCE_VALUE: operator.ne,
    pm4.PACKET3_WAIT_REG_MEM__FUNCTION__GREATER_THAN_OR_EQUAL_REFERENCE_VALUE: operator.ge,
    pm4.PACKET3_WAIT_REG_MEM__FUNCTION__GREATER_THAN_REFERENCE_VALUE: operator.gt,
}

# TC_OP in soc21_enum.h: the low five bits choose the operation, the next its width, the top one whether it returns.
_ATOMIC_OPERATION_MASK = 0x1F
_ATOMIC_64_BITS = 0x20
_ATOMICS: dict[int, AtomicOperation] = {
    0x07: "xchg",
    0x08: "cmpxchg",
    0x0F: "add",
    0x10: "sub",
    0x11: "min",
    0x12: "umin",
    0x13: "max",
    0x14: "umax",
    0x15: "and",
    0x16: "or",
    0x17: "xor",
}


class IllegalPacket(Exception):
    """A command that hardware would reject, hang on or misread, or one that the mock does not model."""

    def __init__(self, reason: str, exception: int | None = None) -> None:
        """`exception` is the EC_QUEUE code of kfd_ioctl.h, where the firmware of an AQL queue would report one."""
        super().__init__(reason)
        self.exception = exception


class Fields:
    """One packet's fields by name, decoded on demand."""

    __slots__ = ("_bits", "_layout")

    def __init__(self, layout: Packet, words: Words) -> None:
        self._layout = layout.fields
        self._bits = int.from_bytes(words[: layout.words], "little")

    def __getitem__(self, name: str) -> int:
        _, shift, width = self._layout[name]
        return self._bits >> shift & (1 << width) - 1

    def aligned(self, name: str, alignment: int, source: str) -> int:
        return check_aligned(self[name], alignment, source)

    def unmodelled(self, name: str) -> IllegalPacket:
        return IllegalPacket(f"{name}={self[name]} is reserved, or the mock does not model it")

    def require_zero(self, *names: str) -> None:
        for name in names:
            if self[name]:
                raise self.unmodelled(name)


def check_aligned(address: int, alignment: int, source: str) -> int:
    if address % alignment:
        raise IllegalPacket(f"the address {address:#x} is not aligned to {alignment} bytes ({source})")
    return address


def comparison(function: int) -> Callable[[int, int], bool]:
    """The unsigned test that a wait applies to the masked value and its reference."""
    if function not in _COMPARISONS:
        raise IllegalPacket(f"compare function {function} is reserved (nvd.h)")
    return _COMPARISONS[function]


def decode_atomic(code: int) -> tuple[AtomicOperation, int]:
    """The operation, and its width in bytes."""
    if code & _ATOMIC_OPERATION_MASK not in _ATOMICS:
        raise IllegalPacket(f"TC_OP {code:#x} is no atomic that the mock models (soc21_enum.h)")
    return _ATOMICS[code & _ATOMIC_OPERATION_MASK], 8 if code & _ATOMIC_64_BITS else 4


def constant_name(module: ModuleType, prefix: str, value: int) -> str:
    """For a message: what the bindings call a value. The first match is the opcode, and not one of its fields."""
    for name, constant in vars(module).items():
        if name.startswith(prefix) and "__" not in name and constant == value:
            return f"{name.removeprefix(prefix)} ({value:#x})"
    return f"{value:#x}"
