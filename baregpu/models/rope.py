"""Rotary position embeddings."""

import math
from typing import NamedTuple

import numpy as np

from baregpu.core.dtypes import float32
from baregpu.models.settings import Settings
from baregpu.tensor.creation import astype
from baregpu.tensor.elementwise import cos, sin
from baregpu.tensor.manipulation import concat
from baregpu.tensor.tensor import Array, Tensor

KINDS = ("default", "linear", "llama3")


def read_frequencies(settings: Settings, head_size: int) -> Array:
    """Radians per position, for each pair of a head. transformers 4 spells it rope_scaling, and 5 rope_parameters."""
    rope = settings.section("rope_scaling" if "rope_scaling" in settings else "rope_parameters")
    for place in (settings, rope):
        place.get("partial_rotary_factor", 1, lambda share: share == 1, "1")
    settings.get("rotary_dim", head_size, lambda size: size == head_size, f"the size of a head, {head_size}")
    if head_size % 2:
        raise settings.error(f"{settings.spelled('head_dim')} must be even, not {head_size}")
    base = rope.positive("rope_theta", settings.positive("rope_theta", 10_000))
    frequencies = base ** (np.arange(0, head_size, 2) / -head_size)
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", "default", KINDS)
    if kind == "linear":
        return frequencies / rope.positive("factor")
    if kind == "llama3":
        # Waves that fit often into the first context stay, those that fit seldom are slowed, and the rest blend.
        seldom, often = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        turns = frequencies * rope.size("original_max_position_embeddings") / (2 * math.pi)
        kept = np.clip((turns - seldom) / (often - seldom), 0, 1) if often > seldom else turns >= seldom
        return frequencies * (kept + (1 - kept) / rope.positive("factor"))
    return frequencies


class Rotation(NamedTuple):
    cosines: Tensor
    sines: Tensor

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor) -> "Rotation":
        angles = astype(positions, float32)[:, None, None] * frequencies
        return cls(cos(angles), sin(angles))

    def __call__(self, x: Tensor) -> Tensor:
        """`x` is [tokens, heads, size]. Each element of a head's first half pairs with one of its second."""
        half = x.shape[-1] // 2
        a, b = x[..., :half], x[..., half:]
        return concat([a * self.cosines - b * self.sines, b * self.cosines + a * self.sines], axis=-1)
