"""Removes what no store depends on, carried values included."""

from baregpu.compiler.ssa.ir import Body, Code, Value


def remove_unused(body: Body) -> None:
    sources: dict[Value, tuple[Value, ...]] = {}
    pending: list[Value] = []
    _gather(body, sources, pending)
    used: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in used:
            used.add(value)
            pending += sources.get(value, value.operands)
    _keep(body, used)


def _gather(body: Body, sources: dict[Value, tuple[Value, ...]], effects: list[Value]) -> None:
    for each in body.instructions:
        if each.op in (Code.STORE, Code.BARRIER):
            effects.append(each)
        elif inner := each.body:
            before = len(effects)
            _gather(inner, sources, effects)
            if len(effects) > before:
                effects.append(each)
            sources[each] = each.operands[:1]
            for result, first, output in zip(each.results, each.operands[1:], inner.outputs, strict=True):
                sources[result] = (each, first, output)
            sources.update((value, (result,)) for value, result in zip(inner.inputs[1:], each.results, strict=False))


def _keep(body: Body, used: set[Value]) -> None:
    body.instructions = [each for each in body.instructions if each in used]
    for each in body.instructions:
        if inner := each.body:
            kept = [number for number, result in enumerate(each.results) if result in used]
            each.operands = (each.operands[0], *(each.operands[1 + number] for number in kept))
            each.results = tuple(each.results[number] for number in kept)
            inner.outputs = tuple(inner.outputs[number] for number in kept)
            if inner.inputs:
                inner.inputs = (inner.inputs[0], *(inner.inputs[1 + number] for number in kept))
            _keep(inner, used)
