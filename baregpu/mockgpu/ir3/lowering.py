"""Turns a program into steps. An instruction's label is its index."""

from collections.abc import Callable, Container, Sequence

from baregpu.autogen import ir3
from baregpu.mockgpu.engine.program import Listing
from baregpu.mockgpu.engine.state import Wave
from baregpu.mockgpu.engine.steps import Step
from baregpu.mockgpu.engine.tracing import COUNT
from baregpu.mockgpu.ir3 import layout
from baregpu.mockgpu.ir3.instruction import COMPONENTS, Instruction, Operand, Refused
from baregpu.mockgpu.ir3.layout import LANES, ROW, WORD
from baregpu.mockgpu.ir3.lower_alu import lower_arithmetic, lower_move
from baregpu.mockgpu.ir3.lower_images import TEXTURE_READS, lower_texture, lower_uav, lower_uniform_load
from baregpu.mockgpu.ir3.memory import ACCESSES, lower_access, lower_atomic
from baregpu.mockgpu.ir3.registers import copy, is_shared, place, predicate, register_file, sharing, temporary
from baregpu.mockgpu.ir3.settings import Settings

PROLOGUE = -1
LATER_CHIPS = frozenset(("dp2acc", "dp4acc", "movs", "getfiberid", "getlast", "brcst.active", "resbase")).union(
    name for name in ir3.CAT3 | ir3.CAT5 if name.startswith(("sad.", "quad_shuffle", "img_bindless"))
)
ACROSS_LANES = ("bany", "ball", "getone", "movmsk", "shfl")
_BRANCHES = ("jump", "br", "brao", "braa", "bany", "ball", "getone", "shps")
_PLAIN: dict[str, list[Step]] = {
    **{name: [] for name in ("nop", "sleep", "icinv", "dccln", "dcinv", "dcflu", "tcinv")},
    **{name: [Step("predicate", (mode,))] for mode, name in enumerate(("prede", "predf", "predt"))},
    "shpe": [Step("end_preamble")],
    "fence": [Step("fence")],
    "end": [Step("end")],
}


def translate(program: Sequence[Instruction], settings: Settings, hazards: Container[int] = ()) -> Listing:
    listing = [(PROLOGUE, _prologue(settings) + [Step("enter", (), settings.entry)] * bool(settings.entry))]
    for index, instruction in enumerate(program):
        try:
            steps = [Step("hazard")] * (index in hazards) + lower(program, index, settings)
        except Refused:
            steps = [Step("illegal")]
        listing.append((index, [Step("join")] * instruction.fields.get("JP", 0) + [COUNT] * settings.counted + steps))
    return [*listing, (len(program), [Step("outside")])]


def lower(program: Sequence[Instruction], index: int, settings: Settings) -> list[Step]:
    """Raises Refused."""
    instruction = program[index]
    name = instruction.name
    if name in _PLAIN:
        return _PLAIN[name]
    if not name:
        raise Refused("it is no instruction of the Adreno 630")
    if name in LATER_CHIPS:
        raise Refused("only later chips have it (Mesa's freedreno_devices.py)")
    if settings.wave_size != LANES and name in ACROSS_LANES and program[index - 1].name != "shps":
        raise Refused("the engine runs a wave of 128 as two halves, which this would have to join")
    if name in _BRANCHES:
        return [_branch(program, index, settings)]
    if name in _LOWERINGS:
        return _LOWERINGS[name](instruction, settings)
    raise Refused("the engine does not implement it")


def _branch(program: Sequence[Instruction], index: int, settings: Settings) -> Step:
    instruction = program[index]
    target = index + (instruction.distance or 0)
    if not 0 <= target < len(program):
        raise Refused(f"its target, instruction {target}, is outside the program")
    if instruction.name == "shps":
        if target <= index:
            raise Refused("its preamble has no end")
        return Step("start_preamble", (), target)
    later = max(target, index + 1)
    has_join = later < len(program) and program[later].fields.get("JP", 0)
    conditions = [field for each in instruction.sources for field in (predicate(each), each.negated)]
    handler = f"branch {instruction.name} {'ahead' if target > index else 'back'}"
    return Step(handler, (*conditions, settings.branch_stack, has_join), target)


