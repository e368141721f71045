"""Seeded random ir3 machine programs, and an interpreter that says what they should store."""

import random

import numpy as np

from baregpu.compiler.ir3.machine import Constant, GroupId, If, Immediate, Instruction, Loop, Program, Register, scalars
from baregpu.compiler.ir3.opcodes import NEGATE, OPCODES
from baregpu.core.adreno_image import Texture
from baregpu.core.image import ArgKind, ArgSlot, Signature

THREADS, GROUPS = 80, 2
ROW_BYTES = 256
"""Each thread has a row of the global buffer, and one of shared memory."""
IMAGE_SIDE = 4
BASE = (Constant(0), Constant(1))
WORDS = (0x12345678, 0x9ABCDEF0, 77, 0xFFFFFFFE)
FIRST_WORD = 4


class Builder:
    def __init__(self, threads=THREADS, shared_bytes=0):
        args = (ArgSlot(0, 8, ArgKind.WRITE), ArgSlot(8, 8, ArgKind.READ))
        self.program = Program(
            signature=Signature("main", args, shared_bytes, required_block=(threads, 1, 1)),
            constants=bytes(4 * FIRST_WORD) + np.uint32(WORDS).tobytes(),
            textures=((1, Texture(4, IMAGE_SIDE, IMAGE_SIDE, 64)),),
        )
        self.body, self.thread = self.program.body, self.program.thread_id[0]

    def op(self, opcode, *sources, half=False, **fields):
        return self.load(opcode, 1, *sources, half=half, **fields)[0]

    def load(self, opcode, width, *sources, half=False, **fields):
        results = tuple(Register(half) for _ in range(width))
        self.body.append(Instruction(opcode, results, tuple(map(_source, sources)), **fields))
        return results

    def do(self, opcode, *sources, **fields):
        self.load(opcode, 0, *sources, **fields)

    def inside(self, fill):
        outer, self.body = self.body, []
        result, body = fill(), self.body
        self.body = outer
        return body, result

    def branch(self, test, initial, fill, uniform=False):
        body, outputs = self.inside(fill)
        results = tuple(Register(value.half) for value in initial)
        fields = {"initial": tuple(initial), "outputs": tuple(outputs), "results": results}
        self.body.append(If(test=test, body=body, uniform=uniform, **fields))
        return results

    def loop(self, count, initial, fill, uniform=False):
        """`fill` gets the counter and the carried values."""
        initial = (Immediate(0), *initial)
        inputs, results = (tuple(Register(value.half) for value in initial) for _ in range(2))
        body, (*outputs, counter) = self.inside(lambda: (*fill(*inputs), self.op("add.u", inputs[0], 1)))
        fields = {"initial": initial, "inputs": inputs, "outputs": (counter, *outputs), "results": results}
        self.body.append(Loop(test=compare("cmps.u.lt", counter, count), body=body, uniform=uniform, **fields))
        return results[1:]


def _source(value):
    return Immediate(value) if isinstance(value, int) else value


def compare(opcode, *sources):
    return Instruction(opcode, (), tuple(map(_source, sources)))


