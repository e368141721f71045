"""Emits the code of the handlers that lower_alu.py names."""

from collections.abc import Callable, Sequence

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import BIT, F16, U16, U32, U64, Type, Value, where
from baregpu.mockgpu.engine.state import Status
from baregpu.mockgpu.engine.steps import LaneWrite, StepBuilder
from baregpu.mockgpu.rdna import layout
from baregpu.mockgpu.rdna.layout import WORD
from baregpu.mockgpu.rdna.opcode import BY_NAME, Opcode, Slot

OUTPUT_SCALES = {"scale1": 2.0, "scale2": 4.0, "scale3": 0.5}
HOST_ROUNDING = (1, 2, 3, 0)  # What llvm.set.rounding calls each of MODE's directions


def read_scalar(s: StepBuilder, register: Value, bits: int) -> Value:
    # A pair is read as it was probably written, in words: the host forwards only such loads from its stores.
    if bits == 64:
        return n.join(*(s.load(register + offset, U32, volatile=True) for offset in (0, WORD)))
    return s.load(register, U32)


def scalar_operand(s: StepBuilder, bits: int) -> Value:
    """The next operand: a register, and a constant to add."""
    value = read_scalar(s, s.register(), bits)
    return value + s.field(value.type)


def read_vector(s: StepBuilder, register: Value, bits: int) -> Value:
    low = s.load(register, U32, s.lanes)
    return n.join(low, s.load(register + WORD * s.lanes, U32, s.lanes)) if bits == 64 else low


def lane_writes(s: StepBuilder, register: Value, value: Value, high: bool = False) -> list[LaneWrite]:
    if value.type.bits == 64:
        return [LaneWrite(register + WORD * s.lanes * index, word) for index, word in enumerate(n.split(value))]
    if value.type.bits == 16:
        return [LaneWrite(register, value.unsigned.to(U32) << 16 * high, 0xFFFF << 16 * (not high))]
    return [LaneWrite(register, value.unsigned)]


def _read(s: StepBuilder, form: str, element: Type, index: Value | None = None) -> Value:
    """The next operand."""
    form, *part = form.split(":")
    stored = F16 if "w" in form else element
    register = s.register() if index is None else s.register() + index
    if form[0] == "v":
        value = read_vector(s, register, stored.bits)
    else:
        value = read_scalar(s, register, stored.bits)
        value += s.field(value.type)
    if part:
        value = _extended(value >> int(part[0]), int(part[1]), part[2])
    if stored.bits == 16:
        value = (value >> 16 if "h" in form else value).to(U16)
    sign = 1 << stored.bits - 1
    value = value & ~sign if "a" in form else value
    value = value ^ sign if "n" in form else value
    return value.view(stored).to(element)


def _extended(word: Value, width: int, rest: str) -> Value:
    return n.extend(word.signed if rest == "sign" else word, width).unsigned


def _part_write(register: Value, value: Value, shift: str, width: str, rest: str) -> LaneWrite:
    kept = ~((1 << int(width)) - 1 << int(shift)) if rest == "kept" else 0
    return LaneWrite(register, _extended(value.unsigned.to(U32), int(width), rest) << int(shift), kept)


def _input(s: StepBuilder, opcode: Opcode, slot: Slot, form: str, options: Sequence[str]) -> Value | int:
    if slot.role == "fixed":
        return int(form)
    if slot.type == BIT:
        return scalar_operand(s, s.lanes).to_lanes() if opcode.is_vector else scalar_operand(s, 32).ne(0)
    value = _read(s, form, slot.type)
    if slot.type.kind == "f" and slot.role != "raw" and f"flush_in{slot.type.bits}" in options:
        value = n.flush_denormal(value)
    return value.spread(s.lanes) if opcode.is_vector and slot.role not in ("s", "exec", "imm") else value


def _modified(result: Value, options: Sequence[str]) -> Value:
    if "positive" in options:
        result = abs(result)
    for option in OUTPUT_SCALES.keys() & options:
        result *= OUTPUT_SCALES[option]
    if "clamp" in options:
        result = n.clamp(result, 0, 1)
    if "clamp_numbers" in options:
        result = where(n.is_nan(result), result, n.clamp(result, 0, 1))
    return n.flush_denormal(result) if f"flush_out{result.type.bits}" in options else result


def _alu(s: StepBuilder, *words: str) -> None:
    stores: list[tuple[Value, Value]] = []
    writes: list[LaneWrite] = []
    for text in " ".join(words).split(" & "):
        name, forms, *options = text.split()
        opcode = BY_NAME[name]
        output_forms, input_forms = (side.split(",") for side in forms.split("="))
        inputs = [_input(s, opcode, *pair, options) for pair in zip(opcode.inputs, input_forms, strict=True)]
        results = ((opcode.saturating if "saturate" in options else None) or opcode.function)(*inputs)
        outputs = zip(results if isinstance(results, tuple) else [results], opcode.outputs, output_forms, strict=True)
        for result, slot, form in outputs:
            if result.type.bits != slot.type.bits:
                raise AssertionError(f"{name} gives {result.type} for {slot.type}")
            register = s.register()
            result = _modified(result, options) if slot.type.kind == "f" else result
            if slot.type == BIT:
                stores.append((register, result.to_mask() & s.mask if opcode.is_vector else result.to(U32)))
            elif form[0] == "s" or slot.role == "all":
                stores.append((register, result.unsigned.to(U32) if slot.type.bits == 16 else result))
            elif ":" in form:
                writes.append(_part_write(register, result, *form.split(":")[1:]))
            else:
                writes += lane_writes(s, register, result, "h" in form)
    for register, value in stores:
        s.store(register, value)
    if writes:
        s.write_lanes(writes)


def _indexed(s: StepBuilder, sides: str, bits: str, file: str, source_form: str) -> None:
    index = s.load(s.register(), U32) & s.field()
    with s.when(index >= s.field(), rarely=True):
        s.fail(Status.OUTSIDE_REGISTERS)
    distance = index.to(U64) * (WORD * s.lanes if file == "v" else WORD)
    value = _read(s, source_form, Type("u", int(bits)), distance if "s" in sides else None)
    register = s.register() + (distance if "d" in sides else 0)
    if file == "v":
        s.write_lanes([LaneWrite(register, value.spread(s.lanes))])
    else:
        s.store(register, value)


def _shuffle(s: StepBuilder, pattern: str, registers: str, *options: str) -> None:
    sources = [s.lanes if lane == "-" else int(lane) for lane in pattern.split(",")]
    readable = (s.mask.like(-1) if "reads_inactive" in options else s.mask).to_lanes()
    valid = readable.shuffle(sources, readable.like(0))
    first = s.register()
    for offset in range(0, int(registers) * WORD * s.lanes, WORD * s.lanes):
        data = s.load(first + offset, U32, s.lanes)
        s.store(s.wave.address + layout.TEMPORARIES + offset, where(valid, data.shuffle(sources), 0))
    s.store(s.wave.address + layout.SAVED_MASK, s.mask)
    enabled = s.mask & s.field(s.mask.type)
    s.store(s.wave.address + layout.MASK, enabled if "zero_if_invalid" in options else enabled & valid.to_mask())


FAMILIES: dict[str, Callable[..., None]] = {
    "alu": _alu,
    "indexed": _indexed,
    "shuffle": _shuffle,
    "rounding": lambda s, direction: s.emit(f"call void @llvm.set.rounding(i32 {HOST_ROUNDING[int(direction)]})"),
}
