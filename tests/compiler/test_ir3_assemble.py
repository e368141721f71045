"""Scheduling, register allocation, branches and waits, on the mock under `sanitize`."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from baregpu.compiler.ir3.assemble import assemble
from baregpu.compiler.ir3.machine import Constant, GroupId, Immediate, Instruction, Register, format_machine
from baregpu.compiler.ir3.opcodes import SS, SY
from baregpu.core.adreno_image import pack_image
from baregpu.core.errors import CompileError
from tests.compiler.machine_programs import (
    BASE,
    GROUPS,
    IMAGE_SIDE,
    ROW_BYTES,
    THREADS,
    Builder,
    Interpreter,
    RandomProgram,
    TangledProgram,
    compare,
)

on_a630 = pytest.mark.mockgpu("a630", options="sanitize")


def check(device, program, max_vectors=48, row_bytes=ROW_BYTES):
    """Runs the program, and compares all that it stores with the interpreter's."""
    assembly = assemble(program, max_vectors)
    assert assembly.kernel.full_vectors <= max_vectors
    rng, block = np.random.default_rng(0), program.signature.required_block
    memory = rng.integers(0, 256, GROUPS * block[0] * row_bytes, np.uint8)
    image = rng.standard_normal((IMAGE_SIDE, IMAGE_SIDE, 4), np.float32)
    buffers = [device.alloc(each.nbytes) for each in (memory, image)]
    for buffer, each in zip(buffers, (memory, image), strict=True):
        buffer.write(each.tobytes())
    commands = device.commands()
    kernel = device.load(pack_image("a630", [assembly.kernel]), "main")
    commands.dispatch(kernel, args=buffers, grid=(GROUPS, 1, 1), block=block)
    device.submit(commands).wait(timeout=60)
    Interpreter(program, memory, image)
    np.testing.assert_array_equal(np.frombuffer(buffers[0].read(), np.uint32), memory.view(np.uint32))
    return assembly


@on_a630
@pytest.mark.parametrize(("pressure", "max_vectors"), [(8, 4), (30, 4), (20, 7), (60, 12), (20, 48)])
@pytest.mark.parametrize("seed", range(3))
def test_random_programs(mockgpu, seed, pressure, max_vectors):
    check(mockgpu, RandomProgram(seed * 100 + pressure + max_vectors, 40, pressure).program, max_vectors)


@on_a630
@pytest.mark.parametrize("seed", [*range(6), 83, 185])
def test_tangled_programs(mockgpu, seed):
    """In the last two, a loop takes over a value that is both in a register and in memory."""
    check(mockgpu, TangledProgram(seed, 12, 8).program, 4)


def matmul(rows, unrolled=2, threads=64):
    """A loop over outer products of `rows` x 8 totals, as the templates write it."""
    b = Builder(threads)
    row = b.op("mad.u24", b.op("mad.u24", GroupId(0), threads, b.thread), 128, 0)

    def step(counter, *totals):
        for k in range(unrolled):
            index = b.op("add.u", b.op("add.u", row, counter), 16 * k)
            vectors = [b.load("ldg.a.u32", 4, BASE, b.op("add.u", index, n)) for n in range(0, rows + 8, 4)]
            values = [value for vector in vectors for value in vector]
            products = [(x, y) for x in values[:rows] for y in values[rows:]]
            totals = [b.op("mad.u24", x, y, total) for (x, y), total in zip(products, totals, strict=True)]
        return totals

    totals = b.loop(3, [Immediate(0)] * (rows * 8), step, uniform=True)
    for n in range(0, len(totals), 4):
        b.do("stg.a.u32", BASE, b.op("add.u", row, n), totals[n : n + 4])
    return b.program


def nops(operations):
    return sum(each.nops + (each.repeat + 1) * (each.opcode.name == "nop") for each in operations)


def loop_body(assembly):
    end = next(index for index, each in enumerate(assembly.operations) if each.offset < 0)
    return assembly.operations[end + assembly.operations[end].offset : end]


@on_a630
@pytest.mark.parametrize(("rows", "vectors"), [(4, 16), (8, 32)])
def test_a_matmul_loop_has_no_spill_no_copy_and_few_nops(mockgpu, rows, vectors):
    assembly = check(mockgpu, matmul(rows), row_bytes=512)
    body = loop_body(assembly)
    assert assembly.kernel.private_bytes == 0 and assembly.kernel.full_vectors <= vectors
    assert {each.opcode.name for each in body} <= {"mad.u24", "add.u", "ldg.a", "cmps.u", "nop"}
    assert nops(body) <= 10
    assert sum(each.opcode.name == "mad.u24" for each in body) <= 2 * rows * 8 // 3  # by (rptN)


