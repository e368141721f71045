"""Branches, predication, barriers, ids, and ending a dispatch."""

import threading

import numpy as np
import pytest

from baregpu.mockgpu.engine import program
from baregpu.mockgpu.engine.errors import IllegalInstruction, InvalidLaunch, Stopped
from baregpu.mockgpu.engine.scheduler import BRANCHES_PER_TURN
from baregpu.mockgpu.ir3.handlers import IR3
from tests.mockgpu.ir3.harness import LANE, Machine, halves

IF_ELSE = """
    and.b p0.y, r0.x, 1
    br p0.y, #odd
    mov.u32u32 r3.x, 10
    jump #done
    odd: (jp)mov.u32u32 r3.x, 20
    done: (jp)movmsk DST=r49.x REPEAT=1
    (rpt1)mov.u32u32 r3.y, (r)r49.x
"""


@pytest.mark.parametrize("threads", [64, 40])
def test_lanes_part_and_meet_again(machine, threads):
    value, low, high, _ = machine.lanes(IF_ELSE, threads=threads, branch_stack=2)
    np.testing.assert_array_equal(value, 10 + LANE[:threads] % 2 * 10)
    assert {int(a) | int(b) << 32 for a, b in zip(low, high, strict=True)} == {2**threads - 1}


def test_a_loop_that_lanes_leave_one_by_one_takes_one_entry(machine):
    text = "again: add.u r3.x, r3.x, 1; cmps.u.lt p0.x, r3.x, r2.x; br p0.x, #again"
    np.testing.assert_array_equal(machine.lanes(text, LANE + 1, branch_stack=1)[0], LANE + 1)


@pytest.mark.parametrize(
    ("text", "stack", "message"),
    [
        (IF_ELSE, 1, "jump .* more places than the 1 of BRANCHSTACK"),
        (IF_ELSE.replace("odd: (jp)", "odd: "), 2, r"br at 0x\w+30: .* park lanes at 0x\w+48, where no \(jp\)"),
        (IF_ELSE.replace("done: (jp)", "done: "), 2, r"jump .* no \(jp\)"),
        (IF_ELSE.replace("jump #done", "end"), 2, "end .* still has parked lanes"),
        ("predt; jump #1", 2, "is predicated"),
        ("jump #99", 2, "outside the program"),
    ],
)
def test_what_would_lose_lanes(machine, text, stack, message):
    with pytest.raises(IllegalInstruction, match=message):
        machine.lanes(text, branch_stack=stack)


def test_a_uniform_branch_needs_neither_a_join_nor_a_stack(machine):
    text = IF_ELSE.replace("(jp)", "").replace("r0.x", "r2.x")
    assert (machine.lanes(text, 1, branch_stack=0)[0] == 20).all()


@pytest.mark.parametrize(
    ("branch", "taken"),
    [
        ("brao p0.x, !p0.y,", (LANE < 8) | (LANE % 2 == 0)),
        ("braa p0.x, p0.y,", (LANE < 8) & (LANE % 2 == 1)),
        ("bany p0.x,", LANE >= 0),
        ("ball p0.x,", LANE < 0),
        ("getone", LANE > 0),
    ],
)
def test_kinds_of_branches(machine, branch, taken):
    text = f"cmps.u.lt p0.x, r0.x, 8; and.b p0.y, r0.x, 1; {branch} #2; mov.u32u32 r3.x, 1"
    np.testing.assert_array_equal(machine.lanes(text)[0], ~taken)


def test_predication(machine):
    text = "cmps.u.lt p0.x, r0.x, 8; predt; mov.u32u32 r3.x, 1; predf; mov.u32u32 r3.x, 2; prede; add.u r3.x, r3.x, 4"
    np.testing.assert_array_equal(machine.lanes(text)[0], np.where(LANE < 8, 5, 6))


@pytest.mark.parametrize(("seed", "wave_size"), [(None, 64), (3, 128)])
def test_a_barrier_joins_waves(seed, wave_size):
    text = """
        shl.b r4.x, r0.w, 2; stl DST=r4.x SRC=r0.w SIZE=1 TYPE=u32
        fence; bar
        xor.b r4.x, r4.x, 1020; ldl DST=r3.x SRC=r4.x SIZE=1 TYPE=u32
    """
    result = Machine(seed).lanes(text, threads=256, shared_bytes=1024, wave_size=wave_size)
    np.testing.assert_array_equal(result[0], np.arange(256)[::-1])


