import pytest

from tests.mockgpu.kgsl.rig import Client


@pytest.fixture
def connect(machine):
    return lambda options="": Client(machine("a630", options))


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def context(client):
    return client.context()
