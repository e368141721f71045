"""Back-pressure, wrap-around, threads and processes."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from baregpu.core.units import KIB
from baregpu.hcq.commands import CommandBuffer
from tests.conformance.kernels import WORDS, add, filled, holding, launch, words
from tests.machines import run_python


def test_a_full_ring_blocks_the_producer_and_loses_nothing(device, gate, kind, monkeypatch):
    count, queue, blocked = 10_000, device.create_queue(kind, 4 * KIB), threading.Event()
    source, target = holding(device, range(1, count + 1)), holding(device, [0] * count)
    wait_until = queue.wait_until
    monkeypatch.setattr(queue, "wait_until", lambda *args: blocked.set() or wait_until(*args))
    device.submit(CommandBuffer(queue).wait(gate, 1))

    def produce():
        for start in range(0, 4 * count, 4):
            device.submit(CommandBuffer(queue).copy(target[start : start + 4], source[start : start + 4]))

    with ThreadPoolExecutor() as pool:
        producer = pool.submit(produce)
        was_blocked = blocked.wait(30) and not producer.done() and queue.ring.written <= 4 * KIB
        gate.set(1)
        producer.result()
    assert was_blocked
    assert words(target) == list(range(1, count + 1))


def test_order_holds_when_timeline_and_signal_pass_32_bits(device, kind):
    start, queue = 2**32 - 20, device.create_queue(kind)
    queue.skip_to(start)
    turn, chain = device.signal(start), holding(device, [7] + [0] * 40, host=True)
    submissions = []
    for step in range(40):
        commands = CommandBuffer(queue).wait(turn, start + step + 1)
        submissions.append(device.submit(commands.copy(chain[4 * step + 4 :][:4], chain[4 * step :][:4])))
    for step, submission in enumerate(submissions):
        assert not submission.done()
        turn.set(start + step + 1)
        submission.wait(30)
        assert np.frombuffer(chain.view(), np.uint32).tolist() == [7] * (step + 2) + [0] * (39 - step)
    assert queue.timeline.value == 2**32 + 20


def test_four_threads_share_a_device(device):
    queue = device.create_queue("compute", 4 * KIB)
    shared = CommandBuffer(queue)
    launch(shared, add, shared.parameter(4 * WORDS), shared.parameter(4 * WORDS), shared.parameter(8))

    def work(number):
        value = filled(device, number)
        for step in range(60):
            middle, out = device.alloc(4 * WORDS), device.alloc(4 * WORDS)
            device.submit(shared, [middle, value, number]).wait(30)
            device.submit(device.commands("copy").copy(out, middle)).wait(30)
            value.free()
            value = out
            if step % 20 == 0:
                device.drop_caches()
        return words(value)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 5))) == [[61 * number] * WORDS for number in range(1, 5)]


@pytest.mark.parametrize("moment", ["before the ring is written", "before the doorbell"])
def test_an_interrupted_submission_runs_whole_or_not_at_all(device, kind, monkeypatch, moment):
    queue, out, ones, twos = device.queue(kind), filled(device), filled(device, 1), filled(device, 2)
    commands, write = device.commands(kind), queue.ring.write
    commands.copy(out, commands.parameter(4 * WORDS))

    def interrupted(data):
        if moment == "before the doorbell":
            write(data)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(queue.ring, "write", interrupted)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                device.submit(commands, [ones])
    device.synchronize(10)
    assert words(out) == [moment == "before the doorbell"] * WORDS
    device.submit(commands, [twos]).wait(10)
    assert words(out) == [2] * WORDS


def test_a_submitter_does_not_wait_for_itself_when_another_thread_retires(device, monkeypatch):
    queue = device.create_queue("compute", 4 * KIB)
    rooms = iter([0])  # the ring looks full, and a moment later nothing else is in flight
    real = type(queue.ring).room
    monkeypatch.setattr(type(queue.ring), "room", property(lambda ring: next(rooms, real.fget(ring))))
    monkeypatch.setattr("baregpu.hcq.device.DEFAULT_TIMEOUT_SECONDS", 5)
    device.submit(CommandBuffer(queue)).wait()
    assert queue.timeline.value == 1


@pytest.mark.provokes
@pytest.mark.endless("qcom")
def test_ctrl_c_ends_a_wait_and_the_process_can_exit_with_work_queued(device, in_process):
    in_process(
        device,
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gate, out = device.signal(), filled(device)
        submission = device.submit(device.commands().wait(gate, 1).fill(out, np.uint32(4)))
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            submission.wait(3600)
        gate.set(1)
        assert words(out) == [4] * WORDS
        device.submit(launch(device.commands(), spin, out, FOREVER))
        """,
    )


