"""docs/isa lists every instruction that LLVM's disassembler knows."""

import importlib
import re

import pytest

from tools import instruction_tables as tables

NEWER_THAN_LLVM_19 = {"v_swap_b16"}
UNKNOWN_TO_LLVM_19 = r"ds_bpermute_fi_b32|\w+_bvh\w+|s_alloc_vgpr|v_dual_dot2acc_\w+"


@pytest.mark.parametrize("chip", tables.CHIPS)
def test_against_llvm(chip):
    listed = tables.names_in(tables.path_of(chip).read_text())
    assert listed - NEWER_THAN_LLVM_19 == tables.disassembled_names(chip)


def test_no_format_was_left_out():
    """Only for RDNA4: tinygrad's other two lists are those of later chips."""
    enums = vars(importlib.import_module("tinygrad.runtime.autogen.amd.rdna4.enum"))
    names = {re.sub("_e32|_e64", "", x.name.lower()) for key, each in enums.items() if key.endswith("Op") for x in each}
    missing = names - tables.names_in(tables.path_of("gfx1201").read_text())
    assert len(names) > 1000
    assert [name for name in missing if not re.fullmatch(UNKNOWN_TO_LLVM_19, name)] == []
