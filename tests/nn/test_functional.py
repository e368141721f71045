import math
import re

import numpy as np
import pytest

import baregpu as bg
from baregpu.tensor import program
from tests.nn import reference
from tests.nn.reference import assert_close, floats

F = bg.nn.functional


def on(device, *arrays):
    return [bg.asarray(array, device=device) for array in arrays]


def leaves(device, *arrays):
    return [tensor.requires_grad_() for tensor in on(device, *arrays)]


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((4, 12, 17), (10, 12, 3), (3, 2, 2, 1)),
        ((4, 24, 13, 12), (20, 12, 3, 3), (1, 1, 1, 2)),
        ((1, 3, 4, 5, 6), (3, 1, 2, 3, 1), (2, 0, 1, 3)),
    ],
)
def test_convolution_and_its_gradients(engine, image, kernel, options):
    expected, gradients = reference.convolution(floats(*image), floats(*kernel), *options)
    x, weight = leaves(engine, floats(*image), floats(*kernel))
    result = getattr(F, f"conv{len(image) - 2}d")(x, weight, None, *options)
    result.backward(*on(engine, floats(*expected.shape, seed=1)))
    of_x, of_weight = gradients(floats(*expected.shape, seed=1))
    assert_close(result, expected)
    assert_close(x.grad, of_x)
    assert_close(weight.grad, of_weight)


def test_transposed_convolution(engine):
    values, weight = floats(2, 6, 4, 5), floats(6, 2, 3, 3)
    expected = reference.convolution(floats(2, 4, 8, 10), weight, 2, 1, 1, 2)[1](values)[0]
    assert_close(F.conv_transpose2d(*on(engine, values[0], weight), None, 2, 1, 1, 2), expected[0])


def test_convolution_stores_no_windows(monkeypatch):
    plans, make_plan = [], program.make_plan
    monkeypatch.setattr(program, "make_plan", lambda *a, **k: plans.append(make_plan(*a, **k)) or plans[-1])
    x, weight = leaves("cpu", floats(2, 16, 48, 48), floats(16, 16, 5, 5))
    bg.sum(F.conv2d(x, weight, padding=2) ** 2).backward()
    bg.eval(x.grad, weight.grad)
    assert max(size for plan in plans for size in plan.sizes) < 1.25 * x.size * 4


def test_convolution_has_a_second_derivative():
    x, weight = leaves("cpu", floats(1, 2, 5), floats(3, 2, 2))
    (slope,) = bg.autograd.grad(bg.sum(F.conv1d(x, weight, stride=2)), x, create_graph=True)
    bg.sum(slope).backward()
    assert_close(weight.grad, np.full(weight.shape, 2))  # each tap is used at two places


def test_a_symbolic_batch():
    x, weight = floats(4, 2, 6, 6), floats(3, 2, 3, 3)
    images, kernel = on("cpu", x) + leaves("cpu", weight)

    @bg.jit
    def step(count):
        result = F.conv2d(images[:count], kernel)
        return bg.sum(F.max_pool2d(result, 2)), *bg.autograd.grad(bg.sum(result), kernel)

    for count in (3, 1):
        expected, gradients = reference.convolution(x[:count], weight)
        total, slope = step(bg.symbol(count, max=4))
        assert_close(total, reference.windows(expected, 2, 2, 0, 0).max(0).sum())
        assert_close(slope, gradients(np.ones(expected.shape))[1])


def test_pooling(engine):
    x = floats(2, 3, 7, 9) - 2
    (tensor,) = on(engine, x)
    assert_close(F.max_pool2d(tensor, 3, 2, 1), reference.windows(x, 3, 2, 1, -np.inf).max(0))
    inside = np.nanmean(reference.windows(x, 3, 2, 1, np.nan), axis=0)
    assert_close(F.avg_pool2d(tensor, 3, 2, 1, count_include_pad=False), inside)
    halves = np.stack([x[..., :5].mean(-1), x[..., 4:].mean(-1)], axis=-1)
    assert_close(F.adaptive_avg_pool2d(tensor, (None, 2)), halves)


def test_only_the_first_maximum_gets_the_gradient(engine):
    (x,) = leaves(engine, np.array([[-np.inf, -np.inf, 5, 5, 1, 5]], np.float32))
    values, indices = F.max_pool1d(x, 3, 2, 1, return_indices=True)
    values[:, 1:].backward(*on(engine, np.array([[1, 10]], np.float32)))
    assert indices.numpy().tolist() == [[0, 2, 3]]
    assert x.grad.numpy().tolist() == [[0, 0, 1, 10, 0, 0]]


