"""Random kernels of loops, branches, masks and affine addresses, for comparing one back end with another."""

import contextlib
import random

import numpy as np

from baregpu.compiler.index import Var, lower, upper
from baregpu.compiler.pipeline import compile_tile
from baregpu.compiler.tile.expr import TRUE, Computed, all_of, below, constant, index_value, load, part, where
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.dtypes import int8, int16, int32, uint8, uint16, uint32, uint64

THREADS, GROUPS = 12, 3
SIZE = 1 << 14
SLOTS = 400
DTYPES = [uint8, int8, uint16, int16, uint32, uint32, uint64]
FACTORS = [-300, -8, -1, 1, 1, 2, 3, 4, 16, 70, 512]
SYMBOL = Var("symbol", 11)


class RandomKernel:
    """Each thread mixes what it loads into a few totals, and stores them in places of its own."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.kernel = kernel = TileKernel(f"random{seed}", (GROUPS, 1, 1), (THREADS, 1, 1))
        self.outputs = [kernel.pointer(self.random.choice(DTYPES), SIZE * 4, writable=True, alignment=16) for _ in "ab"]
        self.inputs = [kernel.pointer(self.random.choice(DTYPES), SIZE, alignment=16) for _ in "abc"]
        self.variables = [kernel.group(), kernel.thread(), kernel.scalar(SYMBOL)]
        self.own = (kernel.group() * THREADS + kernel.thread()) * SLOTS * 4
        self.totals = kernel.zeros(uint32, 3)
        self.masks = []
        self.block(depth=0)
        for slot in range(3):
            kernel.store(self.outputs[0], self.own + slot, load(self.totals, slot).cast(self.outputs[0].dtype))

    def index(self):
        total = sum(each * self.random.choice(FACTORS) for each in self.variables if self.random.random() < 0.6)
        if self.random.random() < 0.25:
            total, divisor = total - lower(total), self.random.choice([2, 3, 7, 16])
            total = total // divisor * self.random.choice([1, 5]) + total % divisor * self.random.choice([0, 2])
        return total

    def mask(self):
        if self.masks and self.random.random() < 0.4:
            return self.random.choice(self.masks)
        index = self.index()
        mask = below(index, self.random.randint(lower(index), upper(index) + 1))
        self.masks.append(mask if self.random.random() < 0.7 else all_of([mask, self.mask()]))
        return self.masks[-1]

    def read(self):
        array, width = self.random.choice(self.inputs), self.random.choice([1, 1, 2, 4, 8])
        lane, index = self.kernel.lane(width), self.index() * self.random.choice([1, width])
        index += self.random.choice([-lower(index), 0, 3, -40, 1000])
        if self.random.random() < 0.15:
            index = Computed((load(self.inputs[0], self.kernel.thread()).cast(int32) & 127) - 0, 127).index * width
        total = constant(0, uint32)
        for step in range(self.random.choice([1, 1, 1, 5])):
            place = index + lane.index + step * self.random.choice([width, 64, 700])
            mask = all_of([below(-1, place), below(place, SIZE), self.mask() if self.random.random() < 0.3 else TRUE])
            value = load(array, place, mask)
            if self.random.random() < 0.3:
                value = where(self.random.choice([mask, self.mask()]), value, value.like(0))
            for at in range(width):
                total = total * 3 + (part(value, lane, at) if width > 1 else value).cast(uint32)
        return total

    def write(self):
        array, width = self.random.choice(self.outputs), self.random.choice([1, 2, 4])
        lane, index = self.kernel.lane(width), self.index()
        place = self.own + 4 + (index - lower(index)) % (SLOTS - 1) * width + lane.index
        value = load(self.totals, self.random.randrange(3)) + index_value(lane.index, uint32)
        self.kernel.store(array, place, value.cast(array.dtype), self.mask() if self.random.random() < 0.5 else TRUE)

    def mix(self):
        a, b = (load(self.totals, self.random.randrange(3)) for _ in "ab")
        choices = [
            lambda: a + self.read(),
            lambda: (a << 5 | b >> 27) ^ self.read(),
            lambda: where(self.mask(), a + 1, b),
            lambda: where(a < b, a, b) + (b >> 3 & 255),
            lambda: a + index_value(self.index(), int32).cast(uint32),
        ]
        self.kernel.store(self.totals, self.random.randrange(3), self.random.choice(choices)())

    def block(self, depth):
        for _ in range(self.random.randint(1, 3) + (depth == 0)):
            kind = self.random.choice(["mix", "mix", "write", *["loop", "branch"] * (depth < 3)])
            if kind in ("mix", "write"):
                getattr(self, kind)()
                continue
            count = self.random.choice([2, 9, SYMBOL.index, self.kernel.thread() // 2, 10 - SYMBOL.index])
            region = self.kernel.loop(count) if kind == "loop" else self.kernel.when(self.mask())
            with region as counter, self.scope([counter] if kind == "loop" else []):
                self.block(depth + 1)

    @contextlib.contextmanager
    def scope(self, variables):
        before = self.variables, list(self.masks)
        self.variables = self.variables + variables
        yield
        self.variables, self.masks = before


def run(kernel, device, *arguments):
    """The contents afterwards of the arrays that it writes. An argument is a NumPy array or an int."""
    image = compile_tile(kernel, device.chip)
    given = [np.int64(each) if isinstance(each, int) else device.alloc(each.nbytes) for each in arguments]
    for buffer, data in zip(given, arguments, strict=True):
        if not isinstance(data, int):
            buffer.write(data)
    commands = device.commands().dispatch(device.load(image.code, image.name), given, image.grid, image.block)
    device.submit(commands).wait(60)
    written = [number for number, each in enumerate(kernel.parameters) if getattr(each, "writable", False)]
    return [np.frombuffer(given[number].read(), arguments[number].dtype) for number in written]


def results(seed, device):
    program, generator = RandomKernel(seed), np.random.default_rng(seed)
    arrays = [*program.outputs, *program.inputs]
    data = [generator.integers(0, 256, each.size * each.dtype.itemsize, np.uint8) for each in arrays]
    return run(program.kernel, device, *data, seed % (SYMBOL.hi + 1))
