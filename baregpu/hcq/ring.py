"""A ring of commands that the host writes and a device reads."""


class Ring:
    """Positions count bytes since the ring was made, and never wrap."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self.size = len(memory)
        self.written = 0
        self.consumed = 0
        """The device is known to be done with everything before this position."""

    @property
    def room(self) -> int:
        """One word stays unused, since hardware takes equal offsets for an empty ring."""
        return self.size - (self.written - self.consumed) - 4

    @property
    def bytes_before_wrap(self) -> int:
        return self.size - self.written % self.size

    def write(self, data: bytes | bytearray | memoryview) -> None:
        size = len(data)
        if size > self.room:
            raise ValueError(f"{size} bytes do not fit a ring with room for {self.room}")
        start = self.written % self.size
        if start + size <= self.size:
            self.memory[start : start + size] = data
        else:
            head = self.size - start
            self.memory[start:] = data[:head]
            self.memory[: size - head] = data[head:]
        self.written += size
