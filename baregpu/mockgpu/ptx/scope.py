"""What names stand for, and where the variables among them lie."""

from __future__ import annotations

import re
import zlib

from baregpu.core.units import align_up
from baregpu.mockgpu.ptx import layout
from baregpu.mockgpu.ptx.opcode import Refused
from baregpu.mockgpu.ptx.operands import SINK_BITS, Group, Literal, Operand, Register, Special, Variable
from baregpu.mockgpu.ptx.parser import MAX_QUOTED, Declaration, Module

DYNAMIC_SHARED_ALIGNMENT = 16
STACK_ALIGNMENT = 16
COMPONENTS = {name: index for names in ("xyzw", "rgba") for index, name in enumerate(names)}
FUNCTION_ADDRESSES = 0xF << 60  # No memory lies there.

_NUMBERED = re.compile(r"(.*\D)(0|[1-9]\d{0,9})")


class Scope:
    def __init__(self, parent: Scope | None = None) -> None:
        self.names: dict[str, Operand] = {}
        self.numbered: dict[str, Declaration] = {}
        self.used: dict[Variable, None] = parent.used if parent else {}
        self._parent = parent

    def lookup(self, name: str) -> Operand:
        if (found := self._find(name)) is not None:
            return found
        stem, _, component = name.partition(".")
        vector = self._find(stem)
        if isinstance(vector, Group) and COMPONENTS.get(component, len(vector.members)) < len(vector.members):
            return vector.members[COMPONENTS[component]]
        if name.startswith("%"):
            return Special(name[1:])
        raise Refused(f"{name[:MAX_QUOTED]!r} is no register, variable or label")

    def _find(self, name: str) -> Operand | None:
        found = self.names.get(name)
        if found is None:
            parts = _NUMBERED.fullmatch(name) if self.numbered else None
            if parts and (family := self.numbered.get(parts[1])) and int(parts[2]) < family.numbered:
                found = self.names[name] = new_register(family)
            elif self._parent:
                return self._parent._find(name)
        if isinstance(found, Variable):
            self.used[found] = None
        return found


def new_register(declaration: Declaration) -> Operand:
    """A vector is a group of registers, and so are 128 bits."""
    count = max(declaration.vector, declaration.bits // 64)
    if count == 1:
        return Register(declaration.bits)
    return Group(tuple(Register(declaration.bits // count) for _ in range(count)))


def module_scope(module: Module) -> Scope:
    scope = Scope()
    scope.names = {"_": Register(SINK_BITS), "WARP_SZ": Literal(layout.LANES)}
    for index, axis in enumerate("xyz"):
        scope.names[f"%tid.{axis}"] = Register(32, layout.THREAD_IDS + index * layout.ROW, is_kept=True)
    for name, function in module.functions.items():
        scope.names[name] = Variable(Declaration(function.line, "code", name, 8, 0, 0, 0))
    scope.names |= {variable.name: Variable(variable) for variable in module.variables}
    return scope


class Placement:
    """As the assembler sizes shared memory: only what the kernel names, and the most aligned first."""

    def __init__(self, used: dict[Variable, None], shared_start: int, parameter_bytes: int) -> None:
        self.shared_bytes, self.local_bytes = shared_start, 0
        self.variables: list[str] = []  # Those whose addresses follow the parameters
        self.functions: dict[str, int] = {}
        unsized = []
        for variable in sorted(used, key=lambda one: (-one.declaration.alignment, one.declaration.line)):
            declaration = variable.declaration
            alignment = max(1, declaration.alignment)
            if declaration.space == "local":
                variable.address = align_up(self.local_bytes, alignment)
                self.local_bytes = align_up(variable.address + declaration.size, layout.WORD)
            elif declaration.space == "shared" and declaration.size:
                variable.address = align_up(self.shared_bytes, alignment)
                self.shared_bytes = variable.address + declaration.size
            elif declaration.space == "shared":
                unsized.append(variable)
            elif declaration.space != "param":
                variable.address = layout.PARAMETERS + parameter_bytes + 8 * len(self.variables)
                self.variables.append(declaration.name)
            if declaration.space == "code":
                self.functions[declaration.name] = FUNCTION_ADDRESSES | zlib.crc32(declaration.name.encode()) << 4
        if unsized:
            alignment = max(DYNAMIC_SHARED_ALIGNMENT, *(variable.declaration.alignment for variable in unsized))
            self.shared_bytes = align_up(self.shared_bytes, alignment)
        for variable in unsized:
            variable.address = self.shared_bytes
