"""What one process leaves to the next."""

import signal

import pytest

import baregpu as bg
from baregpu.drivers.nv.pci.flush_page import FlushPage
from baregpu.drivers.nv.pci.gpu import Gpu
from baregpu.host.pci.direct import SysfsAccess
from tests.conformance.kernels import FOREVER, assert_works, filled, launch, spin
from tests.machines import run_command
from tests.nv.pci.machines import ADA, BLACKWELL, HOPPER, counters, only_on


@pytest.fixture
def state(tmp_path):
    return f"state={tmp_path}"


def impossible(access):
    raise FileNotFoundError(2, "No such file or directory", "reset")


def assert_next_computes(machines, options, resets):
    machines.end_processes()
    card = machines.open(options)
    assert_works(card)
    assert (counters(card.host).resets, counters(card.host).refusals) == (resets, 0)
    return card


def test_an_unloaded_card_boots_without_a_reset_though_a_kernel_ran_at_exit(machines, state):
    card = machines.open(state)
    started = card.signal()
    card.submit(launch(card.commands().signal(started, 1), spin, filled(card), FOREVER - 1))
    started.wait(1, 30)
    card.close()
    assert (card.host.kernel_log(), counters(card.host).resets) == ([], 0)
    with pytest.raises(bg.DeviceUnavailable, match="shut down"):
        card.alloc(1 << 26)
    assert_next_computes(machines, state, resets=0)


@pytest.mark.parametrize(
    ("machines", "options"),
    [(ADA, "user"), (HOPPER, "iommu=noiommu"), (BLACKWELL, "bar=resizable")],
    indirect=["machines"],
)
def test_a_card_that_nvidia_left_running_is_reset(machines, options):
    card = assert_next_computes(machines, f"boot=nvidia,{options}", resets=1)
    assert "the card was reset, because WPR2 is up" in "\n".join(card.report())


def test_the_card_refuses_a_boot_over_nvidia_s_without_a_reset(machines, monkeypatch):
    monkeypatch.setattr(Gpu, "_reset", lambda gpu, sign: None)
    host = machines.host("boot=nvidia", doomed=True)
    with pytest.raises(bg.DeviceUnavailable):
        machines.boot_on(host)
    assert "WPR2" in host.kernel_log()[0]


@only_on(ADA)
def test_a_reset_that_fails_is_named_and_nothing_is_written(machines, monkeypatch):
    for reset, message in ((impossible, "WPR2 is up, but .*cannot reset"), (lambda access: None, "even after a reset")):
        monkeypatch.setattr(SysfsAccess, "reset", reset)
        host = machines.host("boot=nvidia")
        with pytest.raises(bg.DeviceUnavailable, match=f"'reset the card'.*{message}.*power-cycle"):
            machines.boot_on(host)
        assert counters(host).register_writes == 0


@only_on(ADA)
def test_a_flush_page_alone_does_not_need_a_reset(machines, monkeypatch):
    monkeypatch.setattr(SysfsAccess, "reset", impossible)
    monkeypatch.setattr(FlushPage, "is_set", lambda page: True)
    assert "a flush page is set, but" in machines.boot_on(machines.host()).notes[0]


@only_on(ADA)
def test_an_unload_that_fails_ends_in_a_reset(machines, state):
    host = machines.host(f"{state},fault=unload-refused")
    machines.boot_on(host).close()
    assert counters(host).resets == 1
    assert_next_computes(machines, state, resets=0)


@only_on(HOPPER)
def test_an_interrupted_boot_stops_the_card(machines, monkeypatch):
    def interrupt(gpu):
        raise KeyboardInterrupt

    monkeypatch.setattr(Gpu, "_describe", interrupt)
    host = machines.host()
    with pytest.raises(KeyboardInterrupt):
        machines.boot_on(host)
    assert counters(host).resets == 1
    assert not host.open_files


def test_a_process_may_die_anywhere():
    """In each of Ada's steps. On the others, before, during and after the chain of trust."""
    result = run_command(
        ["-m", "tests.nv.pci.deaths", "", f"{ADA}:0", f"{HOPPER}:112", f"{BLACKWELL}:111"], timeout=300
    )
    assert result.returncode == 0, result.stderr
    ada, hopper, blackwell = map(int, result.stdout.split())
    assert ada >= 12 and min(hopper, blackwell) >= 4


@only_on(BLACKWELL)
def test_memory_of_a_killed_process_stays_until_the_card_is_reset(machines, state, tmp_path, monkeypatch):
    program = "import os, signal, baregpu; baregpu.device(); os.kill(os.getpid(), signal.SIGKILL)"
    result = run_command(["-c", program], MOCKGPU=f"{machines.chip}:pci", MOCKGPU_OPTIONS=state)
    assert result.returncode == -signal.SIGKILL
    left, at_reset, reset = set(tmp_path.glob("*/shm/*")), [], SysfsAccess.reset
    monkeypatch.setattr(SysfsAccess, "reset", lambda access: (reset(access), at_reset.extend(tmp_path.glob("*/shm/*"))))
    assert_next_computes(machines, state, resets=1)
    assert left and left == set(at_reset)
    assert not left & set(tmp_path.glob("*/shm/*"))
