"""Which numbers fit into an instruction (ir3_valid_immediate and ir3_flut in Mesa's ir3.c)."""

import math
import struct

from baregpu.autogen import ir3
from baregpu.compiler.ir3.machine import Immediate
from baregpu.compiler.ir3.opcodes import BINARY, Opcode

LARGEST_INTEGER = 511
LARGEST_SHORT = 4095
_NAMED = {
    "e": math.e,
    "pi": math.pi,
    "1/pi": 1 / math.pi,
    "1/log2(e)": math.log(2),
    "log2(e)": math.log2(math.e),
    "1/log2(10)": math.log10(2),
    "log2(10)": math.log2(10),
}
FLOAT_TABLE = {
    Immediate(int.from_bytes(struct.pack(layout, _NAMED.get(name) or float(name)), "little"), half): index
    for index, name in ir3.FLUT.items()
    for layout, half in (("<f", False), ("<e", True))
}
"""The floats that an instruction with two sources can name, and their numbers."""


def signed(number: Immediate) -> int:
    return number.bits - (number.bits >> 31 << 32)


def fits(number: Immediate, opcode: Opcode) -> bool:
    if opcode.category != BINARY:
        return opcode.short_immediates and number.bits <= LARGEST_SHORT
    return number in FLOAT_TABLE if opcode.floating else abs(signed(number)) <= LARGEST_INTEGER
