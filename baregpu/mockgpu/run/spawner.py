"""The process that forks a server for each client that opens a device, and ends it when the client has gone.

It has one thread, so that forking is safe, and a session of its own, so that Ctrl-C reaches only the command.
"""

import contextlib
import os
import resource
import select
import shutil
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.run import guard
from baregpu.mockgpu.run.client import peer_pid
from baregpu.mockgpu.run.protocol import SPAWNER
from baregpu.mockgpu.run.server import Server, say

FINDINGS = "findings"
"""A file of this name means that the sanitizer has reported something."""
CLIENT = struct.Struct("<QQ")
"""Its pid as it sees that, and the number of its program."""
SWEEP_SECONDS = 0.1
SWITCH_SECONDS = 0.0005  # A call takes several turns, and each waits this long for a busy queue's thread.


class _Served(NamedTuple):
    server: int
    address: Path


def fork(work: Callable[[], object]) -> int:
    """A process that never returns into the caller's code."""
    if pid := os.fork():
        return pid
    try:
        work()
    except BaseException:
        say(f"the mock itself failed:\n{traceback.format_exc().rstrip()}")
        os._exit(1)
    os._exit(0)


class Spawner:
    def __init__(self, host: MockHost, folder: Path) -> None:
        self._host, self._folder = host, folder
        self._served: dict[int, _Served] = {}
        self._listener = _listen(folder / SPAWNER)
        self._lifeline, theirs = socket.socketpair()
        with theirs, self._listener:
            self._pid = fork(lambda: self._run(theirs))

    def stop(self) -> bool:
        """End every server, and remove the folder. Returns whether the sanitizer reported anything."""
        with self._lifeline:
            self._lifeline.shutdown(socket.SHUT_WR)
            found = bool(self._lifeline.recv(1))
        os.waitpid(self._pid, 0)
        return found

    def _run(self, lifeline: socket.socket) -> None:
        """The lifeline also closes if the command's parent is killed."""
        self._lifeline.close()
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)
        watch = select.poll()
        watch.register(lifeline, select.POLLIN)
        watch.register(self._listener, select.POLLIN)
        try:
            while lifeline.fileno() not in (ready := dict(watch.poll(SWEEP_SECONDS * 1e3 if self._served else None))):
                self._sweep()
                if ready:
                    self._answer(lifeline)
        finally:
            for client in list(self._served):
                self._end(client)
            found = (self._folder / FINDINGS).exists()
            shutil.rmtree(self._folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                lifeline.send(b"!" * found)

    def _answer(self, lifeline: socket.socket) -> None:
        connection, _ = self._listener.accept()
        with connection:
            try:
                name = "{:x}.{:x}".format(*CLIENT.unpack(connection.recv(CLIENT.size)))
            except (ConnectionError, struct.error):
                return
            client, address = peer_pid(connection), self._folder / name
            if client in self._served and self._served[client].address != address:
                self._end(client)  # It has called exec.
            if client not in self._served:
                try:
                    with _listen(address) as listener:
                        server = fork(lambda: self._serve(client, listener, [lifeline, connection, self._listener]))
                except OSError as error:
                    address.unlink(missing_ok=True)
                    say(f"cannot start a server for process {client}: {error.strerror}")
                else:
                    self._served[client] = _Served(server, address)

    def _serve(self, client: int, listener: socket.socket, inherited: list[socket.socket]) -> None:
        guard.die_with_parent()
        for each in inherited:
            each.close()
        # Each buffer that the client maps takes a descriptor.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        sys.setswitchinterval(SWITCH_SECONDS)
        Server(self._host, client, listener, self._folder / FINDINGS).run()

    def _sweep(self) -> None:
        for client, (server, address) in list(self._served.items()):
            if not _lives(client):
                self._end(client)
            elif (ended := os.waitpid(server, os.WNOHANG))[0]:
                # Left alone, the client would wait for its GPU for ever.
                code = os.waitstatus_to_exitcode(ended[1])
                how = signal.strsignal(-code) if code < 0 else f"status {code}"
                say(f"the mock of process {client} has ended ({how}), so that process is killed")
                with contextlib.suppress(OSError):
                    os.kill(client, signal.SIGKILL)
                del self._served[client]
                address.unlink(missing_ok=True)

    def _end(self, client: int) -> None:
        server, address = self._served.pop(client)
        os.kill(server, signal.SIGKILL)
        os.waitpid(server, 0)
        address.unlink(missing_ok=True)


def _lives(pid: int) -> bool:
    """A zombie counts only while it has other threads."""
    try:
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1]
        return state != b"Z" or len(os.listdir(f"/proc/{pid}/task")) > 1
    except OSError:
        return False


def _listen(address: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(bytes(address))
    listener.listen()
    return listener
