"""What a card with no kernel driver needs of its device, whoever made it."""

import atexit
from abc import abstractmethod

from baregpu.core.errors import DeviceFault, DeviceUnavailable
from baregpu.hcq.transport import ChannelT, TransportDevice


class BareDevice(TransportDevice[ChannelT]):
    """Nobody else would stop the card, so a subclass registers `close` to run at exit."""

    @abstractmethod
    def release_card(self) -> None: ...

    def close(self) -> None:
        """Abandon queued work, stop the card and let others have it."""
        atexit.unregister(self.close)
        self.failure = self.failure or DeviceUnavailable(f"{self.name} was shut down, as it is when the process ends")
        self.release_card()

    def poll_fault(self) -> DeviceFault | None:
        try:
            return super().poll_fault()
        except DeviceUnavailable as error:
            self.failure = DeviceUnavailable(f"{self.name}: {error}")
            raise
