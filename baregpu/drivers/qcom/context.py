"""A draw context: KGSL runs its commands in order, and numbers them with 32-bit timestamps."""

import contextlib
import ctypes
import errno
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from baregpu.autogen import kgsl
from baregpu.drivers.qcom.file import KgslError, KgslFile
from baregpu.native.loader import address_of

TIMESTAMPS = 1 << 32
MAX_OUTSTANDING = 32
"""At 50, a submission would block inside KGSL, where a recovery cannot reach it."""
PRIORITY = 12
"""On the lowest of the four ringbuffers, so that the screen can preempt us where preemption is on."""
FLAGS = (
    kgsl.KGSL_CONTEXT_PREAMBLE
    | kgsl.KGSL_CONTEXT_NO_GMEM_ALLOC
    # Otherwise KGSL ends any command after 2 s, and after a fault runs it again or skips it in silence.
    | kgsl.KGSL_CONTEXT_NO_FAULT_TOLERANCE
    | kgsl.KGSL_CONTEXT_NO_SNAPSHOT
    | kgsl.KGSL_CONTEXT_USER_GENERATED_TS
    | kgsl.KGSL_CONTEXT_PWR_CONSTRAINT
    | PRIORITY << kgsl.KGSL_CONTEXT_PRIORITY_SHIFT
    | kgsl.KGSL_CONTEXT_PREEMPT_STYLE_FINEGRAIN << kgsl.KGSL_CONTEXT_PREEMPT_STYLE_SHIFT
)
COMMAND_OBJECT = struct.Struct("<QQQII")
"""kgsl_command_object: offset, address, size, flags and id."""
RESET = "the GPU hung or met a command that it cannot run, and KGSL has reset it"

IndirectBuffer = tuple[int, int]
"""Its address, and its size in bytes."""


class Command(NamedTuple):
    number: int
    buffers: Sequence[IndirectBuffer]


class Context:
    """One thread at a time may issue commands. Any may wait, or ask for the failure."""

    def __init__(self, file: KgslFile) -> None:
        self._file = file
        request = kgsl.kgsl_drawctxt_create(flags=FLAGS)
        file.call(kgsl.IOCTL_KGSL_DRAWCTXT_CREATE, request)
        self.id = request.drawctxt_id
        self.pending: Command | None = None
        """What `send` is to issue. KGSL may have it already, if Ctrl-C has interrupted that."""
        self.issued = 0
        """A count that never wraps. Its low 32 bits are the timestamp."""
        self._retired = 0
        self._failure: str | None = None
        self._ask_for_full_speed()

    def has_room(self) -> bool:
        if not self.failed and self.issued - self._retired >= MAX_OUTSTANDING:
            self._retired = self.retired()
        return not self.failed and self.issued - self._retired < MAX_OUTSTANDING

    def retired(self) -> int:
        request = kgsl.kgsl_cmdstream_readtimestamp_ctxtid(context_id=self.id, type=kgsl.KGSL_TIMESTAMP_RETIRED)
        self._file.call(kgsl.IOCTL_KGSL_CMDSTREAM_READTIMESTAMP_CTXTID, request)
        return self.issued - (self.issued - request.timestamp) % TIMESTAMPS

    def send(self) -> None:
        if (command := self.pending) is None:
            return
        objects = b"".join([COMMAND_OBJECT.pack(0, *buffer, kgsl.KGSL_CMDLIST_IB, 0) for buffer in command.buffers])
        request = kgsl.kgsl_gpu_command(
            cmdlist=address_of(objects),
            cmdsize=COMMAND_OBJECT.size,
            numcmds=len(command.buffers),
            context_id=self.id,
            timestamp=command.number % TIMESTAMPS,
        )
        try:
            self._file.call(kgsl.IOCTL_KGSL_GPU_COMMAND, request)
        except KgslError as error:
            if error.errno != errno.ERANGE:  # That timestamp is taken, so this is the second attempt.
                self.fail(RESET if error.errno == errno.EDEADLK else str(error))
        self.issued, self.pending = command.number, None

    def wait(self, number: int, seconds: float) -> None:
        """Whatever ends the wait, the caller looks at its timeline and for a failure next."""
        milliseconds = max(math.ceil(seconds * 1000), 1)  # 0 would mean for ever
        request = kgsl.kgsl_device_waittimestamp_ctxtid(self.id, number % TIMESTAMPS, milliseconds)
        try:
            self._file.call(kgsl.IOCTL_KGSL_DEVICE_WAITTIMESTAMP_CTXTID, request)
        except KgslError as error:
            if error.errno == errno.EDEADLK:
                self.fail(RESET)

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def fail(self, cause: str) -> None:
        self._failure = self._failure or cause

    def failure(self) -> str | None:
        """A failed context's timestamps all count as retired, so they prove nothing."""
        if self._failure is None:
            # KGSL takes the context's id here, and tells its status only once.
            self._file.get_property(kgsl.KGSL_PROP_GPU_RESET_STAT, status := ctypes.c_uint32(self.id))
            if status.value == kgsl.KGSL_CTX_STAT_GUILTY_CONTEXT_RESET_EXT:
                self.fail(RESET)
        return self._failure

    def destroy(self) -> None:
        """KGSL drops the commands that have not reached the ringbuffer. It gives the rest 30 s, then resets the GPU."""
        self.fail("the context is gone")
        self._file.call(kgsl.IOCTL_KGSL_DRAWCTXT_DESTROY, kgsl.kgsl_drawctxt_destroy(drawctxt_id=self.id))

    def _ask_for_full_speed(self) -> None:
        """The governor would raise the clock only once a short job is over."""
        level = kgsl.kgsl_device_constraint_pwrlevel(level=kgsl.KGSL_CONSTRAINT_PWR_MAX)
        constraint = kgsl.kgsl_device_constraint(
            type=kgsl.KGSL_CONSTRAINT_PWRLEVEL,
            context_id=self.id,
            data=ctypes.addressof(level),
            size=ctypes.sizeof(level),
        )
        with contextlib.suppress(KgslError):
            self._file.set_property(kgsl.KGSL_PROP_PWR_CONSTRAINT, constraint)
