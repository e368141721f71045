"""Picks the real or the mock host from the settings, and hands it to the drivers."""

import functools
import importlib

from baregpu.core import settings
from baregpu.hcq.device import Device
from baregpu.hcq.registry import REGISTRY, Candidate
from baregpu.host.interface import Host
from baregpu.host.linux import LinuxHost

DRIVERS = {
    "amd": "baregpu.drivers.am",
    "nv": "baregpu.drivers.nv",
    "cuda": "baregpu.drivers.nv.cuda",
    "cpu": "baregpu.drivers.cpu",
}
"""Imported on first use, so that a program pays only for the devices that it asks about."""


@functools.cache
def host() -> Host:
    if spec := settings.mock_machine():
        from baregpu.mockgpu.machine import create_host

        return create_host(spec, settings.mock_options())
    return LinuxHost()


def probe(family: str) -> list[Candidate]:
    if family not in DRIVERS:
        return []
    candidates: list[Candidate] = importlib.import_module(DRIVERS[family]).probe(host())
    return candidates


def device(name: str | Device | None = None) -> Device:
    """The device called `name`, such as "cpu" or "amd:0", opened on first use.

    The default is BAREGPU_DEVICE, otherwise the first usable GPU, otherwise "cpu".
    """
    return REGISTRY.device(name)


def is_mock(name: str) -> bool:
    return bool(settings.mock_machine()) and name != "cpu"


REGISTRY.probe = probe
