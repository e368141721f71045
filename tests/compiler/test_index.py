import itertools
import random

import pytest

from baregpu.compiler.index import Var, flatten, known_factor, lower, substitute, unflatten, upper

VARIABLES = [Var("a", 3), Var("b", 7), Var("c", 4)]


def expression(rng, depth):
    """A function that works on ints and on indices alike."""
    if depth == 0:
        position = rng.randrange(len(VARIABLES))
        return lambda values: values[position]
    left, right = expression(rng, depth - 1), expression(rng, rng.randrange(depth))
    n, m = rng.choice([1, 2, 3, 4, 6, 8, 12]), rng.randint(-9, 9)
    return rng.choice(
        [
            lambda values: left(values) * n + right(values),
            lambda values: left(values) * m - right(values),
            lambda values: left(values) + m,
            lambda values: left(values) // n,
            lambda values: left(values) % n,
            lambda values: left(values) // n % 4 * n + left(values) % n,
        ]
    )


@pytest.mark.parametrize("seed", range(5))
def test_simplifying_keeps_values_and_bounds(seed):
    rng = random.Random(seed)
    points = list(itertools.product(*(range(variable.hi + 1) for variable in VARIABLES)))
    for _ in range(150):
        function = expression(rng, 4)
        index = function([variable.index for variable in VARIABLES])
        for point in rng.sample(points, 12):
            value = function(point)
            assert substitute(index, dict(zip(VARIABLES, point, strict=True))) == value, index
            assert lower(index) <= value <= upper(index)
            assert value == 0 or value % known_factor(index) == 0


def test_a_contiguous_reshape_leaves_no_division():
    flat = Var("i", 59).index
    assert flatten(unflatten(flat, (3, 4, 5)), (3, 4, 5)) == flat
