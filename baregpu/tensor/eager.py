"""Evaluating graphs as they come. One that has been seen before, on whatever buffers, is a replay."""

import threading
from collections.abc import Sequence
from typing import Any

from baregpu.compiler.graph.collector import collector_paused
from baregpu.compiler.graph.literals import Pattern, outline
from baregpu.compiler.graph.node import Kind, Node, buffer, symbols, topological, untracked
from baregpu.core.errors import Error
from baregpu.hcq.device import Device
from baregpu.tensor.program import Program

CACHED_PROGRAMS = 1024

_programs: dict[tuple[Any, ...], Program] = {}
_families: dict[tuple[Any, ...], tuple[Pattern, Program]] = {}
"""The program that serves all the graphs seen so far which differ only in offsets and scalars."""
_lock = threading.Lock()


@collector_paused()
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
    values: list[int] = []
    if program is None:
        program, values = _program_for(device, order, roots, donated)
        if not program.symbols:
            _remember(_programs, key, program)

    results, submission = program.run([leaf.arg for leaf in leaves], values)
    if donated is not None:
        donated.arg.writer = submission
    outputs = []
    for number, slot in enumerate(program.plan.outputs):
        outputs.append(buffer(results.get(slot) or leaves[slot].arg, roots[number].dtype, roots[number].shape))
    return outputs


def _program_for(
    device: Device, order: Sequence[Node], roots: Sequence[Node], donated: Node | None
) -> tuple[Program, list[int]]:
    """A program, and the values of its symbols."""
    if symbols(order):
        raise Error("this tensor depends on a symbol, which has a value only inside its jitted call")
    structure, literals = outline(order)
    numbers = {each: number for number, each in enumerate(order)}
    key = (device, structure, donated and numbers.get(donated), *map(numbers.__getitem__, roots))
    pattern, program = _families.get(key, (None, None))
    if pattern is None or program is None or pattern.values(literals) is None:
        pattern = Pattern(literals, pattern)
        new, leaves = pattern.applied(order), [each for each in order if each.op is Kind.BUFFER]
        given_up = [leaf for leaf in leaves if leaf is donated]
        program = Program(device, leaves, [new[root] for root in roots], pattern.symbols, given_up)
        program.record({})
        _remember(_families, key, (pattern, program))
    return program, pattern.values(literals) or []


def _remember(cache: dict[tuple[Any, ...], Any], key: tuple[Any, ...], value: object) -> None:
    with _lock:
        if len(cache) >= CACHED_PROGRAMS:
            del cache[next(iter(cache))]
        cache[key] = value
