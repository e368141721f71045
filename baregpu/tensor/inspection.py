"""What the Array API standard lets a program ask about its namespace."""

from typing import Any

from baregpu.core.dtypes import DTYPES, DType
from baregpu.hcq.device import Device
from baregpu.hcq.registry import REGISTRY
from baregpu.tensor.arithmetic import DEFAULT_FLOAT, DEFAULT_INTEGER
from baregpu.tensor.dtype_functions import isdtype
from baregpu.tensor.placement import DeviceLike, resolve
from baregpu.tensor.shapes import MAX_RANK
from baregpu.tensor.tensor import API_VERSIONS

__array_api_version__ = API_VERSIONS[-1]


class NamespaceInfo:
    """Every device has the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        return REGISTRY.device()

    def devices(self) -> list[Device]:
        """Opens the usable devices, except the cards that this would boot: those only if one is the default."""
        usable = [each.name for each in REGISTRY.candidates() if each.problem is None and not each.bare]
        return list(dict.fromkeys([self.default_device(), *map(REGISTRY.device, usable)]))

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType | None]:
        _check(device)
        integers = dict.fromkeys(["integral", "indexing"], DEFAULT_INTEGER)
        return {"real floating": DEFAULT_FLOAT, "complex floating": None, **integers}

    def dtypes(self, *, device: DeviceLike = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        """Only those that the standard names, as it demands."""
        _check(device)
        standard = {name: dtype for name, dtype in DTYPES.items() if not dtype.is_narrow}
        return {name: dtype for name, dtype in standard.items() if kind is None or isdtype(dtype, kind)}


def _check(device: DeviceLike) -> None:
    if device is not None:
        resolve(device)


def __array_namespace_info__() -> NamespaceInfo:
    return NamespaceInfo()
