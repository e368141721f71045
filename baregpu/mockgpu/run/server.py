"""The mock kernel and the GPUs of one client process, in a process of their own."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import select
import socket
import struct
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from baregpu.core import settings
from baregpu.core.units import CpuAddress
from baregpu.host.memory import MAP_FIXED, Mapping
from baregpu.mockgpu.diagnostics import KernelLog, Refusal
from baregpu.mockgpu.host import DeviceNode, MockFile, MockHost, Text
from baregpu.mockgpu.ioctl import Argument
from baregpu.mockgpu.pages import Pages, SharedFile
from baregpu.mockgpu.run import tree
from baregpu.mockgpu.run.client import ClientGone, ClientThread, peer_pid
from baregpu.mockgpu.run.mirror import Mirror
from baregpu.mockgpu.run.protocol import Call, Order
from baregpu.mockgpu.user_memory import Region, read_regions

MAP_FIXED_NOREPLACE = 0x100000
AT_ONCE = struct.pack("ll", 0, 1)  # struct timeval


def say(text: str) -> None:
    """In one write, so that the lines of several processes stay whole."""
    with contextlib.suppress(OSError):
        os.write(2, f"mockgpu: {text}\n".encode(errors="backslashreplace"))


class _LoudLog(KernelLog):
    def add(self, line: str) -> None:
        super().add(line)
        say(line)


class _Opened(NamedTuple):
    """The client's descriptor is a socket, so that Linux handles dup, fork and close. This is its other end."""

    file: MockFile
    end: socket.socket


