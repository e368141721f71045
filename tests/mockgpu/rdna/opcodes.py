"""An encoding of every opcode in the engine's tables, with a different number in each operand field."""

from baregpu.mockgpu.rdna import decoder, memory_ops, vector_ops
from baregpu.mockgpu.rdna.control_ops import CONTROL
from baregpu.mockgpu.rdna.encoding import word_count

V = 256
LITERAL = 0x4321
PREFIXES = {
    **{"SOP2": 0x80000000, "SOPK": 0xB0000000, "SOP1": 0xBE800000, "SOPC": 0xBF000000, "SOPP": 0xBF800000},
    **{"VOP2": 0, "VOP1": 0x7E000000, "VOPC": 0x7C000000, "VOP3": 0xD4000000, "VOP3P": 0xCC000000},
    **{"VOPD": 0xC8000000, "SMEM": 0xF4000000, "DS": 0xD8000000, "FLAT": 0xDC000000, "MUBUF": 0xE0000000},
}


def encode(encoding, number, fields=0):
    raw = PREFIXES[encoding] | number << decoder.OPCODE_FIELDS[encoding][1] | fields
    fixed_words = 1 if encoding.startswith("SOP") or encoding in ("VOP1", "VOP2", "VOPC") else 2
    return raw | LITERAL << 32 * fixed_words if word_count(raw) > fixed_words else raw


def explicit(opcode):
    return [slot for slot in opcode.inputs if slot.role in ("", "s", "raw", "mask")]


def short_alu(first=None):
    """`first` replaces the first source, where the opcode takes any kind there."""
    for encoding, table in decoder.ALU_TABLES.items():
        for number, opcode in table.items():
            fixed = any(word in opcode.name for word in ("movrel", "swap", "readfirstlane", "fmamk", "fmaak"))
            source = (V + 10 if encoding[0] == "V" else 10) if first is None or fixed else first
            fields = {
                "SOP2": 4 << 16 | 20 << 8 | source,
                "SOPK": 4 << 16 | 0x8123,
                "SOP1": 4 << 16 | source * bool(explicit(opcode)),
                "SOPC": 20 << 8 | source,
                "VOP2": 4 << 17 | 20 << 9 | source,
                "VOP1": 4 << 17 | source,
                "VOPC": 20 << 9 | source,
            }
            yield encode(encoding, number, fields[encoding])


def long_alu():
    for number, opcode in decoder.VOP3.items():
        sources = [10 * n + V * (slot.role in ("", "raw")) for n, slot in enumerate(explicit(opcode), 1)]
        fields = sum(source << 32 + 9 * n for n, source in enumerate(sources))
        fields |= (126 if "cmpx" in opcode.name else 4) | (len(opcode.outputs) > 1) * 6 << 8
        yield encode("VOP3", number, fields)


def packed_alu():
    for number in (*vector_ops.PACKED, *vector_ops.VOP3P):
        count = 2 if number in vector_ops.PACKED and number not in (0, 9, 14) else 3
        sources = sum(V + 10 * n + 10 << 32 + 9 * n for n in range(count))
        yield encode("VOP3P", number, 4 | sources | 1 << 14 | 3 << 59)


def dual_alu():
    for number in vector_ops.VOPD:
        x = number if number < 16 else 3
        first, second = (0 if half == 8 else register for half, register in ((x, 20), (number, 41)))
        yield encode("VOPD", x, number << 17 | V + 10 | first << 9 | (V + 31 | second << 9) << 32 | 3 << 49 | 4 << 56)


def memory():
    for number in decoder.SCALAR_LOAD_BITS:
        yield encode("SMEM", number, 2 | 16 << 6 | 0x1FFFF0 << 32 | 9 << 57)
    for number, opcode in vector_ops.DS_LANES.items():
        yield encode("DS", number, 0x0104 | 10 << 32 | ("permute" in opcode.name) * 20 << 40 | 4 << 56)
    for number, opcode in memory_ops.DS.items():
        loads, returns = opcode.action == "load", opcode.action == "load" or "rtn" in opcode.name
        two = not loads and bool(opcode.pair_stride or opcode.action in memory_ops.TWO_OPERAND_ATOMICS)
        yield encode("DS", number, 0x0305 | 10 << 32 | (not loads) * 20 << 40 | two * 30 << 48 | returns * 4 << 56)
    for number, opcode in memory_ops.FLAT.items():
        atomic = opcode.name.startswith("atomic")
        registers = (
            10 << 32 | (opcode.action != "load") * 20 << 40 | (opcode.action != "store") * 4 << 56 | atomic << 14
        )
        yield encode("FLAT", number, registers | 2 << 16 | 8 << 48 | 0x1FF0)
        if opcode.action != "csub":
            yield encode("FLAT", number, registers | 124 << 48 | 0x10)
        if not atomic:
            yield encode("FLAT", number, registers | 1 << 16 | 8 << 48 | 1 << 55 | 0x1FF0)


def control():
    return [encode(encoding, number) for encoding, names in CONTROL.items() for number in names]
