"""Lowers the instructions that reach memory or parameters."""

from collections.abc import Sequence

from baregpu.mockgpu.engine.ir import U32, U64, Type
from baregpu.mockgpu.engine.state import MAX_LANE_BYTES
from baregpu.mockgpu.ptx import layout
from baregpu.mockgpu.ptx.assembler import Assembler, Field, Row, words_of
from baregpu.mockgpu.ptx.atomics import ATOMICS
from baregpu.mockgpu.ptx.launch import WINDOW_BYTES
from baregpu.mockgpu.ptx.opcode import TYPES, UNIMPLEMENTED, Opcode, Refused
from baregpu.mockgpu.ptx.operands import Address, Literal, Operand, Register, Variable, exactly, members

# Each state space with the core's. The constant banks are read where they lie in global memory.
SPACES = {
    "": "GENERIC",
    "global": "GLOBAL",
    "const": "GLOBAL",
    "shared": "SHARED",
    "shared::cta": "SHARED",
    "local": "PRIVATE",
    **dict.fromkeys(("param", "param::entry", "param::func"), "PARAMETER"),
}
WINDOWS = {"SHARED": layout.SHARED_WINDOW, "PRIVATE": layout.LOCAL_WINDOW}
SPACE_NAMES = " ".join(SPACES)
ORDERING = "weak volatile mmio relaxed acquire release acq_rel cta cluster gpu sys"
COHERENT = frozenset(("volatile", "mmio", "relaxed", "acquire", "release", "cv"))
CACHING = (
    "nc ca cg cs lu cv wb wt L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last L1::no_allocate "
    "L2::evict_normal L2::evict_first L2::evict_last L2::64B L2::128B L2::256B"
)
DATA_TYPES = "b8 b16 b32 b64 u8 u16 u32 u64 s8 s16 s32 s64 f32 f64"
MAPPING_HINT = 0  # The field in which the core remembers a mapping


