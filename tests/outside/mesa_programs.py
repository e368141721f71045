"""Random kernels for Mesa's compiler: nested branches and loops over registers, arrays, shared and global memory.

Each part of a program is a pair of functions: one builds its NIR, and one runs it on NumPy arrays with a lane for
each thread.
"""

import functools
import random

import numpy as np

from tests.outside.mesa_nir import Shader

BLOCK, GROUPS = 96, 2  # the last wave is not full
THREADS = BLOCK * GROUPS
TABLE = 64
ARRAYS = (8, 128)  # Mesa keeps the first in registers, and the second in private memory
UNIFORM = 0x9E3779B9
THREAD = np.arange(THREADS, dtype=np.uint32)
BINARY = {
    "iadd": np.add, "isub": np.subtract, "imul": np.multiply, "ixor": np.bitwise_xor, "iand": np.bitwise_and,
    "ior": np.bitwise_or, "umin": np.minimum, "umax": np.maximum,
}  # fmt: skip
COMPARISONS = {"ult": np.less, "uge": np.greater_equal, "ine": np.not_equal, "ieq": np.equal}


class Program:
    """Its arguments are the output, `table` and UNIFORM. The output has a row for each variable."""

    def __init__(self, seed, statements=8, variables=5, **options):
        self.random = random.Random(seed)
        self.table = np.random.default_rng(seed).integers(0, 2**32, TABLE, np.uint32)
        self.shader = s = Shader("wr4", (BLOCK, 1, 1), shared_bytes=4 * BLOCK, **options)
        starts = [THREAD * 7 + np.uint32(number) for number in range(variables)]
        self.values = np.array([self.table[start % TABLE] for start in starts])
        self.variables = [
            s.variable(s.load(s.arg(1), s.iand(s.iadd(s.imul(s.index(), 7), n), TABLE - 1))) for n in range(variables)
        ]
        self.shared = THREAD.copy()
        s.store(0, s.thread_id(), s.index())
        self.arrays = [(s.array(size), np.add.outer(np.arange(size, dtype=np.uint32), THREAD)) for size in ARRAYS]
        for array, contents in self.arrays:
            with s.range(len(contents)) as index:
                s.set(array, s.iadd(index, s.index()), index)
        self.active, self.loops = np.ones(THREADS, bool), []
        run = self.block(statements, depth=0, in_loop=False, uniform=True)
        for number, variable in enumerate(self.variables):
            s.store(s.arg(0), s.iadd(s.index(), number * THREADS), s.get(variable))
        run()
        self.expected = self.values

    # Each of these builds NIR at once, and returns the function that computes the same later.

    def uniform(self):
        s, shift = self.shader, self.random.randrange(28)
        if self.random.random() < 0.5:
            return s.ushr(s.arg(2), shift), lambda: np.full(THREADS, UNIFORM >> shift, np.uint32)
        return s.iadd(s.group_id(), shift), lambda: THREAD // BLOCK + np.uint32(shift)

    def expression(self, depth=2):
        s, pick = self.shader, self.random
        if depth == 0 or pick.random() < 0.2:
            if pick.random() < 0.15:
                return self.uniform()
            number = pick.randrange(len(self.variables))
            return s.get(self.variables[number]), lambda: self.values[number].copy()
        kind = pick.choice(["binary"] * 4 + ["constant", "select", "root", "load", "shared", "array", "vector"])
        x, first = self.expression(depth - 1)
        if kind == "binary":
            (y, second), name = self.expression(depth - 1), pick.choice(list(BINARY))
            bits = pick.choice([16, 32, 32, 64])
            result = s.u2u32(s.alu(name, s.alu(f"u2u{bits}", x), s.alu(f"u2u{bits}", y)))
            return result, lambda: BINARY[name](*(f().astype(f"uint{bits}") for f in (first, second))).astype(np.uint32)
        if kind == "constant":
            constant = np.uint32(pick.getrandbits(pick.choice([4, 12, 32])))
            return s.iadd(x, constant), lambda: first() + constant
        if kind == "select":
            (y, second), (condition, holds) = self.expression(depth - 1), self.condition()
            return s.bcsel(condition, x, y), lambda: np.where(holds(), first(), second())
        if kind == "root":  # of a square, so that an approximation rounds to the same
            small = s.u2f32(s.iand(x, 255))
            return s.f2u32(s.fadd(s.fsqrt(s.fmul(small, small)), np.float32(0.5))), lambda: first() & 255
        if kind == "load":
            return s.load(s.arg(1), s.iand(x, TABLE - 1)), lambda: self.table[first() % TABLE]
        if kind == "vector":  # for (rptN)
            vector = s.load(s.arg(1), s.iand(x, TABLE - 4), count=4)
            vector = s.umax(s.iadd(vector, x), s.ishl(vector, 1))
            result = functools.reduce(s.ixor, [s.channel(vector, number) for number in range(4)])

            def meaning():
                vectors = self.table.reshape(-1, 4)[first() % TABLE // 4].T
                return np.bitwise_xor.reduce(np.maximum(vectors + first(), vectors << 1))

            return result, meaning
        if kind == "shared":
            return s.ixor(x, s.load(0, s.thread_id())), lambda: first() ^ self.shared
        array, contents = pick.choice(self.arrays)
        return s.get(array, s.iand(x, len(contents) - 1)), lambda: contents[first() % len(contents), THREAD]

    def condition(self, uniform=False):
        s, name = self.shader, self.random.choice(list(COMPARISONS))
        x, value = self.uniform() if uniform else self.expression(1)
        limit = self.random.randrange(1, 3)
        result, holds = s.alu(name, s.iand(x, 3), limit), lambda: COMPARISONS[name](value() & 3, limit)
        if uniform or self.random.random() < 0.8:
            return result, holds
        (other, also), name2 = self.condition(), self.random.choice(["iand", "ior"])
        return s.alu(name2, result, other), lambda: BINARY[name2](holds(), also())

    def block(self, count, **place):
        steps = [self.statement(**place) for _ in range(count)]
        return lambda: [step() for step in steps]

    def statement(self, depth, in_loop, uniform):
        kinds = ["assign"] * 3 + ["store"] + ["branch", "branch", "loop"] * (depth < 3) + ["exchange"] * uniform
        kind = self.random.choice(kinds + ["leave"] * (in_loop and not uniform))
        if kind in ("branch", "loop"):
            return getattr(self, kind)(depth + 1, in_loop, uniform)
        return getattr(self, kind)()

    def assign(self):
        s, (x, value), number = self.shader, self.expression(), self.random.randrange(len(self.variables))
        s.set(self.variables[number], s.iadd(s.get(self.variables[number]), x))
        return lambda: np.copyto(self.values[number], self.values[number] + value(), where=self.active)

    def store(self):
        s, (x, value) = self.shader, self.expression(1)
        if self.random.random() < 0.4:
            s.store(0, s.thread_id(), x)
            return lambda: np.copyto(self.shared, value(), where=self.active)
        (array, contents), (y, index) = self.random.choice(self.arrays), self.expression(0)
        s.set(array, x, s.iand(y, len(contents) - 1))

        def run():
            contents[index()[self.active] % len(contents), THREAD[self.active]] = value()[self.active]

        return run

    def exchange(self):
        s, number = self.shader, self.random.randrange(len(self.variables))
        s.barrier()
        s.set(
            self.variables[number], s.ixor(s.get(self.variables[number]), s.load(0, s.isub(BLOCK - 1, s.thread_id())))
        )
        s.barrier()

        def run():
            self.values[number] ^= self.shared.reshape(GROUPS, BLOCK)[:, ::-1].ravel() * self.active

        return run

    def leave(self):
        (condition, holds), kind = self.condition(), self.random.choice(["break", "continue"])
        self.shader.jump(kind, condition)

        def run():
            leaving = self.active & holds()
            self.active = self.active & ~leaving
            if kind == "break":
                self.loops[-1] &= ~leaving

        return run

    def branch(self, depth, in_loop, uniform):
        same = self.random.random() < 0.3
        condition, holds = self.condition(same)
        place = {"depth": depth, "in_loop": in_loop and not uniform, "uniform": uniform and same}
        with self.shader.when(condition) as otherwise:
            first = self.block(self.random.randint(1, 3), **place)
            otherwise()
            second = self.block(self.random.randint(0, 2), **place)

        def run():
            taken = holds()
            rest, self.active = self.active & ~taken, self.active & taken
            first()
            done, self.active = self.active, rest
            second()
            self.active = self.active | done

        return run

    def loop(self, depth, in_loop, uniform):
        s, same = self.shader, self.random.random() < 0.4
        x, value = self.uniform() if same else self.expression(1)
        with s.range(s.umod(x, 5)):
            body = self.block(self.random.randint(1, 4), depth=depth, in_loop=True, uniform=uniform and same)

        def run():
            entered, count = self.active, value() % 5
            self.loops.append(entered.copy())
            for turn in range(4):
                self.active = self.loops[-1] & (turn < count)
                body()
            self.loops.pop()
            self.active = entered

        return run
