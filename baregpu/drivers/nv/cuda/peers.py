"""Memory that is not a context's own. With unified addressing, it has the same address everywhere."""

import threading
from collections import Counter

from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import CpuAddress, GpuAddress, align_up
from baregpu.drivers.nv.cuda.api import CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CallFailed, Status
from baregpu.drivers.nv.cuda.context import Context
from baregpu.hcq.allocator import Window
from baregpu.host.interface import Host
from baregpu.host.memory import PAGE_BYTES

# libcuda registers a range once, for all its contexts.
_users: Counter[tuple[Host, int]] = Counter()
_users_lock = threading.Lock()


def enable_access(context: Context, peer: Context) -> bool:
    if not context.get("cuDeviceCanAccessPeer", context.device, peer.device):
        return False
    try:
        context.call("cuCtxEnablePeerAccess", peer.handle, 0)
    except CallFailed as error:  # Another library may have been first, or the GPU has too many peers.
        return error.status == Status.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
    return True


def register(host: Host, context: Context, address: CpuAddress, size: int) -> Window:
    """Ordinary pages of this process."""
    key = host, address

    def close() -> None:
        with _users_lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                context.call("cuMemHostUnregister", address)

    with _users_lock:
        if key not in _users:
            flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP
            context.call("cuMemHostRegister_v2", address, align_up(size, PAGE_BYTES), flags)
        _users[key] += 1
    try:
        # The feeder polls a signal at the address at which the stream stores it.
        if context.get("cuMemHostGetDevicePointer_v2", address, 0) != address:
            raise DeviceUnavailable("here libcuda gives other devices' host memory a second address, so it is unusable")
    except BaseException:
        close()
        raise
    return Window(GpuAddress(address), close)
