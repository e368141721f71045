"""What Linux lets this process do, as procfs tells it."""

import re
import struct
from contextlib import closing

from baregpu.host.interface import DeviceFile, Host
from baregpu.host.memory import PAGE_BYTES, Mapping

PAGEMAP = "/proc/self/pagemap"
LOCKDOWN = "/sys/kernel/security/lockdown"
CAP_IPC_LOCK = 14
CAP_SYS_RAWIO = 17
CAP_SYS_ADMIN = 21

# Documentation/admin-guide/mm/pagemap.rst
PAGEMAP_ENTRY_BYTES = 8
PAGEMAP_PRESENT = 1 << 63
PAGEMAP_FRAME_MASK = (1 << 55) - 1

MEMLOCK_REMEDY = (
    "run `sudo prlimit --memlock=unlimited --pid $$` in this shell, or give a container `--ulimit memlock=-1`"
)


def has_capability(host: Host, number: int) -> bool:
    """Towards the whole machine: root in a user namespace has none."""
    if host.optional_text("/proc/self/uid_map").split() not in ([], ["0", "0", "4294967295"]):
        return False
    match = re.search(r"^CapEff:\s*([0-9a-f]+)", host.optional_text("/proc/self/status"), re.MULTILINE)
    return bool(match and int(match[1], 16) >> number & 1)


def pin_limit(host: Host) -> int | None:
    """How many bytes may be pinned, or None for any number."""
    match = re.search(r"^Max locked memory +(\d+)", host.optional_text("/proc/self/limits"), re.MULTILINE)
    return int(match[1]) if match and not has_capability(host, CAP_IPC_LOCK) else None


def lockdown(host: Host) -> str | None:
    """The kernel's lockdown mode, if it is in one."""
    match = re.search(r"\[(\w+)\]", host.optional_text(LOCKDOWN))
    return match[1] if match and match[1] != "none" else None


def sysfs_is_read_only(host: Host) -> bool:
    modes = re.findall(r"^\S+ /sys sysfs (r[ow])\b", host.optional_text("/proc/self/mounts"), re.MULTILINE)
    return modes[-1:] == ["ro"]


def page_frames(pagemap: DeviceFile, mapping: Mapping) -> list[int]:
    """The physical page number behind each page: 0 if there is none, or without CAP_SYS_ADMIN."""
    count = mapping.size // PAGE_BYTES
    data = pagemap.read(mapping.address // PAGE_BYTES * PAGEMAP_ENTRY_BYTES, count * PAGEMAP_ENTRY_BYTES)
    entries = struct.unpack(f"={count}Q", data.ljust(count * PAGEMAP_ENTRY_BYTES, b"\0"))
    return [entry & PAGEMAP_FRAME_MASK if entry & PAGEMAP_PRESENT else 0 for entry in entries]


def sees_physical_addresses(host: Host) -> bool:
    page = host.allocate(PAGE_BYTES)
    try:
        page.view()[0] = 1
        with closing(host.open_for_reading(PAGEMAP)) as pagemap:
            return all(page_frames(pagemap, page))
    except OSError:
        return False
    finally:
        page.unmap()
