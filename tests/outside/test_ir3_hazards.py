"""The sanitizer's check of delay slots and sync flags, on code from Mesa's assembler and compiler."""

import numpy as np
import pytest

from baregpu.autogen import ir3
from baregpu.mockgpu.ir3.decoder import decode
from baregpu.mockgpu.ir3.hazards import find_hazards
from tests.outside.mesa import assemble
from tests.outside.mesa_arithmetic import conversions
from tests.outside.mesa_nir import Shader
from tests.outside.mesa_programs import Program

# Every flag and every delay slot in these is needed. A semicolon parts instructions.
TIGHT = {
    "alu": "(nop3) add.f r0.x, r1.x, r1.y; mul.f r0.y, r0.x, r0.x",
    "alu, filled": "add.f r0.x, r1.x, r1.y; mov.u32u32 r2.x, 1; (rpt1)nop; mul.f r0.y, r1.x, r0.x",
    "addend": "(nop1) add.f r0.x, r1.x, r1.y; mad.f32 r0.y, r1.x, r1.y, r0.x",
    "factor": "(nop3) add.f r0.x, r1.x, r1.y; mad.f32 r0.y, r1.x, r0.x, r1.y",
    "select": "(nop3) add.f r0.x, r1.x, r1.y; sel.b32 r0.y, r1.x, r1.y, r0.x",
    "to sfu": "mov.u32u32 r0.x, 1; (rpt5)nop; rsq r0.y, r0.x",
    "to address": "mov.u32u32 r0.y, 1; (rpt5)nop; ldg.u32 r1.x, g[r0.x], 1",
    "to stored vector": "mov.u32u32 r1.w, 1; (rpt5)nop; stg.u32 g[r0.x], r1.x, 4",
    "to texture": "mov.u32u32 r0.y, 1; (rpt5)nop; isam (f32)(xyzw)r1.x, r0.x, s#0, t#0",
    "loads fill no slot": "mov.u32u32 r0.x, 1; ldl.u32 r2.x, l[r3.x], 1; (rpt2)nop; add.u r0.y, r0.x, 1",
    "half of a full": "mov.u32u32 r1.x, 1; (rpt5)nop; add.u hr0.x, hr2.y, hr0.y",
    "full of a half": "mov.u16u16 hr2.y, 1; (rpt5)nop; add.u r0.x, r1.x, 1",
    "half": "mov.u16u16 hr2.y, 1; (rpt2)nop; add.u hr0.x, hr2.y, hr2.x",
    "narrowed result": "(nop3) cmps.u.lt hr2.x, r3.x, 1; cov.u16u32 r0.x, hr2.x",
    "repeated writer": "(rpt2)mov.f32f32 r0.x, (r)c0.x; (rpt1)nop; add.f r1.x, r0.x, r0.y",
    "repeated reader": "mov.f32f32 r0.y, c0.y; (rpt1)nop; (rpt1)add.f r1.x, (r)r0.x, (r)c0.x",
    "both repeated": "(rpt1)mov.f32f32 r0.x, c0.x; (rpt1)nop; (rpt1)add.f r1.x, (r)r0.x, (r)c0.x",
    "swap": "mov.u32u32 r0.y, 1; (rpt1)nop; swz.u32u32 r0.y, r0.x, r0.x, r0.y; (rpt2)nop; add.u r1.x, r0.x, 1",
    "predicate": "(nop3) cmps.u.lt p0.y, r0.x, 1; (rpt2)nop; br !p0.y, #out; out:",
    "predication": "(nop3) cmps.u.lt p0.x, r0.x, 1; (rpt2)nop; predt; prede",
    "address register": "mova a0.x, hr0.x; (rpt5)nop; mov.u32u32 r1.x, c<a0.x + 4>",
    "indexed write": "mova a0.x, hr0.x; (rpt5)nop; mov.u32u32 r<a0.x + 8>, r1.x",
    "sfu result": "rcp r0.x, r1.x; (ss)add.f r0.y, r0.x, r0.x",
    "sfu source": "rcp r0.x, r1.x; (ss)mov.u32u32 r1.x, 0",
    "sfu to store": "rcp r0.x, r1.x; (ss)nop; stl.u32 l[r2.x], r0.x, 1",
    "load": "ldg.u32 r1.x, g[r0.x], 4; (sy)add.u r2.x, r1.w, 1",
    "load overwritten": "ldp.u32 r1.x, p[r0.x], 1; (sy)mov.u32u32 r1.x, 1",
    "load over a half": "ldg.u16 hr2.y, g[r0.x], 1; (sy)add.u r2.x, r1.x, 1",
    "load's address, ss": "ldg.u32 r1.x, g[r0.x], 1; (ss)mov.u32u32 r0.y, 1",
    "load's address, sy": "ldg.u32 r1.x, g[r0.x], 1; (sy)mov.u32u32 r0.y, 1",
    "store's data": "stg.u32 g[r0.x], r1.x, 2; (ss)mov.u32u32 r1.y, 1",
    "shared load": "ldl.u32 r1.x, l[r0.x], 1; (ss)add.u r2.x, r1.x, 1",
    "texture": "isam (f32)(xw)r1.x, r0.x, s#0, t#0; mov.u32u32 r1.y, 1; (sy)add.f r2.x, r1.w, r1.x",
    "global atomic": "atomic.g.add.untyped.1d.u32.1.g r1.x, r0.x, r0.z; (sy)add.u r2.x, r1.x, 1",
    "shared atomic": "atomic.add.untyped.1d.u32.1.l r1.x, l[r0.x], r0.z; (ss)add.u r2.x, r1.x, 1",
    "shared register": "mov.u32u32 r48.x, r0.x; (ss)add.u r2.x, r48.x, 1",
    "constant": "stc.u32 c[8], r0.x, 2; (ss)add.u r2.x, c2.y, 1",
    "barrier": "fence.r.w; (ss)nop; (sy)bar.g; (ss)nop; (sy)ldl.u32 r1.x, l[r0.x], 1",
    "taken branch": "ldl.u32 r1.x, l[r0.x], 1; br p0.x, #other; end; other: (ss)add.u r2.x, r1.x, 1",
    "one of two ways": "br p0.x, #join; (nop3) add.u r1.x, r0.x, 1; join: (jp)add.u r2.x, r1.x, 1",
    "next turn's load": "top: (sy)add.u r2.x, r1.x, 1; ldg.u32 r1.x, g[r0.x], 1; br p0.x, #top",
    "next turn's sum": "top: (nop3) add.u r2.x, r2.x, 1; br p0.x, #top",
    "after an arm": "predt; rcp r1.x, r0.x; predf; mov.u32u32 r1.x, 0; prede; (ss)mad.f32 r2.x, r3.x, r3.x, r1.x",
}


