"""Creation, products, special values, recordings and limits."""

import gc

import numpy as np
import pytest

import baregpu as bg
from tests.tensor.programs import same
from tests.tensor.test_arrays import numbers

EINSUMS = {
    "ij,jk": [(3, 4), (4, 5)],
    "ba": [(3, 4)],
    "iiji->ji": [(3, 3, 2, 3)],
    "ii": [(4, 4)],
    "...ij,j...k->...ik": [(2, 1, 3, 4), (4, 5, 2)],
    "bi,bij,bj->b": [(2, 3), (2, 3, 4), (1, 4)],
    "ab,cd,bc,de,e->a": [(2, 3), (4, 5), (3, 4), (5, 6), (6,)],
    "i,j,->ji": [(3,), (2,), ()],
    "ij,jk->ik": [(3, 0), (0, 2)],
    "ij,ij->": [(3, 1), (3, 4)],
}


@pytest.mark.parametrize("subscripts", EINSUMS)
def test_einsum(subscripts):
    arrays = [numbers(shape, high=4, seed=seed) for seed, shape in enumerate(EINSUMS[subscripts])]
    same(bg.einsum(subscripts, *(bg.asarray(each, device="cpu") for each in arrays)), np.einsum(subscripts, *arrays))


def test_einsum_multiplies_a_chain_from_its_narrow_end():
    column, row = bg.ones((10**6, 2), device="cpu"), bg.ones((2, 10**6), device="cpu")
    assert bg.einsum("ij,jk,k->i", column, row, column[:, 0])[5].item() == 2e6  # from the left, it takes 4 TB


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nan_sorts_as_greatest_and_the_zeros_as_equal(engine, dtype):
    array = np.array([np.nan, 0.0, -np.inf, -0.0, -np.nan, np.inf, 0.0, np.finfo(dtype).smallest_subnormal, -1], dtype)
    x = bg.asarray(array, device=engine)
    assert bg.sort(x).numpy().tobytes() == np.sort(array, stable=True).tobytes()
    same(bg.topk(x, 6).indices, [0, 4, 5, 7, 1, 3])


def test_each_nan_is_unique():
    found = bg.unique_counts(bg.asarray([np.nan, 0.0, np.nan, -0.0, 2.0], device="cpu"))
    same(found.values, np.float32([0, 2, np.nan, np.nan]))
    same(found.counts, [2, 1, 1, 1])


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int32"])
def test_sorting_the_extremes_of_integers(dtype):
    limits = np.iinfo(dtype)
    array = np.array([limits.max, 1, limits.min, limits.max - 1, 0, limits.max] * 7, dtype)
    same(bg.argsort(bg.asarray(array, device="cpu")), np.argsort(array, stable=True))


@pytest.mark.parametrize("dtype", [bg.float16, bg.bfloat16, bg.float8_e4m3fn])
def test_narrow_floats_accumulate_in_float32(dtype):
    x = bg.full(4096, 2**-4, dtype=dtype, device="cpu")
    scattered = bg.scatter_add(bg.zeros_like(x[:1]), 0, bg.zeros_like(x, dtype=bg.int32), x)
    assert [float(each) for each in (bg.cumulative_sum(x)[-1], scattered, bg.einsum("i->", x))] == [256] * 3


def test_empty_tensors(engine):
    x = bg.zeros((0, 3), device=engine)
    same(bg.eye(0, device=engine), np.eye(0, dtype=np.float32))
    same(bg.sum(x, axis=0), np.zeros(3, np.float32))
    same(bg.prod(x, axis=0), np.ones(3, np.float32))
    same(x.T @ x, np.zeros((3, 3), np.float32))
    same(bg.concat([x, bg.ones((1, 3), device=engine), x]), np.ones((1, 3), np.float32))
    same(bg.unique_values(x), np.zeros(0, np.float32))


