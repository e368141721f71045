"""The backward sweep over a history: from the gradients of results to those of tensors, as nodes."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from baregpu.compiler.graph import build
from baregpu.compiler.graph.history import Gradients
from baregpu.compiler.graph.node import Kind, Node, Tracked, node, topological, untracked
from baregpu.compiler.graph.sharding.layout import CROSSINGS
from baregpu.compiler.ops import Op
from baregpu.core.errors import CompileError, Error
from baregpu.tensor.arithmetic import working_dtype
from baregpu.tensor.context import context
from baregpu.tensor.gradients import kinds, ops

RELEASED = "this history was freed by an earlier backward pass; give that one retain_graph=True, or detach() the tensor"
FROM_OUTSIDE = (
    "a backward pass inside a jitted function cannot reach a history that was made outside it; "
    "compute the tensor inside, or detach() it"
)


class Sweep:
    def __init__(self, roots: Iterable[Tracked], oldest: int = 0) -> None:
        """Leaves out what is older than `oldest`, which cannot depend on anything that is asked for."""
        outside = -1 if context.trace is None else context.trace.serial
        seen = set(roots)
        stack = list(seen)
        while stack:
            each = stack.pop()
            if each.serial < oldest:
                continue
            if each.serial < outside:
                raise Error(FROM_OUTSIDE)
            if each.op is Kind.BARRIER:
                raise Error(each.arg)
            for source in each.sources:
                if isinstance(source, Tracked) and source not in seen:
                    seen.add(source)
                    stack.append(source)
        self.order = sorted((each for each in seen if each.serial >= oldest), key=lambda each: each.serial)
        """Sources before their users."""
        self._known = {each.formula: each.value for each in self.order if each.value is not each.formula}
        if self._known and any(each.op in CROSSINGS for each in self.order):
            self._known = {formula: self._known[formula] for formula in _reading_memory(self._known)}
        self._known |= {value: value for value in self._known.values()}

    def gradients(
        self, seeds: Sequence[tuple[Tracked, Node]], is_target: Callable[[Tracked], bool], create_graph: bool
    ) -> dict[Tracked, Node]:
        """Those of the targets that a gradient reaches."""
        needed: dict[Node, list[Node]] = {}
        for each in self.order:
            if is_target(each) or any(source in needed for source in each.sources):
                needed[each] = []
        for root, seed in seeds:
            needed.get(root, []).append(seed if create_graph else untracked(seed))
        found = {}
        for each in reversed(self.order):
            if not (parts := needed.pop(each, None)):
                continue
            gradient = self.recalled(total(parts))
            if is_target(each):
                found[each] = gradient
            if any(source in needed for source in each.sources):
                for source, part in zip(each.sources, _passed(each, gradient, create_graph), strict=True):
                    if part is not None and source in needed:
                        if (part.dtype, part.shape) != (source.dtype, source.shape):
                            raise CompileError(f"the gradient rule of {each} gives {part} for {source}")
                        needed[source].append(part)
        return found

    def recalled(self, x: Node) -> Node:
        """`x`, reading from memory whatever was computed since the history was made."""
        known = self._known
        if not known:
            return x
        for each in topological([untracked(x)], known):
            if each not in known:
                sources = tuple(known[source] for source in each.sources)
                new = each if sources == each.sources else node(each.op, each.dtype, each.shape, sources, each.arg)
                known[each] = known.setdefault(new, new)
        return Tracked(Kind.TENSOR, (x,), None, known[x.value]) if isinstance(x, Tracked) else known[x]

    def release(self) -> None:
        """Let go of the values that the history holds."""
        for each in self.order:
            if each.sources:
                each.op, each.sources, each.arg, each.formula = Kind.BARRIER, (), RELEASED, each.value


def _reading_memory(formulas: Collection[Node]) -> set[Node]:
    """Any other formula is the same node on every device, and so does not tell whose buffer holds its value."""
    reading: set[Node] = set()
    for each in topological(formulas):
        if each.op is Kind.BUFFER or not reading.isdisjoint(each.sources):
            reading.add(each)
    return reading.intersection(formulas)


def total(parts: Sequence[Node]) -> Node:
    if len(parts) == 1:
        return parts[0]
    wide = [build.cast(part, working_dtype(part.dtype)) for part in parts]
    return build.cast(functools.reduce(functools.partial(build.elementwise, Op.ADD), wide), parts[0].dtype)


def _passed(each: Tracked, gradient: Node, create_graph: bool) -> Gradients:
    """Given nodes with a history, the rules make gradients with one: that is all that higher orders take."""
    if each.op is Kind.TENSOR:
        return [gradient]
    if each.op is Kind.CUSTOM:
        operands = (each, *each.sources)
        passed: Gradients = each.arg(gradient, *(operands if create_graph else map(untracked, operands)))
        return passed
    rules: Mapping[object, Callable[[Node, Node], Gradients]] = ops.RULES if isinstance(each.op, Op) else kinds.RULES  # type: ignore[assignment]
    if each.op not in rules:
        raise Error(f"{each.op} has no gradient")
    return rules[each.op](each if create_graph else each.formula, gradient)
