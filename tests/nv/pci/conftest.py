import pytest

from tests.machines import scrap
from tests.nv.pci.machines import CHIPS, Machines


@pytest.fixture(params=CHIPS)
def machines(request):
    made = Machines(request.param)
    yield made
    made.end_processes()
    for host in made.ended:
        scrap(host)
