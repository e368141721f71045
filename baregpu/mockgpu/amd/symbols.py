"""Kernels' names, for reports. ROCr loads a code object's segments whole, so its dynamic symbols are in GPU memory."""

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

from elftools.elf.enums import ENUM_D_TAG, ENUM_P_TYPE_BASE

from baregpu.autogen import amdhsa
from baregpu.core.elf import DYNAMIC, HEADER, MAGIC, SEGMENT, SYMBOL
from baregpu.core.units import KIB
from baregpu.mockgpu.engine.runner import remember
from baregpu.mockgpu.memory import Access, AddressSpace, MemoryFault

LOAD_ALIGNMENT = 4 * KIB
MAX_HEADER_DISTANCE = 1 << 26
"""Only symbols, metadata and constants lie between the header and a descriptor."""
MAX_SEGMENTS = MAX_DYNAMIC_ENTRIES = 64
MAX_SYMBOLS = 1 << 18
MAX_NAME_BYTES = 1024
MAX_REMEMBERED = 4096
DESCRIPTOR_SUFFIX = ".kd"


class _Place(NamedTuple):
    """Each is an address."""

    image: int
    symbol: int
    strings: int


class KernelNames:
    def __init__(self, space: AddressSpace) -> None:
        self._space = space
        self._places: dict[tuple[int, bytes], _Place | None] = {}

    def name(self, descriptor: int) -> str:
        """Of the kernel whose descriptor lies there, or nothing. Any of this memory may be garbage."""
        try:
            key = descriptor, self._space.read(descriptor, ctypes.sizeof(amdhsa.kernel_descriptor_t))
            # The symbol is read again each time, since another code object may have taken this one's place.
            if key not in self._places or (self._places[key] and not self._name_at(self._places[key], descriptor)):
                remember(self._places, key, self._search(descriptor), MAX_REMEMBERED)
            return self._name_at(self._places[key], descriptor)
        except MemoryFault:
            return ""

    def _name_at(self, place: _Place | None, descriptor: int) -> str:
        if place is None:
            return ""
        name, *_, value, _ = SYMBOL.unpack(self._space.read(place.symbol, SYMBOL.size))
        if place.image + value != descriptor:
            return ""
        start = place.strings + name
        text = self._space.read(start, min(MAX_NAME_BYTES, self._space.find(start, Access.READ).end - start))
        return text.partition(b"\0")[0].decode(errors="replace").removesuffix(DESCRIPTOR_SUFFIX)

    def _search(self, descriptor: int) -> _Place | None:
        first = max(self._space.find(descriptor, Access.READ).start, descriptor - MAX_HEADER_DISTANCE)
        pages = range(descriptor - descriptor % LOAD_ALIGNMENT, first - 1, -LOAD_ALIGNMENT)
        image = next((page for page in pages if self._space.read(page, len(MAGIC)) == MAGIC), None)
        if image is None:
            return None
        tables = dict(self._dynamic_entries(image))
        symbols, strings = (image + tables.get(ENUM_D_TAG[tag], 0) for tag in ("DT_SYMTAB", "DT_STRTAB"))
        # No entry has their number, but linkers put the strings behind them.
        count = min(max(strings - symbols, 0) // SYMBOL.size, MAX_SYMBOLS)
        for index, (*_, value, _) in enumerate(SYMBOL.iter_unpack(self._space.read(symbols, count * SYMBOL.size))):
            if image + value == descriptor:
                return _Place(image, symbols + index * SYMBOL.size, strings)
        return None

    def _dynamic_entries(self, image: int) -> Iterator[tuple[int, int]]:
        _, _, _, _, _, segments, _, _, _, _, count, *_ = HEADER.unpack(self._space.read(image, HEADER.size))
        table = self._space.read(image + segments, min(count, MAX_SEGMENTS) * SEGMENT.size)
        for kind, _, _, address, _, size, *_ in SEGMENT.iter_unpack(table):
            if kind == ENUM_P_TYPE_BASE["PT_DYNAMIC"]:
                count = min(size // DYNAMIC.size, MAX_DYNAMIC_ENTRIES)
                yield from DYNAMIC.iter_unpack(self._space.read(image + address, count * DYNAMIC.size))