class RandomProgram(Builder):
    region_weight = 1.2

    def __init__(self, seed, steps=60, pressure=20, depth=3):
        super().__init__(shared_bytes=THREADS * ROW_BYTES)
        self.random, self.pressure = random.Random(seed), pressure
        self.shared_row = self.op("shl.b", self.thread, 8)
        self.row = self.op("shl.b", self.op("mad.u24", GroupId(0), THREADS, self.thread), 6)  # in words
        self.values = [self.thread, *self.load("ldg.a.u32", 4, BASE, self.row, memory="global")]
        for offset in (0, 16):
            self.do("stl.u32", self.shared_row, tuple(self.values[1:]), offset=offset, memory="shared")
        self.steps(steps, depth, outermost=True)
        total = Immediate(0)
        for value in self.values:
            total = self.op(
                "add.u", self.op("mul.u24", total, 31), self.op("cov.u16u32", value) if value.half else value
            )
            total = self.op("xor.b", total, self.op("shr.b", total, 13))
        self.do("stg.a.u32", BASE, self.op("add.u", self.row, 63), (total,), memory="global")

    def steps(self, count, depth, outermost=False):
        kinds = {self.arithmetic: 10, self.floats: 2, self.global_access: 3, self.shared_access: 2, self.texel: 1}
        kinds |= {self.guarded: 3, self.exchange: 0.3 * outermost}
        kinds[lambda: self.region(depth - 1)] = self.region_weight * (depth > 0)
        for _ in range(count):
            self.values += self.random.choices(list(kinds), kinds.values())[0]()
            while len(self.values) > self.pressure:  # so that every value matters to the result
                one, other = (self.values.pop(self.random.randrange(len(self.values))) for _ in range(2))
                self.values.append(self.op("add.u", self.sized(one, False), self.sized(other, False)))

    def sized(self, value, half):
        return value if value.half == half else self.op("cov.u32u16" if half else "cov.u16u32", value, half=half)

    def register(self, half=False):
        return self.sized(self.random.choice(self.values[-3:] if self.random.random() < 0.4 else self.values), half)

    def pick(self, half=False):
        if self.random.random() < 0.8:
            return self.register(half)
        numbers = [Immediate(self.random.getrandbits(bits), half) for bits in (3, 9, 12, 16 if half else 32)]
        others = [Immediate(2**32 - 5), Constant(FIRST_WORD + self.random.randrange(len(WORDS))), GroupId(0)]
        return self.random.choice(numbers if half else numbers + others)

    def arithmetic(self):
        half = self.random.random() < 0.3
        size = "16" if half else "32"
        names = [
            "add.u",
            "sub.u",
            "xor.b",
            "max.u",
            "not.b",
            "andg",
            f"sel.b{size}",
            f"mov.u{size}u{size}",
            "cmps.u.lt",
        ]
        opcode = self.random.choice([*names, "mad.u16" if half else "mad.u24"])
        sources = [self.pick(half) for _ in range(OPCODES[opcode].arity)]
        modifiers = (NEGATE, 0) if opcode == "xor.b" and self.random.random() < 0.5 else ()
        return [self.op(opcode, *sources, half=half or opcode == "cmps.u.lt", modifiers=modifiers)]

    def floats(self):
        """On powers of two, where nothing rounds."""
        power = self.op("or.b", self.op("and.b", self.register(), 0x03800000), 0x3C000000)
        half, three = (int(np.float32(each).view(np.uint32)) for each in (0.5, 3))
        product = self.op("mul.f", self.op("rcp", power), half)
        return [self.op("mad.f32", product, three, product, modifiers=(0, 0, NEGATE))]

    def access(self, name, kind, *address, **fields):
        width, half = self.random.randint(1, 4), kind != "u32"
        if self.random.random() < 0.5:
            return self.load(f"ld{name}.{kind}", width, *address, half=half, **fields)
        self.do(f"st{name}.{kind}", *address, tuple(self.pick(half) for _ in range(width)), **fields)
        return []

    def global_access(self):
        kind, words = self.random.choice(["u32", "u32", "u16"]), self.random.randrange(56)
        if self.random.random() < 0.5:
            index = self.op("add.u", self.row, words)
            if kind == "u16":
                return self.access("g.a", kind, BASE, self.op("shl.b", index, 1), memory="global")
            return self.access("g.a", kind, BASE, index, memory="global", offset=self.random.randrange(4))
        low = self.op("add.u", BASE[0], self.op("shl.b", self.row, 2))
        high = self.op("add.u", BASE[1], self.op("cmps.u.lt", low, BASE[0]))
        return self.access("g", kind, (low, high), offset=4 * words, memory="global")

    def shared_access(self):
        kind, offset = self.random.choice(["u32", "u16"]), 4 * self.random.randrange(5)
        return self.access("l", kind, self.shared_row, offset=offset, memory="shared")

    def guarded(self):
        """A masked access."""
        index, width = self.op("add.u", self.row, self.random.randrange(60)), self.random.randint(1, 4)
        test, values = compare("cmps.u.lt", self.register(), self.pick()), [self.pick() for _ in range(width)]
        if self.random.random() < 0.5:
            return self.branch(test, values, lambda: self.load("ldg.a.u32", width, BASE, index, memory="global"))
        return self.branch(test, (), lambda: self.load("stg.a.u32", 0, BASE, index, tuple(values), memory="global"))

    def exchange(self):
        self.do("bar")
        other = self.op("sub.u", (THREADS - 1) * ROW_BYTES, self.shared_row)
        values = self.load("ldl.u32", 2, other, memory="shared")
        self.do("bar")
        return values

    def texel(self):
        x, y = (self.op("and.b", self.register(), IMAGE_SIDE - 1) for _ in range(2))
        values = self.load("isam.f32", 4, self.random.choice([(x, y), (x, x), (Immediate(1), y)]))
        return self.random.sample(values, self.random.randint(1, 4))

    def region(self, depth):
        rng, outer = self.random, self.values
        initial = [self.pick(rng.random() < 0.3) for _ in range(rng.randrange(self.pressure))]
        # Some initial values end here and some live on, and some are read within.
        kept = [value for value in outer if value not in initial or rng.random() < 0.3] or [self.thread]

        def fill(*inputs):
            self.values = [*(kept if inputs else outer), *inputs]
            self.steps(rng.randrange(8), depth)
            carried = inputs[1:] or initial
            if rng.random() < 0.3:  # a permutation, whose copies form cycles
                by_size = {half: [each for each in carried if each.half == half] for half in (False, True)}
                return [by_size[each.half].pop(rng.randrange(len(by_size[each.half]))) for each in carried]
            return [self.output(each) for each in carried]

        uniform = rng.random() < 0.3
        varying = GroupId(0) if uniform else self.op("and.b", self.op("add.u", self.register(), self.thread), 3)
        if rng.random() < 0.5:
            results = self.loop(self.op("add.u", varying, 1 + uniform), initial, fill, uniform)
        else:
            results = self.branch(compare("cmps.u.ne", varying, 1), initial, fill, uniform)
        self.values = kept
        return results

    def output(self, carried):
        return self.op("add.u", carried, self.pick(carried.half), half=carried.half)


