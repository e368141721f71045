import pytest

import baregpu as bg
from tests.tensor import programs


@pytest.mark.parametrize("seed", range(25))
def test_expressions(device, seed):
    programs.check_expression(seed, device)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("wrap", [lambda function: function, bg.jit], ids=["eager", "jit"])
def test_assignments_and_views(device, seed, wrap):
    programs.check_mutations(seed, device, wrap)


@pytest.mark.parametrize("seed", range(6))
def test_symbolic_sizes(device, seed):
    programs.check_symbolic(seed, device)


@pytest.mark.parametrize("seed", range(15))
def test_rearranging_every_dtype(engine, seed):
    programs.check_rearranging(seed, engine)


@pytest.mark.parametrize("seed", range(15, 45))
def test_more_rearranging(seed):
    programs.check_rearranging(seed, "cpu")
