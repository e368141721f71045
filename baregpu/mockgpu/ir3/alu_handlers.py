"""Emits the code of the handlers that lower_alu.py names.

A source's form is r for a register, u for a uniform operand, or d for an f32 constant that is demoted to f16.
Before it may stand - or ~ for (neg), and | for (abs).
"""

from collections.abc import Callable

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.access import gather, permute
from baregpu.mockgpu.engine.ir import F16, F32, I8, I16, I32, U8, U16, U32, U64, Type, Value
from baregpu.mockgpu.engine.state import Status
from baregpu.mockgpu.engine.steps import StepBuilder
from baregpu.mockgpu.ir3 import layout
from baregpu.mockgpu.ir3.alu_ops import OPCODES
from baregpu.mockgpu.ir3.floats import TOWARD_ZERO, converted, flushed, to_half
from baregpu.mockgpu.ir3.layout import LANES, ROW, WORD
from baregpu.mockgpu.ir3.registers import read, read_uniform, write

# From 8 bits, cov extends the sign (create_cov in Mesa's ir3_compiler_nir.c).
TYPES = {"f16": F16, "f32": F32, "u16": U16, "u32": U32, "s16": I16, "s32": I32, "u8": I8}
SHUFFLES: dict[str, Callable[[Value, Value], Value]] = {
    "xor": lambda lane, delta: lane ^ delta,
    **dict.fromkeys(("up", "rup"), lambda lane, delta: lane - delta),
    **dict.fromkeys(("down", "rdown"), lambda lane, delta: lane + delta),
}


def source(s: StepBuilder, form: str, element: Type = U32) -> Value:
    if form[-1] == "r":
        x = read(s, max(16, element.bits))
    else:
        x = read_uniform(s)
        x = x.view(F32).to(F16).unsigned if form[-1] == "d" else x
    x = x.to(Type("u", element.bits)).view(element)
    x = abs(x) if "|" in form else x
    return -x if "-" in form else ~x if "~" in form else x


def _arithmetic(s: StepBuilder, name: str, source_bits: str, result_bits: str, *forms: str) -> None:
    opcode = OPCODES.get(name) or OPCODES[name.removesuffix("(sat)")]
    sources = [source(s, form, Type(opcode.kind, int(source_bits))) for form in forms]
    if opcode.kind == "f":
        sources = [flushed(x).to(F32) for x in sources]
    result = opcode.function(*(x.spread(LANES) for x in sources))
    if result.type.kind != "f":
        write(s, result.to(Type(result.type.kind, int(result_bits))))
        return
    result = n.clamp(result, 0, 1) if name.endswith("(sat)") else result
    result = to_half(result) if source_bits == "16" else flushed(result)
    # Mesa folds into an instruction only those conversions that round toward zero (ir3_cf.c).
    write(s, result if source_bits == result_bits else converted(result, Type("f", int(result_bits)), TOWARD_ZERO))


def _convert(s: StepBuilder, source_type: str, result_type: str, rounding: str, form: str) -> None:
    result = converted(source(s, form, TYPES[source_type]).spread(LANES), TYPES[result_type], rounding)
    write(s, result.view(U8).to(U16) if result_type == "u8" else result)


def first_lane(s: StepBuilder, row: Value) -> Value:
    """The first active lane's word. If there is none, the step ends."""
    with s.when(s.mask.eq(0), rarely=True):
        s.advance()
    return s.load(row + n.trailing_zeros(s.mask).to(U64) * WORD, U32)


def _share(s: StepBuilder) -> None:
    row = s.register()
    s.store(row, first_lane(s, row).spread(LANES))


def _spread(s: StepBuilder) -> None:
    """From a word of the wave's state."""
    write(s, s.load(s.register(), U32))


def _relative_numbers(s: StepBuilder) -> tuple[Value, Value]:
    """Each lane's element, and the last one that there is."""
    a0 = s.load(s.wave.address + layout.ADDRESS_REGISTERS, U32, LANES).to(U16).signed.to(I32).unsigned
    return a0 + s.field(), s.field()


def _register_offsets(s: StepBuilder, numbers: Value, size: int) -> Value:
    rows = numbers * ROW if size == WORD else (numbers >> 1) * ROW + (numbers & 1) * size
    return rows + s.lane_ids() * WORD


def _gather(s: StepBuilder, file: str, size_text: str) -> None:
    """Compilers read arrays ahead of their conditions, so an element outside the file is garbage and no error."""
    size, numbers = int(size_text), n.minimum(*_relative_numbers(s))
    if file == "constant":
        start, offsets = s.dispatch["common_image"] + layout.CONSTANTS, numbers * size
    else:
        start, offsets = s.register(), _register_offsets(s, numbers, size)
    write(s, gather(s, start, offsets, size)[0].to(U32))


def _scatter(s: StepBuilder, size_text: str) -> None:
    size, (numbers, last) = int(size_text), _relative_numbers(s)
    start, row = s.register(), s.register()
    with s.when(((numbers > last).to_mask() & s.mask).ne(0), rarely=True):
        s.fail(Status.OUTSIDE_REGISTERS)
    s.store(s.worker.at("offsets"), _register_offsets(s, numbers, size))
    with s.each_bit(s.mask) as lane:
        s.copy(start + s.load(s.worker.at("offsets") + lane * WORD, U32).to(U64), row + lane * WORD, size)


def _shuffle(s: StepBuilder, mode: str, bits: str, form: str) -> None:
    values = read(s, int(bits))
    lanes = SHUFFLES[mode](s.lane_ids(), source(s, form))
    write(s, permute(s, values.to(U32), lanes).to(values.type))


def _store_constant(s: StepBuilder, base: str) -> None:
    value, number, count = first_lane(s, s.register()), s.field(), s.field()
    if base == "a1":
        number += first_lane(s, s.wave.address + layout.ADDRESS_REGISTERS + ROW) & 0xFFFF
    with s.when(number >= count, rarely=True):
        s.fail(Status.OUTSIDE_REGISTERS)
    s.store(s.dispatch["common_image"] + layout.CONSTANTS + number.to(U64) * WORD, value)


ARITHMETIC: dict[str, Callable[..., None]] = {"alu": _arithmetic, "convert": _convert, "spread": _spread}
FAMILIES: dict[str, Callable[..., None]] = {
    "share": _share,
    "gather": _gather,
    "scatter": _scatter,
    "shuffle": _shuffle,
    "store_constant": _store_constant,
}
