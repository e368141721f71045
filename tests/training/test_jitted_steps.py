import copy
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import baregpu as bg
from baregpu import nn
from baregpu.hcq.queue import Queue
from baregpu.optim import lr_scheduler
from baregpu.tensor import program


class Run:
    """A small network with all the kinds of state that a step changes."""

    def __init__(self, device="cpu", jitted=True):
        bg.random.seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.25)).to(device)
        self.optimizer = bg.optim.AdamW(self.model.parameters(), lr=0.1)
        self.schedule = lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.x = bg.asarray(np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32), device=device)
        self.traces = 0
        self.step = bg.jit(lambda: self._step()) if jitted else self._step
        bg.random.seed(1)

    def _step(self):
        self.traces += 1
        self.optimizer.zero_grad()
        loss = bg.mean((self.model(self.x) - self.x) ** 2)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.schedule.step()
        return loss

    def losses(self, count):
        return [self.step().item() for _ in range(count)]

    def state(self):
        parts = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "schedule")}
        return parts | {"random": bg.random.get_state()}

    def restore(self, state):
        for name in ("model", "optimizer", "schedule"):
            getattr(self, name).load_state_dict(state[name])
        bg.random.set_state(state["random"])

    def weights(self):
        return np.concatenate([each.numpy().ravel() for each in self.model.state_dict().values()])


@pytest.fixture
def count(monkeypatch):
    def counting(owner, name):
        calls, method = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or method(*args))
        return calls

    return counting


