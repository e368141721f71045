import functools
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import baregpu as bg
from baregpu.tensor import cell
from tests.tensor.programs import same

OFFSET = 1


@pytest.fixture
def put(device):
    return lambda values, dtype=None: bg.asarray(values, dtype=dtype, device=device)


class Scaler:
    def __init__(self, scale):
        self.scale = scale

    @bg.jit
    def apply(self, x):
        return x * self.scale


def test_an_output_outlives_the_next_call(put):
    double = bg.jit(lambda x: x * 2)
    assert [each.item() for each in [double(put(n)) for n in range(4)]] == [0, 2, 4, 6]


def test_instances_share_a_method(put):
    two, three = Scaler(2), Scaler(3)
    assert [each.apply(put(5)).item() for each in (two, three, two, three)] == [10, 15, 10, 15]
    two.scale = 4
    assert two.apply(put(5)).item() == 20


def test_an_instance_is_freed_with_its_recordings(put):
    scaler = Scaler(put(2))
    scaler.itself = scaler
    assert scaler.apply(put(5)).item() == 10
    remains = [weakref.ref(scaler), weakref.ref(scaler.scale._cell)]
    del scaler
    gc.collect()
    assert [each() for each in remains] == [None, None]


def test_slots_class_attributes_and_globals_are_watched(put, monkeypatch):
    class Slotted:
        __slots__ = ("scale",)
        shift = 0

    function = bg.jit(lambda owner, x: [x * owner.scale + owner.shift + OFFSET * n for n in [1]])
    owner = Slotted()
    owner.scale = 2
    assert function(owner, put(5))[0].item() == 11
    owner.scale = 3
    assert function(owner, put(5))[0].item() == 16
    Slotted.shift = 10
    assert function(owner, put(5))[0].item() == 26
    monkeypatch.setitem(globals(), "OFFSET", 100)
    assert function(owner, put(5))[0].item() == 125


def test_another_shape_dtype_or_scalar(put):
    scale = bg.jit(lambda x, factor: x * factor)
    for array, factor in [(np.int32([1]), 2), (np.int32([1, 2]), 2), (np.int32([1]), 3), (np.float32([1]), 2)] * 2:
        same(scale(put(array), factor), array * factor)
    assert scale(put([1]), 2.0).dtype is bg.float32
    assert [np.signbit(scale(put(1.0), zero).item()) for zero in (0.0, -0.0)] == [False, True]


@pytest.mark.parametrize("read", [bg.Tensor.item, bg.Tensor.numpy, bool, int, np.asarray])
def test_reading_while_recording_is_refused(put, read):
    outside = put(1)
    for function in (read, lambda x: read(outside)):
        with pytest.raises(bg.Error, match="inside a jitted function"):
            bg.jit(function)(put(1))


def test_captured_weights_follow_assignments(put):
    weights, traces = put([1, 2]), []
    function = bg.jit(lambda x: traces.append(1) or x * weights)
    same(function(put(2)), [2, 4])
    weights[0] = 5
    same(function(put(2)), [10, 4])
    weights += 1
    same(function(put(2)), [12, 6])
    old = +weights
    weights[1] = 0
    same(function(put(2)), [12, 0])
    same(old, [6, 3])
    assert len(traces) == 1
    weights = put([7, 7])
    same(function(put(2)), [14, 14])


def test_a_cache_is_updated_in_place_by_one_recording_and_one_submission(put, device):
    cache, traces = put(np.zeros((8, 4), np.float32)), []

    @bg.jit
    def step(row, position):
        traces.append(position)
        cache[position] = row
        return bg.sum(cache[: position + 1] @ row)

    address = cache._cell.leaf().arg.buffer.address
    for position in range(8):
        row = put(np.full(4, position, np.float32))
        submitted = device.queue("compute").submitted
        result = step(row, bg.symbol(position, max=7))
        assert device.queue("compute").submitted == submitted + 1
        assert result.item() == 4 * position * sum(range(position + 1))
    assert len(traces) == 1
    assert cache._cell.leaf().arg.buffer.address == address
    (((replay, *_),),) = step._recordings.values()
    assert all(each.kernel is not None for each in replay._program.plan.steps), "the plan copies"


