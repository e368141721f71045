"""Which values are surely the same in all the running threads of a wave."""

from baregpu.compiler.ssa.ir import Body, Code, Value


def divergent_values(body: Body) -> set[Value]:
    """All that may differ. What a loop carries is taken to, which saves going round it: few branches test that."""
    divergent: set[Value] = set()
    _gather(body, divergent)
    return divergent


def _gather(body: Body, divergent: set[Value]) -> None:
    for each in body.instructions:
        if inner := each.body:
            divergent.update(inner.inputs[1:])
            _gather(inner, divergent)
            if each.op is Code.LOOP or not divergent.isdisjoint((*each.operands, *inner.outputs)):
                divergent.update(each.results)
        elif (
            each.op is Code.THREAD_ID
            or not divergent.isdisjoint(each.operands)
            or (each.op is Code.LOAD and each.arg.array.writable)
        ):
            divergent.add(each)
