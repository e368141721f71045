"""Each instruction as gpuocelot runs it right: as it is, as a sequence with exactly its result, or not at all."""

import re

from baregpu.mockgpu.ocelot import arithmetic, movement  # noqa: F401 (they fill RULES)
from baregpu.mockgpu.ocelot.rules import FLOAT, RULES, Unsupported

TEMPORARIES = [
    ".reg .pred %ocelot_p<4>;",
    ".reg .b16 %ocelot_h<12>;",
    ".reg .b32 %ocelot_w<12>;",
    ".reg .b64 %ocelot_d<12>;",
    ".reg .b64 %ocelot_address;",
    ".reg .b64 %ocelot_sound;",
]
# `ptx_run` returns nothing, even after a trap. So each thread that ends soundly counts itself.
PROLOGUE = ["mov.u64 %ocelot_sound, 1;"]
EPILOGUE = [
    "ocelot_end:",
    "ld.param.u64 %ocelot_d0, [ocelot_threads];",
    "atom.global.add.u64 %ocelot_d1, [%ocelot_d0], %ocelot_sound;",
    "ret;",
]
EXCHANGE = ".shared .align 8 .b8 ocelot_exchange[8192];"
"""For shuffles: each thread's value, and whether it is there."""

_INTEGER = r"[us](?:16|32|64)"
_BITS = r"[usb](?:16|32|64)"
_LONG_LITERAL = re.compile(r"(?<![\w-])(0[xX][0-9a-fA-F]{16}|[1-9]\d{18,19})U?\b")
_FLOAT_LITERAL = re.compile(r"0[fFdD]([0-9a-fA-F]{8,16})")

UNCHANGED = re.compile(
    "|".join(
        [
            rf"(?:add|sub|div|rem|min|max|mul\.lo|mad\.lo)\.{_INTEGER}",
            r"(?:mul\.wide|mul\.hi|mad\.hi)\.[us](?:16|32)",
            r"(?:neg|abs)\.s(?:16|32|64)",
            rf"(?:add|sub|mul)(?:\.rn)?\.{FLOAT}",
            rf"(?:div|sqrt|rcp)\.rn\.{FLOAT}",
            rf"(?:neg|copysign)\.{FLOAT}",
            r"(?:ex2|lg2|sin|cos|rcp|sqrt|rsqrt|div)\.approx(?:\.ftz)?\.f32",
            r"(?:and|or|xor|not)\.(?:pred|b16|b32|b64)",
            r"(?:popc|clz|brev)\.b(?:32|64)",
            rf"selp\.(?:{_BITS}|{FLOAT})|mov\.(?:{_INTEGER}|{FLOAT})",
            rf"setp\.(?:eq|ne|lt|le|gt|ge)(?:\.(?:and|or|xor))?\.{_BITS}",
            rf"setp\.(?:eq|lt|le|gt|ge|num|nan)(?:\.(?:and|or|xor))?\.{FLOAT}",
            r"cvt\.[us](?:8|16|32|64)\.[us](?:8|16|32|64)",
            rf"cvt\.rn\.{FLOAT}\.[us](?:8|16|32|64)",
            r"cvt\.(?:f64\.f32|rn\.f32\.f64|r[nzmp]i\.f32\.f32)",
            r"cvta\.(?:to\.)?(?:shared|local)\.u64",
            r"atom\.(?:global|shared)\.(?:add\.(?:u32|s32|u64|f32)|(?:min|max)\.[us]32|(?:and|or|xor|exch|cas)\.b32)",
            r"bra(?:\.uni)?|membar\.(?:cta|gl|sys)",
        ]
    )
)


def is_known(opcode: str) -> bool:
    return bool(UNCHANGED.fullmatch(opcode)) or any(pattern.fullmatch(opcode) for pattern, _, _ in RULES)


def translate(opcode: str, operands: list[str]) -> list[str]:
    if re.search(r"\.[usb]\d+$", opcode):
        operands = [_FLOAT_LITERAL.sub(r"0x\1", text) if text[0] in "0{" else text for text in operands]
    text = f"{opcode} {', '.join(operands)}" if UNCHANGED.fullmatch(opcode) else None
    for pattern, count, function in RULES:
        if text is None and (match := pattern.fullmatch(opcode)) and count == len(operands):
            text = function(*match.groups(), *operands)
    if text is None:
        raise Unsupported(f"{opcode} with {len(operands)} operands")
    text = _LONG_LITERAL.sub(_signed, text).replace("#", "%ocelot_")
    return [f"{line.strip()};" for line in text.split(";") if line.strip()]


def _signed(literal: re.Match[str]) -> str:
    """It reads every integer as a signed one, and clamps it."""
    value = int(literal[1], 0)
    return str(value - (1 << 64) if value >> 63 else value)
