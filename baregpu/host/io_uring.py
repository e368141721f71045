"""Long-term pins, from io_uring's registered buffers: Linux pins those with FOLL_LONGTERM (io_uring/rsrc.c).

No request is ever submitted.
"""

import ctypes
import os

from baregpu.autogen import io_uring
from baregpu.core.units import CpuAddress
from baregpu.host.interface import PinTable

# The same on x86-64 and AArch64.
SYS_IO_URING_SETUP = 425
SYS_IO_URING_REGISTER = 427

_IoVector = ctypes.c_size_t * 2
_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


class RegisteredBuffers(PinTable):
    def __init__(self, slots: int) -> None:
        parameters = io_uring.io_uring_params()
        self._fd = _system_call(SYS_IO_URING_SETUP, 1, ctypes.addressof(parameters))
        empty = (_IoVector * slots)()
        table = io_uring.io_uring_rsrc_register(nr=slots, data=ctypes.addressof(empty))
        try:
            self._register(io_uring.IORING_REGISTER_BUFFERS2, table)
        except OSError:
            self.close()
            raise

    def pin(self, slot: int, address: CpuAddress, size: int) -> None:
        vector = _IoVector(address, size)
        update = io_uring.io_uring_rsrc_update2(offset=slot, data=ctypes.addressof(vector), nr=1)
        self._register(io_uring.IORING_REGISTER_BUFFERS_UPDATE, update)

    def unpin(self, slot: int) -> None:
        self.pin(slot, CpuAddress(0), 0)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def _register(self, operation: int, argument: ctypes.Structure) -> None:
        _system_call(SYS_IO_URING_REGISTER, self._fd, operation, ctypes.addressof(argument), ctypes.sizeof(argument))


def _system_call(*words: int) -> int:
    result: int = _libc.syscall(*map(ctypes.c_long, words))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
