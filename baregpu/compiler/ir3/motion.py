"""Passes that move pure instructions: out of loops, and onto equal ones."""

from collections.abc import Iterator
from typing import Any

from baregpu.compiler.ir3.assemble.budget import registers_per_thread
from baregpu.compiler.ir3.narrow import spans
from baregpu.compiler.ir3.narrow.codes import COMMUTATIVE, Narrow
from baregpu.compiler.ir3.narrow.words import Word
from baregpu.compiler.ssa.ir import Body, Code, Function, Value
from baregpu.core.adreno_image import MAX_VECTORS
from baregpu.core.image import Signature

FREE = frozenset([Code.CONSTANT, Code.ARGUMENT, Code.GROUP_ID, Code.THREAD_ID])
"""These take no instruction, and no register of their own."""
PURE = frozenset([*Narrow, *FREE, Code.ELEMENTS])
HOISTED_SHARE = 3
"""Of the registers that a loop does not carry, one in so many may hold an invariant."""


def hoist_invariants(function: Function) -> None:
    _hoist(function.body, thread_registers(function))


def share_values(function: Function) -> None:
    """Value numbering."""
    _share(function.body, {}, {})


def thread_registers(function: Function) -> int:
    return registers_per_thread(Signature(function.name, (), required_block=function.block), MAX_VECTORS)


def room_for_invariants(loop: Value, registers: int) -> int:
    return max(registers - len(loop.results), 0) // HOISTED_SHARE


def walk(body: Body) -> Iterator[Value]:
    for each in body.instructions:
        yield each
        if each.body:
            yield from walk(each.body)


def span(value: Value) -> spans.Span:
    """Of a word, read as signed."""
    assert isinstance(value, Word)
    return spans.read(value.span, signed=True)


def rename(value: Value, replaced: dict[Value, Value]) -> None:
    if not replaced.keys().isdisjoint(value.operands):
        value.operands = tuple([replaced.get(operand, operand) for operand in value.operands])


def _hoist(body: Body, registers: int) -> None:
    written: list[Value] = []
    for each in body.instructions:
        if inner := each.body:
            _hoist(inner, registers)
            if each.op is Code.LOOP:
                invariants = list(_invariants(inner, set(inner.inputs), span(each.operands[0])[0] > 0))
                hoisted = _affordable(invariants, inner, room_for_invariants(each, registers))
                _remove(inner, hoisted)
                written += [value for value in invariants if value in hoisted]
        written.append(each)
    body.instructions = written


def _invariants(body: Body, varying: set[Value], surely_runs: bool) -> Iterator[Value]:
    for each in body.instructions:
        op = each.op
        movable = op in PURE or (surely_runs and op in (Code.LOAD, Code.TEXEL) and not each.arg.array.writable)
        if movable and varying.isdisjoint(each.operands):
            yield each
            continue
        varying.update((each, *each.results))
        if op is Code.IF and each.body:
            yield from _invariants(each.body, varying, surely_runs=False)


def _affordable(invariants: list[Value], loop: Body, room: int) -> set[Value]:
    """If the loop would hold too many, those at the end of the longest chains, and all that they need."""
    found = set(invariants)
    if len(found) <= room:
        return found
    read = set(loop.outputs)
    for each in walk(loop):
        if each not in found:
            read.update(each.operands, each.body.outputs if each.body else ())
    chain: dict[Value, int] = {}
    for each in invariants:
        chain[each] = max((chain.get(operand, 0) for operand in each.operands), default=0) + (each.op not in FREE)
    held = sorted((each for each in invariants if each in read and chain[each]), key=lambda each: -chain[each])
    chosen = {*held[:room], *(each for each in invariants if each.op in FREE)}
    for each in reversed(invariants):
        if each in chosen:
            chosen.update(each.operands)
    return chosen & found


def _remove(body: Body, values: set[Value]) -> None:
    body.instructions = [each for each in body.instructions if each not in values]
    for each in body.instructions:
        if each.op is Code.IF and each.body:
            _remove(each.body, values)


def _share(body: Body, known: dict[Any, Value], replaced: dict[Value, Value]) -> None:
    outer, written = len(known), []
    for each in body.instructions:
        rename(each, replaced)
        if isinstance(each, Word) and each.op in PURE:
            operands = frozenset(each.operands) if each.op in COMMUTATIVE else each.operands
            first = known.setdefault((each.op, operands, each.arg), each)
            if first is not each:
                replaced[each] = first
                continue
        elif each.body:
            _share(each.body, known, replaced)
        written.append(each)
    body.instructions = written
    body.outputs = tuple(replaced.get(output, output) for output in body.outputs)
    while len(known) > outer:
        known.popitem()
