"""RM's tree of objects, and its roots: clients, devices and subdevices (rs_client.c, device.c, subdevice.c)."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.nvrm.process import Adapter, DriverFile, Process
from baregpu.mockgpu.nvrm.status import Failed

if TYPE_CHECKING:
    from baregpu.mockgpu.nvrm.spaces import VaSpace

FIRST_GENERATED_HANDLE = 0xCAF00000  # RS_UNIQUE_HANDLE_BASE

Kind = TypeVar("Kind", bound="Resource")
Handler = TypeVar("Handler", bound=Callable[[Any, Any], None])

CONTROLS: dict[int, Callable[[Any, Any], None]] = {}
"""By command: what takes the object and its parameters."""


def control(*commands: int) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        CONTROLS.update(dict.fromkeys(commands, handler))
        return handler

    return register


def class_name(number: int) -> str:
    return rm.CLASS_NAMES.get(number, f"class {number:#x}")


class Site(NamedTuple):
    """Where a new object goes."""

    parent: Resource
    handle: int
    number: int
    """Of its class."""


class Resource:
    """A subclass's constructor takes a Site and the allocation's parameters, and changes nothing if it fails."""

    parents: ClassVar[tuple[type[Resource], ...]] = ()
    parameters: ClassVar[str | None] = None
    parameters_optional: ClassVar[bool] = False
    """These three are the class's entry in resource_list.h."""
    interfaces: ClassVar[tuple[int, ...]] = ()
    """The upper halves of the commands that it takes."""

    process: Process
    client: Client
    device: Device

    def __init__(self, site: Site, params: Any = None) -> None:
        self.parent, self.handle, self.number = site
        self.process, self.client = site.parent.process, site.parent.client
        if not isinstance(site.parent, Client):
            self.device = site.parent.device
        self.dependants: dict[Resource, None] = {}
        """Its children, and all else that is freed before it is."""
        self.needs: list[Resource] = [site.parent]

    def __str__(self) -> str:
        return f"{class_name(self.number)} {self.handle:#x}"

    @property
    def adapter(self) -> Adapter:
        return self.device.attached_to

    def insert(self) -> None:
        self.client.objects[self.handle] = self
        for needed in self.needs:
            needed.dependants[self] = None

    def free(self) -> None:
        while self.dependants:
            next(reversed(self.dependants)).free()
        self.destroy()
        del self.client.objects[self.handle]
        for needed in self.needs:
            needed.dependants.pop(self, None)

    def destroy(self) -> None:
        """Give back what it holds."""


class Client(Resource):
    interfaces = (0x0000,)

    def __init__(self, process: Process, file: DriverFile | None, handle: int) -> None:
        """The firmware's clients have no file."""
        self.process, self.client, self.file = process, self, file
        super().__init__(Site(self, handle, rm.NV01_ROOT_CLIENT))
        self.needs = []
        self.objects: dict[int, Resource] = {}
        self._generated_handles = itertools.count(FIRST_GENERATED_HANDLE)
        process.clients[handle] = self

    def lookup(self, handle: int) -> Resource:
        return self.find(handle, Resource)

    def find(self, handle: int, kind: type[Kind], status: int = nv.NV_ERR_INVALID_OBJECT_HANDLE) -> Kind:
        found = self.objects.get(handle)
        if found is None:
            raise Failed(nv.NV_ERR_OBJECT_NOT_FOUND, f"no object has the handle {handle:#x} (clientGetResourceRef)")
        if not isinstance(found, kind):
            raise Failed(status, f"{found} is no {kind.__name__} (clientGetResourceRefByType)")
        return found

    def new_handle(self, wanted: int) -> int:
        if not wanted:
            return next(handle for handle in self._generated_handles if handle not in self.objects)
        if wanted in self.objects:
            status = nv.NV_ERR_INVALID_OBJECT_HANDLE if wanted == self.handle else nv.NV_ERR_INSERT_DUPLICATE_NAME
            raise Failed(status, f"the handle {wanted:#x} is taken (clientValidateNewResourceHandle)")
        return wanted

    def destroy(self) -> None:
        del self.process.clients[self.handle]
        for key in [key for key in self.process.os_events if key[0] == self.handle]:
            self.process.os_events.pop(key).active = False


class Device(Resource):
    parents = (Client,)
    parameters, parameters_optional = "NV0080_ALLOC_PARAMETERS", True
    interfaces = (0x0080,)

    def __init__(self, site: Site, params: rm.NV0080_ALLOC_PARAMETERS | None) -> None:
        super().__init__(site)
        params = params or rm.NV0080_ALLOC_PARAMETERS()
        adapters = self.process.adapters.values()
        adapter = next((each for each in adapters if each.attached and each.instance == params.deviceId), None)
        if not adapter:
            reason = f"no GPU whose node is open has the device instance {params.deviceId} (deviceConstruct)"
            raise Failed(nv.NV_ERR_INVALID_CLASS, reason)
        if not adapter.open_nodes:
            reason = f"the process has not opened /dev/nvidia{adapter.gpu.minor} (nv_is_gpu_accessible)"
            raise Failed(nv.NV_ERR_INSUFFICIENT_PERMISSIONS, reason)
        self.device, self.attached_to = self, adapter
        self.va_mode = params.vaMode
        self.default_space: VaSpace | None = None


class Subdevice(Resource):
    parents = (Device,)
    parameters, parameters_optional = "NV2080_ALLOC_PARAMETERS", True
    interfaces = (0x2080,)

    def __init__(self, site: Site, params: rm.NV2080_ALLOC_PARAMETERS | None) -> None:
        super().__init__(site)
        if params and params.subDeviceId:
            raise Failed(nv.NV_ERR_INVALID_CLASS, "without SLI there is only subdevice 0 (subdeviceConstruct)")
        self.notify_actions: dict[int, int] = {}