def test_positions_beyond_2_to_the_31(engine):
    """The tensor is a view of little memory, since only the index arithmetic is in question."""
    length, row = 2**33 + 5, numbers(1001, "int8")
    x = bg.pad(bg.tile(bg.asarray(row, device=engine), (length // 1001,)), (0, length % 1001), constant_values=99)
    places = np.array([0, 2**31 - 1, 2**31, 2**32 + 7])
    same(x[bg.asarray([*places, -1], device=engine)], np.int8([*row[places % 1001], 99]))
    same(bg.flip(x[: 2**32 + 9])[:3], row[(2**32 + 8 - np.arange(3)) % 1001])


def test_a_stored_tensor_of_more_than_2_to_the_31_elements():
    x = bg.zeros((2**15 + 1, 2**16), dtype=bg.uint8, device="cpu")
    x[-1, 3] = 7
    same(bg.reshape(x, (-1,))[[3, 2**31 + 3]], np.uint8([0, 7]))
    assert bg.max(x).item() == 7


def test_a_recording_sorts_scans_and_assigns(engine):
    def steps(xp, x, rows, n):
        x[rows] = xp.sort(x, axis=0)[:3]
        x[:n][x[:n] < -20] = 1
        x[: n + 1][rows * 0, [0, 1, 0]] += 2
        return xp.cumulative_sum(xp.sort(xp.pad(x[:n], ((1, 0), (0, 0))), axis=0), axis=0)

    recorded = bg.jit(lambda *arguments: steps(bg, *arguments))
    for n in (0, 17, 150):
        array, rows = numbers((151, 2), seed=n), np.array([n // 2, 4, -1])
        x = bg.asarray(array, device=engine)
        same(recorded(x, bg.asarray(rows, device=engine), bg.symbol(n, max=150)), steps(np, array, rows, n))
        same(x, array)


def test_a_recording_refuses_a_shape_that_depends_on_data():
    with pytest.raises(bg.Error, match="shape depends on data"):
        bg.jit(lambda x: x[x > 0])(bg.ones(3, device="cpu"))


def test_dlpack_lends_memory_that_later_assignments_leave_alone():
    x = bg.asarray(numbers((2, 3)), device="cpu")
    lent = np.from_dlpack(x, copy=False)
    assert np.shares_memory(lent, np.from_dlpack(x, copy=False))
    assert not lent.flags.writeable
    assert not np.shares_memory(lent, np.from_dlpack(x))
    x[0] = 1
    del x
    np.testing.assert_array_equal(lent, numbers((2, 3)))


def test_dlpack_to_and_from_a_gpu():
    array = numbers((4, 6), "int16")[::2, ::-1]
    x = bg.from_dlpack(array, device="amd:0")
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), array, strict=True)
    for options in ({}, {"device": "cpu", "copy": False}):
        with pytest.raises(BufferError):
            np.from_dlpack(x, **options)
    with pytest.raises(BufferError):
        bg.from_dlpack(array, copy=False)


@pytest.mark.parametrize("exponent", [2, 3, -1, -2, 0.5, -0.5])
def test_a_simple_power_is_the_same_after_other_exponents(exponent):
    array = np.random.default_rng(0).uniform(1, 9, 203).astype(np.float32)
    x = bg.asarray(array, device="cpu")
    bg.eval(x**1.7)
    bg.eval(x**2.7)
    assert (x**exponent).numpy().tobytes() == bg.jit(lambda x: x**exponent)(x).numpy().tobytes()


def test_a_list_of_arrays_keeps_their_dtype():
    row = np.array([0.1, 1e300])
    same(bg.asarray([row, row], device="cpu"), np.array([row, row]))
    same(bg.asarray([list(bg.asarray(row, device="cpu"))], device="cpu"), row[None])
    assert {bg.asarray(each, device="cpu").dtype for each in ([], [[]], [1, 0.5], [row[0]], 0.5)} == {bg.float32}


def test_arange_to_an_integer_tensor_gives_integers():
    same(bg.arange(bg.asarray(3, device="cpu"), device="cpu"), np.arange(3))


def test_a_bound_beyond_the_dtype_does_not_wrap():
    x, bounds = bg.asarray(np.uint8([1, 200, 7]), device="cpu"), bg.asarray([-5, 300, 9], device="cpu")
    same(bg.clip(x, min=bounds), np.uint8([1, 255, 9]))
    same(bg.clip(x, max=bounds), np.uint8([0, 200, 7]))


def test_a_variance_with_no_degree_of_freedom_is_nan():
    x = bg.asarray([1.0, 3.0], device="cpu")
    same(bg.stack([bg.var(x, correction=n) for n in (1, 2, 3)]), np.float32([2, np.nan, np.nan]))


def test_repeats_that_overflow_are_refused():
    with pytest.raises(ValueError, match="beyond int64"):
        bg.repeat(bg.ones(5, device="cpu"), [2**62] * 4 + [2])


def test_flattening_a_symbolic_axis_says_why_it_fails():
    with pytest.raises(ValueError, match="cannot be split or merged"):
        bg.jit(lambda x, n: bg.argmax(x[:n]))(bg.ones((4, 3), device="cpu"), bg.symbol(2, max=4))


def test_the_collector_runs_again_after_a_pass_that_fails():
    with pytest.raises(bg.Error, match="does not require a gradient"):
        bg.ones((), device="cpu").backward()
    assert gc.isenabled()


MISTAKES = [
    "bg.stack([x, x.T])", "bg.squeeze(x, 0)", "bg.pad(x, [(1, 1)] * 3)", "bg.repeat(x, n, axis=0)", "bg.topk(x, 4)",
    "bg.sliding_window_view(x, 2, 1, dilation=3)", "bg.cumulative_sum(x)", "bg.searchsorted(x, x)", "bg.vecdot(x, x.T)",
    "bg.tensordot(x, x, axes=1)", "bg.einsum('ij,jk', x, x)", "bg.einsum('ii', x)", "bg.einsum('i', x)",
    "bg.einsum('ij->k', x)", "bg.einsum('i%', x)", "bg.gather(x, 0, n)", "bg.scatter(x, 1, n[:, None], x)",
    "bg.take_along_axis(x, n[:, None])", "x[[0, 1]] = x.T", "x[x > 0] = x", "x[n > 0]", "bg.meshgrid(x)",
]  # fmt: skip


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_names_the_shape(line):
    x, n = bg.ones((2, 3), device="cpu"), bg.ones(3, dtype=bg.int32, device="cpu")
    with pytest.raises((ValueError, IndexError), match=r"\(2, 3\)"):
        exec(line, {"bg": bg, "x": x, "n": n})
