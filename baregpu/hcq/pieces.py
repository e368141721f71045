"""Commands that a queue takes in several pieces."""

from baregpu.hcq.encoder import Encoder
from baregpu.hcq.stream import Stream


class PieceEncoder(Encoder):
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
            offset = self.cut()
        content += packets
        return offset

    def cut(self) -> int:
        """Start another piece, and return its offset."""
        self.end_piece()
        self._piece_starts.append(len(self.stream.commands.content))
        return self._piece_starts[-1]

    def end_piece(self) -> None:
        """The place for padding."""

    def finish(self) -> None:
        self.end_piece()
        ends = [*self._piece_starts[1:], len(self.stream.commands.content)]
        self.pieces = [(start, end) for start, end in zip(self._piece_starts, ends, strict=True) if end > start]
