"""Fields and operand codes of RDNA's microcode formats (ISA manuals, chapter 15)."""

LITERAL = 255
DPP16 = 250
DPP8 = 233
DPP8_FETCH_INACTIVE = 234
DPP_CODES = (DPP16, DPP8, DPP8_FETCH_INACTIVE)


def bits(raw: int, high: int, low: int) -> int:
    """A field, as the manual numbers it. `raw` is the whole instruction, first word lowest."""
    return raw >> low & (1 << high - low + 1) - 1


def signed(value: int, width: int) -> int:
    return value - (value >> width - 1 << width)