def test_symbolic_shapes_and_numbers_come_back_as_ints(put):
    head = bg.jit(lambda x, n: {"head": x[:n] + n, "next": n + 1})
    for n in (2, 0, 3):
        result = head(put([1, 2, 3]), bg.symbol(n, max=3))
        same(result["head"], np.array([1, 2, 3])[:n] + n)
        assert result["next"] == n + 1


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x, n: x[n], IndexError),
        (lambda x, n: x[: n + 1], IndexError),
        (lambda x, n: x[-n:], IndexError),
        (lambda x, n: x if n > 1 else -x, bg.Error),
        (lambda x, n: list(range(n)), bg.Error),
        (lambda x, n: x + n * n, TypeError),
        (lambda x, n: x + n // 2**64, TypeError),
        (lambda x, n: x + n * 2**64, ValueError),
        (lambda x, n: bg.reshape(x[:n, None] + x, -1), ValueError),
    ],
)
def test_what_a_symbol_cannot_do(function, error):
    with pytest.raises(error):
        bg.jit(function)(bg.ones(3, device="cpu"), bg.symbol(1, max=3))


def test_taking_from_an_axis_that_turns_out_empty_reads_nothing(put):
    first = bg.jit(lambda x, at, n: x[n:3][at])
    assert [first(put([1, 2, 3, 4]), put(0), bg.symbol(n, max=3)).item() for n in (2, 3)] == [3, 0]


def test_a_huge_step_with_a_symbol(put):
    same(bg.jit(lambda x, n: x[: n : 2**64] + 1)(put([1, 2, 3]), bg.symbol(2, max=3)), [2])


def test_state_that_escapes(put):
    class Counter:
        total = put(0)

        @bg.jit
        def add(self, x):
            self.total = self.total + x

    counter = Counter()
    for n in (1, 2, 3):
        counter.add(put(n))
    assert counter.total.item() == 6


def test_views_that_escape(put):
    table, kept = put([1, 2, 3]), []
    keep = bg.jit(lambda n: kept.extend([table[n], table[0]]))
    for n in (1, 2):
        keep(bg.symbol(n, max=2))
    table[0] = 9
    assert [each.item() for each in kept] == [2, 9, 3, 9]


def test_a_changed_container_is_refused_but_a_changed_tensor_is_not(put):
    def rebind(state):
        state["total"] = state["total"] + 1

    def update(state):
        state["total"] += 1

    state, step = {"total": put(0)}, bg.jit(update)
    with pytest.raises(bg.Error, match="list or a dict"):
        bg.jit(rebind)(state)
    step(state)
    step(state)
    assert state["total"].item() == 2


def test_a_view_as_an_argument_is_written_through(put):
    x, clear = put([1, 2, 3, 4]), bg.jit(lambda part, other: part.__setitem__(0, other[1]))
    clear(x[2:], put([0, 7]))
    same(x, [1, 2, 7, 4])
    with pytest.raises(ValueError, match="one way only"):
        clear(x[2:], x[:2])


def test_nested(put):
    inner = bg.jit(lambda x, n: x[n] * 2)
    outer = bg.jit(lambda x, n: inner(x, n) + inner(x, n + 1))
    assert [outer(put([1, 2, 3]), bg.symbol(n, max=1)).item() for n in (0, 1)] == [6, 10]
    assert inner(put([1, 2, 3]), 2).item() == 6


def test_threads(put):
    weight = put(3)
    function = bg.jit(lambda x: x * weight)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: (function(put(n)) + 1).item(), range(60))) == list(range(1, 180, 3))


def test_an_exception_while_recording_changes_nothing(put):
    state = put([1, 2])

    @bg.jit
    def step(divisor):
        state[0] += 1
        return state * (1 // divisor)

    with pytest.raises(ZeroDivisionError):
        step(0)
    same(state, [1, 2])
    same(step(1), [2, 2])


def test_a_replay_runs_no_python_per_kernel():
    def python_calls(layers):
        weights = [bg.asarray(np.eye(4, dtype=np.float32), device="cpu") for _ in range(layers)]
        function, calls = bg.jit(lambda x: functools.reduce(bg.matmul, weights, x)), []
        for _ in range(3):
            bg.eval(function(weights[0]))
        sys.setprofile(lambda frame, event, arg: calls.append(event))
        try:
            function(weights[0])
        finally:
            sys.setprofile(None)
        return len(calls)

    assert python_calls(300) < python_calls(3) + 100


def test_a_weight_that_two_threads_evaluate_at_once_stays_where_it_was_recorded(device, monkeypatch):
    weight, x = bg.ones(4, device=device), bg.ones(4, device=device)
    scaled = bg.jit(lambda x: x * weight)
    evaluate = cell.evaluate

    def overtaken(*arguments):
        monkeypatch.undo()
        leaves = evaluate(*arguments)
        scaled(x)  # as another thread would, between the evaluation and its being noted
        return leaves

    monkeypatch.setattr(cell, "evaluate", overtaken)
    bg.eval(weight)
    bg.jit(lambda: weight.__setitem__(0, 5))()
    assert scaled(x).numpy().tolist() == [5, 1, 1, 1]
