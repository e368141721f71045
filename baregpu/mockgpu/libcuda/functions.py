"""The functions of the driver API. Each method has the name of its symbol, and raises Failure."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.libcuda import constants
from baregpu.mockgpu.libcuda.constants import DeviceAttribute, Failure, FunctionAttribute, Result, require
from baregpu.mockgpu.libcuda.context import Context, Handles
from baregpu.mockgpu.libcuda.memory import Memories, Memory
from baregpu.mockgpu.libcuda.module import Module
from baregpu.mockgpu.nv.card import Card
from baregpu.mockgpu.nvrm.gpu import peer_link
from baregpu.mockgpu.pci.kernel import card_bus
from baregpu.mockgpu.spec import Options
from baregpu.native.loader import ffi

CUDA_VERSIONS = {580: 13000, 570: 12080, 550: 12040}
"""What each release of the driver brings, newest first (the CUDA toolkit's release notes)."""

PROTOTYPES: dict[str, str] = {}
"""The parameters of each symbol, with integers in place of handles and of addresses that we do not follow."""

_texts: dict[int, Any] = {result: ffi.new("char[]", f"CUDA_ERROR_{result.name}".encode()) for result in Result}
_meanings: dict[int, Any] = {
    result: ffi.new("char[]", result.name.lower().replace("_", " ").encode()) for result in Result
}

F = TypeVar("F", bound=Callable[..., None])


def export(parameters: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        PROTOTYPES[function.__name__] = parameters
        return function

    return register


def _put(pointer: Any, value: object) -> None:
    require(pointer, "the pointer for the result is null")
    pointer[0] = value


def _put_text(pointer: Any, room: int, text: str) -> None:
    require(pointer and room > 0, "there is no room for the result")
    data = text.encode()[: room - 1] + b"\0"
    ffi.memmove(pointer, data, len(data))


class Library:
    def __init__(self, host: MockHost, cards: Mapping[int, Card], options: Options) -> None:
        self.initialised_by: int | None = None
        self.contexts: Handles[Context] = Handles()
        self._host, self._options = host, options
        self._numbers, self._cards = sorted(cards), cards
        self._primary: dict[int, int] = {}
        self._memories = Memories()
        self._lock = threading.Lock()
        host.unmaps.listeners.append(self._memories.forget)
        self._thread = threading.local()

    def _card(self, device: int) -> Card:
        require(0 <= device < len(self._numbers), f"there is no device {device}", Result.INVALID_DEVICE)
        return self._cards[self._numbers[device]]

    @property
    def _context(self) -> Context:
        context: Context | None = getattr(self._thread, "context", None)
        if context is None:
            raise Failure(Result.INVALID_CONTEXT, "this thread has no current context")
        context.check()
        return context

    # The library and its devices.

    @export("unsigned")
    def cuInit(self, flags: int) -> None:
        require(flags == 0, "the flags must be 0")
        require(self._options.uvm != "missing", "/dev/nvidia-uvm cannot be opened", Result.UNKNOWN)
        require(self._numbers, "", Result.NO_DEVICE)
        self.initialised_by = os.getpid()

    @export("int *")
    def cuDriverGetVersion(self, version: Any) -> None:
        release = int(self._options.nvidia.split(".")[0])
        _put(version, next((cuda for first, cuda in CUDA_VERSIONS.items() if release >= first), 12000))

    @export("int, char **")
    def cuGetErrorName(self, status: int, text: Any) -> None:
        _put(text, _texts.get(status, ffi.NULL))
        require(text[0], "")

    @export("int, char **")
    def cuGetErrorString(self, status: int, text: Any) -> None:
        _put(text, _meanings.get(status, ffi.NULL))
        require(text[0], "")

    @export("int *")
    def cuDeviceGetCount(self, count: Any) -> None:
        _put(count, len(self._numbers))

    @export("int *, int")
    def cuDeviceGet(self, device: Any, ordinal: int) -> None:
        self._card(ordinal)
        _put(device, ordinal)

    @export("int *, int, int")
    def cuDeviceGetAttribute(self, value: Any, attribute: int, device: int) -> None:
        card = self._card(device)
        values: dict[int, int] = {
            DeviceAttribute.MULTIPROCESSOR_COUNT: card.sms,
            DeviceAttribute.UNIFIED_ADDRESSING: 1,
            DeviceAttribute.COMPUTE_CAPABILITY_MAJOR: card.compute_capability[0],
            DeviceAttribute.COMPUTE_CAPABILITY_MINOR: card.compute_capability[1],
            DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: card.chip.max_shared_bytes,
            DeviceAttribute.CAN_USE_64_BIT_STREAM_MEM_OPS: 1,
        }
        require(attribute in values, f"the mock has no device attribute {attribute}")
        _put(value, values[attribute])

    @export("char *, int, int")
    def cuDeviceGetName(self, text: Any, room: int, device: int) -> None:
        _put_text(text, room, self._card(device).name)

    @export("char *, int, int")
    def cuDeviceGetPCIBusId(self, text: Any, room: int, device: int) -> None:
        self._card(device)
        _put_text(text, room, f"0000:{card_bus(self._numbers[device]):02X}:00.0")

    @export("size_t *, int")
    def cuDeviceTotalMem_v2(self, size: Any, device: int) -> None:
        _put(size, self._card(device).vram_bytes)

    @export("uintptr_t *, int")
    def cuDevicePrimaryCtxRetain(self, handle: Any, device: int) -> None:
        card = self._card(device)
        with self._lock:
            if device not in self._primary:
                memory = Memory(self._memories, self._numbers[device], card.vram_bytes)
                self._primary[device] = self.contexts.add(Context(self._host, card, memory))
        _put(handle, self._primary[device])

    @export("uintptr_t")
    def cuCtxSetCurrent(self, handle: int) -> None:
        require(not handle or handle in self.contexts, f"{handle:#x} is no context", Result.INVALID_CONTEXT)
        self._thread.context = self.contexts.get(handle)

    # Memory. A free "may perform implicit synchronization" (cuda.h), so here it always does.

    @export("size_t *, size_t *")
    def cuMemGetInfo_v2(self, free: Any, total: Any) -> None:
        _put(free, self._context.memory.free_bytes)
        _put(total, self._context.card.vram_bytes)

    @export("uint64_t *, size_t")
    def cuMemAlloc_v2(self, address: Any, size: int) -> None:
        _put(address, self._context.memory.allocate(size, host=False))

    @export("uint64_t")
    def cuMemFree_v2(self, address: int) -> None:
        self._context.synchronize()
        self._context.memory.free(address, host=False)

    @export("uintptr_t *, size_t, unsigned")
    def cuMemHostAlloc(self, address: Any, size: int, flags: int) -> None:
        known = constants.CU_MEMHOSTALLOC_PORTABLE | constants.CU_MEMHOSTALLOC_DEVICEMAP
        require(not flags & ~known, f"the mock has no flags {flags & ~known:#x}")
        _put(address, self._context.memory.allocate(size, host=True))

    @export("uintptr_t")
    def cuMemFreeHost(self, address: int) -> None:
        self._context.synchronize()
        self._context.memory.free(address, host=True)

    @export("uintptr_t, size_t, unsigned")
    def cuMemHostRegister_v2(self, address: int, size: int, flags: int) -> None:
        known = constants.CU_MEMHOSTREGISTER_PORTABLE | constants.CU_MEMHOSTREGISTER_DEVICEMAP
        require(flags == known, "the mock registers memory only as portable and mapped")
        self._context.memory.register(address, size)

    @export("uintptr_t")
    def cuMemHostUnregister(self, address: int) -> None:
        self._context.synchronize()
        self._context.memory.unregister(address)

    @export("uint64_t *, uintptr_t, unsigned")
    def cuMemHostGetDevicePointer_v2(self, result: Any, address: int, flags: int) -> None:
        require(flags == 0, "the flags must be 0")
        require(self._context.memory.is_host(address, 1), f"{address:#x} is not pinned host memory")
        _put(result, address)

    # Peers.

    @export("int *, int, int")
    def cuDeviceCanAccessPeer(self, result: Any, device: int, peer: int) -> None:
        link = peer_link(self._card(device), self._card(peer), self._options)
        _put(result, int(device != peer and link is not None))

    @export("uintptr_t, unsigned")
    def cuCtxEnablePeerAccess(self, handle: int, flags: int) -> None:
        context, peer = self._context, self.contexts.get(handle)
        require(flags == 0, "the flags must be 0")
        if peer is None or peer is context:
            raise Failure(Result.INVALID_CONTEXT, f"{handle:#x} is no other context")
        link = peer_link(context.card, peer.card, self._options)
        require(link, "the GPUs cannot be peers", Result.PEER_ACCESS_UNSUPPORTED)
        require(peer.memory not in context.memory.peers, "", Result.PEER_ACCESS_ALREADY_ENABLED)
        context.memory.peers.add(peer.memory)

    # Modules. Loading "might require context synchronization" (the programming guide, on lazy loading).

    @export("uintptr_t *, uintptr_t")
    def cuModuleLoadData(self, handle: Any, image: int) -> None:
        context = self._context
        context.synchronize()
        _put(handle, context.modules.add(Module(image, context.card, context.memory)))

    @export("uintptr_t")
    def cuModuleUnload(self, handle: int) -> None:
        context = self._context
        context.synchronize()
        for function in context.modules[handle].handles.values():
            del context.functions[function]
        context.modules.pop(handle).unload()

    @export("uintptr_t *, uintptr_t, char *")
    def cuModuleGetFunction(self, handle: Any, module_handle: int, text: Any) -> None:
        require(text, "the name is null")
        context, name = self._context, ffi.string(text).decode(errors="replace")
        module = context.modules[module_handle]
        if name not in module.handles:
            module.handles[name] = context.functions.add(module.function(name))
        _put(handle, module.handles[name])

    @export("int *, int, uintptr_t")
    def cuFuncGetAttribute(self, value: Any, attribute: int, handle: int) -> None:
        function = self._context.functions[handle]
        values: dict[int, int] = {
            FunctionAttribute.MAX_THREADS_PER_BLOCK: function.max_threads,
            FunctionAttribute.SHARED_SIZE_BYTES: function.static_shared_bytes,
            FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES: function.max_dynamic_shared_bytes,
        }
        require(attribute in values, f"the mock has no function attribute {attribute}")
        _put(value, values[attribute])

    @export("uintptr_t, int, int")
    def cuFuncSetAttribute(self, handle: int, attribute: int, value: int) -> None:
        function = self._context.functions[handle]
        require(attribute == FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, f"attribute {attribute} cannot be set")
        room = self._context.card.chip.max_shared_bytes - function.static_shared_bytes
        require(0 <= value <= room, f"{value} bytes of dynamic shared memory are not 0 to {room}")
        function.max_dynamic_shared_bytes = value

    # Streams.

    @export("uintptr_t *, unsigned")
    def cuStreamCreate(self, handle: Any, flags: int) -> None:
        require(not flags & ~constants.CU_STREAM_NON_BLOCKING, f"there are no flags {flags:#x}")
        _put(handle, self._context.create_stream())

    @export("uintptr_t")
    def cuStreamDestroy_v2(self, handle: int) -> None:
        stream = self._context.stream(handle)
        del self._context.streams[handle]
        stream.add(stream.stop)  # Its work still runs.

    @export("uintptr_t")
    def cuStreamQuery(self, handle: int) -> None:
        stream = self._context.stream(handle)
        require(stream.finished == stream.added, "", Result.NOT_READY)

    @export("uintptr_t")
    def cuStreamSynchronize(self, handle: int) -> None:
        self._context.synchronize(self._context.stream(handle))

    @export("uintptr_t, uint64_t, uint32_t, unsigned")
    def cuStreamWriteValue32_v2(self, stream: int, address: int, value: int, flags: int) -> None:
        self._write_value(stream, address, 4, value, flags)

    @export("uintptr_t, uint64_t, uint64_t, unsigned")
    def cuStreamWriteValue64_v2(self, stream: int, address: int, value: int, flags: int) -> None:
        self._write_value(stream, address, 8, value, flags)

    def _write_value(self, handle: int, address: int, size: int, value: int, flags: int) -> None:
        require(flags == 0, "the v2 functions take no flags")
        memory = self._context.memory
        memory.is_host(address, size, alignment=size)
        stream = self._context.stream(handle)
        stream.add(lambda: stream.store(address, size, value))

    @export("uint64_t, uint64_t, size_t, uintptr_t")
    def cuMemcpyAsync(self, destination: int, source: int, size: int, handle: int) -> None:
        context = self._context
        stream, memory = context.stream(handle), context.memory
        on_host = [memory.is_host(address, size) for address in (destination, source)]
        stream.add(lambda: stream.copy(destination, source, size))
        # From host to host it is "fully synchronous" (the API's reference, on synchronization behavior).
        if all(on_host):
            context.synchronize(stream)

    @export("uint64_t, unsigned, size_t, uintptr_t")
    def cuMemsetD32Async(self, address: int, value: int, count: int, handle: int) -> None:
        self._context.memory.is_host(address, 4 * count, alignment=4)
        stream = self._context.stream(handle)
        stream.add(lambda: stream.fill(address, value.to_bytes(4, "little"), 4 * count))

    @export(f"uintptr_t, {'unsigned, ' * 7}uintptr_t, void **, void **")
    def cuLaunchKernel(self, handle: int, *rest: Any) -> None:
        grid, block, (shared_bytes, stream_handle, arguments, extra) = rest[:3], rest[3:6], rest[6:]
        context = self._context
        function, stream = context.functions[handle], context.stream(stream_handle)
        require(not extra, "the mock takes arguments only as kernelParams", Result.NOT_SUPPORTED)
        launch = function.launch(grid, block, shared_bytes, arguments)
        stream.add(lambda: stream.launch(launch))
