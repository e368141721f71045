"""From COMPUTE_* registers to a launch, and on to the engine."""

import struct

import pytest

from baregpu.mockgpu.rdna import Engine, Launch
from tests.mockgpu.client import (
    EXECUTABLE,
    GTT,
    PAGE,
    UNMAPPED,
    Queue,
    dispatch,
    halves,
    pm4,
    program,
    set_sh_reg,
    settle,
)

CODE = 0x7F12_3456_7800
START_X, SCRATCH_BASE, TMPRING_SIZE = 0x1BA4, 0x1BB0, 0x1BB8
CU_MASKS = (0x1BB6, 0x1BB7, 0x1BB9, 0x1BBA, 0x1BCB, 0x1BCC)
WGP_MODE = 1 << 29

STORE_IDS = [
    0x30020082,  # v_lshlrev_b32 v1, 2, v0
    *(0xDC6A0000, 0x00000001),  # global_store_b32 v1, v0, s[0:1]
    0xBFB00000,  # s_endpgm
]
ENDLESS = [0xBFA0FFFF]  # s_branch to itself


@pytest.fixture
def launches(monkeypatch):
    seen = []
    monkeypatch.setattr(Engine, "run", lambda self, launch, *_: seen.append(launch))
    return seen


def scratch(address, waves, wave_units):
    return set_sh_reg(SCRATCH_BASE, *halves(address >> 8)) + set_sh_reg(TMPRING_SIZE, wave_units << 12 | waves)


def test_registers_are_decoded(client, compute, launches):
    ring = client.buffer(6 * 4 * 1024)
    rsrc1, rsrc2 = 3 | 0xC0 << 12 | 1 << 23, 1 | 1 << 7 | 1 << 9 | 1 << 10 | 2 << 11 | 5 << 15
    state = program(CODE, (7, 8, 9), (16, 4, 2), rsrc1, rsrc2) + scratch(ring.address, 4, 4)
    compute.run(state, set_sh_reg(START_X, 1, 2, 3), dispatch((4, 5, 6), initiator=0x8001))
    expected = Launch(
        program_address=CODE,
        grid=(4, 5, 6),
        start=(1, 2, 3),
        block=(16, 4, 2),
        vgprs=32,
        user_sgprs=(7, 8, 9),
        group_id_enabled=(True, False, True),
        group_info_enabled=True,
        thread_id_dimensions=3,
        float_mode=0xC0,
        ieee_mode=True,
        dx10_clamp=False,
        lds_bytes=2560,
        scratch_address=ring.address,
        scratch_wave_bytes=1024,
        scratch_waves=24,
    )
    assert launches == [expected]


def test_state_persists_and_the_initiator_shapes_the_grid(compute, data, launches):
    data.bytes[:12] = struct.pack("<3I", 7, 8, 9)
    compute.run(program(CODE, block=(8, 1, 1)), set_sh_reg(START_X, 1, 0, 0), dispatch((0, 1, 1)))
    compute.run(dispatch((64, 2, 1), 0x8025), pm4(0x16, *halves(data.address), 0x0001))
    shapes = [(launch.grid, launch.start, launch.wave_size, launch.vgprs) for launch in launches]
    assert shapes == [((8, 2, 1), (0, 0, 0), 32, 8), ((7, 8, 9), (1, 0, 0), 64, 4)]


def test_the_last_workgroup_may_be_partial(compute, launches):
    compute.run(program(CODE, block=(8, 2, 1)), dispatch((19, 4, 1), 0x8025))
    compute.run(program(CODE, block=(8 | 3 << 16, 2 | 2 << 16, 1)), dispatch((3, 2, 1), 0x8007))
    assert [(launch.grid, launch.last_block) for launch in launches] == [((3, 2, 1), (3, 0, 0))] * 2


def test_user_data_that_nobody_set_is_garbage(compute, launches):
    compute.run(program(CODE, rsrc2=2 << 1), dispatch())
    assert len(launches[0].user_sgprs) == 2 and all(launches[0].user_sgprs)


