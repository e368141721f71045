"""Races and barriers. Each planted bug is caught in every order, and its mended twin passes in every order."""

import re

import pytest

from baregpu.mockgpu.engine.errors import Finding
from tests.mockgpu.sanitizer.rig import ALL, CHIPS, COPIES, OTHER_KERNELS, Rig, at, get, on, put, when

SEEDS = (None, 1, 2, 3)
THREAD = r"workgroup \(\d+, 0, 0\), wave \d, lane \d+"
MIRROR = "%mirror = sub i32 127, %t\n"
COPY = get("x", "a", "%i") + put("b", "%i", "%x")
UNIFORM_COPY = get("x", "a", "0") + put("b", "%i", "%x")


def add(name, array, index, value="1"):
    line, pointer = at(f"{name}.at", array, index)
    return f"{line}%{name} = atomicrmw add {pointer}, i32 {value} DEVICE monotonic\n"


def spin(name, attempt):
    """Until `attempt` gives a true %done."""
    return f"br label %{name}\n{name}:\n{attempt}\nbr i1 %done, label %{name}.end, label %{name}\n{name}.end:\n"


# Each text races without what replaces MEND.
RACES = {
    "read after write in shared memory": (
        MIRROR + put("shared", "%t", "%t") + "MEND\n" + get("x", "shared", "%mirror") + put("a", "%i", "%x"),
        "BARRIER",
    ),
    "write after read in shared memory": (
        MIRROR
        + put("shared", "%t", "%t")
        + "BARRIER\n"
        + get("x", "shared", "%mirror")
        + "MEND\n"
        + put("shared", "%t", "%x")
        + "BARRIER\n"
        + get("y", "shared", "%mirror")
        + put("a", "%i", "%y"),
        "BARRIER",
    ),
    "one of many readers writes": (
        get("x", "b", "%g") + put("a", "%i", "%x") + "MEND\n" + when("last", "eq i32 %t, 127", put("b", "%g", "%i")),
        "BARRIER",
    ),
    "waves in global memory": (
        "%k = xor i32 %i, 64\n" + put("a", "%i", "%t") + "MEND\n" + get("x", "a", "%k") + put("b", "%i", "%x"),
        "BARRIER",
    ),
    "atomics on bins that are being cleared": (
        MIRROR
        + put("shared", "%t", "0")
        + "MEND\n"
        + add("old", "shared", "%mirror")
        + "BARRIER\n"
        + get("x", "shared", "%t")
        + put("a", "%i", "%x"),
        "BARRIER",
    ),
    "a read of a counter that others still add to": (
        add("old", "b", "%g") + "MEND\n" + when("one", "eq i32 %t, 0", get("x", "b", "%g") + put("a", "%g", "%x")),
        "BARRIER",
    ),
    "the last workgroup's sum": (
        when(
            "one",
            "eq i32 %t, 0",
            put("a", "%g", "%i")
            + "MEND\n"
            + add("ticket", "b", "0")
            + when(
                "last",
                "eq i32 %ticket, 3",
                "fence DEVICE acquire\n%other = xor i32 %g, 1\n"
                + get("x", "a", "%other")
                + put("b", "1", "%x")
                + put("b", "0", "0"),
            ),
        ),
        "fence DEVICE release",
    ),
}


@pytest.fixture(params=CHIPS)
def rig(request):
    return Rig(request.param)


def in_every_order(rig):
    for seed in SEEDS:
        rig.shuffle(seed)
        yield rig.alloc(name="a"), rig.alloc(name="b")


@pytest.mark.parametrize("name", RACES)
def test_a_race_and_its_mended_twin(rig, name):
    body, mend = RACES[name]
    for a, b in in_every_order(rig):
        rig.run(body.replace("MEND", mend), a, b, groups=4)
        text = rig.finding("race", body.replace("MEND", ""), rig.alloc(), rig.alloc(), groups=4)
        assert re.search(rf"by [\w.]+ at .*{THREAD}, conflicts with the .* by [\w.]+ at .*{THREAD}", text)
        assert len(set(re.findall(THREAD, text))) == 2


def test_a_barrier_does_not_order_workgroups(rig):
    body = "%k = xor i32 %i, %n\n" + put("a", "%i", "%t") + "BARRIER\n" + get("x", "a", "%k") + put("b", "%i", "%x")
    for a, b in in_every_order(rig):
        rig.run(body, a, b, n=127, groups=2)
        text = rig.finding("race", body, a, b, n=128, groups=2)
        assert "workgroup (0, 0, 0)" in text and "workgroup (1, 0, 0)" in text and "of buffer 'a'" in text


def test_stores_collide_only_with_other_values_in_the_same_byte(rig):
    halves = "%k = lshr i32 %i, 1\n%v = and i32 %i, %n\n" + put("a", "%k", "%v")
    interleaved = "%low = shl i32 %t, 2\n%k = or i32 %low, %g\n%v = trunc i32 %i to i8\n" + put("a", "%k", "%v", "i8")
    for a, _ in in_every_order(rig):
        rig.run(interleaved, a, groups=4)
        rig.run(halves, a, n=~1)
        assert re.search(r"lane 1, conflicts with the write .* lane 0", rig.finding("race", halves, a, n=1))


def test_lanes_race_only_where_the_hardware_may_part_them(rig):
    body = put("shared", "%t", "%t") + "MEND\n%k = xor i32 %t, 1\n" + get("x", "shared", "%k") + put("a", "%i", "%x")
    rig.run(body.replace("MEND", "SYNC_LANES"), rig.alloc())
    if rig.is_ptx:
        rig.finding("race", body.replace("MEND", ""), rig.alloc())
    else:
        rig.run(body.replace("MEND", ""), rig.alloc())


