"""Emits the code of the handlers that lowering.py names."""

from collections.abc import Callable, Sequence

from baregpu.mockgpu.engine import access
from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import BIT, F16, U16, U32, U64, Type, Value, where
from baregpu.mockgpu.engine.state import Space, Status
from baregpu.mockgpu.engine.steps import InstructionSet, LaneWrite, Step, StepBuilder
from baregpu.mockgpu.rdna import layout
from baregpu.mockgpu.rdna.cross_lane import LANES
from baregpu.mockgpu.rdna.layout import VGPR_BYTES, WORD
from baregpu.mockgpu.rdna.memory_ops import ATOMICS, TWO_OPERAND_ATOMICS
from baregpu.mockgpu.rdna.opcode import BY_NAME, Opcode, Slot

OUTPUT_SCALES = {"scale1": 2.0, "scale2": 4.0, "scale3": 0.5}


def _read_scalar(s: StepBuilder, register: Value, bits: int) -> Value:
    # A pair is read as it was probably written, in words: the host forwards only such loads from its stores.
    if bits == 64:
        return n.join(*(s.load(register + offset, U32, volatile=True) for offset in (0, WORD)))
    return s.load(register, U32)


def _read_vector(s: StepBuilder, register: Value, bits: int) -> Value:
    low = s.load(register, U32, LANES)
    return n.join(low, s.load(register + VGPR_BYTES, U32, LANES)) if bits == 64 else low


def _read(s: StepBuilder, form: str, element: Type, index: Value | None = None) -> Value:
    """The next operand. A lane mask or SCC comes as the word that holds it."""
    stored = F16 if "w" in form else element
    register = s.register() if index is None else s.register() + index
    if form[0] == "v":
        value = _read_vector(s, register, stored.bits)
    else:
        value = _read_scalar(s, register, stored.bits)
        value += s.field(value.type)
    if element == BIT:
        return value
    if stored.bits == 16:
        value = (value >> 16 if "h" in form else value).to(U16)
    sign = 1 << stored.bits - 1
    value = value & ~sign if "a" in form else value
    value = value ^ sign if "n" in form else value
    return value.view(stored).to(element)


def _lane_writes(register: Value, value: Value, high: bool = False) -> list[LaneWrite]:
    if value.type.bits == 64:
        return [LaneWrite(register + VGPR_BYTES * index, word) for index, word in enumerate(n.split(value))]
    if value.type.bits == 16:
        return [LaneWrite(register, value.unsigned.to(U32) << 16 * high, 0xFFFF << 16 * (not high))]
    return [LaneWrite(register, value.unsigned)]


def _input(s: StepBuilder, opcode: Opcode, slot: Slot, form: str, options: Sequence[str]) -> Value | int:
    if slot.role == "fixed":
        return int(form)
    value = _read(s, form, slot.type)
    if slot.type == BIT:
        return value.to_lanes() if opcode.is_vector else value.ne(0)
    if slot.type.kind == "f" and slot.role != "raw" and f"flush_in{slot.type.bits}" in options:
        value = n.flush_denormal(value)
    return value.spread(LANES) if opcode.is_vector and slot.role not in ("s", "exec", "imm") else value


def _modified(result: Value, options: Sequence[str]) -> Value:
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
            else:
                writes += _lane_writes(register, result, "h" in form)
    for register, value in stores:
        s.store(register, value)
    if writes:
        s.write_lanes(writes)


def _indexed(s: StepBuilder, sides: str, bits: str, file: str, source_form: str) -> None:
    index = s.load(s.register(), U32)
    with s.when(index >= s.field(), rarely=True):
        s.fail(Status.OUTSIDE_REGISTERS)
    distance = index.to(U64) * (VGPR_BYTES if file == "v" else WORD)
    value = _read(s, source_form, Type("u", int(bits)), distance if "s" in sides else None)
    register = s.register() + (distance if "d" in sides else 0)
    if file == "v":
        s.write_lanes([LaneWrite(register, value.spread(LANES))])
    else:
        s.store(register, value)


def _shuffle(s: StepBuilder, pattern: str, *options: str) -> None:
    sources = [LANES if lane == "-" else int(lane) for lane in pattern.split(",")]
    data = s.load(s.register(), U32, LANES)
    readable = (s.mask.like(-1) if "reads_inactive" in options else s.mask).to_lanes()
    valid = readable.shuffle(sources, readable.like(0))
    s.store(s.wave.address + layout.SHUFFLED, where(valid, data.shuffle(sources), 0))
    s.store(s.wave.address + layout.SAVED_MASK, s.mask)
    enabled = s.mask & s.field()
    s.store(s.wave.address + layout.MASK, enabled if "zero_if_invalid" in options else enabled & valid.to_mask())


