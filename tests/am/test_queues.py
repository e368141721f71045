"""What is particular to AMD's queues. tests/conformance has what all devices share."""

import re

import numpy as np
import pytest

from baregpu.core.errors import DeviceFault, DeviceTimeout, DeviceUnavailable, OutOfMemory
from baregpu.core.units import GIB, KIB, MIB
from baregpu.drivers.am import pm4
from baregpu.hcq.commands import CommandBuffer
from tests.am import kernels
from tests.am.kernels import load, words

EPOCH = 1 << 32
QUEUES = ("compute", "copy")
pm4_chips = pytest.mark.parametrize("chip", ["gfx1100", "gfx1201"])


def store(gpu, out, value):
    kernel = load(gpu, kernels.STORE, "store")
    return gpu.commands().dispatch(kernel, [out, np.uint32(value)], (1,), (1,))


def assert_works(gpu):
    out = gpu.alloc(4)
    gpu.submit(store(gpu, out, 77)).wait(30)
    assert words(out) == [77]


def numbered_fills(commands, buffer):
    for index in range(buffer.nbytes // 4):
        commands.fill(buffer[4 * index : 4 * index + 4], np.uint32(index))
    return commands


@pytest.mark.parametrize(
    ("chip", "options"),
    [
        *(("gfx1100", options) for options in ("cus=96,linux=6.12", "cus=84,linux=7.2", "cus=70,linux=6.1,bar=small")),
        *(("gfx1201", options) for options in ("linux=6.12", "cus=56,linux=7.2,bar=small")),
        *(("gfx942", options) for options in ("linux=6.12", "cus=120,linux=7.2,bar=small")),
    ],
)
def test_kfd_accepts_our_queues(machine, chip, options):
    assert_works(machine(chip, options)[0])


def test_gfx12_refuses_a_grid_whose_ids_it_cannot_hold(machine):
    (gpu,) = machine("gfx1201")
    kernel, args = load(gpu, kernels.STORE, "store"), [gpu.alloc(4), np.uint32(1)]
    gpu.submit(gpu.commands().dispatch(kernel, args, (1, 65536), (1,))).wait(30)
    for grid in ((1, 65537), (1, 1, 65537)):
        with pytest.raises(ValueError, match="at most 65536 groups along y and z"):
            gpu.commands().dispatch(kernel, args, grid, (1,))


@pm4_chips
def test_cache_control_suits_the_generation(machine, chip, monkeypatch, capsys):
    """The mock has no caches, so only the packets can show this."""
    monkeypatch.setenv("BAREGPU_DEBUG", "packets")
    (gpu,) = machine(chip)
    gpu.submit(gpu.commands().copy(gpu.alloc(64), gpu.alloc(64))).wait(10)
    trace = capsys.readouterr().err
    around_the_copy = re.search(r"ACQUIRE_MEM .*gl2_wb.*\n.*DMA_DATA.*\n.*ACQUIRE_MEM .*gl2_inv", trace)
    is_gfx12 = chip == "gfx1201"
    assert (bool(around_the_copy), "glm_" not in trace, "gl1_inv" not in trace) == (is_gfx12,) * 3


@pytest.mark.parametrize("queue", QUEUES)
@pytest.mark.parametrize(("start", "size"), [(0, 1), (1, 2), (3, 32 * KIB), (5, 100_001)])
def test_copies_and_fills_of_any_size_and_alignment(gpu, queue, start, size):
    data = np.random.default_rng(size).integers(0, 256, 2 * size + 16, np.uint8)
    source, target = gpu.alloc(len(data)), gpu.alloc(len(data))
    source.write(data)
    commands = gpu.commands(queue).fill(target, 9).copy(target[start : start + size], source[2 : 2 + size])
    gpu.submit(commands.fill(target[start + size : start + 2 * size], 1)).wait(30)
    expected = bytes([9] * start) + data[2 : 2 + size].tobytes() + bytes([1] * size + [9] * (16 - start))
    assert target.read() == expected


inline_queues = pytest.mark.parametrize(
    ("chip", "kind"), [("gfx1100", "copy"), ("gfx1201", "copy"), ("gfx942", "copy"), ("gfx942", "compute")]
)


@inline_queues
def test_commands_may_be_longer_than_the_ring(gpu, kind):
    queue, buffer = gpu.create_queue(kind, 4 * KIB), gpu.alloc(4000)
    commands = numbered_fills(CommandBuffer(queue), buffer)
    for _ in range(2):
        buffer.write(bytes(4000))
        gpu.submit(commands).wait(30)
        assert words(buffer) == list(range(1000))


@inline_queues
def test_ctrl_c_while_streaming_leaves_the_queue_working(gpu, kind, monkeypatch):
    queue, gate, buffer = gpu.create_queue(kind, 4 * KIB), gpu.signal(), gpu.alloc(4000)

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(queue, "wait_until", interrupt)
        with pytest.raises(KeyboardInterrupt):
            gpu.submit(numbered_fills(CommandBuffer(queue).wait(gate, 1), buffer))
    gate.set(1)
    gpu.synchronize(10)
    gpu.submit(CommandBuffer(queue).fill(buffer, 0)).wait(10)
    assert not any(buffer.read())


@pm4_chips
def test_compute_commands_may_be_longer_than_an_indirect_buffer(gpu, monkeypatch):
    monkeypatch.setattr(pm4, "MAX_IB_BYTES", KIB)
    buffer = gpu.alloc(1200)
    commands = numbered_fills(gpu.commands(), buffer)
    assert len(commands.finalise().encoder.calls) > 5
    gpu.submit(commands).wait(30)
    assert words(buffer) == list(range(300))


@pm4_chips
def test_a_replay_writes_the_same_few_bytes_for_any_number_of_kernels(gpu):
    kernel, out, ring = load(gpu, kernels.STORE, "store"), gpu.alloc(4), gpu.queue("compute").ring
    written = []
    for count in (1, 50):
        commands, before = gpu.commands(), ring.written
        for value in range(count):
            commands.dispatch(kernel, [out, np.uint32(value)], (1,), (1,))
        gpu.submit(commands).wait(30)
        written.append(ring.written - before)
    assert words(out) == [49]
    assert written[0] == written[1] <= 128


@pytest.mark.parametrize("signaller", [*QUEUES, "host"])
@pytest.mark.parametrize(
    ("start", "awaited", "final"),
    [
        (0, 5, EPOCH),
        (EPOCH - 9, EPOCH - 1, EPOCH + 2),
        (EPOCH - 1, EPOCH + 1, EPOCH + 1),
        (EPOCH, EPOCH + 7, 2 * EPOCH),
    ],
)
@pytest.mark.parametrize("waiter", QUEUES)
def test_a_wait_ends_when_the_signal_jumps_across_a_wrap(gpu, waiter, signaller, start, awaited, final):
    signal = gpu.signal(start)
    waiting = gpu.submit(CommandBuffer(gpu.queue(waiter)).wait(signal, awaited))
    gpu.host.clock.sleep(0.01)
    assert not waiting.done()
    if signaller == "host":
        signal.set(final)
    else:
        gpu.submit(CommandBuffer(gpu.create_queue(signaller)).signal(signal, final)).wait(10)
    waiting.wait(10)
    assert signal.value == final


def test_the_host_can_lower_a_signal(gpu):
    signal = gpu.signal(2**64 - 1)
    assert signal.value == 2**64 - 1
    for value in (EPOCH + 1, 3, 0):
        signal.set(value)
        assert signal.value == value


def test_scratch_grows_under_recorded_and_queued_commands(machine, chip):
    (gpu,) = machine(chip, "cus=16")
    gate, outputs, recorded = gpu.signal(), [], []
    for length in (16, 700):
        out, kernel = gpu.alloc(256), load(gpu, kernels.stack(length), "stack")
        recorded.append(gpu.commands().wait(gate, 1).dispatch(kernel, [out, np.int32(length - 1)], (3,), (64,)))
        outputs.append(out)
        gpu.submit(recorded[-1])
    gpu.drop_caches()  # unmaps the first scratch memory, unless its queued user still holds it
    gate.set(1)
    assert [words(out) for out in outputs] == [list(range(1, 65))] * 2
    outputs[0].write(bytes(256))
    gpu.submit(recorded[0]).wait(30)
    assert words(outputs[0]) == list(range(1, 65))


def test_a_fault_names_address_and_kernel_and_spares_the_other_gpu(machine):
    gpu, other = machine("gfx1201,gfx1100")
    assert_works(other)
    with pytest.raises(DeviceFault, match=r"0x123456000.*'store'") as fault:
        gpu.submit(store(gpu, np.uint64(0x123456010), 1)).wait(30)
    assert (fault.value.address, fault.value.kernel) == (0x123456000, "store")
    with pytest.raises(DeviceUnavailable, match="restart the process"):
        gpu.alloc(4)
    assert other.healthy()
    assert_works(other)


def test_the_gpu_works_after_an_endless_kernel(gpu):
    flag = gpu.alloc(4)
    flag.write(bytes(4))
    endless = load(gpu, kernels.ENDLESS, "endless")
    with pytest.raises(DeviceTimeout, match="'endless'"):
        gpu.submit(gpu.commands().dispatch(endless, [flag], (2,), (64,))).wait(0.3)
    assert_works(gpu)


@pytest.mark.parametrize("queue", QUEUES)
def test_a_queue_works_after_a_wait_that_nothing_signals(gpu, queue):
    out = gpu.alloc(4)
    out.write(bytes(4))
    with pytest.raises(DeviceTimeout):
        gpu.submit(gpu.commands(queue).wait(gpu.signal(), 1).fill(out, 1)).wait(0.1)
    assert words(out) == [0]
    gpu.submit(gpu.commands(queue).fill(out, 2)).wait(10)
    assert words(out) == [0x02020202]


def test_both_queues_read_one_clock(gpu):
    seconds = []
    for queue in (*QUEUES, "compute"):
        commands = gpu.commands(queue)
        stamp = commands.timestamp()
        gpu.submit(commands).wait(10)
        seconds.append(stamp.seconds)
        gpu.host.clock.sleep(0.02)
    assert all(0.02 <= step < 10 for step in np.diff(seconds))


def test_vram_comes_back_after_it_ran_out(machine):
    (gpu,) = machine("1", "vram=256M")
    with pytest.raises(OutOfMemory, match=r"asked for 1\.0 GiB, but .* MiB are free"):
        gpu.alloc(GIB)
    gpu.alloc(240 * MIB)  # dropped at once, but cached, in the way of the queue's own memory
    gpu.queue("compute")
    assert_works(gpu)


@pm4_chips
def test_packets_are_traced_by_name(machine, chip, monkeypatch, capsys):
    monkeypatch.setenv("BAREGPU_DEBUG", "packets,ioctl")
    (gpu,) = machine(chip)
    assert_works(gpu)
    for queue in QUEUES:
        commands = gpu.commands(queue).wait(gpu.signal(EPOCH), EPOCH).fill(gpu.alloc(7), 1)
        commands.timestamp()
        gpu.submit(commands).wait(10)
    trace = capsys.readouterr().err
    expected = ["CREATE_QUEUE", "COMPUTE_NUM_THREAD_X NUM_THREAD_FULL=0x1", "DISPATCH_DIRECT dim_x=0x1", "COND_EXE"]
    expected += ["WAIT_REG_MEM64", "DMA_DATA", "CONSTANT_FILL", "TIMESTAMP_GET_GLOBAL", "TRAP"]
    assert [text for text in expected if text not in trace] == []
