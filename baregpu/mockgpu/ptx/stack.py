"""Saves and restores the registers of a recursive function. Which they are is known once all else is lowered."""

from collections.abc import Sequence

from baregpu.core.units import align_up
from baregpu.mockgpu.ptx import layout, memory_lowering
from baregpu.mockgpu.ptx.allocation import is_brief
from baregpu.mockgpu.ptx.assembler import Assembler, Draft
from baregpu.mockgpu.ptx.opcode import parse_opcode
from baregpu.mockgpu.ptx.operands import Address, Literal, Register
from baregpu.mockgpu.ptx.scope import STACK_ALIGNMENT


def push_and_pop(a: Assembler, stack: Register, span: range, entries: Sequence[int]) -> tuple[list[Draft], list[Draft]]:
    """The steps for both ends of the function's instructions. A brief register lives through no call."""
    saved = [one for one in a.registers if one.first in span and not one.is_kept and not is_brief(one, entries)]
    slots, size = [], 0
    for register in sorted(saved, key=lambda one: -one.bits):
        register.is_live_in = True
        slots.append((register, f"b{max(32, register.bits)}", Address(stack, size)))
        size += max(layout.WORD, register.bits // 8)
    frame = Literal(align_up(size, STACK_ALIGNMENT))

    a.begin(span[0], guarded=False)
    word = a.temporary(32)
    for register, type_name, address in slots:
        if register.bits == 1:
            a.compute("selp.b32", word, Literal(1), Literal(0), register)
        elif register.bits < 32:
            a.compute(f"cvt.u32.u{register.bits}", word, register)
        source = word if register.bits < 32 else register
        memory_lowering.store(a, parse_opcode(f"st.local.{type_name}"), [address, source])
    a.compute("add.u64", stack, stack, frame)
    push = a.steps

    a.begin(span[-1], guarded=False)
    word = a.temporary(32)
    a.compute("sub.u64", stack, stack, frame)
    for register, type_name, address in slots:
        target = word if register.bits < 32 else register
        memory_lowering.load(a, parse_opcode(f"ld.local.{type_name}"), [target, address], 0)
        if register.bits == 1:
            a.compute("setp.ne.u32", register, word, Literal(0))
        elif register.bits < 32:
            a.compute(f"cvt.u{register.bits}.u32", register, word)
    return push, a.steps