def test_a_step_is_one_submission_in_place_and_gives_what_eager_gives(engine, count):
    eager = Run(jitted=False)
    expected = eager.losses(5)
    run = Run(engine)
    losses = run.losses(2)
    addresses = [each._cell.leaf().arg.buffer.address for each in run.model.parameters()]
    submissions, encodings = count(Queue, "submit"), count(program.Program, "record")
    later = [run.step() for _ in range(3)]
    assert (len(submissions), len(encodings), run.traces) == (3, 0, 1)
    assert addresses == [each._cell.leaf().arg.buffer.address for each in run.model.parameters()]
    np.testing.assert_allclose(losses + [each.item() for each in later], expected, rtol=1e-4)
    np.testing.assert_allclose(run.weights(), eager.weights(), rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(run.model[0].weight.grad.numpy(), eager.model[0].weight.grad.numpy(), atol=1e-4)
    assert (run.schedule.last_epoch, run.schedule.get_last_lr()) == (5, [pytest.approx(0.1 * 0.9**5)])
    run.optimizer.param_groups[0]["lr"] = 0.123
    assert run.schedule.get_last_lr() == [0.123]


@pytest.mark.parametrize(
    ("change", "traces"),
    [
        (lambda run, _: run.optimizer.param_groups[0].update(lr=0.5, betas=(0.5, 0.6)), 1),
        (lambda run, _: run.optimizer.param_groups[0].update(weight_decay=0), 2),
        (lambda run, _: run.model[2].eval(), 2),
        (lambda run, _: setattr(run.model[2], "p", 0.5), 2),
        (lambda run, _: run.model[0].weight.requires_grad_(False), 2),
        (lambda run, start: run.model.load_state_dict(start["model"]), 1),
        (lambda run, start: run.optimizer.load_state_dict(start["optimizer"]), 2),
        (lambda run, _: setattr(run.schedule, "gamma", 0.5), 2),
        (lambda run, _: run.model.append(nn.Tanh()), 2),
    ],
)
def test_python_state_is_noticed_at_any_depth(change, traces):
    found = []
    for jitted in (False, True):
        run = Run(jitted=jitted)
        start = run.state()
        losses = run.losses(2)
        change(run, start)
        found.append(losses + run.losses(3))
    np.testing.assert_allclose(*found, rtol=1e-4)
    assert run.traces == traces


def test_modes_keep_their_recordings_and_are_set_again():
    model, x, traces = nn.Dropout(1.0), bg.ones(2, device="cpu"), []
    forward = bg.jit(lambda: traces.append(1) or model(x))
    evaluate = bg.jit(lambda: model.eval()(x))
    for _ in range(3):
        model.train()
        assert [each().numpy()[0] for each in (forward, evaluate, forward)] == [0, 1, 1]
    assert len(traces) == 2


def test_a_count_that_an_optimizer_keeps_in_python_is_not_frozen(leaf):
    class Slowing(bg.optim.Optimizer):
        @bg.no_grad
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                count = self.state[parameter]["count"] = self.state[parameter].get("count", 0) + 1
                parameter -= self.param_groups[0]["lr"] / count

    w = leaf(0)
    step = bg.jit(Slowing([w], {"lr": 6}).step)
    for _ in range(3):
        step()
    assert w.item() == -11


def test_a_model_that_changes_its_dtype_is_recorded_anew():
    run = Run()
    run.losses(2)
    forward = bg.jit(run.model.eval())
    before = forward(run.x).numpy()
    run.model.to(bg.float64)
    assert forward(run.x).dtype is bg.float64
    np.testing.assert_allclose(forward(run.x).numpy(), before, atol=1e-5)


@pytest.mark.parametrize("dtype", [bg.float16, bg.bfloat16])
def test_narrow_parameters_are_updated_in_float32(dtype):
    w = bg.asarray([1.0, -2.0], dtype=dtype, device="cpu", requires_grad=True)
    optimizer = bg.optim.Adam([w], lr=0.25)
    step = bg.jit(lambda: (optimizer.zero_grad(), bg.sum(bg.abs(w)).backward(), optimizer.step()))
    step(), step()
    assert (w.dtype, w.grad.dtype) == (dtype, dtype)
    np.testing.assert_allclose(w.numpy().astype(float), [0.5, -1.5], atol=2**-7)


def test_a_gradient_passes_through_a_symbolic_slice(leaf):
    w = leaf([1, 2, 3])
    gradient = bg.jit(lambda n: bg.autograd.grad(bg.sum(w[:n] ** 2), w)[0])
    assert [gradient(bg.symbol(n, max=3)).numpy().tolist() for n in (2, 0)] == [[2, 4, 0], [0, 0, 0]]


def test_a_global_named_like_an_attribute_is_not_watched(leaf):
    traces = []
    names = {"optimizer": bg.optim.SGD([leaf(1)]), "traces": traces}
    function = bg.jit(eval("lambda: traces.append(optimizer.step())", names))
    for names["step"] in range(3):
        function()
    assert len(traces) == 1


@pytest.mark.parametrize("as_argument", [False, True])
def test_gradients_accumulate_across_jitted_calls(leaf, as_argument):
    w, traces = leaf([1, 2]), []
    optimizer = bg.optim.SGD([w], lr=0.25)
    accumulate = bg.jit(lambda given=w: traces.append(1) or bg.sum(given * given).backward())
    update = bg.jit(lambda: traces.append(1) or (optimizer.step(), optimizer.zero_grad()))
    for sign in (-1, 1, -1):
        for _ in range(3):
            accumulate(*[w][:as_argument])
        gradient, before = w.grad, w.numpy()
        update()
        assert w.grad is None
        np.testing.assert_array_equal([gradient.numpy(), w.numpy()], [6 * before, sign * abs(before) / 2])
    assert len(traces) == 3


def test_a_gradient_is_never_silently_missing(leaf):
    w, total = leaf([1, 2]), bg.zeros(2, device="cpu")
    double, add = bg.jit(lambda: w * 2), bg.jit(lambda: total.__iadd__(w) is None)
    for _ in range(2):
        with bg.no_grad():
            assert not double().requires_grad
        add()
        for result in (double() + w, total):
            with pytest.raises(bg.Error, match="through the call of a jitted function"):
                bg.sum(result).backward()
    hidden = w * 3
    for function in (lambda x: bg.sum(x).backward(), lambda _: bg.sum(hidden).backward()):
        with pytest.raises(bg.Error, match="made outside"):
            bg.jit(function)(hidden)
    with pytest.raises(ValueError, match="one way only"):
        bg.jit(lambda x: bg.sum(x * w).backward())(w)
    optimizer = bg.optim.SGD([w])
    with pytest.raises(ValueError, match="one way only"):  # the optimizer would see no gradient, and skip it
        bg.jit(lambda x: (bg.sum(x).backward(), optimizer.step()))(w)
    assert w.grad is None


def test_an_argument_can_be_made_to_require_a_gradient():
    saliency = bg.jit(lambda x: bg.sum(x.requires_grad_() * x).backward())
    for value in (1.0, 2.0):
        x = bg.asarray([value], device="cpu")
        saliency(x)
        assert (x.requires_grad, x.grad.item()) == (True, 2 * value)


def test_state_in_place_is_right_when_it_is_read_elsewhere(engine):
    a, b, c = (bg.asarray(np.arange(4, dtype=np.float32) + n, device=engine) for n in range(3))
    host = [each.numpy() for each in (a, b, c)]

    def shuffle(a, b, c):
        a[...], b[...], c[...] = a + b, a * 2, c[::-1] + 1
        return b + 0

    function, kept = bg.jit(lambda: shuffle(a, b, c)), []
    for _ in range(3):
        kept.append((function(), a * 1, shuffle(*host), host[0].copy()))
    np.testing.assert_array_equal([a.numpy(), b.numpy(), c.numpy()], host)
    for result, lazy, *expected in kept:
        np.testing.assert_array_equal([result.numpy(), lazy.numpy()], expected)


def test_a_lambda_that_branches_is_refused_inside_and_free_outside(leaf):
    w, traces = leaf(0), []
    optimizer = bg.optim.SGD([w], lr=1)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda epoch: min(epoch + 1, 3))
    with pytest.raises(bg.Error, match="step outside"):
        bg.jit(schedule.step)()
    step = bg.jit(lambda: (traces.append(1), optimizer.zero_grad(), w.backward(), optimizer.step()))
    for _ in range(4):
        step()
        schedule.step()
    assert (w.item(), len(traces)) == (-9, 1)


