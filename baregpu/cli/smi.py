"""`baregpu smi`."""

import argparse
import dataclasses
import json
from typing import Any

from baregpu import machine
from baregpu.core.errors import Error
from baregpu.core.units import MIB
from baregpu.hcq.registry import REGISTRY, Candidate
from baregpu.hcq.sensors import Sensors

HEADINGS = ("device", "chip", "core", "memory clock", "temperature", "power", "memory")


def read(candidate: Candidate) -> dict[str, Any]:
    """One card that cannot be read hides none of the others."""
    sensors, problem = Sensors(), None
    try:
        sensors = candidate.sensors() if candidate.sensors else machine.device(candidate.name).sensors()
    except (Error, OSError) as error:
        problem = str(error)
    card = {"name": candidate.name, "chip": candidate.chip, "mock": machine.is_mock(candidate.name)}
    return {**card, **dataclasses.asdict(sensors), "problem": problem}


def _row(card: dict[str, Any]) -> list[str]:
    def shown(key: str, unit: str = "", scale: int = 1) -> str:
        return "-" if card[key] is None else f"{card[key] / scale:.0f}{unit}"

    return [
        card["name"],
        card["chip"] + " (mock)" * card["mock"],
        shown("core_mhz", " MHz"),
        shown("memory_mhz", " MHz"),
        shown("temperature_c", " C"),
        shown("power_w", " W"),
        f"{shown('memory_used_bytes', scale=MIB)} / {shown('memory_total_bytes', ' MiB', MIB)}",
    ]


def run(options: argparse.Namespace) -> None:
    cards = [read(candidate) for candidate in REGISTRY.candidates() if candidate.name != "cpu"]
    if options.json:
        print(json.dumps(cards))
    elif cards:
        rows = [HEADINGS, *map(_row, cards)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    else:
        print("No GPU found. MOCKGPU=1 adds a mock one.")
    if problems := [f"cannot read {card['name']}: {card['problem']}" for card in cards if card["problem"]]:
        raise Error("; ".join(problems))
