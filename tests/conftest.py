"""Tests run on `cpu` and on a mock machine, never on a real GPU, and keep out of the user's cache."""

import gc
import os
import tempfile

import pytest

from tests.machines import BARE_NVIDIA_CARDS, DEVICES, ENGINES, MOCK_MACHINE

os.environ["MOCKGPU"] = MOCK_MACHINE
for name in ("MOCKGPU_OPTIONS", "BAREGPU_DEVICE", "BAREGPU_DEBUG"):
    os.environ.pop(name, None)
if "BAREGPU_CACHE" not in os.environ:
    # Workers and subprocesses inherit it, and it goes when this process ends.
    _cache = tempfile.TemporaryDirectory(prefix="baregpu-tests-")
    os.environ["BAREGPU_CACHE"] = _cache.name


def pytest_configure(config):
    if options := config.getoption("mockgpu_options", None):
        os.environ["MOCKGPU_OPTIONS"] = options


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """pytest's own objects and our caches would make each garbage collection take seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=[name for name, card in DEVICES.items() if card not in BARE_NVIDIA_CARDS], ids=DEVICES.get)
def device(request):
    """Each device of the test process in turn, opened. Only the conformance suite adds the bare NVIDIA cards."""
    import baregpu as bg

    return bg.device(request.param)


@pytest.fixture(params=ENGINES, ids=DEVICES.get)
def engine(request):
    """As `device`, but only `cpu` and one mock of each vendor."""
    import baregpu as bg

    return bg.device(request.param)
