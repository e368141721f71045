import itertools
import random

import numpy as np
import pytest

import baregpu as bg
from baregpu.compiler.graph import build
from baregpu.compiler.graph.memory import ALIGNMENT, Lifetime, pack
from baregpu.tensor.program import Program
from baregpu.tensor.tensor import derived, node_of


def tensors(*shapes, device="cpu"):
    rng = np.random.default_rng(0)
    return [bg.asarray(rng.integers(-3, 4, shape).astype(np.float32), device=device) for shape in shapes]


def plan_of(output, *inputs):
    return Program(output.device, list(map(node_of, inputs)), [node_of(output)]).plan


def gelu(x):
    return 0.5 * x * (1 + bg.tanh(0.79788456 * (x + 0.044715 * x**3)))


def test_an_epilogue_fuses_into_its_matmul():
    x, w, b = tensors((4, 8), (8, 8), 8)
    assert len(plan_of(gelu(x @ w.T + b), x, w, b).steps) == 1


def test_an_operand_that_a_matmul_rereads_is_computed_once():
    x, w = tensors((4, 8), (8, 8))
    assert len(plan_of(bg.exp(x) @ w, x, w).steps) == 2


def test_equal_layers_are_one_kernel_and_share_memory():
    x, *weights = tensors((4, 8), *[(8, 8)] * 12)
    y = x
    for w in weights:
        y = gelu(y @ w)
    plan = plan_of(y, x, *weights)
    assert len(plan.steps) == 12
    assert len({step.kernel for step in plan.steps}) == 1
    assert len(set(plan.offsets.values())) == 2


@pytest.mark.parametrize("seed", range(10))
def test_live_temporaries_never_overlap(seed):
    rng = random.Random(seed)
    births = [rng.randrange(30) for _ in range(60)]
    lives = {n: Lifetime(rng.randint(1, 3000), first, first + rng.randrange(8)) for n, first in enumerate(births)}
    offsets, total = pack(lives)
    assert all(offsets[n] % ALIGNMENT == 0 and offsets[n] + lives[n].size <= total for n in lives)
    for a, b in itertools.combinations(lives, 2):
        if lives[a].first <= lives[b].last and lives[b].first <= lives[a].last:
            assert offsets[a] + lives[a].size <= offsets[b] or offsets[b] + lives[b].size <= offsets[a]


@pytest.mark.parametrize(
    ("batch", "rows", "depth", "columns", "flipped"),
    [
        ((), 1, 300, 70, ""),
        ((), 1, 64, 1030, "b"),
        ((), 70, 129, 1, ""),
        ((), 70, 129, 1, "a"),
        ((), 5, 33, 7, "ab"),
        ((), 67, 35, 70, ""),
        ((2, 3), 17, 20, 36, "ab"),
        ((12,), 130, 17, 129, "b"),
        ((48,), 130, 9, 129, ""),
    ],
)
def test_matmul_against_its_definition(device, batch, rows, depth, columns, flipped):
    shapes = {"a": (rows, depth), "b": (depth, columns)}
    stored = tensors(*((*batch, *(s[::-1] if n in flipped else s)) for n, s in shapes.items()), device=device)
    a, b = (x.mT if name in flipped else x for name, x in zip(shapes, stored, strict=True))
    plain = derived(a, build.plain_matmul(node_of(a), node_of(b))).numpy()
    np.testing.assert_array_equal((a @ b).numpy(), plain)
    np.testing.assert_array_equal(plain, a.numpy() @ b.numpy())


def test_padding_and_windows_fuse_into_a_matmul():
    x, w = tensors((2, 9, 9), (18, 4))
    slid = bg.sliding_window_view(bg.pad(x, ((0, 0), (1, 1), (1, 1))), 3, (1, 2), stride=2)
    assert len(plan_of(bg.reshape(bg.moveaxis(slid, 0, 2), (25, 18)) @ w, x, w).steps) == 1


def test_a_matrix_that_meets_a_vector_is_computed_in_place():
    x, w = tensors(8, (8, 8))
    assert len(plan_of(bg.exp(w) @ x, x, w).steps) == 1
