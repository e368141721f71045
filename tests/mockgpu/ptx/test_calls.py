"""Calls that are not inlined. tests/outside/test_cuda_corpus.py has those that compilers make."""

import pytest

from baregpu.mockgpu.memory import MemoryFault
from baregpu.mockgpu.ptx import IllegalInstruction

# What it holds across its call: a word, a half, a predicate, a long and a local variable.
RECURSIVE = """.func (.reg .b32 sum) down(.reg .b32 n) { .reg .pred p, odd; .reg .b16 h; .reg .b32 r; .reg .b64 l;
    .local .b32 own; mov.u32 sum, 0; setp.eq.u32 p, n, 0; @p ret;
    and.b32 r, n, 1; setp.ne.u32 odd, r, 0; cvt.u16.u32 h, n; mul.wide.u32 l, n, 0x80000000; st.local.b32 [own], n;
    sub.u32 r, n, 1; call (sum), down, (r); @odd add.u32 sum, sum, n; mad.wide.u16 sum, h, 10, sum;
    shr.u64 l, l, 31; ld.local.b32 r, [own]; mad.lo.u32 sum, r, 100, sum; cvt.u32.u64 r, l; add.u32 sum, sum, r; }"""
POINTED_TO = """.func (.reg .b32 y) twice(.reg .b32 x) { add.u32 y, x, x; }
    .func (.reg .b32 y) lanes(.reg .b32 x) { activemask.b32 y; } .func other() { trap; }"""
THROUGH = "shape: .callprototype (.reg .b32 _) _ (.reg .b32 _); call (%r0), %l0, (%t), shape;"


def test_each_level_of_a_recursion_keeps_its_own_values(machine):
    found = machine.run("call (%r0), down, (%t);", 64, RECURSIVE)
    assert found == [sum(n * (111 + n % 2) for n in range(t + 1)) for t in range(64)]


def test_lanes_meet_again_after_a_call_that_only_some_make(machine):
    body = "setp.lt.u32 %p0, %t, 9; @%p0 call (%r1), down, (%t); call (%r1), down, (%t); activemask.b32 %r0;"
    assert machine.run(body, 32, RECURSIVE) == [2**32 - 1] * 32


def test_an_endless_recursion_overflows_the_stack(machine):
    with pytest.raises(MemoryFault, match="a stack overflow in the function at line 4"):
        machine.run("call again;", preamble=".func again() { call again; ret; }")


def test_each_lane_calls_where_its_pointer_leads(machine):
    body = f"mov.u64 %l0, twice; setp.lt.u32 %p0, %t, 3; @%p0 mov.u64 %l0, lanes; {THROUGH}"
    assert machine.run(body, 32, POINTED_TO) == [7] * 3 + list(range(6, 64, 2))


@pytest.mark.parametrize("pointer", ["0", "other"])
def test_a_wild_function_pointer_is_named(machine, pointer):
    with pytest.raises(IllegalInstruction, match="leads to no function that takes these arguments"):
        machine.run(f"mov.u64 %l0, twice; mov.u64 %l0, {pointer}; {THROUGH}", 32, POINTED_TO)


def test_calls_that_would_double_at_each_level_are_not_all_inlined(machine):
    functions = (
        "".join(f".func f{n}() {{ call f{n + 1}; call f{n + 1}; }}" for n in range(60)) + ".func f60() { trap; }"
    )
    with pytest.raises(IllegalInstruction, match="trapped"):
        machine.run("call f0;", preamble=functions)


def test_the_stack_is_aligned_and_can_be_restored(machine):
    body = """stacksave.u64 %l0; alloca.u64 %l1, 5; alloca.u64 %l2, 8, 64; st.local.b32 [%l2], %t;
        ld.local.b32 %r0, [%l2];
        stackrestore.u64 %l0; alloca.u64 %l3, 4; sub.u64 %l3, %l3, %l1; and.b64 %l2, %l2, 63; add.u64 %l3, %l3, %l2;
        cvt.u32.u64 %r1, %l3; add.u32 %r0, %r0, %r1;"""
    assert machine.run(body) == list(range(32))
