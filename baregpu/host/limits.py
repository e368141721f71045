"""How much memory Linux will let this process have: the machine's, and that of its control groups."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from baregpu.core.units import KIB
from baregpu.host.interface import Host

UNLIMITED = 1 << 62
"""Version 1 states the lack of a limit as a number just below 2^63."""


class CgroupFiles(NamedTuple):
    root: str
    limit: str
    usage: str
    stat_prefix: str


CGROUP_V1 = CgroupFiles("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
CGROUP_V2 = CgroupFiles("/sys/fs/cgroup", "memory.max", "memory.current", "")


class MemoryGroup(NamedTuple):
    folder: str
    files: CgroupFiles
    limit: int


def memory_groups(host: Host) -> list[MemoryGroup]:
    """Our control group and its ancestors, as far as they limit memory."""
    groups = []
    for controllers, path in re.findall(r"^\d+:([^:]*):(/.*)$", host.optional_text("/proc/self/cgroup"), re.MULTILINE):
        if controllers and "memory" not in controllers.split(","):
            continue
        files = CGROUP_V1 if controllers else CGROUP_V2
        for level in (PurePosixPath(path), *PurePosixPath(path).parents):
            folder = f"{files.root}{level}".rstrip("/")
            limit = _number(host.optional_text(f"{folder}/{files.limit}"))
            if limit is not None and limit < UNLIMITED:
                groups.append(MemoryGroup(folder, files, limit))
    return groups


def available_memory(host: Host, groups: Sequence[MemoryGroup] = ()) -> int | None:
    """Bytes that can be touched now, with the page cache given up; None if the machine does not say."""
    kibibytes = _number(host.optional_text("/proc/meminfo"), "MemAvailable:")
    amounts = [] if kibibytes is None else [kibibytes * KIB]
    for folder, files, limit in groups:
        stat = host.optional_text(f"{folder}/memory.stat")
        cache = sum(_number(stat, files.stat_prefix + name) or 0 for name in ("active_file", "inactive_file"))
        amounts.append(max(limit - (_number(host.optional_text(f"{folder}/{files.usage}")) or 0) + cache, 0))
    return min(amounts, default=None)


def _number(text: str, label: str = "") -> int | None:
    match = re.search(rf"^{label} *(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else None
