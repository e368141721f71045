"""A device's primary context, and the thread that makes Python's calls in it.

A call may wait for every running kernel, and nothing interrupts it. On a thread of its own it leaves the caller a
deadline and Ctrl-C, and leaves alone the caller's current context, which may be another library's.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from baregpu.core.errors import DeviceTimeout, DeviceUnavailable, OutOfMemory
from baregpu.drivers.nv.cuda.api import CU_STREAM_NON_BLOCKING, Api, CallFailed, Status
from baregpu.hcq import device as hcq
from baregpu.native.loader import ffi

LOST = "libcuda has lost its context; restart the process"

T = TypeVar("T")
Reply = queue.SimpleQueue[tuple[Any, Exception | None]]


class Context:
    def __init__(self, api: Api, device: int) -> None:
        self.api = api
        self.device = device
        # The primary context is the one that PyTorch uses: a second would cost memory, and take turns with it.
        self.handle = api.get("cuDevicePrimaryCtxRetain", device)
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Reply]] = queue.SimpleQueue()
        self._idle_stream: int | None = None
        try:
            threading.Thread(target=self._serve, name="libcuda", daemon=True).start()
        except RuntimeError as error:
            raise DeviceUnavailable(f"{error}; raise `ulimit -u`") from None
        self.call("cuCtxSetCurrent", self.handle)
        self._idle_stream = self.create_stream()

    def call(self, name: str, *arguments: Any) -> None:
        self.run(name, lambda: self.api.call(name, *arguments))

    def get(self, name: str, *arguments: Any) -> int:
        return self.run(name, lambda: self.api.get(name, *arguments))

    def create_stream(self) -> int:
        """One that does not wait for the default stream, which is other libraries' to use."""
        return self.get("cuStreamCreate", CU_STREAM_NON_BLOCKING)

    def free_bytes(self) -> int:
        return self.get("cuMemGetInfo_v2", ffi.new("size_t *"))

    def run(self, what: str, job: Callable[[], T]) -> T:
        reply: Reply = queue.SimpleQueue()
        self._jobs.put((job, reply))
        try:
            result, error = reply.get(timeout=hcq.DEFAULT_TIMEOUT_SECONDS)
        except queue.Empty:
            raise DeviceTimeout(
                f"{what} did not return within {hcq.DEFAULT_TIMEOUT_SECONDS:g} s; libcuda may be waiting for a kernel, "
                "so if that never ends, restart the process"
            ) from None
        if error is not None:
            raise error
        value: T = result
        return value

    def _serve(self) -> None:
        while True:
            self._answer(*self._jobs.get())

    def _answer(self, job: Callable[[], Any], reply: Reply) -> None:
        try:
            reply.put((job(), None))
        except CallFailed as error:
            reply.put((None, self._explained(error)))
        except Exception as error:
            reply.put((None, error))

    def _explained(self, error: CallFailed) -> Exception:
        if error.status == Status.CUDA_ERROR_OUT_OF_MEMORY:
            return OutOfMemory(str(error))
        # After a fault every call repeats its status, even one about a stream that never had work.
        if self._idle_stream and self.api.functions["cuStreamQuery"](self._idle_stream):
            return DeviceUnavailable(f"{error}: {LOST}")
        return error
