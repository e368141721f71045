"""Layers in plain NumPy, one tap at a time, and what the tests of them share."""

import itertools
from pathlib import Path

import numpy as np

RECORDED_LOGITS = Path(__file__).with_name("resnet_logits.json")
"""PyTorch's for `synthetic_image`, every RECORDED_STEP classes. tests/outside/test_resnet.py checks them."""
RECORDED_STEP = 25


def synthetic_image():
    colour, row, column = np.ogrid[:3, :224, :224]
    return (np.sin(row * (colour + 1) / 9) + np.cos(row * column / 700 + colour))[None].astype(np.float32)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def taps(shape, kernel, stride, dilation):
    """Each place in the kernel, and the key of the elements that it meets in an array of `shape`."""
    for place in itertools.product(*map(range, kernel)):
        ends = [size - (k - 1 - at) * dilation for size, k, at in zip(shape[2:], kernel, place, strict=True)]
        yield (..., *place), (..., *(slice(at * dilation, end, stride) for at, end in zip(place, ends, strict=True)))


def padded(x, padding, value=0):
    return np.pad(x.astype(np.float64), [(0, 0)] * 2 + [(padding, padding)] * (x.ndim - 2), constant_values=value)


def convolution(x, weight, stride=1, padding=0, dilation=1, groups=1):
    """The result, and a function from its gradient to those of `x` and `weight`."""
    wide = padded(x, padding)
    own = np.kron(np.eye(groups), np.ones((len(weight) // groups, weight.shape[1])))
    places = list(taps(wide.shape, weight.shape[2:], stride, dilation))
    dense = [np.tile(weight[place], groups) * own for place, _ in places]
    result = sum(np.einsum("oc,nc...->no...", w, wide[key]) for w, (_, key) in zip(dense, places, strict=True))

    def gradients(seed):
        of_x, of_weight, summed = np.zeros(wide.shape), np.zeros(weight.shape), [0, *range(2, x.ndim)]
        for w, (place, key) in zip(dense, places, strict=True):
            of_x[key] += np.einsum("oc,no...->nc...", w, seed)
            of_weight[place] = sum(np.split(np.tensordot(seed, wide[key], (summed, summed)) * own, groups, axis=1))
        return of_x[..., *(slice(padding, padding + size) for size in x.shape[2:])], of_weight

    return result, gradients


def windows(x, size, stride, padding, value):
    wide = padded(x, padding, value)
    return np.stack([wide[key] for _, key in taps(wide.shape, [size] * (x.ndim - 2), stride, 1)])


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def attention(query, key, value, visible=True):
    key, value = (np.repeat(side, query.shape[-3] // side.shape[-3], axis=-3) for side in (key, value))
    weights = np.exp(query.astype(np.float64) @ key.mT / query.shape[-1] ** 0.5) * visible
    return weights @ value / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def standardized(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def assert_close(tensor, expected, tolerance=1e-4):
    assert tensor.shape == np.shape(expected)
    np.testing.assert_allclose(tensor.numpy().astype(np.float64), expected, rtol=tolerance, atol=tolerance)
