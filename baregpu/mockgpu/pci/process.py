"""Who the process is, and what the kernel lets it do."""

import errno
from dataclasses import dataclass

from baregpu.core.units import GIB, MIB
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.spec import Options

# include/uapi/linux/capability.h
CAP_IPC_LOCK, CAP_SYS_RAWIO, CAP_SYS_ADMIN = 1 << 14, 1 << 17, 1 << 21
ALL_CAPABILITIES = (1 << 41) - 1
DEFAULT_MEMLOCK_BYTES = 8 * MIB
RAISED_MEMLOCK_BYTES = 16 * GIB
"""systemd's default for a login: an eighth of the machine's memory."""
MEMORY_BYTES = 128 * GIB


@dataclass
class Process:
    root: bool
    capabilities: int
    memlock: int
    locked_down: bool
    sysfs_read_only: bool
    io_uring: bool
    pinned: int = 0

    @classmethod
    def of(cls, options: Options) -> "Process":
        root = not options.user and options.obstacle != "permission"
        dropped = {"capability": CAP_SYS_ADMIN, "memlock": CAP_IPC_LOCK}.get(options.obstacle or "", 0)
        return cls(
            root=root,
            capabilities=ALL_CAPABILITIES & ~dropped if root else 0,
            memlock=DEFAULT_MEMLOCK_BYTES if root or options.obstacle == "memlock" else RAISED_MEMLOCK_BYTES,
            locked_down=options.obstacle == "lockdown",
            sysfs_read_only=options.obstacle == "container",
            io_uring=options.obstacle != "io_uring",
        )

    @property
    def writes_sysfs(self) -> bool:
        return self.root and not self.sysfs_read_only

    def can(self, capability: int) -> bool:
        return bool(self.capabilities & capability)

    def need_admin(self, source: str) -> None:
        if not self.can(CAP_SYS_ADMIN):
            raise Refusal(errno.EPERM, f"this needs CAP_SYS_ADMIN ({source})")

    def need_no_lockdown(self, source: str) -> None:
        if self.locked_down:
            raise Refusal(errno.EPERM, f"Lockdown: direct PCI access is restricted ({source})")

    def charge(self, size: int, source: str) -> None:
        if self.pinned + size > (MEMORY_BYTES if self.can(CAP_IPC_LOCK) else self.memlock):
            raise Refusal(errno.ENOMEM, f"{size} more pinned bytes exceed RLIMIT_MEMLOCK or the machine ({source})")
        self.pinned += size

    def publish(self, host: MockHost) -> None:
        user = 0 if self.root else 1000
        host.add_text("/proc/self/status", f"Name:\tpython\nUid:\t{user}\nCapEff:\t{self.capabilities:016x}\n")
        host.add_text("/proc/self/uid_map", f"{0:10} {0:10} {0xFFFFFFFF:10}\n")
        host.add_text(
            "/proc/self/limits", lambda: f"{'Max locked memory':25} {self.memlock:<20} {self.memlock:<20} bytes\n"
        )
        mode = "ro" if self.sysfs_read_only else "rw"
        host.add_text("/proc/self/mounts", f"sysfs /sys sysfs {mode},nosuid 0 0\ntmpfs /dev/shm tmpfs rw,nosuid 0 0\n")
        modes = "none [integrity] confidentiality" if self.locked_down else "[none] integrity confidentiality"
        host.add_text("/sys/kernel/security/lockdown", f"{modes}\n")
