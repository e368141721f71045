"""Which cards reach which on each kind of machine, by what road, and what the sanitizer makes of it."""

import itertools

import numpy as np
import pytest

import baregpu as bg
from baregpu import machine
from baregpu.mockgpu.traffic import Totals
from tests.conformance.kernels import QUEUES, WORDS, add, filled, holding, launch, words

NBYTES = 4 * WORDS
AMD, NV, CUDA = ("amd:0", "amd:1"), ("nv:0", "nv:1"), ("cuda:0", "cuda:1")
PEERS = [
    ("gfx1100*2", "", AMD, True),
    ("gfx942*2", "bar=small", AMD, False),
    ("gfx1100:pci,gfx1201:pci", "", AMD, True),
    ("gfx1100:pci*2", "iommu", AMD, True),
    ("sm_90*2", "container=gvisor,nvidia=570", NV, False),
    ("sm_89*2", "p2p=patched", NV, False),
    ("sm_90:pci,sm_120:pci", "", NV, False),
    ("sm_89:pci*2", "iommu", NV, False),
    ("sm_89*2", "p2p=patched", CUDA, False),
]
"""Each with whether a write must be followed by an HDP flush."""
STRANGERS = [
    ("gfx1100*2", "bar=small", AMD),
    ("gfx1100*2", "p2p=off", AMD),
    ("gfx1100:pci*2", "bar=small", AMD),
    ("gfx1100:pci*2", "p2p=off", AMD),
    ("sm_89*2", "", NV),
    ("sm_89*2", "", CUDA),
    ("sm_90*2", "p2p=off", NV),
    ("gfx1100:pci,sm_89:pci", "", ("amd:0", "nv:0")),
]


def traffic(gpu):
    return np.array(machine.host().fabric.traffic.of(gpu))


def flushes(gpu):
    return machine.host().fabric.traffic.flushes[gpu]


@pytest.mark.parametrize(("spec", "options", "names", "through_hdp"), PEERS)
def test_peers_push_and_pull_without_the_host(spec, options, names, through_hdp):
    with machine.mocked(spec, options):
        a, b = map(bg.device, names)
        assert a.reaches(b)
        assert b.reaches(a)
        for kind in QUEUES:
            ours, theirs, back = holding(a, range(WORDS)), filled(b), filled(a)
            before, flushed = [traffic(0), traffic(1)], flushes(0)
            a.submit(a.commands(kind).copy(theirs, ours).copy(back[:64], theirs[64:128])).wait(30)
            assert Totals(*traffic(0) - before[0]) == (NBYTES, 64, 0, 0)
            assert Totals(*traffic(1) - before[1]) == (64, NBYTES, 0, 0)
            assert flushes(0) - flushed == through_hdp
            assert words(theirs) == list(range(WORDS))
            assert words(back[:64]) == list(range(16, 32))

        commands = a.commands("copy")
        commands.copy(commands.parameter(NBYTES), ours)
        for target in (filled(b), filled(a), b.alloc(NBYTES, host=True)):
            flushed = flushes(0)
            a.submit(commands, [target]).wait(30)
            assert flushes(0) - flushed == (through_hdp and target.device is b and target.cpu_address is None)
            assert words(target) == list(range(WORDS))

        # The kernel side refuses to free what is still mapped, and a stale mapping would hide the new memory.
        for value in (1, 2):
            large = b.alloc(3 << 20)
            a.submit(a.commands("copy").copy(large[-NBYTES:], filled(a, value))).wait(30)
            assert words(large[-NBYTES:]) == [value] * WORDS
            held = b.device_memory.held_bytes()
            large.free()
            b.drop_caches()
            assert b.device_memory.held_bytes() < held


@pytest.mark.parametrize(("spec", "options", "names"), STRANGERS)
def test_without_peer_access_a_direct_copy_names_both_devices(spec, options, names):
    with machine.mocked(spec, options):
        a, b = map(bg.device, names)
        ours, theirs = a.alloc(NBYTES), b.alloc(NBYTES)
        assert not a.reaches(b)
        with pytest.raises(ValueError, match=f"the destination is in the memory of {b}, which {a} cannot reach"):
            a.commands("copy").copy(theirs, ours)
        commands = a.commands()
        commands.copy(ours, commands.parameter(NBYTES))
        with pytest.raises(ValueError, match=f"parameter 0 is in the memory of {b}, which {a} cannot reach"):
            a.submit(commands, [theirs])


