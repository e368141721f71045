"""A falcon's two memories. Code lies in tagged blocks, and runs at the address that the tags give it."""

from baregpu.mockgpu.pci.core import Refused
from baregpu.mockgpu.pci.storage import Storage

BLOCK_BYTES = 256
BLOCKS = 256
MEMORY_BYTES = BLOCKS * BLOCK_BYTES
_TAG_MASK, _VALID, _SECURE = 0xFFFF, 1 << 16, 1 << 17


class FalconMemory:
    def __init__(self, storage: Storage, name: str) -> None:
        self._all = storage.memory(name, 2 * MEMORY_BYTES + 4 * BLOCKS).view()
        self._code, self._data = self._all[:MEMORY_BYTES], self._all[MEMORY_BYTES : 2 * MEMORY_BYTES]
        self._tags = self._all[2 * MEMORY_BYTES :][: 4 * BLOCKS].cast("I")

    @property
    def empty(self) -> bool:
        return not any(self._tags)

    def scrub(self) -> None:
        self._all[:] = bytes(len(self._all))

    def write_code(self, place: int, content: bytes, tag: int, *, secure: bool) -> None:
        _write(self._code, "IMEM", place, content)
        self._tags[place // BLOCK_BYTES] = tag & _TAG_MASK | _VALID | _SECURE * secure

    def write_data(self, place: int, content: bytes) -> None:
        _write(self._data, "DMEM", place, content)

    def data(self, place: int = 0, size: int = MEMORY_BYTES) -> bytes:
        return bytes(self._data[place : place + size])

    def secure_code(self, address: int) -> bytes:
        """From that address on, for as long as secure blocks follow each other."""
        places = {tag: block * BLOCK_BYTES for block, tag in enumerate(self._tags)}
        first, blocks = address // BLOCK_BYTES & _TAG_MASK | _VALID | _SECURE, list[memoryview]()
        while (place := places.get(first + len(blocks))) is not None:
            blocks.append(self._code[place : place + BLOCK_BYTES])
        return b"".join(blocks)[address % BLOCK_BYTES :]


def _write(memory: memoryview, name: str, place: int, content: bytes) -> None:
    if place + len(content) > len(memory):
        raise Refused(f"{place:#x} is beyond the {len(memory):#x} bytes of its {name} (FALCON_HWCFG)")
    memory[place : place + len(content)] = content
