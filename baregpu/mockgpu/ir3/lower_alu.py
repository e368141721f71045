"""Lowers moves and arithmetic, categories 1 to 4. Each repetition is a step of its own."""

import math
import struct

from baregpu.autogen import ir3
from baregpu.mockgpu.engine.steps import Step
from baregpu.mockgpu.ir3 import layout
from baregpu.mockgpu.ir3.alu_ops import OPCODES
from baregpu.mockgpu.ir3.floats import NEAREST, ROUNDINGS
from baregpu.mockgpu.ir3.instruction import A0, COMPONENTS, FIRST_SHARED, P0, Instruction, Operand, Refused
from baregpu.mockgpu.ir3.layout import WORD
from baregpu.mockgpu.ir3.registers import Fields, copy, is_shared, place, predicate, register_file, sharing, temporary
from baregpu.mockgpu.ir3.settings import Settings

_NAMED_FLOATS = {
    "e": math.e,
    "pi": math.pi,
    "1/pi": 1 / math.pi,
    "1/log2(e)": math.log(2),
    "log2(e)": math.log2(math.e),
    "1/log2(10)": math.log10(2),
    "log2(10)": math.log2(10),
}
FLOATS = {index: _NAMED_FLOATS.get(name) or float(name) for index, name in ir3.FLUT.items()}
_RESULT = temporary(3)  # Behind those of the sources


class _Steps(list[Step]):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings

    def add(
        self, handler: str, destination: Operand, sources: list[Operand], is_float: bool, negation: str = "-"
    ) -> None:
        fields: Fields = ()
        for index, operand in enumerate(sources):
            form, own = (
                self._relative(operand, is_float, index) if operand.relative else self._source(operand, is_float)
            )
            handler += f" {negation * operand.negated}{'|' * operand.absolute}{form}"
            fields += own
        if destination.relative:
            self.append(Step(handler, (*fields, *_row(_RESULT, destination.half))))
            self.append(Step(f"scatter {_size(destination)}", (*self._array(destination), _RESULT)))
        elif destination.number // COMPONENTS == P0 // COMPONENTS and not destination.half:
            self.append(Step(handler, (*fields, predicate(destination))))
        else:
            self.append(Step(handler, fields + place(destination, self.settings)))
            if destination.number >= FIRST_SHARED:
                self.extend(sharing([destination], self.settings))

    def _source(self, operand: Operand, is_float: bool) -> tuple[str, Fields]:
        if operand.file == "register":
            return "r", place(operand, self.settings)
        if operand.file == "immediate":
            return "u", (0, operand.number)
        if operand.file == "float":
            if operand.number not in FLOATS:
                raise Refused(f"the table of floats has no entry {operand.number}")
            return "u", (
                0,
                int.from_bytes(struct.pack("<e" if operand.half else "<f", FLOATS[operand.number]), "little"),
            )
        offset, words = operand.number * self._constant_size(operand), self.settings.constant_words
        if offset >= words * WORD:
            raise Refused(f"{operand} lies beyond the {words // COMPONENTS} vectors of CONSTLEN")
        return "d" if self._is_demoted(operand) and is_float else "u", (layout.CONSTANTS + offset, 0)

    def _relative(self, operand: Operand, is_float: bool, index: int) -> tuple[str, Fields]:
        row = temporary(index)
        if operand.file == "register":
            self.append(Step(f"gather register {_size(operand)}", (*self._array(operand), row)))
        else:
            size = self._constant_size(operand)
            last = max(1, self.settings.constant_words) * WORD // size - 1
            self.append(Step(f"gather constant {size}", (operand.number, last, row)))
            if self._is_demoted(operand) and is_float:
                self.append(Step(f"convert f32 f16 {NEAREST} r", (row, row, 0)))
        return "r", _row(row, operand.half)

    def _array(self, operand: Operand) -> Fields:
        start, count = register_file(operand.half, self.settings)
        if not count:
            raise Refused(f"the thread has no registers for {operand}")
        return operand.number, count - 1, start

    def _is_demoted(self, constant: Operand) -> bool:
        return constant.half and self.settings.constant_demotion

    def _constant_size(self, constant: Operand) -> int:
        return WORD if self._is_demoted(constant) else _size(constant)


def _size(operand: Operand) -> int:
    return WORD // 2 if operand.half else WORD