@pytest.mark.mockgpu("gfx1100*2", "")
def test_a_kernel_takes_no_buffer_of_a_peer(mockgpu):
    a, b = map(bg.device, AMD)
    ours, theirs, commands = filled(a), filled(b), a.commands()
    with pytest.raises(ValueError, match=r"argument 1 .* belongs to amd:1, but these commands are for amd:0"):
        launch(commands, add, ours, theirs, 1)
    launch(commands, add, ours, commands.parameter(NBYTES), 1)
    with pytest.raises(ValueError, match="parameter 0 belongs to amd:1, but these commands are for amd:0"):
        a.submit(commands, [theirs])
    with pytest.raises(TypeError, match="takes a device"):
        a.reaches("amd:1")


@pytest.mark.mockgpu("gfx1100*2", "vram=64M")
def test_an_allocation_waits_for_another_card_to_let_go(mockgpu, monkeypatch):
    a, b = map(bg.device, AMD)
    large, gate = b.alloc(40 << 20), a.signal()
    a.submit(a.commands("copy").wait(gate, 1).copy(large[:NBYTES], filled(a)))
    del large
    wait_until = b.wait_until
    monkeypatch.setattr(b, "wait_until", lambda *args: (gate.set(1), wait_until(*args))[1])
    b.alloc(40 << 20)
    assert gate.value == 1


def pass_round(devices, rounds):
    """Each device copies what the one before it has. All is queued before the first may start."""
    buffers = [device.alloc(NBYTES) for device in devices]
    signals, start = [device.signal() for device in devices], devices[0].signal()
    for number in range(1, rounds + 1):
        buffers[0].write(np.arange(WORDS, dtype=np.uint32) * number)
        for index, (a, b) in reversed(list(enumerate(itertools.pairwise(devices)))):
            between = (b if a.reaches(b) else (a, b)[number % 2]).alloc(NBYTES, host=not a.reaches(b))
            arrived = (a, b)[number % 2].signal()
            b.submit(b.commands().wait(arrived, 1).copy(buffers[index + 1], between).signal(signals[index + 1], number))
            sending = a.commands("copy").wait(signals[index] if index else start, number)
            a.submit(sending.copy(between, buffers[index]).signal(arrived, 1))
        start.set(number)
        assert words(buffers[-1]) == [word * number for word in range(WORDS)]


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        ("gfx1100:pci*6", [f"amd:{number}" for number in range(6)]),
        ("gfx1100*4", [f"amd:{number}" for number in range(4)]),
        ("sm_89*2", NV + CUDA),
        ("sm_90*2", NV + CUDA),
        ("gfx1100,gfx1100:pci,sm_89", ["amd:0", "nv:0", "amd:1", "cpu", "cuda:0", "amd:0"]),
        ("gfx1100:pci,sm_89:pci,sm_120:pci", ["nv:0", "nv:1", "cpu", "amd:0", "nv:0"]),
        ("gfx1100,sm_90:pci*2", ["nv:0", "amd:0", "cpu", "nv:1", "nv:0"]),
    ],
)
def test_signals_between_devices_satisfy_the_sanitizer(spec, names):
    with machine.mocked(spec, "sanitize,seed=5"):
        pass_round([bg.device(name) for name in names], rounds=3)


@pytest.mark.parametrize(("spec", "names"), [("gfx1100*4", AMD), ("sm_90*2", NV)])
def test_the_sanitizer_finds_a_race_between_devices(spec, names):
    with machine.mocked(spec, "sanitize,seed=5"):
        a, b = map(bg.device, names)
        ours, theirs = filled(a), b.alloc(NBYTES, name="contested")
        pushing, filling = a.commands("copy").copy(theirs, ours), b.commands("copy").fill(theirs, 1)
        submissions = a.submit(pushing), b.submit(filling)
        with pytest.raises(bg.SanitizerError, match=r"race.*'contested'.*no signal orders them"):
            [submission.wait(30) for submission in submissions]


def test_pages_that_nvidias_driver_cannot_pin_are_out_of_memory(monkeypatch):
    with machine.mocked("sm_89", ""):
        device = bg.device("nv:0")
        with monkeypatch.context() as patches:
            # RM has one status for every failure of pin_user_pages, and pages without access are one.
            patches.setattr(device.host, "allocate_pinnable", lambda *_: None)
            with pytest.raises(bg.OutOfMemory):
                device.alloc(3 << 20, host=True)
        assert words(holding(device, range(WORDS), host=True)) == list(range(WORDS))


@pytest.mark.parametrize("name", ["cpu", "nv:0", "cuda:0"])
def test_a_queue_stores_any_value_over_any_other(name):
    with machine.mocked("sm_89", ""):
        device = bg.device(name)
        for old, new in itertools.permutations([5, 2**32 - 1, 2**32 + 7, 2**33, 2**64 - 1], 2):
            signal = device.signal(old)
            device.submit(device.commands().signal(signal, new).wait(signal, new)).wait(30)
            assert signal.value == new
