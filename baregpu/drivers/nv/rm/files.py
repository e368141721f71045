"""The kernel driver's device files, and what they tell without a GPU being opened (kernel-open/nvidia/nv.c)."""

import ctypes
import errno
import os

from baregpu.core.errors import DeviceUnavailable, OutOfMemory
from baregpu.host.interface import DeviceFile, Host

CONTROL_NODE = "/dev/nvidiactl"
UVM_NODE = "/dev/nvidia-uvm"
IOCTL_READ_WRITE = 3 << 30


def gpu_node(minor: int) -> str:
    return f"/dev/nvidia{minor}"


def missing(path: str, options: str) -> str:
    return f"{path} is missing; run `sudo nvidia-modprobe {options}`, or give the container `--gpus all`"


def denied(path: str) -> str:
    return f"this user may not open {path}; join its group with `sudo usermod -aG $(stat -c %G {path}) $USER`"


def open_node(host: Host, path: str) -> DeviceFile:
    try:
        return host.open(path)
    except OSError as error:
        raise DeviceUnavailable(f"cannot open {path}: {error.strerror}; `baregpu devices` may say why") from None


def ioctl(file: DeviceFile, name: str, request: int, argument: ctypes.Structure) -> None:
    while True:
        try:
            file.ioctl(request, argument)
            return
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise OutOfMemory(f"NVIDIA's driver has no memory for {name}") from None
            if error.errno not in (errno.EINTR, errno.EAGAIN):
                cause = os.strerror(error.errno or errno.EIO)
                raise DeviceUnavailable(f"NVIDIA's driver refused {name}: {cause}; `sudo dmesg` may say why") from None


def escape(file: DeviceFile, name: str, argument: ctypes.Structure) -> None:
    """The ioctl NV_ESC_`name`, whose number holds the size of its argument."""
    from baregpu.autogen import nv_rm

    number = getattr(nv_rm, f"NV_ESC_{name}")
    ioctl(file, name, IOCTL_READ_WRITE | ctypes.sizeof(argument) << 16 | nv_rm.NV_IOCTL_MAGIC << 8 | number, argument)
