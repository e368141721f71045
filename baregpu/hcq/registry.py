"""Devices by name. The top of the package says where they come from, so no lower layer imports a driver."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from baregpu.core import settings
from baregpu.core.errors import DeviceUnavailable
from baregpu.hcq.device import Device
from baregpu.hcq.sensors import Sensors

FAMILIES = ("amd", "nv", "cuda", "qcom", "cpu")
_NAME = re.compile(r"([a-z]+)(?::(\d{1,4}))?", re.ASCII)


@dataclass(frozen=True)
class Candidate:
    """What probing found. Probing only reads; `open` is the first thing that may change the device."""

    name: str
    """Such as "amd:0". Unusable devices keep their numbers."""
    chip: str
    description: str
    open: Callable[[], Device]
    problem: str | None = None
    """Why it cannot be opened, and the command that mends that."""
    sensors: Callable[[], Sensors] | None = None
    """Reads them without opening the device. Where that cannot be done, leave it out and offer `Device.sensors`."""
    bare: bool = False
    """No kernel driver holds the card, so opening it boots it, and may reset it."""
    spare: bool = False
    """It was kept from a kernel driver that holds other cards, so it is the default only if no other GPU is usable."""


@dataclass
class Opened:
    """What a process has opened on one machine."""

    devices: dict[str, Device] = field(default_factory=dict)
    first_usable: str | None = None


class Registry:
    probe: Callable[[str], list[Candidate]]
    """The devices of one family."""
    is_mock: Callable[[Device], bool]
    """For labelling figures. No driver may ask, so the host does not say."""

    def __init__(self) -> None:
        self.opened = Opened()
        self._lock = threading.Lock()

    def candidates(self) -> list[Candidate]:
        return [candidate for family in FAMILIES for candidate in self.probe(family)]

    def device(self, name: str | Device | None = None) -> Device:
        """Open a device, once per process. The default is BAREGPU_DEVICE, else the first usable GPU, else cpu."""
        if isinstance(name, Device):
            return name
        if name is None:
            name = settings.default_device() or self._default_name()
        if not isinstance(name, str):
            raise TypeError(f"a device is named by a str such as 'cpu' or 'amd:0', not {name!r}")
        return self.opened.devices.get(name) or self._open(name)

    def _default_name(self) -> str:
        if self.opened.first_usable is None:
            self.opened.first_usable = self._first_usable()
        return self.opened.first_usable

    def _first_usable(self) -> str:
        spares = []
        # One family at a time: probing for cuda starts libcuda, which is slow and does not survive a fork.
        for candidate in (each for family in FAMILIES for each in self.probe(family) if each.problem is None):
            if candidate.spare:
                spares.append(candidate.name)
            elif candidate.name != "cpu":
                return candidate.name
        return spares[0] if spares else "cpu"

    def _open(self, name: str) -> Device:
        for device in list(self.opened.devices.values()):
            device.check_process()
        match = _NAME.fullmatch(name.strip().lower())
        if match is None or match[1] not in FAMILIES:
            raise DeviceUnavailable(f"{name[:80]!r} is not a device name; {self._choices()}")
        family, number = match[1], int(match[2] or 0)
        name = "cpu" if (family, number) == ("cpu", 0) else f"{family}:{number}"
        with self._lock:
            if name not in self.opened.devices:
                candidate = next((found for found in self.probe(family) if found.name == name), None)
                if candidate is None:
                    hint = "" if settings.mock_machine() or family != "amd" else " (MOCKGPU=1 adds a mock amd:0)"
                    raise DeviceUnavailable(f"there is no device {name}; {self._choices()}{hint}")
                if candidate.problem is not None:
                    raise DeviceUnavailable(f"{name} cannot be used: {candidate.problem}")
                self.opened.devices[name] = candidate.open()
            return self.opened.devices[name]

    def _choices(self) -> str:
        return f"this machine has {', '.join(candidate.name for candidate in self.candidates())}"


REGISTRY = Registry()
