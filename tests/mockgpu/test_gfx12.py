"""Where the mock's gfx1201 differs from its gfx1100, which the other tests use."""

import pytest

from baregpu.core.errors import Error
from baregpu.mockgpu.rdna import RDNA4, Engine
from tests.mockgpu.client import (
    EXECUTABLE,
    GTT,
    NODES,
    SDMA,
    Client,
    Queue,
    dispatch,
    halves,
    program,
    properties,
    sdma_copy,
    sdma_fence,
    set_sh_reg,
    wave_save_sizes,
)
from tests.mockgpu.test_dispatch import CODE, STORE_IDS, scratch
from tests.mockgpu.test_sdma import fill

CPV, COMPRESS = 1 << 19, 1 << 16
PRESCALED_DIM_X = 0x1BD5


@pytest.fixture
def client(machine):
    return Client(machine("gfx1201"))


def test_the_card_is_a_9070_xt(client):
    expected = {"gfx_target_version": 120001, "simd_count": 128, "array_count": 8, "device_id": 0x7550}
    assert expected.items() <= client.properties.items()
    assert (client.properties["ctl_stack_size"], client.properties["cwsr_size"]) == wave_save_sizes(64)[:2]
    assert properties(client.host, f"{NODES}/1/mem_banks/0")["size_in_bytes"] == 16 << 30


def test_linux_6_1_is_too_old(machine):
    with pytest.raises(Error, match=r"Linux 6\.1 does not drive gfx1201"):
        machine("gfx1201", "linux=6.1")


def test_a_kernel_runs_only_in_the_new_encoding(client, compute, data):
    store_ids = [STORE_IDS[0], 0xEE068000, 0, 1, STORE_IDS[-1]]
    new, old = (client.buffer(flags=GTT | EXECUTABLE, words=words) for words in (store_ids, STORE_IDS))
    compute.run(program(new.address, halves(data.address), (40, 1, 1)), dispatch())
    assert list(data.words[:41]) == [*range(40), 0]
    assert "unknown instruction" in compute.rejects(program(old.address, halves(data.address)), dispatch())


def test_registers_have_their_new_fields(client, compute, monkeypatch):
    launches = []
    monkeypatch.setattr(Engine, "run", lambda self, launch, *_: launches.append(launch))
    ring = client.buffer(4 << 23)
    state = program(CODE, block=(32 | 1 << 13, 1, 1), rsrc1=1 << 23, rsrc2=1) + scratch(ring.address, 1, 1 << 15)
    compute.run(state, set_sh_reg(PRESCALED_DIM_X, 0), dispatch())
    (launch,) = launches
    assert (launch.architecture, launch.block, launch.ieee_mode) == (RDNA4, (32, 1, 1), False)
    assert (launch.scratch_wave_bytes, launch.scratch_waves) == (1 << 23, 4)


def test_the_bit_of_trap_present_is_refused(compute):
    assert "DYNAMIC_VGPR" in compute.rejects(program(CODE, rsrc2=1 << 6), dispatch())


def test_copy_and_fill_as_linux_writes_them(sdma, data):
    filling, copying = fill(data.address, 7, 3, size=0), sdma_copy(data.address + 4, data.address, 4)
    sdma.run([filling[0] | COMPRESS, *filling[1:]], [copying[0] | CPV, *copying[1:], 0])
    assert list(data.words[:3]) == [0x07070707, 0x07070707, 0]


def test_cpv_makes_a_copy_swallow_the_next_word(machine, sdma, data):
    def packets(address):
        copying = sdma_copy(address + 4, address, 4)
        return [copying[0] | CPV, *copying[1:]], sdma_fence(address, 1)

    assert "eighth word" in sdma.rejects(*packets(data.address))
    older = Client(machine("gfx1100"))
    Queue(older, SDMA).run(*packets((buffer := older.buffer()).address))
    assert buffer.words[0] == 1
