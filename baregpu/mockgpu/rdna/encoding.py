"""Fields and operand codes of AMD's microcode formats (ISA manuals, "Microcode Formats")."""

LITERAL = 255
SDWA = 249
DPP16 = 250
DPP8 = 233
DPP8_FETCH_INACTIVE = 234
DPP_CODES = (DPP16, DPP8, DPP8_FETCH_INACTIVE)

Field = tuple[int, int]
"""Its highest and lowest bit."""


def bits(raw: int, high: int, low: int) -> int:
    """A field, as the manual numbers it. `raw` is the whole instruction, first word lowest."""
    return raw >> low & (1 << high - low + 1) - 1


def signed(value: int, width: int) -> int:
    return value - (value >> width - 1 << width)


def signed_bits(raw: int, high: int, low: int) -> int:
    return signed(bits(raw, high, low), high - low + 1)
