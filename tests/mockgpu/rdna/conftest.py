import pytest

from tests.mockgpu.rdna.harness import Machine


@pytest.fixture
def machine():
    return Machine()
