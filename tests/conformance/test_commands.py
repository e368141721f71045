import time

import numpy as np
import pytest

import baregpu as bg
from baregpu.core.units import KIB
from baregpu.hcq.commands import CommandBuffer
from tests.conformance import kernels
from tests.conformance.kernels import WORDS, add, assert_works, filled, holding, image_of, launch, loaded, words


def test_a_grid_of_three_axes_with_a_scalar(device):
    z, y, x = np.indices(np.multiply(kernels.GRID, kernels.block_of(device))[::-1])
    out = device.alloc(4 * x.size)
    device.submit(launch(device.commands(), kernels.coordinates, out, 7_000_000)).wait(30)
    assert words(out) == (7_000_000 + 10000 * z + 100 * y + x).ravel().tolist()


def test_a_kernel_takes_slices(device):
    buffer = holding(device, range(3 * WORDS))
    device.submit(launch(device.commands(), add, buffer[4 : 4 + 4 * WORDS], buffer[8 * WORDS :], 1000))
    assert words(buffer) == [0, *range(1000 + 2 * WORDS, 1000 + 3 * WORDS), *range(WORDS + 1, 3 * WORDS)]


def test_empty_work_finishes_and_touches_nothing(device):
    out, block = filled(device, 3), image_of(add, device).block
    commands = device.commands().barrier().copy(out[:0], out[8:8]).fill(out[4:4], 1)
    device.submit(commands.dispatch(loaded(add, device), [out, out, np.int64(1)], (0,), block)).wait(30)
    assert words(out) == [3] * WORDS


@pytest.mark.parametrize("seed", range(4))
def test_overlapping_copies_and_fills_act_in_order(device, kind, seed):
    random, size = np.random.default_rng(seed), 80_000
    expected = random.integers(0, 256, size, np.uint8)
    buffer, commands = device.alloc(size, host=seed % 2 == 1), device.commands(kind)
    buffer.write(expected)
    for _ in range(60):
        length = int(random.choice([1, 2, 3, 7, 64, 1001, 33_000]))
        to, start = map(int, random.integers(0, size - 2 * length - 8, 2))
        if abs(to - start) >= length and random.random() < 0.6:
            commands.copy(buffer[to : to + length], buffer[start : start + length])
            expected[to : to + length] = expected[start : start + length]
        else:
            pattern = [np.uint8(to % 251), np.uint16(to % 65521), np.float32(to / 7)][start % 3]
            to, length = to - to % pattern.nbytes, length + -length % pattern.nbytes
            commands.fill(buffer[to : to + length], pattern)
            expected[to : to + length].view(pattern.dtype)[:] = pattern
    device.submit(commands)
    assert buffer.read() == expected.tobytes()


@pytest.mark.parametrize(
    ("to", "start", "length"), [(0, 0, 1 << 18), (16, 32, 300_007), (3, 9, 200_001), (5, 5, 150_000)]
)
@pytest.mark.parametrize("late", [False, True])
def test_a_large_copy_of_any_alignment(device, kind, to, start, length, late):
    content = np.random.default_rng(length).bytes(400_000)
    source, out, commands = device.alloc(len(content)), device.alloc(len(content)), device.commands(kind)
    source.write(content)
    ranges = [out[to : to + length], source[start : start + length]]
    commands.fill(out, 7).barrier().copy(*([commands.parameter(length) for _ in ranges] if late else ranges))
    device.submit(commands, ranges if late else [])
    assert out.read() == (b"\7" * to + content[start : start + length]).ljust(len(content), b"\7")


def test_a_long_sequence_is_replayed_with_other_bindings(device):
    a, b, ragged, commands = filled(device), filled(device), filled(device), device.commands()
    source, out, amount = commands.parameter(4 * WORDS), commands.parameter(4 * WORDS), commands.parameter(8)
    launch(commands, add, a, source, 0)
    for number in range(20):
        launch(launch(commands, add, b, a, amount), add, a, b, 1)
        if number == 10:
            commands.copy(b, a).fill(ragged[1:3], 1).fill(a, 0).copy(a, b)
    commands.copy(out, a)
    outputs = [filled(device) for _ in range(30)]
    for number, output in enumerate(outputs):
        device.submit(commands, [filled(device, number), output, number])
    assert [words(output) for output in outputs] == [[21 * number + 20] * WORDS for number in range(30)]
    assert words(ragged)[:2] == [0x10100, 0]


