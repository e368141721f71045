"""The tokenizer that a GGUF file carries. It gives the tokens that llama.cpp gives (llama-vocab.cpp).

The merging is done here: no library takes SentencePiece's bare scores, and a second copy of the
vocabulary inside `tokenizers` would be a tenth of a small quantised model.
"""

import abc
import heapq
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from baregpu.core.errors import Error
from baregpu.models.settings import Settings
from baregpu.models.tokenizer import Tokenizer

PREFIX = "tokenizer.ggml"
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
HIDDEN = (TokenType.CONTROL, TokenType.UNKNOWN)
TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")
"""Many files name only one of their end tokens, so llama.cpp also knows them by their text."""

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "falcon3")
PATTERNS = {
    name: patterns
    for names, patterns in [
        (["default"], [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
        (["gpt-2", "olmo"], [_GPT2]),
        (["smollm", "starcoder", "refact"], [r"\p{N}", _GPT2]),
        ([*_LLAMA3, "smaug-bpe", "dbrx"], [rf"{_WORD}|\p{{N}}{{1,3}}|{_REST}"]),
        (["qwen2", "deepseek-r1-qwen"], [rf"{_WORD}|\p{{N}}|{_REST}"]),
    ]
    for name in names
}
"""What cuts a text into words, one after the other, for each value of tokenizer.ggml.pre."""


def gguf_tokenizer(metadata: Settings) -> "GgufTokenizer":
    model = metadata.choice(f"{PREFIX}.model", None, ("gpt2", "llama"))
    return _BytePairs(metadata) if model == "gpt2" else _SentencePiece(metadata)


class GgufTokenizer(Tokenizer):
    _usual: Mapping[str, int] = {}
    """The named tokens of a file that does not name them."""

    def __init__(self, metadata: Settings, adds_start: bool) -> None:
        self._pieces: list[str] = metadata.items(f"{PREFIX}.tokens", str)
        self._tokens = {piece: token for token, piece in enumerate(self._pieces)}
        self._types: list[int] = self._per_token(metadata, "token_type", int, TokenType.NORMAL)
        self._special = {
            piece: token
            for token, (piece, kind) in enumerate(zip(self._pieces, self._types, strict=True))
            if piece and (kind in (*HIDDEN, TokenType.USER_DEFINED) or piece in TURN_ENDS)
        }
        self._special_pattern = re.compile(
            f"({'|'.join(map(re.escape, sorted(self._special, key=len, reverse=True))) or '(?!)'})"
        )
        named = {
            name: metadata.tokens(f"{PREFIX}.{name}_token_id", self._usual.get(name))
            for name in ("bos", "eos", "eot", "eom")
        }
        for name, tokens in named.items():
            if not all(0 <= token < len(self._pieces) for token in tokens):
                raise metadata.error(f"{PREFIX}.{name}_token_id is beyond the {len(self._pieces)} tokens")
        self._before = named["bos"] if metadata.flag(f"{PREFIX}.add_bos_token", adds_start) else ()
        self._after = named["eos"] if metadata.flag(f"{PREFIX}.add_eos_token", False) else ()
        by_text = [self._special[piece] for piece in TURN_ENDS if piece in self._special]
        self.end_tokens = tuple(dict.fromkeys([*named["eos"], *named["eot"], *named["eom"], *by_text]))
        self.named_pieces = {f"{name}_token": self._pieces[tokens[0]] for name, tokens in named.items() if tokens}

    def _per_token(self, metadata: Settings, key: str, kind: type, default: Any) -> list[Any]:
        values = metadata.items(f"{PREFIX}.{key}", kind, [default] * len(self._pieces))
        if len(values) != len(self._pieces):
            raise metadata.error(f"{PREFIX}.{key} has {len(values)} items for {len(self._pieces)} tokens")
        return values

    def encode(self, text: str, framed: bool) -> list[int]:
        tokens = []
        for part in filter(None, self._special_pattern.split(text)):
            tokens += [self._special[part]] if part in self._special else self._encode_plain(part)
        return [*self._before, *tokens, *self._after] if framed else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        known = [token for token in tokens if token < len(self._pieces)]  # embeddings are often padded
        shown = [token for token in known if self._types[token] not in HIDDEN and self._pieces[token] not in TURN_ENDS]
        return b"".join(map(self._bytes_of, shown)).decode(errors="replace")

    @abc.abstractmethod
    def _encode_plain(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def _bytes_of(self, token: int) -> bytes: ...


def _byte_letters() -> dict[str, bytes]:
    """GPT-2 writes a printable byte as itself, and the others as the letters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    codes = zip([*printable, *range(256, 256 + len(others))], [*printable, *others], strict=True)
    return {chr(code): bytes([byte]) for code, byte in codes}


_BYTE_LETTERS = _byte_letters()


def _merged(text: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """From single characters, join the neighbours of the lowest rank, the leftmost of equals, while any have one."""
    ends = {start: start + 1 for start in range(len(text))}
    starts = {end: start for start, end in ends.items()}
    queue: list[tuple[float, int, int, int]] = []

    def offer(middle: int) -> None:
        if middle in starts and middle in ends:
            start, end = starts[middle], ends[middle]
            if (place := rank(text[start:middle], text[middle:end])) is not None:
                heapq.heappush(queue, (place, start, middle, end))

    for middle in range(1, len(text)):
        offer(middle)
    while queue:
        _, start, middle, end = heapq.heappop(queue)
        if ends.get(start) == middle and ends.get(middle) == end:
            del starts[middle], ends[middle]
            ends[start], starts[end] = end, start
            offer(start)
            offer(end)
    return [text[start:end] for start, end in ends.items()]


class _BytePairs(GgufTokenizer):
    def __init__(self, metadata: Settings) -> None:
        splitting = metadata.choice(f"{PREFIX}.pre", "default", PATTERNS)
        super().__init__(metadata, adds_start=splitting in _LLAMA3)
        self._whole_words = splitting in _LLAMA3
        # As sorted numbers, the merges take a tenth of the memory of a dict.
        merges = metadata.items(f"{PREFIX}.merges", str, [])
        pairs = np.fromiter((self._pair(*merge.partition(" ")[::2]) for merge in merges), np.int64, len(merges))
        self._pairs, self._ranks = np.unique(pairs, return_index=True)
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[splitting]]
        as_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._splitter = pre_tokenizers.Sequence([*splits, as_letters])

    def _encode_plain(self, text: str) -> list[int]:
        pieces: list[str] = []
        for word, _ in self._splitter.pre_tokenize_str(text):
            whole = self._whole_words and word in self._tokens
            for piece in [word] if whole else _merged(word, self._rank):
                pieces += [piece] if piece in self._tokens else piece
        # Some vocabularies lack a few control characters, which their own tokenizers leave out too.
        return [self._tokens[piece] for piece in pieces if piece in self._tokens]

    def _pair(self, left: str, right: str) -> int:
        known = left in self._tokens and right in self._tokens
        return self._tokens[left] * len(self._pieces) + self._tokens[right] if known else -1

    def _rank(self, left: str, right: str) -> float | None:
        pair = self._pair(left, right)
        place = self._pairs.searchsorted(pair)
        return (
            int(self._ranks[place]) if pair >= 0 and place < len(self._pairs) and self._pairs[place] == pair else None
        )

    def _bytes_of(self, token: int) -> bytes:
        piece = self._pieces[token]
        if piece in self._special:
            return piece.encode()
        return b"".join(_BYTE_LETTERS.get(letter) or letter.encode() for letter in piece)


class _SentencePiece(GgufTokenizer):
    _usual: Mapping[str, int] = {"bos": 1, "eos": 2}

    def __init__(self, metadata: Settings) -> None:
        super().__init__(metadata, adds_start=True)
        self._scores: list[float] = self._per_token(metadata, "scores", float, 0.0)
        self._space_first = metadata.flag(f"{PREFIX}.add_space_prefix", True)
        self._byte_tokens = [self._tokens.get(f"<0x{byte:02X}>") for byte in range(256)]
        self._token_bytes = {token: bytes([byte]) for byte, token in enumerate(self._byte_tokens)}

    def _encode_plain(self, text: str) -> list[int]:
        tokens = []
        for piece in _merged((" " * self._space_first + text).replace(" ", SPACE), self._rank):
            found = [self._tokens[piece]] if piece in self._tokens else [self._byte_tokens[b] for b in piece.encode()]
            if None in found:
                raise Error(f"the model's tokenizer has no token for {piece!r}")
            tokens += [token for token in found if token is not None]
        return tokens

    def _rank(self, left: str, right: str) -> float | None:
        token = self._tokens.get(left + right)
        return None if token is None else -self._scores[token]

    def decode(self, tokens: Sequence[int]) -> str:
        return super().decode(tokens).removeprefix(" " * self._space_first)

    def _bytes_of(self, token: int) -> bytes:
        return self._token_bytes.get(token) or self._pieces[token].replace(SPACE, " ").encode()
