import pytest

from baregpu.drivers.nv.cuda import probe
from baregpu.mockgpu.libcuda.constants import Failure
from baregpu.mockgpu.libcuda.functions import Library
from baregpu.mockgpu.machine import create_host


@pytest.fixture
def cuda():
    """A device of its own, on a machine of its own."""
    return probe(create_host("sm_90", ""))[0].open()


@pytest.fixture
def failing(monkeypatch):
    """Makes a function of libcuda return a status."""

    def make(name, result):
        def fail(*arguments):
            raise Failure(result)

        monkeypatch.setattr(Library, name, fail)

    return make