def test_normalisation(engine):
    x, scale, shift = floats(3, 4, 5) * 2 + 7, floats(4), floats(4, seed=1)
    tensor, weight, bias, mean, variance = on(engine, x, scale, shift, np.zeros(4, "f"), np.ones(4, "f"))
    trained = F.batch_norm(tensor, mean, variance, weight, bias, training=True)
    assert_close(trained, reference.standardized(x, (0, 2)) * scale[:, None] + shift[:, None])
    assert_close(mean, 0.1 * x.mean((0, 2)))
    assert_close(variance, 0.9 + 0.1 * x.var((0, 2), ddof=1))
    assert_close(F.group_norm(tensor, 2), reference.standardized(x.reshape(3, 2, 10), 2).reshape(x.shape))
    assert_close(F.rms_norm(tensor, [5]), x / np.sqrt((x * x).mean(-1, keepdims=True)))


def test_activations_keep_finite_slopes_far_out(engine):
    x = np.array([-200, -3.5, -1, 0.25, 2, 7, 200])
    formulas = {
        F.relu6: lambda x: x.clip(0, 6),
        F.elu: lambda x: np.where(x > 0, x, np.expm1(x)),
        F.silu: lambda x: x / (1 + np.exp(-x)),
        F.gelu: lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
        F.mish: lambda x: x * np.tanh(np.logaddexp(x, 0)),
    }
    (rows,) = leaves(engine, np.tile(x.astype(np.float32), (len(formulas), 1)))
    result = bg.stack([function(row) for function, row in zip(formulas, rows, strict=True)])
    bg.sum(result).backward()
    assert_close(result, [formula(x) for formula in formulas.values()])
    assert_close(rows.grad, [(formula(x + 1e-6) - formula(x - 1e-6)) / 2e-6 for formula in formulas.values()])


def test_cross_entropy(engine):
    x, classes = floats(4, 5), np.array([3, -100, 0, 3])
    x[0, 1] = -np.inf
    logits, target = leaves(engine, x) + on(engine, classes)
    loss = F.cross_entropy(logits, target)
    loss.backward()
    chances, chosen = reference.softmax(x), classes[:, None] == np.arange(5)
    assert_close(loss, -np.log(chances[chosen]).mean())
    assert_close(logits.grad, (chances - chosen) * (classes >= 0)[:, None] / 3)


def test_a_target_that_is_no_class_gives_nan():
    losses = F.cross_entropy(*on("cpu", floats(3, 5), np.array([5, -1, 4])), reduction="none")
    assert np.isnan(losses.numpy()).tolist() == [True, True, False]


def test_interpolation_and_padding(engine):
    x = floats(1, 2, 5)
    (tensor,) = on(engine, x)
    line = [[np.interp(np.linspace(0, 4, 8), range(5), row) for row in x[0]]]
    assert_close(F.interpolate(tensor, 8, mode="linear", align_corners=True), line)
    assert_close(F.interpolate(tensor, scale_factor=2), x.repeat(2, -1))
    assert_close(F.pad(tensor, (2, -1), "reflect"), x[..., [2, 1, 0, 1, 2, 3]])


def test_attention_with_a_row_that_sees_nothing(engine):
    arrays = floats(2, 4, 9, 12), floats(2, 2, 11, 12), floats(2, 2, 11, 10)
    visible = (floats(9, 11) > 0) & (np.arange(9) > 0)[:, None]
    sides = leaves(engine, *arrays)
    result = F.scaled_dot_product_attention(*sides, *on(engine, visible), enable_gqa=True)
    assert_close(result, reference.attention(*arrays, visible))
    bg.sum(result).backward()
    for number, side in enumerate(sides):
        step = floats(*side.shape, seed=2).astype(np.float64) * 1e-5
        moved = [[array + sign * step if array is arrays[number] else array for array in arrays] for sign in (1, -1)]
        ahead, behind = (reference.attention(*each, visible).sum() for each in moved)
        assert (side.grad.numpy() * step).sum() == pytest.approx((ahead - behind) / 2, rel=1e-3)


def test_attention_over_symbolic_lengths(engine):
    query, cache, recordings = floats(4, 6, 8), floats(2, 2, 16, 8), []
    queries, sides = on(engine, query, cache)

    @bg.jit
    def attend(rows, length):
        recordings.append(1)
        result = bg.zeros(query.shape, device=engine)
        keys, values = sides[:, :, :length]
        result[:, :rows] = F.scaled_dot_product_attention(
            queries[:, :rows], keys, values, None, 0, True, enable_gqa=True
        )
        return result

    for rows, length in ((6, 16), (2, 3), (5, 0)):
        expected = reference.attention(query[:, :rows], *cache[:, :, :length], np.tri(rows, length))
        assert_close(attend(bg.symbol(rows, max=6), bg.symbol(length, max=16))[:, :rows], expected)
    assert len(recordings) == 1


