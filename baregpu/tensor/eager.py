"""Evaluating graphs as they come. One that has been seen before, on whatever buffers, is a replay."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from baregpu.compiler.graph.node import Kind, Node, buffer, rebuilt, symbols, topological, untracked
from baregpu.core.errors import Error
from baregpu.hcq.device import Device
from baregpu.tensor.program import Program, Storage

CACHED_PROGRAMS = 1024
MAX_SPECIALISATIONS = 3
"""Of one graph to different floating-point constants. After that, those that changed are read from memory."""

_programs: dict[tuple[Any, ...], Program] = {}
_lock = threading.Lock()


@dataclass
class _Constants:
    """Those of all the graphs that differ in nothing else."""

    first: dict[int, int]
    """The bits at each place in the first graph."""
    changed: set[int] = field(default_factory=set)
    graphs: int = 0


_constants: dict[tuple[Any, ...], _Constants] = {}


def evaluate(device: Device, roots: Sequence[Node], donated: Node | None = None) -> list[Node]:
    """Queue the work, and return a leaf for each root. The leaf `donated` may be overwritten."""
    roots = list(map(untracked, roots))
    order = topological(roots)
    numbers: dict[Node, int] = {}
    leaves = []
    structure: list[Any] = [device]
    for each in order:
        numbers[each] = len(numbers)
        if each.op is Kind.BUFFER:
            leaves.append(each)
            structure.append((each.dtype, each.shape, each is donated))
        else:
            structure.append((each.op, each.dtype, each.shape, each.arg, *map(numbers.__getitem__, each.sources)))
    key = (*structure, *map(numbers.__getitem__, roots))

    program = _programs.get(key)
    if program is None:
        if symbols(order):
            raise Error("this tensor depends on a symbol, which has a value only inside its jitted call")
        if changing := _changing_constants(order, key):
            uploaded = {each: _uploaded(each, device) for each in changing}
            new = rebuilt(order, {leaf: leaf for leaf in leaves} | uploaded)
            return evaluate(device, [new[root] for root in roots], donated)
        program = Program(device, leaves, roots, donated=[donated] if donated in leaves else [])
        program.record({})
        _remember(_programs, key, program)

    results, submission = program.run([leaf.arg for leaf in leaves])
    if donated is not None:
        donated.arg.writer = submission
    outputs = []
    for number, slot in enumerate(program.plan.outputs):
        outputs.append(buffer(results.get(slot) or leaves[slot].arg, roots[number].dtype, roots[number].shape))
    return outputs


def _remember(cache: dict[tuple[Any, ...], Any], key: tuple[Any, ...], value: object) -> None:
    with _lock:
        if len(cache) >= CACHED_PROGRAMS:
            del cache[next(iter(cache))]
        cache[key] = value


def _changing_constants(order: Sequence[Node], key: tuple[Any, ...]) -> list[Node]:
    """Python numbers that change from step to step, such as a learning rate, would each cost a compilation."""
    bits = {place: each.arg for place, each in enumerate(order) if each.op is Kind.CONSTANT and each.dtype.is_float}
    # The key holds the device, and then the nodes.
    outline = tuple(order[place].dtype if place in bits else part for place, part in enumerate(key, -1))
    if (seen := _constants.get(outline)) is None:
        _remember(_constants, outline, seen := _Constants(bits))
    seen.changed |= {place for place in bits if bits[place] != seen.first[place]}
    seen.graphs += 1
    return [order[place] for place in sorted(seen.changed)] if seen.graphs > MAX_SPECIALISATIONS else []


def _uploaded(constant: Node, device: Device) -> Node:
    memory = device.alloc(constant.nbytes, name="tensor")
    memory.write(constant.arg.to_bytes(constant.nbytes, "little"))
    return buffer(Storage(memory), constant.dtype, ())
