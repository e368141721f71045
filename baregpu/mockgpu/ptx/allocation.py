"""Gives registers their places in a warp's state.

PTX has a new register for almost every result, and a state with them all would not fit the host's cache.
One that is written and then read within a stretch that no branch enters shares its place with others like it.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from baregpu.mockgpu.ptx import layout
from baregpu.mockgpu.ptx.operands import Register


def allocate(registers: Sequence[Register], entries: Sequence[int]) -> int:
    """Returns the size of the state. `entries` are the sorted targets."""
    end = layout.REGISTERS
    free: dict[int, list[int]] = {layout.WORD: [], layout.ROW: [], 2 * layout.ROW: []}
    expiring: dict[int, list[Register]] = defaultdict(list)
    spare_words: list[int] = []
    reached = 0
    for register in sorted(registers, key=lambda one: one.first):
        if register.offset:
            continue
        for index in range(reached, register.first):
            for expired in expiring.pop(index, ()):
                free[_size(expired)].append(expired.offset)
        reached, size = register.first, _size(register)
        shares = is_brief(register, entries)
        if shares:
            expiring[register.last].append(register)
        if shares and free[size]:
            register.offset = free[size].pop()
        elif size == layout.WORD and spare_words:
            register.offset = spare_words.pop()
        else:
            register.offset, end = end, end + max(size, layout.ROW)
            spare_words += range(register.offset + size, end, layout.WORD)
    return end


def is_brief(register: Register, entries: Sequence[int]) -> bool:
    if register.is_live_in or register.is_kept:
        return False
    return bisect.bisect_right(entries, register.first) == bisect.bisect_right(entries, register.last)


def _size(register: Register) -> int:
    return layout.WORD if register.bits == 1 else max(1, register.bits // 32) * layout.ROW
