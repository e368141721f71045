"""Evaluating graphs as they come. One that has been seen before, on whatever buffers, is a replay."""

import threading
from collections.abc import Sequence
from typing import Any

from baregpu.compiler.graph.node import Kind, Node, buffer, symbols, topological, untracked
from baregpu.core.errors import Error
from baregpu.hcq.device import Device
from baregpu.tensor.program import Program

CACHED_PROGRAMS = 1024

_programs: dict[tuple[Any, ...], Program] = {}
_lock = threading.Lock()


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
        program = Program(device, leaves, roots, donated=[donated] if donated in leaves else [])
        program.record({})
        with _lock:
            if len(_programs) >= CACHED_PROGRAMS:
                del _programs[next(iter(_programs))]
            _programs[key] = program

    results, submission = program.run([leaf.arg for leaf in leaves])
    if donated is not None:
        donated.arg.writer = submission
    outputs = []
    for number, slot in enumerate(program.plan.outputs):
        outputs.append(buffer(results.get(slot) or leaves[slot].arg, roots[number].dtype, roots[number].shape))
    return outputs
