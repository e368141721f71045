"""What all language models share: a cache of keys and values, and feeding a network the tokens that it lacks.

On several cards, each holds a share of every layer (Shoeybi et al., Megatron-LM). All have the whole residual stream,
and each computes a term of what a layer adds to it, so a block costs two all-reduces.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from baregpu.core.dtypes import DType, float32
from baregpu.models.layers import Loader, Table
from baregpu.models.shares import Heads, Share
from baregpu.models.weights import Weights
from baregpu.nn.functional import scaled_dot_product_attention
from baregpu.tensor.collectives import all_reduce
from baregpu.tensor.creation import arange, asarray, astype, full, zeros, zeros_like
from baregpu.tensor.elementwise import isfinite, where
from baregpu.tensor.jit import jit
from baregpu.tensor.manipulation import concat, permute_dims, reshape
from baregpu.tensor.placement import Place, members
from baregpu.tensor.statistics import argmax
from baregpu.tensor.symbol import symbol
from baregpu.tensor.tensor import Tensor
from baregpu.tensor.upload import Card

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
    def load(self, load: Loader) -> "Network": ...

    def heads_of(self, share: Share) -> Heads:
        return share.heads(self.heads, self.key_heads)


class Cache:
    """For each card and layer, the keys and values of that card's heads."""

    def __init__(self, config: Config, capacity: int, dtype: DType, devices: Sequence[Card]) -> None:
        self.capacity = capacity
        self.cards: list[list[Tensor]] = []
        for number, device in enumerate(devices):
            heads = len(config.heads_of(Share(number, len(devices))).keys)
            # Start and length vary apart, so there must be room for the greatest of both, though no call uses it.
            shape = (2, heads, capacity + PROMPT_CHUNK, config.head_size)
            self.cards.append([zeros(shape, dtype=dtype, device=device) for _ in range(config.layers if heads else 0)])


class Span:
    """The tokens of one step on one card, which follow `start` tokens that are in the cache."""

    def __init__(self, cache: list[Tensor], tokens: Tensor, start: int) -> None:
        count = tokens.shape[0]
        self._cache, self._start, self._end = cache, start, start + count
        self.tokens = tokens
        self.positions = arange(start, self._end, device=tokens.device)
        alone = isinstance(count, int) and count == 1
        self._visible = None if alone else arange(self._end, device=tokens.device) <= self.positions[:, None]

    def attend(self, layer: int, queries: Tensor, pairs: Tensor, scale: float) -> Tensor:
        """From [tokens, heads, size], and keys with values as [tokens, 2, key heads, size], to [tokens, all]."""
        stored = self._cache[layer]
        stored[:, :, self._start : self._end] = permute_dims(pairs, (1, 2, 0, 3))
        keys, values = (astype(part, float32) for part in stored[:, :, : self._end])
        mixed = scaled_dot_product_attention(
            permute_dims(queries, (1, 0, 2)), keys, values, attn_mask=self._visible, scale=scale, enable_gqa=True
        )
        return reshape(permute_dims(mixed, (1, 0, 2)), (queries.shape[0], -1))


class Block(abc.ABC):
    """One card's share of a layer. Whatever the weights' dtype, the arithmetic is float32."""

    heads: Heads
    hidden: range

    @abc.abstractmethod
    def attend(self, x: Tensor, span: Span) -> Tensor:
        """This card's term of what attention adds to `x`. Called only if it has heads."""

    @abc.abstractmethod
    def feed_forward(self, x: Tensor) -> Tensor:
        """Likewise, if it has hidden units."""


class Network(abc.ABC):
    """One card's share of what comes before and after the blocks."""

    final_norm: Callable[[Tensor], Tensor]
    head: Table

    @abc.abstractmethod
    def load_block(self, load: Loader, number: int) -> Block: ...

    @abc.abstractmethod
    def embed(self, span: Span) -> Tensor:
        """This card's term."""


class Decoder:
    """Makes two recordings for each size of the cache: one for any chunk of a prompt, and one for any token."""

    def __init__(self, config: Config, weights: Weights, dtype: DType, place: Place) -> None:
        self._config, self._dtype, self._devices = config, dtype, members(place)
        loaders = [Loader(weights, dtype, each, Share(n, len(self._devices))) for n, each in enumerate(self._devices)]
        self._networks = [config.load(load) for load in loaders]
        # Layer by layer, so that the file's pages are still cached when the last card wants them.
        self._layers = [
            [network.load_block(load, number) for network, load in zip(self._networks, loaders, strict=True)]
            for number in range(config.layers)
        ]
        weights.check_used()
        self.forget()

    def forget(self) -> None:
        self.cache = Cache(self._config, 0, self._dtype, self._devices)
        self._cached: list[int] = []

    def reserve(self, length: int) -> None:
        """The cache grows by powers of two, so that few sizes are ever compiled."""
        capacity = min(max(1 << (length - 1).bit_length(), MIN_CAPACITY), self._config.context)
        old = self.cache
        if capacity > old.capacity:
            new = Cache(self._config, capacity, self._dtype, self._devices)
            for targets, sources in zip(new.cards, old.cards if self._cached else (), strict=False):
                for target, source in zip(targets, sources, strict=True):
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
                padded = [asarray(np.pad(chunk, (0, PROMPT_CHUNK - len(chunk))), device=each) for each in self._devices]
                result = self._feed_chunk(self.cache, padded, symbol(len(chunk) - 1, PROMPT_CHUNK - 1), position)
            self._cached += chunk
        return result

    @jit
    def _feed_token(self, cache: Cache, token: int, start: int) -> tuple[Tensor, Tensor]:
        return self._feed(cache, [full((1,), token, device=device) for device in self._devices], start)

    @jit
    def _feed_chunk(self, cache: Cache, tokens: list[Tensor], last: int, start: int) -> tuple[Tensor, Tensor]:
        return self._feed(cache, [each[: last + 1] for each in tokens], start)

    def _feed(self, cache: Cache, tokens: list[Tensor], start: int) -> tuple[Tensor, Tensor]:
        """Each list has an item for each card. The results are on the first."""
        spans = [Span(layers, own, start) for layers, own in zip(cache.cards, tokens, strict=True)]
        xs = _summed([network.embed(span) for network, span in zip(self._networks, spans, strict=True)])
        for blocks in self._layers:
            attending = zip(blocks, xs, spans, strict=True)
            xs = _added(xs, [b.attend(x, span) if b.heads.queries else zeros_like(x) for b, x, span in attending])
            xs = _added(xs, [b.feed_forward(x) if b.hidden else zeros_like(x) for b, x in zip(blocks, xs, strict=True)])
        scores = [each.head.scores(each.final_norm(x[-1])) for each, x in zip(self._networks, xs, strict=True)]
        logits = concat([each.to_device(self._devices[0]) for each in scores])
        best = argmax(logits)  # a NaN counts as the greatest
        return logits, where(isfinite(logits[best]), best, NO_TOKEN)


def _summed(terms: list[Tensor]) -> list[Tensor]:
    return all_reduce(terms) if len(terms) > 1 else terms


def _added(xs: list[Tensor], terms: list[Tensor]) -> list[Tensor]:
    return [x + total for x, total in zip(xs, _summed(terms), strict=True)]


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    if a == b:
        return len(a)
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
