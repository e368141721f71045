"""Private memory: a thread's own arrays and spilled registers."""

import weakref

from baregpu.autogen import a6xx
from baregpu.drivers.qcom.pm4 import Setting, fields
from baregpu.hcq.device import Device

SHADER_PROCESSORS = 2
THREADS_PER_PROCESSOR = 2048
LEAST_BYTES = 512


class PrivateMemory:
    """A slot for each thread that the GPU can hold. Kernels that overlap can share it, as they agree on its layout."""

    def __init__(self, device: Device, thread_bytes: int, per_wave: bool) -> None:
        processor_bytes = thread_bytes * THREADS_PER_PROCESSOR
        self.buffer = device.alloc(SHADER_PROCESSORS * processor_bytes, name="private memory")
        self.settings: tuple[Setting, ...] = (
            fields(a6xx.SP_CS_PVT_MEM_PARAM, MEMSIZEPERITEM_SHIFTED9=thread_bytes >> 9),
            (a6xx.SP_CS_PVT_MEM_BASE, self.buffer.address),
            fields(a6xx.SP_CS_PVT_MEM_SIZE, TOTALPVTMEMSIZE_SHIFTED12=processor_bytes >> 12, PERWAVEMEMLAYOUT=per_wave),
            fields(a6xx.SP_CS_PVT_MEM_STACK_OFFSET, OFFSET_SHIFTED11=processor_bytes >> 11),
        )


NO_PRIVATE_MEMORY: tuple[Setting, ...] = (
    (a6xx.SP_CS_PVT_MEM_PARAM, 0),
    (a6xx.SP_CS_PVT_MEM_BASE, 0),
    (a6xx.SP_CS_PVT_MEM_SIZE, 0),
    (a6xx.SP_CS_PVT_MEM_STACK_OFFSET, 0),
)


class PrivatePool:
    """One of each power of two and layout, for as long as a kernel needs it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._memories: weakref.WeakValueDictionary[tuple[int, bool], PrivateMemory] = weakref.WeakValueDictionary()

    def take(self, thread_bytes: int, per_wave: bool) -> PrivateMemory:
        key = max(1 << (thread_bytes - 1).bit_length(), LEAST_BYTES), per_wave
        return self._memories.get(key) or self._memories.setdefault(key, PrivateMemory(self._device, *key))
