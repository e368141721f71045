"""Turns byte offsets into the operands of loads and stores, with as little as possible left to do inside loops.

Afterwards a LOAD's operands are its address, and a STORE's are its address and then its value. `arg` is a `Place`.

| Address | Reaches |
|---|---|
| A word | That byte of shared memory, plus `offset` |
| A low and a high word | That byte of global memory, plus `offset` |
| Those, and an index | `(index << shift) + offset` elements further, which the chip sums in 64 bits without a sign |
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from baregpu.compiler.ir3.machine import ELEMENT_OFFSETS, SHIFTS
from baregpu.compiler.ir3.motion import room_for_invariants, span, thread_registers
from baregpu.compiler.ir3.narrow.codes import Narrow
from baregpu.compiler.ir3.narrow.spans import ONES
from baregpu.compiler.ir3.narrow.wide import Wide
from baregpu.compiler.ir3.narrow.words import Word
from baregpu.compiler.ir3.sums import Sum, SumWriter
from baregpu.compiler.ssa.ir import Code, Function, Value
from baregpu.compiler.tile.expr import Array, Space
from baregpu.core.dtypes import uint32
from baregpu.core.units import align_up

GLOBAL_REACH, SHARED_REACH = 1024, 4096
"""Of an instruction's own offset, as far as Mesa goes (ir3_a6xx.c, ir3_nir.c)."""
CROWD = 4
"""So many accesses within reach of each other repay the three instructions of a 64-bit sum."""
LONG_LOOP = 8
"""So many steps repay such a sum before the loop."""


@dataclass(frozen=True, slots=True)
class Place:
    array: Array
    offset: int = 0
    shift: int = 0

    def __str__(self) -> str:
        return f"{self.array.name} << {self.shift} + {self.offset}"


def choose_addresses(function: Function) -> None:
    """Balances the comparisons of masks too, whose sums have the same terms."""
    _AddressWriter(function).rewrite(function.body)


def shared_layout(function: Function) -> tuple[dict[Array, int], int]:
    """Where each shared array starts, and the bytes of them all."""
    offsets, end = {}, 0
    for array in function.shared:
        offsets[array] = function.shared_offsets.get(array, align_up(end, array.alignment))
        end = max(end, offsets[array] + array.size * array.dtype.itemsize)
    return offsets, end


class _Site(NamedTuple):
    """An access with an offset of one word."""

    array: Array
    total: Sum
    loop: Value | None
    depth: int
    """How many loops lie around it."""

    @property
    def neighbourhood(self) -> tuple[object, ...]:
        return self.array, self.total.terms, self.loop, _anchor(self.total.constant)