class Server:
    """To the mock's drivers it is the Caller, for whichever of the client's threads is being served."""

    def __init__(self, host: MockHost, pid: int, listener: socket.socket, findings: Path) -> None:
        """`findings` is a file to make if the sanitizer reports anything."""
        self._host, self._listener, self._findings = host, listener, findings
        self._pid, self._mirror = pid, Mirror(pid)
        self._files: dict[int, _Opened] = {}
        self._closed = select.epoll()
        self._closing = threading.Lock()
        self._idle = threading.Semaphore(0)
        self._current = threading.local()
        self._traces = settings.debugging("ioctl")
        Pages.for_another_process = True
        host.log, host.find_file, host.new_caller = _LoudLog(), self._find_file, lambda: self
        host.fabric.reports.listen(self._report)

    def run(self) -> NoReturn:
        """The spawner ends this process when the client has gone."""
        threading.Thread(target=self._accept_calls).start()
        watch = select.poll()
        watch.register(self._closed, select.POLLIN)
        while True:
            watch.poll()
            self._close_files()

    def read(self, address: int, size: int) -> bytes:
        return self._client.read(address, size)

    def write(self, address: int, data: bytes) -> None:
        self._client.write(address, data)

    def pin(self, address: int, size: int, *, writable: bool = True) -> Mapping:
        return self._mirror.pin(self._client, address, size, writable=writable)

    def regions(self) -> Iterator[Region]:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # Its files close after it has ended.
            yield from read_regions(self._pid)

    def signal_pending(self) -> bool:
        return self._client.signal_pending()

    def allocated(self, address: int, size: int, name: str) -> None:
        if sanitizer := self._host.fabric.sanitizer:
            sanitizer.shadow.buffers.allocated(address, size, name)

    def freed(self, address: int, size: int) -> None:
        if sanitizer := self._host.fabric.sanitizer:
            sanitizer.shadow.buffers.returned(address, size)

    def close(self) -> None:
        pass

    @property
    def _client(self) -> ClientThread:
        client: ClientThread = self._current.client
        return client

    def _report(self, report: str) -> None:
        self._findings.touch()
        say(report)

    def _accept_calls(self) -> None:
        """A call may sleep for ever, so there is always one more thread than there are calls."""
        while True:
            connection, _ = self._listener.accept()
            if not self._idle.acquire(blocking=False):
                threading.Thread(target=self._accept_calls).start()
            with connection, contextlib.suppress(ClientGone):
                self._current.client = ClientThread(connection)
                self._serve()
            self._idle.release()

    def _serve(self) -> None:
        call, a, b, c, d, e, f = self._client.receive_call()
        result = 0
        try:
            if call == Call.FORKED:
                self._mirror.separate(self._client, peer_pid(self._client.connection))
            else:
                self._close_files()  # A close that came before this call must take effect before it.
                if call == Call.OPEN:
                    return self._open(os.fsdecode(self.read(a, b)), c)
                result = self._ioctl(a, b & 0xFFFFFFFF, c) if call == Call.IOCTL else self._map(a, b, c, d, e, f)
        except OSError as error:
            result = -(error.errno or errno.EIO)
        except ClientGone:
            raise
        except Exception:
            say(f"the mock itself failed:\n{traceback.format_exc().rstrip()}")
            result = -errno.EIO
        self._client.send(Order.RETURN, result)

    def _open(self, path: str, flags: int) -> None:
        close_on_exec = bool(flags & os.O_CLOEXEC)
        entry = self._host.entry(path)
        if isinstance(entry, Text):
            with open(os.memfd_create(os.path.basename(path)), "wb", buffering=0) as text:
                os.pwrite(text.fileno(), entry.show().encode(), 0)
                return self._client.send(Order.RETURN_FILE, close_on_exec, fd=text.fileno())
        file = self._host.open(path)
        assert isinstance(file, MockFile) and isinstance(entry, DeviceNode)
        ours, theirs = socket.socketpair()
        with theirs:
            tree.mark(theirs.fileno(), 0o666, entry.number)
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, AT_ONCE)  # A read must fail, not hang.
            file.when_readable(functools.partial(_wake, ours))
            with self._closing:
                self._files[os.fstat(theirs.fileno()).st_ino] = _Opened(file, ours)
                self._closed.register(ours, select.EPOLLHUP)
            self._client.send(Order.RETURN_FILE, close_on_exec, fd=theirs.fileno())

    def _close_files(self) -> None:
        with self._closing:
            for fd, _ in self._closed.poll(0):
                inode = next(inode for inode, opened in self._files.items() if opened.end.fileno() == fd)
                file, end = self._files.pop(inode)
                self._closed.unregister(fd)
                file.close()
                end.close()

    def _find_file(self, fd: int) -> MockFile | None:
        opened = self._files.get(self._client.order(Order.IDENTIFY, fd))
        return opened.file if opened else None

    def _file(self, inode: int, call: str) -> MockFile:
        with self._host.explaining(call):
            if inode not in self._files:
                raise Refusal(errno.EBADF, "a device file serves only the process that opened it")
        return self._files[inode].file

    def _ioctl(self, inode: int, request: int, address: int) -> int:
        file, name = self._file(inode, "ioctl"), f"ioctl {request:#x}"
        if self._traces:
            settings.log("ioctl", f"{file.name}: {name}")
        with file.system_call(name):
            before = self.read(address, file.argument_bytes(request))
        argument = _layout(len(before)).from_buffer_copy(before)
        try:
            return file.ioctl(request, argument)
        finally:
            with self._host.explaining(f"{file.name}: {name}"):
                if bytes(argument) != before:
                    self.write(address, bytes(argument))
            self._mirror.return_pages(self._client)

    def _map(self, inode: int, address: int, size: int, protection: int, flags: int, offset: int) -> int:
        file = self._file(inode, "mmap")
        with file.system_call("mmap"):
            if not flags & mmap.MAP_SHARED and protection & mmap.PROT_WRITE:
                raise Refusal(errno.EINVAL, "a device's memory cannot be copied on write (is_cow_mapping)")
        fixed = flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)
        map_file = file.map if protection & mmap.PROT_WRITE else file.map_read_only
        pages = map_file(offset, size, CpuAddress(address) if fixed else None)
        assert isinstance(pages, SharedFile)
        try:
            if pages.address and not fixed:  # The driver has chosen the place.
                address, fixed = pages.address, MAP_FIXED_NOREPLACE
            flags = mmap.MAP_SHARED | fixed
            return self._client.order(Order.MAP, address, size, protection, flags, pages.offset, fd=pages.fd)
        finally:
            pages.unmap()


def _wake(end: socket.socket) -> None:
    with contextlib.suppress(OSError):  # It is full of earlier events, or closed.
        end.send(b"!", socket.MSG_DONTWAIT)


@functools.cache
def _layout(size: int) -> type[Argument]:
    return type("Bytes", (ctypes.Structure,), {"_fields_": [("bytes", ctypes.c_uint8 * size)]})
