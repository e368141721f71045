"""The exceptions of the public surface. A message is one line: the cause, then the remedy."""


class Error(Exception):
    """Base of every error that baregpu raises for reasons other than a bad shape, dtype or index."""


class DeviceUnavailable(Error):
    """The device does not exist, cannot be opened, or can no longer be used by this process."""


class DeviceFault(Error):
    """The device touched memory that it may not, or met a command that it cannot run."""

    def __init__(self, message: str, *, address: int | None = None, kernel: str | None = None) -> None:
        super().__init__(message)
        self.address = address
        self.kernel = kernel


class DeviceTimeout(Error):
    """A wait passed its deadline."""


class OutOfMemory(Error):
    """An allocation does not fit, even after the caches were dropped."""


class CompileError(Error):
    """A kernel cannot be compiled, or a kernel image cannot be loaded."""


class SanitizerError(Error):
    """A mock GPU caught a kernel or a command stream doing what hardware leaves undefined."""

    def __init__(
        self, message: str = "", *, kind: str | None = None, kernel: str | None = None, address: int | None = None
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.kernel = kernel
        self.address = address