def test_a_loop_of_compare_and_swap_may_start_from_a_plain_load(rig):
    body = "%x = uitofp i32 %i to float\n%old = atomicrmw fmax ptr addrspace(1) %a, float %x DEVICE monotonic"
    for a, b in in_every_order(rig):
        rig.run(body, a, groups=4)
        assert a.words.view("f4")[0] == 511
        rig.finding("race", UNIFORM_COPY, a, b, operation=rig.operation(finished=(0, ALL, 0)))


def test_a_lock_orders_what_it_guards(rig):
    take = "%pair = cmpxchg ptr addrspace(1) %b, i32 0, i32 1 DEVICE acquire acquire\n"
    take = spin("take", take + "%done = extractvalue {i32, i1} %pair, 1")
    count = get("x", "a", "0") + "%y = add i32 %x, 1\n" + put("a", "0", "%y")
    give = "store atomic i32 0, ptr addrspace(1) %b DEVICE release, align 4\n"
    for a, b in in_every_order(rig):
        rig.run("%r = and i32 %t, 63\n" + when("one", "eq i32 %r, 0", take + count + give), a, b, groups=4)
        assert a.words[0] == 8
        rig.finding("race", "%r = and i32 %t, 63\n" + when("one", "eq i32 %r, 0", take + give + count), a, b, groups=4)


def test_a_flag_hands_over_a_whole_workgroups_data(rig):
    flag = "store atomic i32 1, ptr addrspace(1) %b DEVICE release, align 4"
    poll = "%seen = load atomic i32, ptr addrspace(1) %b DEVICE acquire, align 4\n%done = icmp ne i32 %seen, 0"
    produce = put("a", "%t", "%t") + "BARRIER\n" + when("tell", "eq i32 %t, 0", flag)
    consume = when("ask", "eq i32 %t, 0", spin("poll", poll)) + "MEND\n" + get("x", "a", "%t") + put("a", "%i", "%x")
    body = when("producer", "eq i32 %g, 0", produce) + when("consumer", "ne i32 %g, 0", consume)
    for a, b in in_every_order(rig):
        rig.run(body.replace("MEND", "BARRIER"), a, b, groups=3)
        assert a.words[:384].tolist() == list(range(128)) * 3
        rig.finding("race", body.replace("MEND", ""), rig.alloc(), rig.alloc(), groups=3)


@pytest.mark.parametrize(("limit", "absent"), [(64, r"never reached by wave [123]"), (127, r"without lane (31|63)")])
def test_a_barrier_that_only_some_threads_reach(rig, limit, absent):
    body = when("some", "ult i32 %t, %n", put("a", "%i", "1") + "BARRIER\n" + put("b", "%i", "2"))
    for a, b in in_every_order(rig):
        assert re.search(rf"(s_)?bar\S* at .*{absent}", rig.finding("divergent barrier", body, a, b, n=limit))
        rig.run(body, a, b, n=128)
        rig.run(body, a, b, n=0)


@on("gfx1100", "sm_90")
def test_operations_must_be_ordered_and_their_writes_visible(rig):
    def after_first_kernel(kind, second, **order):
        a, b, c = rig.alloc(), rig.alloc(), rig.alloc()
        rig.run(COPY, a, b)
        buffers = [{"a": a, "b": b, "c": c}[letter] for letter in second]
        if kind is None:
            return rig.run(COPY, *buffers, operation=rig.operation(**order))
        return rig.finding(kind, COPY, *buffers, operation=rig.operation(**order))

    only_copies = (0, ALL, 0)
    after_first_kernel(None, "ac", finished=only_copies)
    after_first_kernel(None, "cb", visible=only_copies)
    for buffers, other in (("bc", "write"), ("cb", "write"), ("ca", "read")):
        text = after_first_kernel("race", buffers, finished=only_copies)
        assert re.search(
            rf"the {other} by operation \d+ of source 1 \('test': .*{THREAD}\); something is missing", text
        )
    after_first_kernel("stale read", "bc", visible=only_copies)


@on("gfx1100")
def test_scalar_loads_have_a_cache_of_their_own(rig):
    a, b = rig.alloc(), rig.alloc()
    rig.run(COPY, a, b, operation=rig.operation(uniformly=0))
    assert "s_load" in rig.finding("stale read", UNIFORM_COPY, a, b, operation=rig.operation(uniformly=0))


@on("gfx1100", "sm_90")
def test_a_copy_must_wait_for_the_readers_on_every_queue(rig):
    a = rig.alloc()
    rig.run(COPY, a, rig.alloc(), operation=rig.operation(OTHER_KERNELS))
    rig.run(COPY, a, rig.alloc(), operation=rig.operation(finished=(ALL, ALL, 0)))
    rig.shadow.write(rig.operation(COPIES, finished=(0, ALL, 0)), rig.space, a + 512, 4)
    with pytest.raises(Finding, match=f"race: write .* the read by operation 1 of source {OTHER_KERNELS}"):
        rig.shadow.write(rig.operation(COPIES, finished=(ALL, ALL, 0)), rig.space, a + 508, 4)


@pytest.mark.parametrize("checked", [False, True])
def test_a_seed_shuffles_waves_and_workgroups_repeatably(rig, checked):
    def order(seed):
        rig.shuffle(seed)
        a = rig.alloc(8192)
        rig.run(add("ticket", "b", "0") + put("a", "%i", "%ticket"), a, rig.alloc(), groups=16, checked=checked)
        assert sorted(a.words.tolist()) == list(range(2048))
        return a.words[::64].tolist()

    first = order(1)
    assert first == order(1) != order(2)
    assert any(first[n] > first[n + 1] for n in range(0, 32, 2))
    assert max(first[:16]) > min(first[16:]) + 1024 or first[0] > 512
