import pytest

from tests.mockgpu.card.rig import Rig


@pytest.fixture(params=["gfx1100", "gfx1201"])
def chip(request):
    return request.param


@pytest.fixture
def cold(machine):
    """Opens a card that nobody has booted."""
    return lambda chip="gfx1100", options="": Rig(machine(f"{chip}:pci", options), chip)


@pytest.fixture
def rig(cold):
    return cold().boot()
