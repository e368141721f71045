"""PyTorch is the reference for values, gradients, signatures and state-dict keys. Arguments are seeded and random."""

import inspect
import math

import numpy as np
import pytest
import torch

import baregpu as bg

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REDUCTIONS = ["none", "mean", "sum"]


class Dice:
    def __init__(self, *seed):
        self.random = np.random.default_rng([byte for part in seed for byte in str(part).encode()])

    def floats(self, *shape):
        return self.random.normal(size=shape)

    def chances(self, *shape):
        return self.random.uniform(size=shape)

    def ints(self, count, least, most):
        return tuple(self.random.integers(least, most + 1, count).tolist())

    def int(self, least, most):
        return self.ints(1, least, most)[0]

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def flag(self):
        return self.pick(False, True)

    def image(self, count, channels, least, most):
        return self.floats(*self.pick((), (1,), (2,), (3,)), channels, *self.ints(count, least, most))


class Fixed:
    """An array that takes no gradient."""

    def __init__(self, array):
        self.array = array


def convert(values, make):
    def one(value):
        if isinstance(value, Fixed):
            return make(value.array.copy())
        if isinstance(value, np.ndarray):
            return make(value.copy()).requires_grad_(value.dtype.kind == "f")
        return value

    return {name: one(value) for name, value in values.items()}


def ours(array):
    return bg.asarray(array, device="cpu")


def assert_same(got, expected, tolerance=1e-9):
    expected = expected.detach().numpy()
    assert (got.shape, got.dtype.numpy) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(got.numpy(), expected, rtol=tolerance, atol=tolerance)


def compare(name, *args, **options):
    """False if both refuse the arguments."""
    values = dict(enumerate(args)) | options
    mine, theirs = convert(values, ours), convert(values, torch.from_numpy)

    def call(library, given):
        function = getattr(library.nn.functional, name)
        result = function(*(given[n] for n in range(len(args))), **{key: given[key] for key in options})
        return result if isinstance(result, tuple) else (result,)

    print(name, {key: getattr(value, "shape", value) for key, value in mine.items()})
    try:
        expected = call(torch, theirs)
    except (RuntimeError, ValueError):
        with pytest.raises(ValueError):
            call(bg, mine)
        return False
    got = call(bg, mine)
    leaves = [key for key, value in theirs.items() if getattr(value, "requires_grad", False)]
    if leaves:
        seed = np.asarray(np.random.default_rng(0).normal(size=expected[0].shape))
        expected[0].backward(torch.from_numpy(seed))
        got[0].backward(ours(seed))
    for a, b in zip(got, expected, strict=True):
        assert_same(a, b)
    for key in leaves:
        assert_same(mine[key].grad, theirs[key].grad)
    for key in (key for key, value in values.items() if isinstance(value, Fixed)):
        assert_same(mine[key], theirs[key])
    return True


def convolution(dice, count):
    groups, inputs, outputs = dice.pick(1, 1, 2, 3), dice.int(1, 4), dice.int(1, 5)
    padding = dice.pick(dice.ints(count, 0, 3), dice.int(0, 2), "same", "valid")
    stride = 1 if padding == "same" else dice.ints(count, 1, 3)
    x, weight = dice.image(count, groups * inputs, 2, 9), dice.floats(groups * outputs, inputs, *dice.ints(count, 1, 4))
    bias = dice.pick(None, dice.floats(groups * outputs))
    return compare(f"conv{count}d", x, weight, bias, stride, padding, dice.ints(count, 1, 2), groups)


def transposed_convolution(dice, count):
    groups, inputs, outputs = dice.pick(1, 1, 2), dice.int(1, 4), dice.int(1, 5)
    stride, dilation = dice.ints(count, 1, 3), dice.ints(count, 1, 3)
    extra = tuple(dice.int(0, max(pair) - 1) for pair in zip(stride, dilation, strict=True))
    x, weight = dice.image(count, groups * inputs, 3, 5), dice.floats(groups * inputs, outputs, *dice.ints(count, 1, 4))
    bias = dice.pick(None, dice.floats(groups * outputs))
    return compare(f"conv_transpose{count}d", x, weight, bias, stride, dice.ints(count, 0, 1), extra, groups, dilation)


