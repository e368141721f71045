"""The parent's side of a dispatch: it starts the child, serves it memory, and takes back what the kernel wrote."""

import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any

import numpy as np

from baregpu.core.units import KIB
from baregpu.host.memory import PAGE_BYTES
from baregpu.mockgpu.emulator import child
from baregpu.mockgpu.emulator.child import Message
from baregpu.mockgpu.engine.errors import InvalidLaunch, Stopped
from baregpu.mockgpu.memory import Access, AddressSpace, Hold, Mapping
from baregpu.native.loader import view_of

PIECE_BYTES = 128 * KIB
LAYOUT_ATTEMPTS = 12
"""Linux lays out each new child differently, so one whose own memory lies at a GPU address is replaced."""
MAX_OUTPUT_BYTES = 300


class Child:
    def __init__(self, option: str, library: str) -> None:
        self.connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            # Its own session keeps a terminal's Ctrl-C from it. It ends when its standard input does.
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", child.__file__, str(theirs.fileno()), option, library],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.close = weakref.finalize(self, _release, self.process, self.connection, self._output)
        self.close.atexit = False  # A forked copy of us must not kill it.

    def output(self) -> str:
        self._output.seek(max(self._output.seek(0, 2) - MAX_OUTPUT_BYTES, 0))
        return " ".join(self._output.read().decode(errors="replace").split())

    def last_words(self) -> str:
        code, text = self.process.wait(), self.output()
        ending = f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return f"{ending}: {text}" if text else ending


def _release(process: subprocess.Popen[bytes], *files: Any) -> None:
    with process:
        process.kill()
    for file in files:
        file.close()


class Emulator:
    """The base of an adapter. Its child starts with the first dispatch, and again after any failure."""

    title: str
    """As the emulator's authors call it."""
    option: str
    """As MOCKGPU_OPTIONS calls it, and the child too."""

    def __init__(self, library: str) -> None:
        self.library = library
        self._child: Child | None = None
        self._stopped = False
        self._lock = threading.Lock()

    def call(self, arguments: tuple[object, ...], space: AddressSpace, check: Callable[[int, str], None]) -> None:
        """`check` gets the call's result and the library's last output. If it raises, nothing is written."""
        try:
            self._dispatch((_mapped_ranges(space), arguments), space, check)
        except BaseException:
            self._dismiss()
            raise

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._child:
                self._child.process.kill()

    def resume(self) -> None:
        if self._stopped:
            self._dismiss()
            self._stopped = False

    def _dispatch(self, request: object, space: AddressSpace, check: Callable[[int, str], None]) -> None:
        for _ in range(LAYOUT_ATTEMPTS):
            originals: dict[int, bytes] = {}
            message, detail = self._exchange(request)
            while message == Message.TOUCHED:
                message, detail = self._exchange(_piece(space, originals, *detail))
            if message == Message.NO_LIBRARY:
                raise InvalidLaunch(f"{self.title} cannot be loaded: {detail}; mend engine={self.option}:LIBRARY")
            if message == Message.DONE:
                result, written = detail
                check(result, self._child.output() if self._child else "")
                self.check_stopped()
                for start, data in written.items():
                    _write_changes(space, start, originals[start], data)
                return
            self._dismiss()
        raise InvalidLaunch(f"{self.title}'s process cannot map the GPU's memory at {detail:#x}")

    def _exchange(self, request: object) -> tuple[int, Any]:
        with self._lock:
            self.check_stopped()
            current = self._child = self._child or Child(self.option, self.library)
        try:
            current.connection.send(request)
            answer: tuple[int, Any] = current.connection.recv()
        except (OSError, EOFError):
            self.check_stopped()
            raise InvalidLaunch(f"{self.title} ({self.library}) {current.last_words()}") from None
        return answer

    def check_stopped(self) -> None:
        if self._stopped:
            raise Stopped

    def _dismiss(self) -> None:
        with self._lock:
            current, self._child = self._child, None
        if current:
            current.close()


def _mapped_ranges(space: AddressSpace) -> list[tuple[int, int]]:
    """Each start and size."""
    hold, width = Hold(None), len(Mapping._fields)
    rows = space.acquire(hold)
    space.release(hold)
    ranges = [(start, end - start) for start, end in zip(rows[::width], rows[1::width], strict=True)]
    for start, size in ranges:
        if (start | size) % PAGE_BYTES:
            raise InvalidLaunch(f"an emulator cannot map {size} bytes at {start:#x}: they are not whole pages")
    return ranges


def _piece(space: AddressSpace, originals: dict[int, bytes], address: int, write: bool) -> tuple[int, bytes, bool]:
    """The memory around an address that the kernel has touched. Raises MemoryFault."""
    mapping, base = space.find(address, Access.WRITE if write else Access.READ), address - address % PIECE_BYTES
    start = max(base, mapping.start)
    if start in originals:
        space.find(address, Access.WRITE)
        return start, originals[start], True
    originals[start] = space.read(start, min(base + PIECE_BYTES, mapping.end) - start)
    return start, originals[start], write


def _write_changes(space: AddressSpace, start: int, before: bytes, after: bytes) -> None:
    """Only the bytes that differ: the host and other queues may have written their neighbours meanwhile."""
    hold = Hold(None)
    space.acquire(hold)
    try:
        old, new, done = np.frombuffer(before, np.uint8), np.frombuffer(after, np.uint8), 0
        while done < len(new):
            mapping = space.find(start + done, Access.WRITE)
            part = slice(done, min(len(new), mapping.end - start))
            memory = view_of(mapping.host_address + start + done - mapping.start, part.stop - done)
            np.copyto(np.frombuffer(memory, np.uint8), new[part], where=new[part] != old[part])
            done = part.stop
    finally:
        space.release(hold)
