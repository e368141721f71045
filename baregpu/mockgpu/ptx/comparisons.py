"""setp, set, slct and testp."""

import math
import operator
from collections.abc import Callable

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import BIT, Value, where
from baregpu.mockgpu.ptx import floats
from baregpu.mockgpu.ptx.opcode import TYPES, UNIMPLEMENTED, Opcode, Operation, Refused

ORDERED = "eq ne lt le gt ge"
UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
UNORDERED = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"}  # Each with its opposite
LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
TRUE = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}  # What set gives; all ones for integers
CLASSES: dict[str, Callable[[Value], Value]] = {
    "finite": n.is_finite,
    "infinite": lambda x: abs(x).eq(math.inf),
    "number": lambda x: x.eq(x),
    "notanumber": n.is_nan,
    "normal": lambda x: n.is_finite(x) & ~_is_subnormal(x),  # The manual counts zeros as normal.
    "subnormal": lambda x: _is_subnormal(x),
}


def comparison(opcode: Opcode) -> Operation:
    if len(opcode.types) != (1 if opcode.name == "setp" else 2) or "pred" in opcode.types:
        raise Refused(UNIMPLEMENTED)
    source, is_packed = opcode.types[-1].removesuffix("x2"), opcode.types[-1].endswith("x2")
    relations = " ".join([ORDERED, *((*UNORDERED, "num", "nan") if source in floats.FORMATS else UNSIGNED)])
    opcode.allow(f"{relations} {' '.join(LOGIC)} ftz +pair")
    relation, logic = opcode.choice(relations), LOGIC.get(opcode.choice(" ".join(LOGIC), ""))
    inputs = (TYPES[opcode.types[-1]],) * 2 + (BIT,) * bool(logic)

    def predicates(a: Value, b: Value, other: Value | None = None) -> list[Value]:
        """For the two halves, or else the result and its opposite."""
        pairs = zip(n.split(a), n.split(b), strict=True) if is_packed else [(a, b)]
        holds = [_compare(relation, source, "ftz" in opcode.modifiers, *pair) for pair in pairs]
        return [logic(one, other) if logic else one for one in (*holds, ~holds[0])[:2]]

    if opcode.name == "setp":
        count = 1 + ("+pair" in opcode.modifiers)
        return Operation(opcode, (BIT,) * count, inputs, lambda *operands: tuple(predicates(*operands)[:count]))
    if opcode.types[0] not in (("f16x2", "bf16x2", "u32", "s32") if is_packed else (*TRUE, "u16", "s16", "u32", "s32")):
        raise Refused(UNIMPLEMENTED)
    target = TYPES[opcode.types[0]]

    def numbers(*operands: Value) -> Value:
        zero = operands[0].builder.constant(0, target).unsigned
        zero = n.split(zero)[0] if is_packed else zero
        results = [where(one, TRUE.get(opcode.types[0].removesuffix("x2"), -1), zero) for one in predicates(*operands)]
        return n.join(*results) if is_packed else results[0]

    return Operation(opcode, (target,), inputs, numbers)


def select_by_sign(opcode: Opcode) -> Operation:
    opcode.allow("ftz")
    if len(opcode.types) != 2 or opcode.types[1] not in ("s32", "f32"):
        raise Refused(UNIMPLEMENTED)
    element, tested = TYPES[opcode.types[0]], opcode.types[1]

    def select(a: Value, b: Value, c: Value) -> Value:
        return where(_compare("ge", tested, "ftz" in opcode.modifiers, c, c.like(0)), a, b)

    return Operation(opcode, (element,), (element, element, TYPES[tested]), select)


def classification(opcode: Opcode) -> Operation:
    opcode.allow(" ".join(CLASSES))
    return Operation(opcode, (BIT,), (TYPES[opcode.only_type("f32 f64")],), CLASSES[opcode.choice(" ".join(CLASSES))])


def _is_subnormal(x: Value) -> Value:
    return x.ne(0) & (abs(x) < n.smallest_normal(x.type))


def _compare(relation: str, type_name: str, flush: bool, a: Value, b: Value) -> Value:
    if type_name in floats.FORMATS:
        a, b = (floats.decode(x, type_name, flush=flush) for x in (a, b))
    if relation in ("num", "nan"):
        unordered = n.is_nan(a) | n.is_nan(b)
        return unordered if relation == "nan" else ~unordered
    if relation in UNORDERED:
        return ~a.compare(UNORDERED[relation], b)
    return a.unsigned.compare(UNSIGNED[relation], b.unsigned) if relation in UNSIGNED else a.compare(relation, b)