def pool_arguments(dice, count):
    kernel = dice.ints(count, 1, 4)
    padding = tuple(dice.int(0, size // 2) for size in kernel)
    return dice.image(count, 2, 4, 8), kernel, dice.pick(kernel, dice.ints(count, 1, 3)), padding


def max_pool(dice, count):
    x, *sizes = pool_arguments(dice, count)
    options = {"ceil_mode": dice.flag(), "return_indices": dice.flag()}
    return compare(f"max_pool{count}d", x.round(), *sizes, dice.ints(count, 1, 2), **options)  # with many ties


def avg_pool(dice, count):
    options = {"divisor_override": dice.pick(None, None, 3)} if count > 1 else {}
    return compare(f"avg_pool{count}d", *pool_arguments(dice, count), dice.flag(), dice.flag(), **options)


def adaptive_avg_pool(dice, count):
    return compare(f"adaptive_avg_pool{count}d", dice.image(count, 2, 1, 8), dice.pick(1, dice.ints(count, 1, 5)))


def adaptive_max_pool(dice, count):
    x = dice.image(count, 2, 1, 8).round()
    return compare(f"adaptive_max_pool{count}d", x, dice.ints(count, 1, 5), return_indices=dice.flag())


def interpolate(dice, count):
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][count - 1]
    mode = dice.pick("nearest", "nearest-exact", "area", *smooth, *smooth)
    factors = tuple(dice.pick(0.5, 0.75, 1.25, 1.5, 2, 3) for _ in range(count))
    options = dice.pick(
        {"size": dice.ints(count, 1, 11)}, {"scale_factor": factors, "recompute_scale_factor": dice.flag()}
    )
    if mode in smooth:
        options |= dice.pick({"align_corners": True}, {"antialias": count == 2 and dice.flag()})
    return compare("interpolate", dice.floats(2, 2, *dice.ints(count, 4, 8)), mode=mode, **options)


def pad(dice, count):
    mode = dice.pick("constant", "reflect", "replicate", "circular")
    value = 1.5 if mode == "constant" else None
    return compare("pad", dice.image(count, 2, 4, 6), dice.ints(2 * count, -1, 3), mode, value)


def batch_norm(dice, count):
    running = Fixed(dice.floats(3)), Fixed(dice.chances(3) + 0.1)
    affine = dice.pick((None, None), (dice.floats(3), dice.floats(3)))
    return compare("batch_norm", dice.floats(4, 3, *dice.ints(count - 1, 1, 5)), *running, *affine, dice.flag(), 0.3)


def other_norms(dice, count):
    x = dice.floats(2, 6, *dice.ints(count - 1, 1, 5))
    shape = x.shape[-dice.int(1, count) :]
    compare("layer_norm", x, shape, dice.floats(*shape), dice.floats(*shape))
    compare("rms_norm", x, shape, dice.floats(*shape), dice.pick(None, 0.1))
    compare("group_norm", x, dice.pick(1, 2, 3), dice.floats(6), dice.floats(6))
    x[0] = 0
    return compare("normalize", x, dice.pick(1, 2, 3, math.inf), dice.int(1, count), 0.01)


def classification(dice, count):
    x = dice.floats(*[(5,), (6, 5), (3, 5, 4)][count - 1])
    target = np.asarray(dice.random.integers(0, 5, x.shape[:1] + x.shape[2:] if count > 1 else ()))
    options = {"weight": dice.pick(None, Fixed(dice.chances(5))), "reduction": dice.pick(*REDUCTIONS)}
    ignored, smoothing = dice.pick(-100, 2) if count > 1 else -100, dice.pick(0.0, 0.2)
    compare("nll_loss", x, target, ignore_index=ignored, **options)
    compare("cross_entropy", x, dice.chances(*x.shape), label_smoothing=smoothing, **options)
    return compare("cross_entropy", x, target, ignore_index=ignored, label_smoothing=smoothing, **options)


def attention(dice, count):
    heads, group, (rows, columns, width) = dice.int(1, 3), dice.pick(1, 1, 2), dice.ints(3, 2, 10)
    batch = [(), (2,), (2, 1)][count - 1]
    query = dice.floats(*batch, heads * group, rows, width)
    key, value = dice.floats(*batch, heads, columns, width), dice.floats(*batch, heads, columns, 3)
    visible = dice.chances(rows, columns) < 0.6
    visible[0] = False
    added = np.where(visible, dice.floats(heads * group, rows, columns), -math.inf)
    options = dice.pick({}, {"is_causal": True}, {"attn_mask": visible}, {"attn_mask": added})
    options |= {"scale": dice.pick(None, 0.7), "enable_gqa": group > 1}
    return compare("scaled_dot_product_attention", query, key, value, **options)


FAMILIES = {
    convolution: 3, transposed_convolution: 2, max_pool: 2, avg_pool: 2, adaptive_avg_pool: 1, adaptive_max_pool: 1,
    interpolate: 3, pad: 2, batch_norm: 1, other_norms: 1, classification: 1, attention: 2,
}  # fmt: skip
"""And the cases of each, for each number of axes."""


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_random_arguments(family, count):
    dice = Dice(family.__name__, count)
    for _ in range(FAMILIES[family]):
        assert any(family(dice, count) for _ in range(20))


ACTIVATIONS = {
    "relu": (), "relu6": (), "leaky_relu": (0.2,), "elu": (0.7,), "celu": (0.5,), "selu": (), "gelu": (), "silu": (),
    "sigmoid": (), "logsigmoid": (), "tanh": (), "softplus": (2, 5), "hardswish": (), "hardsigmoid": (), "mish": (),
    "hardtanh": (-3, 1), "softsign": (), "tanhshrink": (), "hardshrink": (), "softshrink": (), "threshold": (1, 7),
    "glu": (), "softmax": (1,), "log_softmax": (0,), "softmin": (), "prelu": (np.linspace(-1, 1, 8),),
}  # fmt: skip


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_at_their_kinks_and_far_out(name):
    x = np.concatenate([[0, 0.5, -0.5, 1, -1, 3, -3, 6, 30, -30, 800, -800], Dice(name).floats(20) * 3]).reshape(4, 8)
    if name == "hardsigmoid":
        x = Fixed(x)  # PyTorch's slope is the float32 nearest to a sixth
    assert compare(name, x, *ACTIVATIONS[name])
    assert name != "gelu" or compare(name, x, approximate="tanh")


@pytest.mark.parametrize(
    "name", ["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy", "kl_div"]
)
def test_elementwise_losses(name):
    dice = Dice(name)
    x, target = dice.chances(3, 4), dice.chances(3, 4)
    x[0], target[0] = [0, 1, 0, 1], [0, 1, 1, 0]
    options = {
        "mse_loss": [{}, {"weight": Fixed(dice.chances(3, 4))}],
        "l1_loss": [{}, {"weight": Fixed(dice.chances(3, 4))}],
        "smooth_l1_loss": [{"beta": 0.3}, {"beta": 0.0}],
        "huber_loss": [{"delta": 0.3}, {"weight": Fixed(dice.chances(3, 4))}],
        "binary_cross_entropy": [{}, {"weight": Fixed(dice.chances(4))}],
        "kl_div": [{"reduction": "batchmean"}, {"log_target": True}],
    }
    if name == "binary_cross_entropy":
        x[0, 2:] = 1e-3  # PyTorch's clamp on the slope at 0 and 1 is a float32
    for each in options[name]:
        assert compare(name, x, Fixed(target), **{"reduction": dice.pick(*REDUCTIONS)} | each)


def test_the_remaining_functions():
    dice = Dice()
    weights = {"weight": Fixed(dice.chances(4)), "pos_weight": Fixed(dice.chances(4) * 3)}
    logits = np.concatenate([dice.floats(2, 4), [[0, 800, -800, 40]]])
    assert compare("binary_cross_entropy_with_logits", logits, dice.chances(3, 4), **weights)
    assert compare("embedding", np.array([[1, 4, 1], [3, 0, 3]]), dice.floats(5, 3), -2)
    assert compare("linear", dice.floats(2, 3, 4), dice.floats(5, 4), dice.floats(5))
    assert compare("interpolate", dice.floats(1, 2, 5, 12), scale_factor=1.125, mode="bilinear")
    assert compare("one_hot", np.array([[1, 4], [0, 2]]))


def network(nn):
    shared = nn.Linear(6, 6)
    return nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), padding="same", padding_mode="reflect"),
        nn.BatchNorm2d(4, momentum=None),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2, None, 0, 1, False, True),
        nn.ConvTranspose2d(4, 4, 3, stride=2, groups=2, bias=False),
        nn.GroupNorm(2, 4),
        nn.PReLU(4),
        nn.AdaptiveAvgPool2d((None, 2)),
        nn.Flatten(),
        nn.Sequential(nn.Linear(56, 6), nn.LayerNorm(6, bias=False), shared, nn.RMSNorm(6), shared),
    )


