"""What all language models share: a cache of keys and values, and feeding a network the tokens that it lacks."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from baregpu.core.dtypes import DType, float32
from baregpu.models.weights import Weights
from baregpu.nn.functional import scaled_dot_product_attention
from baregpu.tensor.creation import DeviceLike, arange, asarray, astype, full, zeros
from baregpu.tensor.elementwise import isfinite, where
from baregpu.tensor.jit import jit
from baregpu.tensor.manipulation import permute_dims, reshape
from baregpu.tensor.statistics import argmax
from baregpu.tensor.symbol import symbol
from baregpu.tensor.tensor import Tensor

PROMPT_CHUNK = 32
MIN_CAPACITY = 256
NO_TOKEN = -1
"""In place of the likeliest token, if its logit is not finite."""


@dataclass(frozen=True)
class Config(abc.ABC):
    vocabulary: int
    context: int
    sliding: bool
    """Whether a sliding window is what ends the context."""
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    tied_embeddings: bool
    start_tokens: tuple[int, ...]
    end_tokens: tuple[int, ...]

    @abc.abstractmethod
    def load(self, weights: Weights, dtype: DType, device: DeviceLike) -> "Network": ...


class Cache:
    def __init__(self, config: Config, capacity: int, dtype: DType, device: DeviceLike) -> None:
        self.capacity = capacity
        # Start and length vary apart, so there must be room for the greatest of both, though no call uses it.
        shape = (2, config.key_heads, capacity + PROMPT_CHUNK, config.head_size)
        self.layers = [zeros(shape, dtype=dtype, device=device) for _ in range(config.layers)]


class Span:
    """The tokens of one step, which follow `start` tokens that are in the cache."""

    def __init__(self, cache: Cache, tokens: Tensor, start: int) -> None:
        count = tokens.shape[0]
        self._cache, self._start, self._end = cache, start, start + count
        self.tokens = tokens
        self.positions = arange(start, self._end, device=tokens.device)
        alone = isinstance(count, int) and count == 1
        self._visible = None if alone else arange(self._end, device=tokens.device) <= self.positions[:, None]

    def attend(self, layer: int, queries: Tensor, pairs: Tensor, scale: float) -> Tensor:
        """From [tokens, heads, size], and keys with values as [tokens, 2, key heads, size], to [tokens, all]."""
        stored = self._cache.layers[layer]
        stored[:, :, self._start : self._end] = permute_dims(pairs, (1, 2, 0, 3))
        keys, values = (astype(part, float32) for part in stored[:, :, : self._end])
        mixed = scaled_dot_product_attention(
            permute_dims(queries, (1, 0, 2)), keys, values, attn_mask=self._visible, scale=scale, enable_gqa=True
        )
        return reshape(permute_dims(mixed, (1, 0, 2)), (queries.shape[0], -1))


class Network(abc.ABC):
    @abc.abstractmethod
    def __call__(self, span: Span) -> Tensor:
        """The logits of the token after the span. Whatever the weights' dtype, the arithmetic is float32."""


class Decoder:
    """Makes two recordings for each size of the cache: one for any chunk of a prompt, and one for any token."""

    def __init__(self, config: Config, weights: Weights, dtype: DType, device: DeviceLike) -> None:
        self._config, self._dtype = config, dtype
        self.device = zeros((), device=device).device
        self._network = config.load(weights, dtype, self.device)
        weights.check_used()
        self.forget()

    def forget(self) -> None:
        self.cache = Cache(self._config, 0, self._dtype, self.device)
        self._cached: list[int] = []

    def reserve(self, length: int) -> None:
        """The cache grows by powers of two, so that few sizes are ever compiled."""
        capacity = min(max(1 << (length - 1).bit_length(), MIN_CAPACITY), self._config.context)
        old = self.cache
        if capacity > old.capacity:
            new = Cache(self._config, capacity, self._dtype, self.device)
            for target, source in zip(new.layers, old.layers if self._cached else (), strict=False):
                target[:, :, : old.capacity] = source[:, :, : old.capacity]
            self.cache = new

    def predict(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        """The logits after `tokens`, and the greatest one's number. What they share with the last call is reused."""
        self.reserve(len(tokens))
        known = _common_length(self._cached, tokens[:-1])
        self._cached, last_position = tokens[:known], self.cache.capacity - 1
        for start in range(known, len(tokens), PROMPT_CHUNK):
            chunk, position = tokens[start : start + PROMPT_CHUNK], symbol(start, last_position)
            if len(chunk) == 1:
                result = self._feed_token(self.cache, symbol(chunk[0], self._config.vocabulary - 1), position)
            else:
                padded = asarray(np.pad(chunk, (0, PROMPT_CHUNK - len(chunk))), device=self.device)
                result = self._feed_chunk(self.cache, padded, symbol(len(chunk) - 1, PROMPT_CHUNK - 1), position)
            self._cached += chunk
        return result

    @jit
    def _feed_token(self, cache: Cache, token: int, start: int) -> tuple[Tensor, Tensor]:
        return self._feed(Span(cache, full((1,), token, device=self.device), start))

    @jit
    def _feed_chunk(self, cache: Cache, tokens: Tensor, last: int, start: int) -> tuple[Tensor, Tensor]:
        return self._feed(Span(cache, tokens[: last + 1], start))

    def _feed(self, span: Span) -> tuple[Tensor, Tensor]:
        logits = self._network(span)
        best = argmax(logits)  # a NaN counts as the greatest
        return logits, where(isfinite(logits[best]), best, NO_TOKEN)


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    if a == b:
        return len(a)
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
