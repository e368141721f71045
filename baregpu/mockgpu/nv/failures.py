"""How a channel fails: the robust-channel error that hardware would raise, and the cause in words."""

from __future__ import annotations

import enum
import traceback
from typing import NamedTuple

from baregpu.mockgpu.diagnostics import BufferNames
from baregpu.mockgpu.engine.errors import IllegalInstruction, InvalidLaunch
from baregpu.mockgpu.memory import FaultReason, MemoryFault


class Xid(enum.IntEnum):
    """ROBUST_CHANNEL_* of nverror.h."""

    GR_EXCEPTION = 13
    MMU_FAULT = 31
    PBDMA_ERROR = 32
    COPY_ERROR = 39
    GR_CLASS_ERROR = 69


class Refused(Exception):
    """Something that hardware rejects or gets wrong, or that the mock does not model."""

    xid: Xid


class HostError(Refused):
    xid = Xid.PBDMA_ERROR


class CopyError(Refused):
    xid = Xid.COPY_ERROR


class ClassError(Refused):
    xid = Xid.GR_CLASS_ERROR


class LaunchError(Refused):
    xid = Xid.GR_EXCEPTION


class Failure(NamedTuple):
    xid: Xid
    text: str
    fault: MemoryFault | None
    """With MMU_FAULT, its address, kind of access and reason. With GR_EXCEPTION, a warp's bad access, if any."""


def explain(error: Exception, buffers: BufferNames) -> Failure:
    xid, parts = Xid.GR_EXCEPTION, [str(error)]
    fault = error if isinstance(error, MemoryFault) else None
    if fault:
        if fault.reason in (FaultReason.UNMAPPED, FaultReason.PERMISSION):
            xid = Xid.MMU_FAULT
        parts.append(buffers.describe(fault.address))
    elif isinstance(error, Refused):
        xid = error.xid
    elif not isinstance(error, IllegalInstruction | InvalidLaunch):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        parts = [f"the mock itself failed: {error!r} at {frame.filename}:{frame.lineno}"]
    parts += getattr(error, "__notes__", ())
    return Failure(xid, ", ".join(filter(None, parts)), fault)