def test_a_network_has_the_same_keys_and_trains_alike():
    torch.manual_seed(0)
    theirs, mine = network(torch.nn).double(), network(bg.nn).to("cpu", bg.float64)
    assert list(mine.state_dict()) == list(theirs.state_dict())
    for walk in ("named_parameters", "named_buffers", "named_modules", "named_children"):
        assert list(dict(getattr(mine, walk)())) == list(dict(getattr(theirs, walk)()))
    mine.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    dice = Dice()
    for training in (True, True, False):
        x = dice.floats(3, 2, 5, 6)
        got, expected = mine.train(training)(ours(x)), theirs.train(training)(torch.from_numpy(x))
        assert_same(got, expected)
        if training:
            bg.sum(got * got).backward()
            torch.sum(expected * expected).backward()
    for got, expected in zip(mine.parameters(), theirs.parameters(), strict=True):
        assert_same(got.grad, expected.grad)
    for got, expected in zip(mine.buffers(), theirs.buffers(), strict=True):
        assert_same(got, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.Linear(300, 2000).bias,
        lambda nn: nn.Conv2d(32, 64, 3, groups=2).weight,
        lambda nn: nn.ConvTranspose1d(64, 20, 5).weight,
        lambda nn: nn.Embedding(4, 2000, padding_idx=1).weight,
        lambda nn: nn.init.kaiming_normal_(nn.Linear(50, 200).weight, 0.5, "fan_out"),
        lambda nn: nn.init.kaiming_uniform_(nn.Linear(50, 200).weight, nonlinearity="tanh"),
        lambda nn: nn.init.xavier_normal_(nn.Linear(50, 200).weight, 2),
        lambda nn: nn.init.xavier_uniform_(nn.Linear(50, 200).weight),
        lambda nn: nn.init.trunc_normal_(nn.Linear(50, 200).weight, 1, 2, -1, 6),
    ],
)
def test_initial_weights_have_the_same_distribution(make):
    torch.manual_seed(0)
    bg.random.seed(0)
    got, expected = make(bg.nn).numpy(), make(torch.nn).detach().numpy()
    levels = [0.05, 0.2, 0.5, 0.8, 0.95]
    np.testing.assert_allclose(np.quantile(got, levels), np.quantile(expected, levels), atol=0.15 * expected.std())


def assert_same_arguments(got, expected):
    """Ours may lack some. Those that we take by position stand where PyTorch has them."""
    for place, (name, parameter) in enumerate(got.items()):
        if name in expected:
            assert parameter.default == expected[name].default, name
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and place < len(expected):
            assert list(expected)[place] == name


def test_names_order_and_defaults_of_arguments():
    for name in bg.nn.functional.__all__:
        function = getattr(torch.nn.functional, name)
        if inspect.isfunction(function) and "args" not in (expected := inspect.signature(function).parameters):
            assert_same_arguments(inspect.signature(getattr(bg.nn.functional, name)).parameters, expected)
    for name in bg.nn.init.__all__:
        got, expected = (inspect.signature(getattr(library.nn.init, name)).parameters for library in (bg, torch))
        assert_same_arguments(got, expected)
    for name in set(bg.nn.__all__) - {"Parameter", "functional", "init", "utils"}:
        got, expected = (inspect.signature(getattr(library.nn, name)).parameters for library in (bg, torch))
        if "args" in got and hasattr(layer := getattr(bg.nn, name), "_options"):
            got = layer._options.parameters
        if "args" not in expected:
            assert_same_arguments(got, expected)
