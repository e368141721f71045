import pytest

from tests.mockgpu.gsp.rig import Rig


@pytest.fixture(params=["sm_89", "sm_90", "sm_120"])
def chip(request):
    return request.param


@pytest.fixture
def cold(machine):
    """Opens a card whose queues are made, but whose GSP has not started."""
    return lambda chip="sm_90", options="": Rig(machine(f"{chip}:pci", ",".join(filter(None, ("vram=512M", options)))))


@pytest.fixture
def rig(cold):
    return cold().boot()
