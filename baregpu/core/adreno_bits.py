"""Adreno's registers and packets, as Mesa's XML gives them.

A field whose name ends in _SHIFTEDn holds its value shifted right by n bits.
"""

from collections.abc import Mapping

from baregpu.core.registers import BitFields


class AdrenoRegister(BitFields):
    """`words` consecutive registers from `offset` on, as one little-endian integer. A type-4 packet writes them."""

    def __init__(self, name: str, offset: int, words: int, fields: Mapping[str, tuple[int, int]]) -> None:
        super().__init__(name, fields)
        self.offset = offset
        self.words = words


class Payload(BitFields):
    """What follows the header of a type-7 packet, as one little-endian integer.

    `words` is what the fields span. Some packets leave the last of them out, and some add data.
    """

    def __init__(self, name: str, opcode: int, words: int, fields: Mapping[str, tuple[int, int]]) -> None:
        super().__init__(name, fields)
        self.opcode = opcode
        self.words = words
