import contextlib
import random
import re

import pytest

from baregpu.mockgpu.engine.handlers import handler_ir
from baregpu.mockgpu.ptx import IllegalInstruction, InvalidLaunch, inlining, parser, support
from baregpu.mockgpu.ptx.handlers import PTX
from baregpu.mockgpu.ptx.kernel import Translation
from tests.mockgpu.ptx import frame
from tests.mockgpu.ptx.cases import GROUPS, cases_of
from tests.mockgpu.ptx.harness import HEAD, module

WITH_LINE_INFORMATION = """// A comment with ; and {
.version 8.0
.target sm_90, debug
.address_size 64
.file 1 "folder//odd;name{.cu", 12, 34
.extern .func (.param .b32 status) vprintf(.param .b64 format, .param .b64 values);
.visible .entry kernel(.param .u64 .ptr .global .align 1 out) .maxntid 64, 1, 1 .minnctapersm 2
{
.reg .pred %p; .reg .b32 %r; .reg .b64 %l;
.loc 1 5 3, function_name $L__info_string0, inlined_at 1 9 2
ld.param.u64 %l, /* over
two lines */ [out];
$L__tmp1:
.pragma "nounroll";
{ .reg .b32 %r; mov.u32 %r, 7; st.global.b32 [%l], %r; }
trap;
}
.section .debug_str {
$L__info_string0:
.b8 95,90,0
}
"""


@pytest.mark.parametrize("line_end", ["\n", "\0", "\r\n"])
def test_comments_and_debugging_directives_leave_the_lines_as_they_are(machine, line_end):
    with pytest.raises(IllegalInstruction, match="trap at line 16"):
        machine.launch(WITH_LINE_INFORMATION.replace("\n", line_end))
    assert machine.out[0] == 7


@pytest.mark.parametrize(
    ("statement", "bits"),
    [
        ("mov.b32 %r0, 017;", 15),
        ("mov.b32 %r0, 0b101U;", 5),
        ("mov.s32 %r0, -0x10;", 2**32 - 16),
        ("mov.u32 %r0, WARP_SZ;", 32),
        ("mov.f32 %r0, -0f3F800000;", 0xBF800000),
        ("mov.f32 %r0, 0d3FF8000000000000;", 0x3FC00000),
        ("add.f32 %r0, 2.5e-1, .25;", 0x3F000000),
        (".shared .b32 words[4]; mov.u32 %r0, words[3];", 12),
        (".shared .b32 words[4]; mov.u32 %r0, words+(1<<2)*3;", 12),
        ("add.u32 %r0, (1 + 2) * 3 | 16, (4);", 29),
        ("mov.s32 %r0, -7 / 2 + (-1 < 1U) + (-8 >> 1) + !0;", 2**32 - 6),
        ("mov.u32 %r0, WARP_SZ > 16 && 1 ? ~0 >> 60 : (.u64)5;", 15),
        ("mov.f32 %r0, 1.5 * 2.0 - 2.0;", 0x3F800000),
        (".reg .v2 .b32 v, w<2>; mov.v2.b32 v, {3, 4}; mov.v2.b32 w1, {v.y, v.x}; mad.lo.u32 %r0, w1.x, 10, w1.g;", 43),
        (".reg .v4 .b32 v; ld.param.v4.b32 v, [extra]; st.global.v4.b32 [%out], v; mov.b32 %r0, v.w;", 13),
        (".reg .b128 q; mov.b128 q, {5, 6}; st.global.b128 [%out], q; ld.global.b32 %r0, [%out+8];", 6),
    ],
)
def test_literals(machine, statement, bits):
    assert machine.run(statement, 1) == [bits]


def doubling_calls(depth):
    functions = "".join(f".func f{n}() {{ call f{n + 1}; call f{n + 1}; }}" for n in range(depth))
    return module("call f0;", functions)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (HEAD + "\x7fELF", "line 4 of the PTX: cannot read"),
        (HEAD + "ret;", "line 4 .* outside any function"),
        (HEAD.replace("64", "32") + ".global .b8 x;", "line 3"),
        (module("")[:-1], "never closed"),
        (module("/* ret;"), "never closed"),
        (module(".reg .b33 %odd;"), "line 8 .* declaration"),
        (module("{" * 100 + "}" * 100), "nested more than 64"),
        (module(".shared .b8 x[999999]; mov.u32 %r0, x;"), "bytes of shared memory"),
        (module(".local .b8 x[999999999999]; mov.u32 %r0, x;"), "bytes of local memory"),
        (module(".local .b8 x[99999]; mov.u32 %r0, x;"), "needs 100000 bytes of local memory"),
        (module(".param .b8 x[999999999999];"), "statements"),
        (HEAD + ".entry kernel(.param .b8 x[99999]) { ret; }", "bytes of parameters"),
        (module("call f;" * 100, ".func f() {" + "ret;" * 99 + "}"), "statements, with its calls expanded"),
        (doubling_calls(500), "nested calls"),
    ],
    ids=lambda text: text[:30] if HEAD[:8] not in text else "",
)
def test_malformed_and_oversized_modules_are_refused(machine, monkeypatch, text, problem):
    monkeypatch.setattr(inlining, "MAX_ITEMS", 5000)
    with pytest.raises(InvalidLaunch, match=problem):
        machine.launch(text)


@pytest.mark.parametrize(("limit", "problem"), [("MAX_CHARACTERS", "limit is 10"), ("MAX_STATEMENTS", "10 statements")])
def test_a_module_has_a_greatest_size(monkeypatch, limit, problem):
    monkeypatch.setattr(parser, limit, 10)
    with pytest.raises(InvalidLaunch, match=problem):
        parser.Module(module("ret;"))


def mutants(count, seed):
    """Cases in which a few words are replaced by words of other cases."""
    cases = [case for group in GROUPS for case in cases_of(group, "sm_90")]
    word = re.compile(r"\.?%?\w+|\S")
    pools = {}
    for found in sorted({found for case in cases for found in word.findall(case.code)}):
        pools.setdefault(found[0] if found[0] in ".%" else "", []).append(found)
    chance = random.Random(seed)
    for case in chance.choices(cases, k=count):
        spot = chance.choice(list(word.finditer(case.code)))
        other = chance.choice(pools[spot[0][0] if spot[0][0] in ".%" else ""])
        yield frame.module([case._replace(code=case.code[: spot.start()] + other + case.code[spot.end() :])], "sm_90")


def test_damaged_kernels_are_translated_or_refused_and_nothing_else():
    handlers, refusals = set(), 0
    for text in mutants(600, seed=0):
        with contextlib.suppress(InvalidLaunch):
            translation = Translation(text, "case0", 0)
            refusals += len(translation.refusals)
            steps = [step for _, steps in translation.listing for step in steps]
            handlers |= {(step.handler, len(step.fields) + (step.target is not None)) for step in steps}
    assert refusals > 100
    assert all(handler_ir(PTX, *handler) for handler in handlers)


def test_the_table_of_instructions_tells_what_is_refused():
    table = support.instructions()
    assert {table[name][0] for name in ("add", "bra", "call", "cp.async", "ldmatrix")} == {"exact"}
    assert {table[name][0] for name in ("ex2.approx", "div.full", "mma")} == {"approximate"}
    for name in (name for name, (status, _) in table.items() if status == "unsupported"):
        assert Translation(module(f"{name} %r0, [%l0];"), "kernel", 0).refusals, name
