"""The steps of arithmetic instructions.

A handler's name lists the forms of its operands: `v` for a VGPR (a field: its offset) or `s` for a
scalar (an offset, and a constant to add), then `h` for the upper half, `w` for f16 read as f32, `a`
for the absolute value and `n` for negation. Behind colons follows a Part, if there is one.
alu_handlers.py reads the fields in the order written here.
"""

import re
from collections.abc import Sequence

from baregpu.mockgpu.engine.ir import F32
from baregpu.mockgpu.engine.steps import Step
from baregpu.mockgpu.rdna import layout
from baregpu.mockgpu.rdna import mode as modes
from baregpu.mockgpu.rdna.fetch import Fetched
from baregpu.mockgpu.rdna.instruction import AGPR, EXEC, M0, NULL, TEMPORARY, Alu, Operand, Operation, Refused
from baregpu.mockgpu.rdna.registers import NAMED_VGPRS, Settings, move

_ROUNDS_BY_MODE = re.compile(r"._(add|sub|mul|fma|mad|mac|ldexp|div_fmas|cvt_f\d\d_[fiu])")
_GPR_INDEX_BITS = 0xFF  # Of M0


def lower_alu(instruction: Alu, fetched: Fetched, settings: Settings) -> list[Step]:
    first, mode = instruction.operations[0], fetched.mode
    if instruction.name == "s_getpc_b64":
        return [move(settings.write_at(first.outputs[0]), layout.ENTRY_ADDRESS, 64, fetched.offset + fetched.size)]
    if "_movrel" in instruction.name:
        return [_indexed_move(first, instruction.name.split("_")[1].removeprefix("movrel"), -1, settings)]
    if mode & modes.INDEXED and first.opcode.is_vector:
        if instruction.name != "v_mov_b32" or instruction.shuffle:
            raise Refused("after s_set_gpr_idx_on the engine implements only v_mov_b32")
        indexes_source = bool(mode & modes.INDEXED_SOURCE) and first.inputs[0].file == "v"
        if sides := "s" * indexes_source + "d" * bool(mode & modes.INDEXED_DESTINATION):
            return [_indexed_move(first, sides, _GPR_INDEX_BITS, settings)]
    if instruction.shuffle:
        return _shuffled(instruction, mode, settings)
    return _rounded(instruction.operations, mode, settings)


def _rounded(operations: Sequence[Operation], mode: int, settings: Settings) -> list[Step]:
    """The host rounds as the mode says for this one step, which can neither fail nor end the wave's turn."""
    step = compute(operations, mode, settings)
    if mode & modes.ROUNDING:
        for opcode, *_ in operations:
            result = opcode.outputs[0].type
            direction = modes.rounding(mode, result.bits)
            if direction and result.kind == "f" and _ROUNDS_BY_MODE.match(opcode.name):
                return [Step(f"rounding {direction}"), step, Step("rounding 0")]
    return [step]


def compute(operations: Sequence[Operation], mode: int, settings: Settings) -> Step:
    names: list[str] = []
    fields: list[int] = []
    for operation in operations:
        inputs = []
        for operand, slot in zip(operation.inputs, operation.opcode.inputs, strict=True):
            if slot.role == "fixed":
                inputs.append(str(operand.number))
                continue
            inputs.append(_form(operand, widened=operand.bits == 16 and slot.type == F32))
            fields += settings.read(operand)
        fields += map(settings.write_at, operation.outputs)
        forms = f"{','.join(map(_form, operation.outputs))}={','.join(inputs)}"
        names.append(" ".join((operation.opcode.name, forms, *_options(operation, mode))))
    return Step("alu " + " & ".join(names), fields)


def _options(operation: Operation, mode: int) -> list[str]:
    opcode, options = operation.opcode, []
    for width in sorted({slot.type.bits for slot in (*opcode.inputs, *opcode.outputs) if slot.type.kind == "f"}):
        kept = modes.kept_denormals(mode, width)
        options += [f"flush_in{width}"] * (not kept & 1) + [f"flush_out{width}"] * (not kept & 2)
    result = opcode.outputs[0].type
    if mode & modes.ROUNDING and re.match(r"._cvt_f\d\d_u", opcode.name):
        options.append("positive")  # Hosts convert by subtracting, which gives -0 when it rounds down.
    if operation.output_scale and f"flush_out{result.bits}" in options and not mode & modes.IEEE:
        options.append(f"scale{operation.output_scale}")
    if operation.clamp and result.kind == "f":
        options.append("clamp" if mode & modes.DX10_CLAMP else "clamp_numbers")
    elif operation.clamp and result.bits > 1:
        if not opcode.saturating:
            raise Refused("the engine does not implement its clamp modifier")
        options.append("saturate")
    return options


def _shuffled(instruction: Alu, mode: int, settings: Settings) -> list[Step]:
    """Fetch the first source into VGPRs of our own, and run the opcode with the lanes that DPP leaves on."""
    operations, shuffle, lanes = instruction.operations, instruction.shuffle, settings.architecture.lanes
    assert shuffle
    source = operations[0].inputs[0]
    outputs = [output for operation in operations for output in operation.outputs]
    if source.file != "v" or any(output.file == "s" and output.number == EXEC for output in outputs):
        raise Refused("the engine does not implement it with DPP")
    pattern = ",".join("-" if lane is None else str(lane) for lane in shuffle.sources)
    options = " reads_inactive" * shuffle.reads_inactive + " zero_if_invalid" * shuffle.zero_if_invalid
    redirected = [
        operation._replace(inputs=(operation.inputs[0]._replace(number=TEMPORARY), *operation.inputs[1:]))
        for operation in operations
    ]
    enabled = (shuffle.enabled_lanes, shuffle.enabled_lanes >> 32)[: lanes // 32]
    fetch = Step(f"shuffle {pattern} {source.registers}{options}", (settings.read_at(source), *enabled))
    return [fetch, *_rounded(redirected, mode, settings), move(layout.MASK, layout.SAVED_MASK, lanes)]


def _indexed_move(operation: Operation, sides: str, index_bits: int, settings: Settings) -> Step:
    """`sides` has s if M0 is added to the source's number, and d if to the destination's."""
    (destination,), (source,) = operation.outputs, operation.inputs
    indexed = [operand for side, operand in (("s", source), ("d", destination)) if side in sides]
    is_plain = not (operation.clamp or source.part or destination.part)
    if not is_plain or any(operand.file != destination.file or operand.number >= AGPR for operand in indexed):
        raise Refused("its operands are not valid")
    limit = min(settings.vgprs, NAMED_VGPRS) if destination.file == "v" else NULL
    valid_indexes = max(0, min(limit - operand.number - operand.registers + 1 for operand in indexed))
    index = (settings.read_at(Operand("s", M0)), index_bits, valid_indexes)
    fields = (*index, *settings.read(source), settings.write_at(destination))
    return Step(f"indexed {sides} {destination.bits} {destination.file} {_form(source)}", fields)


def _form(operand: Operand, widened: bool = False) -> str:
    form = ("v" if operand.file == "v" else "s") + "h" * operand.high + "a" * operand.absolute + "n" * operand.negate
    return ":".join((form + "w" * widened, *map(str, operand.part or ())))
