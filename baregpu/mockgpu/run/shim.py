"""The library that is preloaded into every client. It holds no policy: the server decides (protocol.py)."""

import ctypes
import errno
import fcntl
import mmap
import os
import signal
import socket
import stat
import time
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import NamedTuple

from baregpu.host.memory import PROT_READ_WRITE
from baregpu.mockgpu.pages import MREMAP_FIXED, MREMAP_MAYMOVE
from baregpu.mockgpu.run import protocol
from baregpu.mockgpu.run.linker import link
from baregpu.mockgpu.run.processors import Processor
from baregpu.mockgpu.run.tree import SHOWN_PREFIXES
from baregpu.native import llvm

MAX_FOLDER_BYTES = 80  # A socket's whole path has at most 107.
MAX_PATH_BYTES = 1024  # The mock has no longer one, and the copy lies on the client's stack.
SA_SIGINFO, SA_ONSTACK, SA_RESTART = 0x4, 0x0800_0000, 0x1000_0000
AT_FDCWD, AT_SYMLINK_NOFOLLOW = -100, 0x100
STATX_TYPE_MODE_MTIME = 0x43  # Linux may leave out what the caller did not ask for.
HOOK_PREFIX = "hook."
"""LLVM would take a function that is named like one of libc's for that one."""


class Hook(NamedTuple):
    """How to wrap a function, by the positions of its arguments."""

    path: int | None
    after: str = ""
    """Which `after_` function of paths.ll sees the result."""
    extra: int = 1
    lists: bool = False
    """It lists a folder, and so gets the tree's /dev too."""


def _each(names: str, hook: Hook) -> dict[str, Hook]:
    return dict.fromkeys(names.split(), hook)


FUNCTIONS = {
    **_each("open open64 __open_2 __open64_2", Hook(0, "open")),
    **_each("openat openat64 __openat_2 __openat64_2", Hook(1, "open", 2)),
    **_each("fopen fopen64", Hook(0, "fopen")),
    **_each("stat stat64 lstat lstat64", Hook(0, "stat")),
    **_each("fstat fstat64", Hook(None, "stat")),
    **_each("fstatat fstatat64", Hook(1, "stat", 2)),
    **_each("statx", Hook(1, "statx", 4)),
    **_each("realpath __realpath_chk canonicalize_file_name", Hook(0, "realpath")),
    **_each("poll ppoll __poll_chk __ppoll_chk", Hook(None, "poll")),
    **_each("access eaccess euidaccess readlink __readlink_chk chdir freopen freopen64", Hook(0)),
    **_each("opendir scandir scandir64", Hook(0, lists=True)),
    **_each("statfs statfs64 getxattr lgetxattr listxattr llistxattr", Hook(0)),
    **_each("faccessat readlinkat __readlinkat_chk", Hook(1)),
}
SYSTEM_CALLS = {
    **FUNCTIONS,
    "newfstatat": FUNCTIONS["fstatat"],
    "faccessat2": FUNCTIONS["faccessat"],
}
"""Those of them that the processor has are wrapped in syscall(3)."""
OLD_STAT_FUNCTIONS: dict[str, tuple[str, list[object]]] = {
    "__xstat": ("newfstatat", [AT_FDCWD, "%a1", "%a2", 0]),
    "__lxstat": ("newfstatat", [AT_FDCWD, "%a1", "%a2", AT_SYMLINK_NOFOLLOW]),
    "__fxstatat": ("newfstatat", ["%a1", "%a2", "%a3", "%a4"]),
    "__fxstat": ("fstat", ["%a1", "%a2", 0, 0]),
}
"""What programs built before glibc 2.33 call. Later versions hide them from dlsym."""
_LOOKED_UP = ["syscall", "ioctl", "mmap", "mmap64", "fork", *FUNCTIONS]
_ARGUMENTS = [f"%a{index}" for index in range(6)]