def test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on(device, in_process):
    output = in_process(
        device,
        """
        gate, out = device.signal(), filled(device)
        commands = launch(device.commands().wait(gate, 1), add, out, filled(device, 1), 2)
        submission = device.submit(commands)
        if os.fork() == 0:
            for use in (lambda: device.alloc(1), out.read, out.free, lambda: out.write(b"x"), lambda: gate.set(1),
                        lambda: device.submit(commands), submission.wait, device.synchronize):
                with pytest.raises(bg.DeviceUnavailable, match="fork"):
                    use()
            raise SystemExit
        print(os.wait()[1], submission.done())
        gate.set(1)
        assert words(out) == [3] * WORDS
        assert_works(device)
        """,
    )
    assert output == "0 False\n"


def test_processes_share_a_cache_that_is_damaged_or_cannot_grow(device, tmp_path):
    def compute(prelude=""):
        source = f"{prelude}\nimport baregpu as bg; print((bg.arange(4) * 3).numpy().tolist())"
        return run_python(source, BAREGPU_DEVICE=device.name, BAREGPU_CACHE=str(tmp_path))

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(compute, ["", ""])) == ["[0, 3, 6, 9]\n"] * 2
    entries = sorted(tmp_path.glob("kernels/*"))
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100])
    full_disk = """
import errno, pathlib
def write_bytes(path, content):
    path.write_text("part")
    raise OSError(errno.ENOSPC, "No space left on device")
pathlib.Path.write_bytes = write_bytes
"""
    assert compute(full_disk) == "[0, 3, 6, 9]\n"
    assert sorted(tmp_path.glob("kernels/*")) == entries


@pytest.mark.parametrize("relayed", [False, True])
def test_a_slow_signal_that_keeps_advancing_is_no_timeout(device, gate, monkeypatch, relayed):
    """Each look at the clock is a second later, and the signal has moved by one, until it has arrived."""

    def now():
        if threading.current_thread() is threading.main_thread() and gate.value < 100:
            gate.set(gate.value + 1)
        return float(gate.value)

    awaited = device.signal() if relayed else gate
    if relayed:
        device.submit(device.commands("copy").wait(gate, 100).signal(awaited, 100))
    submission = device.submit(device.commands().wait(awaited, 100))
    monkeypatch.setattr(device.queue("compute"), "sleep", lambda *args: time.sleep(0.001))
    monkeypatch.setattr(device.host.clock, "now", now)
    gate.wait(50, timeout=5)
    submission.wait(timeout=5)
    assert gate.value >= 100


def test_ctrl_c_at_any_moment_leaves_the_queues_working(device, in_process):
    output = in_process(
        device,
        """
        import random
        from baregpu.hcq.commands import CommandBuffer

        out, source, chance, interrupts = filled(device), filled(device, 1), random.Random(0), 0
        buffers = [CommandBuffer(device.create_queue(kind, 4096)) for kind in QUEUES]
        for commands in buffers:
            device.submit(commands.copy(out, commands.parameter(len(out))), [source]).wait(30)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(600):
            commands = chance.choice(buffers)
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    device.submit(commands, [source])
                    device.submit(commands, [source]).wait(10)
                time.sleep(0.01)
            except KeyboardInterrupt:
                interrupts += 1
            device.synchronize(10)
        assert words(out) == [1] * WORDS
        assert_works(device)
        print(interrupts)
        """,
    )
    assert int(output) > 500
