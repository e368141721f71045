"""The process that holds an emulator, whose errors abort. It runs as a script, and imports nothing of ours.

Ranges that the GPU has mapped are reserved here at the same addresses. A kernel's first touch of one raises SIGSEGV,
whose handler asks the parent for that piece of memory.
"""

import ctypes
import enum
import mmap
import os
import platform
import resource
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

PROT_NONE = 0
MAP_FIXED = 0x10
ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
SA_SIGINFO = 4
FAULT_ADDRESS_OFFSET = 16  # si_addr in siginfo_t
X86_ERROR_CODE_OFFSET = 192  # REG_ERR in ucontext_t
X86_ERROR_WRITE = 2


class Message(enum.IntEnum):
    """What the child sends, each with a detail."""

    NO_LIBRARY = 1  # why
    CLASH = 2  # the start of a range that holds something of the child's own
    TOUCHED = 3  # the address, and whether it is known to be written. The answer is (start, bytes, writable).
    DONE = 4  # the call's result, and the pieces that were written, by their start


Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t)


class SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", Handler),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def _bind_ocelot(library: ctypes.CDLL) -> Callable[..., int]:
    run = library.ptx_run
    run.restype = None
    run.argtypes = (ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p, *[ctypes.c_int] * 7)

    def call(ptx: bytes, arguments: list[int], sizes: list[int]) -> int:
        """Returns how many threads ended soundly: each counts itself through one more argument."""
        threads = ctypes.c_uint64()
        values = (ctypes.c_uint64 * (len(arguments) + 1))(*arguments, ctypes.addressof(threads))
        run(ptx, len(values), values, *sizes)
        return threads.value

    return call


def _bind_remu(library: ctypes.CDLL) -> Callable[..., int]:
    run = library.run_asm
    run.restype = ctypes.c_int32
    run.argtypes = (ctypes.c_char_p, *[ctypes.c_uint32] * 7, ctypes.c_uint64)

    def call(parts: list[tuple[bytes, list[int]]], arguments: int) -> int:
        """Returns the first status that is not 0."""
        return next(filter(None, (run(code, len(code), *sizes, arguments) for code, sizes in parts)), 0)

    return call


BINDINGS = {"ocelot": _bind_ocelot, "remu": _bind_remu}


class Server:
    def __init__(self, connection: Connection, name: str, library: str) -> None:
        self._connection = connection
        self._libc = libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_size_t
        libc.mmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
        libc.munmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t)
        libc.mprotect.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
        self._run = BINDINGS[name](ctypes.CDLL(library))
        self._reserved: set[tuple[int, int]] = set()
        self._pieces: dict[int, tuple[int, bool]] = {}
        """By its start, each one's size and whether it may be written."""
        self._action = SignalAction(handler=Handler(self._on_fault), flags=SA_SIGINFO)
        libc.sigaction(signal.SIGSEGV, ctypes.byref(self._action), None)

    def dispatch(self, ranges: list[tuple[int, int]], arguments: tuple[object, ...]) -> None:
        for start, size in self._reserved - set(ranges):
            self._libc.munmap(start, size)
        for start, size in set(ranges) - self._reserved:
            if self._libc.mmap(start, size, PROT_NONE, ANONYMOUS, -1, 0) != start:
                self._send(Message.CLASH, start)
                return
        self._reserved = set(ranges)
        result = self._run(*arguments)
        written = {start: ctypes.string_at(start, size) for start, (size, dirty) in self._pieces.items() if dirty}
        for start, (size, _) in self._pieces.items():
            self._libc.mmap(start, size, PROT_NONE, ANONYMOUS | MAP_FIXED, -1, 0)
        self._pieces.clear()
        self._send(Message.DONE, (result, written))

    def _on_fault(self, number: int, info: int, context: int) -> None:
        try:
            self._fetch(ctypes.c_size_t.from_address(info + FAULT_ADDRESS_OFFSET).value, _is_write(context))
        except BaseException as error:  # Returning would repeat the fault for ever.
            print(repr(error), file=sys.stderr, flush=True)
            os._exit(1)

    def _fetch(self, address: int, write: bool) -> None:
        self._send(Message.TOUCHED, (address, write))
        start, data, writable = self._connection.recv()
        if not any(first <= start < first + size for first, size in self._reserved):
            # A page table had it, and the GPU's TLB did not yet.
            if self._libc.mmap(start, len(data), PROT_NONE, ANONYMOUS, -1, 0) != start:
                raise OSError(f"cannot map {len(data)} bytes at {start:#x}")
            self._reserved.add((start, len(data)))
        if self._libc.mprotect(start, len(data), mmap.PROT_READ | mmap.PROT_WRITE):
            raise OSError(f"cannot map {len(data)} bytes at {start:#x}")
        ctypes.memmove(start, data, len(data))
        if not writable:
            self._libc.mprotect(start, len(data), mmap.PROT_READ)
        self._pieces[start] = len(data), writable

    def _send(self, message: Message, detail: Any) -> None:
        self._connection.send((message.value, detail))


def _is_write(context: int) -> bool:
    """Elsewhere a write shows by faulting again, once its piece can be read."""
    if platform.machine() != "x86_64":
        return False
    return bool(ctypes.c_uint64.from_address(context + X86_ERROR_CODE_OFFSET).value & X86_ERROR_WRITE)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def main(descriptor: str, name: str, library: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.putenv("RUST_BACKTRACE", "0")  # Only the end of the output is reported, and it should have the cause.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(int(descriptor))
    request = connection.recv()
    try:
        server = Server(connection, name, library)
    except (OSError, AttributeError) as error:
        connection.send((Message.NO_LIBRARY.value, str(error)))
        return
    while True:
        server.dispatch(*request)
        request = connection.recv()


if __name__ == "__main__":
    main(*sys.argv[1:])