def _is_uniform(source: Operand) -> bool:
    return source.file == "constant" or (source.file == "register" and not source.relative and is_shared(source.number))


def _row(offset: int, half: bool) -> Fields:
    return (offset, 0) if half else (offset,)


def _repeated(instruction: Instruction, steps: _Steps, handler: str, is_float: bool, negation: str = "-") -> list[Step]:
    (destination,), sources = instruction.destinations, instruction.sources
    steps.add(handler, destination, list(sources), is_float, negation)
    for n in range(1, instruction.repeat + 1):
        steps.add(handler, destination.after(n), [x.after(n) if x.advances else x for x in sources], is_float, negation)
    return steps


def lower_move(instruction: Instruction, settings: Settings) -> list[Step]:
    f, steps = instruction.fields, _Steps(settings)
    source_type, result_type = ir3.TYPE[f["SRC_TYPE"]], ir3.TYPE[f["DST_TYPE"]]
    kinds, bits = source_type[0] + result_type[0], 8 * _size(instruction.sources[0])
    if "u8_32" in (source_type, result_type) or ("u8" in (source_type, result_type) and "f" in kinds):
        raise Refused(f"cov does not work from {source_type} to {result_type} (Mesa's create_cov)")
    if f["DM"] and kinds not in ("fu", "fs"):
        raise Refused("no source says what (sat) does to this conversion")
    is_copy = source_type == result_type
    rounding = ROUNDINGS[f["ROUND"]]
    handler = f"alu mov {bits} {bits}" if is_copy else f"convert {source_type} {result_type} {rounding}"
    if instruction.name == "mov":
        return _repeated(instruction, steps, handler, kinds[0] == "f")
    # All sources are read before any destination is written.
    sources, destinations = (
        [each.after(n) for each in operands for n in range(each.count)]
        for operands in (instruction.sources, instruction.destinations)
    )
    rows = [_row(temporary(n), each.half) for n, each in enumerate(sources)]
    return [
        *(copy(place(each, settings), row) for each, row in zip(sources, rows, strict=True)),
        *(Step(f"{handler} r", row + place(each, settings)) for each, row in zip(destinations, rows, strict=True)),
        *sharing(destinations, settings),
    ]


def lower_arithmetic(instruction: Instruction, settings: Settings) -> list[Step]:
    f, name, (destination,), sources = (
        instruction.fields,
        instruction.name,
        instruction.destinations,
        instruction.sources,
    )
    if "COND" in f:
        name += f".{ir3.COND.get(f['COND'], f['COND'])}"
    name += "(ei)" * f.get("EI", 0) + "(sat)" * f.get("SAT", 0)
    opcode = OPCODES.get(name)
    if opcode is None and instruction.category != 4 and "COND" not in f and ".f" in name:
        opcode = OPCODES.get(name.removesuffix("(sat)"))
    if opcode is None:
        raise Refused(f"no source says what {name} does" if name != instruction.name else "no source says what it does")
    is_float, half = opcode.kind == "f", sources[0].half
    if destination.number // COMPONENTS == A0 // COMPONENTS:
        raise Refused("only later chips have a scalar ALU, whose predicates this destination names")
    if name == "cbits.b" and not half:
        raise Refused("it counts only 16 bits on this chip (Mesa's emit_alu)")
    if name.startswith(("mad.u", "mad.s")) and destination.half != half:
        raise Refused("it does not work with a destination of the other width (Mesa's ir3_cf.c)")
    uniform = [_is_uniform(each) for each in sources]
    if instruction.category == 2 and sum(uniform) > 1:
        raise Refused("only one source can be a constant or a shared register (Mesa's ir3_valid_flags)")
    if instruction.category == 3 and uniform[1]:
        raise Refused("its second source cannot be a shared register (Mesa's ir3_valid_flags)")
    for each in sources:
        if each.number and each.file == ("immediate" if is_float else "float"):
            raise Refused(f"no source says what it makes of {'an integer' if is_float else 'a float'} immediate")
        if (each.negated or each.absolute) and not (is_float or opcode.negation):
            raise Refused("its sources take neither (neg) nor (abs) (Mesa's ir3.c)")
    handler = f"alu {name} {8 * _size(sources[0])} {8 * _size(destination)}"
    return _repeated(instruction, _Steps(settings), handler, is_float, opcode.negation or "-")