def test_dropout(engine):
    bg.random.seed(1)
    (x,) = leaves(engine, np.ones((20, 50, 2, 2), np.float32))
    dropped = F.dropout(x, 0.75)
    bg.sum(dropped).backward()
    assert set(dropped.numpy().flat) == {0, 4} and abs(dropped.numpy().mean() - 1) < 0.1
    assert_close(x.grad, dropped.numpy())
    channels = F.dropout2d(x).numpy().sum((2, 3))
    assert set(channels.flat) == {0, 8} and abs(channels.mean() - 4) < 0.5
    assert F.dropout(x, training=False) is x and not F.dropout(x, 1).numpy().any()


def test_attention_drops_weights():
    bg.random.seed(1)
    zeros, identity = on("cpu", np.zeros((32, 4), np.float32), np.eye(32, dtype=np.float32))
    weights = F.scaled_dot_product_attention(zeros, zeros, identity, dropout_p=0.5).numpy()
    assert set(weights.flat) == {0, 1 / 16} and abs(weights.sum() - 32) < 4


def test_half_precision_is_summed_in_float32():
    x, weight = bg.ones((1, 4096, 1), dtype=bg.float16, device="cpu"), bg.ones((1, 4096, 1), device="cpu")
    result = F.conv1d(x, bg.astype(weight, bg.float16))
    assert (result.dtype, result.item()) == (bg.float16, 4096)
    assert F.avg_pool1d(x.mT * 60000, 4096).item() == 60000


def test_an_empty_batch():
    x, weight = leaves("cpu", floats(0, 2, 5, 5), floats(3, 2, 2, 2))
    result = F.log_softmax(F.max_pool2d(F.conv2d(x, weight, stride=2), 2), 1)
    bg.sum(result).backward()
    assert result.shape == (0, 3, 1, 1) and not weight.grad.numpy().any()


def z(*shape, dtype=None):
    return bg.zeros(shape, dtype=dtype, device="cpu")


MISTAKES = [
    (ValueError, "(1, 3, 8, 8) does not fit a weight of (4, 2, 3, 3)", lambda: F.conv2d(z(1, 3, 8, 8), z(4, 2, 3, 3))),
    (ValueError, "larger than (1, 2)", lambda: F.conv1d(z(1, 2), z(1, 1, 3))),
    (ValueError, "bias has shape (2,)", lambda: F.conv1d(z(1, 4), z(1, 1, 3), z(2))),
    (ValueError, "stride of 1", lambda: F.conv1d(z(1, 4), z(1, 1, 3), stride=2, padding="same")),
    (ValueError, "stride must be", lambda: F.conv1d(z(1, 4), z(1, 1, 3), stride=0)),
    (TypeError, "int32", lambda: F.conv1d(z(1, 4, dtype=bg.int32), z(1, 1, 3))),
    (TypeError, "expected a Tensor", lambda: F.conv1d(np.zeros((1, 4)), z(1, 1, 3))),
    (ValueError, "output_padding", lambda: F.conv_transpose1d(z(1, 4), z(1, 1, 3), output_padding=1)),
    (ValueError, "at most half", lambda: F.max_pool1d(z(1, 4), 2, padding=2)),
    (ValueError, "not (4, 4)", lambda: F.avg_pool2d(z(4, 4), 2)),
    (ValueError, "(2, 3) does not fit a weight of shape (3, 2)", lambda: F.linear(z(2, 3), z(3, 2))),
    (ValueError, "more than one value", lambda: F.batch_norm(z(1, 3), None, None, training=True)),
    (ValueError, "target has shape (4,)", lambda: F.mse_loss(z(4, 1), z(4))),
    (ValueError, "reduction must be", lambda: F.l1_loss(z(4), z(4), reduction="avg")),
    (TypeError, "size_average", lambda: F.l1_loss(z(4), z(4), size_average=False)),
    (TypeError, "must hold integers", lambda: F.cross_entropy(z(4, 3), z(4))),
    (ValueError, "target has shape (5,)", lambda: F.cross_entropy(z(4, 3), z(5, dtype=bg.int64))),
    (ValueError, "too wide", lambda: F.pad(z(1, 3), (3, 0), "reflect")),
    (ValueError, "'bilinear' needs", lambda: F.interpolate(z(1, 1, 3), 4, mode="bilinear")),
    (ValueError, "either size", lambda: F.interpolate(z(1, 1, 3), 4, 2)),
    (ValueError, "between 0 and 1", lambda: F.dropout(z(3), 1.5)),
    (ValueError, "enable_gqa", lambda: F.scaled_dot_product_attention(z(4, 2, 3), z(2, 2, 3), z(2, 2, 3))),
    (ValueError, "attn_mask of shape (3,)", lambda: F.scaled_dot_product_attention(z(2, 3), z(2, 3), z(2, 3), z(3))),
]


@pytest.mark.parametrize(("error", "text", "call"), MISTAKES, ids=[text for _, text, _ in MISTAKES])
def test_mistakes_are_named(error, text, call):
    with pytest.raises(error, match=re.escape(text)):
        call()
