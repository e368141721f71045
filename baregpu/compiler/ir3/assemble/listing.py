"""Instructions as text, in the notation of Mesa's disassembler."""

from baregpu.autogen import ir3
from baregpu.compiler.ir3.assemble.code import BRANCH, FIRST_HALF, FIRST_SHARED, JUMP, PREDICATES, Operand, Operation
from baregpu.compiler.ir3.assemble.encode import BARRIER_BITS
from baregpu.compiler.ir3.assemble.immediates import FLOAT_TABLE, signed
from baregpu.compiler.ir3.machine import Constant, GroupId, Immediate
from baregpu.compiler.ir3.opcodes import BARRIER, BINARY, FLOW, MEMORY, SS, SY, TEXTURE, Opcode

LARGEST_DECIMAL = 0x1000


def format_operation(each: Operation) -> str:
    prefix = "(sy)" * bool(each.flags & SY) + "(ss)" * bool(each.flags & SS) + "(jp)" * each.joins
    prefix += f"(rpt{each.repeat})" * bool(each.repeat) + f"(nop{each.nops}) " * bool(each.nops)
    return prefix + _instruction(each)


def _instruction(each: Operation) -> str:
    opcode = each.opcode
    if opcode is BRANCH:
        return f"br {'!' * each.modifiers[0]}{_operand(each.sources[0], opcode)}, #{each.offset}"
    if opcode.category == FLOW:
        return opcode.text + f" #{each.offset}" * (opcode is JUMP)
    if opcode.category == BARRIER:
        return ".".join([opcode.text, *BARRIER_BITS[opcode.text].lower()])
    sources = [_operand(source, opcode) for source in each.sources]
    result = "" if each.result is None else _operand(each.result, opcode)
    if opcode.category == TEXTURE:
        channels = "xyzw"[: each.width]
        return f"isam.1d ({opcode.types[0]})({channels}){result}, {sources[0]}, s#{each.texture}, t#{each.texture}"
    if opcode.category == MEMORY:
        address = _address(each, sources)
        return f"{opcode.text} {f'{address}, {sources[-1]}' if opcode.stores else f'{result}, {address}'}, {each.width}"
    for index, advances in enumerate(each.advancing):
        sources[index] = "(r)" * advances + sources[index]
    for index, modifier in enumerate(each.modifiers):
        sources[index] = ir3.ABSNEG[modifier].join("()") * bool(modifier) + sources[index]
    return f"{opcode.text.removesuffix('.even')} {'(even)' * opcode.to_even}{', '.join([result, *sources])}"


def _address(each: Operation, sources: list[str]) -> str:
    space, offset = each.opcode.name[2], f"{each.offset:+}" * bool(each.offset)
    if not each.opcode.name.endswith(".a"):
        return f"{space}[{sources[0]}{offset}]"
    scale = {"u8": 0, "u16": 1, "u32": 2}[each.opcode.types[0]]
    if not offset:
        index = f"({sources[1]}<<{each.shift + scale})" if scale else sources[1]
    else:
        index = f"({sources[1]}<<{each.shift}){offset}" if each.shift else f"{sources[1]}{offset}"
        index = f"(({index})<<{scale})" if scale else index
    return f"g[{sources[0]}+{index}]"


def _operand(operand: Operand, opcode: Opcode) -> str:
    if isinstance(operand, Immediate):
        return _immediate(operand, opcode)
    if isinstance(operand, Constant):
        file, number = "c", operand.word
    elif isinstance(operand, GroupId):
        file, number = "r", FIRST_SHARED + operand.axis
    elif operand in PREDICATES:
        file, number = "p", PREDICATES.index(operand)
    else:
        file, number = "hr" if operand >= FIRST_HALF else "r", operand % FIRST_HALF
    return f"{file}{number // 4}.{'xyzw'[number % 4]}"


def _immediate(number: Immediate, opcode: Opcode) -> str:
    if opcode.category != BINARY:
        return f"{number.bits:#x}" if number.bits > LARGEST_DECIMAL and not number.half else str(number.bits)
    if opcode.floating:
        return f"{'h' * number.half}({ir3.FLUT[FLOAT_TABLE[number]]})"
    return f"h({number.bits})" if number.half else str(signed(number))
