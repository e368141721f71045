"""Barriers with counts, mbarrier and asynchronous copies."""

import pytest

from baregpu.mockgpu.memory import MemoryFault
from baregpu.mockgpu.ptx import IllegalInstruction

SHARED = ".shared .align 16 .b8 area[4096]; .shared .b64 gate; mad.lo.u32 %r7, %t, 16, area;"
SOURCE = 1 << 34


def run(machine, body, threads=32):
    return machine.run(SHARED + body, threads, shared_bytes=4112)


def test_barriers_with_other_numbers_keep_their_warps_apart(machine):
    body = """shr.u32 %r1, %t, 6; add.u32 %r2, %r1, 1; mov.u32 %r0, 0; xor.b32 %r3, %r7, 512;
        AGAIN: st.shared.b32 [%r7], %t; bar.sync %r2, 64; ld.shared.b32 %r4, [%r3]; bar.sync %r2, 64;
        add.u32 %r0, %r0, %r4; setp.ne.u32 %p0, %r1, 0; sub.u32 %r1, %r1, 1; @%p0 bra AGAIN; bar.sync 0;"""
    assert run(machine, body, 192) == [(t ^ 32) * (t // 64 + 1) for t in range(192)]


def test_a_reduction_counts_only_the_warps_at_its_barrier(machine):
    body = "shr.u32 %r1, %t, 6; setp.lt.u32 %p0, %t, 70; bar.red.popc.u32 %r0, %r1, 64, %p0;"
    assert run(machine, body, 128) == [64] * 64 + [6] * 64


def test_a_warp_that_arrived_counts_after_its_exit(machine):
    body = """setp.ge.u32 %p0, %t, 32; @%p0 st.shared.b32 [%r7], %t; @%p0 bar.arrive 3, 64; @%p0 exit;
        bar.sync 3, 64; ld.shared.b32 %r0, [%r7+512];"""
    assert run(machine, body, 64)[:32] == list(range(32, 64))


def test_a_barrier_for_all_stops_waiting_for_those_that_exit(machine):
    assert run(machine, "setp.ge.u32 %p0, %t, 64; @%p0 exit; bar.sync 1, 96; mov.u32 %r0, 1;", 96)[:64] == [1] * 64


@pytest.mark.parametrize("body", ["bar.sync 1, 96;", "setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 1, 64; bar.sync 0;"])
def test_a_barrier_that_cannot_be_complete_is_named(machine, body):
    with pytest.raises(IllegalInstruction, match=r"bar\.sync at line 8 .* can never be complete"):
        run(machine, body, 64)


def test_an_mbarrier_counts_arrivals_drops_and_transactions(machine):
    def note(test):
        return f"{test}; selp.b32 %r1, 1, 0, %p0; mad.lo.u32 %r0, %r0, 10, %r1;"

    first, second = (
        note("mbarrier.test_wait.shared.b64 %p0, [gate], %l0"),
        note("mbarrier.try_wait.parity.shared.b64 %p0, [gate], 1"),
    )
    body = f"""mbarrier.init.shared.b64 [gate], 3; mbarrier.arrive.noComplete.shared.b64 %l0, [gate], 2;
        mbarrier.pending_count.b64 %r0, %l0; {first} mbarrier.arrive_drop.shared.b64 _, [gate]; {first} {second}
        mbarrier.arrive.expect_tx.shared.b64 _, [gate], 16; mbarrier.arrive.shared.b64 _, [gate]; {second}
        mbarrier.complete_tx.relaxed.cta.shared.b64 [gate], 16; {second}"""
    assert run(machine, body, 1) == [301001]


@pytest.fixture
def source(machine):
    machine.map(SOURCE, 1024)[:] = range(100, 1124)
    return f"mad.wide.u32 %l0, %t, 16, {SOURCE}; st.shared.v4.b32 [%r7], {{7, 7, 7, 7}};"


@pytest.mark.parametrize(
    ("wait", "arrived"),
    [
        ("", 0),
        ("cp.async.wait_group 2;", 0),
        ("cp.async.wait_group 1;", 1),
        ("cp.async.wait_group 0;", 2),
        ("cp.async.wait_all;", 3),
    ],
)
def test_a_copy_arrives_only_with_the_wait_for_its_group(machine, source, wait, arrived):
    copies = "cp.async.commit_group;".join(
        f"cp.async.ca.shared.global [%r7+{4 * n}], [%l0+{4 * n}], 4;" for n in range(3)
    )
    for word in range(3):
        found = run(machine, f"{source} {copies} {wait} ld.shared.b32 %r0, [%r7+{4 * word}];")
        assert found == [100 + 4 * t + word if word < arrived else 7 for t in range(32)]


def test_each_thread_waits_for_its_own_copies(machine, source):
    body = """cp.async.cg.shared.global [%r7], [%l0], 16; setp.lt.u32 %p0, %t, 5; @%p0 cp.async.wait_all;
        ld.shared.b32 %r0, [%r7+12];"""
    assert run(machine, source + body) == [103 + 4 * t if t < 5 else 7 for t in range(32)]


def test_a_short_source_is_filled_with_zeros_and_not_read_beyond(machine, source):
    machine.map(2 * SOURCE, 4)[:] = 0x04030201
    body = f"""setp.eq.u32 %p0, %t, 0; selp.b64 %l0, 0, {2 * SOURCE}, %p0;
        cp.async.cg.shared.global [%r7], [%l0], 16, %t; cp.async.wait_all; ld.shared.b32 %r0, [%r7+8];"""
    assert run(machine, source + body, 17) == [0] * 9 + [1, 0x201, 0x30201] + [0x4030201] * 5


def test_no_copy_is_lost_when_many_are_in_flight(machine, source):
    body = f"""mov.u32 %r1, 0; setp.eq.u32 %p1, %t, 0;
        AGAIN: mad.wide.u32 %l0, %r1, 8, {SOURCE}; mad.lo.u32 %r2, %r1, 8, area;
        @%p1 cp.async.ca.shared.global [%r2], [%l0], 8; add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 64; @%p0 bra AGAIN;
        cp.async.wait_all; bar.sync 0; mad.lo.u32 %r2, %t, 4, area; ld.shared.b32 %r0, [%r2];"""
    assert run(machine, body, 128) == list(range(100, 228))


def test_a_copy_from_nowhere_is_named(machine):
    with pytest.raises(MemoryFault, match=r"cp\.async\.ca\.shared\.global at line 8"):
        run(machine, "mov.u64 %l0, 64; cp.async.ca.shared.global [%r7], [%l0], 4;")
