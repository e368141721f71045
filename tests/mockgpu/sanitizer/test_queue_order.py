"""Bugs between operations: a missing signal, barrier or cache flush. Each has a mended twin."""

import time

import pytest

import baregpu as bg
from baregpu.autogen import pm4 as packets
from baregpu.drivers.am import pm4
from baregpu.drivers.nv import qmd
from baregpu.hcq.recording import Accesses
from tests.conformance.kernels import WORDS, add, assert_works, filled, holding, launch, spin, words

AMD = ["gfx1100", "gfx1201", "gfx1100:pci"]
pytestmark = pytest.mark.mockgpu(options="sanitize")


def on(*machines):
    return pytest.mark.parametrize("mockgpu", machines, indirect=True)


def upload_then_add(device, *, wait_for):
    """The copy raises the signal to 2, after an earlier 1 that says nothing of it."""
    staging, data, out = holding(device, [5] * WORDS, host=True), filled(device), filled(device)
    ready, compute = device.signal(), device.commands()
    if wait_for:
        compute.wait(ready, wait_for)
    launch(compute, add, out, data, 1)
    device.submit(device.commands("copy").signal(ready, 1).copy(data, staging).signal(ready, 2))
    while ready.load() < 2:  # The lucky order, of which the program learns nothing
        time.sleep(1e-3)
    device.submit(compute).wait(30)
    return words(out)


@on(*AMD, "gfx942", "sm_89")
@pytest.mark.parametrize("wait_for", [None, 1])
def test_a_kernel_reads_an_upload_without_its_signal(mockgpu, wait_for):
    with pytest.raises(bg.SanitizerError, match=r"'add'.*no signal orders them"):
        upload_then_add(mockgpu, wait_for=wait_for)
    assert upload_then_add(mockgpu, wait_for=2) == [6] * WORDS


@on("gfx1100", "sm_89")
@pytest.mark.parametrize("how", ["wait", "done", "signal", "synchronize"])
def test_the_cpu_can_order_two_queues(mockgpu, how):
    data, out, ready = filled(mockgpu), filled(mockgpu), mockgpu.signal()
    compute = launch(mockgpu.commands(), add, out, data, 1)
    upload = mockgpu.submit(mockgpu.commands("copy").fill(data, 1).signal(ready, 1))
    finished = {
        "wait": lambda: upload.wait(30) is None,
        "done": upload.done,
        "signal": lambda: ready.value,
        "synchronize": lambda: mockgpu.synchronize(30) is None,
    }[how]
    while not finished():
        time.sleep(1e-3)
    mockgpu.submit(compute).wait(30)
    assert words(out) == [0x01010102] * WORDS


@on("gfx1100", "sm_89")
def test_a_wait_after_both_submissions_orders_nothing(mockgpu):
    data, out = filled(mockgpu), filled(mockgpu)
    delay = launch(mockgpu.commands(), spin, filled(mockgpu), 3_000_000)
    compute, upload = launch(mockgpu.commands(), add, out, data, 1), mockgpu.commands("copy").fill(data, 1)
    with pytest.raises(bg.SanitizerError, match="no signal orders them"):
        submissions = [mockgpu.submit(commands) for commands in (delay, compute, upload)]
        for submission in reversed(submissions):
            submission.wait(30)


def two_steps(device):
    middle, out = filled(device), filled(device)
    commands = launch(launch(device.commands(), add, middle, filled(device, 1), 2), add, out, middle, 3)
    device.submit(commands).wait(30)
    return words(out)


@on(*AMD, "gfx942")
def test_two_kernels_without_a_barrier(mockgpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Accesses, "conflict_with", lambda *_: False)
        with pytest.raises(bg.SanitizerError, match="no barrier lies between them"):
            two_steps(mockgpu)
    assert two_steps(mockgpu) == [6] * WORDS


@on("gfx1100", "gfx942", "sm_89")
def test_two_copies_without_a_barrier(mockgpu, monkeypatch):
    def two_copies():
        first, second, third = filled(mockgpu, 7), filled(mockgpu), filled(mockgpu)
        mockgpu.submit(mockgpu.commands("copy").copy(second, first).copy(third, second)).wait(30)
        return words(third)

    with monkeypatch.context() as patch:
        patch.setattr(Accesses, "conflict_with", lambda *_: False)
        with pytest.raises(bg.SanitizerError, match="no barrier lies between them"):
            two_copies()
    assert two_copies() == [7] * WORDS


def acquire(*caches):
    return packets.ACQUIRE_MEM.pack(coher_size=pm4.WHOLE_ADDRESS_SPACE, **dict.fromkeys(caches, 1))


@pytest.mark.parametrize(
    ("mockgpu", "caches", "missing"),
    [
        ("gfx1100", ["glk_inv", "gl1_inv"], "vector caches"),
        ("gfx1100", ["glk_inv", "glv_inv"], "L1 caches"),
        ("gfx1201", ["glk_inv"], "vector caches"),
    ],
    indirect=["mockgpu"],
)
def test_a_barrier_that_leaves_a_cache_alone(mockgpu, monkeypatch, caches, missing):
    with monkeypatch.context() as patch:
        patch.setattr(mockgpu.queue("compute").coherence, "barrier", pm4.WAIT_FOR_KERNELS + acquire(*caches))
        with pytest.raises(bg.SanitizerError, match=f"nothing invalidated the shaders' {missing}"):
            two_steps(mockgpu)
    assert two_steps(mockgpu) == [6] * WORDS


@on("gfx1100", "gfx1201")
def test_a_wait_that_leaves_l2_alone(mockgpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(mockgpu.queue("compute").coherence, "see_all_writes", acquire("glk_inv", "glv_inv", "gl1_inv"))
        with pytest.raises(bg.SanitizerError, match="nothing invalidated the reader's L2 cache"):
            upload_then_add(mockgpu, wait_for=2)
    assert upload_then_add(mockgpu, wait_for=2) == [6] * WORDS


@on("gfx1100", "gfx1201")
def test_the_cpu_reads_what_is_still_in_l2(mockgpu, monkeypatch):
    def compute_into_host_memory():
        out = mockgpu.alloc(4 * WORDS, host=True)
        mockgpu.submit(launch(mockgpu.commands(), add, out, source, 1)).wait(30)
        return words(out)

    source = filled(mockgpu, 8)
    with monkeypatch.context() as patch:
        bare_store = pm4._release(packets.PACKET3_RELEASE_MEM__DATA_SEL__SEND_64_BIT_DATA, 0)
        patch.setattr(mockgpu.queue("compute").coherence, "_flush_and_store", bare_store)
        with pytest.raises(bg.SanitizerError, match="nothing wrote the writer's L2 cache back"):
            compute_into_host_memory()
    assert compute_into_host_memory() == [9] * WORDS


@on("sm_89", "sm_90", "sm_120")
def test_a_chained_grid_that_keeps_its_l1(mockgpu, monkeypatch):
    write = qmd.QmdFormat.write

    def without_invalidation(form, data, offset, bits, *rest):
        write(form, data, offset, bits & ~form.fields["INVALIDATE_SHADER_DATA_CACHE"].mask, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(qmd.QmdFormat, "write", without_invalidation)
        with pytest.raises(bg.SanitizerError, match="nothing invalidated the shaders' vector caches"):
            two_steps(mockgpu)
    assert two_steps(mockgpu) == [6] * WORDS


@on("gfx1100", "sm_89")
def test_cancelled_work_races_with_nothing(mockgpu):
    data = filled(mockgpu)
    with pytest.raises(bg.DeviceTimeout):
        mockgpu.submit(mockgpu.commands().fill(data, 1).wait(mockgpu.signal(), 1)).wait(0.1)
    mockgpu.submit(mockgpu.commands("copy").fill(data, 2)).wait(30)
    assert words(data) == [0x02020202] * WORDS
    assert_works(mockgpu)
