"""RDNA3's microcode formats (ISA manual, chapter 15): which one a word starts, and how long it is."""

LITERAL = 255
DPP16 = 250
DPP8 = 233
DPP8_FETCH_INACTIVE = 234
DPP_CODES = (DPP16, DPP8, DPP8_FETCH_INACTIVE)

_PREFIXES = {
    **{"0111111": "VOP1", "0111110": "VOPC", "0": "VOP2"},
    **{"101111101": "SOP1", "101111110": "SOPC", "101111111": "SOPP", "1011": "SOPK", "10": "SOP2"},
    **{"11001100": "VOP3P", "11001101": "VINTERP", "11001110": "LDSDIR", "110010": "VOPD", "110101": "VOP3"},
    **{"110110": "DS", "110111": "FLAT", "111000": "MUBUF", "111010": "MTBUF", "111100": "MIMG"},
    **{"111101": "SMEM", "111110": "EXP", "": "unknown"},
}
_PREFIX_BITS = 9
_BY_PREFIX = [
    next(name for prefix, name in _PREFIXES.items() if f"{top:0{_PREFIX_BITS}b}".startswith(prefix))
    for top in range(1 << _PREFIX_BITS)
]
_TWO_WORDS = frozenset(("VOP3", "VOP3P", "VOPD", "DS", "FLAT", "MUBUF", "SMEM"))
_VOP2_WITH_CONSTANT = (44, 45, 55, 56)  # v_fmamk and v_fmaak
_VOPD_WITH_CONSTANT = (1, 2)
_SETREG_IMM32 = 19


def bits(raw: int, high: int, low: int) -> int:
    """A field, as the manual numbers it. `raw` is the whole instruction, first word lowest."""
    return raw >> low & (1 << high - low + 1) - 1


def signed(value: int, width: int) -> int:
    return value - (value >> width - 1 << width)


def format_of(raw: int) -> str:
    return _BY_PREFIX[raw >> 32 - _PREFIX_BITS & (1 << _PREFIX_BITS) - 1]


def word_count(raw: int) -> int:
    """The length of the instruction that `raw` starts with; it must hold two words, if there are two."""
    name = format_of(raw)
    if name in ("VOP1", "VOP2", "VOPC"):
        source = raw & 0x1FF
        return 1 + (source == LITERAL or source in DPP_CODES or bits(raw, 30, 25) in _VOP2_WITH_CONSTANT)
    if name in ("VOP3", "VOP3P"):
        first = bits(raw, 40, 32)
        return 2 + (first in DPP_CODES or LITERAL in (first, bits(raw, 49, 41), bits(raw, 58, 50)))
    if name == "VOPD":
        constant = bits(raw, 25, 22) in _VOPD_WITH_CONSTANT or bits(raw, 21, 17) in _VOPD_WITH_CONSTANT
        return 2 + (constant or LITERAL in (raw & 0x1FF, bits(raw, 40, 32)))
    if name in ("SOP2", "SOPC"):
        return 1 + (LITERAL in (raw & 0xFF, bits(raw, 15, 8)))
    if name == "SOP1":
        return 1 + (raw & 0xFF == LITERAL)
    if name == "SOPK":
        return 1 + (bits(raw, 27, 23) == _SETREG_IMM32)
    return 1 + (name in _TWO_WORDS)
