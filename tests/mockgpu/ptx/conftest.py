import pytest

from tests.mockgpu.ptx.harness import Machine


@pytest.fixture
def machine():
    return Machine()
