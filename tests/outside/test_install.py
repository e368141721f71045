"""Installed away from the checkout, with no compiler in reach, the package does the same job."""

import json
import os
import subprocess
import sys

import pytest

from tests.machines import ROOT

CASE = json.loads((ROOT / "tests/models/greedy_tokens.json").read_text())[0]


def from_wheel(folder):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return f"{next(folder.glob('*.whl'))}[models]"


def from_git(folder):
    # Older pips take no URL without a host.
    return f"baregpu[models] @ git+{ROOT.as_uri().replace('file://', 'file://localhost')}"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_generate_after_installing(tmp_path, source):
    programs = tmp_path / "environment/bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    subprocess.run([programs / "pip", "install", "--quiet", source(tmp_path)], check=True)
    environment = {**os.environ, "PATH": str(programs), "PYTHONPATH": "", "BAREGPU_CACHE": str(tmp_path / "cache")}
    for device in ("cpu", "amd:0", "amd:3"):
        command = ["baregpu", "generate", f"--device={device}", "--max-tokens=12", "--json", CASE["prompt"]]
        output = subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE).stdout
        assert json.loads(output)["tokens"] == CASE["tokens"]
