"""Choosing the next token, on the device."""

import math

from baregpu.nn.functional import softmax
from baregpu.tensor import statistics
from baregpu.tensor.creation import asarray
from baregpu.tensor.elementwise import where
from baregpu.tensor.jit import jit
from baregpu.tensor.random import Generator
from baregpu.tensor.tensor import Tensor

SHARPNESS_LIMIT = 1e30
"""Keeps 1 / temperature an ordinary float32."""


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {temperature}")
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
        self._sharpness = min(max(1 / temperature, 1 / SHARPNESS_LIMIT), SHARPNESS_LIMIT) if temperature else None
        self._top_p = top_p
        self._generator = Generator(seed)

    def choose(self, logits: Tensor, likeliest: int) -> int:
        """Top-p needs no sort. A token is in if those likelier than it add up to less than top_p; if the one
        drawn is not, then neither is any below it, and the draw is repeated among those above."""
        if self._sharpness is None:
            return likeliest
        sharpness, floor = (asarray(value, device=logits.device) for value in (self._sharpness, -math.inf))
        while True:
            token, floor, likelier = self._draw(logits, sharpness, floor)
            if self._top_p == 1 or not float(likelier) >= self._top_p:
                return int(token)

    @jit
    def _draw(self, logits: Tensor, sharpness: Tensor, floor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A token whose logit is above `floor`, that logit, and the chance of all likelier tokens."""
        scaled = (logits - statistics.max(logits)) * sharpness
        token = self._generator.categorical(where(logits > floor, scaled, -math.inf))
        own = logits[token]
        return token, own, statistics.sum(where(logits > own, softmax(scaled, -1), 0.0))
