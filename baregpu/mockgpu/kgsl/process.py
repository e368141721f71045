"""All that KGSL keeps for one process, from its first open file to its last (kgsl_process_private)."""

from __future__ import annotations

import os

from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.kgsl.board import Board
from baregpu.mockgpu.kgsl.dispatcher import Dispatcher
from baregpu.mockgpu.kgsl.mappings import Mappings
from baregpu.mockgpu.kgsl.memory import Memory
from baregpu.mockgpu.kgsl.objects import Objects
from baregpu.mockgpu.kgsl.submission import Submission
from baregpu.mockgpu.traffic import GpuSpace


class Process:
    def __init__(self, host: MockHost, board: Board, place: int) -> None:
        """`place` is the GPU's number among all of the machine."""
        self.pid = os.getpid()
        self.user = host.new_caller()
        self._space = GpuSpace(place)
        if sanitizer := host.fabric.sanitizer:
            sanitizer.shadow.add_space(self._space)
        self.dispatcher = Dispatcher(host, board, self._space, self.user)
        self.lock = self.dispatcher.lock
        self.objects = Objects(self._space, self.user)
        self.mappings = Mappings(self.objects, self.user)
        self.memory = Memory(board, self.objects, self.mappings, self.user)
        self.files: dict[object, Submission] = {}
        self._closed: set[object] = set()
        """Files that only their mappings keep open."""

    def open(self, file: object) -> Submission:
        self.settle()
        self.files[file] = Submission(file, self.dispatcher, self.objects, self.user)
        return self.files[file]

    def close(self, file: object) -> None:
        self._closed.add(file)
        self.settle()

    def settle(self) -> None:
        """Catch up with munmap and close. It may sleep."""
        with self.lock:
            self.mappings.settle(files_wait=bool(self._closed))
            released = [file for file in self._closed if not self.mappings.of_file[file]]
            self._closed.difference_update(released)
        for file in released:
            self.files[file].destroy_all()
            with self.lock:
                del self.files[file], self.mappings.of_file[file]
                if not self.files:
                    self.objects.release()

    def exit(self) -> None:
        self.dispatcher.stop()
        with self.lock:
            self.objects.release()
            self._space.clear()
            self.user.close()
