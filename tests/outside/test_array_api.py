"""Names, signatures and results against array-api-strict; gradients and DLPack against PyTorch."""

import inspect

import array_api_strict as strict
import numpy as np
import pytest
import torch

import baregpu as bg
from tests.tensor.programs import same
from tests.tensor.test_arrays import numbers

NOT_CORE = {"complex64", "complex128", "__complex__", "fft", "linalg"}
STRICT_ONLY = {"Device", "ArrayAPIStrictFlags", "__version__", "__version_tuple__"}
AFTER_2024_12 = {"broadcast_shapes", "isin"}
NAMES = sorted(
    set(strict.__all__) - NOT_CORE - STRICT_ONLY - AFTER_2024_12 - {n for n in strict.__all__ if "flags" in n}
)


def check_signature(ours, theirs):
    """Every call that the standard allows must bind, and its defaults must be ours."""
    own = inspect.signature(ours).parameters
    for place, wanted in enumerate(inspect.signature(theirs).parameters.values()):
        found = own[wanted.name] if wanted.kind is wanted.KEYWORD_ONLY else list(own.values())[place]
        if wanted.kind is not wanted.POSITIONAL_ONLY:
            assert found.name == wanted.name
            assert found.kind in (wanted.kind, found.POSITIONAL_OR_KEYWORD)
        if isinstance(wanted.default, int | float | str | None):
            assert found.default == wanted.default, wanted.name


@pytest.mark.parametrize("name", NAMES)
def test_a_name_of_the_standard(name):
    assert hasattr(bg, name)
    if inspect.isfunction(theirs := getattr(strict, name)):
        check_signature(getattr(bg, name), theirs)


def test_the_array_object_and_the_namespace_info():
    python = {"__module__", "__doc__", "__dict__", "__annotations__", "__firstlineno__", "__static_attributes__"}
    theirs = {name for name in vars(type(strict.ones(1))) if name.startswith("__") or not name.startswith("_")}
    assert theirs - python - NOT_CORE - {"__buffer__", "__release_buffer__"} <= set(dir(bg.Tensor))
    ours, reference = bg.__array_namespace_info__(), strict.__array_namespace_info__()
    for name in ("capabilities", "default_device", "default_dtypes", "devices", "dtypes"):
        check_signature(getattr(ours, name), getattr(reference, name))
    assert ours.capabilities().keys() == reference.capabilities().keys()
    assert ours.dtypes().keys() == reference.dtypes().keys() - NOT_CORE
    assert bg.__array_api_version__ == "2024.12"


RESULTS = [
    "xp.eye(3, 5, k=-1, dtype=x.dtype, device=x.device)", "xp.full_like(x, 2.5)", "xp.ones_like(x, dtype=xp.int8)",
    "xp.linspace(-1, 2, 7, dtype=x.dtype, device=x.device)", "xp.meshgrid(x[0, :], x[:, 0], x[1, :2])",
    "xp.linspace(0, 1, 4, dtype=x.dtype, device=x.device, endpoint=False)", "xp.broadcast_arrays(x[:, :1], x[0, :])",
    "xp.squeeze(x[:1, :], axis=0)", "xp.roll(x, 7)", "xp.roll(x, (1, -2), axis=(0, 1))", "xp.repeat(x, 2)",
    "xp.std(x, axis=1, correction=1)", "xp.diff(x, n=2, prepend=x[:, :2], append=x)", "xp.matrix_transpose(x)",
    "xp.tensordot(x, x.T, axes=((0,), (1,)))", "xp.tensordot(x, x, axes=0)", "xp.vecdot(x, x[:, :1], axis=-2)",
    "xp.argsort(x, descending=True)", "xp.sort(x, axis=0, descending=True)", "xp.unique_all(x)",
    "xp.searchsorted(x[0, :], x, sorter=xp.argsort(x[0, :]))",
]  # fmt: skip


@pytest.mark.parametrize("line", RESULTS)
def test_results(line):
    array = numbers((4, 5), "float64", 4)
    ours = eval(line, {"xp": bg, "x": bg.asarray(array, device="cpu")})
    theirs = eval(line, {"xp": strict, "x": strict.asarray(array)})
    for own, other in zip(
        *(each if isinstance(each, list | tuple) else [each] for each in (ours, theirs)), strict=True
    ):
        np.testing.assert_allclose(own.numpy(), np.from_dlpack(other), rtol=1e-14, strict=True)


def assigned(x, key, value):
    x = x * 1
    x[key] = value
    return x


GRADIENTS = {
    "bg.pad(x, ((1, 2), (3, 0)))": "F.pad(x, (3, 0, 1, 2))",
    "bg.pad(x, ((1, 2), (3, 0)), 'reflect')": "F.pad(x[None], (3, 0, 1, 2), 'reflect')[0]",
    "bg.pad(x, ((1, 2), (3, 0)), 'edge')": "F.pad(x[None], (3, 0, 1, 2), 'replicate')[0]",
    "bg.pad(x, ((1, 2), (3, 0)), 'wrap')": "F.pad(x[None], (3, 0, 1, 2), 'circular')[0]",
    "bg.sliding_window_view(x, 3, 1, stride=2, dilation=3)": "x.unfold(1, 7, 2)[..., ::3]",
    "x[::-2, 3:90:7]": "x.flip(0)[::2, 3:90:7]",
    "bg.roll(bg.tile(x, (2, 1)), 3, axis=1)": "x.tile(2, 1).roll(3, 1)",
    "bg.repeat(x, [1, 0, 3, 2], axis=0)": "x.repeat_interleave(torch.tensor([1, 0, 3, 2]), 0)",
    "bg.concat([x[:0], bg.triu(x)])": "x.triu()",
    "bg.prod(z, axis=1)": "z.prod(1)",
    "bg.cumulative_prod(z, axis=1)": "z.cumprod(1)",
    "bg.cumulative_sum(x, axis=1)": "x.cumsum(1)",
    "bg.std(x, axis=0, correction=1)": "x.std(0)",
    "bg.max(z, axis=0) + bg.min(z, axis=0)": "z.amax(0) + z.amin(0)",
    "bg.sort(x)": "x.sort().values",
    "bg.topk(x, 3).values": "x.topk(3).values",
    "bg.gather(x, 1, i)": "x.gather(1, i)",
    "bg.scatter_add(x, 1, i, x[:, :40] ** 2)": "x.scatter_add(1, i, x[:, :40] ** 2)",
    "bg.scatter(x, 1, bg.argsort(x)[:3, :9], x[:3, :9] ** 2)": "x.scatter(1, x.argsort()[:3, :9], x[:3, :9] ** 2)",
    "bg.einsum('ii,ij,kj->k', x[:, :4], x, x)": "torch.einsum('ii,ij,kj->k', x[:, :4], x, x)",
    **{line: line for line in [
        "x[x > 1]", "x[i % 4, i]", "assigned(x, x > 1, x[x > 1] * 3)", "assigned(x, x > 1, x[0, 0])",
        "assigned(x, ([3, 0], [5, 2]), x[1, :2])", "x[:0] @ x.T",
    ]},
}  # fmt: skip


@pytest.mark.parametrize("line", GRADIENTS)
def test_gradients(line):
    rng = np.random.default_rng(0)
    array, index, kept = rng.uniform(0.5, 1.6, (4, 150)), rng.integers(0, 150, (4, 40)), np.ones((4, 150))
    kept[0, 70] = kept[1, [3, 100]] = kept[2, 70] = 0
    gradients = []
    for text, xp in ((line, bg), (GRADIENTS[line], torch)):
        x = xp.asarray(array, device="cpu", requires_grad=True)
        scope = {"x": x, "z": x * xp.asarray(kept, device="cpu"), "i": xp.asarray(index, device="cpu")}
        y = eval(text, {"bg": bg, "torch": torch, "F": torch.nn.functional, "assigned": assigned, **scope})
        y.backward(xp.asarray(np.random.default_rng(1).standard_normal(y.shape), device="cpu"))
        gradients.append(x.grad.numpy())
    np.testing.assert_allclose(*gradients, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("dtype", ["bool", "int64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_dlpack_with_pytorch(dtype):
    original = torch.arange(6.0).reshape(2, 3).to(getattr(torch, dtype)).T
    x = bg.from_dlpack(original)
    assert x.dtype.name == dtype
    same(bg.astype(x, bg.float32), original.float().numpy())
    back = torch.from_dlpack(x)
    assert back.dtype == original.dtype
    assert torch.equal(back.float(), original.float())
    back.zero_()
    same(bg.astype(x, bg.float32), original.float().numpy())
    assert torch.from_dlpack(x, copy=False).data_ptr() == torch.from_dlpack(x, copy=False).data_ptr()
