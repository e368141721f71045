"""Machine words, from the generated tables."""

import struct
from functools import cache

from baregpu.autogen import ir3
from baregpu.compiler.ir3.assemble.code import BRANCH, FIRST_HALF, FIRST_SHARED, PREDICATES, Operand, Operation, is_half
from baregpu.compiler.ir3.assemble.immediates import FLOAT_TABLE, signed
from baregpu.compiler.ir3.machine import Constant, GroupId, Immediate
from baregpu.compiler.ir3.opcodes import BARRIER, BINARY, FLOW, MEMORY, MOVE, SPECIAL, SS, SY, TERNARY, TEXTURE
from baregpu.core.units import align_up

ALIGNMENT = 16
LEAST_PADDING = 4
"""In instructions, as in Mesa's ir3_collect_info. A nop is all zeros."""

TYPES = {name: code for code, name in ir3.TYPE.items()}
CONDITIONS = {name: code for code, name in ir3.COND.items()}
TO_EVEN = next(code for code, name in ir3.ROUND.items() if name == "even")
BARRIER_BITS = {"fence": "GRW", "bar": "G"}
"""What Mesa sets for a workgroup's barrier over shared and global memory."""

Fields = dict[str, int]


def encode(operations: list[Operation]) -> bytes:
    words = [encode_operation(each) for each in operations]
    words += [0] * (max(align_up(len(words), ALIGNMENT), len(words) + LEAST_PADDING) - len(words))
    return struct.pack(f"<{len(words)}Q", *words)


def encode_operation(each: Operation) -> int:
    name, fields = each.opcode.name, _FIELDS[each.opcode.category](each)
    if each.opcode.category == MOVE:
        name = {Immediate: "mov-immed", Constant: "mov-const"}.get(type(each.sources[0]), "mov-gpr")
    if each.result is not None:
        fields["DST"] = each.result % FIRST_HALF
    if each.repeat:
        fields["REPEAT"] = each.repeat
    if each.flags & SS:
        fields["SS"] = 1
    if each.flags & SY:
        fields["SY"] = 1
    if each.joins:
        fields["JP"] = 1
    return ir3.INSTRUCTIONS[name].encode(**fields)


def _number(operand: Operand) -> int:
    """Of a register or a constant, or an immediate's bits."""
    if isinstance(operand, int):
        return operand % FIRST_HALF
    if isinstance(operand, GroupId):
        return FIRST_SHARED + operand.axis
    return operand.word if isinstance(operand, Constant) else operand.bits


@cache
def _any_source(operand: Operand, modifier: int, floating: bool) -> int:
    if not isinstance(operand, Immediate):
        form = "const" if isinstance(operand, Constant) else "gpr"
        return ir3.MULTISRC[form].encode(SRC=_number(operand), ABSNEG=modifier)
    if floating:
        form = "immed-flut-half" if operand.half else "immed-flut-full"
        return ir3.MULTISRC[form].encode(IMMED=FLOAT_TABLE[operand], ABSNEG=modifier)
    return ir3.MULTISRC["immed"].encode(IMMED=signed(operand), ABSNEG=modifier)


@cache
def _outer_source(operand: Operand) -> int:
    """The first or the last of three."""
    if isinstance(operand, Immediate):
        return ir3.CAT3_SRC["const-or-immed"].encode(IMMED=operand.bits)
    if isinstance(operand, Constant):
        return ir3.CAT3_SRC["const-or-immed"].encode(CONST=operand.word)
    return ir3.CAT3_SRC["gpr"].encode(SRC=_number(operand))


def _flow(each: Operation) -> Fields:
    if each.opcode is BRANCH:
        return {"IMMED": each.offset, "INV1": each.modifiers[0], "COMP1": PREDICATES.index(each.reads[0])}
    return {"IMMED": each.offset}


def _move(each: Operation) -> Fields:
    source, result = each.opcode.types
    fields = {"SRC": _number(each.sources[0]), "SRC_TYPE": TYPES[source], "DST_TYPE": TYPES[result]}
    return fields | {"ROUND": TO_EVEN * each.opcode.to_even, "SRC_R": any(each.advancing)}


def _arithmetic(each: Operation, fields: Fields) -> Fields:
    half = is_half(each.sources[0])
    if each.opcode.half is None or each.opcode.category == SPECIAL:
        fields["FULL"] = not half
    if each.result is not None and each.result not in PREDICATES and is_half(each.result) != half:
        fields["DST_CONV"] = 1
    # Without a repeat, the first two of these bits count nops.
    if bits := each.advancing or (each.nops and (each.nops & 1, each.nops >> 1)):
        fields.update(zip(("SRC1_R", "SRC2_R", "SRC3_R"), bits, strict=False))
    return fields


def _binary(each: Operation) -> Fields:
    opcode, modifiers = each.opcode, each.modifiers or (0, 0)
    fields = {"SRC1": _any_source(each.sources[0], modifiers[0], opcode.floating)}
    if opcode.arity == 2:
        fields["SRC2"] = _any_source(each.sources[1], modifiers[1], opcode.floating)
    if opcode.condition:
        fields["COND"] = CONDITIONS[opcode.condition]
    return _arithmetic(each, fields)


def _ternary(each: Operation) -> Fields:
    first, second, third = each.sources
    fields = {"SRC1": _outer_source(first), "SRC2": _number(second), "SRC3": _outer_source(third)}
    if each.modifiers:
        fields.update(zip(("SRC1_NEG", "SRC2_NEG", "SRC3_NEG"), each.modifiers, strict=True))
    return _arithmetic(each, fields)


def _special(each: Operation) -> Fields:
    return _arithmetic(each, {"SRC": _any_source(each.sources[0], sum(each.modifiers), True)})


def _texture(each: Operation) -> Fields:
    # Bit 1D stays clear, as Mesa's compiler leaves it on this generation whatever the image's shape.
    fields = {"FULL": 1, "SRC1": _number(each.sources[0]), "SAMP": each.texture, "TEX": each.texture}
    return fields | {"WRMASK": (1 << each.width) - 1, "TYPE": TYPES[each.opcode.types[0]]}


def _memory(each: Operation) -> Fields:
    opcode, sources = each.opcode, [_number(source) for source in each.sources]
    fields = {"TYPE": TYPES[opcode.types[0]], "SIZE": each.width}
    if opcode.name.endswith(".a"):
        fields |= {"SRC2": sources[1], "SRC2_SHIFT": each.shift, "OFF": each.offset}
    elif opcode.stores:
        fields["OFF_HI"], fields["OFF_LO"] = divmod(each.offset, 256)
    else:
        fields["OFF"] = each.offset
    if opcode.name.startswith("stg"):
        return fields | {"SRC1": sources[0], "SRC3": sources[-1], "DST_OFF": 1}
    if opcode.stores:
        return fields | {"DST": sources[0], "SRC": sources[1]}
    return fields | {"SRC1" if opcode.name.startswith("ldg") else "SRC": sources[0]}


def _barrier(each: Operation) -> Fields:
    return dict.fromkeys(BARRIER_BITS[each.opcode.name], 1)


_FIELDS = {
    FLOW: _flow,
    MOVE: _move,
    BINARY: _binary,
    TERNARY: _ternary,
    SPECIAL: _special,
    TEXTURE: _texture,
    MEMORY: _memory,
    BARRIER: _barrier,
}
