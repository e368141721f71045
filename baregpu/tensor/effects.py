"""The Python side of a recording: what it assumed about gradients and watched objects, and what it did to them."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING

from baregpu.compiler.graph.node import Node
from baregpu.tensor.cell import Cell
from baregpu.tensor.context import Version, state_changed
from baregpu.tensor.gradients.leaves import set_requires_grad
from baregpu.tensor.parts import layout_in
from baregpu.tensor.placement import Place
from baregpu.tensor.trace import Trace
from baregpu.tensor.values import contents
from baregpu.tensor.watched import attributes, held

if TYPE_CHECKING:
    from baregpu.tensor.trace import Owner


class Fit(enum.Enum):
    YES = enum.auto()
    NOT_NOW = enum.auto()
    NEVER = enum.auto()
    """An object that it used was replaced, and keeping the recording would only keep that alive."""


def resolved(owner: Owner, arguments: Sequence[Cell]) -> Cell:
    return arguments[owner] if isinstance(owner, int) else owner


def form(device: Place, leaf: Node) -> tuple[object, ...]:
    """What a recording assumes about the memory of a tensor that is passed to it."""
    return device, layout_in(leaf.arg), leaf.dtype, leaf.shape


class Effects:
    def __init__(self, trace: Trace) -> None:
        """Call it when the function has returned."""
        self._roles = [(cell, wanted, history is None) for cell, (wanted, history) in trace.roles.items()]
        self._switched = trace.switched
        self._incoming = [(owner, found and form(found[0].device, found[1])) for owner, found in trace.incoming.items()]
        self._written = [(ref, name, value) for (_, name), (ref, value) in trace.written.items() if ref() is not None]
        self._read = []
        self.repeatable = True
        """False if it changed a list or a dict of a watched object, which only running its Python can do again."""
        for (_, name), (ref, value, before, _) in trace.read.items():
            if ref() is not None:
                objects: dict[int, object] = {}
                after = contents(value, objects)
                self._read.append((ref, name, after, objects))
                self.repeatable &= name == "__dict__" or after == before  # attributes that were set are repeated
        self._version, self._fit = -1, Fit.YES

    def fit(self, arguments: Sequence[Cell]) -> Fit:
        if self._version != (version := Version.count):
            self._fit, self._version = self._check(), version
        if self._fit is Fit.YES:
            for owner, assumed in self._incoming:
                gradient = resolved(owner, arguments).grad
                if (None if gradient is None else form(gradient.device, gradient._cell.leaf())) != assumed:
                    return Fit.NOT_NOW
        return self._fit

    def _check(self) -> Fit:
        fit = Fit.YES
        for cell, wanted, plain in self._roles:
            if cell.retired:
                return Fit.NEVER
            if (cell.wanted, cell.history is None) != (wanted, plain):
                fit = Fit.NOT_NOW
        for ref, name, seen, objects in self._read:
            now: dict[int, object] = {}
            if (owner := ref()) is None:
                return Fit.NEVER
            if contents(held(owner, name), now) != seen:
                if not objects.keys() <= now.keys():
                    return Fit.NEVER
                fit = Fit.NOT_NOW
        return fit

    def repeat(self, arguments: Sequence[Cell]) -> None:
        for owner, wanted in self._switched.items():
            set_requires_grad(resolved(owner, arguments), wanted)
        for ref, name, value in self._written:
            if (watched := ref()) is not None and held(watched, name) is not value:
                attributes(watched)[name] = value
                state_changed()
