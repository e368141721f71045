"""A GPU that can be reached in several ways, such as through its kernel driver or over bare PCIe."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from baregpu.core.errors import DeviceFault, OutOfMemory
from baregpu.hcq.allocator import Region, Window
from baregpu.hcq.device import Device
from baregpu.hcq.queue import QueueKind

ChannelT = TypeVar("ChannelT")


class BaseTransport(ABC, Generic[ChannelT]):
    """One of those ways. What a channel is, is the vendor's to say."""

    @abstractmethod
    def allocate(self, size: int, host: bool) -> Region:
        """VRAM, or host memory that the GPU does not cache. Either may hold code. Raises OutOfMemory."""

    @abstractmethod
    def free(self, region: Region) -> None: ...

    @abstractmethod
    def free_bytes(self, host: bool) -> int: ...

    @abstractmethod
    def map_host(self, region: Region) -> Window:
        """Host memory of any other device. Unless that has the same driver, these are ordinary pages."""

    @abstractmethod
    def reaches(self, peer: object) -> bool:
        """Whether it can map the VRAM behind another transport, of any kind."""

    @abstractmethod
    def map_peer(self, peer: object, region: Region) -> Window:
        """VRAM behind a transport that it reaches."""

    @abstractmethod
    def open_channel(self, kind: QueueKind, ring_bytes: int) -> ChannelT:
        """A running hardware queue. Raises OutOfMemory."""

    @abstractmethod
    def poll_fault(self) -> DeviceFault | None:
        """Never blocks."""


class TransportDevice(Device, Generic[ChannelT]):
    transport: BaseTransport[ChannelT]

    def allocate_region(self, size: int, host: bool) -> Region:
        return self.transport.allocate(size, host)

    def free_region(self, region: Region) -> None:
        self.transport.free(region)

    def free_bytes(self, host: bool) -> int:
        return self.transport.free_bytes(host)

    def reaches_peer(self, other: Device) -> bool:
        return isinstance(other, TransportDevice) and self.transport.reaches(other.transport)

    def open_window(self, owner: Device, region: Region) -> Window:
        if region.cpu_address is not None:
            return self.transport.map_host(region)
        assert isinstance(owner, TransportDevice)
        return self.transport.map_peer(owner.transport, region)

    def poll_fault(self) -> DeviceFault | None:
        return self.transport.poll_fault()

    def open_channel(self, kind: QueueKind, ring_bytes: int) -> ChannelT:
        try:
            return self.transport.open_channel(kind, ring_bytes)
        except OutOfMemory:
            self.drop_caches()
            return self.transport.open_channel(kind, ring_bytes)
