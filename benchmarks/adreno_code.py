"""Instructions that the mock Adreno executes for a matmul and a convolution, beside tinygrad's through Mesa."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import baregpu as bg
from baregpu.counting import counting
from baregpu.mockgpu.counts.results import KernelCounts
from baregpu.nn.functional import conv2d
from benchmarks.report import ADRENO, Result, report
from tests.outside.peer.qcom import run_script

PEER = """
    import numpy as np
    from tinygrad import Tensor

    x, w = (Tensor(np.ones(shape, "{dtype}")).realize() for shape in {shapes})
    assert ({expression}).numpy().max() == {greatest}
"""
IMAGE_LEVELS = ("0", "1", "2")
"""How far tinygrad uses textures. Its best counts."""


class Case(NamedTuple):
    name: str
    shapes: tuple[tuple[int, ...], ...]
    ours: Callable[[bg.Tensor, bg.Tensor], bg.Tensor]
    peer: str
    dtype: str = "float32"


def convolution(channels: int, side: int) -> Case:
    shapes = (1, channels, side, side), (channels, channels, 3, 3)
    name = f"3x3 convolution, {channels} channels of {side}x{side}"
    return Case(name, shapes, lambda x, w: conv2d(x, w, padding=1), "x.conv2d(w, padding=1)")


MATMUL = Case("matmul 512^3", ((512, 512),) * 2, bg.matmul, "x @ w")
CASES = [MATMUL, MATMUL._replace(dtype="float16"), convolution(64, 56), convolution(256, 14)]


def executed(kernels: Sequence[KernelCounts]) -> int:
    """By waves, which have 64 threads on both sides. Repeats and nops count, and so do the launches that pack."""
    return sum(each.mix.total() for each in kernels)


def measure(case: Case) -> list[Result]:
    operands = [bg.asarray(np.ones(shape, case.dtype), device=ADRENO) for shape in case.shapes]
    with counting() as kernels:
        greatest = case.ours(*operands).numpy().max()
    script = PEER.format(dtype=case.dtype, shapes=case.shapes, expression=case.peer, greatest=greatest)
    peer, level = min((executed(run_script(script, IMAGE=level).kernels), level) for level in IMAGE_LEVELS)
    title, ours = f"{case.name} in {case.dtype} on a630", executed(kernels)
    detail = f"{ours / 1e6:.2f} and {peer / 1e6:.2f} million, with IMAGE={level}"
    spilled = max(each.resources.scratch_bytes or 0 for each in kernels)
    registers = f"{max(each.resources.registers or 0 for each in kernels)} registers"
    return [
        Result(f"instructions of {title} / tinygrad's", detail, ours / peer, most=1),
        Result(f"bytes spilled by {title}", registers, spilled, most=0),
    ]


report(*(result for case in CASES for result in measure(case)))