def _addresses(s: StepBuilder, space_name: str, vector_bits: str) -> access.Addresses:
    space = Space[space_name]
    register = s.register() if vector_bits != "0" else None
    low = s.constant(0, U32, LANES) if register is None else s.load(register, U32, LANES)
    base_register, offset = s.register(), s.field(U64)
    if register is not None and vector_bits == "64":
        return access.Addresses(space, low, offset, s.load(register + VGPR_BYTES, U32, LANES))
    if space == Space.GLOBAL:
        return access.Addresses(space, low, _read_scalar(s, base_register, 64) + offset)
    base = offset.to(U32) if space == Space.SHARED else s.load(base_register, U32) + offset.to(U32)
    return access.Addresses(space, low + base)


def _load(s: StepBuilder, space: str, vector_bits: str, type_name: str, half: str) -> None:
    values = access.load(s, _addresses(s, space, vector_bits), int(type_name[1:]) // 8)
    register, writes = s.register(), []
    for index, value in enumerate(values):
        extended = (value.signed if type_name[0] == "i" else value).to(U32 if half == "whole" else U16)
        writes += _lane_writes(register + index * VGPR_BYTES, extended, half == "high")
    s.write_lanes(writes)


def _store(s: StepBuilder, space: str, vector_bits: str, type_name: str, half: str) -> None:
    addresses, register, bits = _addresses(s, space, vector_bits), s.register(), int(type_name[1:])
    values = [s.load(register + index * VGPR_BYTES, U32, LANES) for index in range(max(1, bits // 32))]
    access.store(s, addresses, [(value >> 16 * (half == "high")).to(Type("u", min(bits, 32))) for value in values])


def _atomic(s: StepBuilder, space: str, vector_bits: str, type_name: str, action: str, result: str) -> None:
    addresses = _addresses(s, space, vector_bits)
    element = Type(type_name[0].replace("b", "u"), int(type_name[1:]))
    count = 1 + (action in TWO_OPERAND_ATOMICS)
    operands = [_read_vector(s, s.register(), element.bits).view(element) for _ in range(count)]
    old = access.atomic(s, addresses, ATOMICS[action], operands)
    if result == "returns":
        s.write_lanes(_lane_writes(s.register(), old))


def _scalar_load(s: StepBuilder, type_name: str) -> None:
    address = _read_scalar(s, s.register(), 64) + s.field(U64) + s.load(s.register(), U32).to(U64)
    size = int(type_name[1:]) // 8
    loaded = access.load_uniform(s, address & -min(size, WORD), size)
    s.store(s.register(), (loaded.signed if type_name[0] == "i" else loaded).to(U32))


def _barrier(s: StepBuilder, *halves: str) -> None:
    if "arrive" in halves:
        s.arrive()
    if "wait" in halves:
        s.await_barrier()


def _branch(s: StepBuilder, test: str) -> None:
    s.branch(s.load(s.register(), U32).compare("eq" if test == "zero" else "ne", 0))


_FAMILIES: dict[str, Callable[..., None]] = {
    "alu": _alu,
    "indexed": _indexed,
    "shuffle": _shuffle,
    "load": _load,
    "store": _store,
    "atomic": _atomic,
    "scalar_load": _scalar_load,
    "branch": _branch,
    "jump": lambda s: s.branch(s.constant(1, BIT)),
    "fence": lambda s, ordering: s.emit(f"fence {ordering}"),
    "barrier": _barrier,
    "end": StepBuilder.end,
    "illegal": lambda s: s.fail(Status.ILLEGAL),
}


def _emit(s: StepBuilder, handler: str) -> None:
    family, *words = handler.split()
    _FAMILIES[family](s, *words)


def _is_fusable(step: Step) -> bool:
    may_write_mask = layout.MASK in step.fields or layout.MASK - WORD in step.fields
    return step.handler.startswith(("alu v_", "alu s_", "alu ds_swizzle")) and not may_write_mask


RDNA = InstructionSet("mockgpu/rdna", LANES, layout.MASK, _emit, _is_fusable)
