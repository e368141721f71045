"""What one process leaves to the next."""

import signal

import pytest

import baregpu as bg
from baregpu.drivers.am.pci.engines import Engines
from baregpu.drivers.am.pci.firmware import Firmware
from tests.am.pci.machines import assert_computes, counters
from tests.am.pci.test_queues import hang
from tests.machines import run_command, run_python

PREAMBLE = """
import atexit, os, signal, threading
import baregpu as bg
from tests.am.pci.machines import assert_computes, store
"""


@pytest.fixture
def state(tmp_path):
    return f"state={tmp_path}"


def assert_started_warm(card):
    assert_computes(card)
    assert (counters(card).firmware_loads, counters(card).psp_commands, counters(card).resets) == (0, 0, 0)
    assert counters(card).refusals == 0


@pytest.mark.parametrize("options", ["", "bar=small"])
def test_a_warm_start_uploads_nothing_and_resets_only_engines(machines, state, options):
    cold = machines.open(f"{state},{options}")
    assert_computes(cold)
    for _ in range(2):
        machines.end_processes()
        card = machines.open(f"{state},{options}")
        assert_started_warm(card)
        assert counters(card).engine_resets > 0


def test_after_vfio_has_reset_the_card_it_boots_cold(machines, state):
    machines.open(f"{state},iommu")
    machines.end_processes()
    card = machines.open(f"{state},iommu")
    assert_computes(card)
    assert counters(card).firmware_loads > 0
    assert counters(card).refusals == 0


def test_work_that_still_runs_at_exit_is_stopped(machines, state):
    card = machines.open(state)
    hang(card)
    card.submit(card.commands("copy").wait(card.signal(), 1))
    card.close()
    assert card.host.kernel_log() == []
    with pytest.raises(bg.DeviceUnavailable, match="shut down"):
        card.alloc(4)
    machines.end_processes()
    assert_started_warm(machines.open(state))


def test_new_firmware_is_loaded(machines, state, monkeypatch):
    machines.open(state)
    machines.end_processes()
    monkeypatch.setattr(Firmware, "checksum", lambda firmware: 1)
    card = machines.open(state)
    assert counters(card).resets == 1
    assert_computes(card)


def test_a_warm_start_that_fails_becomes_a_cold_one(machines, state, monkeypatch):
    machines.open(state)
    machines.end_processes()

    def fail(engines):
        raise bg.DeviceTimeout("an injected failure")

    monkeypatch.setattr(Engines, "reset", fail)
    card = machines.open(state)
    assert (counters(card).resets, counters(card).refusals) == (1, 0)
    assert_computes(card)
    assert "the warm start failed at 'reset the engines'" in "\n".join(card.report())


def test_a_process_may_die_in_any_step(chip):
    result = run_command(["-m", "tests.am.pci.deaths", chip, "", "0"], timeout=300)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) >= 24


def test_a_process_may_die_in_a_warm_start(machines, state):
    machines.open(state)
    machines.end_processes()
    variables = {"MOCKGPU": f"{machines.chip}:pci", "MOCKGPU_OPTIONS": f"{state},fault=die@150"}
    assert run_command(["-c", "import baregpu; baregpu.device()"], **variables).returncode == -signal.SIGKILL
    card = machines.open(state)
    assert counters(card).resets == 1
    assert_computes(card)


def test_memory_of_a_killed_process_stays_until_the_card_is_stopped(machines, state, tmp_path):
    program = """
device = bg.device()
out = device.alloc(1 << 20, host=True)
device.submit(device.commands("copy").wait(device.signal(), 1).fill(out, 1))
os.kill(os.getpid(), signal.SIGKILL)
"""
    result = run_command(["-c", PREAMBLE + program], MOCKGPU=f"{machines.chip}:pci", MOCKGPU_OPTIONS=state)
    assert result.returncode == -signal.SIGKILL
    abandoned = set(tmp_path.glob("*/shm/*"))
    assert abandoned
    assert_computes(machines.open(state))
    assert abandoned.isdisjoint(tmp_path.glob("*/shm/*"))


def test_only_the_parent_shuts_the_card_down_and_latecomers_get_an_error(machines, state):
    program = """
def latecomer():
    if os.getpid() == parent:
        print(done.value)
        try:
            device.alloc(4)
        except bg.DeviceUnavailable as error:
            print(error)

parent = os.getpid()
atexit.register(latecomer)
device = bg.device()
done = device.signal(5)
assert_computes(device)
if (child := os.fork()) == 0:
    raise SystemExit(3)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
assert_computes(device)
"""
    output = run_python(PREAMBLE + program, MOCKGPU=f"{machines.chip}:pci", MOCKGPU_OPTIONS=state)
    assert output.startswith("5\namd:0 was shut down")
    assert_started_warm(machines.open(state))
