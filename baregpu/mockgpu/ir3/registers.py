"""Both ends of a step's operands: the fields that lowering writes, and how handlers read them.

A register is the offset of its row and, if it is a half one, its shift. A uniform operand is an offset in the shared
image and an immediate, of which the second counts if the first is 0.
"""

from collections.abc import Sequence

from baregpu.mockgpu.engine.ir import U16, U32, U64, Value, where
from baregpu.mockgpu.engine.steps import LaneWrite, Step, StepBuilder
from baregpu.mockgpu.ir3 import layout
from baregpu.mockgpu.ir3.instruction import A0, A1, COMPONENTS, FIRST_SHARED, P0, SHARED_END, Operand, Refused
from baregpu.mockgpu.ir3.layout import LANES, ROW
from baregpu.mockgpu.ir3.settings import Settings

Fields = tuple[int, ...]
HALF_BITS = 16


def temporary(index: int) -> int:
    return layout.TEMPORARIES + index * ROW


def register_file(half: bool, settings: Settings) -> tuple[int, int]:
    """Where a thread's registers of one width start, and how many it has."""
    full = COMPONENTS * settings.full_vectors
    if not half:
        return layout.REGISTERS, full
    if settings.merged:
        return layout.REGISTERS, min(2 * full, FIRST_SHARED)
    return layout.REGISTERS + full * ROW, COMPONENTS * settings.half_vectors


def is_shared(number: int) -> bool:
    return FIRST_SHARED <= number < SHARED_END


def place(operand: Operand, settings: Settings) -> Fields:
    """Of the first register of an operand. Raises Refused."""
    number = operand.number
    if number < FIRST_SHARED:
        start, count = register_file(operand.half, settings)
        if number >= count:
            raise Refused(f"{operand} lies beyond the thread's {count} {'half' if operand.half else 'full'} registers")
    elif is_shared(number):
        start, number = layout.SHARED_REGISTERS, number - FIRST_SHARED
    elif number in (A0, A1) and operand.half:
        return layout.ADDRESS_REGISTERS + (number - A0) * ROW, 0
    else:
        raise Refused(f"{operand} is no register that this operand can be")
    return (start + number // 2 * ROW, number % 2 * HALF_BITS) if operand.half else (start + number * ROW,)


def places(operand: Operand, settings: Settings) -> Fields:
    """Of all the registers of an operand."""
    return tuple(field for n in range(operand.count) for field in place(operand.after(n), settings))


def predicate(operand: Operand) -> int:
    return layout.PREDICATES + (operand.number - P0) * ROW


def sharing(destinations: Sequence[Operand], settings: Settings) -> list[Step]:
    """The steps that follow a write, and give all lanes of a shared register the first active lane's value."""
    registers = [
        each.after(n) for each in destinations if each.number + each.count > FIRST_SHARED for n in range(each.count)
    ]
    return [Step("share", place(each, settings)[:1]) for each in registers if is_shared(each.number)]


def copy(source: Fields, destination: Fields) -> Step:
    """Between registers of one width."""
    bits = 32 // len(source)
    return Step(f"alu mov {bits} {bits} r", (*source, *destination))


def read(s: StepBuilder, bits: int = 32) -> Value:
    words = s.load(s.register(), U32, LANES)
    return words if bits == 32 else (words >> s.field()).to(U16)


def read_uniform(s: StepBuilder) -> Value:
    offset, immediate = s.field(), s.field()
    return where(offset.eq(0), immediate, s.load(s.dispatch["common_image"] + offset.to(U64), U32))


def write(s: StepBuilder, *values: Value) -> None:
    """To full or half registers, as wide as the values. Goes on to the next step."""
    writes = []
    for value in values:
        register, words = s.register(), value.unsigned.to(U32).spread(LANES)
        if value.type.bits == 32:
            writes.append(LaneWrite(register, words))
        else:
            shift = s.field()
            writes.append(LaneWrite(register, words << shift, ~(shift.like(0xFFFF) << shift)))
    s.write_lanes(writes)
