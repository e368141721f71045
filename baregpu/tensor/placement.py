"""Where a tensor is: on one device, or on a group of them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from baregpu.hcq.device import Device
from baregpu.hcq.registry import REGISTRY


class DeviceGroup:
    """Two or more devices, in order. Made by `place_of`, so that equal groups are the same object."""

    __slots__ = ("__weakref__", "devices", "name")

    def __init__(self, devices: tuple[Device, ...]) -> None:
        self.devices = devices
        self.name = ",".join(device.name for device in devices)

    def __len__(self) -> int:
        return len(self.devices)

    def __iter__(self) -> Iterator[Device]:
        return iter(self.devices)

    def __copy__(self) -> DeviceGroup:
        return self

    def __deepcopy__(self, memo: object) -> DeviceGroup:
        return self

    def __repr__(self) -> str:
        return f"<DeviceGroup {self.name}>"

    def __str__(self) -> str:
        return self.name


Place = Device | DeviceGroup
Devices = str | Place | Sequence[str | Device]
"""A name may list several devices, with commas."""
DeviceLike = Devices | None


class Sharding(NamedTuple):
    devices: tuple[Device, ...]
    axis: int | None
    """None if each device holds the whole tensor."""
    sizes: tuple[int, ...] | None
    """How much of the axis each device holds."""


_groups: weakref.WeakValueDictionary[tuple[Device, ...], DeviceGroup] = weakref.WeakValueDictionary()
_groups_lock = threading.Lock()


def place_of(devices: tuple[Device, ...]) -> Place:
    if len(devices) == 1:
        return devices[0]
    if not devices:
        raise ValueError("a list of devices must not be empty")
    if len(set(devices)) < len(devices):
        repeated = next(device for device in devices if devices.count(device) > 1)
        raise ValueError(f"{repeated} comes twice among the devices {', '.join(map(str, devices))}")
    with _groups_lock:
        return _groups.setdefault(devices, DeviceGroup(devices))


def members(place: Place) -> tuple[Device, ...]:
    return place.devices if isinstance(place, DeviceGroup) else (place,)


def resolve(device: DeviceLike) -> Place:
    if isinstance(device, (Device, DeviceGroup)):
        return device
    if isinstance(device, str) and "," in device:
        device = [name.strip() for name in device.split(",")]
    elif not isinstance(device, (list, tuple)):
        return REGISTRY.device(device)  # type: ignore[arg-type]
    if None in device:
        raise TypeError("a list of devices holds names such as 'amd:0', not None")
    return place_of(tuple(map(REGISTRY.device, device)))
