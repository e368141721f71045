"""Generates the code that keeps the shadow's pages.

A page has one cell until an access ends inside it, and then splits as finely as that needs. So memory that is
copied, or accessed by whole waves, costs little, and memory that nothing touches costs nothing.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from baregpu.host.memory import MAP_FAILED, MAP_PRIVATE_ANONYMOUS
from baregpu.mockgpu.engine.ir import U64, Builder, Value, Variable, where
from baregpu.mockgpu.engine.numerics import maximum, minimum, trailing_zeros
from baregpu.mockgpu.engine.state import Fields
from baregpu.mockgpu.sanitizer.state import (
    CELL_BYTES,
    CHUNK_SHIFT,
    CHUNKS,
    PAGE_BYTES,
    PAGE_SHIFT,
    Page,
    Watcher,
)

PAGES_PER_CHUNK = 1 << CHUNK_SHIFT - PAGE_SHIFT
CHUNK_RECORD_BYTES = PAGES_PER_CHUNK * ctypes.sizeof(Page)
BLOCK_CELLS = 4  # Checked as one vector, so no array is shorter
SPINS_BEFORE_YIELD = 256
_LIBC = {"calloc": 2, "free": 1, "mmap": 6, "munmap": 2, "memcmp": 3, "sched_yield": 0}


class Routine(Builder):
    """A function whose first argument is a Watcher."""

    def __init__(self, further_arguments: int) -> None:
        super().__init__(1 + further_arguments)
        self.watcher = Fields(self.arguments[0], Watcher)
        self.given = self.arguments[1:]

    def invoke(self, name: str, *arguments: Value | int) -> Value:
        """Call another Routine."""
        return self.libc(name, self.watcher.address, *arguments)

    def libc(self, name: str, *arguments: Value | int) -> Value:
        texts = ", ".join(str(self.watcher.address.like(argument)) for argument in arguments)
        return self.value(f"call i64 @{name}({texts}) nobuiltin", U64)

    def atomically(self, operation: str, address: Value, value: Value, ordering: str = "seq_cst") -> Value:
        return self.value(f"atomicrmw {operation} {self.pointer(address)}, {value} {ordering}", U64)

    def load_atomically(self, address: Value) -> Value:
        return self.value(f"load atomic i64, {self.pointer(address)} acquire, align 8", U64)

    @contextmanager
    def between(self, first: Value, end: Value) -> Iterator[Value]:
        with self.count(end - first) as index:
            yield first + index

    @contextmanager
    def each_page(self, key: Value, size: Value) -> Iterator[tuple[Value, Value]]:
        """How far into the range each piece starts, and its size."""
        progress = Variable(size.like(0))
        with self.loop() as done:
            start = progress.get()
            self.jump_if(start >= size, done)
            length = minimum(size - start, PAGE_BYTES - (key + start & PAGE_BYTES - 1))
            progress.set(start + length)
            yield start, length

    def page(self, key: Value, shared: bool) -> Fields:
        """The page of an offset in shared memory, or of a host address."""
        if shared:
            return Fields(self.watcher.at("shared_pages") + (key >> PAGE_SHIFT) * ctypes.sizeof(Page), Page)
        slot = chunk_slot(self, key)
        chunk = Variable(self.load_atomically(slot))
        with self.when(chunk.get().eq(0), rarely=True):
            chunk.set(self.invoke("add_chunk", slot))
        return Fields(chunk.get() + (key >> PAGE_SHIFT & PAGES_PER_CHUNK - 1) * ctypes.sizeof(Page), Page)

    @contextmanager
    def locked(self, page: Fields, shared: bool = False) -> Iterator[None]:
        """The body must fall off its end. Shared memory has one thread, and needs no lock."""
        if not shared:
            with self.when(self.atomically("xchg", page.at("lock"), self.constant(1), "acquire").ne(0), rarely=True):
                self.invoke("wait_for_lock", page.at("lock"))
        yield
        if not shared:
            self.emit(f"store atomic i64 0, {self.pointer(page.at('lock'))} release, align 8")

    def allocate(self, size: Value) -> Value:
        memory = self.libc("calloc", maximum(size, BLOCK_CELLS * CELL_BYTES), 1)
        self.trap_if(memory.eq(0))
        return memory

    def trap_if(self, out_of_memory: Value) -> None:
        with self.when(out_of_memory, rarely=True):
            self.emit("call void @llvm.trap()")


def chunk_slot(b: Routine, host: Value) -> Value:
    return b.watcher["chunks"] + (host >> CHUNK_SHIFT & CHUNKS - 1) * 8


class Cell(NamedTuple):
    owner: Value
    stamp: Value

    @staticmethod
    def load(address: Value) -> "Cell":
        return Cell(address.builder.load(address), address.builder.load(address + 8))

    def store(self, address: Value) -> None:
        address.builder.store(address, self.owner)
        address.builder.store(address + 8, self.stamp)


class Side:
    """A page's "writers" or its "readers"."""

    def __init__(self, b: Routine, page: Fields, name: str) -> None:
        self.b, self.page, self.name = b, page, name
        self.others, self.depth = f"other_{name}", f"{name}_depth"

    @property
    def array_bytes(self) -> Value:
        return self.b.constant(CELL_BYTES) << self.page[self.depth]

    def ends(self, offset: Value, size: Value) -> tuple[Value, Value]:
        """The first and the last cell that a range touches."""
        shift = PAGE_SHIFT - self.page[self.depth]
        return offset >> shift, offset + size - 1 >> shift

    @contextmanager
    def each_cell(self, offset: Value, size: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Each cell's offset in an array, and the part of the range that it covers, counted from the range's start."""
        shift, end = PAGE_SHIFT - self.page[self.depth], offset + size
        first, last = self.ends(offset, size)
        with self.b.between(first, last + 1) as index:
            yield (
                index * CELL_BYTES,
                maximum(index << shift, offset) - offset,
                minimum(index + 1 << shift, end) - offset,
            )

    def fit(self, offset: Value, size: Value, shared: bool) -> None:
        """Make cells that end where the range does."""
        depth = PAGE_SHIFT - trailing_zeros(offset | size | PAGE_BYTES).to(U64)
        with self.b.when((depth > self.page[self.depth]) | self.page[self.name].eq(0), rarely=True):
            self.b.invoke("split", self.page.at(self.depth), depth)
            self._note_untidy(shared)

    def other_cells(self, shared: bool) -> Value:
        with self.b.when(self.page[self.others].eq(0), rarely=True):
            self.page[self.others] = self.b.allocate(self.array_bytes)
            self._note_untidy(shared)
        return self.page[self.others]

    def drop(self, field: str) -> None:
        with self.b.when(self.page[field].ne(0)):
            self.b.libc("free", self.page[field])
            self.page[field] = 0

    def clear(self) -> None:
        with self.b.when(self.page[self.name].ne(0)):
            self.drop(self.name)
            self.drop(self.others)
            self.page[self.depth] = 0

    def _note_untidy(self, shared: bool) -> None:
        if not shared:
            with self.b.when(self.page["untidy"].eq(0)):
                self.page["untidy"], self.b.watcher["untidy"] = self.b.watcher["untidy"], self.page.address


def cells_ir() -> str:
    declarations = "".join(f"declare i64 @{name}({', '.join(['i64'] * count)})\n" for name, count in _LIBC.items())
    return declarations + _add_chunk() + _wait_for_lock() + _split() + _forget() + _forget_shared()


def _add_chunk() -> str:
    b = Routine(1)
    (slot,) = b.given
    chunk = b.libc("mmap", 0, CHUNK_RECORD_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, MAP_PRIVATE_ANONYMOUS, -1, 0)
    b.trap_if(chunk.eq(MAP_FAILED))
    pair = b.value(f"cmpxchg {b.pointer(slot)}, i64 0, {chunk} acq_rel acquire", U64)
    rival = b.value(f"extractvalue {{i64, i1}} {pair.name}, 0", U64)
    with b.when(rival.ne(0)):
        b.libc("munmap", chunk, CHUNK_RECORD_BYTES)
    b.leave(where(rival.ne(0), rival, chunk))
    return b.function("add_chunk", "noinline")


def _wait_for_lock() -> str:
    b = Routine(1)
    (lock,) = b.given
    with b.loop() as taken:
        with b.count(b.constant(SPINS_BEFORE_YIELD)), b.when(b.load_atomically(lock).eq(0)):
            b.jump_if(b.atomically("xchg", lock, b.constant(1), "acquire").eq(0), taken)
        b.libc("sched_yield")
    b.leave(0)
    return b.function("wait_for_lock", "noinline")


def _split() -> str:
    """`split(side, depth)`, where `side` is the address of a depth, which the two arrays follow."""
    b = Routine(2)
    side, wanted = b.given
    old_depth = b.load(side)
    depth = maximum(wanted, old_depth)
    for slot, is_needed in ((side + 8, True), (side + 16, False)):
        old = b.load(slot)
        with b.when(old.ne(0) | is_needed):
            new = b.allocate(b.constant(CELL_BYTES) << depth)
            with b.when(old.ne(0)):
                with b.count(b.constant(1) << depth) as index:
                    b.store(new + index * CELL_BYTES, b.load(old + (index >> depth - old_depth) * CELL_BYTES, U64, 2))
                b.libc("free", old)
            b.store(slot, new)
    b.store(side, depth)
    b.leave(0)
    return b.function("split", "noinline")


def _clear(b: Routine, page: Fields) -> None:
    for name in ("writers", "readers"):
        Side(b, page, name).clear()


def _forget() -> str:
    """`forget(host, size)`, for the whole pages of a range."""
    b = Routine(2)
    host, size = b.given
    with b.each_page(host, size) as (start, length):
        has_records = b.load_atomically(chunk_slot(b, host + start)).ne(0)
        with b.when(length.eq(PAGE_BYTES) & has_records):
            page = b.page(host + start, shared=False)
            with b.when((page["writers"] | page["readers"]).ne(0)), b.locked(page):
                _clear(b, page)
    b.leave(0)
    return b.function("forget")


def _forget_shared() -> str:
    b = Routine(0)
    with b.each_page(b.constant(0), b.watcher["shared_bytes"]) as (start, _):
        _clear(b, b.page(start, shared=True))
    b.leave(0)
    return b.function("forget_shared")
