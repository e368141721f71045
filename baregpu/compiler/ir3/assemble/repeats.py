"""Joins up to four equal instructions on consecutive registers into one with (rptN). Their timing stays the same."""

from baregpu.compiler.ir3.assemble.code import PREDICATES, Block, Operand, Operation
from baregpu.compiler.ir3.machine import Constant
from baregpu.compiler.ir3.opcodes import FLOW, TERNARY

MAX_REPEAT = 3


def merge_repeats(blocks: list[Block]) -> None:
    for block in blocks:
        merged = block.operations[:1]
        for each in block.operations[1:]:
            if each.opcode is not merged[-1].opcode or not _absorb(merged[-1], each):
                merged.append(each)
        block.operations = merged


def _absorb(first: Operation, following: Operation) -> bool:
    distance = first.repeat + 1
    if not FLOW < first.opcode.category <= TERNARY or first.result is None or distance > MAX_REPEAT:
        return False
    if first.result in PREDICATES:
        return False
    # The bits of (nopN) are those that say which sources advance.
    if following.result != first.result + distance or first.nops or following.nops or following.flags:
        return False
    # The slots would do for a multiply-add's addend, but no repetition of Mesa's reads the result of another.
    if any(register in following.reads for register in range(first.result, first.result + distance)):
        return False
    advancing = tuple([one != other for one, other in zip(first.sources, following.sources, strict=True)])
    if following.modifiers != first.modifiers or (first.repeat and advancing != first.advancing):
        return False
    for one, other, advances in zip(first.sources, following.sources, advancing, strict=True):
        if advances and other != _advanced(one, distance):
            return False
    first.repeat, first.advancing = distance, advancing
    return True


def _advanced(operand: Operand, distance: int) -> Operand:
    if isinstance(operand, Constant):
        return Constant(operand.word + distance)
    return operand + distance if isinstance(operand, int) else operand
