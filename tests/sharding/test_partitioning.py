"""The rules alone: random programs are partitioned as always, and then interpreted."""

import pytest

from baregpu.compiler.graph import build, scatter
from baregpu.compiler.graph.node import Kind
from baregpu.compiler.graph.sharding import collectives, partition, rules
from baregpu.drivers import cpu
from baregpu.machine import host
from baregpu.tensor.gradients import kinds
from tests.sharding import sharded

pytestmark = pytest.mark.usefixtures("interpreted")

SEEDS = range(12)


@pytest.fixture(scope="module")
def devices():
    """Further instances of cpu, whose memory is the quickest to reach."""
    return [cpu.probe(host())[0].open() for _ in range(3)]


@pytest.mark.parametrize("name", [name for name in sharded.CHECKS if name != "gradients"])
def test_values(devices, name):
    for seed in SEEDS:
        sharded.check(name, seed, devices)


def test_gradients_of_every_kind(devices, monkeypatch):
    met = set()

    def partitioned(value):
        if any(source.split is not None for source in value.sources):
            met.add(value.node.op)
        return rules.partitioned(value)

    monkeypatch.setattr(partition, "partitioned", partitioned)
    for seed in range(60):
        sharded.check("gradients", seed, devices)
    assert met >= {*kinds.RULES, Kind.SEARCH, Kind.SORT_RUNS, Kind.MERGE} - {Kind.MOVE, Kind.JOIN, Kind.PART}


def test_with_everything_counted_as_large(devices, monkeypatch):
    monkeypatch.setattr(collectives, "SMALL_BYTES", 8)
    monkeypatch.setattr(collectives, "SLICE_ALIGNMENT", 8)
    monkeypatch.setattr(build, "LONG_REDUCTION", 8)
    monkeypatch.setattr(build, "VERY_LONG_REDUCTION", 12)
    monkeypatch.setattr(build, "REDUCTION_CHUNK", 4)
    monkeypatch.setattr(scatter, "FEW_INDICES", 1)
    monkeypatch.setattr(scatter, "MANY_INDICES", 4)
    for seed in SEEDS:
        for name in ("gradients", "symbolic"):
            sharded.check(name, 100 + seed, devices)
