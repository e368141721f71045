import copy

import numpy as np
import pytest

import baregpu as bg
from baregpu import nn
from tests.nn.reference import assert_close, floats


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", bg.zeros((), dtype=bg.int64, device="cpu"))
        self.register_buffer("scratch", bg.zeros(2, device="cpu"), persistent=False)
        self.scale = nn.Parameter(bg.ones(1, device="cpu"))
        self.embed = nn.Embedding(3, 2, device="cpu")
        self.heads = nn.ModuleDict({"out": nn.Linear(2, 3, bias=False, device="cpu"), "act": nn.LeakyReLU(0.5)})
        self.heads["out"].weight = self.embed.weight


def test_shared_parameters_come_once_but_are_saved_under_each_name():
    model = Tied()
    assert [name for name, _ in model.named_parameters()] == ["scale", "embed.weight"]
    assert [name for name, _ in model.named_buffers()] == ["steps", "scratch"]
    assert list(model.state_dict()) == ["scale", "steps", "embed.weight", "heads.out.weight"]
    twin = copy.deepcopy(model)
    assert twin.embed.weight is twin.get_submodule("heads.out").weight is not model.embed.weight
    assert isinstance(twin.scale, nn.Parameter) and twin.scale.requires_grad


def test_repr():
    assert repr(Tied()).splitlines() == [
        "Tied(",
        "  (embed): Embedding(3, 2)",
        "  (heads): ModuleDict(",
        "    (out): Linear(in_features=2, out_features=3, bias=False)",
        "    (act): LeakyReLU(negative_slope=0.5)",
        "  )",
        ")",
    ]
    assert repr(nn.Conv1d(2, 4, 3, padding=1)) == "Conv1d(2, 4, kernel_size=(3,), stride=(1,), padding=(1,))"


def test_a_state_dict_that_does_not_fit_changes_nothing():
    model = Tied()
    state = model.state_dict() | {"scale": np.array([5.0])}
    for wrong, text in (
        ({"scale": state["scale"]}, "lacks 'steps', 'embed.weight'"),
        (state | {"extra": state["steps"]}, "unexpected 'extra'"),
        (state | {"embed.weight": floats(2, 3)}, r"'embed.weight' has shape \(2, 3\), not \(3, 2\)"),
    ):
        with pytest.raises(ValueError, match=text):
            model.load_state_dict(wrong)
        assert model.scale.item() == 1
    before = model.state_dict()
    keys = model.load_state_dict({"scale": state["scale"], "extra": 1}, strict=False)
    assert (keys.missing_keys[0], keys.unexpected_keys) == ("steps", ["extra"])
    assert (model.scale.item(), model.scale.dtype, before["scale"].item()) == (5, bg.float32, 1)


def test_to_keeps_the_parameters_and_their_gradients(engine):
    model = Tied()
    scale = model.scale
    (scale * 3).backward()
    assert model.to(engine, bg.float16) is model and model.scale is scale and scale.requires_grad
    assert (scale.device, scale.dtype, scale.grad.dtype, scale.grad.item()) == (engine, bg.float16, bg.float16, 3)
    assert (model.steps.device, model.steps.dtype) == (engine, bg.int64)
    model.zero_grad(set_to_none=False)
    assert scale.grad.item() == 0
    model.requires_grad_(False).zero_grad()
    assert scale.grad is None and not scale.requires_grad


def test_containers():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Identity()
    series = nn.Sequential(a, b).insert(1, c)
    assert (list(series), series[-1], list(series[1:].append(a))) == ([a, c, b], b, [c, b, a])
    modules = nn.ModuleList(series)
    del modules[0]
    assert dict(modules.named_children()) == {"0": c, "1": b}
    visited = []
    series.apply(visited.append)
    assert visited == [a, c, b, series]
    with pytest.raises(IndexError):
        modules[2]


def test_mistakes_are_named():
    class Hasty(nn.Module):
        def __init__(self):
            self.layer = nn.ReLU()

    model = Tied()
    for error, text, call in (
        (AttributeError, "__init__", Hasty),
        (TypeError, "must be a Parameter", lambda: setattr(model, "scale", model.scale * 2)),
        (KeyError, "already exists", lambda: model.register_buffer("scale", None)),
        (NotImplementedError, "Tied has no forward", model),
        (TypeError, "expected a Module", lambda: nn.Sequential(nn.ReLU)),
        (TypeError, "max_norm", lambda: nn.Embedding(2, 2, max_norm=1)),
        (TypeError, "MSELoss.*reduce", lambda: nn.MSELoss(reduce=False)),
        (ValueError, "groups", lambda: nn.Conv2d(3, 4, 1, groups=2)),
        (ValueError, "4 axes", lambda: nn.BatchNorm2d(3)(bg.ones((2, 3)))),
    ):
        with pytest.raises(error, match=text):
            call()


def test_jit_notices_changes_at_any_depth():
    inner, recordings = nn.Sequential(nn.Dropout(1.0), nn.Identity()), []
    model, x = nn.Sequential(nn.Sequential(inner)), -bg.ones(1, device="cpu")
    run = bg.jit(lambda x: recordings.append(1) or model(x))
    for _ in range(2):
        assert run(x).item() == 0
        inner[0].training = False
        assert run(x).item() == -1
        model.train()
    assert len(recordings) == 2
    model.eval()
    inner[1] = nn.LeakyReLU(2)
    assert run(x).item() == -2
    inner.append(nn.LeakyReLU(3))
    assert run(x).item() == -6


def test_jit_sees_loaded_weights_and_fresh_dropout():
    model, x = nn.Sequential(nn.Linear(1, 64, device="cpu"), nn.Dropout()), bg.ones(1, device="cpu")
    run = bg.jit(model)
    run(x)
    model.load_state_dict({"0.weight": np.ones((64, 1)), "0.bias": np.ones(64)})
    first, second = run(x).numpy(), run(x).numpy()
    assert set(first) == set(second) == {0, 4} and (first != second).any()


def test_a_jitted_training_step_equals_the_eager_one(engine):
    bg.random.seed(0)
    layers = [nn.Conv2d(1, 4, 3, bias=False, device=engine), nn.BatchNorm2d(4, device=engine), nn.ReLU(inplace=True)]
    eager = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Upsample(1), nn.Flatten(), nn.Linear(4, 3, device=engine))
    recorded, criterion, calls = copy.deepcopy(eager), nn.CrossEntropyLoss(label_smoothing=0.1), []
    x, target = bg.asarray(floats(6, 1, 6, 6), device=engine), bg.asarray([0, 1, 2] * 2, device=engine)

    def step(model):
        calls.append(model)
        model.zero_grad()
        loss = criterion(model(x), target)
        loss.backward()
        with bg.no_grad():
            for parameter in model.parameters():
                parameter -= 0.2 * parameter.grad
        return loss.detach()

    jitted = bg.jit(step)
    losses = np.array([(step(eager).item(), jitted(recorded).item()) for _ in range(5)])
    np.testing.assert_allclose(losses[:, 0], losses[:, 1], rtol=1e-4)
    assert losses[-1, 0] < losses[0, 0] and calls.count(recorded) == 1
    assert recorded[1].num_batches_tracked.item() == 5
    assert_close(recorded[1].running_var, eager[1].running_var.numpy())
