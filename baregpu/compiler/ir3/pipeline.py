"""From SSA to an Adreno kernel image: the passes in order, each verified."""

from collections.abc import Callable

from baregpu.compiler.ir3.addresses import choose_addresses
from baregpu.compiler.ir3.assemble import assemble
from baregpu.compiler.ir3.branches import drop_needless_selects, flatten_branches, join_branches
from baregpu.compiler.ir3.machine import format_machine
from baregpu.compiler.ir3.motion import hoist_invariants, share_values
from baregpu.compiler.ir3.narrow.lower import narrow
from baregpu.compiler.ir3.narrow.unused import remove_unused
from baregpu.compiler.ir3.select import select
from baregpu.compiler.ssa.ir import Body, Function, Value, format_ssa
from baregpu.core import settings
from baregpu.core.adreno_image import pack_image
from baregpu.core.chips import Chip
from baregpu.core.errors import CompileError


def drop_unused(function: Function) -> None:
    remove_unused(function.body)


PASSES: tuple[Callable[[Function], None], ...] = (
    join_branches,
    choose_addresses,
    drop_unused,
    flatten_branches,
    hoist_invariants,
    share_values,
    drop_needless_selects,
    drop_unused,
)
"""On narrow SSA, in place."""


def adreno_code(function: Function, chip: Chip) -> bytes:
    program = select(function := optimised(function))
    if settings.debugging("ir"):
        settings.log("ir", f"narrow SSA\n{format_ssa(function)}")
        settings.log("ir", f"machine instructions\n{format_machine(program)}")
    assembly = assemble(program)
    if settings.debugging("asm"):
        settings.log("asm", assembly.listing())
    return pack_image(chip.name, [assembly.kernel])


def optimised(function: Function) -> Function:
    function = narrow(function)
    _verify(function, narrow.__name__)
    for step in PASSES:
        step(function)
        _verify(function, step.__name__)
    return function


def _verify(function: Function, step: str) -> None:
    """Narrow SSA has hardly any types, so what a pass can break is the order. `verify_machine` checks the sizes."""
    visible: set[Value] = set()

    def is_ordered(body: Body) -> bool:
        visible.update(body.inputs)
        for each in body.instructions:
            if not visible.issuperset(each.operands) or (each.body and not is_ordered(each.body)):
                return False
            visible.add(each)
            if each.results:
                visible.update(each.results)
        complete = visible.issuperset(body.outputs)
        visible.difference_update(
            body.inputs, body.instructions, *[each.results for each in body.instructions if each.body]
        )
        return complete

    if not is_ordered(function.body):
        raise CompileError(
            f"malformed narrow SSA in {function.name!r} after {step}: a value is read where it is not defined"
        )
