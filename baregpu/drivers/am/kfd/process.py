"""What KFD keeps once per process, whatever the number of GPUs: its file, address spaces and event page."""

import ctypes
import errno
import os
import threading
import weakref

from baregpu.autogen import kfd
from baregpu.core import settings
from baregpu.core.errors import DeviceUnavailable
from baregpu.drivers.am.kfd.topology import KFD_DEVICE, Node
from baregpu.host.interface import DeviceFile, Host
from baregpu.host.ioctl import call_driver

OLDEST_ABI = (1, 11)
"""Linux 6.1, the first long-term release that drives gfx11."""
RUNTIME_ENABLE_ABI = (1, 13)
IOCTL_NAMES = {
    number: name.removeprefix("AMDKFD_IOC_") for name, number in vars(kfd).items() if name.startswith("AMDKFD_IOC_")
}
OTHER_RUNTIME = "another runtime, such as ROCm, already uses the GPU in this process; run it in a process of its own"


class KfdError(DeviceUnavailable):
    """A call that KFD refused."""

    errno = 0


class Process:
    def __init__(self, host: Host) -> None:
        self.lock = threading.RLock()
        self.event_page: tuple[int, int] | None = None
        """Its handle and address, once the first GPU has allocated it."""
        self._tracing = settings.debugging("ioctl")
        self._render_files: dict[int, DeviceFile] = {}
        self.file = _open(host, KFD_DEVICE)
        version = kfd.kfd_ioctl_get_version_args()
        self.call(kfd.AMDKFD_IOC_GET_VERSION, version)
        self.abi = (version.major_version, version.minor_version)
        if self.abi[0] != OLDEST_ABI[0] or self.abi < OLDEST_ABI:
            self.file.close()
            raise DeviceUnavailable(
                f"KFD's interface is version {self.abi[0]}.{self.abi[1]}, but baregpu needs "
                f"{OLDEST_ABI[0]}.{OLDEST_ABI[1]} or a later {OLDEST_ABI[0]}.x; use Linux 6.1 or later"
            )

    def call(self, request: int, argument: ctypes.Structure) -> None:
        name = IOCTL_NAMES[request]
        if code := call_driver(self.file, name, request, argument, self._tracing):
            failure = KfdError(f"KFD refused {name}: {os.strerror(code)}; `sudo dmesg` may say why")
            failure.errno = code
            raise failure

    def attach(self, host: Host, node: Node) -> DeviceFile:
        """Give the process an address space on this GPU, and return the render node that owns it."""
        with self.lock:
            if node.gpu_id not in self._render_files:
                self._render_files[node.gpu_id] = self._acquire_vm(host, node)
                if len(self._render_files) == 1:
                    self._enable_runtime()
            # In newer kernels, only this call sets up flat addressing and unaligned access
            # (kfd_device_queue_manager_v11.c). The policies themselves mean nothing after gfx8.
            policy = kfd.kfd_ioctl_set_memory_policy_args(
                gpu_id=node.gpu_id,
                default_policy=kfd.KFD_IOC_CACHE_POLICY_NONCOHERENT,
                alternate_policy=kfd.KFD_IOC_CACHE_POLICY_COHERENT,
            )
            self.call(kfd.AMDKFD_IOC_SET_MEMORY_POLICY, policy)
            return self._render_files[node.gpu_id]

    def _acquire_vm(self, host: Host, node: Node) -> DeviceFile:
        render = _open(host, node.render_node)
        try:
            self.call(kfd.AMDKFD_IOC_ACQUIRE_VM, kfd.kfd_ioctl_acquire_vm_args(drm_fd=render.fd, gpu_id=node.gpu_id))
        except KfdError as error:
            render.close()
            if error.errno == errno.EBUSY:
                raise DeviceUnavailable(OTHER_RUNTIME) from None
            raise
        return render

    def _enable_runtime(self) -> None:
        """Before any queue exists: this also clears what the scheduler kept of an earlier process (kfd_chardev.c)."""
        if self.abi >= RUNTIME_ENABLE_ABI:
            request = kfd.kfd_ioctl_runtime_enable_args(mode_mask=kfd.KFD_RUNTIME_ENABLE_MODE_ENABLE_MASK)
            self.call(kfd.AMDKFD_IOC_RUNTIME_ENABLE, request)


_processes: weakref.WeakKeyDictionary[Host, Process] = weakref.WeakKeyDictionary()
_processes_lock = threading.Lock()


def process_on(host: Host) -> Process:
    with _processes_lock:
        if host not in _processes:
            _processes[host] = Process(host)
        return _processes[host]


def _open(host: Host, path: str) -> DeviceFile:
    try:
        return host.open(path)
    except OSError as error:
        raise DeviceUnavailable(f"cannot open {path}: {error.strerror}; `baregpu devices` may say why") from None
