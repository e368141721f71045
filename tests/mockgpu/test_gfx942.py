"""What a card with several XCCs asks of a driver."""

import pytest

from baregpu.core.errors import Error
from baregpu.mockgpu.rdna import Engine
from tests.mockgpu import aql_client as aql
from tests.mockgpu.aql_client import AqlQueue
from tests.mockgpu.client import (
    AQL,
    MI300X_WAVE_SAVE_SIZES,
    PAGE,
    SDMA,
    Client,
    Queue,
    dispatch,
    halves,
    pm4,
    program,
    sdma_copy,
    set_sh_reg,
)

SDMA_XGMI = 3


@pytest.fixture
def client(machine):
    return Client(machine("gfx942"))


@pytest.fixture
def launches(monkeypatch):
    seen = []
    monkeypatch.setattr(Engine, "run", lambda self, launch, *_, **__: seen.append(launch))
    return seen


def add_one(address):
    return pm4(0x1E, 0x4F, *halves(address), 1, 0, 0, 0, 0)


def pred_exec(mask, words):
    return pm4(0x23, mask << 24 | len(words)) + words


def test_the_topology_is_an_mi300x_s(client):
    expected = {"simd_count": 1216, "simd_per_cu": 4, "array_count": 32, "simd_arrays_per_engine": 1, "num_xcc": 8}
    expected |= {"wave_front_size": 64, "max_waves_per_simd": 8, "max_slots_scratch_cu": 32, "device_id": 29857}
    expected |= {"num_sdma_engines": 2, "num_sdma_xgmi_engines": 14, "num_sdma_queues_per_engine": 8}
    expected |= dict(zip(("ctl_stack_size", "cwsr_size"), MI300X_WAVE_SAVE_SIZES, strict=False))
    assert {name: client.properties[name] for name in expected} == expected


@pytest.mark.parametrize(("spec", "options", "reason"), [("gfx942:pci", "", "gfx942:pci"), ("gfx942", "cus=12", "XCC")])
def test_variants_that_do_not_exist_are_refused(machine, spec, options, reason):
    with pytest.raises(Error, match=reason):
        machine(spec, options)


def test_the_wave_save_area_is_needed_once_for_each_xcc(client):
    one = client.buffer(MI300X_WAVE_SAVE_SIZES[2] // 8 // PAGE * PAGE + PAGE, cpu=False)
    with client.refused("EINVAL", "for 8 XCCs"):
        Queue(client, AQL, ctx_save_restore_address=one.address)


def test_each_xcc_runs_an_aql_queue_s_pm4_unless_it_is_predicated(client, data):
    queue = AqlQueue(client)
    first, second, third, fourth = (add_one(data.address + 4 * number) for number in range(4))
    queue.run(queue.pm4(pred_exec(1, first), second, pred_exec(0b10110, third), pred_exec(0, fourth)))
    assert list(data.words[:4]) == [1, 8, 3, 0]


def test_a_pm4_queue_reaches_one_xcc(client, data, launches):
    queue, scratch = Queue(client, queue_percentage=100 | 5 << 8), client.buffer()
    ring = set_sh_reg(0x1BB0, *halves(scratch.address >> 8)) + set_sh_reg(0x1BB8, 1 << 12 | 4)
    queue.run(add_one(data.address), program(0x1000, rsrc2=1), ring, dispatch(initiator=5))
    assert (data.words[0], launches[0].scratch_waves, launches[0].scratch_wave_bytes) == (1, 4, 1024)
    with client.refused("EINVAL", "XCC 8"):
        Queue(client, queue_percentage=100 | 8 << 8)


def test_an_aql_queue_needs_scratch_for_each_xcc(client, launches):
    queue, scratch = AqlQueue(client), client.buffer()
    queue.give_scratch(scratch.address, 4, 1, 16)
    assert queue.faults(aql.dispatch(aql.kernel(client, rsrc2=1), private=16)).va == scratch.address + PAGE
    assert "each of 8 XCCs" in client.host.kernel_log()[-1] and not launches


@pytest.mark.parametrize(
    ("packets", "reason"),
    [
        (pm4(0x58, *[0] * 7), "this packet has 7"),
        (set_sh_reg(0x1BC8, 0), "gc_9_4_3_offset.h"),  # Where gfx11 has COMPUTE_PGM_RSRC3
        (program(0x1000) + dispatch(initiator=5), "PM4 dispatch on several XCCs"),
        (pm4(0x23, 1 << 24 | 2) + pm4(0x10, 0, 0, 0), "only 2 more are guarded"),
        (pm4(0x23, 1 << 24 | 9), "its buffer has 2 left"),
        (pred_exec(1, pred_exec(1, [])), "within another"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_illegal_pm4(client, packets, reason):
    queue = AqlQueue(client)
    assert reason in queue.rejects(queue.pm4(pm4(0x58, *[0] * 6), packets))


def test_pred_exec_does_not_work_in_a_ring(compute):
    assert "only in an indirect buffer" in compute.rejects(pred_exec(1, []))


@pytest.mark.parametrize("kind", [SDMA, SDMA_XGMI])
def test_sdma_4_copies_but_has_no_cache_request(client, kind):
    queue, data = Queue(client, kind), client.buffer(words=[7])
    queue.run(sdma_copy(data.address + 4, data.address, 4))
    assert data.words[1] == 7
    assert "GCR_REQ" in queue.rejects([17 | 1 << 8, 0, 0, 0, 0])
