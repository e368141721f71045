"""Generates the code that frees cells after an operation."""

from baregpu.mockgpu.engine.state import Fields
from baregpu.mockgpu.sanitizer.cells import Cell, Routine, Side
from baregpu.mockgpu.sanitizer.conflicts import is_pending
from baregpu.mockgpu.sanitizer.state import CELL_BYTES, KIND, LAST_PAGE, SERIAL, VAGUE, Page

# The depths from which a page that one operation covered gives up its instructions and threads, to save memory.
COSTLY_DEPTHS = {"writers": 9, "readers": 6}


def tidy_ir() -> str:
    """After an operation, drops the detail that only its own threads needed."""
    b = Routine(0)
    with b.loop() as done:
        b.jump_if(b.watcher["untidy"].eq(LAST_PAGE), done)
        page = Fields(b.watcher["untidy"], Page)
        with b.locked(page):
            b.watcher["untidy"], page["untidy"] = page["untidy"], 0
            for name in COSTLY_DEPTHS:
                _tidy_side(b, Side(b, page, name))
    b.leave(0)
    return b.function("tidy")


def _tidy_side(b: Routine, side: Side) -> None:
    page, own, kept = side.page, b.watcher["serial"], b.new_name()
    cells, others, count = page[side.name], page[side.others], b.constant(1) << page[side.depth]
    with b.when(others.ne(0)):
        with b.count(count) as index:
            last, other = (SERIAL.of(b.load(array + index * CELL_BYTES)) for array in (cells, others))
            with b.when(other.ne(0) & other.ne(last)):
                b.jump_if(other.eq(own) | is_pending(b, other, b.watcher["finished"]), kept)
        side.drop(side.others)
    b.jump_if(page[side.depth] < COSTLY_DEPTHS[side.name], kept)
    first = Cell.load(cells)
    with b.count(count) as index:
        cell = Cell.load(cells + index * CELL_BYTES)
        b.jump_if(SERIAL.of(cell.owner).ne(own) | KIND.of(cell.stamp ^ first.stamp).ne(0), kept)
    side.clear()
    page[side.name] = b.allocate(b.constant(CELL_BYTES))
    Cell(first.owner, first.stamp | VAGUE.at(1)).store(page[side.name])
    b.place(kept)