def build(folder: Path, processor: Processor) -> bytes:
    """The shared library for the run that keeps its files in `folder`."""
    features = "-outline-atomics" if processor.triple.startswith("aarch64") else ""
    code = llvm.compile_cached(_source(processor), llvm.Target(processor.triple, "", features))
    strings = {
        "folder": bytes(folder),
        "tree": bytes(folder / protocol.TREE),
        "shown_prefixes": b"".join(prefix.encode() + b"\0" for prefix in SHOWN_PREFIXES),
    }
    return link(
        code,
        data={name: string + b"\0" for name, string in strings.items()},
        export_prefix=HOOK_PREFIX,
        initialiser="initialise",
        needed=("libdl.so.2", "libc.so.6"),
    )


def _source(processor: Processor) -> str:
    files = ("calls.ll", "symbols.ll", "paths.ll", "pages.ll")
    text = "".join(Path(__file__).with_name(name).read_text() for name in files)
    parts = [Template(text).substitute(_constants(processor)), _table(), _syscall_hook(processor)]
    for name, hook in FUNCTIONS.items():
        find = f"call ptr @next(i64 {_LOOKED_UP.index(name)})"
        parts.append(
            _wrapper(f"@hook.{name}", hook, "bitcast ptr @any_realpath to ptr" if name == "realpath" else find)
        )
    for name, (call, arguments) in OLD_STAT_FUNCTIONS.items():
        parts += [
            f"define i64 @hook.{name}{suffix}({_list(_ARGUMENTS)}) {{\n"
            f"  %result = call i64 @system.{call}({_list([*arguments, 0, 0])})\n  ret i64 %result\n}}"
            for suffix in ("", "64")
        ]
    return "\n".join(parts)


def _list(arguments: Sequence[object]) -> str:
    return ", ".join(f"i64 {argument}" for argument in arguments)


def _table() -> str:
    names = "".join(f'@name.{name} = private constant [{len(name) + 1} x i8] c"{name}\\00"\n' for name in _LOOKED_UP)
    rows = ", ".join(f"%hook {{ ptr @name.{name}, ptr @hook.{name}, ptr null }}" for name in _LOOKED_UP)
    return f"{names}@hooks = internal global [{len(_LOOKED_UP)} x %hook] [{rows}]"


def _wrapper(name: str, hook: Hook, find: str, number: int | None = None) -> str:
    """Every argument travels as a whole register, so one signature fits all. `number` goes before them."""
    lines, arguments, asked, used = [], list(_ARGUMENTS), "%a0", "%a0"
    if hook.path is not None:
        asked, used = arguments[hook.path], "%path"
        arguments[hook.path] = used
        lines.append(f"%buffer = alloca [{MAX_FOLDER_BYTES + len(protocol.TREE) + MAX_PATH_BYTES + 8} x i8]")
        lines.append(f"%path = call i64 @redirect(i64 {asked}, ptr %buffer, i1 {hook.lists:d})")
    if hook.after == "statx":
        arguments[3] = "%mask"
        lines.append(f"%mask = or i64 %a3, {STATX_TYPE_MODE_MTIME}")
    lines.append(f"%function = {find}")
    lines.append(
        f"%result = call i64 (i64, ...) %function({_list(arguments if number is None else [number, *arguments])})"
    )
    if hook.after:
        lines.append(
            f"%final = call i64 @after_{hook.after}({_list(['%result', asked, used, _ARGUMENTS[hook.extra]])})"
        )
    lines.append(f"ret i64 {'%final' if hook.after else '%result'}")
    linkage = "" if number is None else "internal"
    return f"define {linkage} i64 {name}({_list(_ARGUMENTS)}) noinline {{\n  " + "\n  ".join(lines) + "\n}"


