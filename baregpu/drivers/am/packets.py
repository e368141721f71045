"""What the PM4 and SDMA encoders share."""

import struct

from baregpu.core.registers import Packet
from baregpu.hcq.encoder import Encoder
from baregpu.hcq.stream import Late, Operand, Stream


class Template:
    """A packet that is fixed but for some adjacent operands, which makes it cheap to produce."""

    def __init__(self, packet: Packet, /, *operands: str, **fixed: int) -> None:
        layout = "<" + "".join({32: "I", 64: "Q"}[packet[name].width] for name in operands)
        self._operands = struct.Struct(layout)
        self.offsets = [packet.byte_offset(name) for name in operands]
        start, end = self.offsets[0], self.offsets[-1] + packet[operands[-1]].width // 8
        assert end - start == self._operands.size, f"{operands} are not adjacent"
        self.nbytes = packet.nbytes
        blank = packet.pack(**fixed)
        self._head, self._tail = blank[:start], blank[end:]

    def __call__(self, *values: int) -> bytes:
        return self._head + self._operands.pack(*values) + self._tail


class PacketEncoder(Encoder):
    """Notes where its commands may be cut, for when they exceed what a queue takes at once."""

    def __init__(self, stream: Stream, longest_piece: int) -> None:
        super().__init__(stream)
        self._longest_piece = longest_piece
        self._piece_starts = [0]

    def emit(self, packets: bytes) -> int:
        """Append packets that must stay together, and return their offset."""
        content = self.stream.commands.content
        offset = len(content)
        if offset + len(packets) - self._piece_starts[-1] > self._longest_piece:
            self.end_piece()
            offset = len(content)
            self._piece_starts.append(offset)
        content += packets
        return offset

    def emit_with(self, template: Template, *operands: Operand) -> None:
        """Append a packet whose 64-bit operands may be known only at submission."""
        start = self.emit(template(*(0 if isinstance(operand, Late) else operand for operand in operands)))
        for offset, operand in zip(template.offsets, operands, strict=True):
            if isinstance(operand, Late):
                self.stream.commands.place(start + offset, operand, 8)

    def end_piece(self) -> None:
        """The place for padding."""

    def finish(self) -> None:
        self.end_piece()
        ends = [*self._piece_starts[1:], len(self.stream.commands.content)]
        self.pieces = [(start, end) for start, end in zip(self._piece_starts, ends, strict=True) if end > start]
