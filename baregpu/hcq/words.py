"""Commands for a queue that a native thread runs: packets of one size, made of 64-bit words."""

import enum
import struct

from baregpu.core.units import GpuAddress
from baregpu.hcq.encoder import Encoder
from baregpu.hcq.stream import Late, Operand

WORD_BYTES = 8
RING_ENTRY = struct.Struct("<4Q")
"""The commands' address, their size, the timeline value, and padding to a power of two."""


class Opcode(enum.IntEnum):
    """Those that all such queues have, with their operands. A driver numbers its own from 5."""

    COPY = 1  # destination, source, bytes
    FILL = 2  # destination, pattern, 32-bit words
    WAIT = 3  # address, value
    SIGNAL = 4  # address, value


class WordEncoder(Encoder):
    layout: struct.Struct
    """Of a packet: an opcode, and room for the most operands that any has."""

    def copy(self, destination: Operand, source: Operand, size: int) -> None:
        self.packet(Opcode.COPY, destination, source, size)

    def fill(self, destination: Operand, pattern: int, size: int) -> None:
        self.packet(Opcode.FILL, destination, pattern, size // 4)

    def barrier(self) -> None:
        """Each packet ends before the next one starts."""

    def wait(self, signal: GpuAddress, value: int) -> None:
        self.packet(Opcode.WAIT, signal, value)

    def signal(self, signal: GpuAddress, value: int) -> None:
        self.packet(Opcode.SIGNAL, signal, value)

    def packet(self, *words: Operand) -> None:
        commands = self.stream.commands
        fixed = [0] * (self.layout.size // WORD_BYTES)
        for number, word in enumerate(words):
            if isinstance(word, Late):
                commands.place(len(commands.content) + WORD_BYTES * number, word, WORD_BYTES)
            else:
                fixed[number] = word
        commands.content += self.layout.pack(*fixed)
