"""Generates the search for bytes that nothing wrote."""

from baregpu.mockgpu.engine.ir import U32, U64, Value, Variable, where
from baregpu.mockgpu.engine.numerics import maximum, minimum
from baregpu.mockgpu.engine.state import Fields
from baregpu.mockgpu.pages import GARBAGE_WORD
from baregpu.mockgpu.sanitizer.cells import Cell, Routine, Side
from baregpu.mockgpu.sanitizer.conflicts import is_written, report
from baregpu.mockgpu.sanitizer.state import CELL_BYTES, PAGE_BYTES, PAGE_SHIFT, Contents, Problem, Report

WORD_BYTES = 4


def unwritten_ir() -> str:
    return "".join(_scan(shared) + _suspect(shared) for shared in (False, True))


def _scan(shared: bool) -> str:
    """`scan(key, size, for_unwritten)`: the offset of the first byte that is unwritten, or that is not, or `size`."""
    b = Routine(3)
    key, size, wanted = b.given
    for_unwritten, found, contents = wanted.ne(0), Variable(size), b.watcher["contents"]
    if not shared:
        with b.when(contents.eq(Contents.WRITTEN)):
            b.leave(where(for_unwritten, size, 0))
    with b.each_page(key, size) as (piece, length):
        page, stop = b.page(key + piece, shared), b.new_name()

        def conclude(unwritten: Value, offset: Value, stop: str = stop) -> None:
            with b.when(unwritten.eq(for_unwritten)):
                found.set(offset)
                b.jump(stop)

        with b.locked(page, shared):
            with Side(b, page, "writers").each_cell(key + piece & PAGE_BYTES - 1, length) as (place, start, end):
                unwritten, following = _lacks_writer(b, page, place, shared), b.new_name()
                if not shared:
                    with b.when(unwritten & contents.eq(Contents.GUESSED)):
                        first = key + piece + start
                        with b.between(first >> 2, (key + piece + end - 1 >> 2) + 1) as word:
                            conclude(_holds_garbage(b, page, word << 2), maximum(word << 2, first) - key)
                        b.jump(following)
                conclude(unwritten, piece + start)
                b.place(following)
            b.place(stop)
        with b.when(found.get().ne(size)):
            b.leave(found.get())
    b.leave(size)
    return b.function(f"scan_{_space(shared)}", "noinline")


def _lacks_writer(b: Routine, page: Fields, place: Value, shared: bool) -> Value:
    lacks = Variable(page["writers"].eq(0))
    with b.when(~lacks.get()):
        lacks.set(~is_written(b, Cell.load(page["writers"] + place), shared))
    return lacks.get()


def _holds_garbage(b: Routine, page: Fields, host: Value) -> Value:
    """Whether those bytes of a word that have no writer are as the mock left them."""
    difference, shift = Variable((b.load(host, U32) ^ GARBAGE_WORD).to(U64)), PAGE_SHIFT - page["writers_depth"]
    with b.when(shift < 2, rarely=True), b.count(b.constant(WORD_BYTES)) as byte:
        place = ((host + byte & PAGE_BYTES - 1) >> shift) * CELL_BYTES
        with b.when(~_lacks_writer(b, page, place, shared=False)):
            difference.set(difference.get() & ~(b.constant(0xFF) << byte * 8))
    return difference.get().eq(0)


def _suspect(shared: bool) -> str:
    """`suspect(address, host, size, stamp)` notes the first read of a whole `unit` that nothing wrote.

    A unit is a word, or a lane's access if that is less: the padding of a structure may be loaded with its members.
    """
    b = Routine(4)
    address, host, size, stamp = b.given
    key, unit, scan = address if shared else host, b.watcher["unit"], f"scan_{_space(shared)}"
    if shared:
        with b.when(address - b.watcher["prepared_start"] < b.watcher["prepared_bytes"]):
            b.leave(0)
    progress = Variable(size.like(0))
    with b.loop() as done:
        b.jump_if(Fields(b.watcher.at("suspected"), Report)["problem"].ne(Problem.NONE) | unit.eq(0), done)
        start = progress.get() + b.invoke(scan, key + progress.get(), size - progress.get(), 1)
        start = start + unit - 1 & -unit
        b.jump_if(start >= size, done)
        length = minimum(unit, size - start)
        with b.when(b.invoke(scan, key + start, length, 0).eq(length)):
            report(b, "suspected", Problem.UNWRITTEN, address + start, stamp, shared, b.constant(0))
        progress.set(start + length)
    b.leave(0)
    return b.function(f"suspect_{_space(shared)}", "noinline")


def _space(shared: bool) -> str:
    return "shared" if shared else "global"
