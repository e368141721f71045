"""Drops the instructions whose results nobody reads, such as those that selection has folded into others."""

from dataclasses import replace

from baregpu.compiler.ir3.machine import Instruction, Loop, Region, Source, scalars
from baregpu.compiler.ir3.opcodes import OPCODES

Body = list[Instruction | Region]


def without_dead(body: Body, read: set[Source]) -> Body:
    """Adds what the rest reads to `read`."""
    kept: Body = []
    for each in reversed(body):
        if isinstance(each, Region):
            kept += _live_region(each, read)
        elif not each.results or not read.isdisjoint(each.results):
            kept.append(each)
            if OPCODES[each.opcode].accesses:
                read.update(value for source in each.sources for value in scalars(source))
            else:
                read.update(each.sources)
    return kept[::-1]


def _live_region(region: Region, read: set[Source]) -> Body:
    if not isinstance(region, Loop):
        live = [index for index, result in enumerate(region.results) if result in read]
        region = replace(
            region,
            initial=tuple(region.initial[index] for index in live),
            outputs=tuple(region.outputs[index] for index in live),
            results=tuple(region.results[index] for index in live),
        )
    read.update(region.initial, region.outputs, region.test.sources)
    body = without_dead(region.body, read)
    return [replace(region, body=body)] if body or region.results else []