def test_kernels_copies_and_fills_see_each_other(device):
    a, b, c = filled(device), filled(device), filled(device)
    commands = launch(device.commands().fill(a, np.uint32(5)), add, b, a, 10).copy(c, b).fill(b, 0)
    device.submit(launch(commands, add, a, c, 100))
    assert (words(a), words(b)) == ([115] * WORDS, [0] * WORDS)


def test_a_barrier_orders_memory_reached_by_address(device):
    a, b, c = filled(device, 1), filled(device), filled(device)
    commands = launch(device.commands(), add, np.uint64(b.address), a, 1).barrier()
    device.submit(launch(commands, add, c, np.uint64(b.address), 1))
    assert words(c) == [3] * WORDS


@pytest.mark.parametrize(("first", "second"), [("compute", "copy"), ("copy", "compute")])
def test_a_signal_orders_two_queues(device, gate, first, second):
    middle, out, ready = filled(device), filled(device), device.signal()
    consumer = device.submit(device.commands(second).wait(ready, 2).copy(out, middle))
    device.submit(device.commands(first).signal(ready, 1).wait(gate, 1).fill(middle, np.uint32(8)).signal(ready, 3))
    ready.wait(1, timeout=30)
    assert (ready.value, consumer.done()) == (1, False)
    gate.set(1)
    consumer.wait(30)
    assert (words(out), ready.value, consumer.done()) == ([8] * WORDS, 3, True)


def test_timestamps_count_seconds(device, gate, kind):
    commands, started = device.commands(kind), device.signal()
    before = commands.timestamp()
    after = commands.signal(started, 1).wait(gate, 1).timestamp()
    with pytest.raises(bg.Error, match="submit"):
        _ = before.seconds
    start = time.monotonic()
    device.submit(commands)
    started.wait(1)
    time.sleep(0.02)
    gate.set(1)
    assert 0.019 < after.seconds - before.seconds <= time.monotonic() - start


def test_commands_can_be_submitted_again_and_extended(device):
    a, b = filled(device), filled(device)
    commands = launch(device.commands(), add, b, a, 1).copy(a, b)
    for _ in range(50):
        device.submit(commands)
    device.submit(launch(commands, add, a, b, 100))
    device.synchronize()
    assert words(a) == [151] * WORDS


def test_a_replay_survives_the_reuse_of_command_and_argument_memory(device):
    out, source, other = filled(device), filled(device, 1), filled(device)
    queue = device.create_queue("compute", 4 * KIB)
    recorded = launch(CommandBuffer(queue), add, out, source, 41)
    device.submit(recorded).wait(30)
    for number in range(600):
        device.submit(launch(CommandBuffer(queue), add, other, source, number))
    device.synchronize()
    device.drop_caches()
    out.write(bytes(4 * WORDS))
    device.submit(recorded)
    assert queue.ring.written > 2 * queue.ring.size
    assert (words(out), words(other)) == ([42] * WORDS, [600] * WORDS)


def test_two_replays_with_other_bindings_are_in_flight(device, gate):
    commands = device.commands().wait(gate, 1)
    out, source, amount = commands.parameter(8 * WORDS), commands.parameter(4 * WORDS), commands.parameter(8)
    launch(commands, add, out[: 4 * WORDS], source, amount).copy(out[4 * WORDS :], out[: 4 * WORDS])
    outputs, sources = [device.alloc(8 * WORDS) for _ in range(9)], [filled(device, n) for n in range(9)]
    submissions = []
    for number, output in enumerate(outputs):
        if number == 2:
            assert not any(submission.done() for submission in submissions)
            gate.set(1)
        submissions.append(device.submit(commands, [output, sources.pop(0), 100 * number]))
    assert [words(output) for output in outputs] == [[101 * number] * 2 * WORDS for number in range(9)]


def test_bad_bindings_are_refused(device, kind):
    commands, out, freed = device.commands(kind), filled(device), filled(device)
    commands.copy(out, commands.parameter(4 * WORDS))
    freed.free()
    cases = [(TypeError, []), (TypeError, [out, out]), (TypeError, ["x"]), (ValueError, [out[:4]]), (ValueError, [-1])]
    for error, bindings in [*cases, (bg.Error, [freed])]:
        with pytest.raises(error):
            device.submit(commands, bindings)
    device.submit(commands, [filled(device, 6)])
    assert words(out) == [6] * WORDS


