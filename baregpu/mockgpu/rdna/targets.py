"""A hash table from the address and mode that a wave jumps to, to the step there. Python fills it; handlers search."""

from array import array

from baregpu.mockgpu.engine.ir import Value, Variable
from baregpu.mockgpu.engine.state import Status
from baregpu.mockgpu.engine.steps import StepBuilder
from baregpu.mockgpu.rdna import layout
from baregpu.native.loader import address_of

ROW_WORDS = 3  # The address, the mode, and the step, which is 0 in a free row
FIRST_ROWS = 16


class Targets:
    """No wave may run while it changes. At least half of the rows are free, so every search ends."""

    def __init__(self) -> None:
        self._steps: dict[tuple[int, int], int] = {}
        self._head = array("Q", (0, 0))  # Where the rows are, and their number less one
        self.address = address_of(self._head)
        self._rebuild(FIRST_ROWS)

    def add(self, address: int, mode: int, step: int) -> None:
        if (address, mode) in self._steps:
            return
        self._steps[address, mode] = step
        self._insert(address, mode, step)
        if 2 * len(self._steps) > self._head[1]:
            self._rebuild(4 * (self._head[1] + 1))

    def _rebuild(self, count: int) -> None:
        self._rows = array("Q", (0,)) * (ROW_WORDS * count)
        self._head[0], self._head[1] = address_of(self._rows), count - 1
        for place, step in self._steps.items():
            self._insert(*place, step)

    def _insert(self, address: int, mode: int, step: int) -> None:
        index = address // layout.WORD + mode
        while self._rows[(row := ROW_WORDS * (index & self._head[1])) + 2]:
            index += 1
        self._rows[row : row + ROW_WORDS] = array("Q", (address, mode, step))


def find_step(s: StepBuilder, address: Value, mode: Value) -> Value:
    """If the table lacks it, the wave asks Python, and then starts this step again."""
    head = s.load(s.wave.address + layout.TARGETS)
    rows, last = s.load(head), s.load(head + 8)
    index = Variable((address >> 2) + mode)
    with s.loop() as found:
        row = rows + (index.get() & last) * (8 * ROW_WORDS)
        step = s.load(row + 16)
        with s.when(step.eq(0), rarely=True):
            s.worker["fault_address"], s.worker["fault_access"], s.worker["fault_lane"] = address, mode, 0
            s.fail(Status.UNKNOWN_TARGET)
        s.jump_if(s.load(row).eq(address) & s.load(row + 8).eq(mode), found)
        index.set(index.get() + 1)
    return step
