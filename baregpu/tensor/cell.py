"""The changing part of a tensor: which node of the pure graph it stands for now.

Assignment gives a cell a new node. Memory is overwritten only when nothing else can see the old
contents, which Python's own reference counting tells us.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Kind, Node, buffer
from baregpu.compiler.index import Shape
from baregpu.core.dtypes import DType
from baregpu.core.errors import Error
from baregpu.hcq.device import Device
from baregpu.tensor.eager import evaluate
from baregpu.tensor.program import Storage


class View(NamedTuple):
    base: Cell
    dtype: DType
    shape: Shape
    """Kept here, so that making a view of a view does not walk the whole chain."""
    read: Callable[[Node], Node]
    write: Callable[[Node, Node], Node] | None
    """The base's new node, from its old one and the view's new one. None for a view that is read-only."""


class Trace:
    """What a function does to tensors while jit records it."""

    def __init__(self, device: Device | None) -> None:
        self.device = device
        self.born: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.captured: dict[Cell, Node] = {}
        """Tensors from outside, and the leaf that stood for each when it was first used."""
        self.changed: dict[Cell, Node] = {}
        """What was assigned to them. They themselves change only when the recording runs."""

    def node_of(self, cell: Cell) -> Node:
        if cell not in self.captured:
            self.device = self.device or cell.device
            context.trace = None
            try:
                self.captured[cell] = alias(cell.leaf())
            finally:
                context.trace = self
        return self.changed.get(cell) or self.captured[cell]


class _Context(threading.local):
    trace: Trace | None = None


context = _Context()
_settling = threading.Lock()


def alias(leaf: Node) -> Node:
    """The same storage under a leaf of its own, so that a recording can tell two tensors apart."""
    return buffer(leaf.arg, leaf.dtype, leaf.shape)


def refuse_while_recording(action: str) -> None:
    if context.trace is not None:
        raise Error(f"cannot {action} inside a jitted function, since replays would not repeat it; do that outside")


class Cell:
    __slots__ = ("__weakref__", "_copy", "_node", "device", "recorded", "view")

    moves = 0
    """Counts the times that a `recorded` cell left its buffer, so that replays need not look at each one."""

    def __init__(self, device: Device, node: Node | None, view: View | None = None) -> None:
        self.device = device
        self._node = node
        self.view = view
        self._copy: tuple[weakref.ref[Node], Node] | None = None
        """A view's evaluated contents, and the node of the root that they came from."""
        self.recorded = False
        """Some command buffer holds this cell's address."""
        if context.trace is not None:
            context.trace.born.add(self)

    @property
    def node(self) -> Node:
        if self.view is None:
            trace = context.trace
            if trace is not None and self not in trace.born:
                return trace.node_of(self)
            assert self._node is not None
            return self._node
        root, views = self._chain()
        current = root.node
        if self._copy is not None and self._copy[0]() is current:
            return self._copy[1]
        for view in views:
            current = view.read(current)
        return current

    @property
    def root(self) -> Cell:
        return self if self.view is None else self._chain()[0]

    def _chain(self) -> tuple[Cell, list[View]]:
        cell, views = self, []
        while cell.view is not None:
            views.append(cell.view)
            cell = cell.view.base
        return cell, views[::-1]

    def leaf(self) -> Node:
        """Queue the work, if there is any."""
        current = self.node
        if current.op is not Kind.BUFFER:
            current = self.settle(evaluate(self.device, [current])[0])
        return current

    def settle(self, leaf: Node) -> Node:
        """Note where the present value now lies."""
        if self.view is not None:
            self._copy = weakref.ref(self.root.node), leaf
            return leaf
        with _settling:
            # Another thread may have been first, and a recording may already hold that buffer.
            if self._node is None or self._node.op is not Kind.BUFFER:
                self._node = leaf
            return self._node

    def replace(self, new: Node) -> None:
        """A new value for a cell that is no view."""
        trace = context.trace
        if trace is not None and self not in trace.born:
            trace.node_of(self)
            trace.changed[self] = new
        else:
            self._node = new
            Cell.moves += self.recorded

    def own(self) -> Node:
        """Make the storage this cell's alone, by copying it if anything else refers to it. Not for views."""
        leaf = self.leaf()
        shared, private = weakref.ref(leaf.arg), Storage(leaf.arg.buffer, leaf.arg.writer)
        dtype, shape = leaf.dtype, leaf.shape
        self._node = buffer(private, dtype, shape)
        del leaf
        if (storage := shared()) is not None:
            self._node = buffer(storage, dtype, shape)
            storage.check_writer()
            copy = self.device.alloc(storage.buffer.nbytes, name="tensor")
            writer = self.device.submit(self.device.commands().copy(copy, storage.buffer))
            self.replace(buffer(Storage(copy, writer), dtype, shape))
        return self._node

    def assign(self, value: Cell) -> None:
        """Give every element the value of the same element of `value`, which has the same shape and dtype."""
        root, views = self._chain()
        if any(view.write is None for view in views):
            raise ValueError("cannot assign to a broadcast view, whose elements share memory")
        if value.node is self.node:
            return
        if context.trace is not None or not views:
            root.replace(_written(root.node, views, value.node))
            return
        # Done at once, or each later reader would make a copy of its own. The value goes first: it may read `root`.
        source = value.node if build.is_constant(value.node) else value.leaf()
        old = root.own()
        new = _written(old, views, source)
        root.replace(new if new.op is Kind.BUFFER else evaluate(self.device, [new], old)[0])


def _written(root: Node, views: Sequence[View], value: Node) -> Node:
    bases = [root]
    for view in views[:-1]:
        bases.append(view.read(bases[-1]))
    for view, base in zip(reversed(views), reversed(bases), strict=False):
        assert view.write is not None
        value = view.write(base, value)
    return value


def evaluate_cells(cells: Sequence[Cell]) -> None:
    """Queue the work of several cells together, so that what they share is computed once."""
    for device in dict.fromkeys(cell.device for cell in cells):
        if lazy := [cell for cell in cells if cell.device is device and cell.node.op is not Kind.BUFFER]:
            leaves = evaluate(device, [cell.node for cell in lazy])
            # Views last, since they note the node of their root.
            for cell, leaf in sorted(zip(lazy, leaves, strict=True), key=lambda pair: pair[0].view is not None):
                cell.settle(leaf)
