"""Turns each instruction into steps."""

from collections.abc import Callable, Sequence

from baregpu.mockgpu.engine.ir import BIT, U32
from baregpu.mockgpu.ptx import memory_lowering
from baregpu.mockgpu.ptx.assembler import Assembler, Draft
from baregpu.mockgpu.ptx.collectives import REDUCTIONS, SHUFFLES, VOTES
from baregpu.mockgpu.ptx.inlining import SINK_BITS, Body, Instruction
from baregpu.mockgpu.ptx.opcode import TYPES, UNIMPLEMENTED, Opcode, Refused, parse_opcode
from baregpu.mockgpu.ptx.operands import Group, Label, Literal, Negated, Operand, Register, Special

BARRIERS = 16
HINTS = ("prefetch", "prefetchu", "nanosleep", "pmevent", "griddepcontrol")  # They change no result.
MODES = {"shfl": " ".join(SHUFFLES), "vote": " ".join(VOTES), "match": "any all", "redux": " ".join(REDUCTIONS)}
USES_CARRY = ("addc", "subc", "madc")


class Lowering:
    """The steps of each instruction. One that is refused gets a step that fails, if it is ever reached."""

    def __init__(self, body: Body) -> None:
        self.assembler = Assembler()
        self.refusals: dict[int, str] = {}
        self._parameter_bytes = body.parameter_bytes
        self.steps = [self._lower(index, instruction) for index, instruction in enumerate(body.instructions)]

    def _lower(self, index: int, instruction: Instruction) -> list[Draft]:
        a, guard, opcode = self.assembler, instruction.guard, parse_opcode(instruction.opcode)
        a.begin(index, guarded=guard is not None)
        kept = 0
        try:
            if opcode.name == "bra" and not instruction.refusal:
                _branch(a, opcode, instruction.operands, guard)
                return a.steps
            if guard is not None:
                opposite = guard.predicate if isinstance(guard, Negated) else Negated(guard)
                _branch_if(a, opposite, index + 1)
                kept = len(a.steps)
            if instruction.refusal:
                raise Refused(instruction.refusal)
            if opcode.name in ("ld", "ldu"):
                memory_lowering.load(a, opcode, instruction.operands, self._parameter_bytes)
            elif opcode.name in _FAMILIES:
                _FAMILIES[opcode.name](a, opcode, instruction.operands)
            elif opcode.name not in HINTS:
                _compute(a, instruction.opcode, opcode, instruction.operands)
        except Refused as refusal:
            self.refusals[index] = str(refusal)
            return [*a.steps[:kept], Draft("illegal")]
        return a.steps


def _compute(a: Assembler, text: str, opcode: Opcode, operands: Sequence[Operand]) -> None:
    first, *rest = operands or [Literal(0)]
    if opcode.name == "setp" and isinstance(first, Group):
        a.compute(f"{text}.+pair", *first.members, *rest)
    elif opcode.name in ("min", "max") and len(rest) == 3:
        a.compute(f"{text}.+three", *operands)
    else:
        carry_out, carry_in = [a.carry] * ("cc" in opcode.modifiers), [a.carry] * (opcode.name in USES_CARRY)
        a.compute(text, first, *carry_out, *rest, *carry_in)


def _move(a: Assembler, opcode: Opcode, operands: Sequence[Operand]) -> None:
    opcode.allow("")
    if len(operands) != 2 or len(opcode.types) != 1:
        raise Refused(UNIMPLEMENTED)
    (destination, source), (type_name,) = operands, opcode.types
    if isinstance(destination, Group):
        a.compute(f"mov.+unpack{len(destination.members)}.{type_name}", *destination.members, source)
    elif isinstance(source, Group):
        a.compute(f"mov.+pack{len(source.members)}.{type_name}", destination, *source.members)
    else:
        a.move(destination, source, TYPES[type_name])


def _branch(a: Assembler, opcode: Opcode, operands: Sequence[Operand], guard: Operand | None) -> None:
    opcode.allow("uni")
    if len(operands) != 1 or not isinstance(operands[0], Label):
        raise Refused("its target is no label")
    if guard is None:
        a.add("jump", target=operands[0].index)
    else:
        _branch_if(a, guard, operands[0].index)


