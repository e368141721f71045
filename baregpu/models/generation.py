"""Greedy text generation, on two recordings: one for any chunk of a prompt, and one for any single token."""

from collections.abc import Iterator, Sequence

import numpy as np

from baregpu.core.dtypes import DType
from baregpu.core.errors import Error
from baregpu.models.gpt2 import GPT2, Config
from baregpu.models.source import ModelSource
from baregpu.models.tokenizer import Tokenizer
from baregpu.models.weights import Weights
from baregpu.tensor.creation import DeviceLike, asarray
from baregpu.tensor.jit import jit
from baregpu.tensor.statistics import argmax
from baregpu.tensor.symbol import symbol
from baregpu.tensor.tensor import Tensor

PROMPT_CHUNK = 32


class Generator:
    """Reads the small files first, so that a bad prompt is refused before any weights are fetched."""

    def __init__(self, name: str) -> None:
        self.source = ModelSource(name)
        self.config = Config.read(self.source.require("config.json"))
        self.tokenizer = Tokenizer(self.source)

    def encode(self, prompt: str) -> list[int]:
        config = self.config
        tokens = self.tokenizer.encode(prompt) or ([] if config.start_token is None else [config.start_token])
        if not tokens:
            raise Error("the prompt is empty, and this model has no token to start from; give it some text")
        if len(tokens) > config.context:
            raise Error(
                f"the prompt has {len(tokens)} tokens, but the model's context holds {config.context}; shorten it"
            )
        if not all(0 <= token < config.vocabulary for token in tokens):
            raise Error(
                f"the tokenizer of {self.source.name!r} gives tokens beyond its vocab_size of {config.vocabulary}"
            )
        return tokens

    def load(self, weights: Weights, dtype: DType, device: DeviceLike) -> None:
        # Start and length vary apart, so the cache needs room for the greatest of both, though no call uses it.
        self.model = GPT2(self.config, weights, dtype, device, self.config.context + PROMPT_CHUNK)

    def generate(self, prompt: Sequence[int], max_tokens: int) -> Iterator[int]:
        """Stops early after an end token, or when the context is full."""
        last_position, device = self.config.context - 1, self.model.head.device
        for start in range(0, len(prompt) if max_tokens else 0, PROMPT_CHUNK):
            chunk = prompt[start : start + PROMPT_CHUNK]
            tokens = asarray(np.pad(chunk, (0, PROMPT_CHUNK - len(chunk))), device=device)
            token = self._next_token(tokens, symbol(start, last_position), symbol(len(chunk) - 1, PROMPT_CHUNK - 1))
        for position in range(len(prompt), min(len(prompt) + max_tokens, self.config.context + 1)):
            if position > len(prompt):
                token = self._next_token(token, symbol(position - 1, last_position), 0)
            value = int(token)
            yield value
            if value in self.config.end_tokens:
                return

    @jit
    def _next_token(self, tokens: Tensor, start: int, last: int) -> Tensor:
        return argmax(self.model(tokens[: last + 1], start), keepdims=True)
