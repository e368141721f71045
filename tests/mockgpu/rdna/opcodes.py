"""An encoding of every opcode in the engine's tables, with a different number in each operand field."""

from baregpu.mockgpu.rdna import cdna3_ops, memory_ops

V = 256
LITERAL = 0x4321
PREFIXES = {
    **{"SOP2": 0x80000000, "SOPK": 0xB0000000, "SOP1": 0xBE800000, "SOPC": 0xBF000000, "SOPP": 0xBF800000},
    **{"VOP2": 0, "VOP1": 0x7E000000, "VOPC": 0x7C000000, "VOP3": 0xD4000000, "VOP3P": 0xCC000000},
    **{"VOPD": 0xC8000000, "SMEM": 0xF4000000, "DS": 0xD8000000, "FLAT": 0xDC000000, "MUBUF": 0xE0000000},
}
PREFIXES = {
    "RDNA3": PREFIXES,
    "RDNA4": PREFIXES | {"FLAT": 0xEC000000, "MUBUF": 0xC4000000},
    "CDNA3": PREFIXES | {"VOP3": 0xD0000000, "VOP3P": 0xD3800000, "SMEM": 0xC0000000},
}
FIXED_SOURCES = ("movrel", "swap", "readfirstlane", "mamk", "maak", "madmk", "madak", "permlane", "accvgpr")
SHORT = ("SOP1", "SOP2", "SOPC", "SOPK", "VOP1", "VOP2", "VOPC")
SCRATCH, GLOBAL = 1, 2


def encode(isa, encoding, number, fields=0):
    raw = PREFIXES[isa.name][encoding] | number << isa.opcode_fields[encoding][1] | fields
    fixed_words = isa.long_formats.get(encoding, 1)
    return raw | LITERAL << 32 * fixed_words if isa.word_count(raw) > fixed_words else raw


def placed(fields, values):
    spans = ((*getattr(fields, name), value) for name, value in values.items())
    return sum(value % (2 << high - low) << low for high, low, value in spans)


def flat(isa, number, **values):
    return encode(isa, "FLAT", number, placed(isa.flat_fields, values))


def explicit(opcode):
    return [slot for slot in opcode.inputs if slot.role in ("", "s", "raw", "mask")]


def short_alu(isa, first=None):
    """`first` replaces the first source, where the opcode takes any kind there."""
    for encoding in SHORT:
        for number, opcode in isa.alu[encoding].items():
            fixed = any(word in opcode.name for word in FIXED_SOURCES)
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
        fields |= (126 if "cmpx" in opcode.name and not isa.is_gfx9 else 4) | (len(opcode.outputs) > 1) * 6 << 8
        yield encode(isa, "VOP3", number, fields)


def packed_alu(isa):
    singles = {number: opcode for number, (_, opcode) in cdna3_ops.PACKED_SINGLES.items() if isa.is_gfx9}
    for number, opcode in {**isa.packed, **isa.alu["VOP3P"], **singles}.items():
        count = len(explicit(opcode)) + (opcode.name == "v_mov_b32")
        sources = sum(V + 10 * n + 10 << 32 + 9 * n for n in range(count))
        yield encode(isa, "VOP3P", number, 4 | sources | 1 << 14 | 3 << 59)


def dual_alu(isa):
    for number in isa.alu.get("VOPD", ()) if isa.lanes == 32 else ():
        x = number if number < 16 else 3
        first, second = (0 if half == 8 else register for half, register in ((x, 20), (number, 41)))
        yield encode(
            isa, "VOPD", x, number << 17 | V + 10 | first << 9 | (V + 31 | second << 9) << 32 | 3 << 49 | 4 << 56
        )


def memory(isa):
    for number, opcode in isa.scalar_loads.items():
        offset = 16 if "buffer" in opcode.name else (1 << isa.scalar_offset_bits) - 16
        yield encode(isa, "SMEM", number, 2 | 16 << 6 | offset << 32 | 9 << 57 | isa.is_gfx9 * (1 << 17 | 1 << 14))
    for number, opcode in isa.ds_lanes.items():
        yield encode(isa, "DS", number, 0x0104 | 10 << 32 | ("permute" in opcode.name) * 20 << 40 | 4 << 56)
    for number, opcode in isa.ds.items():
        loads, returns = opcode.action == "load", opcode.action == "load" or "rtn" in opcode.name
        two = not loads and bool(opcode.pair_stride or opcode.action in memory_ops.TWO_OPERAND_ATOMICS)
        if opcode.name in memory_ops.COUNTERS:
            yield encode(isa, "DS", number, 0x0304 | 4 << 56)
            continue
        data = (not loads) * 20 << 40 | two * 30 << 48 | returns * 4 << 56
        yield encode(isa, "DS", number, 0x0305 | ("addtid" not in opcode.name) * 10 << 32 | data)
    for number, opcode in isa.flat.items():
        atomic, by_lane, to_lds = (word in opcode.name for word in ("atomic", "addtid", "_lds"))
        used = {"data": 20 * (opcode.action != "load"), "destination": 4 * (opcode.action != "store" and not to_lds)}
        used |= {"address": 10 * (not by_lane), "returns": atomic}
        yield flat(isa, number, segment=GLOBAL, base=8, offset=-16, **used)
        if not ("csub" in opcode.name or by_lane or to_lds):
            offset = -16 if isa.flat_fields.flat_offset_is_signed else 16
            yield flat(isa, number, base=0 if isa.is_gfx9 else isa.flat_fields.no_base, offset=offset, **used)
        if not (atomic or by_lane):
            yield flat(isa, number, segment=SCRATCH, base=8, scratch_has_address=1, offset=-16, **used)


def buffers(isa):
    for number, opcode in isa.buffer.items():
        used = {"resource": 2, "scalar_offset": 3, "address": 10, "data": 20, "offset": 48}
        used |= {"returns": "atomic" in opcode.name, "has_offset": 1, "has_index": number % 2}
        yield encode(isa, "MUBUF", number, placed(isa.buffer_fields, used) | (isa.name == "RDNA4") << 55)


def sdwa(isa):
    for encoding in ("VOP1", "VOP2", "VOPC") * isa.is_gfx9:
        for number, opcode in isa.alu[encoding].items():
            slots = (*opcode.inputs, *opcode.outputs)
            if any(word in opcode.name for word in (*FIXED_SOURCES, "mac", "dot")) or any(
                x.type.bits > 32 for x in slots
            ):
                continue
            result = 6 << 8 if "fnuz" in opcode.name else 5 << 8 | number % 3 << 11
            result = 1 << 15 | 6 << 8 if encoding == "VOPC" else result
            second = (20 << 9 | 4 << 56) * (encoding != "VOP1")
            yield (
                encode(isa, encoding, number, (encoding != "VOPC") * 4 << 17 | second)
                | 249
                | (10 | result | 1 << 16) << 32
            )


def control(isa):
    for encoding, names in isa.control.items():
        for number in names:
            if encoding == "FLAT":
                yield flat(isa, number, segment=GLOBAL, base=isa.flat_fields.no_base)
            else:
                yield encode(isa, encoding, number)
