"""Cubins as libcuda's modules."""

import dataclasses
import hashlib
import threading
import weakref

from baregpu.core.errors import CompileError
from baregpu.core.image import Signature
from baregpu.drivers.nv.cubin import Cubin
from baregpu.drivers.nv.cuda.api import CallFailed, FunctionAttribute
from baregpu.drivers.nv.cuda.context import Context
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Kernel
from baregpu.native import nvjitlink
from baregpu.native.cache import cached

CUBIN_VERSION = 13
"""Of the CUDA whose nvJitLink makes our cubins. An older libcuda may not read them."""

# An event gives only float32 milliseconds since another event, so a kernel reads the clock.
CLOCK_PTX = """
.version 7.0
.target sm_75
.address_size 64

.visible .entry timestamp(.param .u64 target)
{
    .reg .b64 %rd<3>;
    ld.param.u64 %rd1, [target];
    mov.u64 %rd2, %globaltimer;
    st.global.u64 [%rd1], %rd2;
    ret;
}
"""


def clock_image(chip: str) -> bytes:
    return cached("kernels", f"{nvjitlink.version()} {chip} {CLOCK_PTX}", lambda: nvjitlink.link(CLOCK_PTX, chip))


@dataclasses.dataclass(eq=False)
class Module:
    cubin: Cubin
    """It keeps the image, of which libcuda may load parts later."""
    handle: int


class CudaKernel(Kernel):
    def __init__(self, device: Device, signature: Signature, module: Module, function: int) -> None:
        super().__init__(device, signature)
        self.module = module
        self.function = function
        self.argument_bytes = max((slot.offset + slot.size for slot in signature.args), default=0)


class Loader:
    def __init__(self, device: Device, context: Context, max_shared_bytes: int) -> None:
        self._device = device
        self._context = context
        self._max_shared_bytes = max_shared_bytes
        self._lock = threading.Lock()
        # Kernels of one image share its code and its variables.
        self._modules: weakref.WeakValueDictionary[bytes, Module] = weakref.WeakValueDictionary()
        self._unused: list[int] = []
        """Unloading waits for running kernels, which the garbage collector must not; loading may do so anyway."""

    def load(self, image: bytes, name: str) -> CudaKernel:
        digest = hashlib.sha256(image).digest()
        with self._lock:
            module = self._modules.get(digest)
            # cuModuleLoadData takes no size, so it must never see a damaged image.
            cubin = module.cubin if module else Cubin(image, self._device.chip)
            signature = cubin.kernel(name).signature
            self._unload_unused()
            try:
                if module is None:
                    module = self._modules[digest] = Module(cubin, self._context.get("cuModuleLoadData", cubin.image))
                    weakref.finalize(module, self._unused.append, module.handle)
                return self._kernel(module, signature)
            except CallFailed as error:
                raise CompileError(f"libcuda refuses kernel {name!r}: {error}{self._advice()}") from None

    def trim(self) -> None:
        with self._lock:
            self._unload_unused()

    def _unload_unused(self) -> None:
        while self._unused:
            self._context.call("cuModuleUnload", self._unused.pop())

    def _kernel(self, module: Module, signature: Signature) -> CudaKernel:
        context = self._context
        # This also ends lazy loading, which would otherwise happen at the first launch.
        function = context.get("cuModuleGetFunction", module.handle, signature.name.encode())
        threads = context.get("cuFuncGetAttribute", FunctionAttribute.MAX_THREADS_PER_BLOCK, function)
        room = self._max_shared_bytes - context.get("cuFuncGetAttribute", FunctionAttribute.SHARED_SIZE_BYTES, function)
        # Unless asked, libcuda allows a block only 48 KiB.
        context.call("cuFuncSetAttribute", function, FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, room)
        signature = dataclasses.replace(signature, max_block_threads=min(threads, signature.max_block_threads))
        return CudaKernel(self._device, signature, module, function)

    def _advice(self) -> str:
        version = self._context.api.version()
        if float(version) >= CUBIN_VERSION:
            return ""
        return f"; this is libcuda {version}, and cubins of CUDA {CUBIN_VERSION} need NVIDIA's driver 580 or later"
