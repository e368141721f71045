"""Orders a kernel's steps so that lanes which have parted meet again.

A warp always runs its hindmost lanes. In reverse postorder every path to an instruction lies before it,
so the lanes that get there first wait for the others.
"""

import bisect
from collections.abc import Sequence

from baregpu.mockgpu.engine.program import Listing
from baregpu.mockgpu.engine.steps import Step
from baregpu.mockgpu.ptx.assembler import Draft
from baregpu.mockgpu.ptx.calls import FAR_BRANCH
from baregpu.mockgpu.ptx.opcode import parse_opcode
from baregpu.mockgpu.ptx.operands import Instruction

ENDS = ("jump", "exit", "illegal")
OPPOSITES = {"branch v": "branch n", "branch n": "branch v"}
POLLING = frozenset(("volatile", "relaxed", "acquire", "mmio", "cv", "cg"))


def arrange(instructions: Sequence[Instruction], drafts: Sequence[Sequence[Draft]], roots: Sequence[int]) -> Listing:
    """Labels are the instructions' indices. Registers must have their places. Each root starts a function."""
    far = {index for index, instruction in enumerate(instructions) if instruction.opcode == FAR_BRANCH}
    order = _reverse_postorder(drafts, roots, far)
    position = {index: place for place, index in enumerate(order)}
    awaited = {target for index in order for target in _targets(drafts[index]) if position[target] > position[index]}
    polling = {index for index in order if _may_poll(instructions[index])}
    if any(position[index] < position[0] for index in polling):  # In a function that a loop may call
        polling |= far & position.keys()
    polls = sorted(position[index] for index in polling)
    listing = [(len(instructions), [Step("jump", target=0)])] if order[0] else []
    for place, index in enumerate(order):
        steps = list(drafts[index])
        leads_to_next = any(position[target] == place + 1 for target in _targets(steps[-1:]))
        if _falls_through(steps):
            if position[index + 1] != place + 1 and leads_to_next and steps[-1].handler in OPPOSITES:
                steps[-1] = Draft(OPPOSITES[steps[-1].handler], steps[-1].fields, index + 1)
            elif position[index + 1] != place + 1:
                steps.append(Draft("jump", target=index + 1))
            elif index + 1 in awaited and not (steps and steps[-1].target is not None):
                steps.append(Draft("join"))
        elif leads_to_next:
            steps[-1] = Draft("join")
        loop_start = min((position[target] for target in _targets(steps)), default=place + 1)
        if index not in far and bisect.bisect_left(polls, loop_start) < bisect.bisect_right(polls, place):
            steps.insert(0, Draft("give_way"))
        listing.append((index, [_finished(step) for step in steps]))
    return listing


def _finished(draft: Draft) -> Step:
    from_rows = [field if isinstance(field, int) else field.offset for field in draft.fields]
    return Step(draft.handler, from_rows, draft.target)


def _may_poll(instruction: Instruction) -> bool:
    opcode = parse_opcode(instruction.opcode)
    return opcode.name == "atom" or (opcode.name == "ld" and not POLLING.isdisjoint(opcode.modifiers))


def _targets(steps: Sequence[Draft]) -> list[int]:
    return [step.target for step in steps if step.target is not None]


def _falls_through(steps: Sequence[Draft]) -> bool:
    return not steps or steps[-1].handler not in ENDS


def _reverse_postorder(drafts: Sequence[Sequence[Draft]], roots: Sequence[int], far: set[int]) -> list[int]:
    """Of the instructions that can be reached. Where there is a choice, the text's order stays."""
    order: list[int] = []
    seen = set()
    starts = list(roots)
    for start in starts:
        finished, stack = [], [start]
        while stack:
            index = stack.pop()
            if index < 0:
                finished.append(~index)
            elif index not in seen:
                seen.add(index)
                targets = _targets(drafts[index])
                if index in far:  # A return may lead behind a call that nothing reaches.
                    starts.extend(targets)
                    targets = []
                stack += [~index, *sorted(targets + [index + 1] * _falls_through(drafts[index]))]
        order += reversed(finished)
    return order