@on_a630
def test_a_large_workgroup_leaves_fewer_registers_and_totals_then_live_in_memory(mockgpu):
    kernel = check(mockgpu, matmul(8, threads=1024), row_bytes=512).kernel
    assert kernel.full_vectors == 12 and kernel.private_bytes > 0


@on_a630
def test_spills_beyond_the_reach_of_an_offset(mockgpu):
    b = Builder()
    values = [b.thread]
    for _ in range(1100):
        values.append(b.op("mad.u24", values[-1], 5, 1))
    total = Immediate(0)
    for value in reversed(values):
        total = b.op("mad.u24", total, 3, value)
    b.do("stg.a.u32", BASE, b.thread, (total,))
    assert check(mockgpu, b.program, 8).kernel.private_bytes > 4096


@on_a630
def test_constants_beyond_the_constant_file_are_moved_and_never_spilled(mockgpu):
    b = Builder()
    total = b.thread
    for number in [*range(1000, 2100), *range(2000, 2100)]:
        total = b.op("add.u", b.op("mul.u24", total, 3), number)
    b.do("stg.a.u32", BASE, b.thread, (total,))
    kernel = check(mockgpu, b.program, 4).kernel
    assert (len(kernel.constants), kernel.private_bytes) == (4096, 0)


@on_a630
def test_masked_loads_go_out_together_and_their_tests_overlap(mockgpu):
    b = Builder()
    total = b.thread
    for n in range(16):
        load = partial(b.load, "ldg.a.u32", 1, BASE, b.op("add.u", b.thread, 200 + n))
        total = b.op("add.u", total, *b.branch(compare("cmps.u.lt", b.thread, 5 * n), [Immediate(0)], load))
    b.do("stg.a.u32", BASE, b.op("mad.u24", GroupId(0), THREADS, b.thread), (total,))
    operations = check(mockgpu, b.program).operations
    loads = operations[: max(index for index, each in enumerate(operations) if each.opcode.name == "ldg.a")]
    assert not any(each.flags & SY for each in loads) and nops(loads) <= 8


def test_spills_have_a_limit(monkeypatch):
    monkeypatch.setattr("baregpu.compiler.ir3.assemble.MAX_PRIVATE_BYTES", 64)
    with pytest.raises(CompileError, match="'main' spills more than 64 bytes per thread"):
        assemble(matmul(8), 4)


@on_a630
def test_a_store_does_not_pass_a_load_that_waits_for_its_address(mockgpu):
    b = Builder()
    place = b.op("mad.u24", GroupId(0), THREADS, b.thread)
    zero = b.op("shr.b", b.op("shr.b", *b.load("ldg.a.u32", 1, BASE, place), 16), 16)
    old = b.load("ldg.a.u32", 1, BASE, b.op("add.u", place, zero))
    b.do("stg.a.u32", BASE, place, (b.thread,))
    b.do("stg.a.u32", BASE, b.op("add.u", place, GROUPS * THREADS), old)
    check(mockgpu, b.program)


@on_a630
@pytest.mark.parametrize("late", ["rcp", "ldl.u32"])
def test_a_late_result_is_awaited_where_ways_meet(mockgpu, late):
    b = Builder(shared_bytes=4 * THREADS)
    place = b.op("mad.u24", GroupId(0), THREADS, b.thread)
    source = Immediate(0x40000000) if late == "rcp" else b.op("shl.b", b.thread, 2)
    b.do("stl.u32", b.op("shl.b", b.thread, 2), (place,))
    b.do("bar")
    (value,) = b.branch(compare("cmps.u.lt", b.thread, 9), [Immediate(1)], lambda: [b.op(late, source)])
    b.do("stg.a.u32", BASE, place, (value,))
    check(mockgpu, b.program)


@pytest.mark.parametrize("uniform", [False, True])
def test_a_barrier_at_the_end_of_a_branch_is_awaited_after_it(uniform):
    """The sanitizer cannot tell, since Mesa's own code loses these flags."""
    b = Builder()
    b.branch(compare("cmps.u.ne", GroupId(0), 1), (), lambda: b.load("bar", 0), uniform)
    b.do("stl.u32", b.thread, (b.op("add.u", b.thread, 1),))
    operations = assemble(b.program).operations
    after = [later for each, later in pairwise(operations) if each.opcode.name == "bar"]
    assert [(each.flags, each.joins) for each in after] == [(SS | SY, not uniform)]