def words_of(code):
    code = assemble(code.replace("; ", "\n").replace(": ", ":\n") + "\nend") if isinstance(code, str) else code
    return np.frombuffer(code, "<u8").tolist()


def hazards(words, merged=True):
    return find_hazards([decode(word) for word in words], 0, merged)


def weakened(words):
    """Each way to take away one flag or one delay slot: the kind of report to expect, and the code."""
    for index, word in enumerate(words):
        instruction = decode(word)
        fields, changes = instruction.fields, []
        layout = ir3.CAT0["nop"].fields if instruction.category < 2 else ir3.INSTRUCTIONS[instruction.name].fields
        changes += [("missing wait", word ^ 1 << layout[flag][0]) for flag in ("SS", "SY") if fields.get(flag)]
        if instruction.name == "nop" and instruction.repeat:
            changes.append(("missing delay", word - (1 << layout["REPEAT"][0])))
        elif instruction.nops:
            flipped = instruction.nops ^ instruction.nops - 1
            changes.append(("missing delay", word ^ 1 << layout["SRC1_R"][0] ^ flipped >> 1 << layout["SRC2_R"][0]))
        for kind, changed in changes:
            yield kind, [*words[:index], changed, *words[index + 1 :]]


@pytest.mark.parametrize("name", TIGHT)
def test_each_flag_and_slot_is_missed(name):
    words = words_of(TIGHT[name])
    assert hazards(words) == {}
    cases = list(weakened(words))
    assert cases
    for kind, code in cases:
        assert {hazard.kind for hazard in hazards(code).values()} == {kind}


