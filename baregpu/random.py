"""Random numbers, the same on every device for a seed. The functions are the methods of one shared `Generator`."""

from baregpu.tensor.random import Generator

__all__ = [
    "Generator",
    "bernoulli",
    "categorical",
    "get_state",
    "normal",
    "permutation",
    "randint",
    "seed",
    "set_state",
    "uniform",
]

_shared = Generator()

seed = _shared.seed
get_state = _shared.get_state
set_state = _shared.set_state
uniform = _shared.uniform
normal = _shared.normal
randint = _shared.randint
bernoulli = _shared.bernoulli
permutation = _shared.permutation
categorical = _shared.categorical