def test_no_repetition_reads_the_result_of_another():
    b = Builder()
    values, factor = list(b.load("ldl.u32", 2, b.thread)), b.op("add.u", b.thread, 1)
    for _ in range(6):
        values.append(b.op("mad.s24", factor, factor, values[-2]))
    for n in (0, 4):
        b.do("stl.u32", b.thread, tuple(values[n : n + 4]), offset=4 * n)
    assert max(each.repeat for each in assemble(b.program).operations if each.opcode.name == "mad.s24") == 1


def nested(depth, threads, uniform=False):
    b = Builder(threads)

    def level(left):
        test = compare("cmps.u.ne", GroupId(0) if uniform else b.thread, left)
        return b.branch(test, [Immediate(left)], lambda: level(left - 1), uniform) if left else [b.thread]

    b.do("stg.a.u32", BASE, b.op("mad.u24", GroupId(0), threads, b.thread), level(depth))
    b.do("bar")
    return b.program


@on_a630
def test_the_branch_stack_counts_divergent_branches_and_has_a_limit(mockgpu):
    assert check(mockgpu, nested(64, 128)).kernel.branch_stack == 64
    assert check(mockgpu, nested(16, 1024)).kernel.branch_stack == 16
    assert check(mockgpu, nested(17, 1024, uniform=True)).kernel.branch_stack == 0
    with pytest.raises(CompileError, match=r"nests 17 divergent .* allows 16"):
        assemble(nested(17, 1024))
    with pytest.raises(CompileError, match="nests more than 64"):
        assemble(nested(65, 64))


def test_listing_and_padding():
    b = Builder()
    value = b.op("add.f", b.load("ldl.u32", 1, b.op("shl.b", b.thread, 2))[0], 0x3F800000)
    b.op("rcp", value)  # which nobody reads
    b.do("stg.u32", BASE, (value,), offset=-8)
    assembly = assemble(b.program)
    assert assembly.listing().splitlines() == [
        "shl.b r0.x, r0.x, 2",
        "(rpt1)mov.u32u32 r0.y, (r)c0.x",
        "(rpt3)nop",
        "ldl.u32 r0.x, l[r0.x], 1",
        "(ss)(nop3) add.f r0.w, r0.x, (1.0)",
        "(rpt2)nop",
        "stg.u32 g[r0.y-8], r0.w, 1",
        "end",
    ]
    assert len(assembly.kernel.code) == 16 * 8 and not any(assembly.kernel.code[8 * len(assembly.operations) :])
    assert format_machine(b.program).splitlines() == [
        "program main (%0, %1, %2):",
        "  %3 = shl.b %0, 0x2",
        "  %4 = ldl.u32 %3",
        "  %5 = add.f %4, 0x3f800000",
        "  %6 = rcp %5",
        "  stg.u32 (c0, c1), (%5), offset=-8",
    ]


@pytest.mark.parametrize(
    ("opcode", "sources", "fields", "problem"),
    [
        ("fma.f32", (), {}, "no such opcode"),
        ("add.u", (Immediate(1),), {}, "takes 2 sources"),
        ("add.u", (Register(), Immediate(1)), {}, "not defined"),
        ("add.u", (Immediate(1), Immediate(1, True)), {}, "wrong size"),
        ("add.u", (Immediate(1), Immediate(-1)), {}, "does not fit"),
        ("add.u", (Immediate(1), Constant(99)), {}, "no constant 99"),
        ("add.u", (Immediate(1), Immediate(1)), {"modifiers": (1, 0)}, "no such modifier"),
        ("mad.f32", (Constant(0),) * 3, {"modifiers": (2, 0, 0)}, "no such modifier"),
        ("ldg.u32", (BASE,), {"offset": 4096}, "offset does not fit"),
        ("ldg.u32", (BASE[0],), {}, "address has the wrong size"),
        ("ldg.a.u32", (BASE, Immediate(0)), {"shift": 4}, "offset does not fit"),
        ("ldg.u16", (BASE,), {}, "data has the wrong size"),
        ("isam.f32", (BASE,), {"texture": 1}, "no texture 1"),
    ],
)
def test_malformed_instructions_are_refused(opcode, sources, fields, problem):
    b = Builder()
    b.body.append(Instruction(opcode, (Register(),), sources, **fields))
    with pytest.raises(CompileError, match=problem):
        assemble(b.program)
