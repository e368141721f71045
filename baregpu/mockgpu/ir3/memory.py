"""Loads, stores and atomics by address: their steps, and their handlers.

An address has one of the forms global, indexed (global, with a scaled register), shared and private.
"""

from collections.abc import Callable, Iterator, Sequence

from baregpu.autogen import ir3
from baregpu.mockgpu.engine import access
from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.access import Addresses
from baregpu.mockgpu.engine.ir import I32, U16, U32, U64, Type, Value, where
from baregpu.mockgpu.engine.state import Space
from baregpu.mockgpu.engine.steps import Step, StepBuilder
from baregpu.mockgpu.ir3.instruction import COMPONENTS, Instruction, Operand, Refused
from baregpu.mockgpu.ir3.layout import WORD
from baregpu.mockgpu.ir3.registers import Fields, place, places, read, sharing, temporary, write
from baregpu.mockgpu.ir3.settings import Settings

ATOMICS: dict[str, Callable[..., Value]] = {
    "add": lambda old, x: old + x,
    "sub": lambda old, x: old - x,
    "xchg": lambda old, x: x,
    "cmpxchg": lambda old, new, expected: where(old.eq(expected), new, old),
    "min": n.minimum,
    "max": n.maximum,
    "and": lambda old, x: old & x,
    "or": lambda old, x: old | x,
    "xor": lambda old, x: old ^ x,
}
_FORMS = {"ldg": "global", "stg": "global", "ldg.a": "indexed", "stg.a": "indexed"}
_FORMS |= {"ldl": "shared", "stl": "shared", "ldp": "private", "stp": "private"}
ACCESSES = frozenset(_FORMS)
ABOVE_A_BYTE = 0xA500
"""Garbage, since Mesa never counts on the upper half of a loaded byte's register (create_cov)."""


def element_bytes(instruction: Instruction) -> int:
    return int(ir3.TYPE[instruction.fields["TYPE"]][1:].partition("_")[0]) // 8


def lower_access(instruction: Instruction, settings: Settings) -> list[Step]:
    f, form, size = instruction.fields, _FORMS[instruction.name], element_bytes(instruction)
    data = (instruction.destinations or instruction.sources)[-1]
    if not 1 <= data.count <= COMPONENTS:
        raise Refused(f"it moves {data.count} values, and Mesa never more than {COMPONENTS}")
    if form == "private" and data.count > 1 and settings.private_per_wave:
        raise Refused("it cannot move more than one value under PERWAVEMEMLAYOUT (Mesa's ir3_shader_assemble)")
    address = places(instruction.sources[0], settings)
    offset = f["OFF"] if "OFF" in f else f["OFF_HI"] << 8 | f["OFF_LO"]
    if form == "indexed":
        address += (*place(instruction.sources[1], settings), f["SRC2_SHIFT"] + size.bit_length() - 1)
        offset *= size
    kind = f"{form} {size} {16 if data.half else 32}"
    if instruction.destinations:
        hints = (0,) * len(list(_pieces(form, size, data.count)))
        load = Step(f"load {kind} {data.count}", (*address, offset, *hints, *places(data, settings)))
        return [load, *sharing([data], settings)]
    return [
        Step(
            f"store {kind} {count}",
            (*address, offset + first * size, *places(data.after(first)._replace(count=count), settings), 0),
        )
        for first, count in _pieces(form, size, data.count)
    ]


def _pieces(form: str, size: int, count: int) -> Iterator[tuple[int, int]]:
    """The first element and the count of each access that the core can make in one go."""
    most = WORD // size if form == "private" else 2 if count == 3 and size < WORD else count
    for first in range(0, count, most):
        rest = min(most, count - first)
        yield from [(first, 2), (first + 2, 1)] if rest * size == 3 else [(first, rest)]


def in_rows(operand: Operand, settings: Settings, steps: list[Step], row: int) -> Fields:
    """An operand's registers. An immediate is first put in `row`."""
    if operand.file == "register":
        return places(operand, settings)
    steps.append(Step("alu mov 32 32 u", (0, operand.number, row)))
    return (row,)


def atomic_kind(instruction: Instruction) -> str:
    operation, kind = instruction.name.rpartition(".")[2], ir3.TYPE_ATOMIC[instruction.fields["TYPE"]]
    if operation not in ATOMICS:
        raise Refused("no source says what it does")
    if kind not in ("u32", "s32"):
        raise Refused(f"this chip has no atomics of {kind}")
    return f"{operation} {kind}"


def lower_atomic(instruction: Instruction, settings: Settings) -> list[Step]:
    kind, form = atomic_kind(instruction), "global" if ".g." in instruction.name else "shared"
    (address, data), steps = instruction.sources, list[Step]()
    if (address.file != "register" and form == "global") or (data.file != "register" and "cmpxchg" in kind):
        raise Refused("an immediate cannot stand for two registers")
    fields = (*in_rows(address, settings, steps, temporary(0)), 0, *in_rows(data, settings, steps, temporary(1)), 0)
    steps.append(Step(f"atomic {form} {kind}", fields + place(instruction.destinations[0], settings)))
    return steps + sharing(instruction.destinations, settings)


def _addresses(s: StepBuilder, form: str) -> Addresses:
    low = read(s)
    if form in ("shared", "private"):
        return Addresses(Space[form.upper()], low + s.field())
    high = read(s)
    if form == "indexed":
        index, shift = read(s), s.field()
        low += index << shift
        high += (index >> 1 >> 31 - shift) + (low < index << shift).to(U32)
    return Addresses(Space.GLOBAL, low, s.field(I32).to(U64), high)


def unpacked(words: Sequence[Value], size: int) -> list[Value]:
    """What a load gave, as elements of `size` bytes."""
    bits = 8 * size
    return [(word >> shift).to(Type("u", bits)) for word in words for shift in range(0, word.type.bits, bits)]


def packed(elements: Sequence[Value]) -> Sequence[Value]:
    """A power of two of small elements, or any number of words, as a store takes them."""
    while len(elements) > 1 and elements[0].type.bits < 32:
        elements = [n.join(*elements[index : index + 2]) for index in range(0, len(elements), 2)]
    return elements


def _load(s: StepBuilder, form: str, size_text: str, bits: str, count: str) -> None:
    addresses, size, elements = _addresses(s, form), int(size_text), []
    for first, length in _pieces(form, size, int(count)):
        if addresses.base is None:
            piece = addresses._replace(low=addresses.low + first * size)
        else:
            piece = addresses._replace(base=addresses.base + first * size)
        elements += unpacked(access.load(s, piece, length * size), size)
    values = [element.to(U16 if bits == "16" else U32) for element in elements]
    write(s, *(value | ABOVE_A_BYTE if size == 1 else value for value in values))


def _store(s: StepBuilder, form: str, size: str, bits: str, count: str) -> None:
    addresses = _addresses(s, form)
    access.store(s, addresses, packed([read(s, int(bits)).to(Type("u", 8 * int(size))) for _ in range(int(count))]))


def update(s: StepBuilder, addresses: Addresses, operation: str, kind: str) -> Value:
    operands = [read(s).view(I32 if kind == "s32" else U32) for _ in range(1 + (operation == "cmpxchg"))]
    return access.atomic(s, addresses, ATOMICS[operation], operands)


FAMILIES: dict[str, Callable[..., None]] = {
    "load": _load,
    "store": _store,
    "atomic": lambda s, form, *kind: write(s, update(s, _addresses(s, form), *kind)),
}
