"""Machine instructions on virtual registers: what selection writes, and `assemble.assemble` turns into a kernel.

Each register is one scalar, and is written once. Any source may be a register, an immediate, a constant or a group's
id: later passes move what an instruction cannot encode, and drop the instructions whose results nobody reads.
`opcodes.py` lists the opcodes.

| Opcode | Results | Sources | Also |
|---|---|---|---|
| `mov.u32u32`, `cov.f32s32`, `cov.f32f16.even`, ... | 1 | 1 | `u8` lies in a half register |
| `add.f`, `cmps.s.lt`, `mad.f32`, `sel.b32`, `rcp`, ... | 1, of either size | 1 to 3, all of one size | `modifiers` |
| `ldg.T`, where T is `u8`, `u16` or `u32` | 1 to 4 | `(low, high)` | `offset` in bytes |
| `ldg.a.T` | 1 to 4 | `(low, high), index` | adds `(index << shift) + offset` elements; only words have those two |
| `stg.T`, `stg.a.T` | | as the load, then a tuple of 1 to 4 values | as the load |
| `ldl.T`, `stl.T` | as `ldg` | a byte address, then the values of a store | `offset` in bytes |
| `isam.f32`, `isam.f16` | 1 to 4 | `(x, y)` | `texture` |
| `bar` | | | comes with the fence that orders shared and global memory |
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from baregpu.compiler.ir3.opcodes import ABSOLUTE, BINARY, EDGE, FLOW, MEMORY, MOVE, NEGATE, OPCODES, Opcode, is_half
from baregpu.core.adreno_image import MAX_BRANCH_STACK, MAX_CONSTANT_BYTES, Texture
from baregpu.core.errors import CompileError
from baregpu.core.image import Signature

CONSTANT_WORDS = MAX_CONSTANT_BYTES // 4
MAX_NESTING = MAX_BRANCH_STACK
MAX_WIDTH = 4
BYTE_OFFSETS = range(-4096, 4096)
ELEMENT_OFFSETS = SHIFTS = range(4)


class Register:
    __slots__ = ("half",)

    def __init__(self, half: bool = False) -> None:
        self.half = half


@dataclass(frozen=True, slots=True)
class Immediate:
    bits: int
    """Not negative. A float is its bit pattern."""
    half: bool = False


@dataclass(frozen=True, slots=True)
class Constant:
    word: int
    """Its place in the constant file."""
    half = False


@dataclass(frozen=True, slots=True)
class GroupId:
    axis: int
    half = False


Scalar = Register | Immediate | Constant | GroupId
Source = Scalar | tuple[Scalar, ...]
"""A tuple's elements end up in consecutive registers, as do an instruction's results."""


@dataclass(eq=False, slots=True)
class Instruction:
    opcode: str
    results: tuple[Register, ...] = ()
    sources: tuple[Source, ...] = ()
    modifiers: tuple[int, ...] = ()
    """Empty, or NEGATE and ABSOLUTE for each source."""
    offset: int = 0
    shift: int = 0
    texture: int = 0
    memory: Hashable = None
    """Accesses with equal values here keep their order, unless both are loads. No access passes a barrier."""


@dataclass(eq=False, slots=True, kw_only=True)
class Region:
    test: Instruction
    """A `cmps` without a result. It writes the predicate."""
    body: list[Instruction | Region]
    initial: tuple[Scalar, ...] = ()
    outputs: tuple[Scalar, ...] = ()
    results: tuple[Register, ...] = ()
    uniform: bool = False
    """Whether the test surely gives all the threads of a wave the same answer."""


@dataclass(eq=False, slots=True, kw_only=True)
class If(Region):
    """Runs the body where the test holds. The results are the outputs there, and `initial` elsewhere."""


@dataclass(eq=False, slots=True, kw_only=True)
class Loop(Region):
    """Runs the body, then the test, and again while that holds. So it runs at least once.

    The inputs are `initial` at first, and then the previous outputs. The results are the last outputs."""

    inputs: tuple[Register, ...] = ()


@dataclass(slots=True, kw_only=True)
class Program:
    signature: Signature
    """Its `required_block`, or else its `max_block_threads`, decides how many registers a thread may have."""
    body: list[Instruction | Region] = field(default_factory=list)
    constants: bytes = b""
    """The words that `Constant`s name, arguments included. Long immediates are added after them."""
    thread_id: tuple[Register, Register, Register] = field(default_factory=lambda: (Register(), Register(), Register()))
    textures: tuple[tuple[int, Texture], ...] = ()


def scalars(source: Source) -> tuple[Scalar, ...]:
    return source if isinstance(source, tuple) else (source,)


def format_machine(program: Program) -> str:
    numbers: dict[Register, int] = {}

    def name(source: Source) -> str:
        if isinstance(source, tuple):
            return f"({', '.join(map(name, source))})"
        if isinstance(source, Register):
            return f"{'h' * source.half}%{numbers.setdefault(source, len(numbers))}"
        if isinstance(source, Immediate):
            return f"{'h' * source.half}{source.bits:#x}"
        return f"c{source.word}" if isinstance(source, Constant) else f"group.{'xyz'[source.axis]}"

    def operation(each: Instruction) -> str:
        modifiers = each.modifiers or (0,) * len(each.sources)
        parts = [
            "(neg)" * bool(modifier & NEGATE) + "(abs)" * bool(modifier & ABSOLUTE) + name(source)
            for source, modifier in zip(each.sources, modifiers, strict=False)
        ]
        parts += [f"{key}={value}" for key in ("offset", "shift", "texture") if (value := getattr(each, key))]
        return f"{each.opcode} {', '.join(parts)}".rstrip()

    def lines(body: list[Instruction | Region], indent: str) -> list[str]:
        text = []
        for each in body:
            head = indent + ", ".join(map(name, each.results)) + " = " * bool(each.results)
            if isinstance(each, Instruction):
                text.append(head + operation(each))
                continue
            head += "uniform " * each.uniform
            if isinstance(each, Loop):
                text.append(f"{head}loop {name(each.inputs)} from {name(each.initial)}:")
            else:
                text.append(f"{head}if {operation(each.test)} else {name(each.initial)}:")
            text += lines(each.body, indent + "  ")
            again = f" while {operation(each.test)}" if isinstance(each, Loop) else ""
            text.append(f"{indent}  yield {name(each.outputs)}{again}")
        return text

    return "\n".join([f"program {program.signature.name} {name(program.thread_id)}:", *lines(program.body, "  ")])


def verify_machine(program: Program) -> None:
    written: set[Register] = set()
    visible: set[Register] = set()
    words = len(program.constants) // 4

    def refuse(where: str, problem: str) -> CompileError:
        return CompileError(f"malformed machine code in {program.signature.name!r} at {where}: {problem}")

    def read(where: str, sources: tuple[Source, ...]) -> None:
        for source in sources:
            if isinstance(source, Register):
                if source not in visible:
                    raise refuse(where, "a source is not defined here")
            elif isinstance(source, tuple):
                read(where, source)
            elif isinstance(source, Immediate) and source.bits >> (16 if source.half else 32):
                raise refuse(where, f"{source.bits:#x} does not fit its register")
            elif isinstance(source, Constant) and not 0 <= source.word < words:
                raise refuse(where, f"there is no constant {source.word}")

    def write(where: str, results: tuple[Register, ...], scope: list[Register]) -> None:
        for result in results:
            if result in written:
                raise refuse(where, "a register is written twice")
            written.add(result)
            visible.add(result)
        scope += results

    def check(each: Instruction, is_test: bool = False) -> None:
        read(each.opcode, each.sources)
        if problem := _problem(each, is_test, len(program.textures)):
            raise refuse(each.opcode, problem)

    def check_region(region: Region, depth: int) -> None:
        where, scope = type(region).__name__.lower(), list[Register]()
        if depth > MAX_NESTING:
            raise CompileError(f"kernel {program.signature.name!r} nests more than {MAX_NESTING} loops and branches")
        inputs = region.inputs if isinstance(region, Loop) else region.results
        carried = (region.initial, inputs, region.outputs, region.results)
        if len({tuple(value.half for value in values) for values in carried}) > 1:
            raise refuse(where, "the carried values change their sizes")
        read(where, region.initial)
        if isinstance(region, Loop):
            write(where, region.inputs, scope)
        else:
            check(region.test, is_test=True)
        check_body(region.body, scope, depth)
        read(where, region.outputs)
        if isinstance(region, Loop):
            check(region.test, is_test=True)
        visible.difference_update(scope)

    def check_body(body: list[Instruction | Region], scope: list[Register], depth: int) -> None:
        for each in body:
            if isinstance(each, Instruction):
                check(each)
                write(each.opcode, each.results, scope)
            else:
                check_region(each, depth + 1)
                write(type(each).__name__.lower(), each.results, scope)

    if words > CONSTANT_WORDS:
        raise CompileError(f"kernel {program.signature.name!r} has more than {MAX_CONSTANT_BYTES} bytes of arguments")
    write("the start", program.thread_id, [])
    check_body(program.body, [], 0)


def _problem(each: Instruction, is_test: bool, textures: int) -> str | None:
    opcode = OPCODES.get(each.opcode)
    if opcode is None or opcode.category in (FLOW, EDGE) or opcode.name in ("fence", "ldp", "stp"):
        return "there is no such opcode"
    if len(each.sources) != opcode.arity or len(each.modifiers) not in (0, opcode.arity):
        return f"it takes {opcode.arity} sources"
    if each.modifiers and not 0 <= min(each.modifiers) <= max(each.modifiers) <= opcode.modifiers:
        return "it has no such modifier"
    if is_test and not (opcode.category == BINARY and opcode.name.startswith("cmps")):
        return "a test is a comparison"
    if opcode.accesses:
        return _access_problem(each, opcode, textures)
    if len(each.results) != (opcode.arity > 0 and not is_test):
        return "it has the wrong number of results"
    half = opcode.half
    for source in each.sources:
        if isinstance(source, tuple) or (half is not None and source.half != half):
            return "a source has the wrong size"
        half = source.half
    if opcode.category == MOVE and each.results[0].half != is_half(opcode.types[1]):
        return "the result has the wrong size"
    return None


def _access_problem(each: Instruction, opcode: Opcode, textures: int) -> str | None:
    address = each.sources[: opcode.arity - opcode.stores]
    data = scalars(each.sources[-1]) if opcode.stores else each.results
    if not 1 <= len(data) <= MAX_WIDTH or any(value.half != opcode.half for value in data):
        return "the data has the wrong size"
    if opcode.stores and each.results:
        return "a store has no result"
    widths = [1] if opcode.name in ("ldl", "stl") else [2, 1][: len(address)]
    if [sum(not value.half for value in scalars(part)) for part in address] != widths:
        return "the address has the wrong size"
    if opcode.category != MEMORY:
        return None if 0 <= each.texture < textures else f"there is no texture {each.texture}"
    if opcode.name.endswith(".a") and opcode.half and (each.shift or each.offset):
        return "the index of a byte or a half has no shift or offset"
    if each.offset not in (ELEMENT_OFFSETS if opcode.name.endswith(".a") else BYTE_OFFSETS) or each.shift not in SHIFTS:
        return "the offset does not fit"
    return None