def test_the_largest_workgroups_fit(compute, launches):
    for rsrc1 in (96 // 8 - 1, 192 // 8 - 1 | WGP_MODE):
        compute.run(program(CODE, block=(1024, 1, 1), rsrc1=rsrc1, rsrc2=128 << 15), dispatch())
    assert [launch.vgprs for launch in launches] == [96, 192]


@pytest.mark.parametrize(
    ("packets", "reason"),
    [
        (dispatch(), "never programmed COMPUTE_PGM_LO, COMPUTE_PGM_RSRC1"),
        (program(CODE)[:-5] + dispatch(), "never programmed COMPUTE_NUM_THREAD_X"),
        (program(CODE, block=(0, 1, 1)) + dispatch(), "1 to 1024 threads"),
        (program(CODE, block=(32, 32, 2)) + dispatch(), "1 to 1024 threads"),
        (program(CODE, rsrc2=129 << 15) + dispatch(), "66048 bytes of LDS"),
        (program(CODE, rsrc1=32) + dispatch(), "264 VGPRs"),
        (program(CODE, block=(1024, 1, 1), rsrc1=12) + dispatch(), "need 1920 of a SIMD's 1536"),
        (program(CODE, rsrc2=17 << 1) + dispatch(), "USER_SGPR is 17"),
        (program(CODE, rsrc2=3 << 11) + dispatch(), "TIDIG_COMP_CNT 3"),
        (program(CODE) + dispatch(initiator=0x8004), "COMPUTE_SHADER_EN"),
        (program(CODE) + dispatch(initiator=0x800D), "ORDERED_APPEND_ENBL"),
        (program(CODE, block=(8 | 9 << 16, 1, 1)) + dispatch(initiator=0x8007), "exceeds a full one"),
        (program(CODE) + [word for mask in CU_MASKS for word in set_sh_reg(mask, 0)] + dispatch(), "no compute unit"),
        (program(CODE, block=(64, 1, 1), rsrc2=1) + scratch(UNMAPPED, 1, 1) + dispatch(), "could never start"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_illegal_dispatches(compute, launches, packets, reason):
    assert reason in compute.rejects(packets)
    assert not launches


def test_the_scratch_ring_must_hold_the_waves_of_every_shader_engine(client, compute, data, launches):
    fault = compute.faults(program(CODE, rsrc2=1), scratch(data.address, 4, 4), dispatch())
    assert fault.va == data.address + PAGE and not launches
    assert "each of 6 shader engines" in client.host.kernel_log()[-1]


def test_a_bug_in_the_mock_fails_the_queue(compute, monkeypatch):
    monkeypatch.setattr(Engine, "run", lambda *_: 1 // 0)
    assert "the mock itself failed: ZeroDivisionError" in compute.rejects(program(CODE), dispatch())


def test_a_kernel_runs(client, compute, data):
    code = client.buffer(flags=GTT | EXECUTABLE, words=STORE_IDS)
    compute.run(program(code.address, halves(data.address), (40, 1, 1)), dispatch())
    assert list(data.words[:41]) == [*range(40), 0]


def test_a_kernel_s_fault_names_its_code(client, compute):
    code = client.buffer(flags=GTT | EXECUTABLE, words=STORE_IDS)
    client.host.buffers.created("amd:0", code.address, PAGE, "store_ids")
    fault = compute.faults(program(code.address, halves(UNMAPPED + 64)), dispatch())
    assert (fault.va, fault.failure.NotPresent, fault.failure.ReadOnly) == (UNMAPPED, 1, 1)
    assert "'store_ids'" in client.host.kernel_log()[-1]


def test_code_must_be_executable(client, compute):
    code = client.buffer(words=STORE_IDS)
    assert compute.faults(program(code.address), dispatch()).va == code.address
    assert "execute fault" in client.host.kernel_log()[-1]


def test_an_illegal_instruction_is_a_hardware_exception(client, compute):
    code = client.buffer(flags=GTT | EXECUTABLE, words=[0xFFFFFFFF])
    assert f"{code.address:#x}" in compute.rejects(program(code.address), dispatch())


def test_destroy_stops_an_endless_kernel(client, compute):
    code = client.buffer(flags=GTT | EXECUTABLE, words=ENDLESS)
    done = compute.start(program(code.address), dispatch())
    settle()
    compute.destroy()
    Queue(client).run()
    assert not done() and not client.host.kernel_log()
