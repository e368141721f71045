"""Cases of several instructions: memory, atomics, lanes that meet, and lanes that part. Each is one block."""

import functools
import operator
import random

from tests.mockgpu.ptx.exact import FORMATS
from tests.mockgpu.ptx.frame import BLOCK, Case
from tests.mockgpu.ptx.integer_cases import edges, value

_random = random.Random(1)
A, B = ([_random.getrandbits(64) for _ in range(BLOCK)] for _ in range(2))
W = [number % 2**32 for number in A]
REGISTERS = ".reg .pred %p<3>; .reg .b16 %h<4>; .reg .b32 %r<6>; .reg .b64 %l<4>;\n"


def block(name, widths, code, function, columns=(A, B), preamble=""):
    """`function` gives the results of thread t."""
    rows = list(zip(*columns, strict=True))
    return Case(name, REGISTERS + code, widths, rows, lambda _: list(map(function, range(BLOCK))), preamble=preamble)


def warp(t):
    return range(t & 32, (t & 32) + 32)


def ballot(t, test):
    return sum(bool(test(other)) << other % 32 for other in warp(t))


def memory():
    homes = {
        "global": "mov.b64 %l0, %out;",
        "shared": ".shared .align 16 .b8 area[1024]; mov.u64 %l0, area; mad.wide.u32 %l0, %t, 16, %l0;",
        "local": ".local .align 16 .b8 area[64]; mov.u64 %l0, area; rem.u32 %r0, %t, 4; "
        "mad.wide.u32 %l0, %r0, 16, %l0;",
    }
    for number, (space, home) in enumerate(homes.items()):
        for via, convert in ((f".{space}", ""), ("", f"cvta.{space}.u64 %l0, %l0;")):
            code = f"""{home} st.{space}.v2.b64 [%l0], {{%a, %b}}; {convert}
                ld{via}.s8 %x, [%l0+9]; st{via}.u8 [%l0+1], %t; ld{via}.v4.b32 {{%r0, %r1, %r2, %r3}}, [%l0];
                mov.b64 %y, {{%r3, %r0}};"""
            yield block(
                f"{space} through ld{via}",
                "64 64 = 64 64",
                code,
                lambda t: (value("s8", B[t] >> 8), (W[t] & ~0xFF00 | t << 8) << 32 | B[t] >> 32),
            )
        code = f"""{home} cvta.{space}.u64 %l1, %l0; cvta.to.{space}.u64 %l2, %l1; sub.u64 %y, %l2, %l0;
            isspacep.global %p0, %l1; isspacep.shared %p1, %l1; isspacep.local %p2, %l1;
            selp.b32 %x, 1, 0, %p0; @%p1 add.u32 %x, %x, 2; @%p2 add.u32 %x, %x, 4;"""
        yield block(f"isspacep of {space}", "32 64 = 64", code, lambda t, number=number: (1 << number, 0))
    for name in ("u8", "s8", "u16", "s16", "s32"):
        yield block(
            f"ld.{name}", "64 = 64", f"ld.global.nc.{name} %x, [%in+4];", lambda t, n=name: value(n, A[t] >> 32)
        )
    for count, name in ((2, "u8"), (4, "s8"), (2, "s16"), (4, "u16")):
        bits, registers = int(name[1:]), [f"%h{n}" for n in range(count)]

        def reverse(t, count=count, bits=bits, name=name):
            parts = [A[t] >> bits * n & 2**bits - 1 for n in range(count)]
            return sum(part << bits * n for n, part in enumerate(reversed(parts))), value(name, parts[1])

        code = f"""ld.global.v{count}.{name} {{{", ".join(registers)}}}, [%in];
            mov.b16 %y, %h1; st.global.b64 [%out], 0;
            st.global.v{count}.{name} [%out], {{{", ".join(registers[::-1])}}}; ld.volatile.global.b64 %x, [%out];"""
        yield block(f"v{count}.{name}", "64 16 = 64", code, reverse)
    code = """.shared .align 4 .b32 words[64]; mov.u32 %r0, words; mad.lo.u32 %r1, %t, 4, %r0; st.shared.b32 [%r1], %a;
        bar.sync 0; mad.lo.s32 %r1, %t, -4, %r0; ld.shared.b32 %x, [%r1+252]; ld.shared.b32 %y, [words+8];"""
    yield block("shared memory between warps", "32 32 = 32", code, lambda t: (W[63 - t], W[2]))
    table = "\n.global .align 4 .u32 primes[4] = {2, 3, 5, 7};\n"
    code = """and.b32 %r0, %t, 3; mov.u64 %l0, primes; mad.wide.u32 %l0, %r0, 4, %l0; ld.global.u32 %x, [%l0];
        ld.global.u32 %y, [primes+12];"""
    yield block("a global variable", "32 32 = 32", code, lambda t: ((2, 3, 5, 7)[t % 4], 7), preamble=table)


