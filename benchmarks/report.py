"""One line for each target."""

import math
import sys
from typing import NamedTuple, NoReturn

MACHINE = "gfx1100,sm_90,a630"
MOCKS = ("amd:0", "nv:0")
"""One device for each of the mock's engines for large cards."""
ADRENO = "qcom:0"
BARE_NVIDIA = ("sm_89", "sm_90", "sm_120")


class Result(NamedTuple):
    measure: str
    detail: str
    value: float
    least: float = -math.inf
    most: float = math.inf

    @property
    def met(self) -> bool:
        return self.least <= self.value <= self.most


def report(*results: Result) -> NoReturn:
    for result in results:
        target = f">= {result.least:g}" if result.most == math.inf else f"<= {result.most:g}"
        print(f"{'ok  ' if result.met else 'MISS'} {result.measure}: {result.value:.3g} ({target}); {result.detail}")
    sys.exit(not all(result.met for result in results))