def test_a_barrier_needs_room_for_the_whole_workgroup(machine):
    machine.lanes("nop", threads=1024, full_vectors=13)
    machine.lanes("bar", threads=1024, full_vectors=12)
    with pytest.raises(IllegalInstruction, match=r"bar .* would hang"):
        machine.lanes("bar", threads=1024, full_vectors=13)


def test_branch_stacks_are_taken_by_pairs_of_waves(machine):
    machine.lanes("bar", threads=640, branch_stack=22)
    with pytest.raises(IllegalInstruction, match=r"bar .* would hang"):
        machine.lanes("bar", threads=704, branch_stack=22)


def test_a_wave_of_128_refuses_what_crosses_its_halves(machine):
    with pytest.raises(IllegalInstruction, match=r"bany .* two halves"):
        machine.lanes("bany p0.x, #1", wave_size=128)


def test_shuffles(machine):
    text = """
        shfl DST=r3.x SRC1=r2.x SRC2=5 SRC2_IM=1 MODE=xor TYPE=u32
        shfl DST=r3.y SRC1=r2.x SRC2=r2.y MODE=rup TYPE=u32
    """
    np.testing.assert_array_equal(machine.lanes(text, LANE, 3)[:2], [LANE ^ 5, np.roll(LANE, 3)])


def test_thread_ids(machine):
    result = machine.lanes("(rpt2)mov.u32u32 r3.x, (r)r0.x", threads=105, block=(7, 5, 3))
    np.testing.assert_array_equal(result[2::-1], np.unravel_index(range(105), (3, 5, 7)))


@pytest.mark.parametrize("seed", [None, 1])
def test_one_wave_runs_the_preamble_for_all_workgroups(seed):
    machine, out = Machine(seed), np.zeros((2, 3, 4), np.uint32)
    text = """
        shps #main; getone #main
        add.u r0.x, c0.z, 1; stc DST=2 SRC=r0.x SIZE=1 TYPE=u32; shpe
        main: (jp)(rpt1)mov.u32u32 r1.x, (r)c0.x
        mov.u32u32 r0.y, r48.y; mad.u24 r0.x, c0.w, r0.y, r48.x
        mov.u32u32 r2.x, c0.z; mov.u32u32 r2.y, r49.y; (rpt1)mov.u32u32 r2.z, (r)r50.x
        stg.a SRC3=r2.x SRC1=r1.x SRC2=r0.x SRC2_SHIFT=2 SIZE=4 TYPE=u32; end
    """
    constants = np.uint32([*halves(machine.map(out)), 40, 3]).tobytes()
    registers = {"group_id_register": 192, "group_size_register": 196, "group_offset_register": 200}
    machine.run(machine.launch(text, grid=(3, 2, 1), block=(16, 8, 1), constants=constants, **registers))
    assert out.tolist() == [[[41, 8, 16 * x, 8 * y] for x in range(3)] for y in range(2)]


def test_a_hot_loop_is_fused_and_gives_the_same(machine, monkeypatch):
    fused, fuse = [], program._fused_address
    monkeypatch.setattr(program, "_fused_address", lambda isa, steps: fused.append(steps) or fuse(isa, steps))
    text = """
        again: add.u hr6.y, hr6.y, 1; add.u r3.y, r3.y, r2.x; add.u r3.z, r3.z, c1.x
        cmps.u.lt p0.x, r3.z, c1.y; br p0.x, #again
    """
    passes = 2 * IR3.hot_samples * BRANCHES_PER_TURN
    result = machine.lanes(text, LANE, constants=[1, passes], threads=40)
    np.testing.assert_array_equal(result[:2], [[passes % 65536 << 16] * 40, LANE[:40] * passes])
    assert fused


def test_stop_ends_an_endless_kernel(machine):
    launch = machine.launch("jump #0")
    threading.Timer(0.05, machine.engine.stop).start()
    with pytest.raises(Stopped):
        machine.run(launch)
    machine.engine.resume()
    assert machine.lanes("mov.u32u32 r3.x, 1")[0].all()


def test_code_that_changes_is_translated_again(machine):
    launch = machine.launch("end")
    machine.run(launch)
    machine.space.write(launch.program_address, bytes(8))
    with pytest.raises(IllegalInstruction, match="ran past the last instruction"):
        machine.run(launch)


@pytest.mark.parametrize(
    "settings", [{"block": (1025, 1, 1)}, {"full_vectors": 49}, {"shared_bytes": 33 << 10}, {"entry": 1}]
)
def test_invalid_launches(machine, settings):
    with pytest.raises(InvalidLaunch):
        machine.run(machine.launch("end", **settings))
