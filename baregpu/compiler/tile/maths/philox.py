"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", 2011)."""

from baregpu.compiler.tile.expr import Expr
from baregpu.core.dtypes import uint32, uint64

ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(half: int, counter_low: Expr, counter_high: Expr, key: Expr) -> Expr:
    """One half of the block. Each operand, and the result, holds two words, with the first in the low bits."""
    words, keys = [*_words(counter_low), *_words(counter_high)], _words(key)
    for _ in range(ROUNDS):
        (low0, high0), (low1, high1) = (_words(words[2 * n].cast(uint64) * MULTIPLIERS[n]) for n in range(2))
        words = [high1 ^ (words[1] ^ keys[0]), low1, high0 ^ (words[3] ^ keys[1]), low0]
        keys = [each + step for each, step in zip(keys, KEY_STEPS, strict=True)]
    return words[2 * half].cast(uint64) | words[2 * half + 1].cast(uint64) << 32


def _words(x: Expr) -> list[Expr]:
    return [x.cast(uint32), (x >> 32).cast(uint32)]