def _branch_if(a: Assembler, condition: Operand, target: int) -> None:
    form, fields = a.sources([condition], [BIT])
    a.add(f"branch {form}", *fields, target=target)


def _barrier(a: Assembler, opcode: Opcode, operands: Sequence[Operand]) -> None:
    """Barriers that the whole block takes part in need not be told apart by their numbers."""
    if "warp" in opcode.modifiers and len(operands) == 1:
        opcode.allow("warp sync")
        form, fields = a.sources(operands, [U32])
        a.add(f"warp_barrier {form}", *fields)
        return
    opcode.allow("cta aligned sync red popc and or")
    reduces = opcode.choice("sync red") == "red"
    if len(operands) != (3 if reduces else 1):
        raise Refused("the engine implements only barriers of the whole block")
    if isinstance(number := operands[reduces], Literal) and not 0 <= number.number < BARRIERS:
        raise Refused(f"a block has only {BARRIERS} barriers")
    if not reduces:
        a.add("barrier")
        return
    (destination, _, predicate), action, count = operands, opcode.choice("popc and or"), a.temporary(32)
    form, fields = a.sources([predicate], [BIT])
    _meet(a, Literal(-1))
    a.add(f"tally {form} {'false' if action == 'and' else 'true'}", *fields)
    a.add("barrier")
    a.add("total", a.destination(count, U32))
    a.add("barrier")
    a.add("tally k true", 0)  # A warp that exits adds nothing to later totals.
    if action == "popc":
        a.move(destination, count, U32)
    else:
        a.compute("setp.eq.u32" if action == "and" else "setp.ne.u32", destination, count, Literal(0))


def _meet(a: Assembler, members: Operand) -> None:
    form, fields = a.sources([members], [U32])
    a.add(f"meet {form}", *fields)


def _collective(a: Assembler, opcode: Opcode, operands: Sequence[Operand]) -> None:
    """shfl, vote, match and redux. The last operand names the lanes that take part."""
    modes = MODES[opcode.name]
    opcode.allow(f"sync {modes}")
    mode, _ = opcode.choice(modes), opcode.choice("sync")
    if opcode.name == "shfl":
        type_name, inputs, outputs = opcode.only_type("b32"), [U32, U32, U32], [U32, BIT]
    elif opcode.name == "vote":
        type_name = opcode.only_type("b32" if mode == "ballot" else "pred")
        inputs, outputs = [BIT, U32], [TYPES[type_name]]
    else:
        type_name = opcode.only_type("b32 b64" if opcode.name == "match" else "b32 u32 s32")
        inputs, outputs = [TYPES[type_name], U32], [U32, BIT][: 1 + (opcode.name == "match")]
    if len(operands) != (5 if opcode.name == "shfl" else 3):
        raise Refused("it has the wrong number of operands")
    results = (*(operands[0].members if isinstance(operands[0], Group) else operands[:1]), *[Register(SINK_BITS)] * 2)
    _meet(a, operands[-1])
    forms, fields = a.sources(operands[1 : 1 + len(inputs)], inputs)
    a.add(f"{opcode.name} {mode} {type_name} {forms}", *fields, *map(a.destination, results, outputs))


def _active_mask(a: Assembler, opcode: Opcode, operands: Sequence[Operand]) -> None:
    _move(a, opcode, [*operands, Special("activemask")])


def _trap(a: Assembler, opcode: Opcode, operands: Sequence[Operand]) -> None:
    raise Refused("the kernel trapped")


_FAMILIES: dict[str, Callable[[Assembler, Opcode, Sequence[Operand]], None]] = {
    "mov": _move,
    "st": memory_lowering.store,
    "cvta": memory_lowering.convert_address,
    "isspacep": memory_lowering.test_space,
    "activemask": _active_mask,
    "exit": lambda a, opcode, operands: a.add("exit"),
    **dict.fromkeys(("atom", "red"), memory_lowering.atomic),
    **dict.fromkeys(("bar", "barrier"), _barrier),
    **dict.fromkeys(MODES, _collective),
    **dict.fromkeys(("membar", "fence"), lambda a, opcode, operands: a.add("fence")),
    **dict.fromkeys(("trap", "brkpt"), _trap),
}
