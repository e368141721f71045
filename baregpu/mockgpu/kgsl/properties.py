"""Properties (kgsl_ioctl_device_getproperty, adreno_getproperty, adreno_setproperty), and the always-on counter."""

from __future__ import annotations

import ctypes
import errno
from collections import Counter

from baregpu.autogen import a6xx, kgsl
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.kgsl import board, memstore
from baregpu.mockgpu.kgsl.arguments import read_exactly
from baregpu.mockgpu.kgsl.board import Board
from baregpu.mockgpu.kgsl.submission import Submission
from baregpu.mockgpu.user_memory import Caller

ADDRESS_BITS = 48
WORD = ctypes.c_uint32
AT_LEAST = {
    kgsl.KGSL_PROP_MMU_ENABLE: 1,
    kgsl.KGSL_PROP_HIGHEST_BANK_BIT: board.HIGHEST_BANK_BIT,
    kgsl.KGSL_PROP_MIN_ACCESS_LENGTH: board.MIN_ACCESS_BYTES,
    kgsl.KGSL_PROP_UBWC_MODE: board.UBWC_MODE,
}
"""Words for which the caller may offer more room than they need."""


class Properties:
    def __init__(self, machine: Board, submission: Submission, user: Caller) -> None:
        self._submission, self._user = submission, user
        self._counters: Counter[tuple[int, int]] = Counter()
        values = {
            kgsl.KGSL_PROP_DEVICE_INFO: kgsl.kgsl_devinfo(
                device_id=1, chip_id=machine.chip_id, mmu_enabled=1, gmem_sizebytes=board.GMEM_BYTES
            ),
            kgsl.KGSL_PROP_DEVICE_SHADOW: kgsl.kgsl_shadowprop(
                gpuaddr=memstore.ADDRESS,
                size=memstore.BYTES,
                flags=kgsl.KGSL_FLAGS_INITIALIZED | kgsl.KGSL_FLAGS_PER_CONTEXT_TIMESTAMPS,
            ),
            kgsl.KGSL_PROP_VERSION: kgsl.kgsl_version(
                drv_major=kgsl.KGSL_VERSION_MAJOR, drv_minor=kgsl.KGSL_VERSION_MINOR
            ),
        }
        self._values = {
            **{name: bytes(value) for name, value in values.items()},
            **{name: bytes(WORD(value)) for name, value in AT_LEAST.items()},
            kgsl.KGSL_PROP_INTERRUPT_WAITS: bytes(WORD(1)),
            kgsl.KGSL_PROP_DEVICE_BITNESS: bytes(WORD(ADDRESS_BITS)),
            kgsl.KGSL_PROP_UCHE_GMEM_VADDR: bytes(ctypes.c_uint64(board.UCHE_GMEM_ADDRESS)),
        }

    def get(self, args: kgsl.kgsl_device_getproperty) -> None:
        if args.type == kgsl.KGSL_PROP_GPU_RESET_STAT:
            context = self._submission.context(self._read_word(args))
            self._user.write(args.value, bytes(WORD(context.reset_status)))
            context.reset_status = kgsl.KGSL_CTX_STAT_NO_ERROR
            return
        value = self._values.get(args.type)
        if value is None:
            raise Refusal(errno.EINVAL, f"Linux 4.9 lacks property {args.type:#x}, or the mock does not model it")
        if args.sizebytes < len(value) or (args.sizebytes > len(value) and args.type not in AT_LEAST):
            reason = f"property {args.type:#x} has {len(value)} bytes, not {args.sizebytes} (adreno_getproperty)"
            raise Refusal(errno.EINVAL, reason)
        self._user.write(args.value, value)

    def set(self, args: kgsl.kgsl_device_getproperty) -> None:
        """These are checked, and change nothing: the mock has no clocks."""
        if args.type == kgsl.KGSL_PROP_PWRCTRL:
            self._read_word(args)
        elif args.type in (kgsl.KGSL_PROP_PWR_CONSTRAINT, kgsl.KGSL_PROP_L3_PWR_CONSTRAINT):
            layout = kgsl.kgsl_device_constraint
            self._constrain(read_exactly(self._user, layout, args.value, args.sizebytes, "adreno_setproperty"))
        else:
            raise Refusal(errno.EINVAL, f"property {args.type:#x} cannot be set (adreno_setproperty)")

    def get_counter(self, args: kgsl.kgsl_perfcounter_get) -> None:
        if (args.groupid, args.countable) != (kgsl.KGSL_PERFCOUNTER_GROUP_ALWAYSON, 0):
            raise Refusal(errno.EINVAL, "the mock models no counter but the always-on one")
        self._counters[args.groupid, args.countable] += 1
        args.offset, args.offset_hi = a6xx.CP_ALWAYS_ON_COUNTER.offset, a6xx.CP_ALWAYS_ON_COUNTER.offset + 1

    def put_counter(self, args: kgsl.kgsl_perfcounter_put) -> None:
        if not self._counters[args.groupid, args.countable]:
            raise Refusal(errno.ENODEV, "this file holds no such counter (adreno_process_perfcounter_del)")
        self._counters[args.groupid, args.countable] -= 1

    def read_counters(self, args: kgsl.kgsl_perfcounter_read) -> None:
        """Older kernels allow it, but a driver cannot count on that."""
        raise Refusal(errno.EPERM, "only the GPU may read counters (adreno_ioctl_perfcounter_read)")

    def _read_word(self, args: kgsl.kgsl_device_getproperty) -> int:
        if args.sizebytes != ctypes.sizeof(WORD):
            raise Refusal(errno.EINVAL, f"property {args.type:#x} is one word, not {args.sizebytes} bytes (kgsl.c)")
        return WORD.from_buffer_copy(self._user.read(args.value, args.sizebytes)).value

    def _constrain(self, constraint: kgsl.kgsl_device_constraint) -> None:
        source = "adreno_set_constraint"
        self._submission.context(constraint.context_id)
        if constraint.type in (kgsl.KGSL_CONSTRAINT_PWRLEVEL, kgsl.KGSL_CONSTRAINT_L3_PWRLEVEL):
            layout = kgsl.kgsl_device_constraint_pwrlevel
            level = read_exactly(self._user, layout, constraint.data, constraint.size, source).level
            if constraint.type == kgsl.KGSL_CONSTRAINT_PWRLEVEL and level >= kgsl.KGSL_CONSTRAINT_PWR_MAXLEVELS:
                raise Refusal(errno.EINVAL, f"the level {level} is neither the lowest nor the highest ({source})")
        elif constraint.type not in (kgsl.KGSL_CONSTRAINT_NONE, kgsl.KGSL_CONSTRAINT_L3_NONE):
            raise Refusal(errno.EINVAL, f"{constraint.type} is no type of constraint ({source})")
