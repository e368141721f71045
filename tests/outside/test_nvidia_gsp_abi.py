"""The mock shares our bindings of GSP 570.144, so it cannot see a wrong one. tinygrad's boot real cards."""

import ctypes
import importlib

import pytest
from tinygrad.runtime.autogen import nv, nv_570, nv_regs

from baregpu.autogen import nv_mmu as our_mmu
from baregpu.autogen import nv_regs as our_registers
from baregpu.core.nvidia_bits import NvRegister

LEAST_COMPARED = {"nv_vbios": 60, "nv_fsp": 10, "nv_gsp": 300, "nv_gsp_rm": 250, "nv_rpc": 40}
# Where a size differs, by how much ours is larger. The members that both have must still lie at the same offsets.
LARGER = {
    "FWSECLIC_FRTS_CMD": 4,  # NVIDIA's has padding at its end, and tinygrad's is packed
    "BIT_TOKEN_V1_00": -2,  # the short form of a token; the table's header says which form it holds
    "GSP_MSG_QUEUE_ELEMENT": 32,  # NVIDIA's includes the RPC's header
    "rpc_os_error_log_v17_00": 4,  # tinygrad's lacks the last member of 570.144's, and four late functions
    "NV_VGPU_MSG_FUNCTION_NUM_FUNCTIONS": 4,
}


def theirs(name):
    candidates = (getattr(module, each, None) for module in (nv_570, nv) for each in (name, f"struct_{name}"))
    return next((found for found in candidates if found is not None), None)


@pytest.mark.parametrize("module", LEAST_COMPARED)
def test_constants_and_structs_agree_with_tinygrad(module):
    compared = 0
    for name, ours in vars(importlib.import_module(f"baregpu.autogen.{module}")).items():
        other = theirs(name)
        if isinstance(ours, type) and hasattr(other, "_real_fields_"):
            offsets = {field[0]: field[2] for field in other._real_fields_ if field[0] in ours.__annotations__}
            assert offsets == {member: getattr(ours, member).offset for member in offsets}, name
            assert ctypes.sizeof(ours) == ctypes.sizeof(other) + LARGER.get(name, 0), name
        elif isinstance(ours, int) and other is not None:
            assert ours == other + LARGER.get(name, 0), name
        else:
            continue
        compared += 1
    assert compared >= LEAST_COMPARED[module]


@pytest.mark.parametrize(
    ("header", "chip"),
    [
        *[(f"dev_{name}", "ga102") for name in ("gsp", "falcon_v4", "falcon_second_pri", "fbif_v4", "riscv_pri")],
        *[(f"dev_{name}", "tu102") for name in ("bus", "fb", "vm", "mmu")],
        *[(f"dev_{name}", "gh100") for name in ("fsp_pri", "vm", "mmu")],
        ("nv_ref", "regs"),
    ],
)
def test_registers_and_page_tables_agree_with_tinygrad(header, chip):
    """Its tables give each falcon register, as ours do, from the falcon's base."""
    compared = 0
    for name, other in getattr(getattr(nv_regs, header), chip).items():
        ours = vars(our_registers).get(name.removeprefix("NV_")) or vars(our_mmu).get(name.removeprefix("NV_MMU_"))
        if ours is None or not isinstance(other, tuple):
            continue
        base, offset, fields = other
        if isinstance(ours, NvRegister):
            offsets = [offset(0), offset(1)] if callable(offset) else [offset, offset]
            assert [ours.offset, ours.offset + ours.stride] == [base + each for each in offsets], name
        for key in fields.keys() & set(map(str.lower, ours.fields)):
            field = ours[key.upper()]
            assert (field.shift, field.shift + field.width - 1) == fields[key], field.name
        compared += 1
    assert compared
