import pytest

from baregpu.compiler.graph.node import Kind
from baregpu.tensor import eager, spanning
from tests.sharding import interpreter


@pytest.fixture
def interpreted(monkeypatch):
    """Graphs are partitioned as always, but run in NumPy."""
    for module in (eager, spanning):
        monkeypatch.setattr(module, "Program", interpreter.Program)
        monkeypatch.setattr(module, "JointProgram", interpreter.JointProgram)
    monkeypatch.setattr(eager, "_programs", {})
    monkeypatch.setattr(eager, "_families", {})


@pytest.fixture
def received(monkeypatch):
    """The shape of each piece that a device receives, in the graphs that are partitioned meanwhile."""
    shapes = []

    class Watched(spanning.Partitioned):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            seen, stack = set(), list(self.outputs)
            while stack:
                if (placed := stack.pop()) not in seen:
                    seen.add(placed)
                    device, each = placed
                    if each.op is Kind.RECEIVE:
                        shapes.append(each.shape)
                    stack += [(each.arg if each.op is Kind.RECEIVE else device, source) for source in each.sources]

    monkeypatch.setattr(spanning, "Partitioned", Watched)
    monkeypatch.setattr(eager, "Partitioned", Watched)
    monkeypatch.setattr(eager, "_programs", {})
    return shapes
