"""A device's primary context: its memory, modules and streams, and the fault that ends it."""

import itertools
from typing import TypeVar

from baregpu.mockgpu.engine.errors import IllegalInstruction
from baregpu.mockgpu.executors import new_executor
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.libcuda.constants import Failure, Result
from baregpu.mockgpu.libcuda.memory import Memory
from baregpu.mockgpu.libcuda.module import Function, Module
from baregpu.mockgpu.libcuda.stream import Stream
from baregpu.mockgpu.memory import FaultReason
from baregpu.mockgpu.nv.card import Card
from baregpu.mockgpu.nv.failures import explain

T = TypeVar("T")

_handles = itertools.count(0xC0DA_0000_0000, 0x100)
"""Wider than 32 bits, as the pointers that they stand for are."""


class Handles(dict[int, T]):
    def add(self, thing: T) -> int:
        handle = next(_handles)
        self[handle] = thing
        return handle

    def __missing__(self, handle: int) -> T:
        raise Failure(Result.INVALID_HANDLE, f"the current context has no such object as {handle:#x}")


class Context:
    def __init__(self, host: MockHost, card: Card, memory: Memory) -> None:
        self.card = card
        self.memory = memory
        self.modules: Handles[Module] = Handles()
        self.functions: Handles[Function] = Handles()
        self.streams: Handles[Stream] = Handles()
        self.fault: Result | None = None
        self._host = host

    def check(self) -> None:
        """After a fault, "any further CUDA work will return the same error" (cuda.h)."""
        if self.fault:
            raise Failure(self.fault)

    def create_stream(self) -> int:
        executor = new_executor(self._host.fabric.options)
        return self.streams.add(Stream(executor, self._fail, self.memory.space, self._host.fabric))

    def stream(self, handle: int) -> Stream:
        if not handle:
            raise Failure(Result.NOT_SUPPORTED, "the mock has no default stream")
        return self.streams[handle]

    def synchronize(self, *streams: Stream) -> None:
        """Wait for what these streams, or all, hold now."""
        for stream, count in [(stream, stream.added) for stream in streams or self.streams.copy().values()]:
            stream.wait_for(count)
        self.check()

    def _fail(self, error: Exception) -> None:
        failure = explain(error, self._host.buffers)
        self._host.log.add(f"NVRM: Xid {failure.xid.value}: {failure.text}")
        if failure.fault:
            misaligned = failure.fault.reason is FaultReason.MISALIGNED
            result = Result.MISALIGNED_ADDRESS if misaligned else Result.ILLEGAL_ADDRESS
        else:
            result = Result.ILLEGAL_INSTRUCTION if isinstance(error, IllegalInstruction) else Result.LAUNCH_FAILED
        self.fault = self.fault or result
        for stream in self.streams.copy().values():
            stream.stop()
