"""Graphs on several devices, built node by node beside their values in NumPy."""

import random
from typing import NamedTuple

import numpy as np

import baregpu as bg
from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Kind, buffer, node
from baregpu.compiler.ops import Op
from baregpu.tensor.joint import JointProgram
from baregpu.tensor.program import Storage


def leaf(*shape):
    return buffer(None, bg.int32, shape)


def receive(x, sender):
    return node(Kind.RECEIVE, x.dtype, x.shape, (x,), sender)


def add(x, y):
    return build.combine(Op.ADD, x, y)


def upload(device, values):
    values = np.asarray(values, np.int32)
    storage = Storage(device.alloc(values.nbytes))
    storage.buffer.write(values)
    return storage


def download(storage):
    values = np.frombuffer(storage.buffer.read(), np.int32)
    storage.check_writer()
    return values


def outputs_of(program, inputs, results):
    return [download(results.get(slot) or inputs[slot]) for slot in program.plan.outputs]


def recorded(*arguments, **options):
    program = JointProgram(*arguments, **options)
    program.record({})
    return program


def all_reduce(parts):
    """Each device sums one share, and sends that sum to all."""
    count = len(parts)
    share = parts[0].shape[0] // count
    sums = []
    for device in range(count):
        first, *others = (receive(build.narrow(x, 0, device * share, share), n) for n, x in enumerate(parts))
        for other in others:
            first = add(first, other)
        sums.append(first)
    return [build.concat([receive(total, n) for n, total in enumerate(sums)], 0)] * count


class Value(NamedTuple):
    device: int
    node: object
    compute: object
    """From the list of inputs."""


class RandomGraph:
    """Vectors of few lengths, some of which leave pieces unaligned, so that equal kernels recur."""

    LENGTHS = (0, 3, 64, 64, 128, 128)

    def __init__(self, seed, device_count, size):
        self.rng = rng = random.Random(seed)
        self.device_count = device_count
        self.leaves = [(rng.randrange(device_count), leaf(rng.choice(self.LENGTHS))) for _ in range(device_count + 2)]
        self.values = [Value(*placed, lambda inputs, n=n: inputs[n]) for n, placed in enumerate(self.leaves)]
        moves = [self.sent, self.sent, self.summed, self.summed, self.sliced, self.joined, self.updated, self.kept]
        for _ in range(size):
            self.values.append(rng.choice(moves)(rng.choice(self.values[-rng.choice([3, 100]) :])))
        self.outputs = [*self.values[-2:], *rng.sample(self.values, 3)]
        self.targets = {}
        for number in rng.sample(range(len(self.leaves)), 2):
            old = self.values[number]
            self.targets[number] = len(self.outputs)
            fresh = self.fitted(old.device, old.node.shape[0])
            self.outputs.append(rng.choice([self.summed(old), self.updated(old), fresh]))

    def value(self, device, made, function, *sources):
        cache = {}

        def compute(inputs):
            if cache.get("inputs") is not inputs:
                cache.update(inputs=inputs, result=function(*(each.compute(inputs) for each in sources)))
            return cache["result"]

        return Value(device, made, compute)

    def sent(self, x, device=None):
        device = self.rng.randrange(self.device_count) if device is None else device
        return self.value(device, receive(x.node, x.device), lambda a: a, x)

    def place_for(self, part, whole):
        return self.rng.choice([start for start in (0, 1, 64, whole - part) if start + part <= whole])

    def sliced(self, x, length=None):
        whole = x.node.shape[0]
        length = self.rng.choice([n for n in self.LENGTHS if n <= whole]) if length is None else length
        start = self.place_for(length, whole)
        return self.value(x.device, build.narrow(x.node, 0, start, length), lambda a: a[start : start + length], x)

    def fitted(self, device, length):
        source = self.rng.choice([each for each in self.values if each.node.shape[0] >= length])
        if self.rng.random() < 0.7:
            return self.sent(self.sliced(source, length), device)
        return self.sliced(self.sent(source, device), length)

    def summed(self, x):
        y = self.fitted(x.device, x.node.shape[0])
        return self.value(x.device, add(x.node, y.node), np.add, x, y)

    def joined(self, x):
        parts = [x, *(self.sent(self.rng.choice(self.values), x.device) for _ in range(self.rng.choice([1, 2])))]
        self.rng.shuffle(parts)
        made = build.concat([part.node for part in parts], 0)
        return x if made.shape[0] > 400 else self.value(x.device, made, lambda *a: np.concatenate(a), *parts)

    def updated(self, x):
        whole = x.node.shape[0]
        y = self.fitted(x.device, length := self.rng.choice([n for n in self.LENGTHS if n <= whole]))
        start = self.place_for(length, whole)
        made = build.update(x.node, ((start, 1),), y.node)
        return self.value(x.device, made, lambda a, b: np.concatenate([a[:start], b, a[start + length :]]), x, y)

    def kept(self, x):
        """Reversed, so that it is no range of its source."""
        whole = x.node.shape[0]
        made = build.slice_of(x.node, ((whole - 1, -1),), (whole,)) if whole else x.node
        return self.value(x.device, build.stored(made) if self.rng.random() < 0.5 else made, np.flip, x)


def check_random_graph(devices, seed, size=12, runs=3):
    """The runs follow each other without a wait, and each takes the state that the one before left."""
    graph = RandomGraph(seed, len(devices), size)
    outputs = [(each.device, each.node) for each in graph.outputs]
    donated = [graph.leaves[number] for number in graph.targets]
    program = JointProgram(devices, graph.leaves, outputs, (), donated, graph.targets)
    numbers = np.random.default_rng(seed)
    values = [numbers.integers(-1000, 1000, x.shape, np.int32) for _, x in graph.leaves]
    inputs = [upload(devices[device], each) for (device, _), each in zip(graph.leaves, values, strict=True)]
    last = len(inputs) - 1
    fixed = {} if last in graph.targets else {last: inputs[last].buffer}
    program.record(fixed)
    written, checks = {step.writes for step in program.plan.steps}, []

    def snapshot(storage):
        device = storage.buffer.device
        copy = device.alloc(storage.buffer.nbytes)
        return Storage(copy, device.submit(device.commands().copy(copy, storage.buffer)))

    for _ in range(runs):
        expected = [each.compute(values) for each in graph.outputs]
        results, _ = program.run(inputs[: len(inputs) - len(fixed)])
        found = [results.get(slot) or snapshot(inputs[slot]) for slot in program.plan.outputs]
        checks += zip(found, expected, strict=True)
        values = list(values)
        for number, output in graph.targets.items():
            values[number] = expected[output]
            if program.plan.outputs[output] != number:
                inputs[number] = snapshot(found[output])
    checks += zip(inputs, values, strict=True)
    assert written.isdisjoint(set(range(len(inputs))) - set(graph.targets))
    for storage, expected in checks:
        np.testing.assert_array_equal(download(storage), expected, f"seed {seed}")
