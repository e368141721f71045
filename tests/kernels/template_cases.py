"""A small computation for each template, and the kernel that it runs. Tuning files of these are kept as data."""

import numpy as np
import pytest

import baregpu as bg
from baregpu.nn.functional import conv2d, scaled_dot_product_attention, softmax
from tests.kernels.harness import scheduled


@bg.kernel
def blocks(a, b, c):
    top = bg.kernel.program_id(0) * 32

    def step(k, total):
        return total + bg.kernel.dot(a[top : top + 32, k : k + 16], b[k : k + 16, 0:32])

    c[top : top + 32, 0:32] = bg.maximum(bg.kernel.loop(0, a.shape[1], step, bg.zeros((32, 32)), step=16), 0)


def users_product(a, b):
    return blocks(a, b, grid=2, outputs=bg.kernel.Output((a.shape[0], b.shape[1]), a.dtype))


def attention(*sides):
    return scaled_dot_product_attention(*sides, is_causal=sides[0].shape[2] > 1)


def attention_gradients(*sides):
    *sides, seed = sides
    return bg.autograd.grad(attention(*(each.requires_grad_() for each in sides)), sides, seed)


HEADS, DECODE = (1, 2, 70, 32), [(1, 2, 1, 32), (1, 2, 300, 32), (1, 2, 300, 32)]
CASES = {
    "CustomSchedule": ("cpu amd:0 nv:0 nv:1", users_product, "float16", [(50, 40), (40, 27)]),
    "LoopSchedule": ("cpu amd:0 nv:0 nv:1", lambda x: bg.sum(x, axis=1), "float32", [(37, 500)]),
    "RowSchedule": ("cpu amd:0 nv:0 nv:1", lambda x: softmax(x, -1), "float32", [(37, 500)]),
    "CpuDecodeSchedule": ("cpu", attention, "float32", DECODE),
    "CpuAttentionSchedule": ("cpu", attention, "float32", [HEADS] * 3),
    "CpuAttentionBackwardSchedule": ("cpu", attention_gradients, "float32", [HEADS] * 4),
    "CpuDepthwiseSchedule": ("cpu", lambda x, w: conv2d(x, w, groups=3), "float32", [(1, 3, 21, 37), (3, 1, 3, 3)]),
    "CpuMatmulSchedule": ("cpu", bg.matmul, "float32", [(70, 90), (90, 130)]),
    "DecodeSchedule": ("amd:0 nv:0 nv:1", attention, "float16", DECODE),
    "FlashSchedule": ("amd:0 nv:0 nv:1", attention, "float16", [HEADS] * 3),
    "FlashBackwardSchedule": ("amd:0 nv:0 nv:1", attention_gradients, "float16", [HEADS] * 4),
    "MatmulSchedule": ("amd:0 nv:1", bg.matmul, "float16", [(70, 88), (88, 136)]),
    "TextureMatmulSchedule": ("qcom:0", bg.matmul, "float32", [(70, 64), (64, 128)]),
    "WgmmaSchedule": ("nv:0", bg.matmul, "float16", [(70, 88), (88, 136)]),
}
"""By template: the devices on which it is the default, a function, and the dtype and shapes of its arguments."""


def compute(case, device):
    _, function, dtype, shapes = case
    random = np.random.default_rng(0)
    results = function(*(bg.asarray(random.standard_normal(shape).astype(dtype), device=device) for shape in shapes))
    results = [results] if isinstance(results, bg.Tensor) else results
    bg.eval(*results)
    return [each.numpy() for each in results]


class Found(Exception):
    pass


def kernel_of(template, case, device):
    """The fused kernel that this template serves in `case`, and its default schedule. It is not compiled."""

    def stop_there(default, fused, chip):
        if type(default).__name__ == template:
            raise Found(fused, default)

    with scheduled(stop_there), pytest.raises(Found) as found:
        compute(case, device)
    return found.value.args
