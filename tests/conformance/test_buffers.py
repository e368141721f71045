import copy
import pickle

import numpy as np
import pytest

import baregpu as bg
from baregpu.core.units import GIB, KIB, MIB
from tests.conformance.kernels import WORDS, add, assert_works, filled, holding, launch, words
from tests.machines import run_python


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("size", [0, 1, 255, 4097, 9 * MIB + 3])
def test_bytes_round_trip(device, size, host):
    data = np.random.default_rng(size).bytes(size)
    buffer = device.alloc(size, host=host)
    buffer.write(data)
    assert len(buffer) == size
    assert buffer.read() == data


def test_arrays_are_written_in_c_order_and_leave_the_rest(device):
    array, buffer = np.arange(12, dtype=np.uint32).reshape(3, 4).T, filled(device, 99)
    buffer.write(array)
    assert words(buffer) == array.ravel().tolist() + [99] * (WORDS - 12)


def test_slices_share_memory_and_keep_it_alive(device):
    buffer = device.alloc(100)
    buffer.write(bytes(range(100)))
    buffer[16:64][-3:].write(b"abc")
    part = buffer[59:66]
    del buffer
    device.alloc(100).write(bytes(100))
    assert part.read() == bytes([59, 60]) + b"abc" + bytes([64, 65])


@pytest.mark.parametrize(
    ("error", "misuse"),
    [
        (ValueError, lambda buffer: buffer.device.alloc(-1)),
        (TypeError, lambda buffer: buffer.device.alloc(1.5)),
        (ValueError, lambda buffer: buffer.write(bytes(len(buffer) + 1))),
        (TypeError, lambda buffer: buffer.write("text")),
        (TypeError, lambda buffer: buffer.write(np.array([None]))),
        (TypeError, lambda buffer: buffer[3]),
        (TypeError, lambda buffer: buffer[::2]),
        (IndexError, lambda buffer: buffer[: len(buffer) + 1]),
        (IndexError, lambda buffer: buffer[8:4]),
        (TypeError, pickle.dumps),
    ],
)
def test_misuse_is_refused_and_changes_nothing(device, error, misuse):
    buffer = filled(device, 5)
    with pytest.raises(error):
        misuse(buffer)
    assert words(buffer) == [5] * WORDS


def test_a_freed_buffer_is_refused_everywhere(device):
    buffer = device.alloc(64, name="weights")
    part, recorded = buffer[:8], device.commands().fill(buffer, 1)
    device.submit(recorded).wait(30)
    buffer.free()
    buffer.free()
    uses = [part.read, lambda: buffer.write(b"x"), lambda: device.submit(recorded), lambda: recorded.fill(part, 0)]
    for use in uses:
        with pytest.raises(bg.Error, match="'weights' was freed"):
            use()
    assert_works(device)


@pytest.mark.parametrize("explicitly", [False, True])
def test_memory_is_not_reused_while_a_queued_kernel_needs_it(device, gate, explicitly):
    out, source = filled(device), filled(device, 40)
    address = source.address
    submission = device.submit(launch(device.commands().wait(gate, 1), add, out, source, 2))
    if explicitly:
        source.free()
    del source
    others = [filled(device, 1000) for _ in range(20)]
    assert address not in [other.address for other in others]
    gate.set(1)
    submission.wait(30)
    assert words(out) == [42] * WORDS
    device.quarantine.empty()
    assert address in [buffer.address for buffer in [device.alloc(4 * WORDS) for _ in range(20)]]


def test_host_writes_and_reads_are_never_stale(device):
    out, source = filled(device), filled(device)
    commands = launch(device.commands(), add, out, source, 1)
    for number in range(1000):
        source.write(np.full(WORDS, number, np.uint32))
        device.submit(commands)
        assert words(out) == [number + 1] * WORDS