@pytest.mark.parametrize(
    ("text", "detail"),
    [
        (
            "ldg.u32 r1.x, g[r0.x], 2; (ss)add.u r2.x, r1.y, 1",
            "it reads r1.y, which ldg (instruction 0) may not have written yet; it needs (sy)",
        ),
        (
            "stg.u32 g[r0.x], r1.x, 1; (sy)ldl.u32 r1.x, l[r2.x], 1",
            "it overwrites r1.x, which stg (instruction 0) may not have read yet; it needs (ss) on a nop before it",
        ),
        (
            "ldg.u32 r1.x, g[r0.x], 1; mov.u16u16 hr0.w, 0",
            "it overwrites hr0.w, which ldg (instruction 0) may not have read yet; it needs (ss) or (sy)",
        ),
        (
            "(nop2) add.u r1.x, r0.x, 1; cov.u16u32 r2.x, hr2.y",
            "it reads hr2.y too soon after add.u (instruction 0) writes r1.x; it needs 4 more delay slots",
        ),
    ],
)
def test_the_report_names_register_producer_and_remedy(text, detail):
    assert {index: hazard.detail for index, hazard in hazards(words_of(text)).items()} == {1: detail}


@pytest.mark.parametrize(
    ("text", "slots"),
    [
        ("(rpt1)add.u r0.y, (r)r0.x, 1", 3),
        ("(rpt3)mul.f r0.x, (r)r1.x, r0.z", 3),
        ("(rpt3)mov.u32u32 r0.w, (r)r0.x", 1),
        ("(rpt1)cov.f16f32 r0.x, (r)hr0.x", 6),
    ],
)
def test_a_repetition_waits_for_an_earlier_one_like_any_instruction(text, slots):
    assert f"it needs {slots} more delay slot" in hazards(words_of(text))[0].detail


def test_halves_alias_only_in_a_merged_file():
    words = words_of("ldg.u32 r1.x, g[r0.x], 1; add.u hr4.x, hr2.x, hr2.y")
    assert list(hazards(words)) == [1]
    assert hazards(words, merged=False) == {}


@pytest.mark.parametrize(
    "text",
    [
        "mov.u32u32 r0.x, 1; rcp r0.x, r0.y; (ss)add.f r1.x, r0.x, r0.x",
        "mov.u32u32 r0.x, 1; mov.u32u32 r0.x, 2; add.u r1.x, r1.y, 1; mov.u32u32 r1.y, 0",
        "mov.u32u32 r0.x, 1; br p0.x, #out; br !p0.x, #out; add.u r1.x, r0.x, 1; out:",
        "(rpt3)add.u r0.x, (r)r0.y, 1",
        "ldg.u32 r1.x, g[r0.x], 1; jump #out; add.u r2.x, r1.x, 1; out:",
    ],
)
def test_harmless_code_passes(text):
    assert hazards(words_of(text)) == {}


@pytest.mark.parametrize("seed", range(40))
def test_mesas_code_passes(seed):
    assert hazards(words_of(Program(seed, preamble=seed % 2 == 0).shader.compile().code)) == {}


def test_a_barrier_before_a_loop_passes_although_mesa_loses_its_flags():
    s = Shader("wr", shared_bytes=256)
    link = s.variable(s.load(s.arg(1), s.thread_id()))
    s.barrier(modes=0)
    with s.loop():
        s.set(link, s.load(0, s.get(link)))
        s.jump("break", s.ult(s.get(link), 7))
    s.store(s.arg(0), 0, s.get(link))
    assert hazards(words_of(s.compile().code)) == {}


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_mesa_adds_nothing_to_straight_code_that_the_check_does_not_need(dtype):
    words = words_of(conversions(dtype, preamble=False).shader.compile().code)
    cases = list(weakened(words))
    assert len(cases) > 10
    assert [kind for kind, code in cases if kind not in {hazard.kind for hazard in hazards(code).values()}] == []
