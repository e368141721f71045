"""MOCKGPU and MOCKGPU_OPTIONS, parsed."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from baregpu.core.errors import Error
from baregpu.core.units import GIB, MIB

MAX_GPUS = 16
MAX_TEXT_LENGTH = 1024
CHIPS = ("gfx1100",)
PLANNED_CHIPS = ("gfx1201", "gfx942", "sm_86", "sm_89", "sm_90", "sm_120", "a630")
PLANNED_OPTIONS = ("sanitize", "seed", "state", "engine")
MAX_COMPUTE_UNITS = 128  # Eight shader engines of 16: all that the COMPUTE_STATIC_THREAD_MGMT registers cover.
MIN_VRAM_BYTES = 64 * MIB
MAX_VRAM_BYTES = 1024 * GIB

_ITEM = re.compile(r"(?P<chip>\w+)(?::(?P<transport>\w+))?(?:\*(?P<count>[0-9]+))?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Options:
    """Machine variants, named as in MOCKGPU_OPTIONS. None means what the chip's usual card has."""

    cus: int | None = None
    vram: int | None = None
    bar: str = "large"
    linux: str = "6.12"
    deny: str | None = None


def parse_gpus(spec: str) -> list[str]:
    """The chip of each GPU in the machine."""
    chips: list[str] = []
    for item in _split("MOCKGPU", spec):
        match = _ITEM.fullmatch(item)
        if not match:
            raise Error(f"MOCKGPU: cannot read {item!r}; write CHIP or CHIP*COUNT, as in gfx1100*2")
        chip = CHIPS[0] if match["chip"] == "1" else match["chip"]
        if chip not in CHIPS:
            problem = f"there is no mock of {chip} yet" if chip in PLANNED_CHIPS else f"unknown chip {chip!r}"
            raise Error(f"MOCKGPU: {problem}; choose from {', '.join(CHIPS)}")
        if transport := match["transport"]:
            problem = "there is no mock PCI card yet" if transport == "pci" else f"unknown transport {transport!r}"
            raise Error(f"MOCKGPU: {problem}; leave out ':{transport}' to go through the kernel driver")
        count = int(match["count"] or 1)
        if not 1 <= count <= MAX_GPUS - len(chips):
            raise Error(f"MOCKGPU: bad count in {item!r}; a mock machine has from 1 to {MAX_GPUS} GPUs")
        chips += [chip] * count
    return chips


def parse_options(text: str) -> Options:
    values: dict[str, Any] = {}
    for item in filter(None, _split("MOCKGPU_OPTIONS", text)):
        name, _, value = item.partition("=")
        if name not in _READERS:
            problem = f"{name!r} is not available yet" if name in PLANNED_OPTIONS else f"unknown option {name!r}"
            raise Error(f"MOCKGPU_OPTIONS: {problem}; choose from {', '.join(_READERS)}")
        if name in values:
            raise Error(f"MOCKGPU_OPTIONS: {name!r} is given twice; keep one")
        try:
            values[name] = _READERS[name](value)
        except ValueError as expected:
            raise Error(f"MOCKGPU_OPTIONS: bad value in {item!r}; {name} takes {expected}") from None
    return Options(**values)


def _split(variable: str, text: str) -> list[str]:
    if len(text) > MAX_TEXT_LENGTH:
        raise Error(f"{variable} has {len(text)} characters; the limit is {MAX_TEXT_LENGTH}")
    return [item.strip() for item in text.split(",")]


def _read_compute_units(text: str) -> int:
    # RDNA pairs its compute units into workgroup processors.
    if re.fullmatch("[0-9]+", text) and int(text) in range(2, MAX_COMPUTE_UNITS + 1, 2):
        return int(text)
    raise ValueError(f"an even number from 2 to {MAX_COMPUTE_UNITS}")


def _read_vram(text: str) -> int:
    if match := re.fullmatch("([0-9]+)([MG])(?:iB)?", text):
        size = int(match[1]) * (MIB if match[2] == "M" else GIB)
        if MIN_VRAM_BYTES <= size <= MAX_VRAM_BYTES:
            return size
    raise ValueError(f"a size from {MIN_VRAM_BYTES // MIB}M to {MAX_VRAM_BYTES // GIB}G")


def _read_choice(choices: tuple[str, ...], text: str) -> str:
    if text in choices:
        return text
    raise ValueError(" or ".join(choices))


_READERS: dict[str, Callable[[str], object]] = {
    "cus": _read_compute_units,
    "vram": _read_vram,
    "bar": partial(_read_choice, ("large", "small")),
    "linux": partial(_read_choice, ("6.1", "6.12", "7.2")),
    "deny": partial(_read_choice, ("kfd", "render")),
}
