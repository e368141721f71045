import pytest

from baregpu.mockgpu.nv import dispatch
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
    """What channels that are made after this hand to their engine, which runs none of it."""
    seen = []
    monkeypatch.setattr(dispatch.Engine, "run", lambda self, launch, space: seen.append(launch))
    return seen
