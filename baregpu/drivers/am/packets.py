"""What the PM4 and SDMA encoders share."""

import struct

from baregpu.core.registers import Packet
from baregpu.hcq.pieces import PieceEncoder
from baregpu.hcq.stream import Late, Operand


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


class PacketEncoder(PieceEncoder):
    def emit_with(self, template: Template, *operands: Operand) -> None:
        """Append a packet whose 64-bit operands may be known only at submission."""
        start = self.emit(template(*(0 if isinstance(operand, Late) else operand for operand in operands)))
        for offset, operand in zip(template.offsets, operands, strict=True):
            if isinstance(operand, Late):
                self.stream.commands.place(start + offset, operand, 8)
