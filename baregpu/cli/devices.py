"""`baregpu devices`, and the other commands' choice of one."""

import argparse
import json
import sys

from baregpu import machine
from baregpu.core import settings
from baregpu.hcq.device import Device
from baregpu.hcq.registry import REGISTRY


def open_device(name: str | None) -> Device:
    """Says why if the default falls to cpu beside a GPU: a passed selftest would seem to speak for that GPU."""
    device = machine.device(name)
    if name is None and device.name == "cpu" and not settings.default_device():
        for candidate in REGISTRY.candidates():
            if candidate.problem:
                print(f"baregpu: using cpu, as {candidate.name} cannot be used: {candidate.problem}", file=sys.stderr)
                break
    return device


def usable_gpus() -> list[str]:
    """`cuda:N` is the same card as `nv:N`, and counts only where none of those can be used."""
    names = [found.name for found in REGISTRY.candidates() if found.problem is None and found.name != "cpu"]
    has_nv = any(name.startswith("nv:") for name in names)
    return [name for name in names if not (has_nv and name.startswith("cuda:"))]


def run(options: argparse.Namespace) -> None:
    found = REGISTRY.candidates()
    if options.json:
        fields = ("name", "chip", "description", "problem")
        print(json.dumps([{**{f: getattr(c, f) for f in fields}, "mock": machine.is_mock(c.name)} for c in found]))
        return
    for candidate in found:
        label = " (mock)" if machine.is_mock(candidate.name) else ""
        print(f"{candidate.name:<7} {candidate.chip:<8} {candidate.description}{label}")
        if candidate.problem:
            print(f"{'':<7} unusable: {candidate.problem}")
    if len(found) == 1:
        print("No GPU found. MOCKGPU=1 adds a mock one.")
