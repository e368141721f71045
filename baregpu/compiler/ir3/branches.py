"""Passes that leave fewer branches. Each masked access comes with one of its own."""

import itertools

from baregpu.compiler.ir3.motion import FREE, PURE, rename, walk
from baregpu.compiler.ir3.narrow.codes import Narrow
from baregpu.compiler.ir3.narrow.words import Word
from baregpu.compiler.ssa.ir import Body, Code, Function, Value

SMALL_BRANCH = 10
"""Instructions. A branch takes about as many cycles: its comparison, six delay slots, and the jump."""


def join_branches(function: Function) -> None:
    """Opens a branch whose condition an outer one has tested, and makes one of neighbours with the same condition."""
    _join(function.body, frozenset(), {})


def flatten_branches(function: Function) -> None:
    """Lifts arithmetic out of small branches, for neighbours to share. One that holds nothing else becomes selects."""
    _flatten(function.body)


def drop_needless_selects(function: Function) -> None:
    """Padding chooses zero wherever its masked load has given zero already."""
    guards: dict[Value, tuple[Value, Value]] = {}
    replaced: dict[Value, Value] = {}
    bodies = []
    for each in walk(function.body):
        rename(each, replaced)
        if each.body:
            bodies.append(each.body)
            if each.op is Code.IF:
                for result, skipped in zip(each.results, each.operands[1:], strict=True):
                    guards[result] = each.operands[0], skipped
        elif isinstance(each, Word) and each.op is Narrow.SELECT and each.operands[1] in guards:
            condition, chosen, otherwise = each.operands
            guard, skipped = guards[chosen]
            if skipped is otherwise and _conjuncts(condition) <= _conjuncts(guard):
                replaced[each] = chosen
    for body in bodies:
        body.outputs = tuple(replaced.get(output, output) for output in body.outputs)


def _join(body: Body, holding: frozenset[Value], replaced: dict[Value, Value]) -> None:
    written: list[Value] = []
    for each in body.instructions:
        rename(each, replaced)
        if each.body is None:
            written.append(each)
            continue
        head, is_branch = each.operands[0], each.op is Code.IF
        _join(each.body, holding | _conjuncts(head) if is_branch else holding, replaced)
        if is_branch and _conjuncts(head) <= holding:
            written += each.body.instructions
            replaced.update(zip(each.results, each.body.outputs, strict=True))
        elif not (is_branch and written and _continue(written[-1], each)):
            written.append(each)
    body.instructions = written
    body.outputs = tuple(replaced.get(output, output) for output in body.outputs)


def _conjuncts(condition: Value) -> set[Value]:
    """The conditions that it is the AND of."""
    seen, found, pending = set(), set(), [condition]
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            if isinstance(each, Word) and each.op is Narrow.AND:
                pending += each.operands
            else:
                found.add(each)
    return found


def _continue(first: Value, second: Value) -> bool:
    """Appends the second branch to the first, if that has the same condition."""
    if first.op is not Code.IF or first.operands[0] is not second.operands[0]:
        return False
    assert first.body and second.body
    taken = dict(zip(first.results, first.body.outputs, strict=True))
    skipped = dict(zip(first.results, first.operands[1:], strict=True))
    for each in walk(second.body):
        rename(each, taken)
    for body in (second.body, *(each.body for each in walk(second.body) if each.body)):
        body.outputs = tuple(taken.get(output, output) for output in body.outputs)
    rename(second, skipped)
    first.operands += second.operands[1:]
    first.results += second.results
    first.body.instructions += second.body.instructions
    first.body.outputs += second.body.outputs
    return True


def _flatten(body: Body) -> None:
    written: list[Value] = []
    for each in body.instructions:
        if inner := each.body:
            _flatten(inner)
            if each.op is Code.IF and _is_small(inner):
                written += _take_independent(inner, set())
                if not inner.instructions:
                    for result, skipped, taken in zip(each.results, each.operands[1:], inner.outputs, strict=True):
                        assert isinstance(result, Word)
                        result.op, result.operands = Narrow.SELECT, (each.operands[0], taken, skipped)
                    written += each.results
                    continue
        written.append(each)
    body.instructions = written


def _is_small(body: Body) -> bool:
    work = (each for each in walk(body) if each.op not in FREE and each.op is not Code.ELEMENTS)
    return next(itertools.islice(work, SMALL_BRANCH, None), None) is None


def _take_independent(body: Body, staying: set[Value]) -> list[Value]:
    taken = []
    for each in body.instructions:
        if each.op in PURE and staying.isdisjoint(each.operands):
            taken.append(each)
        else:
            staying.update((each, *each.results))
    body.instructions = [each for each in body.instructions if each in staying]
    return taken
