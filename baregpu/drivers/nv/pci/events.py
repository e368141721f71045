"""What the GSP says unasked (kernel_gsp.c)."""

import collections
import ctypes
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from baregpu.autogen import nv_gsp as gsp
from baregpu.core import settings
from baregpu.core.errors import DeviceUnavailable
from baregpu.drivers.nv.pci.rings import Record

KEPT_LINES = 16
StructT = TypeVar("StructT", bound=ctypes.Structure)


def name_of(function: int) -> str:
    return (
        gsp.FUNCTION_NAMES.get(function, f"message {function:#x}")
        .removeprefix("NV_VGPU_MSG_")
        .removeprefix("FUNCTION_")
    )


def parse(kind: type[StructT], record: Record) -> StructT:
    if len(record.payload) < ctypes.sizeof(kind):
        raise DeviceUnavailable(
            f"the GSP's {name_of(record.function)} has {len(record.payload)} bytes, not {ctypes.sizeof(kind)}"
        )
    return kind.from_buffer_copy(record.payload)


class ChannelError(NamedTuple):
    """Why the GSP has shut a channel down."""

    xid: int
    address: int
    """Of a memory fault."""


class Events:
    """An event is handled twice if Ctrl-C comes just after the first time."""

    def __init__(self) -> None:
        self.initialised = False
        self.sequencer: Callable[[bytes], None] | None = None
        self.errors: dict[int, ChannelError] = {}
        """By channel id. The first one is kept, as later ones follow from it."""
        self.log: collections.deque[str] = collections.deque(maxlen=KEPT_LINES)

    def handle(self, record: Record) -> None:
        match record.function:
            case gsp.NV_VGPU_MSG_EVENT_GSP_INIT_DONE:
                if record.result:
                    raise DeviceUnavailable(f"the GSP's firmware failed to start, with status {record.result:#x}")
                self.initialised = True
            case gsp.NV_VGPU_MSG_EVENT_GSP_RUN_CPU_SEQUENCER:
                if self.sequencer is None:
                    raise DeviceUnavailable("the GSP asks for the CPU sequencer outside its boot")
                self.sequencer(record.payload)
            case gsp.NV_VGPU_MSG_EVENT_OS_ERROR_LOG:
                entry = parse(gsp.rpc_os_error_log_v17_00, record)
                text = bytes(entry.errString).partition(b"\0")[0].decode(errors="replace")
                self._note(f"Xid {entry.exceptType}: {' '.join(text.split())}")
            case gsp.NV_VGPU_MSG_EVENT_RC_TRIGGERED:
                found = parse(gsp.rpc_rc_triggered_v17_02, record)
                address = found.mmuFaultAddrHi << 32 | found.mmuFaultAddrLo
                self._note(
                    f"channel {found.chid} on engine {found.nv2080EngineType} was shut down: Xid {found.exceptType}, "
                    f"fault of type {found.mmuFaultType} at {address:#x}"
                )
                self.errors.setdefault(found.chid, ChannelError(found.exceptType, address))
            case gsp.NV_VGPU_MSG_EVENT_MMU_FAULT_QUEUED:
                # It is for a driver that serves page faults. We ask for none, so the channel's end follows.
                self._note("a memory fault was queued")

    def _note(self, line: str) -> None:
        self.log.append(line)
        if settings.debugging("rpc"):
            settings.log("rpc", line)
