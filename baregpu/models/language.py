"""The public face of language models."""

import contextlib
import operator
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence

from baregpu.core.dtypes import DType, as_dtype, bfloat16, float16, float32
from baregpu.core.errors import Error
from baregpu.models.chat import Message
from baregpu.models.decoder import NO_TOKEN, Decoder
from baregpu.models.files import ModelFiles
from baregpu.models.sampling import Sampler
from baregpu.models.source import ModelSource
from baregpu.models.weights import Weights
from baregpu.tensor.placement import DeviceLike, resolve
from baregpu.tensor.tensor import Tensor

DTYPES = (float32, float16, bfloat16)
DEFAULT_MAX_TOKENS = 256
MAX_RESERVED_TOKENS = 512
"""Of those yet to be made. Each size of the cache is compiled, but a text may end long before max_tokens."""

Prompt = str | Sequence[Message]


class LanguageModel:
    """GPT-2 or a model of the Llama family, with its tokenizer. Make one with `from_pretrained`."""

    def __init__(self, files: ModelFiles, weights: Weights, dtype: DType, device: DeviceLike) -> None:
        self._files = files
        self.device = resolve(device)
        self._decoder = Decoder(files.config, weights, dtype, self.device)
        self._lock = threading.Lock()
        self.context_length = files.config.context
        self.end_tokens = files.end_tokens

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str], *, device: DeviceLike = None, dtype: DType = float32
    ) -> "LanguageModel":
        """`name` is a folder, a GGUF file, a model on the Hugging Face hub, or OWNER/REPOSITORY/FILE.gguf there.

        With a list of devices, each holds a share of every layer.
        """
        if as_dtype(dtype) not in DTYPES:
            raise TypeError(f"dtype must be one of {', '.join(map(str, DTYPES))}, not {dtype}")
        place = resolve(device)  # before any download
        files = ModelFiles(ModelSource(name))
        return cls(files, files.weights(), as_dtype(dtype), place)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> str:
        """What follows a text, or the assistant's answer to a list of {"role": ..., "content": ...}."""
        return "".join(self.stream(prompt, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed))

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Iterator[str]:
        """The text of `generate`, a piece at a time as it is made."""
        tokens = self.encode(prompt)
        new = self.generate_tokens(tokens, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
        return self._files.tokenizer.pieces(new, tokens if isinstance(prompt, str) else ())

    def generate_tokens(
        self,
        tokens: Iterable[int],
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Stops early after an end token, or when the context is full."""
        if operator.index(max_tokens) < 0:
            raise ValueError(f"max_tokens must be 0 or more, not {max_tokens}")
        return self._continued(self._as_prompt(tokens), max_tokens, Sampler(temperature, top_p, seed))

    def logits(self, tokens: Iterable[int]) -> Tensor:
        """Of the token that follows, on the first device."""
        prompt = self._as_prompt(tokens)
        with self._turn():
            return self._decoder.predict(prompt)[0]

    def encode(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, str):
            if not isinstance(prompt, list | tuple) or not all(map(_is_message, prompt)):
                raise TypeError('a prompt is a str, or a list of {"role": str, "content": str}')
            if not prompt:
                raise ValueError("a conversation needs at least one message")
        return self._files.encode(prompt)

    def decode(self, tokens: Iterable[int]) -> str:
        """Without special tokens."""
        return self._files.tokenizer.decode(self._as_tokens(tokens))

    def _as_tokens(self, tokens: Iterable[int]) -> list[int]:
        numbers, vocabulary = list(map(operator.index, tokens)), self._files.config.vocabulary
        if strangers := [number for number in numbers if not 0 <= number < vocabulary]:
            raise ValueError(f"token {strangers[0]} is outside the vocabulary of {vocabulary}")
        return numbers

    def _as_prompt(self, tokens: Iterable[int]) -> list[int]:
        if not (numbers := self._as_tokens(tokens)):
            raise ValueError("there must be at least one token to start from")
        self._files.check_length(numbers)
        return numbers

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Error:
                self._decoder.forget()  # work that was queued may never have run
                raise

    def _continued(self, tokens: list[int], max_tokens: int, sampler: Sampler) -> Iterator[int]:
        expected = len(tokens) + min(max_tokens, MAX_RESERVED_TOKENS)
        for _ in range(min(max_tokens, self.context_length + 1 - len(tokens))):
            with self._turn():
                self._decoder.reserve(expected)
                logits, likeliest = self._decoder.predict(tokens)
                if (best := int(likeliest)) == NO_TOKEN:
                    raise Error(
                        f"the logits of {self._files.name!r} are not finite; "
                        "its weights are damaged or, in float16, need bfloat16 or float32"
                    )
                tokens.append(sampler.choose(logits, best))
            yield tokens[-1]
            if tokens[-1] in self.end_tokens:
                return


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("role"), str) and isinstance(value.get("content"), str)
