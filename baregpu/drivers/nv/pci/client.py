"""RM's calls as RPCs (nouveau's r535/alloc.c and ctrl.c). The firmware cannot follow a pointer in the parameters."""

import ctypes
from typing import Any

from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_gsp_rm, nv_rpc
from baregpu.autogen.nv_abi import Abi
from baregpu.core.errors import DeviceUnavailable
from baregpu.drivers.nv.pci.events import name_of, parse
from baregpu.drivers.nv.pci.rpc import CALL_SECONDS, LONG_SECONDS, Rpc
from baregpu.drivers.nv.rm.interface import Handle, Rm, Server, check

OWN_CLIENT = Handle(0xC1D00000)
NO_PROCESS = 0xFFFFFFFF
FIRMWARE_BRANCH = 570


class FirmwareAbi(Abi):
    """The kernel driver's names, and those that only the firmware has."""

    def __getattr__(self, name: str) -> Any:
        for module in (nv_gsp_rm, nv_rpc):
            if not name.startswith("_") and hasattr(module, name):
                return getattr(module, name)
        return super().__getattr__(name)


class RpcClient(Rm):
    server = Server("the GSP", "BAREGPU_DEBUG=rpc shows what led to it", "rpc")

    def __init__(self, rpc: Rpc, client: Handle) -> None:
        """A client that exists, such as the firmware's own."""
        super().__init__(FirmwareAbi(FIRMWARE_BRANCH))
        self.client = client
        self._rpc = rpc

    @classmethod
    def create(cls, rpc: Rpc) -> "RpcClient":
        rm = cls(rpc, OWN_CLIENT)
        parameters = rm.abi.NV0000_ALLOC_PARAMETERS(hClient=rm.client, processID=NO_PROCESS)
        status = rm.send_alloc(rm.client, rm.client, rm.abi.NV01_ROOT, parameters)
        check("RM_ALLOC of NV01_ROOT", status, parameters, rm.server)
        return rm

    def send_alloc(self, parent: Handle, new: Handle, number: int, parameters: ctypes.Structure | None) -> int:
        body = b"" if parameters is None else bytes(parameters)
        header = gsp.rpc_gsp_rm_alloc_v03_00(
            hClient=self.client, hParent=parent, hObject=new, hClass=number, paramsSize=len(body)
        )
        reply = self._rpc.exchange(gsp.NV_VGPU_MSG_FUNCTION_GSP_RM_ALLOC, bytes(header) + body)
        return int(parse(type(header), reply).status or reply.result)

    def send_control(self, target: Handle, command: int, parameters: ctypes.Structure) -> int:
        size = ctypes.sizeof(parameters)
        header = gsp.rpc_gsp_rm_control_v03_00(hClient=self.client, hObject=target, cmd=command, paramsSize=size)
        seconds = LONG_SECONDS if command == self.abi.NVA06F_CTRL_CMD_STOP_CHANNEL else CALL_SECONDS
        reply = self._rpc.exchange(gsp.NV_VGPU_MSG_FUNCTION_GSP_RM_CONTROL, bytes(header) + bytes(parameters), seconds)
        if status := parse(type(header), reply).status or reply.result:
            return int(status)
        body = reply.payload[ctypes.sizeof(header) :]
        if len(body) < size:
            raise DeviceUnavailable(f"the GSP's {name_of(reply.function)} {command:#x} has {len(body)} of {size} bytes")
        ctypes.memmove(ctypes.addressof(parameters), body, size)
        return 0

    def send_free(self, parent: Handle, target: Handle) -> int:
        call = gsp.rpc_free_v03_00(gsp.NVOS00_PARAMETERS_v03_00(hRoot=self.client, hObjectOld=target))
        return self._rpc.exchange(gsp.NV_VGPU_MSG_FUNCTION_FREE, bytes(call), LONG_SECONDS).result
