"""The mock's /dev, /sys and /proc, written to a folder so that Linux itself serves most calls on them."""

import os
import stat
from pathlib import Path

from baregpu.mockgpu.host import DeviceNode, Link, MockHost, Text
from baregpu.mockgpu.run.protocol import MARK

SHOWN_PREFIXES = (
    *("/dev/kfd/", "/dev/dri/", "/dev/nvidia", "/dev/vfio/", "/proc/driver/nvidia"),
    *("/sys/class/kfd/", "/sys/class/drm/", "/sys/devices/virtual/kfd/", "/sys/dev/char/226:"),
    *("/sys/module/amdgpu/", "/sys/module/nvidia", "/sys/bus/pci/", "/sys/devices/pci"),
    *("/dev/kgsl", "/sys/class/kgsl/"),
)
"""Under these a client sees the mock's files, and none of the real machine's, whatever GPUs the mock has."""


def write_tree(host: MockHost, root: Path) -> None:
    root.mkdir()
    for name, entry in host.entries().items():
        path = Path(f"{root}{name}")
        if isinstance(entry, set):
            path.mkdir(exist_ok=True)
        elif isinstance(entry, Link):
            path.symlink_to(entry.target)
        elif isinstance(entry, Text) and entry.fixed:
            path.write_text(entry.show())
            path.chmod(0o444)
        elif isinstance(entry, Text):
            os.mknod(path, stat.S_IFSOCK)
            mark(path, 0o444, 0)
        elif isinstance(entry, DeviceNode):
            os.mknod(path, stat.S_IFSOCK)
            # Root may open any file, so it is the server that refuses.
            mark(path, 0o666 if entry.permitted else 0, entry.number)
    # A listing of /dev has the real machine's other nodes too.
    for real in Path("/dev").iterdir():
        if not f"{real}/".startswith(SHOWN_PREFIXES):
            Path(f"{root}{real}").symlink_to(real)


def mark(socket: Path | int, permissions: int, device_number: int) -> None:
    os.chmod(socket, MARK | permissions)
    os.utime(socket, (0, device_number))
