import pytest

from tests.mockgpu.ir3.harness import Machine


@pytest.fixture
def machine():
    return Machine()
