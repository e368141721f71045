"""`baregpu devices`."""

import argparse
import json

from baregpu import machine
from baregpu.hcq.registry import REGISTRY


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
