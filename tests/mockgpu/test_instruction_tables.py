"""docs/isa is what the engines' tables say today. `python -m tools.instruction_tables` writes it again."""

import pytest

from tools import instruction_tables as tables


@pytest.mark.parametrize("chip", tables.CHIPS)
def test_amd(chip):
    page = tables.path_of(chip).read_text()
    assert page == tables.amd_page(chip, tables.names_in(page))


def test_ptx():
    assert (tables.FOLDER / "ptx.md").read_text() == tables.ptx_page()


def test_ir3():
    assert (tables.FOLDER / "ir3.md").read_text() == tables.ir3_page()
