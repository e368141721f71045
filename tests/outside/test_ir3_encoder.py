"""Mesa's disassembler reads every instruction that our compiler emits as our listing has it."""

import itertools
import re

import numpy as np
import pytest

import baregpu as bg
from baregpu.compiler.ir3 import pipeline
from baregpu.compiler.ir3.assemble import assemble
from baregpu.compiler.ir3.assemble.immediates import FLOAT_TABLE
from baregpu.compiler.ir3.machine import Constant, GroupId, Immediate
from baregpu.compiler.ir3.opcodes import EDGE, MOVE, OPCODES, is_half
from baregpu.nn import functional
from tests.compiler.machine_programs import BASE, Builder, RandomProgram
from tests.outside.mesa import disassemble


def assert_read_as_meant(assembly):
    """Returns the opcodes that it saw."""
    ours, theirs = assembly.listing().splitlines(), disassemble(assembly.kernel.code)
    padding = ["nop"] * (len(assembly.kernel.code) // 8 - len(ours))
    assert theirs == [as_mesa_prints(line) for line in ours] + padding
    return {each.opcode.text for each in assembly.operations}


def as_mesa_prints(line):
    """It does not mark the half registers of these three. Their type does."""
    return line.replace("hr", "r") if re.search(r"\b(ldl|stl|stp)\.", line) else line


def every_form(opcode):
    """Each size, each kind of source in each place, and each modifier."""
    b = Builder()
    registers = {False: b.thread, True: b.op("cov.u32u16", b.thread, half=True)}

    def keep(*values):
        b.do("stl.u16" if values[0].half else "stl.u32", b.thread, values)

    for half in (False, True) if opcode.half is None else (opcode.half,):
        register = registers[half]
        kinds = [register, *(Immediate(bits, half) for bits in (0, 511, 512, 4095, 4097, 0xFFFF))]
        kinds += [number for number in FLOAT_TABLE if number.half == half and opcode.floating]
        kinds += [] if half else [Immediate(2**32 - 511), Immediate(2**32 - 512), Constant(5), GroupId(2)]
        sizes = (is_half(opcode.types[1]),) if opcode.category == MOVE else (False, True)
        modifiers = [each for each in range(4) if not each & ~opcode.modifiers]
        for place, kind, modifier in itertools.product(range(opcode.arity), kinds, modifiers):
            sources = [kind if index == place else register for index in range(opcode.arity)]
            marks = tuple(modifier * (index == place) for index in range(opcode.arity))
            keep(b.op(opcode.text, *sources, half=sizes[len(b.body) // 2 % len(sizes)], modifiers=marks))
        for sources in itertools.product(kinds[:2] + kinds[-2:], repeat=opcode.arity):
            keep(b.op(opcode.text, *sources, half=sizes[0]))
        vector = b.load("ldl.u16" if half else "ldl.u32", 4, b.thread, half=half)
        for place in range(opcode.arity):  # for (rptN)
            rows = [[value if index == place else register for index in range(opcode.arity)] for value in vector]
            keep(*(b.op(opcode.text, *sources, half=sizes[0]) for sources in rows))
    return b.program


def every_access(opcode):
    b = Builder()
    indexed = opcode.name.endswith(".a")
    address = (b.thread,) if opcode.name.endswith("l") else (BASE, b.thread)[: 1 + indexed]
    fields = range(1 if opcode.half else 4)
    places = itertools.product(fields, fields) if indexed else [(each, 0) for each in (-4096, -257, -4, 0, 4, 4095)]
    for width, (offset, shift) in itertools.product(range(1, 5), places):
        if opcode.stores:
            b.do(opcode.text, *address, (Immediate(1, opcode.half),) * width, offset=offset, shift=shift)
        else:
            values = b.load(
                opcode.text, width, *address, half=opcode.half, offset=offset, shift=shift, texture=offset % 16
            )
            b.do("stl.u16" if opcode.half else "stl.u32", b.thread, values)
    b.program.textures *= 16
    return b.program


def test_every_opcode_and_operand_form():
    seen = set()
    for opcode in OPCODES.values():
        if opcode.arity and opcode.name not in ("ldp", "stp"):
            seen |= assert_read_as_meant(assemble((every_access if opcode.accesses else every_form)(opcode)))
    for seed in range(12):  # for branches, barriers, flags and spills
        seen |= assert_read_as_meant(assemble(RandomProgram(seed).program, (4, 48)[seed % 2]))
    # A move's result is replaced by its source, and copies are unsigned.
    emitted = {text for text, each in OPCODES.items() if each.category != EDGE and each.name != "mov"}
    assert seen == emitted | {"mov.u32u32", "mov.u16u16"}


@pytest.mark.mockgpu("a630")
def test_compiled_kernels(mockgpu, monkeypatch, tmp_path):
    assemblies = []
    monkeypatch.setenv("BAREGPU_CACHE", str(tmp_path))
    monkeypatch.setattr(pipeline, "assemble", lambda program: assemblies.append(assemble(program)) or assemblies[-1])

    def tensor(*shape, dtype=np.float32):
        return bg.asarray(np.ones(shape, dtype))

    x, images = tensor(36, 72), tensor(1, 8, 11, 11)
    bg.eval(x @ tensor(72, 44), tensor(5, 19, dtype=np.float16) @ tensor(19, 7, dtype=np.float16))
    bg.eval(functional.conv2d(images, tensor(12, 8, 3, 3), padding=1), functional.max_pool2d(images, 3))
    bg.eval(functional.softmax(x, dim=1), functional.layer_norm(x, (72,)), functional.gelu(x), bg.sin(x), bg.log(x))
    bg.eval(bg.argmax(x, axis=0), bg.sort(x), bg.cumulative_sum(x, axis=1), bg.sum(tensor(70001)))
    for dtype in (np.int8, np.uint16, np.int64, np.float16):
        y = tensor(37, dtype=dtype)
        bg.eval(bg.where(y > 2, y * y, y // (y + y)))
    assert len(assemblies) >= 15
    for assembly in assemblies:
        assert_read_as_meant(assembly)
