"""Turns instructions into steps. Every register number is checked here, so handlers need not.

A handler's name lists the forms of its operands: `v` for a VGPR (a field: its offset) or `s` for a
scalar (an offset, and a constant to add), then `h` for the upper half, `w` for f16 read as f32, `a`
for the absolute value and `n` for negation. handlers.py reads the fields in the order written here.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from baregpu.mockgpu.engine.ir import F32
from baregpu.mockgpu.engine.program import Listing
from baregpu.mockgpu.engine.state import Space, Wave
from baregpu.mockgpu.engine.steps import Step
from baregpu.mockgpu.rdna import layout
from baregpu.mockgpu.rdna.architecture import Architecture
from baregpu.mockgpu.rdna.decoder import decode
from baregpu.mockgpu.rdna.fetch import AMBIGUOUS_MODE, Code, Fetched, branch_target
from baregpu.mockgpu.rdna.instruction import (
    EXEC,
    M0,
    NULL,
    SCALAR_REGISTERS,
    SCC,
    TTMP0,
    VCC,
    Alu,
    Control,
    LaneShuffle,
    Memory,
    Operand,
    Operation,
    Refused,
    ScalarLoad,
)
from baregpu.mockgpu.rdna.layout import WORD

PROLOGUE = 1  # A label that no instruction has
MESSAGE_DEALLOC_VGPRS = 3
ILLEGAL = Step("illegal")
_SHUFFLED = -1  # The number of a VGPR of our own
_NO_HINT = 0
_BRANCH_TESTS = {
    **{"scc0": ("zero", SCC), "scc1": ("nonzero", SCC), "vccz": ("zero", VCC), "vccnz": ("nonzero", VCC)},
    **{"execz": ("zero", EXEC), "execnz": ("nonzero", EXEC)},
}
_FENCES = {
    **dict.fromkeys(("buffer_gl0_inv", "buffer_gl1_inv", "global_inv"), "acquire"),
    **dict.fromkeys(("s_waitcnt_vscnt", "s_wait_storecnt", "s_wait_storecnt_dscnt", "global_wb"), "release"),
    "global_wbinv": "acq_rel",
}
# Each half of RDNA4's barrier, and how it spells -1, the number of the workgroup's own.
_BARRIER_HALVES = {"s_barrier_signal": ("arrive", 0xC1), "s_barrier_wait": ("wait", 0xFFFF)}
_WAVE_ID_SHIFT = 25  # In TTMP8


class Settings(NamedTuple):
    """What a translation depends on, besides the code."""

    architecture: Architecture
    vgprs: int
    user_sgprs: int
    system_sgprs: tuple[bool, bool, bool, bool]  # Workgroup ids, then the workgroup's info
    denormal_mode: int
    ieee_mode: bool
    dx10_clamp: bool


def translate(code: Code, settings: Settings) -> Listing:
    listing = [(PROLOGUE, _prologue(settings))]
    following: int | None = 0
    for offset, fetched in code.instructions.items():
        if following not in (None, offset):
            listing[-1][1].append(Step("jump", (), following))
        try:
            steps = lower(fetched, offset, settings)
        except Refused:
            steps = [ILLEGAL]
        listing.append((offset, steps))
        ends = steps and steps[-1].handler in ("illegal", "end", "jump")
        following = None if ends else offset + fetched.size
    if following is not None:
        listing[-1][1].append(Step("jump", (), following))
    return listing


def lower(fetched: Fetched, offset: int, settings: Settings) -> list[Step]:
    """Raises Refused."""
    instruction = decode(settings.architecture, fetched.raw)
    lowering = _Lowering(settings, fetched.denormal_mode, offset + fetched.size)
    try:
        match instruction:
            case Alu():
                return lowering.alu(instruction)
            case Memory():
                return lowering.memory(instruction)
            case ScalarLoad():
                return [lowering.scalar_load(instruction)]
            case Control():
                return lowering.control(instruction)
    except Refused as refusal:
        raise Refused(refusal.reason, instruction.name) from None


def _move(destination: int, source: int) -> Step:
    return Step("alu s_mov_b32 s=s", (source, 0, destination))


def _prologue(settings: Settings) -> list[Step]:
    ids = _ids_in_trap_registers if settings.architecture.ids_in_trap_registers else _ids_in_system_registers
    return [*ids(settings), _move(layout.MASK, layout.INITIAL_MASK)]


def _ids_in_trap_registers(settings: Settings) -> list[Step]:
    """TTMP9 has x, TTMP7 16 bits each of y and z, and TTMP8 the wave (LLVM's SITargetLowering::getPreloadedValue)."""
    ttmp7, ttmp8, ttmp9 = (layout.SGPRS + WORD * (TTMP0 + number) for number in (7, 8, 9))
    _, has_y, has_z, _ = settings.system_sgprs
    steps = [
        _move(ttmp9, Wave.group_x.offset),
        Step("alu s_mul_i32 s=s,s", (Wave.index.offset, 0, layout.ZERO, 1 << _WAVE_ID_SHIFT, ttmp8)),
    ]
    if has_y or has_z:
        z = Wave.group_z.offset if has_z else layout.ZERO
        steps.append(Step("alu s_pack_ll_b32_b16 s=s,s", (Wave.group_y.offset, 0, z, 0, ttmp7)))
    return steps


def _ids_in_system_registers(settings: Settings) -> list[Step]:
    """System SGPRs follow the user SGPRs, with no gaps for those that are not enabled."""
    sources = (Wave.group_x.offset, Wave.group_y.offset, Wave.group_z.offset, layout.GROUP_INFO)
    enabled = [source for source, wanted in zip(sources, settings.system_sgprs, strict=True) if wanted]
    return [_move(layout.SGPRS + WORD * number, source) for number, source in enumerate(enabled, settings.user_sgprs)]


class _Lowering:
    def __init__(self, settings: Settings, denormal_mode: int, following: int) -> None:
        self.settings, self.denormal_mode, self.following = settings, denormal_mode, following

    def control(self, instruction: Control) -> list[Step]:
        name, immediate = instruction.name, instruction.immediate
        if name == "s_branch":
            return [Step("jump", (), branch_target(self.following, immediate))]
        if name.startswith("s_cbranch_"):
            test, register = _BRANCH_TESTS[name.removeprefix("s_cbranch_")]
            return [
                Step(
                    f"branch {test}", (self._read_at(Operand("s", register)),), branch_target(self.following, immediate)
                )
            ]
        if name in ("s_endpgm", "s_barrier"):
            return [Step("end" if name == "s_endpgm" else "barrier arrive wait")]
        if name in _BARRIER_HALVES:
            half, workgroup = _BARRIER_HALVES[name]
            if immediate & (1 << workgroup.bit_length()) - 1 != workgroup:
                raise Refused("the engine has only the workgroup's barrier, number -1")
            return [Step(f"barrier {half}")]
        if name in _FENCES:
            return [Step(f"fence {_FENCES[name]}")]
        if name in ("s_trap", "s_code_end"):
            raise Refused("the kernel trapped" if name == "s_trap" else "the wave ran past the end of its kernel")
        if name == "s_round_mode" and immediate & 0xF:
            raise Refused("the engine rounds only to nearest even")
        if name == "s_sendmsg" and immediate != MESSAGE_DEALLOC_VGPRS:
            raise Refused(f"the engine does not implement message {immediate}")
        return []  # Waits and hints: every step finishes before the next one starts.

    def alu(self, instruction: Alu) -> list[Step]:
        operations = instruction.operations
        if instruction.shuffle:
            return self._shuffled(operations, instruction.shuffle)
        if instruction.name == "s_getpc_b64":
            fields = (layout.ENTRY_ADDRESS, self.following, self.following >> 32)
            return [Step("alu s_mov_b64 s=s", (*fields, self._write_at(operations[0].outputs[0])))]
        if "_movrel" in instruction.name:
            return [self._indexed_move(operations[0])]
        return [self._compute(operations)]

    def _compute(self, operations: Iterable[Operation]) -> Step:
        names: list[str] = []
        fields: list[int] = []
        for operation in operations:
            inputs = []
            for operand, slot in zip(operation.inputs, operation.opcode.inputs, strict=True):
                if slot.role == "fixed":
                    inputs.append(str(operand.number))
                    continue
                inputs.append(_form(operand) + "w" * (operand.bits == 16 and slot.type == F32))
                fields += self._read(operand)
            fields += map(self._write_at, operation.outputs)
            forms = f"{','.join(map(_form, operation.outputs))}={','.join(inputs)}"
            names.append(" ".join((operation.opcode.name, forms, *self._options(operation))))
        return Step("alu " + " & ".join(names), fields)

    def _options(self, operation: Operation) -> list[str]:
        opcode, options = operation.opcode, []
        widths = {slot.type.bits for slot in (*opcode.inputs, *opcode.outputs) if slot.type.kind == "f"}
        if widths and self.denormal_mode == AMBIGUOUS_MODE:
            raise Refused("paths with different denormal modes lead here, which the engine does not implement")
        for width in sorted(widths):
            kept = self.denormal_mode if width == 32 else self.denormal_mode >> 2
            options += [f"flush_in{width}"] * (not kept & 1) + [f"flush_out{width}"] * (not kept & 2)
        result = opcode.outputs[0].type
        if operation.output_scale and f"flush_out{result.bits}" in options and not self.settings.ieee_mode:
            options.append(f"scale{operation.output_scale}")
        if operation.clamp and result.kind == "f":
            options.append("clamp" if self.settings.dx10_clamp else "clamp_numbers")
        elif operation.clamp and result.bits > 1:
            if not opcode.saturating:
                raise Refused("the engine does not implement its clamp modifier")
            options.append("saturate")
        return options

    def _shuffled(self, operations: tuple[Operation, ...], shuffle: LaneShuffle) -> list[Step]:
        """Fetch the first source into a VGPR of our own, and run the opcode with the lanes that DPP leaves on."""
        source = operations[0].inputs[0]
        outputs = [output for operation in operations for output in operation.outputs]
        if source.bits > 32 or any(output.file == "s" and output.number == EXEC for output in outputs):
            raise Refused("the engine does not implement it with DPP")
        pattern = ",".join("-" if lane is None else str(lane) for lane in shuffle.sources)
        options = " reads_inactive" * shuffle.reads_inactive + " zero_if_invalid" * shuffle.zero_if_invalid
        redirected = [
            operation._replace(inputs=(operation.inputs[0]._replace(number=_SHUFFLED), *operation.inputs[1:]))
            for operation in operations
        ]
        fetch = Step(f"shuffle {pattern}{options}", (self._read_at(source), shuffle.enabled_lanes))
        return [fetch, self._compute(redirected), _move(layout.MASK, layout.SAVED_MASK)]

    def _indexed_move(self, operation: Operation) -> Step:
        (destination,), (source,) = operation.outputs, operation.inputs
        sides = operation.opcode.name.split("_")[1].removeprefix("movrel")
        indexed = [operand for side, operand in (("s", source), ("d", destination)) if side in sides]
        if any(operand.file != destination.file for operand in indexed) or operation.clamp:
            raise Refused("its operands are not valid")
        limit = self.settings.vgprs if destination.file == "v" else NULL
        valid_indexes = max(0, min(limit - operand.number - operand.registers + 1 for operand in indexed))
        fields = (self._read_at(Operand("s", M0)), valid_indexes, *self._read(source), self._write_at(destination))
        return Step(f"indexed {sides} {destination.bits} {destination.file} {_form(source)}", fields)

    def scalar_load(self, load: ScalarLoad) -> Step:
        fields = (self._read_at(load.base), load.offset, load.offset >> 32, self._read_at(load.index), _NO_HINT)
        return Step(f"scalar_load {load.type}", (*fields, self._write_at(load.destination)))

    def memory(self, access: Memory) -> list[Step]:
        pieces = _split(access)
        if access.address:
            # A piece that overwrites the address must come last.
            address = access.address.number
            pieces.sort(
                key=lambda p: bool(p.destination and 0 <= address - p.destination.number < p.destination.registers)
            )
        return [self._one_access(piece) for piece in pieces]

    def _one_access(self, access: Memory) -> Step:
        opcode, address, destination = access.opcode, access.address, access.destination
        (offset,) = access.offsets
        fields = [self._read_at(address)] if address else []
        fields += [self._read_at(access.base or Operand("s", NULL)), offset, offset >> 32]
        fields += [*map(self._read_at, access.data), _NO_HINT]
        fields += [self._write_at(destination)] if destination else []
        where = f"{access.space.name} {address.bits if address else 0}"
        half = opcode.half or "whole"
        if opcode.action in ("load", "store"):
            return Step(f"{opcode.action} {where} {opcode.type} {half}", fields)
        return Step(f"atomic {where} {opcode.type} {opcode.action} {'returns' if destination else 'discards'}", fields)

    def _read(self, operand: Operand) -> tuple[int, ...]:
        if operand.file == "v":
            return (self._read_at(operand),)
        place, constant = (layout.ZERO, operand.number) if operand.file == "k" else (self._read_at(operand), 0)
        return (place, constant, constant >> 32) if operand.bits == 64 else (place, constant)

    def _read_at(self, operand: Operand) -> int:
        number = operand.number
        if operand.file == "v":
            if number + operand.registers > self.settings.vgprs:
                last = number + operand.registers - 1
                raise Refused(f"it uses v{last}, but only {self.settings.vgprs} VGPRs are allocated")
            return layout.SHUFFLED if number == _SHUFFLED else layout.VGPRS + number * layout.VGPR_BYTES
        if number in (NULL, SCC):
            return layout.ZERO if number == NULL else layout.SCC
        if number + operand.registers > SCALAR_REGISTERS:
            raise Refused(f"{operand.registers} registers from s{number} do not exist")
        return layout.SGPRS + number * WORD

    def _write_at(self, operand: Operand) -> int:
        return layout.SINK if operand.file == "s" and operand.number == NULL else self._read_at(operand)


def _form(operand: Operand) -> str:
    return ("v" if operand.file == "v" else "s") + "h" * operand.high + "a" * operand.absolute + "n" * operand.negate


def _split(access: Memory) -> list[Memory]:
    """One access for each address of a pair, and for each word of scratch, whose lanes are interleaved."""
    opcode, offsets, data = access.opcode, access.offsets, access.data
    if access.space == Space.PRIVATE and opcode.size > WORD:
        words = range(opcode.size // WORD)
        opcode, offsets = opcode._replace(type="b32"), tuple(offsets[0] + WORD * word for word in words)
        data = tuple(Operand("v", whole.number + word) for whole in data for word in words)
    elif len(offsets) == 1:
        return [access]
    pieces = []
    for index, offset in enumerate(offsets):
        whole = access.destination
        destination = whole and Operand("v", whole.number + index * opcode.size // WORD, 8 * opcode.size)
        own_data = data[index : index + 1]
        pieces.append(replace(access, opcode=opcode, destination=destination, data=own_data, offsets=(offset,)))
    return pieces
