"""The part of a wave's MODE register that changes what instructions do.

Code is translated for the mode that it runs in, so handlers never test it. The low ten bits are
MODE's own. Above them are the operands to which GFX9's s_set_gpr_idx_on adds M0.
"""

from baregpu.mockgpu.rdna.encoding import bits

ROUNDING = 0xF  # Two bits for f32, then two for f16 and f64
DENORMALS_SHIFT = 4
DENORMALS = 0xF << DENORMALS_SHIFT
DX10_CLAMP = 1 << 8
IEEE = 1 << 9
INDEXED_SHIFT = 10
INDEXED = 0xF << INDEXED_SHIFT
INDEXED_SOURCE, INDEXED_DESTINATION = 1 << INDEXED_SHIFT, 8 << INDEXED_SHIFT
BITS = 14

REGISTER = 1  # Its number for s_getreg and s_setreg
UNIMPLEMENTED = 1 << 23 | 3 << 27  # FP16_OVFL, and GFX9's GPR_IDX_EN and VSKIP


def rounding(mode: int, width: int) -> int:
    """To nearest even, up, down, or toward zero."""
    return (mode if width == 32 else mode >> 2) & 3


def kept_denormals(mode: int, width: int) -> int:
    """Bit 0 for inputs, and bit 1 for results."""
    return rounding(mode >> DENORMALS_SHIFT, width)


def register_field(immediate: int) -> tuple[int, int, int]:
    """What s_getreg or s_setreg names: the register's number, the field's lowest bit, and the field's mask."""
    shift, size = bits(immediate, 10, 6), bits(immediate, 15, 11) + 1
    return bits(immediate, 5, 0), shift, (1 << size) - 1 << shift & 0xFFFFFFFF


def after(mode: int, name: str, raw: int, existing: int) -> int:
    """The mode that follows a control instruction, if the instruction's own words decide it."""
    match name:
        case "s_round_mode":
            return mode & ~ROUNDING | raw & 0xF
        case "s_denorm_mode":
            return mode & ~DENORMALS | (raw & 0xF) << DENORMALS_SHIFT
        case "s_set_gpr_idx_on":
            return mode & ~INDEXED | bits(raw, 11, 8) << INDEXED_SHIFT
        case "s_set_gpr_idx_off":
            return mode & ~INDEXED
        case "s_setreg_imm32_b32":
            register, shift, mask = register_field(raw)
            mask &= existing if register == REGISTER else 0
            return mode & ~mask | raw >> 32 << shift & mask
    return mode
