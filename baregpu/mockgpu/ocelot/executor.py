"""The parent's side of a dispatch: it starts the child, serves it memory, and takes back what the kernel wrote."""

import math
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from multiprocessing import Pipe
from typing import Any

import numpy as np

from baregpu.core.units import KIB
from baregpu.host.memory import PAGE_BYTES
from baregpu.mockgpu.memory import Access, AddressSpace, Hold, Mapping
from baregpu.mockgpu.nv.card import timer_nanoseconds
from baregpu.mockgpu.ocelot import child
from baregpu.mockgpu.ocelot.child import Message
from baregpu.mockgpu.ocelot.rewrite import rewrite
from baregpu.mockgpu.ptx import InvalidLaunch, Launch, Stopped
from baregpu.native.loader import view_of

PIECE_BYTES = 128 * KIB
LAYOUT_ATTEMPTS = 12
"""Linux lays out each new child differently, so one whose own memory lies at a GPU address is replaced."""
MAX_OUTPUT_BYTES = 300


class Child:
    def __init__(self, library: str) -> None:
        self.connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            # Its own session keeps a terminal's Ctrl-C from it. It ends when its standard input does.
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", child.__file__, str(theirs.fileno()), library],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.close = weakref.finalize(self, _release, self.process, self.connection, self._output)
        self.close.atexit = False  # A forked copy of us must not kill it.

    def last_words(self) -> str:
        code = self.process.wait()
        self._output.seek(max(self._output.seek(0, 2) - MAX_OUTPUT_BYTES, 0))
        text = " ".join(self._output.read().decode(errors="replace").split())
        ending = f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return f"{ending}: {text}" if text else ending


def _release(process: subprocess.Popen[bytes], *files: Any) -> None:
    with process:
        process.kill()
    for file in files:
        file.close()


class Executor:
    """A ptx.Executor. Its child starts with the first dispatch, and again after any failure."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._child: Child | None = None
        self._stopped = False
        self._lock = threading.Lock()

    def run(self, launch: Launch, space: AddressSpace) -> None:
        launch.check()
        self._check_stopped()
        if not all(launch.grid):
            return
        program = rewrite(launch.ptx, launch.kernel, launch.variables, launch.ntid, launch.nctaid)
        arguments = [*program.arguments(launch.parameters), timer_nanoseconds()]
        sizes = [*launch.block, *launch.grid, launch.dynamic_shared_bytes]
        request = _mapped_ranges(space), program.text, arguments, sizes
        try:
            self._dispatch(request, space, math.prod(launch.block) * math.prod(launch.grid))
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

    def _dispatch(self, request: object, space: AddressSpace, threads: int) -> None:
        for _ in range(LAYOUT_ATTEMPTS):
            originals: dict[int, bytes] = {}
            message, detail = self._exchange(request)
            while message == Message.TOUCHED:
                message, detail = self._exchange(_piece(space, originals, *detail))
            if message == Message.NO_LIBRARY:
                raise InvalidLaunch(f"gpuocelot cannot be loaded: {detail}; mend engine=ocelot:LIBRARY")
            if message == Message.DONE:
                ended, written = detail
                if ended != threads:
                    raise InvalidLaunch(
                        f"gpuocelot ({self._library}) brought only {ended} of {threads} threads to their end: "
                        "the others trapped, shuffled with a lane that was elsewhere, or never ran"
                    )
                self._check_stopped()
                for start, data in written.items():
                    _write_changes(space, start, originals[start], data)
                return
            self._dismiss()
        raise InvalidLaunch(f"gpuocelot's process cannot map the GPU's memory at {detail:#x}")

    def _exchange(self, request: object) -> tuple[int, Any]:
        with self._lock:
            self._check_stopped()
            current = self._child = self._child or Child(self._library)
        try:
            current.connection.send(request)
            answer: tuple[int, Any] = current.connection.recv()
        except (OSError, EOFError):
            self._check_stopped()
            raise InvalidLaunch(f"gpuocelot ({self._library}) {current.last_words()}") from None
        return answer

    def _check_stopped(self) -> None:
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
            raise InvalidLaunch(f"gpuocelot's process cannot map {size} bytes at {start:#x}: they are not whole pages")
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
