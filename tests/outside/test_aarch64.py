"""The package installs from wheels alone on AArch64 Linux, and runs there: Debian's Python under QEMU's user mode."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.machines import ROOT
from tools.autogen.debian import Suite, cache_folder, run

PYTHON = "3.11"
PACKAGES = [
    *(f"python{PYTHON}-minimal", f"libpython{PYTHON}-minimal", f"libpython{PYTHON}-stdlib"),
    *("libc6", "libgcc-s1", "libstdc++6", "libexpat1", "libffi8", "liblzma5", "libbz2-1.0", "libssl3", "zlib1g"),
]
NEWEST_GLIBC = 28
PROGRAM = """
import json, platform
import baregpu as bg
from baregpu.cli.main import main
from baregpu.cli.selftest import RUNGS
for rung in ("map host memory", "signal from the compute queue"):
    RUNGS[rung](bg.device("qcom:0"))
print(json.dumps(platform.machine()))
main(["devices", "--json"])
"""


def arm_system():
    folder = cache_folder() / f"arm64-python{PYTHON}"
    if not folder.exists():
        suite = Suite("bookworm", "main", architecture="arm64")
        with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
            run("apt-get", *suite.options, "download", *PACKAGES, cwd=Path(scratch))
            for deb in Path(scratch).glob("*.deb"):
                run("dpkg-deb", "-x", deb, f"{scratch}/root")
            os.rename(f"{scratch}/root", folder)
    return folder


def install(target, requirement):
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, NEWEST_GLIBC + 1)]
    wanted = [*platforms, "--platform=manylinux2014_aarch64", f"--python-version={PYTHON}", "--only-binary=:all:"]
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={target}", *wanted, requirement)


@pytest.mark.timeout(600)
def test_it_installs_and_drives_a_mock_adreno(tmp_path):
    qemu, system = shutil.which("qemu-aarch64"), arm_system()
    assert qemu, "install Debian's qemu-user"
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT)
    install(tmp_path / "site", f"{next(tmp_path.glob('*.whl'))}[models]")
    variables = {"PYTHONHOME": system / "usr", "PYTHONPATH": tmp_path / "site", "BAREGPU_CACHE": tmp_path / "cache"}
    command = [qemu, "-cpu", "cortex-a76", "-L", system, system / f"usr/bin/python{PYTHON}", "-c", PROGRAM]
    result = subprocess.run(command, env=variables | {"MOCKGPU": "a630"}, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    machine, devices = map(json.loads, result.stdout.splitlines())
    assert machine == "aarch64"
    assert [(each["name"], each["chip"], each["problem"]) for each in devices] == [
        ("qcom:0", "a630", None),
        ("cpu", "aarch64", None),
    ]
