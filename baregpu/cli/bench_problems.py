"""What `bench matmul`, `gemv`, `conv` and `attention` can be asked to measure."""

import argparse
from dataclasses import dataclass
from typing import NamedTuple

from baregpu.core.errors import Error
from baregpu.models.quantised import BLOCK_FORMATS

Shape = tuple[int, ...]

FLOATS = ("float32", "float16", "bfloat16")
SWITCHES = ("causal", "backward", "decode")


class Choices(NamedTuple):
    axes: str
    card_shape: Shape
    cpu_shape: Shape
    mock_shape: Shape
    dtypes: tuple[str, ...]
    switches: tuple[str, ...] = ()


BENCHMARKS = {
    "matmul": Choices("MxNxK", (4096,) * 3, (1024,) * 3, (512,) * 3, (*FLOATS, "tf32", "float8_e4m3fn")),
    # Even at four bits a weight, a card's matrix exceeds every cache.
    "gemv": Choices("ROWSxCOLUMNS", (32768, 16384), (16384, 4096), (2048, 2048), (*FLOATS, *BLOCK_FORMATS)),
    "conv": Choices(
        "BATCHxCHANNELSxSIDExFILTERSxWINDOW",
        (64, 128, 56, 128, 3),
        (8, 64, 56, 64, 3),
        (2, 64, 16, 64, 3),
        (*FLOATS, "tf32"),
        ("backward",),
    ),
    "attention": Choices(
        "BATCHxHEADSxLENGTHxDEPTH", (4, 32, 4096, 128), (1, 12, 1024, 64), (1, 4, 256, 64), FLOATS, SWITCHES
    ),
}


@dataclass(frozen=True)
class Problem:
    name: str
    shape: Shape
    dtype: str
    causal: bool = False
    backward: bool = False
    decode: bool = False

    def __str__(self) -> str:
        words = [self.name, "x".join(map(str, self.shape)), self.dtype]
        return " ".join(words + [switch for switch in SWITCHES if getattr(self, switch)])


PLAIN_MATMUL = Problem("matmul", (1024,) * 3, "float32")
"""The same on every device, so that any two can be compared."""


def problem_of(options: argparse.Namespace, *, cpu: bool, small: bool) -> Problem:
    """The defaults depend on the device, but for a matmul with no dtype."""
    name, choices = options.name, BENCHMARKS[options.name]
    default = choices.cpu_shape if cpu else choices.mock_shape if small else choices.card_shape
    usual = "float32" if cpu else "float16"
    if name == "matmul" and options.dtype is None:
        default, usual = PLAIN_MATMUL.shape, PLAIN_MATMUL.dtype
    shape = options.shape or default
    if len(shape) == 1 and name in ("matmul", "gemv"):
        shape *= len(default)
    if len(shape) != len(default):
        raise Error(f"--shape of {name} is {choices.axes}, such as {'x'.join(map(str, default))}")
    wanted = options.dtype if options.dtype is not None else usual
    dtype = next((each for each in choices.dtypes if each.lower() == wanted.lower()), None)
    if dtype is None:
        raise Error(f"--dtype of {name} is one of {', '.join(choices.dtypes)}, not {wanted[:40]!r}")
    if dtype in BLOCK_FORMATS and shape[1] % (block := BLOCK_FORMATS[dtype].weights):
        raise Error(f"{dtype} has blocks of {block} weights; make the columns a multiple of that, not {shape[1]}")
    switches = {switch: getattr(options, switch) for switch in SWITCHES}
    for switch, given in switches.items():
        if given and switch not in choices.switches:
            raise Error(f"--{switch} is not for {name}")
    if options.decode and (options.causal or options.backward):
        raise Error("--decode is one query that sees every key; leave out --causal and --backward")
    return Problem(name, shape, dtype, **switches)
