import pytest

from tests.am.pci.machines import Machines


@pytest.fixture
def machines(chip):
    made = Machines(chip)
    yield made
    made.end_processes()


@pytest.fixture
def card(machines):
    return machines.open()
