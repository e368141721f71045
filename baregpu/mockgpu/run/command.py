"""Prepares a run, starts the command, and stands in for it until it ends."""

import contextlib
import errno
import glob
import os
import resource
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_E_MACHINE

from baregpu.core import settings
from baregpu.core.errors import Error
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.machine import create_host
from baregpu.mockgpu.run import SHIM, guard, protocol, shim
from baregpu.mockgpu.run.processors import Processor, host_processor
from baregpu.mockgpu.run.server import say
from baregpu.mockgpu.run.spawner import Spawner
from baregpu.mockgpu.run.tree import write_tree
from baregpu.mockgpu.spec import parse_gpus

FINDINGS_STATUS = 1
SIGNAL_STATUS = 128
FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
SI_KERNEL = 0x80
REAL_NODES = ("/dev/kfd", "/dev/dri/*", "/dev/nvidia*", "/dev/vfio/*", "/dev/kgsl*")
START_FAILURES: dict[int | None, str] = {
    errno.ENOENT: "the interpreter that it names was not found",
    errno.ENOEXEC: "it is neither a program nor a script that begins with `#!`",
}


def run(words: Sequence[str]) -> int:
    """The command's exit status. If a signal ended it, the same signal ends this process."""
    host, processor = _machine(), host_processor()
    _check_program(words[0], processor)
    # From here on no signal may skip the clean-up. The command gets the mask that we were given.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*FORWARDED, signal.SIGCHLD})
    folder = _make_folder()
    try:
        (folder / SHIM).write_bytes(shim.build(folder, processor))
        write_tree(host, folder / protocol.TREE)
        spawner = Spawner(host, folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise

    try:
        _guard(processor)
        status = _wait(_start(words, folder, mask))
    finally:
        found = spawner.stop()
    if found:
        say("the sanitizer found errors; its reports are above")
    if status < 0:
        _die_of(-status)
        return SIGNAL_STATUS - status  # A container's first process cannot signal itself.
    return status or (FINDINGS_STATUS if found else 0)


def _machine() -> MockHost:
    spec = settings.mock_machine()
    if not spec:
        raise Error("MOCKGPU is not set; name the machine, as in `MOCKGPU=gfx1100 baregpu mock run -- COMMAND`")
    for gpu in parse_gpus(spec):
        if gpu.pci:
            raise Error(
                f"`mock run` serves only GPUs behind a kernel driver, not {gpu.chip}:pci; write {gpu.chip} in MOCKGPU"
            )
    return create_host(spec, settings.mock_options())


def _check_program(name: str, processor: Processor) -> None:
    path = shutil.which(name)
    if not path:
        problem = "is not an executable file" if os.sep in name and os.path.exists(name) else "was not found"
        raise Error(f"the command {name!r} {problem}")
    if os.stat(path).st_mode & 0o6000:
        raise Error(f"{name!r} is setuid or setgid, and would not load the shim; run `mock run` as that user")
    # A script is not ELF, and Linux says what is wrong with any other file.
    with contextlib.suppress(ELFError, PermissionError), open(path, "rb") as file:
        elf = ELFFile(file)
        if ENUM_E_MACHINE.get(elf["e_machine"]) != processor.elf_machine or elf.elfclass != 64:
            raise Error(f"{name!r} is for another processor; `mock run` needs a native 64-bit program")
        if not any(elf.iter_segments("PT_INTERP")):
            raise Error(f"{name!r} is statically linked; `mock run` needs a dynamically linked program")


def _make_folder() -> Path:
    """Only this user may enter it. LD_PRELOAD cannot quote, and a socket's path is short."""
    for place in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"):
        with contextlib.suppress(OSError):
            if not os.statvfs(place).f_flag & os.ST_NOEXEC:
                folder = Path(tempfile.mkdtemp(prefix="baregpu-", dir=os.path.realpath(place)))
                if len(bytes(folder)) <= shim.MAX_FOLDER_BYTES and not set(str(folder)) & set(" :$"):
                    return folder
                folder.rmdir()
    raise Error("no temporary folder can hold a library; set TMPDIR to a short, writable path without `noexec`")


def _guard(processor: Processor) -> None:
    try:
        guard.forbid_gpu_ioctls(processor)
    except OSError as error:
        if nodes := [node for pattern in REAL_NODES for node in glob.glob(pattern)]:
            reason = f"seccomp is unavailable ({error.strerror}), so the command could reach {nodes[0]}"
            raise Error(f"{reason}; run it in a container without GPUs") from None


def _start(words: Sequence[str], folder: Path, mask: Iterable[int]) -> subprocess.Popen[bytes]:
    def confine() -> None:
        guard.die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        return subprocess.Popen(words, env=_environment(folder), close_fds=False, preexec_fn=confine)
    except OSError as error:
        raise Error(f"cannot start {words[0]!r}: {START_FAILURES.get(error.errno, error.strerror)}") from None


def _environment(folder: Path) -> dict[str, str]:
    """The shim of an enclosing run gives way to ours."""
    others = [name for name in os.environ.get("LD_PRELOAD", "").replace(":", " ").split() if not name.endswith(SHIM)]
    return {**os.environ, "LD_PRELOAD": ":".join([*others, str(folder / SHIM)])}


def _wait(process: subprocess.Popen[bytes]) -> int:
    while (status := process.poll()) is None:
        received = signal.sigwaitinfo({*FORWARDED, signal.SIGCHLD})
        # Ctrl-C comes from the kernel, which sends it to the command too.
        from_keyboard = received.si_code == SI_KERNEL and received.si_signo != signal.SIGHUP
        if received.si_signo in FORWARDED and not from_keyboard:
            process.send_signal(received.si_signo)
    return status


def _die_of(number: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
