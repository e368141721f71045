"""The steps of instructions that steer a wave, wait, or read and write its special registers."""

from baregpu.mockgpu.engine.steps import Step
from baregpu.mockgpu.rdna import layout
from baregpu.mockgpu.rdna import mode as modes
from baregpu.mockgpu.rdna.fetch import Fetched, place_of
from baregpu.mockgpu.rdna.instruction import EXEC, M0, SCC, VCC, Control, Operand, Refused
from baregpu.mockgpu.rdna.registers import Settings, move

ENDS_OF_FLOW = ("illegal", "end", "jump", "jump_to", "set_mode")
"""Handlers that never go on to the next step."""

MESSAGE_DEALLOC_VGPRS = 3
MESSAGE_GET_REALTIME = 131
_BRANCH_TESTS = {
    **{"scc0": ("zero", SCC), "scc1": ("nonzero", SCC), "vccz": ("zero", VCC), "vccnz": ("nonzero", VCC)},
    **{"execz": ("zero", EXEC), "execnz": ("nonzero", EXEC)},
}
_FENCES = {
    **dict.fromkeys(("buffer_gl0_inv", "buffer_gl1_inv", "global_inv"), "acquire"),
    **dict.fromkeys(("buffer_inv", "buffer_wbinvl1", "buffer_wbinvl1_vol"), "acquire"),
    **dict.fromkeys(("s_waitcnt_vscnt", "s_wait_storecnt", "s_wait_storecnt_dscnt"), "release"),
    **dict.fromkeys(("global_wb", "buffer_wbl2"), "release"),
    "global_wbinv": "acq_rel",
}
# Each half of RDNA4's barrier, and how it spells -1, the number of the workgroup's own.
_BARRIER_HALVES = {
    "s_barrier_signal": ("arrive", 0xC1),
    "s_barrier_signal_isfirst": ("is_first arrive", 0xC1),
    "s_barrier_wait": ("wait", 0xFFFF),
}


def lower_control(instruction: Control, fetched: Fetched, settings: Settings) -> list[Step]:
    name, immediate = instruction.name, instruction.immediate
    if instruction.source or instruction.destination:
        return _with_operands(instruction, fetched, settings)
    if name == "s_branch":
        return [Step("jump", (), fetched.target)]
    if name.startswith("s_cbranch_"):
        test, register = _BRANCH_TESTS[name.removeprefix("s_cbranch_")]
        bits = 32 if register == SCC else settings.architecture.lanes
        return [Step(f"branch {test} {bits}", (settings.read_at(Operand("s", register, bits)),), fetched.target)]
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
    if name == "s_sendmsg" and (immediate != MESSAGE_DEALLOC_VGPRS or settings.architecture.is_gfx9):
        raise Refused(f"the engine does not implement message {immediate}")
    return []  # Waits and hints: every step finishes before the next one starts. A new mode is in the next label.


def jump_to_label(label: int) -> Step:
    offset, mode = place_of(label)
    return Step("jump_to", (layout.ENTRY_ADDRESS, offset, offset >> 32, mode, 0, 0, layout.SINK))


def _with_operands(instruction: Control, fetched: Fetched, settings: Settings) -> list[Step]:
    name, immediate, end = instruction.name, instruction.immediate, fetched.offset + fetched.size
    source = settings.read(instruction.source) if instruction.source else ()
    destination = settings.write_at(instruction.destination) if instruction.destination else layout.SINK
    if name in ("s_setpc_b64", "s_swappc_b64"):
        return [Step("jump_to", (*source, fetched.mode, end, end >> 32, destination))]
    if name == "s_call_b64":
        return [move(destination, layout.ENTRY_ADDRESS, 64, end), Step("jump", (), fetched.target)]
    if name.startswith("s_set_gpr_idx"):
        m0 = settings.write_at(Operand("s", M0))
        kept, sides = (0xFF, 0) if name.endswith("_idx") else (0xF0FF, immediate << 4 & 0xF000)
        return [Step("set_index", (*source, ~kept, sides, m0))]
    if name.startswith("s_setreg"):
        return _set_register(instruction, source, fetched, settings)
    if name == "s_getreg_b32":
        return [_get_register(immediate, destination, fetched.mode, settings)]
    if name.startswith("s_sendmsg_rtn") and immediate & 0xFF != MESSAGE_GET_REALTIME:
        raise Refused(f"the engine does not implement message {immediate & 0xFF}")
    assert instruction.destination
    clock = "cycles" if name == "s_memtime" else "real_time"
    return [Step(f"special {clock} {instruction.destination.bits}", (0, -1, -1, destination))]


def _get_register(immediate: int, destination: int, mode: int, settings: Settings) -> Step:
    isa = settings.architecture
    register, shift, mask = modes.register_field(immediate)
    source = isa.hardware_registers.get(register)
    if source is None:
        raise Refused(f"the engine does not implement hardware register {register}")
    if source in ("mode", "zero"):
        return move(destination, layout.ZERO, added=(mode & isa.mode_bits & mask) >> shift if source == "mode" else 0)
    return Step(f"special {source} 32", (shift, mask >> shift, 0, destination))


def _set_register(instruction: Control, source: tuple[int, ...], fetched: Fetched, settings: Settings) -> list[Step]:
    register, shift, mask = modes.register_field(instruction.immediate)
    if register != modes.REGISTER:
        raise Refused(f"the engine does not implement writes to hardware register {register}")
    if "imm32" in instruction.name:
        if source[1] << shift & mask & modes.UNIMPLEMENTED:
            raise Refused("it sets bits of MODE that the engine does not implement")
        return []
    changed, end = mask & settings.architecture.mode_bits, fetched.offset + fetched.size
    fields = (*source, shift, mask & modes.UNIMPLEMENTED, changed, fetched.mode & ~changed, end, end >> 32)
    return [Step("set_mode", fields)]
