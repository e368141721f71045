"""Which functions a kernel can reach, and which of them are inlined."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from baregpu.mockgpu.ptx.parser import NAME, Block, Function, Module, Statement

MAX_INLINED_STATEMENTS = 100

_CALLEE = re.compile(rf"\s*+(?:\([^)]*+\)\s*+,)?\s*+({NAME})")
_SOURCE = re.compile(rf"[^,]*+,\s*+((?!%){NAME})")


class Summary(NamedTuple):
    statements: int
    callees: list[str]  # For each call, a function or a register
    addressed: set[str]  # The names whose addresses it takes
    moves_stack: bool
    converts_parameters: bool


class CallGraph:
    """`visit` is told each function's depth and number of calls, and may raise to refuse the kernel."""

    def __init__(self, module: Module, kernel: str, visit: Callable[[int, int], None]) -> None:
        self._module, self._visit = module, visit
        self.summaries = {kernel: _summary(module.functions[kernel])}
        self.order: list[str] = []  # Each function after those that it calls, as far as recursion allows
        self._callers: dict[str, set[str]] = defaultdict(set)
        self._targets: list[str] | None = None
        self._walk(kernel, 0)
        self.recursive = self._cycles()
        self.has_stack = bool(self.recursive) or any(summary.moves_stack for summary in self.summaries.values())
        self.inlined: dict[str, int] = {}  # Each with its size
        for name in self.order:
            summary = self.summaries[name]
            size = summary.statements + sum(self.inlined.get(callee, 0) for callee in summary.callees)
            if size <= MAX_INLINED_STATEMENTS and not summary.moves_stack and name not in self.recursive:
                self.inlined[name] = size

    def is_callable(self, name: str) -> bool:
        return name in self._module.functions and not self._module.functions[name].is_entry

    def pointer_targets(self) -> list[str]:
        """Another kernel of the module may have made the pointer."""
        if self._targets is None:
            functions = self._module.functions.values()
            names = self._module.initial_names.union(*(_summary(function).addressed for function in functions))
            self._targets = sorted(filter(self.is_callable, names))
        return self._targets

    def _walk(self, name: str, depth: int) -> None:
        named = dict.fromkeys(self.summaries[name].callees)
        callees = list(filter(self.is_callable, named))
        if any(callee not in self._module.functions and callee not in self._module.external for callee in named):
            callees += self.pointer_targets()
        self._visit(depth, len(callees))
        for callee in callees:
            self._callers[callee].add(name)
            if callee not in self.summaries:
                self.summaries[callee] = _summary(self._module.functions[callee])
                self._walk(callee, depth + 1)
        self.order.append(name)

    def _cycles(self) -> set[str]:
        """The second pass of Kosaraju's algorithm."""
        recursive: set[str] = set()
        seen: set[str] = set()
        for root in reversed(self.order):
            if root in seen:
                continue
            component = [root]
            seen.add(root)
            for member in component:
                component += self._callers[member] - seen
                seen |= self._callers[member]
            if len(component) > 1 or root in self._callers[root]:
                recursive.update(component)
        return recursive


def _statements(block: Block) -> Iterator[Statement]:
    for item in block.items:
        if isinstance(item, Statement):
            yield item
        elif isinstance(item, Block):
            yield from _statements(item)


def _summary(function: Function) -> Summary:
    statements = list(_statements(function.body))

    def names(pattern: re.Pattern[str], *opcodes: str) -> list[str]:
        matches = (pattern.match(one.operands) for one in statements if one.opcode.startswith(opcodes))
        return [found[1] for found in matches if found]

    opcodes = {statement.opcode for statement in statements}
    return Summary(
        len(statements),
        names(_CALLEE, "call"),
        set(names(_SOURCE, "mov", "cvta")),
        any(opcode.startswith(("alloca", "stack")) for opcode in opcodes),
        any(opcode.startswith("cvta.param") for opcode in opcodes),
    )