def atomics():
    updates = {
        "add.u32 add.u64": operator.add,
        "min.s32 min.u64": min,
        "max.u32 max.s64": max,
        "and.b32": operator.and_,
        "or.b64": operator.or_,
        "xor.b32": operator.xor,
        "exch.b32 exch.b64": lambda old, b: b,
        "cas.b16 cas.b32 cas.b64": lambda old, b: 5 if old == b else old,
        "inc.u32": lambda old, b: 0 if old >= b else old + 1,
        "dec.u32": lambda old, b: b if old == 0 or old > b else old - 1,
    }
    for texts, update in updates.items():
        for text in texts.split():
            name = text.split(".")[1]
            yield _atomic(
                text, edges(int(name[1:]))[::2], lambda *row, f=update, n=name: f(*(value(n, x) for x in row))
            )
    for text in ("add.f32", "add.f64", "add.noftz.f16"):
        form = FORMATS[text[-3:]]

        def add(*row, form=form):
            bits = form.round(sum(form.value(bits, flush=form.bits == 32) or 0 for bits in row))
            return form.flush(bits) if form.bits == 32 else bits

        yield _atomic(text, [0, 1, *(form.round(x) for x in (1, -1, 0.1, 3, -1000, 1e-3))], add)
    code = """.shared .align 8 .b32 sums[2]; st.shared.v2.b32 [sums], {0, 0}; bar.sync 0; red.shared.add.u32 [sums], %a;
        atom.shared.add.f32 %r0, [sums+4], 0f00000001; bar.sync 0; ld.shared.v2.b32 {%x, %y}, [sums];"""
    yield block("sums in shared memory", "32 32 = 32", code, lambda t: (sum(W), BLOCK))


def _atomic(text, numbers, update):
    bits, rows = int(text[-2:]), [(a, b) for a in numbers for b in numbers]
    code = f"""st.global.b{bits} [%out], %a; atom.global.{text} %y, [%out], %b{", 5" * text.startswith("cas")};
        ld.volatile.global.b{bits} %x, [%out];"""
    widths = f"{bits} {bits} = {bits} {bits}"
    return block(f"atom.{text}", widths, code, lambda t: (update(*rows[t]), rows[t][0]), list(zip(*rows, strict=True)))


