"""Computed jumps, in RDNA3's machine code."""

import numpy as np
import pytest

from baregpu.mockgpu.memory import Access, MemoryFault
from baregpu.mockgpu.rdna import IllegalInstruction
from tests.mockgpu.rdna.harness import S_ENDPGM, from_words, only_on
from tests.mockgpu.rdna.test_execution import V_MOV_B32, branch, store_vgpr

pytestmark = only_on("gfx1100")

LOAD_SECOND_ARGUMENT = [0xF4040100, 0xF8000008]  # s_load_b64 s[4:5], s[0:1], 8
CALL = 0xBE9E4904  # s_swappc_b64 s[30:31], s[4:5]
RETURN = 0xBE80481E  # s_setpc_b64 s[30:31]
NEXT_FUNCTION = 0x80048804  # s_add_u32 s4, s4, 8
CLEAR_V1 = V_MOV_B32 | 1 << 17 | 128


def add_to_v1(number):
    return 0x4A020200 | 128 + number


def caller(calls):
    return from_words([*LOAD_SECOND_ARGUMENT, CLEAR_V1, *[CALL, NEXT_FUNCTION] * calls, *store_vgpr(1)])


def test_functions_in_another_mapping_may_change_between_dispatches(machine):
    functions, out = np.uint32([[add_to_v1(n), RETURN] for n in range(50)]), np.zeros(64, np.int32)
    launch = machine.prepare(caller(50), out, machine.map(functions, Access.EXECUTE), groups=8)
    for total in (1225, 1226):
        machine.engine.run(launch, machine.space)
        assert (out == total).all()
        functions[7, 0] += 1


def test_a_function_may_branch_into_one_that_ran_before(machine):
    functions = np.uint32([add_to_v1(1), RETURN, add_to_v1(10), branch(-4)])
    machine.run(caller(2), out := np.zeros(64, np.int32), machine.map(functions, Access.EXECUTE))
    assert (out == 12).all()


def test_bad_targets_are_named(machine):
    out = np.zeros(64, np.int32)
    for address in (0, 2**64 - 4):
        with pytest.raises(MemoryFault, match=rf"execute fault at {address:#x}: nothing is mapped.*s_swappc_b64"):
            machine.run(caller(1), out, address)
    with pytest.raises(MemoryFault, match="does not permit"):
        machine.run(caller(1), out, np.uint32([S_ENDPGM]))
    address = machine.map(np.uint32([add_to_v1(1), 0xFFFFFFFF]), Access.EXECUTE)
    with pytest.raises(IllegalInstruction, match=f"unknown instruction .* at {address + 4:#x}"):
        machine.run(caller(1), out, address)
