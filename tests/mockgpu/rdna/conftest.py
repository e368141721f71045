import pytest

from tests.mockgpu.rdna.harness import ARCHITECTURES, Machine


@pytest.fixture(params=ARCHITECTURES)
def machine(request):
    return Machine(chip=request.param)
