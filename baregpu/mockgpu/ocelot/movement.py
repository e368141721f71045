"""Rules for memory, control and shuffles."""

import re

from baregpu.mockgpu.ocelot.rules import LETTERS, Unsupported, in_registers, is_literal, rule

DATA = r"(?:[usb](?:8|16|32|64)|f32|f64)"


@rule(rf"(ld|st)(?:\.volatile)?(\.global|\.shared|\.local|\.param|\.const)?(?:\.nc)?(?:\.v[248])?\.({DATA})", 2)
def _access(verb: str, space: str | None, kind: str, first: str, second: str) -> str:
    """It has no vectors of 32 bytes, and wants a register for an element. .const variables lie in global memory."""
    values, place = (first, second) if verb == "ld" else (second, first)
    opcode, size = f"{verb}{'.global' if space == '.const' else space or ''}.{kind}", int(kind[1:]) // 8
    address = re.fullmatch(r"\[\s*([%\w$]+)\s*(?:\+\s*(-?\d+)\s*)?\]", place)
    if address is None:
        raise Unsupported(f"the address {place[:80]}")
    base, offset = address[1], int(address[2] or 0)
    elements = [element.strip() for element in values.strip("{}").split(",")]
    if verb == "ld" and base in elements[:-1]:
        raise Unsupported("a vector load that overwrites its own address")
    text = ""
    for number, element in enumerate(elements):
        place = f"[{base}+{offset + number * size}]"
        if verb == "st" and is_literal(element):
            load, element = in_registers(kind if size > 1 else "b16", element)
            text += load
        if element != "_":
            text += f"{opcode} {element}, {place};" if verb == "ld" else f"{opcode} {place}, {element};"
    return text


@rule(r"cvta\.(?:to\.)?(?:global|const)\.u64", 2)
def _generic_address(d: str, a: str) -> str:
    return f"mov.u64 {d}, {a}"


@rule(r"bar\.sync|barrier(?:\.cta)?\.sync(?:\.aligned)?", 1)
def _barrier(number: str) -> str:
    if number != "0":
        raise Unsupported(f"the named barrier {number[:80]}")
    return "bar.sync 0"


@rule(r"(ret|exit|trap)", 0)
def _end(verb: str) -> str:
    """It ends the whole block at any of these, whatever the guard."""
    return f"{'mov.u64 #sound, 0;' if verb == 'trap' else ''} bra ocelot_end"


@rule(r"mov\.b(16|32|64)", 2)
def _move(bits: str, d: str, a: str) -> str:
    """It has no sink for a part that is not wanted."""
    sink = f"#{LETTERS.get(str(int(bits) // (d.count(',') + 1)), 'h')}0"
    d = re.sub(r"\b_\b", sink, d)
    return f"mov.b{bits} {d}, {a}"


@rule(r"mov\.pred", 2)
def _move_predicate(d: str, a: str) -> str:
    if is_literal(a):
        return f"mov.u32 #w0, {a}; setp.ne.u32 {d}, #w0, 0"
    return f"or.pred {d}, {a}, {a}"


_SHUFFLE_LANES = {
    "up": "sub.s32 #w4, #w1, #w2; setp.ge.s32 #p0, #w4, #w5",
    "down": "add.s32 #w4, #w1, #w2; setp.le.s32 #p0, #w4, #w5",
    "bfly": "xor.b32 #w4, #w1, #w2; setp.le.s32 #p0, #w4, #w5",
    "idx": "and.b32 #w4, #w2, #w7; or.b32 #w4, #w4, #w6; setp.le.s32 #p0, #w4, #w5",
}


@rule(r"shfl\.sync\.(up|down|bfly|idx)\.b32", 5)
def _shuffle(mode: str, d: str, a: str, b: str, c: str, members: str) -> str:
    """Its own shfl gives zeros, so values go through shared memory.

    It runs each instruction for all of a block's converged threads before the next, so that needs no barrier.
    Should a member be elsewhere, the dispatch fails.
    """
    load, a, b, c, members = in_registers("b32", a, b, c, members)
    d, _, in_range = d.partition("|")
    return f"""{load}
        mov.u32 #w0, %tid.z; mov.u32 #w1, %ntid.y; mov.u32 #w2, %tid.y; mad.lo.u32 #w0, #w0, #w1, #w2;
        mov.u32 #w1, %ntid.x; mov.u32 #w2, %tid.x; mad.lo.u32 #w0, #w0, #w1, #w2;
        and.b32 #w1, #w0, 31; and.b32 #w2, {b}, 31;
        shr.u32 #w3, {c}, 8; and.b32 #w3, #w3, 31; not.b32 #w7, #w3; and.b32 #w6, #w1, #w3;
        and.b32 #w5, {c}, 31; and.b32 #w5, #w5, #w7; or.b32 #w5, #w5, #w6;
        {_SHUFFLE_LANES[mode]}; selp.b32 #w4, #w4, #w1, #p0;
        sub.s32 #w2, #w0, #w1; add.s32 #w2, #w2, #w4;
        mov.u64 #d0, ocelot_exchange; mad.wide.u32 #d1, #w0, 8, #d0; mad.wide.u32 #d2, #w2, 8, #d0;
        mov.u32 #w5, 0; mov.u32 #w6, 1;
        st.shared.u32 [#d2+4], #w5; st.shared.u32 [#d1], {a}; st.shared.u32 [#d1+4], #w6;
        ld.shared.u32 #w3, [#d2]; ld.shared.u32 #w5, [#d2+4];
        shr.u32 #w6, {members}, #w4; and.b32 #w6, #w6, 1; setp.gt.u32 #p1, #w6, #w5;
        selp.b64 #sound, 0, #sound, #p1;
        {f"or.pred {in_range}, #p0, #p0;" if in_range else ""} mov.b32 {d}, #w3"""
