"""An encoding of every opcode in the engine's tables, with a different number in each operand field."""

from baregpu.mockgpu.rdna import RDNA3, RDNA4, memory_ops, vector_ops

V = 256
LITERAL = 0x4321
PREFIXES = {
    **{"SOP2": 0x80000000, "SOPK": 0xB0000000, "SOP1": 0xBE800000, "SOPC": 0xBF000000, "SOPP": 0xBF800000},
    **{"VOP2": 0, "VOP1": 0x7E000000, "VOPC": 0x7C000000, "VOP3": 0xD4000000, "VOP3P": 0xCC000000},
    **{"VOPD": 0xC8000000, "SMEM": 0xF4000000, "DS": 0xD8000000, "FLAT": 0xDC000000, "MUBUF": 0xE0000000},
}
PREFIXES = {RDNA3: PREFIXES, RDNA4: PREFIXES | {"FLAT": 0xEC000000, "MUBUF": 0xC4000000}}
SHORT = ("SOP1", "SOP2", "SOPC", "SOPK", "VOP1", "VOP2", "VOPC")
SCRATCH, GLOBAL, NULL = 1, 2, 124


def encode(isa, encoding, number, fields=0):
    raw = PREFIXES[isa][encoding] | number << isa.opcode_fields[encoding][1] | fields
    fixed_words = isa.long_formats.get(encoding, 1)
    return raw | LITERAL << 32 * fixed_words if isa.word_count(raw) > fixed_words else raw


def flat(isa, number, **values):
    fields = isa.flat_fields._asdict()
    parts = (value % (2 << fields[name][0] - fields[name][1]) << fields[name][1] for name, value in values.items())
    return encode(isa, "FLAT", number, sum(parts))


def explicit(opcode):
    return [slot for slot in opcode.inputs if slot.role in ("", "s", "raw", "mask")]


def short_alu(isa, first=None):
    """`first` replaces the first source, where the opcode takes any kind there."""
    for encoding in SHORT:
        for number, opcode in isa.alu[encoding].items():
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
            yield encode(isa, encoding, number, fields[encoding])


def long_alu(isa):
    for number, opcode in isa.vop3.items():
        sources = [10 * n + V * (slot.role in ("", "raw")) for n, slot in enumerate(explicit(opcode), 1)]
        fields = sum(source << 32 + 9 * n for n, source in enumerate(sources))
        fields |= (126 if "cmpx" in opcode.name else 4) | (len(opcode.outputs) > 1) * 6 << 8
        yield encode(isa, "VOP3", number, fields)


def packed_alu(isa):
    for number in (*isa.packed, *isa.alu["VOP3P"]):
        count = 2 if number in isa.packed and number not in (0, 9, 14) else 3
        sources = sum(V + 10 * n + 10 << 32 + 9 * n for n in range(count))
        yield encode(isa, "VOP3P", number, 4 | sources | 1 << 14 | 3 << 59)


def dual_alu(isa):
    for number in isa.alu["VOPD"]:
        x = number if number < 16 else 3
        first, second = (0 if half == 8 else register for half, register in ((x, 20), (number, 41)))
        yield encode(
            isa, "VOPD", x, number << 17 | V + 10 | first << 9 | (V + 31 | second << 9) << 32 | 3 << 49 | 4 << 56
        )


def memory(isa):
    for number in isa.scalar_loads:
        yield encode(isa, "SMEM", number, 2 | 16 << 6 | (1 << isa.scalar_offset_bits) - 16 << 32 | 9 << 57)
    for number, opcode in vector_ops.DS_LANES.items():
        yield encode(isa, "DS", number, 0x0104 | 10 << 32 | ("permute" in opcode.name) * 20 << 40 | 4 << 56)
    for number, opcode in isa.ds.items():
        loads, returns = opcode.action == "load", opcode.action == "load" or "rtn" in opcode.name
        two = not loads and bool(opcode.pair_stride or opcode.action in memory_ops.TWO_OPERAND_ATOMICS)
        yield encode(isa, "DS", number, 0x0305 | 10 << 32 | (not loads) * 20 << 40 | two * 30 << 48 | returns * 4 << 56)
    for number, opcode in isa.flat.items():
        atomic = opcode.name.startswith("atomic")
        used = {"data": 20 * (opcode.action != "load"), "destination": 4 * (opcode.action != "store")}
        used |= {"address": 10, "returns": atomic}
        yield flat(isa, number, segment=GLOBAL, base=8, offset=-16, **used)
        if "csub" not in opcode.name:
            yield flat(isa, number, base=NULL, offset=-16 if isa is RDNA4 else 16, **used)
        if not atomic:
            yield flat(isa, number, segment=SCRATCH, base=8, scratch_has_address=1, offset=-16, **used)


def control(isa):
    for encoding, names in isa.control.items():
        for number in names:
            yield flat(isa, number, segment=GLOBAL, base=NULL) if encoding == "FLAT" else encode(isa, encoding, number)
