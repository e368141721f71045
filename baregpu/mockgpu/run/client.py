"""A client's thread during one of its calls, as the server sees it."""

import errno
import select
import socket
import struct

from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.run.protocol import MAX_DATA_BYTES, MESSAGE, RESULT, WORD_MASK, Order

CREDENTIALS = struct.Struct("iII")  # struct ucred


class ClientGone(Exception):
    """It has ended in the middle of a call."""


def peer_pid(connection: socket.socket) -> int:
    return int(CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))[0])


class ClientThread:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.slept = False
        """If so, it may be in a signal handler, and no lock may be held while it gets orders."""
        self._signalled = False

    def receive_call(self) -> tuple[int, ...]:
        return MESSAGE.unpack(self._receive())

    def send(self, order: Order, *arguments: int, fd: int = -1) -> None:
        words = [word & WORD_MASK for word in (order, *arguments)]
        message = MESSAGE.pack(*words, *[0] * (MESSAGE.size // RESULT.size - len(words)))
        self._send(message, fd)

    def order(self, order: Order, *arguments: int, fd: int = -1) -> int:
        self.send(order, *arguments, fd=fd)
        return int(RESULT.unpack(self._receive())[0])

    def read(self, address: int, size: int) -> bytes:
        parts = []
        for done in range(0, size, MAX_DATA_BYTES):
            length = min(size - done, MAX_DATA_BYTES)
            self.send(Order.READ, address + done, length)
            parts.append(self._receive()[RESULT.size :])
            if len(parts[-1]) != length:
                raise Refusal(errno.EFAULT, f"cannot read {size} bytes at {address:#x}")
        return b"".join(parts)

    def write(self, address: int, data: bytes) -> None:
        for done in range(0, len(data), MAX_DATA_BYTES):
            part = data[done : done + MAX_DATA_BYTES]
            self.send(Order.WRITE, address + done, len(part))
            self._send(part)
            if RESULT.unpack(self._receive())[0] != len(part):
                raise Refusal(errno.EFAULT, f"cannot write {len(data)} bytes at {address:#x}")

    def signal_pending(self) -> bool:
        """Between orders the shim speaks only to report a signal, or by ending."""
        if not self.slept:
            self.slept = True
            self.send(Order.SLEEP)
        watch = select.poll()
        watch.register(self.connection, select.POLLIN)
        return self._signalled or bool(watch.poll(0))

    def _send(self, message: bytes, fd: int = -1) -> None:
        try:
            if fd < 0:
                self.connection.send(message)
            else:
                socket.send_fds(self.connection, [message], [fd])
        except ConnectionError:
            raise ClientGone from None

    def _receive(self) -> bytes:
        while True:
            try:
                message = self.connection.recv(RESULT.size + MAX_DATA_BYTES)
            except ConnectionError:
                raise ClientGone from None
            if not message:
                raise ClientGone
            if len(message) >= RESULT.size:
                return message
            self._signalled = True