def test_one_copy_of_more_than_4_gib(device):
    size = 4 * GIB + 4 * KIB
    if device.name.startswith("qcom"):  # KGSL counts a buffer's bytes in 32 bits.
        with pytest.raises(bg.OutOfMemory, match=r"asked for 4\.0 GiB"):
            device.alloc(size)
        return
    source, target = device.alloc(size), device.alloc(size)
    places = [0, 2 * GIB - 2 * KIB, 4 * GIB - 4 * KIB, 4 * GIB]
    samples = {place: np.random.default_rng(place).bytes(4 * KIB) for place in places}
    try:
        for place, sample in samples.items():
            source[place:].write(sample)
        device.submit(device.commands("copy").copy(target, source)).wait()
        assert {place: target[place : place + 4 * KIB].read() for place in places} == samples
    finally:
        source.free()
        target.free()
        device.drop_caches()


@pytest.mark.parametrize("size", [1 << 44, 1 << 70])
def test_too_much_memory_is_refused_with_both_sizes(device, size):
    kept = holding(device, [1, 2, 3])
    with pytest.raises(bg.OutOfMemory, match=r"asked for [\d.,]+ \w+, but [\d.]+ \w+ are free"):
        device.alloc(size)
    assert words(kept) == [1, 2, 3]


def test_caches_are_dropped_before_memory_runs_out(device, in_process):
    in_process(
        device,
        """
        from baregpu.hcq import allocator
        allocator.CACHE_LIMIT = 1 << 60
        if device.name == "cpu":
            device._limit = 1 << 29  # as in a container: what the machine has free moves with other processes
        free = device.free_bytes(host=False)
        device.alloc(free * 6 // 10)
        device.quarantine.empty()
        assert device.device_memory.cached_bytes() > free // 2
        assert len(device.alloc(free * 7 // 10)) > 0
        assert device.device_memory.held_bytes() < free
        """,
    )


@pytest.fixture
def notes(device, monkeypatch):
    seen = []

    def listen(kind):
        listener = getattr(device.host.buffers, kind)
        monkeypatch.setattr(device.host.buffers, kind, lambda *note: (seen.append((kind, *note)), listener(*note)))

    for kind in ("created", "planned", "released"):
        listen(kind)
    return seen


def test_the_host_is_told_each_range_and_lifetime(device, gate, notes):
    buffer = device.alloc(1001, name="logits")
    released = ("released", device.name, buffer.address)
    assert ("created", device.name, buffer.address, 1001, "logits") in notes
    notes.clear()
    submission = device.submit(device.commands().wait(gate, 1).fill(buffer, 0))
    buffer.free()
    assert released not in notes
    gate.set(1)
    submission.wait(30)
    assert notes.count(released) == 1


def test_the_host_is_told_of_planned_temporaries(device, notes):
    x = bg.asarray(np.eye(8, dtype=np.float32), device=device.name)
    np.testing.assert_array_equal((x @ x @ x @ x).numpy(), np.eye(8))
    ((_, name, address, temporaries),) = [note for note in notes if note[0] == "planned"]
    arena_bytes = [note[3] for note in notes if note[:3] == ("created", device.name, address)][0]  # noqa: RUF015
    assert name == device.name
    assert [(each.size, each.first_command, each.last_command) for each in temporaries] == [(256, 0, 1), (256, 1, 2)]
    assert all(each.offset + each.size <= arena_bytes for each in temporaries)


def test_cards_without_peer_access_copy_through_the_host():
    source = """
        import numpy as np, baregpu as bg
        data = np.arange(3_000_000, dtype=np.int32)
        x = bg.asarray(data, device="amd:0")
        for number in range(1, 6):
            x = x.to_device(f"amd:{number}") + 1
        assert x.device.name == "amd:5" and np.array_equal(x.numpy(), data + 5)
    """
    run_python(source, MOCKGPU="gfx1100:pci*6", MOCKGPU_OPTIONS="bar=small")


def test_a_deep_copy_names_the_same_device(device):
    assert copy.deepcopy({"device": device})["device"] is device
