"""The part of cuda.h that we use. Handles and device pointers are plain integers."""

import enum
from typing import Any

from baregpu.core.errors import Error
from baregpu.host.interface import Host
from baregpu.native.loader import ffi

LIBRARY = "libcuda.so.1"

PROTOTYPES = {
    "cuInit": "unsigned",
    "cuDriverGetVersion": "int *",
    "cuGetErrorName": "int, char **",
    "cuGetErrorString": "int, char **",
    "cuDeviceGetCount": "int *",
    "cuDeviceGet": "int *, int",
    "cuDeviceGetAttribute": "int *, int, int",
    "cuDeviceGetName": "char *, int, int",
    "cuDeviceGetPCIBusId": "char *, int, int",
    "cuDeviceTotalMem_v2": "size_t *, int",
    "cuDevicePrimaryCtxRetain": "uintptr_t *, int",
    "cuCtxSetCurrent": "uintptr_t",
    "cuMemGetInfo_v2": "size_t *, size_t *",
    "cuMemAlloc_v2": "uint64_t *, size_t",
    "cuMemFree_v2": "uint64_t",
    "cuMemHostAlloc": "uintptr_t *, size_t, unsigned",
    "cuMemFreeHost": "uintptr_t",
    "cuMemHostRegister_v2": "uintptr_t, size_t, unsigned",
    "cuMemHostUnregister": "uintptr_t",
    "cuMemHostGetDevicePointer_v2": "uint64_t *, uintptr_t, unsigned",
    "cuDeviceCanAccessPeer": "int *, int, int",
    "cuCtxEnablePeerAccess": "uintptr_t, unsigned",
    "cuModuleLoadData": "uintptr_t *, char *",
    "cuModuleUnload": "uintptr_t",
    "cuModuleGetFunction": "uintptr_t *, uintptr_t, char *",
    "cuFuncGetAttribute": "int *, int, uintptr_t",
    "cuFuncSetAttribute": "uintptr_t, int, int",
    "cuStreamCreate": "uintptr_t *, unsigned",
    "cuStreamDestroy_v2": "uintptr_t",
    "cuStreamQuery": "uintptr_t",
    "cuStreamSynchronize": "uintptr_t",
    "cuStreamWriteValue32_v2": "uintptr_t, uint64_t, uint32_t, unsigned",
    "cuStreamWriteValue64_v2": "uintptr_t, uint64_t, uint64_t, unsigned",
    "cuMemcpyAsync": "uint64_t, uint64_t, size_t, uintptr_t",
    "cuMemsetD32Async": "uint64_t, unsigned, size_t, uintptr_t",
    "cuLaunchKernel": f"uintptr_t, {'unsigned, ' * 7}uintptr_t, void **, void **",
}
"""The parameters of each exported symbol. All return a CUresult."""

CU_STREAM_NON_BLOCKING = 1
CU_MEMHOSTALLOC_PORTABLE = 1
CU_MEMHOSTALLOC_DEVICEMAP = 2
CU_MEMHOSTREGISTER_PORTABLE = 1
CU_MEMHOSTREGISTER_DEVICEMAP = 2


class Status(enum.IntEnum):
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NOT_INITIALIZED = 3
    CUDA_ERROR_STUB_LIBRARY = 34
    CUDA_ERROR_NO_DEVICE = 100
    CUDA_ERROR_NOT_READY = 600
    CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704


class Attribute(enum.IntEnum):
    """CU_DEVICE_ATTRIBUTE_*"""

    MULTIPROCESSOR_COUNT = 16
    UNIFIED_ADDRESSING = 41
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
    CAN_USE_64_BIT_STREAM_MEM_OPS = 122


class FunctionAttribute(enum.IntEnum):
    """CU_FUNC_ATTRIBUTE_*"""

    MAX_THREADS_PER_BLOCK = 0
    SHARED_SIZE_BYTES = 1
    MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class CallFailed(Error):
    status = 0


class Api:
    """libcuda's functions. Each call releases the GIL, and uses the calling thread's current context."""

    def __init__(self, host: Host) -> None:
        self.addresses = {name: host.find_function(LIBRARY, name) for name in PROTOTYPES}
        self.functions = {name: ffi.cast(f"int(*)({PROTOTYPES[name]})", at) for name, at in self.addresses.items()}

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.functions[name](*arguments):
            error = CallFailed(f"{name} failed with {self.describe(status)}")
            error.status = status
            raise error

    def get(self, name: str, *arguments: Any) -> int:
        """Call a function whose first parameter receives its result."""
        result = ffi.new(ffi.typeof(self.functions[name]).args[0])
        self.call(name, result, *arguments)
        return int(result[0])

    def text(self, name: str, limit: int, device: int) -> str:
        result = ffi.new("char[]", limit + 1)
        self.call(name, result, limit, device)
        return _decode(result)

    def attribute(self, device: int, attribute: Attribute) -> int:
        return self.get("cuDeviceGetAttribute", attribute, device)

    def version(self) -> str:
        major, minor = divmod(self.get("cuDriverGetVersion"), 1000)
        return f"{major}.{minor // 10}"

    def describe(self, status: int) -> str:
        name, meaning = ffi.new("char **"), ffi.new("char **")
        if self.functions["cuGetErrorName"](status, name) or self.functions["cuGetErrorString"](status, meaning):
            return f"status {status}"
        return f"{_decode(name[0])} ({status}: {_decode(meaning[0])})"


def _decode(text: Any) -> str:
    return bytes(ffi.string(text)).decode(errors="replace")
