"""The devices under test, and running a program in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent

AMD_CARDS = ["gfx1100", "gfx1201", "gfx1100:pci", "gfx1201:pci", "gfx942"]
NVIDIA_CARDS = ["sm_90", "sm_86", "sm_89", "sm_120"]
BARE_NVIDIA_CARDS = ["sm_89:pci", "sm_90:pci", "sm_120:pci"]
"""They compute as those above do, so only tests about transports take them."""
MOCK_MACHINE = ",".join([*AMD_CARDS, *NVIDIA_CARDS, *BARE_NVIDIA_CARDS, "a630"])
DEVICES = {
    "cpu": "cpu",
    **{f"amd:{number}": card for number, card in enumerate(AMD_CARDS)},
    **{f"nv:{number}": card for number, card in enumerate(NVIDIA_CARDS + BARE_NVIDIA_CARDS)},
    "cuda:0": "cuda",
    "qcom:0": "a630",
}
"""Each device of MOCK_MACHINE, and its label in test ids. A new chip or transport is one more card."""
GPUS = [name for name in DEVICES if name != "cpu"]
ENGINES = ["cpu", "amd:0", "nv:0", "qcom:0"]
"""One device for each way of running a kernel, for tests that are about neither a driver nor a chip."""
NVIDIA = [name for name in DEVICES if name.startswith(("nv:", "cuda:"))]


def scrap(host):
    """End a mock machine for good. A bare card's VRAM outlives its process, and hundreds of them would fill ours."""
    host.exit_process()
    for card in host.cards.values():
        card.vram.memory.discard()


def run_command(arguments, timeout=120, **variables):
    """Run Python with these arguments and extra environment variables; None removes one."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    environment = {name: value for name, value in environment.items() if value is not None}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=timeout
    )


def run_python(source, timeout=120, **variables):
    """Run a program that must succeed, and return what it printed."""
    result = run_command(["-c", textwrap.dedent(source)], timeout, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout
