import json
import subprocess
import sys

import pytest

from baregpu.cli import selftest, timing
from baregpu.hcq.registry import FAMILIES
from tests.machines import DEVICES, GPUS, NVIDIA_CARDS, ROOT, run_command

OTHER_CUDAS = [f"cuda:{number}" for number in range(1, len(NVIDIA_CARDS))]


def baregpu(*arguments, **variables):
    return run_command(["-m", "baregpu", *arguments], **variables)


def test_devices_lists_each_and_marks_the_mocks(cli):
    listed = {found["name"]: found["mock"] for found in cli.json("devices")}
    assert listed == {name: name != "cpu" for name in [*DEVICES, *OTHER_CUDAS]}
    assert "(mock)" in cli.output("devices").splitlines()[0]


def test_devices_gives_the_remedy_and_the_default_passes_over_that_device():
    listing = baregpu("devices", MOCKGPU="1", MOCKGPU_OPTIONS="deny=kfd").stdout
    assert "unusable" in listing
    assert "usermod" in listing
    result = baregpu("selftest", "--json", MOCKGPU="1", MOCKGPU_OPTIONS="deny=kfd")
    assert json.loads(result.stdout)["device"] == "cpu"
    assert result.stderr.startswith("baregpu: using cpu, as amd:0 cannot be used: ")
    assert len(result.stderr.splitlines()) == 1
    assert baregpu("selftest", "--device", "cpu", MOCKGPU="1", MOCKGPU_OPTIONS="deny=kfd").stderr == ""


def test_the_default_device_follows_the_environment():
    result = baregpu("selftest", "--json", MOCKGPU="gfx1100*2", BAREGPU_DEVICE="amd:1")
    assert (result.returncode, json.loads(result.stdout)["device"]) == (0, "amd:1")


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"MOCKGPU": "gfx9999"}, "gfx9999"),
        ({"MOCKGPU": "gfx1100*0"}, "MOCKGPU"),
        ({"MOCKGPU_OPTIONS": "turbo"}, "turbo"),
        ({"BAREGPU_DEVICE": "gpu"}, "'gpu' is not a device name"),
        ({"BAREGPU_DEBUG": "everything"}, "baregpu: BAREGPU_DEBUG names the unknown topic 'everything'"),
        ({"MOCKGPU": "1", "MOCKGPU_OPTIONS": "fault=offbus"}, "write MOCKGPU=gfx1100:pci"),
    ],
)
def test_bad_variables_get_one_line(variables, cause):
    result = baregpu("selftest", **variables)
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert cause in result.stderr


def test_selftest_passes(cli, device):
    result = cli.json("selftest", "--device", device)
    assert result["passed"]
    assert [rung["name"] for rung in result["rungs"] if rung["passed"]] == list(selftest.RUNGS)


def test_selftest_names_the_first_rung_that_fails(cli, monkeypatch):
    monkeypatch.setitem(selftest.RUNGS, "run a kernel", lambda device: selftest.expect([1, 2], [1, 3]))
    status, out, err = cli.run("selftest", "--device", "cpu", "--json")
    assert status == 1
    assert "failed at 'run a kernel': 1 of 2 values are wrong; number 1 is 2, not 3" in err
    assert json.loads(out)["rungs"][-1]["name"] == "run a kernel"


@pytest.mark.parametrize(
    ("words", "figure"), [(["launch"], "replay_1000_kernels_host_us"), (["matmul", "--shape=128"], "gflops")]
)
def test_bench_labels_figures_from_a_mock(cli, monkeypatch, words, figure):
    monkeypatch.setattr(timing, "MEASURE_SECONDS", 0)
    results = cli.json("bench", *words, "--device", "cpu,amd:0")["results"]
    assert [(each["device"], each["mock"]) for each in results] == [("cpu", False), ("amd:0", True)]
    assert all(each[figure] > 0 for each in results)
    assert "not the speeds of a GPU" in cli.output("bench", *words, "--device", "amd:0")


def test_smi_reads_every_card_through_either_transport(cli):
    cards = cli.json("smi")
    assert [card["name"] for card in cards] == sorted(
        GPUS + OTHER_CUDAS, key=lambda name: FAMILIES.index(name.split(":")[0])
    )
    for card in cards:
        assert card["mock"]
        if card["name"].startswith("amd") or DEVICES.get(card["name"], "").endswith(":pci"):
            assert min(card["core_mhz"], card["memory_mhz"], card["temperature_c"], card["power_w"]) > 0
        used = 0 if card["name"].startswith("cuda") else card["memory_used_bytes"]  # libcuda would need a context
        assert 0 <= used < card["memory_total_bytes"]
    assert len(cli.output("smi").splitlines()) == 1 + len(cards)


def test_smi_shows_the_other_cards_when_one_cannot_be_read():
    result = baregpu("smi", MOCKGPU="gfx1100,gfx1100:pci", MOCKGPU_OPTIONS="firmware=missing")
    assert result.returncode == 1
    assert ["MHz" in line for line in result.stdout.splitlines()[1:]] == [True, False]
    assert result.stderr.startswith("baregpu: cannot read amd:1: ")


def test_a_failed_selftest_prints_the_drivers_report():
    result = baregpu("selftest", MOCKGPU="gfx1100:pci", MOCKGPU_OPTIONS="fault=offbus@100")
    assert result.returncode == 1
    assert "failed at 'open the device'" in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert "BAR 0: 32.0 GiB" in result.stdout
    assert "Python 3" in result.stdout


def test_usage_errors_get_one_line(cli):
    assert "invalid choice" in cli.error("bench", "everything")
    assert "COMMAND" in cli.error()


def test_closed_standard_streams_are_no_failure():
    script = 'exec "$0" -m baregpu selftest --device cpu <&- >&- 2>&-'
    assert subprocess.run(["sh", "-c", script, sys.executable], cwd=ROOT, timeout=120).returncode == 0
