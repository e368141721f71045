import pytest

from tests.mockgpu.nvidia_card.rig import Rig


@pytest.fixture
def cold(machine, monkeypatch):
    """Opens a card that nobody has booted."""
    monkeypatch.setattr("baregpu.mockgpu.pci.vram.GARBAGE_BYTES", 1 << 20)
    return lambda chip="sm_89", options="", **more: Rig(machine(f"{chip}:pci", options), chip, **more)
