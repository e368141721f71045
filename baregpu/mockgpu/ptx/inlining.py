"""Makes one list of instructions from a kernel: names are resolved, calls inlined, and variables placed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from baregpu.core.units import align_up
from baregpu.mockgpu.engine.errors import InvalidLaunch
from baregpu.mockgpu.ptx import layout
from baregpu.mockgpu.ptx.launch import MAX_LOCAL_BYTES, MAX_SHARED_BYTES
from baregpu.mockgpu.ptx.opcode import Refused
from baregpu.mockgpu.ptx.operands import (
    Group,
    Label,
    Literal,
    Operand,
    Register,
    Special,
    Variable,
    read_operand,
    split_operands,
)
from baregpu.mockgpu.ptx.parser import MAX_QUOTED, Block, Declaration, Function, Module, Statement

MAX_ITEMS = 1 << 18  # Instructions, labels, declarations and words of parameters, with each call expanded
CHARACTERS_PER_ITEM = 256  # Very long operands count as several
MAX_DEPTH = 128  # Of calls and braces together
MAX_PARAMETER_BYTES = 32764  # The PTX ISA's limit for a kernel
DYNAMIC_SHARED_ALIGNMENT = 16
SINK_BITS = 128  # No instruction takes a register this wide, so it marks `_`

_NUMBERED = re.compile(r"(.*\D)(0|[1-9]\d{0,9})")


class Instruction(NamedTuple):
    line: int
    opcode: str
    operands: Sequence[Operand] = ()
    guard: Operand | None = None
    refusal: str = ""


class _Scope:
    def __init__(self, parent: _Scope | None, used: dict[Variable, None]) -> None:
        self.names: dict[str, Operand] = {}
        self.numbered: dict[str, Declaration] = {}
        self._parent, self._used = parent, used

    def lookup(self, name: str) -> Operand:
        found = self.names.get(name)
        if found is None:
            parts = _NUMBERED.fullmatch(name) if self.numbered else None
            if parts and (family := self.numbered.get(parts[1])) and int(parts[2]) < family.numbered:
                found = self.names[name] = Register(family.bits)
            elif self._parent:
                return self._parent.lookup(name)
            elif name.startswith("%"):
                return Special(name[1:])
            else:
                raise Refused(f"{name[:MAX_QUOTED]!r} is no register, variable or label")
        if isinstance(found, Variable):
            self._used[found] = None
        return found


class Body:
    """A kernel's instructions. The last is an exit, so every label has one after it."""

    def __init__(self, module: Module, name: str, reserved_shared_bytes: int) -> None:
        entry = module.functions.get(name)
        if entry is None or not entry.is_entry:
            raise InvalidLaunch(f"the PTX has no kernel named {name!r}")
        self.instructions: list[Instruction] = []
        self.parameter_bytes = self.local_bytes = 0
        self.variables: list[str] = []  # Those whose addresses follow the parameters
        self._module, self._name = module, name
        self._used: dict[Variable, None] = {}
        self._static: dict[tuple[int, Declaration], Variable] = {}
        self._callers: list[Function] = []
        self._items = 0
        self._globals = _Scope(None, self._used)
        self._globals.names = {"_": Register(SINK_BITS), "WARP_SZ": Literal(layout.LANES)}
        for index, axis in enumerate("xyz"):
            self._globals.names[f"%tid.{axis}"] = Register(32, layout.THREAD_IDS + index * layout.ROW)
        self._globals.names |= {variable.name: Variable(variable) for variable in module.variables}

        scope = _Scope(self._globals, self._used)
        for parameter in entry.parameters:
            address = align_up(self.parameter_bytes, max(1, parameter.alignment))
            scope.names[parameter.name] = Variable(parameter, address)
            self.parameter_bytes = address + parameter.size
        self._check(self.parameter_bytes, MAX_PARAMETER_BYTES, "bytes of parameters")
        self._expand(entry.body, scope, None, 0)
        self.instructions.append(Instruction(entry.line, "exit"))
        self._place_variables(reserved_shared_bytes)

    def _expand(self, block: Block, outer: _Scope, return_to: Label | None, depth: int) -> None:
        self._check(depth, MAX_DEPTH, "nested calls and braces")
        self._count(1 + len(block.items))
        scope = _Scope(outer, self._used)
        labels = {item: Label() for item in block.items if isinstance(item, str)}
        scope.names |= labels
        for name, targets in block.branch_targets.items():
            self._count(len(targets))
            scope.names[name] = Group(tuple(labels.get(target) or Special(target) for target in targets))
        for item in block.items:
            if isinstance(item, Statement):
                try:
                    self._add(item, scope, return_to, depth)
                except Refused as refusal:
                    self._add_refused(item, scope, refusal)
            elif isinstance(item, Declaration):
                self._declare(item, block, scope)
            elif isinstance(item, Block):
                self._expand(item, scope, return_to, depth + 1)
            else:
                labels[item].index = len(self.instructions)

    def _declare(self, declaration: Declaration, block: Block, scope: _Scope) -> None:
        if declaration.numbered:
            scope.numbered[declaration.name] = declaration
        elif declaration.space == "reg":
            scope.names[declaration.name] = Register(declaration.bits)
        elif declaration.space == "param":
            count = -(-declaration.size // layout.WORD)
            self._count(count)
            scope.names[declaration.name] = Variable(declaration, words=[Register(32) for _ in range(count)])
        else:  # Without recursion, all calls of a function can use one frame.
            scope.names[declaration.name] = self._static.setdefault((id(block), declaration), Variable(declaration))

    def _add(self, statement: Statement, scope: _Scope, return_to: Label | None, depth: int) -> None:
        line, name = statement.line, statement.opcode.partition(".")[0]
        self._count(len(statement.operands) // CHARACTERS_PER_ITEM)
        guard = read_operand(statement.guard, scope.lookup) if statement.guard else None
        texts = split_operands(statement.operands)
        if name == "call":
            self._inline(line, guard, texts, scope, depth)
        elif name == "ret":
            self.instructions.append(
                Instruction(line, "bra", [return_to], guard) if return_to else Instruction(line, "exit", (), guard)
            )
        elif name == "brx":
            index, *tables = [read_operand(text, scope.lookup) for text in texts] or [Literal(0)]
            if len(tables) != 1 or not isinstance(tables[0], Group):
                raise Refused("it needs an index and a list of targets")
            self._branch_by_index(line, guard, index, tables[0].members)
        else:
            operands = [read_operand(text, scope.lookup) for text in texts]
            self.instructions.append(Instruction(line, statement.opcode, operands, guard))

    def _add_refused(self, statement: Statement, scope: _Scope, refusal: Refused) -> None:
        try:
            guard = read_operand(statement.guard, scope.lookup) if statement.guard else None
        except Refused:
            guard = None
        self.instructions.append(Instruction(statement.line, statement.opcode, (), guard, str(refusal)))

    def _skip_unless(self, line: int, guard: Operand | None) -> Label:
        """The caller places the label, after what the guard protects."""
        after = Label()
        if guard is not None:
            self.instructions.append(Instruction(line, "bra", [Label(len(self.instructions) + 2)], guard))
            self.instructions.append(Instruction(line, "bra", [after]))
        return after

    def _branch_by_index(self, line: int, guard: Operand | None, index: Operand, targets: Sequence[Operand]) -> None:
        self._count(2 * len(targets))
        after, matches = self._skip_unless(line, guard), Register(1)
        for number, target in enumerate(targets):
            self.instructions.append(Instruction(line, "setp.eq.u32", [matches, index, Literal(number)]))
            self.instructions.append(Instruction(line, "bra", [target], matches))
        self.instructions.append(Instruction(line, "brx.idx", refusal="the index lies beyond its targets"))
        after.index = len(self.instructions)

    def _inline(self, line: int, guard: Operand | None, texts: list[str], scope: _Scope, depth: int) -> None:
        results, name, arguments = [*(texts if texts and texts[0][0] == "(" else ["()", *texts]), "()", "()"][:3]
        function = self._module.functions.get(name)
        if function is None or function.is_entry:
            raise Refused(f"{name[:MAX_QUOTED]} is no function with a body in this module")
        if any(function is caller for caller in self._callers):
            raise Refused("the engine does not implement recursion")
        inner = _Scope(self._globals, self._used)
        copies_out, copies_in = (
            self._bind(line, formals, read_operand(text, scope.lookup), inner)
            for formals, text in ((function.results, results), (function.parameters, arguments))
        )
        after, end = self._skip_unless(line, guard), Label()
        self.instructions += copies_in
        self._callers.append(function)
        self._expand(function.body, inner, end, depth + 1)
        self._callers.pop()
        end.index = len(self.instructions)
        self.instructions += [copy._replace(operands=copy.operands[::-1]) for copy in copies_out]
        after.index = len(self.instructions)

    def _bind(self, line: int, formals: list[Declaration], actuals: Operand, scope: _Scope) -> list[Instruction]:
        """A .param is shared with the caller. Gives the moves that fill the formals which are registers."""
        if not isinstance(actuals, Group) or len(actuals.members) != len(formals):
            raise Refused("its arguments do not match the function's")
        self._count(len(formals))
        copies = []
        for formal, actual in zip(formals, actuals.members, strict=True):
            if formal.space == "reg":
                scope.names[formal.name] = register = Register(formal.bits)
                opcode = "mov.pred" if formal.bits == 1 else f"mov.b{formal.bits}"
                copies.append(Instruction(line, opcode, [register, actual]))
            elif isinstance(actual, Variable) and actual.words:
                scope.names[formal.name] = actual
            else:
                raise Refused("the engine fills a .param only from another")
        return copies

    def _place_variables(self, shared_bytes: int) -> None:
        """As the assembler sizes shared memory: only what the kernel names, and the most aligned first."""
        unsized = []
        for variable in sorted(self._used, key=lambda one: (-one.declaration.alignment, one.declaration.line)):
            declaration = variable.declaration
            alignment = max(1, declaration.alignment)
            if declaration.space == "local":
                variable.address = align_up(self.local_bytes, alignment)
                self.local_bytes = align_up(variable.address + declaration.size, layout.WORD)
            elif declaration.space == "shared" and declaration.size:
                variable.address = align_up(shared_bytes, alignment)
                shared_bytes = variable.address + declaration.size
            elif declaration.space == "shared":
                unsized.append(variable)
            elif declaration.space != "param":
                variable.address = layout.PARAMETERS + self.parameter_bytes + 8 * len(self.variables)
                self.variables.append(declaration.name)
        alignment = max([DYNAMIC_SHARED_ALIGNMENT, *(variable.declaration.alignment for variable in unsized)])
        for variable in unsized:
            variable.address = align_up(shared_bytes, alignment)
        self._check(shared_bytes, MAX_SHARED_BYTES, "bytes of shared memory")
        self._check(self.local_bytes, MAX_LOCAL_BYTES, "bytes of local memory")

    def _count(self, items: int) -> None:
        self._items += items
        self._check(self._items, MAX_ITEMS, "statements, with its calls expanded")

    def _check(self, amount: int, limit: int, what: str) -> None:
        if amount > limit:
            raise InvalidLaunch(f"{self._name} has more than {limit} {what}")