def lanes():
    for width in (32, 8):
        for mode, b, source in (
            ("up", 3, lambda t, width: t - 3 if t % width >= 3 else None),
            ("down", 5, lambda t, width: t + 5 if t % width + 5 < width else None),
            ("bfly", 9, lambda t, width: t ^ 9 if (t ^ 9) // width <= t // width else None),
            ("idx", 43, lambda t, width: t // width * width + 43 % width),
        ):

            def shuffled(t, source=source, width=width):
                return (W[t], 0) if source(t, width) is None else (W[source(t, width)], 1)

            code = f"shfl.sync.{mode}.b32 %x|%y, %a, {b}, {32 - width << 8 | 31 * (mode != 'up')}, -1;"
            yield block(code, "32 1 = 32", code, shuffled)
    code = "shfl.sync.idx.b32 %x, %a, %b, 31, 0xffffffff;"
    yield block(code, "32 = 32 32", code, lambda t: W[t & 32 | B[t] % 32])
    code = "setp.lt.s32 %p0, %a, 0; vote.sync.ballot.b32 %x, !%p0, -1; activemask.b32 %y;"
    yield block("ballot", "32 32 = 32", code, lambda t: (ballot(t, lambda other: W[other] < 2**31), -1))
    quarter = "and.b32 %r0, %t, 24; shl.b32 %r0, 255, %r0;"
    for mode, test in (("all", all), ("any", any), ("uni", lambda votes: len(set(votes)) == 1)):
        code = f"{quarter} setp.lt.u32 %p0, %t, 20; vote.sync.{mode}.pred %x, %p0, %r0;"
        yield block(f"vote.{mode}", "1 = 32", code, lambda t, test=test: test([(t & 56) + n < 20 for n in range(8)]))
    code = "and.b64 %l0, %a, 0x100000001; match.any.sync.b64 %x, %l0, -1;"
    yield block("match.any", "32 = 64", code, lambda t: ballot(t, lambda other: not (A[other] ^ A[t]) & 0x100000001))
    code = "min.u32 %r0, %t, 20; match.all.sync.b32 %x|%y, %r0, -1;"
    yield block("match.all", "32 1 = 32", code, lambda t: (-1, 1) if t >= 32 else (0, 0))
    for text, function in (("add.s32", operator.add), ("min.s32", min), ("max.u32", max), ("xor.b32", operator.xor)):

        def reduced(t, text=text, function=function):
            return functools.reduce(function, (value(text[-3:], W[other]) for other in warp(t)))

        yield block(f"redux.{text}", "32 = 32", f"redux.sync.{text} %x, %a, -1;", reduced)
    code = """setp.lt.s32 %p0, %a, 0; bar.red.popc.u32 %x, 0, %p0; bar.red.and.pred %p1, 0, %p0;
        bar.red.or.pred %p2, 0, !%p0; xor.pred %y, %p1, %p2;"""
    yield block("bar.red", "32 1 = 32", code, lambda t: (sum(word >> 31 for word in W), 1))
    for name in ("eq", "lt", "le", "gt", "ge"):
        code, test = f"mov.u32 %x, %lanemask_{name}; mov.u32 %y, %laneid;", getattr(operator, name)
        yield block(code, "32 32 = 32", code, lambda t, test=test: (ballot(t, lambda other: test(other, t)), t % 32))
    code = "mov.u32 %x, %ntid.x; mov.u32 %r0, %nctaid.y; mov.u32 %r1, %tid.z; add.u32 %y, %r0, %r1;"
    yield block("sizes", "32 32 = 32", code, lambda t: (BLOCK, 1))


def collatz(number):
    return 0 if number == 1 else 1 + collatz(3 * number + 1 if number % 2 else number // 2)


FUNCTIONS = """
.func (.reg .b32 twice) double(.reg .b32 once) { add.u32 twice, once, once; ret; }
.func (.param .align 8 .b8 pair[16]) spread(.param .b32 small, .param .b64 large) {
    .reg .pred %p; .reg .b32 %r, %s; .reg .b64 %l;
    ld.param.s8 %r, [small+1]; ld.param.b64 %l, [large];
    st.param.b64 [pair+8], %l; st.param.b32 [pair], %r; setp.lt.s32 %p, %r, 0; @%p ret;
    call (%s), double, (%r); mad.lo.u32 %r, %s, 65536, %r; st.param.b32 [pair], %r; ret;
}
"""


def control():
    code = """add.u32 %r0, %t, 1; mov.u32 %x, 0; bra TEST;
        ODD: mad.lo.u32 %r0, %r0, 3, 1;
        NEXT: add.u32 %x, %x, 1;
        TEST: setp.eq.u32 %p0, %r0, 1; @%p0 bra DONE;
        and.b32 %r1, %r0, 1; setp.ne.u32 %p1, %r1, 0; @%p1 bra ODD; shr.u32 %r0, %r0, 1; bra NEXT;
        DONE: shfl.sync.bfly.b32 %y, %x, 1, 31, -1;"""
    yield block("a divergent loop", "32 32 = 32", code, lambda t: (collatz(t + 1), collatz((t ^ 1) + 1)))
    code = """mov.u32 %x, 0; and.b32 %r0, %t, 1; setp.eq.u32 %p0, %r0, 0; @%p0 bra EVEN;
        setp.lt.s32 %p1, %a, 0; vote.sync.ballot.b32 %x, %p1, 0xAAAAAAAA; bra JOIN;
        EVEN: shfl.sync.bfly.b32 %x, %a, 2, 31, 0x55555555;
        JOIN:"""
    yield block(
        "collectives in branches",
        "32 = 32",
        code,
        lambda t: ballot(t, lambda other: other % 2 and W[other] >> 31) if t % 2 else W[t ^ 2],
    )
    swap = """.shared .align 4 .b32 words[64]; mov.u32 %r0, words; mad.lo.u32 %r1, %t, 4, %r0;
        xor.b32 %r2, %t, {0}; mad.lo.u32 %r2, %r2, 4, %r0; and.b32 %r3, %t, 1; setp.eq.u32 %p0, %r3, 0; @%p0 bra EVEN;
        st.shared.b32 [%r1], %a; {1}; ld.shared.b32 %x, [%r2]; bra JOIN;
        EVEN: not.b32 %r4, %a; st.shared.b32 [%r1], %r4; {1}; ld.shared.b32 %x, [%r2]; add.u32 %x, %x, 1;
        JOIN:"""
    for other, barrier in ((1, "bar.warp.sync -1"), (33, "barrier.sync 0")):
        yield block(
            f"{barrier} in two branches",
            "32 = 32",
            swap.format(other, barrier),
            lambda t, other=other: ~W[t ^ other] if t % 2 else W[t ^ other] + 1,
        )
    code = """.shared .align 8 .b32 state[2]; st.shared.v2.b32 [state], {0, 0}; bar.sync 0;
        SPIN: atom.acquire.cta.shared.cas.b32 %r0, [state], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra SPIN;
        ld.volatile.shared.b32 %r1, [state+4]; add.u32 %r1, %r1, %a; st.volatile.shared.b32 [state+4], %r1;
        atom.release.cta.shared.exch.b32 %r0, [state], 0; barrier.sync 0; ld.shared.b32 %x, [state+4];"""
    yield block("a lock that lanes of one warp compete for", "32 = 32", code, lambda t: sum(W))
    code = """setp.lt.u32 %p0, %t, 20; @%p0 bra STAY; st.global.b32 [%out], 7; exit;
        STAY: barrier.sync 0; mov.u32 %x, 8;"""
    yield block("a barrier after exits", "32 = 32", code, lambda t: 8 if t < 20 else 7)
    code = """rem.u32 %r0, %t, 3; TABLE: .branchtargets ZERO, ONE, TWO; mov.u32 %x, 0; brx.idx %r0, TABLE;
        ZERO: add.u32 %x, %x, 100; ONE: add.u32 %x, %x, 10; TWO: add.u32 %x, %x, 1;"""
    yield block("brx.idx", "32 = 32", code, lambda t: (111, 11, 1)[t % 3])
    code = """{ .param .b32 first; .param .b64 second; .param .align 8 .b8 result[16];
        st.param.b32 [first], %a; st.param.b64 [second], %b; call.uni (result), spread, (first, second);
        ld.param.b32 %x, [result]; ld.param.b64 %y, [result+8]; }"""

    def spread(t):
        small = value("s8", W[t] >> 8)
        return small if small < 0 else 2 * small << 16 | small, B[t]

    yield block("calls", "32 64 = 32 64", code, spread, preamble=FUNCTIONS)