def load(a: Assembler, opcode: Opcode, operands: Sequence[Operand], parameter_bytes: int) -> None:
    destination, address = exactly(operands, 2)
    element, parts = _elements(opcode, destination)
    space, address = _space(opcode, address)
    size = element.bits // 8
    if space == "PARAMETER" and isinstance(address.base, Variable):
        for index, member in enumerate(parts):
            _load_parameter(a, member, address.base, address.offset + index * size, element)
        return
    fields = _address(a, space, address)
    fields.append(parameter_bytes if space == "PARAMETER" else MAPPING_HINT)
    for member in parts:
        register = a.destination(member, element).register
        fields += [Row(register, word) for word in range(-(-size // layout.WORD))]
    a.add(f"load {space} {_shape(element, len(parts))}{_coherence(opcode)}", *fields)
    _acquire(a, opcode)


def store(a: Assembler, opcode: Opcode, operands: Sequence[Operand]) -> None:
    address, source = exactly(operands, 2)
    element, parts = _elements(opcode, source)
    space, address = _space(opcode, address)
    size = element.bits // 8
    if space == "PARAMETER":
        for index, member in enumerate(parts):
            _store_parameter(a, member, address.base, address.offset + index * size, element)
        return
    if "const" in opcode.modifiers:
        raise Refused("constant memory cannot be written")
    fields = _address(a, space, address)
    for member in parts:
        register = a.register(member, element)
        fields += [Row(register, word) for word in range(-(-size // layout.WORD))]
    _release(a, opcode)
    a.add(f"store {space} {_shape(Type('u', element.bits), len(parts))}{_coherence(opcode)}", *fields, MAPPING_HINT)


def atomic(a: Assembler, opcode: Opcode, operands: Sequence[Operand]) -> None:
    """atom, and red, which has no result."""
    action = opcode.choice(" ".join(ATOMICS))
    opcode.allow(f"{action} global shared shared::cta noftz {ORDERING}")
    type_name = opcode.only_type(ATOMICS[action].types)
    element = TYPES[type_name]
    if opcode.name == "red":
        operands = [a.temporary(max(32, element.bits)), *operands]
    destination, address, *values = exactly(operands, 4 if action == "cas" else 3)
    space, address = _space(opcode, address)
    fields = [*_address(a, space, address), *(Row(a.register(value, element)) for value in values)]
    _release(a, opcode)
    a.add(f"atomic {space} {action} {type_name}", *fields, MAPPING_HINT, a.destination(destination, element))
    _acquire(a, opcode)


def convert_address(a: Assembler, opcode: Opcode, operands: Sequence[Operand]) -> None:
    opcode.allow("to global const shared shared::cta local")
    opcode.only_type("u64")
    destination, source = exactly(operands, 2)
    space = SPACES[opcode.choice(SPACE_NAMES)]
    if space == "GLOBAL":
        a.move(destination, source, U64)
    else:
        a.compute("sub.u64" if "to" in opcode.modifiers else "add.u64", destination, source, _window(a, space))


def test_space(a: Assembler, opcode: Opcode, operands: Sequence[Operand]) -> None:
    opcode.allow("global shared shared::cta local")
    destination, address = exactly(operands, 2)
    space, offset = SPACES[opcode.choice(SPACE_NAMES)], a.temporary(64)
    outside: Operand = Literal(1)
    for window in WINDOWS if space == "GLOBAL" else [space]:
        a.compute("sub.u64", offset, address, _window(a, window))
        previous, outside = outside, a.temporary(1)
        a.compute("setp.ge.and.u64", outside, offset, Literal(WINDOW_BYTES), previous)
    a.compute("mov.pred" if space == "GLOBAL" else "not.pred", destination, outside)


def _coherence(opcode: Opcode) -> str:
    return "" if COHERENT.isdisjoint(opcode.modifiers) else " coherent"


def _release(a: Assembler, opcode: Opcode) -> None:
    if opcode.modifiers & {"release", "acq_rel"}:
        a.add("fence release")


def _acquire(a: Assembler, opcode: Opcode) -> None:
    if opcode.modifiers & {"acquire", "acq_rel"}:
        a.add("fence acquire")


def _window(a: Assembler, space: str) -> Register:
    register = a.temporary(64)
    a.read_constant(register, WINDOWS[space], U64)
    return register


def _elements(opcode: Opcode, data: Operand) -> tuple[Type, Sequence[Operand]]:
    opcode.allow(f"{SPACE_NAMES} {ORDERING} {CACHING} v2 v4")
    element, count = TYPES[opcode.only_type(DATA_TYPES)], int(opcode.choice("v2 v4", "v1")[1:])
    if element.bits // 8 * count > MAX_LANE_BYTES:
        raise Refused(UNIMPLEMENTED)
    return element, members(data, count)


def _shape(element: Type, count: int) -> str:
    """Whole words move alike, whatever their type."""
    if element.bits >= 32:
        return f"u32 {count * element.bits // 32}"
    return f"{'s' if element.kind == 'i' else 'u'}{element.bits} {count}"


def _space(opcode: Opcode, address: Operand) -> tuple[str, Address]:
    if not isinstance(address, Address):
        raise Refused("it needs an address in brackets")
    name = opcode.choice(SPACE_NAMES, "")
    if not name and isinstance(address.base, Variable) and address.base.declaration.space in SPACES.keys() - {"param"}:
        name = address.base.declaration.space
    return SPACES[name], address


def _address(a: Assembler, space: str, address: Address) -> list[Field]:
    element = U64 if space in ("GLOBAL", "GENERIC") else U32
    return [Row(a.register(address.base, element)), *words_of(address.offset, element.bits)]


def _check_inside(parameter: Variable, offset: int, element: Type) -> None:
    size = element.bits // 8
    if parameter.declaration.space != "param" or not 0 <= offset <= parameter.declaration.size - size:
        raise Refused(f"it reaches outside the parameter {parameter.declaration.name}")
    if parameter.words and offset % size:
        raise Refused("the address is misaligned")


def _load_parameter(a: Assembler, destination: Operand, parameter: Variable, offset: int, element: Type) -> None:
    _check_inside(parameter, offset, element)
    index, byte = divmod(offset, layout.WORD)
    if not parameter.words:
        a.read_constant(destination, layout.PARAMETERS + parameter.address + offset, element)
    elif element.bits == 64:
        a.compute("mov.+pack2.b64", destination, *parameter.words[index : index + 2])
    else:
        shifted, name = a.temporary(32), f"{'s' if element.kind == 'i' else 'u'}{element.bits}"
        a.compute("shr.u32", shifted, parameter.words[index], Literal(8 * byte))
        a.compute(f"cvt.{name}.{name}", destination, shifted)


def _store_parameter(a: Assembler, source: Operand, parameter: Operand, offset: int, element: Type) -> None:
    if not isinstance(parameter, Variable) or not parameter.words:
        raise Refused("only the parameters of calls can be written")
    _check_inside(parameter, offset, element)
    index, byte = divmod(offset, layout.WORD)
    word, value = parameter.words[index], a.register(source, element)
    if element.bits == 64:
        a.compute("mov.+unpack2.b64", word, parameter.words[index + 1], value)
    elif element.bits == 32:
        a.move(word, value, U32)
    else:
        field = a.temporary(32)
        a.compute(f"cvt.u32.u{element.bits}", field, value)
        a.compute("bfi.b32", word, field, word, Literal(8 * byte), Literal(element.bits))
