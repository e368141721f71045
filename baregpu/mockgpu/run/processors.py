"""Where Linux's interface to programs differs between x86-64 and AArch64."""

import platform
from typing import NamedTuple

from baregpu.core.errors import Error


class Processor(NamedTuple):
    triple: str
    elf_machine: int
    base_version: str
    """Of glibc's oldest symbols."""
    stat_mode: int
    stat_device: int
    """Offsets in struct stat."""
    system_calls: dict[str, int]


# asm/unistd_64.h and asm-generic/unistd.h
_SYSTEM_CALLS = {
    **{"read": (0, 63), "close": (3, 57), "fstat": (5, 80), "mmap": (9, 222), "mprotect": (10, 226)},
    **{"munmap": (11, 215), "rt_sigprocmask": (14, 135), "ioctl": (16, 29), "sched_yield": (24, 124)},
    **{"mremap": (25, 216), "madvise": (28, 233), "getpid": (39, 172), "socket": (41, 198), "connect": (42, 203)},
    **{"recvfrom": (45, 207), "sendmsg": (46, 211), "recvmsg": (47, 212), "fcntl": (72, 25)},
    **{"clock_gettime": (228, 113), "openat": (257, 56), "newfstatat": (262, 79), "readlinkat": (267, 78)},
    **{"faccessat": (269, 48), "ppoll": (271, 73), "pipe2": (293, 59), "seccomp": (317, 277), "statx": (332, 291)},
    **{"faccessat2": (439, 439)},
}
_ONLY_X86_64 = {"open": 2, "stat": 4, "lstat": 6, "poll": 7, "access": 21, "readlink": 89}

X86_64 = Processor(
    triple="x86_64-unknown-linux-gnu",
    elf_machine=62,
    base_version="GLIBC_2.2.5",
    stat_mode=24,
    stat_device=40,
    system_calls={name: numbers[0] for name, numbers in _SYSTEM_CALLS.items()} | _ONLY_X86_64,
)
AARCH64 = Processor(
    triple="aarch64-unknown-linux-gnu",
    elf_machine=183,
    base_version="GLIBC_2.17",
    stat_mode=16,
    stat_device=32,
    system_calls={name: numbers[1] for name, numbers in _SYSTEM_CALLS.items()},
)
PROCESSORS = {"x86_64": X86_64, "aarch64": AARCH64}


def host_processor() -> Processor:
    if platform.machine() not in PROCESSORS or platform.libc_ver()[0] != "glibc":
        raise Error("`mock run` needs Linux with glibc, on x86-64 or AArch64")
    return PROCESSORS[platform.machine()]
