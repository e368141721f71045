import pytest

from tests.mockgpu.nvrm.rig import Channel, Client, Gpu


@pytest.fixture
def host(machine):
    return machine("sm_90")


@pytest.fixture
def client(host):
    return Client(host)


@pytest.fixture
def gpu(client):
    return Gpu(client).start()


@pytest.fixture
def channel(gpu):
    return Channel(gpu).start()