def test_eager_steps_compile_nothing_new_and_leave_nothing_lazy(count, leaf):
    run, w = Run(jitted=False), leaf([1, 2])

    def steps(numbers):
        for number in numbers:
            run.step()
            bg.sum(w * w * (number + 0.5)).backward()

    steps(range(6))
    programs = count(program.Program, "record")
    steps(range(6, 12))
    assert not programs
    assert {each._cell.value.op for each in run.model.buffers()} == {"buffer"}


@pytest.mark.parametrize("jitted", [False, True])
def test_a_resumed_run_continues_bit_for_bit(tmp_path, jitted):
    run = Run(jitted=jitted)
    run.losses(3)
    bg.save(run.state(), tmp_path / "run.safetensors")
    expected = run.losses(4)
    resumed = Run(jitted=jitted)
    resumed.restore(bg.load(tmp_path / "run.safetensors", "cpu"))
    assert resumed.losses(4) == expected
    assert resumed.weights().tobytes() == run.weights().tobytes()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda w: bg.optim.SGD(w), TypeError, "list"),
        (lambda w: bg.optim.SGD([]), ValueError, "empty"),
        (lambda w: bg.optim.SGD([w, w]), ValueError, "twice"),
        (lambda w: bg.optim.SGD([w * 2]), ValueError, "leaves"),
        (lambda w: bg.optim.SGD([w], lr=-1), ValueError, "lr"),
        (lambda w: bg.optim.SGD([w], nesterov=True), ValueError, "momentum"),
        (lambda w: bg.optim.Adam([w], betas=(0.9, 1)), ValueError, "betas"),
        (lambda w: bg.optim.Adam([w], fused=True), TypeError, "fused"),
        (lambda w: bg.optim.Adam([w]).load_state_dict(bg.optim.SGD([w]).state_dict()), ValueError, "betas"),
        (lambda w: lr_scheduler.StepLR(bg.optim.SGD([w]), 0), ValueError, "step_size"),
        (lambda w: lr_scheduler.OneCycleLR(bg.optim.SGD([w]), [1, 2], 9), ValueError, "1 groups"),
    ],
)
def test_mistakes_with_optimizers_are_named(leaf, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(leaf([1, 2]))


@pytest.mark.parametrize(
    "dress",
    [bg.no_grad, bg.jit, functools.partial, lambda helper: lambda x: helper(x), lambda f: bg.no_grad(lambda x: f(x))],
)
def test_a_new_model_is_noticed_through_decorators_and_helpers(dress):
    x, model = bg.ones(2, device="cpu"), nn.Identity()
    evaluate = bg.jit(dress(lambda x: model(x)))
    assert [evaluate(x).numpy()[0] for _ in range(2)] == [1, 1]
    model = nn.Dropout(1.0)
    assert evaluate(x).numpy()[0] == 0


def test_an_average_beside_a_jitted_step_keeps_no_old_weights(leaf):
    w, average = leaf([0, 0]), bg.zeros(2, device="cpu")
    optimizer = bg.optim.SGD([w], lr=1)
    step = bg.jit(lambda: (optimizer.zero_grad(), bg.sum(w).backward(), optimizer.step()))
    addresses = set()
    for _ in range(4):
        step()
        addresses.add(w._cell.leaf().arg.buffer.address)
        average += (w.detach() - average) / 2
    assert len(addresses) == 1
    assert average.numpy().tolist() == [-3.0625] * 2


def test_a_deep_copy_of_a_run_trains_by_itself(leaf):
    w = leaf(0)
    optimizer = bg.optim.SGD([w], lr=1, momentum=0.5)
    parts = w, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step(w, optimizer, schedule):
        bg.jit(lambda: (optimizer.zero_grad(), w.backward(), optimizer.step(), schedule.step()))()

    step(*parts)
    twin = copy.deepcopy(parts)
    step(*twin)
    assert (w.item(), twin[0].item(), parts[2].get_last_lr(), twin[2].get_last_lr()) == (-1, -1.75, [0.5], [0.25])


def test_any_rebound_variable_is_noticed(leaf):
    x, traces = leaf(2), []
    function = bg.jit(lambda: traces.append(1) or bg.astype(loss(x) * weights[0], dtype))
    found = []
    for loss, weights, dtype in [  # noqa: B007
        (bg.negative, [1], bg.float32),
        (bg.negative, [1], bg.float32),
        (bg.square, [1], bg.float32),
        (bg.square, (x,), bg.float32),
        (bg.square, (x / 8,), bg.float32),
        (bg.square, [0.1], bg.int32),
    ]:
        found.append(function().item())
    assert (found, len(traces)) == ([-2, -2, 4, 8, 1, 0], 5)


def test_threads_with_their_own_steps_lose_no_update_and_repeat_no_draw():
    total, generator, count = bg.asarray(0, device="cpu"), bg.random.Generator(0), 500

    def work(_):
        step = bg.jit(lambda: (total.__iadd__(1), generator.uniform(dtype=bg.float64, device="cpu"))[1])
        return [step() for _ in range(count)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            draws = {draw.item() for own in pool.map(work, range(2)) for draw in own}
    finally:
        sys.setswitchinterval(interval)
    assert total.item() == len(draws) == 2 * count
