"""Expansions that move fragments between memory and registers. `matrices.py` describes their layout."""

from collections.abc import Iterator, Sequence

from baregpu.mockgpu.ptx.layout import LANES, WORD
from baregpu.mockgpu.ptx.matrices import (
    KINDS,
    ROW_LANES,
    SHAPES,
    TILE_ROWS,
    WMMA_HALF_REGISTERS,
    per_register,
    shape_of,
)
from baregpu.mockgpu.ptx.opcode import UNIMPLEMENTED, Opcode, Refused
from baregpu.mockgpu.ptx.operands import Operand, exactly, members

MEET = "bar.warp.sync -1;"
LANE_PLACE = f"shr.u32 %r4, %laneid, 2; and.b32 %r5, %laneid, {ROW_LANES - 1};"  # A lane's row, and its place in it


def load_matrices(opcode: Opcode, operands: Sequence[Operand]) -> str:
    count = _tile_count(opcode, exactly(operands, 2)[0])
    # The other lanes' addresses need not be valid.
    repeat = f"and.b32 %r7, %laneid, {count * TILE_ROWS - 1}; shfl.sync.idx.b32 %r6, %r6, %r7, 31, -1;"
    spread = f"own_spread.x{count}{'.trans' * ('trans' in opcode.modifiers)}"
    return f"""{MEET} {_shared_address(opcode, "$1")} {repeat * (count * TILE_ROWS < LANES)}
        ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%r6]; {spread} {_list(0, count)}, %r0, %r1, %r2, %r3;"""


def store_matrices(opcode: Opcode, operands: Sequence[Operand]) -> str:
    count = _tile_count(opcode, exactly(operands, 2)[1])
    move = "movmatrix.sync.aligned.m8n8.trans.b16" if "trans" in opcode.modifiers else "mov.b32"
    stores = "".join(
        f"""add.u32 %r0, %r4, {tile * TILE_ROWS}; shfl.sync.idx.b32 %r0, %r6, %r0, 31, -1;
        mad.lo.u32 %r0, %r5, {WORD}, %r0; {move} %r1, $1_{tile}; st.shared.b32 [%r0], %r1;"""
        for tile in range(count)
    )
    return f"{MEET} {_shared_address(opcode, '$0')} {LANE_PLACE} {stores} {MEET}"


def warp_matrix(opcode: Opcode, operands: Sequence[Operand]) -> str:
    if "mma" in opcode.modifiers:
        return _multiply(opcode, operands)
    opcode.allow(f"load store a b c d sync aligned row col global shared shared::cta {SHAPES}")
    is_store, matrix = opcode.choice("load store") == "store", opcode.choice("a b c d")
    if len(operands) not in (2, 3) or is_store != (matrix == "d"):
        raise Refused(UNIMPLEMENTED)
    rows, columns, depth = shape_of(opcode)
    if matrix in "ab":
        type_name = opcode.only_type(" ".join(KINDS))
        opcode.choice(KINDS[type_name].shapes)
        bits = KINDS[type_name].bits
        height, width, held = rows if matrix == "a" else columns, depth, per_register(bits)
    else:
        type_name = opcode.only_type("f16 f32 s32 f64")
        height, width, held, bits = rows, columns, 2, int(type_name[1:])
    is_along = (opcode.choice("row col") == "row") != (matrix == "b")  # A lane's elements lie side by side.
    if bits < 8 and not is_along:
        raise Refused(UNIMPLEMENTED)
    tiles = [(top, left) for left in range(0, width, held * ROW_LANES) for top in range(0, height, TILE_ROWS)]
    count = len(tiles) * held // per_register(bits)
    repeats = type_name == "f16" and matrix in "ab"
    members(operands[is_store], WMMA_HALF_REGISTERS if repeats else count)

    space = {"": "", "global": ".global"}.get(opcode.choice("global shared shared::cta", ""), ".shared")
    pointer = f"${1 - is_store}"
    text = f"mov.u32 %r0, {pointer}; cvt.u64.u32 %l0, %r0;" if space == ".shared" else f"mov.u64 %l0, {pointer};"
    stride = "$2" if len(operands) == 3 else width if is_along else height
    text += f"mul.lo.u32 %r6, {stride}, {bits // 8};" if bits >= 8 else f"div.u32 %r6, {stride}, {8 // bits};"
    text += f"{LANE_PLACE} mul.lo.u32 %r5, %r5, {held * bits // 8 if is_along else held};"
    lines, along, size = ("%r4", "%r5", 1) if is_along else ("%r5", "%r4", bits // 8)
    text += f"mad.wide.u32 %l0, {lines}, %r6, %l0; mad.wide.u32 %l0, {along}, {size}, %l0;"
    text += "".join(_accesses(sorted(tiles) if matrix == "b" else tiles, held, bits, is_along, is_store, space))
    text += "".join(
        f"mov.b32 $0_{index}, $0_{index % count};" for index in range(count, WMMA_HALF_REGISTERS) if repeats
    )
    return f"{MEET} {text} {MEET}"


def _accesses(
    tiles: Sequence[tuple[int, int]], held: int, bits: int, is_along: bool, is_store: bool, space: str
) -> Iterator[str]:
    """%l0 is the address of the lane's first element, and %r6 the bytes from one line of memory to the next."""
    packed = per_register(bits)
    for number, (top, left) in enumerate(tiles):
        for index in range(0, held, packed if is_along else 1):
            register, part = divmod(number * held + index, packed)
            line, offset = (top, left + index) if is_along else (left + index, top)
            name, address = f"${int(is_store)}_{register}", f"[%l1+{offset * bits // 8}]"
            yield f"mad.wide.u32 %l1, %r6, {line}, %l0;"
            if is_along or packed == 1:
                access = f"{space}.b{bits * packed}"
                yield f"st{access} {address}, {name};" if is_store else f"ld{access} {name}, {address};"
            elif is_store:
                yield f"shr.b32 %r0, {name}, {part * bits}; st{space}.u{bits} {address}, %r0;"
            else:
                yield f"ld{space}.u{bits} %r0, {address};"
                yield f"mad.lo.u32 {name}, %r0, {1 << part * bits}, {name if part else 0};"


def _multiply(opcode: Opcode, operands: Sequence[Operand]) -> str:
    """Loading has already put the fragments in order, whether they lay in rows or in columns."""
    modifiers = opcode.modifiers - {"mma"} | {"row", "col"}
    exactly(operands, 4)
    if len(opcode.types) != 2:
        return f"{Opcode('mma', modifiers, opcode.types)} $0, $1, $2, $3;"
    rows, columns, depth = shape_of(opcode)
    a, b = (_list(number, size * depth // LANES // 2) for number, size in ((1, rows), (2, columns)))
    return f"{Opcode('mma', modifiers, (opcode.types[0], 'f16', 'f16', opcode.types[1]))} $0, {{{a}}}, {{{b}}}, $3;"


def _tile_count(opcode: Opcode, registers: Operand) -> int:
    opcode.allow("sync aligned m8n8 x1 x2 x4 trans shared shared::cta")
    opcode.only_type("b16")
    return len(members(registers, int(opcode.choice("x1 x2 x4")[1:])))


def _shared_address(opcode: Opcode, operand: str) -> str:
    if opcode.choice("shared shared::cta", ""):
        return f"mov.u32 %r6, {operand};"
    return f"mov.u64 %l0, {operand}; cvta.to.shared.u64 %l0, %l0; cvt.u32.u64 %r6, %l0;"


def _list(operand: int, count: int) -> str:
    return ", ".join(f"${operand}_{index}" for index in range(count))
