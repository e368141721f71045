import pytest

from baregpu.drivers.nv import probe
from tests.mockgpu.conftest import machine  # noqa: F401


@pytest.fixture
def open_gpu(machine):  # noqa: F811
    """Opens the first GPU of a new machine, which the test may ruin."""
    return lambda spec="sm_90", options="": probe(machine(spec, options))[0].open()
