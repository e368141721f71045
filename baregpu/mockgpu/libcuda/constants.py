"""The numbers of cuda.h that the mock knows."""

import enum


class Result(enum.IntEnum):
    """CUDA_ERROR_*"""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    PEER_ACCESS_UNSUPPORTED = 217
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    PEER_ACCESS_ALREADY_ENABLED = 704
    HOST_MEMORY_ALREADY_REGISTERED = 712
    HOST_MEMORY_NOT_REGISTERED = 713
    ILLEGAL_INSTRUCTION = 715
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    NOT_SUPPORTED = 801
    UNKNOWN = 999


class DeviceAttribute(enum.IntEnum):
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


CU_STREAM_NON_BLOCKING = 1
CU_MEMHOSTALLOC_PORTABLE = 1
CU_MEMHOSTALLOC_DEVICEMAP = 2
CU_MEMHOSTREGISTER_PORTABLE = 1
CU_MEMHOSTREGISTER_DEVICEMAP = 2


class Failure(Exception):
    """A call fails. The caller gets the bare status; the reason goes to the machine's log."""

    def __init__(self, result: Result, reason: str = "") -> None:
        super().__init__(reason)
        self.result = result


def require(condition: object, reason: str, result: Result = Result.INVALID_VALUE) -> None:
    if not condition:
        raise Failure(result, reason)
