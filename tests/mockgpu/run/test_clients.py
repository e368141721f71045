"""What a program sees under `mock run`."""

import json
import sys

import pytest

from tests.mockgpu.run.launch import mock_run
from tests.mockgpu.run.scenarios import SCENARIOS


def test_every_scenario():
    """In one run, because starting is most of the cost."""
    result = mock_run(sys.executable, "-m", "tests.mockgpu.run.scenarios")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == dict.fromkeys(SCENARIOS, 0), result.stderr
    for reason in (
        "mockgpu: kfd: ALLOC_MEMORY_OF_GPU: EFAULT: the process has no memory at 0x12345000",
        "cannot pin a shared mapping of",
        "mockgpu: amdgpu 0000:03:00.0: SDMA queue 0: write fault at 0x12345000",
    ):
        assert reason in result.stderr
    assert "Traceback" not in result.stderr


def test_coreutils_see_each_vendors_nodes():
    nodes = ["/dev/kfd", "/dev/dri/renderD129", "/dev/nvidiactl", "/dev/nvidia0"]
    script = f"stat -c '%F %t:%T' {' '.join(nodes)}; ls /sys/bus/pci/devices | wc -l; : < /dev/nvidia-uvm"
    result = mock_run("sh", "-c", script, machine="gfx1100*2,sm_89", options="deny=uvm")
    numbers = ["ee:0", "e2:81", "c3:ff", "c3:0"]
    assert result.stdout.splitlines() == [*(f"character special file {number}" for number in numbers), "3"]
    assert "Permission denied" in result.stderr


RACE = """
from baregpu.host.linux import LinuxHost
from tests.mockgpu.client import SDMA, Client, Queue, sdma_copy
client = Client(LinuxHost())
queue, first, second, third = Queue(client, SDMA), client.buffer(), client.buffer(), client.buffer()
queue.run(sdma_copy(second.address, first.address, 64), sdma_copy(third.address, second.address, 64))
print("went on")
"""


def test_a_finding_in_any_process_fails_the_command():
    """The second copy reads what the first writes, and nothing lies between them."""
    result = mock_run("sh", "-c", '"$@"; exit 0', "sh", sys.executable, "-c", RACE, options="sanitize")
    report, summary = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "went on\n")
    assert "SDMA queue 0" in report and "the sanitizer found errors" in summary


PROGRAM = """
import os, baregpu as bg
for name in {devices}:
    device = bg.device(name)
    source, target = device.alloc(8), device.alloc(8)
    source.write(b"baregpu!")
    commands = device.commands()
    commands.copy(target, source)
    device.submit(commands).wait()
    print(bytes(target.read()).decode(), "mockgpu-device-memory" in open("/proc/self/maps").read())
"""


@pytest.mark.parametrize(("prefix", "through_shim"), [((), False), (("env", "-u", "MOCKGPU"), True)])
def test_baregpu_keeps_its_own_mock_unless_the_variable_is_removed(prefix, through_shim):
    program = PROGRAM.format(devices=["amd:0", "nv:0"])
    result = mock_run(*prefix, sys.executable, "-c", program, machine="gfx1100,sm_89")
    assert (result.stdout, result.stderr) == (f"baregpu! {through_shim}\n" * 2, "")
