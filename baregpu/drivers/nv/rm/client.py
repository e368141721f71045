"""A client of the kernel driver, with one GPU open (arch/nvalloc/unix/src/escape.c)."""

import contextlib
import ctypes
import errno
from collections.abc import Iterator

from baregpu.autogen import nv_abi
from baregpu.core.errors import DeviceUnavailable, OutOfMemory
from baregpu.core.units import CpuAddress
from baregpu.drivers.nv.rm.files import CONTROL_NODE, escape, gpu_node, open_node
from baregpu.drivers.nv.rm.interface import Handle, Rm, check
from baregpu.drivers.nv.rm.probing import Node
from baregpu.host.interface import DeviceFile, Host
from baregpu.host.memory import Mapping, Registers


class Client(Rm):
    def __init__(self, host: Host, node: Node, undo: contextlib.ExitStack) -> None:
        """`undo` closes its files, and with them RM frees all its objects."""
        super().__init__(nv_abi.select(node.version))
        self._host = host
        self._node = node
        self.control_file = undo.enter_context(contextlib.closing(open_node(host, CONTROL_NODE)))
        root = self.abi.NVOS64_PARAMETERS(hClass=self.abi.NV01_ROOT_CLIENT)
        escape(self.control_file, "RM_ALLOC", root)
        check("RM_ALLOC of NV01_ROOT_CLIENT", root.status)
        self.client = root.hObjectNew
        # RM knows a GPU only while somebody has its file open.
        self._gpu_file = undo.enter_context(contextlib.closing(self.open_gpu_file()))
        self.instance = self.control(
            self.client, "NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2", gpuId=node.gpu_id
        ).deviceInstance

    def open_gpu_file(self) -> DeviceFile:
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(contextlib.closing(open_node(self._host, gpu_node(self._node.minor))))
            escape(file, "REGISTER_FD", self.abi.nv_ioctl_register_fd_t(ctl_fd=self.control_file.fd))
            undo.pop_all()
        return file

    def send_alloc(self, parent: Handle, new: Handle, number: int, parameters: ctypes.Structure | None) -> int:
        request = self.abi.NVOS64_PARAMETERS(hRoot=self.client, hObjectParent=parent, hObjectNew=new, hClass=number)
        if parameters is not None:
            request.pAllocParms, request.paramsSize = ctypes.addressof(parameters), ctypes.sizeof(parameters)
        return self._send("RM_ALLOC", request)

    def send_control(self, target: Handle, command: int, parameters: ctypes.Structure) -> int:
        request = self.abi.NVOS54_PARAMETERS(hClient=self.client, hObject=target, cmd=command)
        request.params, request.paramsSize = ctypes.addressof(parameters), ctypes.sizeof(parameters)
        return self._send("RM_CONTROL", request)

    def send_free(self, parent: Handle, target: Handle) -> int:
        return self._send(
            "RM_FREE", self.abi.NVOS00_PARAMETERS(hRoot=self.client, hObjectParent=parent, hObjectOld=target)
        )

    def pin(self, device: Handle, address: CpuAddress, size: int) -> Handle:
        """A memory object made of this process's own pages (RmAllocOsDescriptor)."""
        abi, new = self.abi, Handle(next(self._handles))
        wanted = abi.NVOS02_PARAMETERS(
            hRoot=self.client,
            hObjectParent=device,
            hObjectNew=new,
            hClass=abi.NV01_MEMORY_SYSTEM_OS_DESCRIPTOR,
            flags=abi.NVOS02_FLAGS.encode(
                PHYSICALITY="NONCONTIGUOUS", LOCATION="PCI", COHERENCY="CACHED", MAPPING="NO_MAP"
            ),
            pMemory=address,
            limit=size - 1,
        )
        request = abi.nv_ioctl_nvos02_parameters_with_fd(params=wanted, fd=-1)
        try:
            escape(self._gpu_file, "RM_ALLOC_MEMORY", request)
        except KeyboardInterrupt:  # as in `alloc`
            self.send_free(device, new)
            raise
        check("RM_ALLOC_MEMORY", request.params.status, request.params)
        return new

    def map(self, device: Handle, memory: Handle, size: int, *, host: bool) -> Mapping:
        with self._file_showing(device, memory, size, host) as file:
            return file.map(0, size)

    def map_registers(self, device: Handle, registers: Handle, size: int) -> Registers:
        with self._file_showing(device, registers, size, host=False) as file:
            return file.map_registers(0, size)

    @contextlib.contextmanager
    def _file_showing(self, device: Handle, memory: Handle, size: int, host: bool) -> Iterator[DeviceFile]:
        """A file takes one mapping, which outlives it. It is a control file for host memory, and else the GPU's."""
        with contextlib.closing(open_node(self._host, CONTROL_NODE) if host else self.open_gpu_file()) as file:
            wanted = self.abi.NVOS33_PARAMETERS(hClient=self.client, hDevice=device, hMemory=memory, length=size)
            request = self.abi.nv_ioctl_nvos33_parameters_with_fd(params=wanted, fd=file.fd)
            escape(self.control_file, "RM_MAP_MEMORY", request)
            check("RM_MAP_MEMORY", request.params.status, request.params)
            try:
                yield file
            except OSError as error:
                failure = OutOfMemory if error.errno == errno.ENOMEM else DeviceUnavailable
                raise failure(f"cannot map the memory of NVIDIA's driver: {error.strerror}") from None

    def _send(self, name: str, request: ctypes.Structure) -> int:
        escape(self.control_file, name, request)
        return int(request.status)
