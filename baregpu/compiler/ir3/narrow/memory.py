"""Loads and stores, cut into those that the chip has."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from baregpu.compiler.ir3.narrow.codes import Narrow
from baregpu.compiler.ir3.narrow.integers import word_count, wrapped
from baregpu.compiler.ir3.narrow.spans import WORD_BITS
from baregpu.compiler.ir3.narrow.wide import Wide
from baregpu.compiler.ir3.narrow.words import Word, Writer
from baregpu.compiler.ssa.ir import Access, Code, Value
from baregpu.compiler.tile.expr import Space
from baregpu.core.dtypes import DType, uint8, uint16, uint32

LONGEST_RUN = 4
WORD_BYTES = uint32.itemsize


def load(offset: Wide, access: Access, dtype: DType, width: int) -> list[Wide]:
    writer, unit = offset.low.writer, _unit(access, dtype, width)
    words: list[Word] = []
    for _, length, address, part in _runs(offset, access, unit, width * dtype.itemsize // unit.itemsize):
        loaded = Word(writer, Code.LOAD, unit, address, part)
        loaded.width = length
        writer.append(loaded)
        words += [loaded] if length == 1 else elements(writer, loaded)
    if unit is not uint32:
        words = [word.apply(Narrow.WIDEN) for word in words]
    elif dtype.itemsize == 1:
        words = [word >> shift for word in words for shift in range(0, WORD_BITS, dtype.bits)]
    return [wrapped(each, dtype) for each in grouped(words, dtype)]


def store(offset: Wide, access: Access, dtype: DType, values: Sequence[Wide]) -> None:
    writer, unit = offset.low.writer, _unit(access, dtype, len(values))
    words = [word for value in values for word in value.words]
    if unit is not uint32:
        words = [word.apply(Narrow.NARROW) for word in words]
    elif dtype.itemsize == 1:
        parts = [word & 0xFF for word in words]
        words = [a | b << 8 | c << 16 | d << 24 for a, b, c, d in zip(*[iter(parts)] * WORD_BYTES, strict=True)]
    for start, length, (low, *high), part in _runs(offset, access, unit, len(words)):
        run = tuple(words[start : start + length])
        value = run[0] if length == 1 else writer.append(Value(Code.VECTOR, run[0].dtype, length, run))
        writer.append(Value(Code.STORE, unit, length, (low, value, *high), part))


def advanced(access: Access, count: int) -> Access:
    return replace(access, offset=access.offset + count, alignment=math.gcd(access.alignment, count))


def elements(writer: Writer, vector: Value) -> list[Word]:
    return [writer.emit(Code.ELEMENTS, vector.dtype, (vector,), (at,)) for at in range(vector.width)]


def grouped(words: Sequence[Word], dtype: DType) -> list[Wide]:
    count = word_count(dtype)
    return [Wide(words[start : start + count]) for start in range(0, len(words), count)]


def _unit(access: Access, dtype: DType, width: int) -> DType:
    """Bytes go four to a word where they can, since Mesa moves no vectors of them."""
    if dtype.itemsize == 1 and (width % WORD_BYTES or access.alignment % WORD_BYTES):
        return uint8
    return uint16 if dtype.itemsize == 2 else uint32


def _runs(offset: Wide, access: Access, unit: DType, count: int) -> Iterator[tuple[int, int, tuple[Word, ...], Access]]:
    """The first unit and the length of each, with its offset's words and its access."""
    address = offset.words
    if len(address) > 1 and (access.array.space is Space.SHARED or offset.fits(WORD_BITS, signed=True)):
        address, access = address[:1], replace(access, signed=not offset.fits(WORD_BITS - 1))
    step = 1 if unit is uint8 else LONGEST_RUN
    for start in range(0, count, step):
        yield start, min(step, count - start), address, advanced(access, start * unit.itemsize)