def _barrier(instruction: Instruction, settings: Settings) -> list[Step]:
    if not settings.group_fits:
        raise Refused("it would hang, as an SP has too few registers or branch stacks for all waves of the workgroup")
    return [Step("barrier")]


def _move_mask(instruction: Instruction, settings: Settings) -> list[Step]:
    words = [instruction.destinations[0].after(n) for n in range(instruction.repeat + 1)]
    steps = [
        Step("spread", (layout.MASK + n * WORD, *place(each, settings)))
        if 8 * WORD * n < LANES
        else Step("alu mov 32 32 u", (0, 0, *place(each, settings)))
        for n, each in enumerate(words)
    ]
    return steps + sharing(words, settings)


def _shuffle(instruction: Instruction, settings: Settings) -> list[Step]:
    (destination,), (values, delta) = instruction.destinations, instruction.sources
    mode = ir3.CAT6_SHFL_MODE.get(instruction.fields["MODE"])
    if mode is None:
        raise Refused("it has no such mode")
    form, distance = ("u", (0, delta.number)) if delta.file == "immediate" else ("r", place(delta, settings))
    fields = (*place(values, settings), *distance, *place(destination, settings))
    return [Step(f"shuffle {mode} {16 if values.half else 32} {form}", fields), *sharing([destination], settings)]


def _store_constants(instruction: Instruction, settings: Settings) -> list[Step]:
    """stc, and ldg.k, which ignores an offset from a1.x."""
    f, source, steps = instruction.fields, instruction.sources[0], []
    base, first = "a1" if len(instruction.sources) > 1 else "zero", ir3.CONST_DST["imm"].decode(f["DST"])["OFFSET"]
    if source.half:
        raise Refused("the engine stores only whole words in the constant file")
    if instruction.name == "stc":
        rows = [place(source.after(n), settings) for n in range(source.count)]
        return [
            Step(f"store_constant {base}", (*row, first + n, settings.constant_words)) for n, row in enumerate(rows)
        ]
    address, row = place(source, settings) + place(source.after(1), settings), temporary(0)
    for n in range(COMPONENTS * (f["LOAD_SIZE"] + 1)):
        steps.append(Step(f"load global {WORD} 32 1", (*address, f["OFF"] + n * WORD, 0, row)))
        steps.append(Step(f"store_constant {base}", (row, first * (base != "a1") + n, settings.constant_words)))
    return steps


def _prologue(settings: Settings) -> list[Step]:
    """An id that would land beyond the thread's registers is one that the kernel cannot read."""
    (ids, index), (start, count), steps = settings.thread_registers, register_file(False, settings), []
    numbers = [*(None if ids is None else ids + axis for axis in range(3)), index]
    for position, number in enumerate(numbers):
        if number is not None and number < count:
            steps.append(copy((layout.THREAD_IDS + position * ROW,), (start + number * ROW,)))
    for axis, group in enumerate((Wave.group_x.offset, Wave.group_y.offset, Wave.group_z.offset)):
        size = (layout.BLOCK + axis * WORD, 0)
        for what, first in zip(("id", "size", "offset"), settings.group_registers, strict=True):
            if first is not None and is_shared(first) and is_shared(first + axis):
                row = place(Operand("register", first + axis), settings)
                steps.append(Step("alu mov 32 32 u", size + row) if what == "size" else Step("spread", (group, *row)))
                steps += [Step("alu mul.u24 32 32 r u", row + size + row)] * (what == "offset")
    return steps


_LOWERINGS: dict[str, Callable[[Instruction, Settings], list[Step]]] = {
    **dict.fromkeys(("mov", "swz", "gat", "sct"), lower_move),
    **dict.fromkeys(ir3.CAT2 | ir3.CAT3 | ir3.CAT4, lower_arithmetic),
    **dict.fromkeys(TEXTURE_READS, lower_texture),
    **dict.fromkeys(ACCESSES, lower_access),
    **{name: lower_uav if ".b." in name else lower_atomic for name in ir3.CAT6 if name.startswith("atomic")},
    **dict.fromkeys(("ldib.b", "stib.b", "resinfo.b"), lower_uav),
    **dict.fromkeys(("ldc", "ldc.k"), lower_uniform_load),
    **dict.fromkeys(("stc", "ldg.k"), _store_constants),
    "bar": _barrier,
    "movmsk": _move_mask,
    "shfl": _shuffle,
}
