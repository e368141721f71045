import pytest

from tests.mockgpu.adreno.rig import Rig


@pytest.fixture
def rig():
    return Rig()
