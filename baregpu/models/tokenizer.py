"""Text to tokens, and tokens back to text."""

import abc
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tokenizers

from baregpu.core.errors import Error
from baregpu.models.source import ModelSource, one_line, read_text

END_OF_TEXT = "<|endoftext|>"
INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
LEAD_TOKENS = 8
CHARACTER_BYTES = 4


class Tokenizer(abc.ABC):
    @abc.abstractmethod
    def encode(self, text: str, framed: bool) -> list[int]:
        """`framed` adds what the model expects around a text, such as a start token."""

    @abc.abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens."""

    def pieces(self, new: Iterable[int], before: Sequence[int]) -> Iterator[str]:
        """The text of tokens as they arrive. SentencePiece drops a text's first space, so `before` matters."""
        # A lead that starts inside a character would spoil all the byte tokens that follow it.
        leads = (before[-count:] for count in range(LEAD_TOKENS, LEAD_TOKENS + CHARACTER_BYTES))
        tokens = list(next((lead for lead in leads if not self.decode(lead).startswith(INCOMPLETE)), before))
        shown = len(self.decode(tokens))
        for token in new:
            tokens.append(token)
            # A character's bytes may be spread over several tokens.
            if piece := self.decode(tokens).rstrip(INCOMPLETE)[shown:]:
                shown += len(piece)
                yield piece
        if rest := self.decode(tokens)[shown:]:
            yield rest


class LibraryTokenizer(Tokenizer):
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        # A file may ask for these, and would then change a long or short prompt in silence.
        tokenizer.no_truncation()
        tokenizer.no_padding()

    def encode(self, text: str, framed: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=framed).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))


def read_tokenizer(source: ModelSource, architecture: str) -> Tokenizer:
    whole = source.find("tokenizer.json")
    if whole is None and architecture != "gpt2":
        # The two older files do not say how the text is split, and only GPT-2's way is known.
        raise Error(f"the model {source.name!r} has no tokenizer.json; save its tokenizer with transformers")
    found = [whole] if whole else [source.find("vocab.json"), source.find("merges.txt")]
    texts = [read_text(path) for path in found if path]
    if None in found:
        raise Error(f"the model {source.name!r} has no tokenizer.json, nor vocab.json with merges.txt")
    try:
        return LibraryTokenizer(tokenizers.Tokenizer.from_str(*texts) if whole else _from_parts(*texts))
    except Exception as error:  # the library raises nothing narrower
        raise Error(f"{' with '.join(map(str, found))} is not a tokenizer: {one_line(error)}") from None


def _from_parts(vocabulary: str, merges: str) -> Any:
    pairs = [tuple(line.split()) for line in merges.splitlines() if line.strip() and not line.startswith("#version")]
    tokenizer = tokenizers.ByteLevelBPETokenizer(json.loads(vocabulary), pairs)
    tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer
