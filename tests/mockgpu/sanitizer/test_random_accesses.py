"""Random patterns of loads and stores, against a comparison of every pair of threads."""

import numpy as np
import pytest

from baregpu.mockgpu.engine.errors import Finding
from tests.mockgpu.sanitizer.rig import Rig, get, put, when

GROUPS, THREADS, CASES = 3, 128, 120
IDLE = 0xFFFFFFFF


def kernel(array, stored):
    """Each thread loads 8 bytes, and then stores. `b` has the indexes, and `n` asks for a barrier between them."""
    start = put("shared", "%t", "0", "i64") + "BARRIER\n" if array == "shared" else ""
    return (
        start
        + "%second = add i32 %i, 384\n"
        + get("from", "b", "%i")
        + get("to", "b", "%second")
        + get("x", array, "%from", "i64")
        + put("b", "%second", "%x", "i64")
        + when("wait", "ne i32 %n, 0", "BARRIER")
        + when(
            "busy",
            "ne i32 %to, -1",
            f"%wide = add i32 %i, 1\n%long = zext i32 %wide to i64\n%v = trunc i64 %long to {stored}\n"
            + put(array, "%to", "%v", stored),
        )
    )


def has_race(loads, stores, size, lanes, barrier, shared):
    thread = np.arange(GROUPS * THREADS)
    same_group, same_wave = (thread[:, None] // n == thread // n for n in (THREADS, lanes))
    visible = same_group if shared else np.ones_like(same_group)
    writes = (stores != IDLE)[:, None] & visible & (thread[:, None] != thread)
    meets_load = (stores * size // 8)[:, None] == loads
    return (writes & ((stores[:, None] == stores) | meets_load & ~same_wave & ~(same_group & barrier))).any()


@pytest.mark.parametrize(("chip", "lanes"), [("gfx1100", 32), ("gfx942", 64), ("sm_90", 1)])
@pytest.mark.parametrize(("array", "size"), [("a", 2), ("shared", 4)])
def test_a_race_is_reported_exactly_when_there_is_one(chip, lanes, array, size):
    rig, random, shared = Rig(chip), np.random.default_rng(0), array == "shared"
    data, table, outcomes = rig.alloc(), rig.alloc(8192), []
    thread, count = np.arange(GROUPS * THREADS), THREADS if shared else GROUPS * THREADS
    for case in range(CASES):
        if case % 40 == 39:
            rig.shuffle(case)
        period, run = random.choice([1, 16, 32, 128, count]), random.choice([1, 1, 2, 16])
        loads = (thread // run % period ^ random.choice([0, 0, 1, 32])) % count
        stores = np.full(len(thread), IDLE)
        first = random.integers(len(thread))
        writers = thread[first : first + random.choice([1, 1, 2, 40])]
        stores[writers] = random.choice([loads[writers] * 8 // size, (writers + random.integers(count)) % count * 2])
        table.words[: 2 * len(thread)] = np.concatenate([loads, stores])
        barrier = bool(random.integers(2))
        try:
            rig.run(kernel(array, f"i{8 * size}"), data, table, n=barrier, groups=GROUPS)
            kind = None
        except Finding as finding:
            kind = finding.kind
        assert kind == ("race" if has_race(loads, stores, size, lanes, barrier, shared) else None), case
        outcomes.append(kind)
    assert CASES // 6 < outcomes.count(None) < CASES * 5 // 6
