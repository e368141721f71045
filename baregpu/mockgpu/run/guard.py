"""What Linux enforces on the command, whether or not it calls through the shim."""

import ctypes
import errno
import os
import signal
import struct

from baregpu.autogen.kgsl import KGSL_IOC_TYPE
from baregpu.mockgpu.run.processors import Processor

PR_SET_PDEATHSIG, PR_SET_NO_NEW_PRIVS = 1, 38
SECCOMP_SET_MODE_FILTER = 1
SECCOMP_FILTER_FLAG_SPEC_ALLOW = 4  # or older kernels slow the program down with mitigations
RETURN_ALLOW, RETURN_ERRNO = 0x7FFF_0000, 0x0005_0000
AUDIT_ARCH_64BIT_LE = 0xC000_0000
NUMBER, ARCHITECTURE, REQUEST = 0, 4, 24  # Offsets in struct seccomp_data
LOAD, AND, JUMP_IF_EQUAL, JUMP_IF_ANY_SET, RETURN = 0x20, 0x54, 0x15, 0x45, 0x06
INSTRUCTION = struct.Struct("<HBBI")
FAMILY_BITS, SIZE_BITS = 0xFF00, 0x3FFF_0000
VFIO = ord(";") << 8
GPU_FAMILIES = (ord("K") << 8, ord("d") << 8, ord("F") << 8, KGSL_IOC_TYPE << 8)
"""KFD, DRM, NVIDIA and KGSL. The console and the framebuffer use two of these letters too, but state no size."""

_libc = ctypes.CDLL(None, use_errno=True)


def die_with_parent() -> None:
    _call("prctl", PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def forbid_gpu_ioctls(processor: Processor) -> None:
    """For good, and in all descendants. The shim never hands one of the mock's ioctls to the kernel."""
    checks: list[tuple[int, int | str, int | str, int]] = [
        (LOAD, 0, 0, ARCHITECTURE),
        (JUMP_IF_EQUAL, 0, "allow", AUDIT_ARCH_64BIT_LE | processor.elf_machine),
        (LOAD, 0, 0, NUMBER),
        (JUMP_IF_EQUAL, 0, "allow", processor.system_calls["ioctl"]),
        (LOAD, 0, 0, REQUEST),
        (AND, 0, 0, FAMILY_BITS | SIZE_BITS),
        (JUMP_IF_EQUAL, "refuse", 0, VFIO),
        (JUMP_IF_ANY_SET, 0, "allow", SIZE_BITS),
        (AND, 0, 0, FAMILY_BITS),
        *((JUMP_IF_EQUAL, "refuse", 0, family) for family in GPU_FAMILIES),
    ]
    labels = {"allow": len(checks), "refuse": len(checks) + 1}
    checks += [(RETURN, 0, 0, RETURN_ALLOW), (RETURN, 0, 0, RETURN_ERRNO | errno.EPERM)]
    code = ctypes.create_string_buffer(len(checks) * INSTRUCTION.size)
    for index, (operation, *targets, value) in enumerate(checks):
        jumps = [labels[target] - index - 1 if isinstance(target, str) else target for target in targets]
        INSTRUCTION.pack_into(code, index * INSTRUCTION.size, operation, *jumps, value)
    program = (ctypes.c_size_t * 2)(len(checks), ctypes.addressof(code))  # struct sock_fprog
    _call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    install = ("syscall", processor.system_calls["seccomp"], SECCOMP_SET_MODE_FILTER)
    try:
        _call(*install, SECCOMP_FILTER_FLAG_SPEC_ALLOW, ctypes.addressof(program))
    except OSError:
        _call(*install, 0, ctypes.addressof(program))


def _call(function: str, *arguments: int) -> None:
    if _libc[function](*map(ctypes.c_long, arguments)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