def _syscall_hook(processor: Processor) -> str:
    find, numbers = f"call ptr @next(i64 {_LOOKED_UP.index('syscall')})", processor.system_calls
    wrapped = {name: f"@system.{name}" for name in numbers if name in SYSTEM_CALLS}
    parts = [_wrapper(function, SYSTEM_CALLS[name], find, numbers[name]) for name, function in wrapped.items()]
    targets, everything = wrapped | {"ioctl": "@hook.ioctl", "mmap": "@hook.mmap"}, _list(["%number", *_ARGUMENTS])
    parts.append(f"define i64 @hook.syscall({everything}) {{")
    parts.append(f"  switch i64 %number, label %pass [{' '.join(f'i64 {numbers[n]}, label %{n}' for n in targets)}]")
    for name, function in targets.items():
        parts.append(f"{name}:\n  %{name}.result = call i64 {function}({_list(_ARGUMENTS)})\n  ret i64 %{name}.result")
    # A jump, because some system calls return on another stack.
    parts.append(f"pass:\n  %next = {find}\n  %result = musttail call i64 %next({everything})\n  ret i64 %result\n}}")
    return "\n".join(parts)


def _constants(processor: Processor) -> dict[str, object]:
    borrowed = (
        (errno, "EINTR EMFILE ENODEV ENOSYS ENXIO"),
        (fcntl, "F_SETFD"),
        (mmap, "MADV_DONTFORK MAP_ANONYMOUS MAP_SHARED PROT_READ"),
        (os, "O_CLOEXEC"),
        (signal, "SIGSEGV SIG_SETMASK"),
        (socket, "AF_UNIX MSG_CMSG_CLOEXEC MSG_DONTWAIT MSG_NOSIGNAL"),
        (time, "CLOCK_MONOTONIC"),
    )
    modes = {
        "S_IFREG": stat.S_IFREG,
        "S_IFCHR": stat.S_IFCHR,
        "MARKED_MASK": stat.S_IFMT(0xFFFF) | protocol.MARK,
        "MARKED_SOCKET": stat.S_IFSOCK | protocol.MARK,
    }
    return {
        **{name: int(getattr(module, name)) for module, names in borrowed for name in names.split()},
        **{name: ctypes.c_int16(mode).value for name, mode in modes.items()},
        **{f"SYS_{name}": number for name, number in processor.system_calls.items()},
        **{f"CALL_{call.name}": call.value for call in protocol.Call},
        **{f"ORDER_{order.name}": order.value for order in protocol.Order},
        **{f"HOOK_{name}": index for index, name in enumerate(_LOOKED_UP)},
        **{"STAT_BYTES": 144, "STAT_INODE": 8, "STAT_MODIFIED": 88},
        **{"STAT_MODE": processor.stat_mode, "STAT_DEVICE": processor.stat_device},
        **{"STATX_MODE": 28, "STATX_MODIFIED": 112, "STATX_DEVICE": 128},
        "HOOK_COUNT": len(_LOOKED_UP),
        "BASE_VERSION": processor.base_version,
        "BASE_VERSION_BYTES": len(processor.base_version) + 1,
        "SPAWNER": protocol.SPAWNER,
        "SPAWNER_FORMAT_BYTES": len(f"%s/{protocol.SPAWNER}") + 1,
        "SOCKET_TYPE": int(socket.SOCK_SEQPACKET | socket.SOCK_CLOEXEC),
        "MAX_PATH_BYTES": MAX_PATH_BYTES,
        "GENERIC_IOCTLS": 0x5400,  # Those of terminals and of any file, such as FIOCLEX
        "MAP_PRIVATE_ANONYMOUS": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS,
        "PROT_READ_WRITE": PROT_READ_WRITE,
        "MREMAP_TO": MREMAP_MAYMOVE | MREMAP_FIXED,
        "SEGV_ACCERR": 2,
        "FAULT_FLAGS": SA_SIGINFO | SA_ONSTACK | SA_RESTART,
        "FAULT_RETRIES": 4096,  # One for each thread that a move can catch
        "STACK_GAP_BYTES": 2 * mmap.PAGESIZE,
    }
