import pytest

from baregpu.mockgpu.ptx import Engine
from tests.mockgpu.nv.rig import Rig


@pytest.fixture
def make_rig():
    rigs = []

    def make(*args, **options):
        rigs.append(Rig(*args, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.channel.stop()
        rig.channel.join()


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture
def launches(monkeypatch):
    """What channels hand to their engine, which runs none of it."""
    seen = []
    monkeypatch.setattr(Engine, "run", lambda self, launch, space: seen.append(launch))
    return seen
