import pytest

from tests.host import toy


@pytest.fixture
def machine():
    """Makes hosts with toy cards, and ends their processes after the test."""
    hosts = []

    def make(options="", cards=1):
        hosts.append(toy.build(options, cards))
        return hosts[-1]

    yield make
    for host in hosts:
        host.exit_process()


@pytest.fixture(params=["", "iommu=passthrough", "iommu", "iommu=noiommu", "user"])
def any_host(request, machine):
    """Each way into a card."""
    return machine(request.param, cards=2)
