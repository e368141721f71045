"""NVIDIA GPUs through libcuda's driver API: a fallback, and a baseline. docs/cuda.md explains the choices."""

import errno
import functools

from baregpu.core.chips import CHIPS
from baregpu.core.errors import DeviceUnavailable, Error
from baregpu.core.units import format_bytes
from baregpu.drivers.nv import cards
from baregpu.drivers.nv.cuda.api import LIBRARY, Api, Attribute, CallFailed, Status
from baregpu.hcq.device import Device
from baregpu.hcq.registry import Candidate
from baregpu.hcq.sensors import Sensors
from baregpu.host.interface import Host

NAME_BYTES = 256
AFTER_FORK = "if a parent process used libcuda before it forked, use multiprocessing's 'spawn' start method"
NO_GPU = (Status.CUDA_ERROR_NO_DEVICE, Status.CUDA_ERROR_STUB_LIBRARY)


def probe(host: Host) -> list[Candidate]:
    """libcuda's devices, in its own order. This initialises the library, but makes no context."""
    if cards.module_must_stay_unloaded(host):
        return []
    try:
        api = Api(host)
        api.call("cuInit", 0)
        return [_candidate(host, api, number) for number in range(api.get("cuDeviceGetCount"))]
    except OSError as error:
        if error.errno == errno.ENOENT:
            return []
        return [_unusable(f"{error.strerror}; install an NVIDIA driver of version 525 or later")]
    except CallFailed as error:
        if error.status in NO_GPU:
            return []
        remedy = AFTER_FORK if error.status == Status.CUDA_ERROR_NOT_INITIALIZED else "see whether `nvidia-smi` works"
        return [_unusable(f"{error}; {remedy}")]


def _candidate(host: Host, api: Api, number: int) -> Candidate:
    name, handle = f"cuda:{number}", api.get("cuDeviceGet", number)
    attribute = functools.partial(api.attribute, handle)
    chip = f"sm_{attribute(Attribute.COMPUTE_CAPABILITY_MAJOR)}{attribute(Attribute.COMPUTE_CAPABILITY_MINOR)}"
    total = api.get("cuDeviceTotalMem_v2", handle)
    description = (
        f"{api.text('cuDeviceGetName', NAME_BYTES, handle)}, {attribute(Attribute.MULTIPROCESSOR_COUNT)} SMs, "
        f"{format_bytes(total)}, "
        f"PCI {api.text('cuDeviceGetPCIBusId', NAME_BYTES, handle).lower()}, libcuda {api.version()}"
    )
    problem = None
    if chip not in CHIPS:
        known = ", ".join(known.name for known in CHIPS.values() if known.vendor == "nv")
        problem = f"baregpu compiles for {known}, and not for {chip}"
    elif not attribute(Attribute.UNIFIED_ADDRESSING) or not attribute(Attribute.CAN_USE_64_BIT_STREAM_MEM_OPS):
        problem = "libcuda offers no unified addressing or no 64-bit stream memory operations on it; update the driver"

    def open_device() -> Device:
        from baregpu.drivers.nv.cuda.device import CudaDevice

        try:
            return CudaDevice(host, name, CHIPS[chip], api, handle)
        except Error as error:
            raise DeviceUnavailable(f"{name} cannot be opened: {error}") from None

    # The other readings are NVML's, or need a context.
    return Candidate(name, chip, description, open_device, problem, lambda: Sensors(memory_total_bytes=total))


def _unusable(problem: str) -> Candidate:
    def refuse() -> Device:
        raise DeviceUnavailable(f"cuda:0 cannot be used: {problem}")

    return Candidate("cuda:0", "unknown", LIBRARY, refuse, problem)
