"""RM's calls. The kernel driver takes them as ioctls, and the card's firmware takes the same ones as RPCs."""

import ctypes
import itertools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, NewType

from baregpu.autogen import nv_status
from baregpu.autogen.nv_abi import Abi
from baregpu.core import settings
from baregpu.core.errors import DeviceUnavailable, OutOfMemory

Handle = NewType("Handle", int)
FIRST_HANDLE = 0x5C000001
"""A client names its own objects. This is clear of the ranges that RM keeps for those that it names."""
EXHAUSTED = (nv_status.NV_ERR_NO_MEMORY, nv_status.NV_ERR_INSUFFICIENT_RESOURCES)


class RmError(DeviceUnavailable):
    """A call that RM refused."""

    status = 0


class Server(NamedTuple):
    """Who takes the calls, for messages."""

    name: str
    hint: str
    topic: str
    """Of BAREGPU_DEBUG."""


KERNEL_DRIVER = Server("NVIDIA's driver", "`sudo dmesg` may say why", "ioctl")


def check(call: str, status: int, argument: ctypes.Structure | None = None, server: Server = KERNEL_DRIVER) -> None:
    """Raises unless `status` is NV_OK. The message names both."""
    name = nv_status.NAMES.get(status, "an unknown status")
    if settings.debugging(server.topic):
        members = ((field[0], getattr(argument, field[0])) for field in getattr(argument, "_fields_", ()))
        shown = [f"{member}={value:#x}" for member, value in members if isinstance(value, int) and value]
        settings.log(server.topic, " ".join([call, *shown, "->", name]))
    if status in EXHAUSTED:
        raise OutOfMemory(f"{server.name} refused {call}: {name} ({status:#x})")
    if status:
        error = RmError(f"{server.name} refused {call}: {name} ({status:#x}); {server.hint}")
        error.status = status
        raise error


class Rm(ABC):
    """One client of RM, and its tree of objects."""

    client: Handle
    server = KERNEL_DRIVER

    def __init__(self, abi: Abi) -> None:
        self.abi = abi
        self._handles = itertools.count(FIRST_HANDLE)

    @abstractmethod
    def send_alloc(self, parent: Handle, new: Handle, number: int, parameters: ctypes.Structure | None) -> int:
        """Like the other two, it returns RM's status."""

    @abstractmethod
    def send_control(self, target: Handle, command: int, parameters: ctypes.Structure) -> int: ...

    @abstractmethod
    def send_free(self, parent: Handle, target: Handle) -> int: ...

    def alloc(self, parent: Handle, number: int, parameters: ctypes.Structure | None = None) -> Handle:
        """A new object of the class with that number."""
        new = Handle(next(self._handles))
        name = self.abi.CLASS_NAMES.get(number, f"class {number:#x}")
        try:
            check(f"RM_ALLOC of {name}", self.send_alloc(parent, new, number, parameters), parameters, self.server)
        except KeyboardInterrupt:  # Python raises it as the call returns, so the object may exist.
            self.send_free(parent, new)
            raise
        return new

    def control(self, target: Handle, name: str, **members: Any) -> Any:
        """The control that NVIDIA's headers call `name`. Returns its parameters, as RM left them."""
        kind = getattr(self.abi, f"{name}_PARAMS", None) or getattr(self.abi, f"{name.replace('_CMD', '')}_PARAMS")
        parameters = kind(**members)
        check(name, self.send_control(target, getattr(self.abi, name), parameters), parameters, self.server)
        return parameters

    def free(self, parent: Handle, target: Handle) -> None:
        """Its children go with it."""
        check("RM_FREE", self.send_free(parent, target), server=self.server)
