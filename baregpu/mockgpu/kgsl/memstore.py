"""The pages in which the GPU records each context's timestamps. Every process has them, and may map them to read."""

import ctypes

from baregpu.autogen import kgsl
from baregpu.mockgpu.kgsl.addresses import GLOBAL_BASE, PAGE
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.pages import Pages

ADDRESS = GLOBAL_BASE + PAGE
BYTES = 8 * PAGE
RECORD_BYTES = ctypes.sizeof(kgsl.kgsl_devmemstore)
GLOBAL_RECORD = 0


class Memstore:
    def __init__(self, space: AddressSpace) -> None:
        self.pages = Pages(BYTES, shared=True)
        space.map(ADDRESS, self.pages.address, BYTES)

    def record(self, context_id: int) -> kgsl.kgsl_devmemstore:
        return kgsl.kgsl_devmemstore.from_address(self.pages.address + context_id * RECORD_BYTES)


def retired_address(context_id: int) -> int:
    """Where the GPU stores a context's timestamp at the end of a command."""
    return ADDRESS + context_id * RECORD_BYTES + _RETIRED_OFFSET


_RETIRED_OFFSET: int = vars(kgsl.kgsl_devmemstore)["eoptimestamp"].offset
