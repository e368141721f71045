import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import baregpu as bg
from baregpu.core.units import KIB
from baregpu.hcq.commands import CommandBuffer
from tests.conformance import kernels
from tests.conformance.kernels import WORDS, assert_works, filled, launch, words
from tests.machines import DEVICES, run_python


@pytest.mark.provokes
def test_a_wait_that_nothing_signals_cancels_queued_work(device, kind):
    out, never = filled(device), device.signal()
    stuck = device.submit(device.commands(kind).wait(never, 1).fill(out, 1))
    behind = device.submit(device.commands(kind).fill(out, 2))
    for submission in (stuck, behind, stuck):
        with pytest.raises(bg.DeviceTimeout, match="a wait on a signal that is at 0"):
            submission.wait(0.05)
    never.set(1)
    assert behind.done()
    assert_works(device)
    assert words(out) == [0] * WORDS


def test_a_host_wait_times_out_and_cancels_nothing(device, gate):
    submission = device.submit(device.commands().wait(gate, 1))
    with pytest.raises(bg.DeviceTimeout, match="stayed at 0"):
        gate.wait(1, timeout=0.02)
    gate.set(1)
    submission.wait(30)


def test_a_loop_of_a_million_steps_is_no_error(device):
    out = device.alloc(4)
    device.submit(launch(device.commands(), kernels.spin, out, 1_000_000)).wait()
    assert words(out) == [kernels.spin_result(1_000_000)]


def assert_an_endless_kernel_ends_the_device(device, in_process, kernel="spin"):
    in_process(
        device,
        f"""
        with pytest.raises(bg.DeviceTimeout, match="restart the process.*'spin'"):
            device.submit(launch(device.commands(), {kernel}, device.alloc(512), FOREVER)).wait(0.2)
        with pytest.raises(bg.DeviceTimeout, match="restart the process"):
            device.alloc(4)
        """,
    )


@pytest.mark.parametrize("kernel", [kernels.spin, kernels.spin_with_barrier])
@pytest.mark.provokes
@pytest.mark.endless
def test_an_endless_kernel(gpu, kernel, in_process):
    """Our drivers recover. libcuda has no call that interrupts a kernel."""
    if gpu.name.startswith("cuda"):
        assert_an_endless_kernel_ends_the_device(gpu, in_process, kernel.__name__)
    else:
        with pytest.raises(bg.DeviceTimeout, match="'spin'"):
            gpu.submit(launch(gpu.commands(), kernel, gpu.alloc(512), kernels.FOREVER)).wait(0.5)
        assert_works(gpu)


def test_cpu_says_to_restart_after_an_endless_kernel(in_process):
    assert_an_endless_kernel_ends_the_device(bg.device("cpu"), in_process)


@pytest.mark.provokes
def test_traffic_on_another_queue_does_not_hide_a_hang(device):
    hung, stop = device.submit(device.commands().wait(device.signal(), 1)), threading.Event()

    def traffic():
        while not stop.is_set():
            device.submit(device.commands("copy")).wait()

    with ThreadPoolExecutor() as pool:
        pool.submit(traffic)
        try:
            with pytest.raises(bg.DeviceTimeout):
                pool.submit(hung.wait, 0.3).result(30)
        finally:
            stop.set()
    assert_works(device)


@pytest.mark.provokes
def test_a_store_to_an_unmapped_address(gpu, in_process):
    """KFD and libcuda take the GPU from the process; otherwise the next kernel works. libcuda tells no address."""
    address, text = (None, "ILLEGAL_ADDRESS") if gpu.name.startswith("cuda") else (0x123456000, "0x123456000")
    in_process(
        gpu,
        f"""
        submission = device.submit(launch(device.commands(), spin, np.uint64(0x123456000), 1))
        with pytest.raises(bg.DeviceFault, match="{text}.*'spin'") as fault:
            submission.wait(30)
        assert (fault.value.address, fault.value.kernel) == ({address}, "spin")
        with pytest.raises(bg.DeviceFault):
            submission.wait()
        if {"pci" in DEVICES[gpu.name] or gpu.name.startswith(("nv", "qcom"))}:
            assert_works(device)
        else:
            with pytest.raises(bg.DeviceUnavailable, match="restart the process"):
                device.alloc(4)
        """,
    )


@pytest.mark.provokes
def test_a_fault_frees_a_submitter_under_back_pressure(device, monkeypatch):
    queue, never, blocked = device.create_queue("compute", 4 * KIB), device.signal(), threading.Event()
    stuck, wait_until = CommandBuffer(queue).wait(never, 1), queue.wait_until
    monkeypatch.setattr(queue, "wait_until", lambda *args: blocked.set() or wait_until(*args))

    def flood():
        for _ in range(1000):
            device.submit(stuck)

    def poll_fault():
        if threading.current_thread() is threading.main_thread():
            time.sleep(0.15)  # meanwhile the submitter comes to poll too
            return bg.DeviceFault("an injected fault")
        return None

    with ThreadPoolExecutor() as pool, monkeypatch.context() as patch:
        submitter = pool.submit(flood)
        assert blocked.wait(30)
        patch.setattr(device, "poll_fault", poll_fault)
        with pytest.raises(bg.DeviceFault, match="injected"):
            device.check_fault()
        with pytest.raises(bg.DeviceFault, match="injected"):
            submitter.result(30)
    assert_works(device)


@pytest.mark.provokes
def test_new_work_waits_for_a_recovery_instead_of_sharing_its_error(device, monkeypatch):
    queue, newcomers = device.queue("compute"), []
    restart = queue.restart
    with ThreadPoolExecutor() as pool:

        def slow_restart():
            newcomers.append(pool.submit(assert_works, device))
            time.sleep(0.1)
            restart()

        monkeypatch.setattr(queue, "restart", slow_restart)
        with pytest.raises(bg.DeviceTimeout):
            device.submit(device.commands().wait(device.signal(), 1)).wait(0.02)
        assert [newcomer.exception(30) for newcomer in newcomers] == [None]


@pytest.mark.parametrize("units", [2, 48, 70, 128])
@pytest.mark.parametrize("linux", ["6.1", "7.2"])
def test_kfd_accepts_the_wave_save_area(units, linux):
    source = """
        import baregpu as bg
        device = bg.device("amd:0")
        done = device.signal()
        device.submit(device.commands().signal(done, 1)).wait(30)
        print(device.card.compute_units, done.value)
    """
    assert run_python(source, MOCKGPU="gfx1100", MOCKGPU_OPTIONS=f"cus={units},linux={linux}") == f"{units} 1\n"
