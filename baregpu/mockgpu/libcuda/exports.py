"""The library's symbols, as C function pointers."""

import os
import traceback
from collections.abc import Mapping
from typing import Any

from baregpu.core.units import CpuAddress
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.libcuda.constants import Failure, Result
from baregpu.mockgpu.libcuda.functions import PROTOTYPES, Library
from baregpu.mockgpu.nv.card import Card
from baregpu.mockgpu.spec import Options
from baregpu.native.loader import ffi

ALWAYS_AVAILABLE = ("cuGetErrorName", "cuGetErrorString", "cuDriverGetVersion")

_callbacks: list[Any] = []
"""Like the functions of a loaded library, they stay for the life of the process."""


class Exports:
    def __init__(self, host: MockHost, cards: Mapping[int, Card], options: Options) -> None:
        self.library = Library(host, cards, options)
        self._log = host.log
        self._addresses: dict[str, CpuAddress] = {}

    def find(self, name: str) -> CpuAddress | None:
        if name in PROTOTYPES and name not in self._addresses:
            callback = ffi.callback(f"int({PROTOTYPES[name]})", lambda *arguments: self._call(name, arguments))
            _callbacks.append(callback)
            self._addresses[name] = CpuAddress(int(ffi.cast("uintptr_t", callback)))
        return self._addresses.get(name)

    def _call(self, name: str, arguments: tuple[Any, ...]) -> int:
        try:
            # A forked child inherits a library that it can neither use nor initialise again.
            allowed = (os.getpid(), None) if name == "cuInit" else (os.getpid(),)
            if self.library.initialised_by not in allowed and name not in ALWAYS_AVAILABLE:
                raise Failure(Result.NOT_INITIALIZED, "this process did not call cuInit")
            getattr(self.library, name)(*arguments)
        except Failure as failure:
            if str(failure):
                self._log.add(f"libcuda: {name}: CUDA_ERROR_{failure.result.name}: {failure}")
            return failure.result
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            self._log.add(f"libcuda: {name}: the mock itself failed: {error!r} at {frame.filename}:{frame.lineno}")
            return Result.UNKNOWN
        return 0