class _AddressWriter(SumWriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function.body)
        self.numbers = {array: number for number, array in enumerate(function.parameters)}
        self.shared_offsets, _ = shared_layout(function)
        self.registers = thread_registers(function)
        self.sites: dict[Value, _Site] = {}
        for access, (loop, depth) in self.accesses.items():
            if len(offset := _offset_words(access)) == 1:
                terms, constant = self.sum(offset[0])
                self.sites[access] = _Site(access.arg.array, Sum(terms, constant + access.arg.offset), loop, depth)
        self.neighbours = Counter(site.neighbourhood for site in self.sites.values())
        self.bases: dict[Value, set[object]] = {}
        """The addresses that each loop keeps, in two registers each."""

    def prepare(self, value: Value) -> None:
        if value in self.accesses:
            stored = value.operands[1:2] if value.op is Code.STORE else ()
            address, value.arg = self.address(value)
            value.operands = (*address, *stored)
        elif isinstance(value, Word) and value.op is Narrow.LESS_S:
            self.balance(value)

    def address(self, access: Value) -> tuple[tuple[Word, ...], Place]:
        array, size, offset = access.arg.array, access.dtype.itemsize, Wide(_offset_words(access))
        site = self.sites.get(access)
        if site is None:
            return self.pointer(array, offset, access.arg.offset)
        terms, constant = site.total
        if array.space is Space.SHARED:
            return self.shared(array, Sum(terms, constant + self.shared_offsets[array]))
        near = Sum(terms, _anchor(constant))
        if near.fits_word and (not terms or self.neighbours[site.neighbourhood] >= CROWD):
            return self.moved(array, near), Place(array, constant - near.constant)
        if not terms or array.size * array.dtype.itemsize > ONES * size or access.arg.offset % size:
            return self.pointer(array, offset.resized(2, access.arg.signed), access.arg.offset)
        if math.gcd(constant, *(factor for _, factor in terms)) % size:
            shift = Narrow.SHIFT_RIGHT_S if access.arg.signed else Narrow.SHIFT_RIGHT_U
            whole = Sum(((offset.low.apply(shift, size.bit_length() - 1), size),), access.arg.offset)
            return self.indexed(array, Sum(()), whole, size)
        return self.indexed(array, *self.divided(site, size), size)

    def divided(self, site: _Site, size: int) -> tuple[Sum, Sum]:
        """What is added to the array's address before the innermost loop, and what is left for the index."""
        terms, constant = site.total
        if site.loop is not None and span(site.loop.operands[0])[1] >= LONG_LOOP:
            split = self.invariant_terms(terms, site.depth)
            rest = constant % (len(ELEMENT_OFFSETS) * size)
            before, within = Sum(terms[:split], constant - rest), Sum(terms[split:], rest)
            bases = self.bases.setdefault(site.loop, set())
            has_room = 2 * len(bases) < room_for_invariants(site.loop, self.registers) or (site.array, before) in bases
            if has_room and within.terms and within.bounds[0] >= 0 and within.fits_word and before.fits_word:
                bases.add((site.array, before))
                return before, within
        return Sum(()), site.total

    def indexed(self, array: Array, before: Sum, within: Sum, size: int) -> tuple[tuple[Word, ...], Place]:
        """`within` is not negative when the access runs, whatever its bounds say."""
        constant = within.constant // size
        shift = offset = 0
        if size == uint32.itemsize:  # Mesa's examples and captures show these fields only with words.
            shift = min(_trailing_zeros(math.gcd(*(factor for _, factor in within.terms)) // size), SHIFTS[-1])
            offset = constant % len(ELEMENT_OFFSETS)
        if within.bounds[0] < offset * size:  # The index has no sign.
            offset %= 1 << shift
        if constant != offset:
            shift = min(shift, _trailing_zeros(constant - offset))
        index = Sum(tuple((word, factor // size >> shift) for word, factor in within.terms), constant - offset >> shift)
        return (*self.moved(array, before), self.word(index)), Place(array, offset, shift)

    def pointer(self, array: Array, offset: Wide, constant: int) -> tuple[tuple[Word, ...], Place]:
        anchor = _anchor(constant)
        return (self.start(array) + offset + anchor).words, Place(array, constant - anchor)

    def shared(self, array: Array, total: Sum) -> tuple[tuple[Word, ...], Place]:
        offset = total.constant % SHARED_REACH
        if total.bounds[0] < offset:  # No source says that the chip's sum wraps.
            offset = 0
        return (self.word(Sum(total.terms, total.constant - offset)),), Place(array, offset)

    def start(self, array: Array) -> Wide:
        return Wide(self.emit(Code.ARGUMENT, uint32, (), (self.numbers[array], half)) for half in range(2))

    def moved(self, array: Array, distance: Sum) -> tuple[Word, ...]:
        if distance == Sum(()):
            return self.start(array).words
        return (self.start(array) + Wide([self.word(distance)]).resized(2, distance.bounds[0] < 0)).words


def _offset_words(access: Value) -> list[Word]:
    low, *rest = access.operands
    return [word for word in (low, *rest[access.op is Code.STORE :]) if isinstance(word, Word)]


def _anchor(constant: int) -> int:
    """The part of an offset that an instruction cannot hold."""
    return constant - constant % GLOBAL_REACH if abs(constant) >= GLOBAL_REACH else 0


def _trailing_zeros(number: int) -> int:
    return (number & -number).bit_length() - 1
