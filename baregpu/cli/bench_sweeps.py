"""`baregpu bench copy` and `bench allreduce`: their tables, JSON and plots."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping, Sequence

from baregpu import machine
from baregpu.cli import sweeps
from baregpu.cli.plot import Plot
from baregpu.cli.sweeps import Row
from baregpu.core.errors import Error, OutOfMemory
from baregpu.core.units import format_bytes
from baregpu.hcq.device import Device

MOCK_LABEL = "a mock, so these are not the speeds of a GPU"
COPY_COLUMNS = {
    "to_device": "to device",
    "to_device_pinned": "to, pinned",
    "from_device": "from device",
    "from_device_pinned": "from, pinned",
    "within_device": "within device",
}
BANDWIDTH_COLUMNS = {"algbw": "algbw GB/s", "busbw": "busbw GB/s"}
WIDTH = 14

Say = Callable[[str], None]


def run(options: argparse.Namespace, devices: Sequence[Device]) -> None:
    plot = None if options.plot is None else Plot(options.plot)
    say: Say = (lambda _: None) if options.json else lambda line: print(line, flush=True)
    largest = options.max_bytes or (sweeps.COPY_BYTES if options.name == "copy" else sweeps.ALL_REDUCE_BYTES)
    mock = any(machine.is_mock(device.name) for device in devices)
    matrix: list[Row] = []
    if options.name == "copy":
        results = [_copies(device, largest, say) for device in devices]
        size = min(sweeps.MATRIX_BYTES, *(result["sizes"][-1]["bytes"] for result in results))
        matrix = _matrix(devices, size, say)
        report = {"results": results, "matrix_bytes": size, "matrix": matrix}
        curves, columns = {f"{each['device']} ({each['chip']})": each["sizes"] for each in results}, COPY_COLUMNS
    else:
        names, rows = [device.name for device in devices], _all_reduces(devices, largest, say)
        report = {"devices": names, "results": rows}
        curves, columns = {", ".join(names): rows}, BANDWIDTH_COLUMNS
    if options.json:
        print(json.dumps({"benchmark": options.name, "mock": mock, **report}))
    if plot:
        plot.save(f"{options.name}: {MOCK_LABEL}" if mock else options.name, curves, columns, matrix)


def _heading(title: str, devices: Sequence[Device]) -> str:
    return f"{title}: {MOCK_LABEL}" if any(machine.is_mock(device.name) for device in devices) else title


def _line(*cells: object) -> str:
    return "".join(f"{cell:{WIDTH}.3f}" if isinstance(cell, float) else f"{cell!s:>{WIDTH}}" for cell in cells)


def _table(measure: Callable[[int], Row], largest: int, columns: Mapping[str, str], say: Say) -> list[Row]:
    """It ends early at a size that does not fit."""
    say(_line("size", *columns.values()))
    rows: list[Row] = []
    for size in sweeps.sizes_to(largest):
        try:
            rows.append(measure(size))
        except (OutOfMemory, MemoryError) as error:
            if not rows:
                raise
            print(f"baregpu: stopping before {format_bytes(size)}: {error}", file=sys.stderr)
            break
        say(_line(format_bytes(size), *(rows[-1][column] for column in columns)))
    return rows


def _copies(device: Device, largest: int, say: Say) -> Row:
    say(_heading(f"{device.name} ({device.chip.name}), GB/s", [device]))
    rows = _table(lambda size: sweeps.copies(device, size), largest, COPY_COLUMNS, say)
    device.drop_caches()
    return {"device": device.name, "chip": device.chip.name, "mock": machine.is_mock(device.name), "sizes": rows}


def _matrix(devices: Sequence[Device], size: int, say: Say) -> list[Row]:
    if len(devices) < 2:
        return []
    say(_heading(f"Card to card, GB/s at {format_bytes(size)} (* through the host)", devices))
    pairs = list(sweeps.matrix(devices, size))
    cells = {(pair["from"], pair["to"]): f"{pair['gb_per_s']:.2f}{' ' if pair['direct'] else '*'}" for pair in pairs}
    names = [device.name for device in devices]
    say(_line("from \\ to", *(f"{name} " for name in names)))
    for source in names:
        say(_line(source, *(cells.get((source, target), "- ") for target in names)))
    return pairs


def _all_reduces(devices: Sequence[Device], largest: int, say: Say) -> list[Row]:
    if len(devices) < 2:
        raise Error("an all-reduce needs two devices or more; name them with --device, or set MOCKGPU='gfx1100*4'")
    say(_heading(f"All-reduce of float32 over {', '.join(device.name for device in devices)}", devices))
    columns = {"time_us": "time, µs", **BANDWIDTH_COLUMNS}
    return _table(lambda size: sweeps.all_reduce(devices, size), largest, columns, say)