class TangledProgram(RandomProgram):
    """Has many loops and branches. Their outputs may be numbers, values from outside, or the same value twice."""

    region_weight = 6

    def output(self, carried):
        return self.pick(carried.half) if self.random.random() < 0.4 else super().output(carried)


def _float(function):
    return lambda *words: function(*(each.astype(np.uint32).view(np.float32) for each in words)).view(np.uint32)


MEANINGS = {
    **dict.fromkeys(["mov.u16u16", "mov.u32u32", "cov.u16u32", "cov.u32u16"], lambda a: a),
    **dict.fromkeys(["sel.b16", "sel.b32"], lambda a, b, c: np.where(b != 0, a, c)),
    **{"add.u": np.add, "sub.u": np.subtract, "max.u": np.maximum, "not.b": np.invert},
    **{"and.b": np.bitwise_and, "or.b": np.bitwise_or, "xor.b": np.bitwise_xor},
    **{"shl.b": np.left_shift, "shr.b": np.right_shift, "cmps.u.lt": np.less, "cmps.u.ne": np.not_equal},
    "andg": lambda a, b, c: a & b | c,
    "mul.u24": lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF),
    "mad.u24": lambda a, b, c: (a & 0xFFFFFF) * (b & 0xFFFFFF) + c,
    "mad.u16": lambda a, b, c: a * b + c,
    "rcp": _float(np.reciprocal),
    "mul.f": _float(np.multiply),
    "mad.f32": _float(lambda a, b, c: a * b + c),
}


class Interpreter:
    """All threads in step, under a mask. The buffer's address is 0."""

    def __init__(self, program, memory, image, groups=GROUPS):
        threads, shared_bytes = program.signature.required_block[0], program.signature.shared_bytes
        self.group, thread = np.divmod(np.arange(groups * threads, dtype=np.int64), threads)
        self.values, self.image = {program.thread_id[0]: thread}, image.view(np.uint32)
        self.constants = np.frombuffer(program.constants, np.uint32)
        self.memory, self.shared, self.shared_bytes = memory, np.zeros(groups * shared_bytes, np.uint8), shared_bytes
        with np.errstate(all="ignore"):
            self.run(program.body, np.ones(len(thread), bool))

    def read(self, source):
        if isinstance(source, Register):
            return self.values[source]
        if isinstance(source, GroupId):
            return self.group
        return np.full_like(self.group, source.bits if isinstance(source, Immediate) else self.constants[source.word])

    def write(self, registers, values):
        for register, value in zip(registers, values, strict=True):
            self.values[register] = value.astype(np.int64) & (0xFFFF if register.half else 0xFFFFFFFF)

    def compute(self, each):
        sources = [self.read(source) for source in each.sources]
        for index, modifier in enumerate(each.modifiers):
            sources[index] = sources[index] ^ modifier * (1 << 31 if OPCODES[each.opcode].floating else 0xFFFFFFFF)
        return MEANINGS[each.opcode](*sources)

    def run(self, body, active):
        for each in body:
            if isinstance(each, Instruction):
                if OPCODES[each.opcode].accesses:
                    self.access(each, active)
                elif each.results:
                    self.write(each.results, [self.compute(each)])
                continue
            carried = [self.read(value) for value in each.initial]
            running = active if isinstance(each, Loop) else active & self.compute(each.test)
            while running.any():
                if isinstance(each, Loop):
                    self.write(each.inputs, carried)
                self.run(each.body, running)
                carried = [
                    np.where(running, self.read(new), old) for new, old in zip(each.outputs, carried, strict=True)
                ]
                running = running & isinstance(each, Loop) & self.compute(each.test)
            self.write(each.results, carried)

    def access(self, each, active):
        opcode = OPCODES[each.opcode]
        first = [self.read(value) for value in scalars(each.sources[0])]
        if opcode.name == "isam":
            return self.write(each.results, self.image[first[1] * active, first[0] * active].T)
        size = 2 if opcode.half else 4
        if opcode.name.endswith(".a"):
            memory, index = self.memory, (self.read(each.sources[1]) << each.shift) + each.offset
        elif opcode.name.endswith("g"):
            memory, index = self.memory, (first[0] + each.offset) // size
        else:
            memory, index = self.shared, (self.group * self.shared_bytes + first[0] + each.offset) // size
        elements = memory.view(f"u{size}")
        if not opcode.stores:
            return self.write(each.results, [elements[index * active + n] for n in range(len(each.results))])
        for n, value in enumerate(each.sources[-1]):
            elements[index[active] + n] = self.read(value)[active]
