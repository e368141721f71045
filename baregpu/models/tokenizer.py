"""Text to tokens, and tokens back to text as they arrive."""

from collections.abc import Sequence

import tokenizers

from baregpu.core.errors import Error
from baregpu.models.source import ModelSource, one_line, read_text

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
END_OF_TEXT = "<|endoftext|>"


class Tokenizer:
    def __init__(self, source: ModelSource) -> None:
        whole = source.find("tokenizer.json")
        parts = [] if whole else [source.find("vocab.json"), source.find("merges.txt")]
        if None in parts:
            raise Error(f"the model {source.name!r} has no tokenizer.json, nor vocab.json with merges.txt")
        text = read_text(whole) if whole else ""
        try:
            if whole:
                self._tokenizer = tokenizers.Tokenizer.from_str(text)
            else:
                self._tokenizer = tokenizers.ByteLevelBPETokenizer(*map(str, parts))
                self._tokenizer.add_special_tokens([END_OF_TEXT])
        except Exception as error:  # the library raises nothing narrower
            raise Error(f"{whole or parts[0]} is not a tokenizer: {one_line(error)}") from None
        # A file may ask for these, and would then change a long or short prompt in silence.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Error("the prompt is not valid UTF-8") from None
        return list(self._tokenizer.encode(text).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))

    def decode_complete(self, tokens: Sequence[int]) -> str:
        """The text that later tokens cannot change: a character's bytes may be spread over several."""
        return self.decode(tokens).rstrip(INCOMPLETE)