@pytest.mark.parametrize(
    ("error", "change"),
    [
        (TypeError, {"kernel": "add"}),
        (TypeError, {"args": []}),
        (TypeError, {"grid": 4}),
        (TypeError, {"grid": (1.0,)}),
        (TypeError, {"grid": (1, 1, 1, 1)}),
        (ValueError, {"grid": (-1,)}),
        (ValueError, {"grid": (2**32,)}),
        (ValueError, {"block": (0,)}),
        (ValueError, {"block": (2048,)}),
        (ValueError, {"shared_bytes": -1}),
        (ValueError, {"shared_bytes": 2**30}),
    ],
)
def test_a_bad_launch_is_refused(device, error, change):
    args = [filled(device), filled(device), np.int64(1)]
    good = {"kernel": loaded(add, device), "args": args, "grid": (1,), "block": image_of(add, device).block}
    with pytest.raises(error):
        device.commands().dispatch(**good | change)


@pytest.mark.parametrize(
    ("error", "misuse"),
    [
        (TypeError, lambda c, b: launch(c, add, b, b, np.int32(1))),
        (TypeError, lambda c, b: launch(c, add, b, b, 1.0)),
        (TypeError, lambda c, b: launch(c, add, b, b, b)),
        (TypeError, lambda c, b: launch(c, add, np.zeros(WORDS), b, 1)),
        (ValueError, lambda c, b: launch(c.device.commands("copy"), add, b, b, 1)),
        (ValueError, lambda c, b: c.copy(b[:8], b[8:20])),
        (ValueError, lambda c, b: c.copy(b[:8], b[7:15])),
        (TypeError, lambda c, b: c.copy(b, bytes(len(b)))),
        (ValueError, lambda c, b: c.fill(b, 256)),
        (TypeError, lambda c, b: c.fill(b, np.float64(1))),
        (ValueError, lambda c, b: c.fill(b[2:10], np.uint32(1))),
        (TypeError, lambda c, b: c.wait(b, 1)),
        (ValueError, lambda c, b: c.signal(c.device.signal(), 2**64)),
        (ValueError, lambda c, b: c.device.signal(-1)),
        (ValueError, lambda c, b: c.device.commands("video")),
        (ValueError, lambda c, b: c.device.create_queue("copy", 5000)),
        (TypeError, lambda c, b: c.device.submit([c])),
        (ValueError, lambda c, b: c.device.submit(c).wait(float("inf"))),
        (ValueError, lambda c, b: c.device.submit(c).wait(-1)),
    ],
)
def test_a_bad_command_is_refused_and_not_recorded(device, error, misuse):
    buffer, commands = filled(device, 5), device.commands()
    with pytest.raises(error):
        misuse(commands, buffer)
    device.submit(commands).wait(30)
    assert words(buffer) == [5] * WORDS


def test_things_of_another_device_are_refused(gpu):
    cpu = bg.device("cpu")
    ours, theirs = filled(gpu), filled(cpu)
    for misuse in (
        lambda: gpu.commands().fill(theirs, 0),
        lambda: launch(gpu.commands(), add, ours, theirs, 1),
        lambda: gpu.commands().dispatch(loaded(add, cpu), [ours, ours, np.int64(1)], (1,), (1,)),
        lambda: gpu.submit(cpu.commands()),
    ):
        with pytest.raises(ValueError, match="cpu"):
            misuse()


def test_bad_images_are_refused(device):
    code = image_of(add, device).code
    for image in (b"", b"not an image", *(code[:length] for length in range(4, len(code), 97))):
        with pytest.raises(bg.CompileError):
            device.load(image, "add")
    with pytest.raises(bg.CompileError, match="'absent'"):
        device.load(code, "absent")
    with pytest.raises(TypeError):
        device.load("add.o", "add")
    assert_works(device)


def test_an_image_for_another_device_is_refused(gpu):
    cpu = bg.device("cpu")
    for device, other in ((gpu, cpu), (cpu, gpu)):
        with pytest.raises(bg.CompileError):
            device.load(image_of(add, other).code, "add")
