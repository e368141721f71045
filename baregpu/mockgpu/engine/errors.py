"""How a dispatch can fail, other than by a memory fault."""


class IllegalInstruction(Exception):
    """A wave reached an instruction that is invalid, traps, or that the engine does not implement."""

    def __init__(self, instruction: str, address: int, reason: str, place: str = "") -> None:
        """Source text has no addresses: there `address` is a line, and `place` says so in words."""
        super().__init__(f"{instruction} at {place or hex(address)}: {reason}")
        self.instruction, self.address, self.reason = instruction, address, reason


class InvalidLaunch(Exception):
    """The launch state is one that the hardware or the engine cannot run."""


class Stopped(Exception):
    """The dispatch was abandoned because its engine was told to stop."""


class Finding(Exception):
    """The sanitizer caught a bug. Its text is the whole report."""

    def __init__(self, kind: str, detail: str, *, kernel: str | None = None, address: int | None = None) -> None:
        super().__init__(f"{kind} in kernel {kernel!r}: {detail}" if kernel else f"{kind}: {detail}")
        self.kind, self.detail, self.kernel, self.address = kind, detail, kernel, address
