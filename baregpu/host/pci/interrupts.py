"""An eventfd that counts a card's interrupts, for any number of waiting threads."""

import os
import select
import threading
from contextlib import suppress


class InterruptCounter:
    """Reading an eventfd empties it. So one thread at a time sleeps on it, and the others sleep until that wakes."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._count = 0
        self._watcher: int | None = None
        self._stopped = False
        self._changed = threading.Condition()

    def count(self) -> int:
        with self._changed:
            if self._watcher is None and not self._stopped:
                with suppress(BlockingIOError):
                    self._count += os.eventfd_read(self.fd)
            return self._count

    def wait(self, seen: int, seconds: float) -> int:
        me = threading.get_ident()
        try:
            with self._changed:
                if self.count() > seen or self._stopped:
                    return self._count
                if self._watcher is not None:
                    self._changed.wait(seconds)
                    return self.count()
                self._watcher = me
            poller = select.poll()
            poller.register(self.fd, select.POLLIN)
            poller.poll(1000 * seconds)
        finally:
            if self._watcher == me:
                with self._changed:
                    self._watcher = None
                    self._changed.notify_all()
        return self.count()

    def stop(self) -> None:
        """Send all waiting threads home, so that the eventfd can be closed."""
        with self._changed:
            self._stopped = True
            os.eventfd_write(self.fd, 1)
            self._changed.wait_for(lambda: self._watcher in (None, threading.get_ident()))

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1
