"""Picks the real or the mock host from the settings, and hands it to the drivers."""

import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from baregpu.core import settings
from baregpu.hcq.device import Device
from baregpu.hcq.registry import REGISTRY, Candidate, Opened
from baregpu.host.interface import Host
from baregpu.host.linux import LinuxHost

DRIVERS = {
    "amd": "baregpu.drivers.am",
    "nv": "baregpu.drivers.nv",
    "cuda": "baregpu.drivers.nv.cuda",
    "qcom": "baregpu.drivers.qcom",
    "cpu": "baregpu.drivers.cpu",
}
"""Imported on first use, so that a program pays only for the devices that it asks about."""

_hosts: list[Host] = []
"""The last one counts."""
_hosts_lock = threading.RLock()
_idle_mocks: dict[tuple[str, str], tuple[Host, Opened]] = {}


def host() -> Host:
    with _hosts_lock:
        if not _hosts:
            _hosts.append(_create_host(settings.mock_machine(), settings.mock_options()))
        return _hosts[-1]


def _create_host(spec: str, options: str) -> Host:
    if not spec:
        return LinuxHost()
    from baregpu.mockgpu.machine import create_host

    return create_host(spec, options)


@contextmanager
def mocked(spec: str, options: str) -> Iterator[None]:
    """Meanwhile, the names of GPUs mean those of another mock machine. It is kept for next time if it still works."""
    cpu, outer = device("cpu"), REGISTRY.opened
    idle = _idle_mocks.pop((spec, options), None)
    mock, opened = idle or (_create_host(spec, options), Opened({"cpu": cpu}))
    _hosts.append(mock)
    REGISTRY.opened = opened
    try:
        yield
    finally:
        _hosts.pop()
        REGISTRY.opened = outer
    # Work that nobody waited for may have a fault or a finding to report.
    working = [each for each in opened.devices.values() if each.failure is None]
    for each in working:
        each.synchronize()
    if len(working) == len(opened.devices):
        _idle_mocks[spec, options] = mock, opened


def probe(family: str) -> list[Candidate]:
    candidates: list[Candidate] = importlib.import_module(DRIVERS[family]).probe(host())
    return [_for_emulator(each) if _runs_on_emulator(each.chip) else each for each in candidates]


def _runs_on_emulator(chip: str) -> bool:
    if isinstance(mock := host(), LinuxHost):
        return False
    from baregpu.mockgpu.host import MockHost
    from baregpu.mockgpu.spec import ENGINE_CHIPS

    engine = mock.fabric.options.engine if isinstance(mock, MockHost) else None
    return engine is not None and chip in ENGINE_CHIPS[engine.name]


def _for_emulator(candidate: Candidate) -> Candidate:
    """The driver cannot tell what runs its kernels, so the compiler hears of it from here."""

    def open_device() -> Device:
        opened = candidate.open()
        opened.chip = replace(opened.chip, plain_kernels=True)
        return opened

    return replace(candidate, open=open_device)


def device(name: str | Device | None = None) -> Device:
    """The device called `name`, such as "cpu" or "amd:0", opened on first use.

    The default is BAREGPU_DEVICE, otherwise the first usable GPU, otherwise "cpu".
    """
    return REGISTRY.device(name)


def is_mock(name: str) -> bool:
    return name != "cpu" and not isinstance(host(), LinuxHost)


REGISTRY.probe = probe
REGISTRY.is_mock = lambda device: device.name != "cpu" and not isinstance(device.host, LinuxHost)
