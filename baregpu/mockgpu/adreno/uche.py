"""Code, constants and descriptors come through UCHE, which does not see what the CPU or a packet writes to memory."""

from baregpu.mockgpu.adreno.packets import IllegalPacket
from baregpu.mockgpu.memory import AddressSpace


class StateFetches:
    """Remembers what was fetched from each address since the last invalidation, and refuses to fetch anything else."""

    def __init__(self, space: AddressSpace) -> None:
        self._space = space
        self._fetched: dict[int, tuple[bytes, int]] = {}
        self._bypasses = 0

    def invalidate(self) -> None:
        self._fetched.clear()

    def bypassed(self) -> None:
        """Something other than a kernel may have written memory. A kernel's stores do come through UCHE."""
        self._bypasses += 1

    def read(self, address: int, size: int, what: str) -> bytes:
        data = self._space.read(address, size)
        if address in self._fetched:
            cached, bypasses = self._fetched[address]
            if bypasses != self._bypasses and cached[:size] != data[: len(cached)]:
                raise IllegalPacket(
                    f"stale {what} at {address:#x}: the memory has changed since it was last fetched, "
                    "and no CACHE_INVALIDATE has come since (tu_flush_for_access)"
                )
        self._fetched[address] = data, self._bypasses
        return data
