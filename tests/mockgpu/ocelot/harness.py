"""Small PTX kernels, run on any executor in an address space of their own."""

import itertools
import re
import struct

import numpy as np

from baregpu.core.units import align_up
from baregpu.host.memory import PAGE_BYTES, map_anonymous
from baregpu.mockgpu.memory import READ_WRITE, AddressSpace
from baregpu.mockgpu.ptx import Launch

HEADER = ".version 8.0\n.target sm_86\n.address_size 64\n"
THREADS = 64
REGISTERS = {1: "%p", 8: "%h", 16: "%h", 32: "%r", 64: "%rd"}


class Memory:
    def __init__(self):
        self.space, self._next = AddressSpace(), 0x20_0000_0000

    def add(self, data, permissions=READ_WRITE):
        """Its GPU address, and an array that shows it. A hole follows."""
        data = np.ascontiguousarray(data)
        pages, address = map_anonymous(data.nbytes), self._next
        array = np.frombuffer(pages.view(), data.dtype, data.size)
        array[:] = data.ravel()
        self.space.map(address, pages.address, pages.size, permissions)
        self._next += align_up(pages.size, PAGE_BYTES) + PAGE_BYTES
        return address, array


def launch_of(ptx, addresses, blocks=1, block=(THREADS, 1, 1), **changes):
    parameters, grid = struct.pack(f"<{len(addresses)}Q", *addresses), (blocks, 1, 1)
    fields = {"kernel": "k", "grid": grid, "nctaid": grid, "block": block, "ntid": block, "parameters": parameters}
    return Launch(ptx=ptx, **fields | {"shared_bytes": 16384} | changes)


def kernel(body, variables=""):
    """%rd8 points at the thread's four 64-bit inputs, and %rd9 at its 64-bit output."""
    return f"""{HEADER}{variables}
    .visible .entry k(.param .u64 .ptr .global .align 1 inputs, .param .u64 outputs) .maxntid 64, 1, 1 {{
        .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<10>; .reg .b64 %rd<10>;
        ld.param.b64 %rd8, [inputs]; ld.param.b64 %rd9, [outputs];
        mov.u32 %r7, %ntid.x; mov.u32 %r8, %ctaid.x; mov.u32 %r9, %tid.x; mad.lo.s32 %r9, %r8, %r7, %r9;
        mad.wide.u32 %rd8, %r9, 32, %rd8; mad.wide.u32 %rd9, %r9, 8, %rd9;
        {body}
        ret;
    }}"""


def run(executor, ptx, rows, memory=None, **changes):
    """Each thread's output."""
    inputs, memory = np.zeros((align_up(len(rows), THREADS), 4), np.uint64), memory or Memory()
    inputs[:, : len(rows[0])] = np.resize(np.array(rows, np.uint64), (len(inputs), len(rows[0])))
    (source, _), (target, outputs) = memory.add(inputs), memory.add(np.zeros(len(inputs), np.uint64))
    executor.run(launch_of(ptx, [source, target], len(inputs) // THREADS, **changes), memory.space)
    return outputs


def edges(kind):
    """Bit patterns at which instructions go wrong."""
    bits = int(kind[1:])
    if kind[0] != "f":
        top = 1 << bits - 1
        return [value % (2 * top) for value in (0, 1, 7, 16, 31, 32, 64, 65, -1, -9, top, top - 1, 0x9E3779B97F4A7C15)]
    # With the last three, a product rounded before the sum, or a sum rounded twice, gives another result.
    values = [0.0, -0.0, 1.0, -2.5, 0.5, 1e-40, 3e38, np.inf, -np.inf, np.nan, 2.0**31, 2.0**32, 2.0**63, -(2.0**63)]
    values += [2.0**64, 300.7, 65519.9, 65520.0, 1e-7, 1 + 2.0**-12, -1.0, 2.0**-60]
    with np.errstate(over="ignore"):
        return np.array(values, f"float{bits}").view(f"uint{bits}").tolist()


def instruction_results(executor, instruction):
    """The instruction's operands are types, which stand for registers, or literals. All NaNs come back alike."""
    opcode, *operands = instruction.replace(",", " ").split()
    result, lines, names, kinds = operands[0], [], [], []
    for operand in operands[1:]:
        if re.fullmatch(r"[usbf]\d+", operand):
            names.append(f"{REGISTERS[int(operand[1:])]}{1 + len(kinds)}")
            lines.append(f"ld.global.b{max(int(operand[1:]), 16)} {names[-1]}, [%rd8+{8 * len(kinds)}];")
            kinds.append(operand)
        else:
            names.append(operand)
    bits = int(result[1:])
    lines.append(f"{opcode} {', '.join([f'{REGISTERS[bits]}0', *names])};")
    store = f"st.global.b{bits} [%rd9], {REGISTERS[bits]}0;" if bits > 1 else "@%p0 st.global.b8 [%rd9], 1;"
    outputs = run(executor, kernel("\n".join([*lines, store])), list(itertools.product(*map(edges, kinds))))
    if result[0] == "f":
        outputs[np.isnan(outputs.astype(f"uint{bits}").view(f"float{bits}"))] = 1 << 63 | 1
    return outputs.tolist()


REWRITTEN = [
    *("shl.b32 b32 b32 u32", "shl.b64 b64 b64 u32", "shr.u16 u16 u16 u32", "shr.s32 s32 s32 u32"),
    *("shr.u64 u64 u64 64", "shf.l.wrap.b32 b32 b32 b32 u32", "shf.r.clamp.b32 b32 b32 b32 u32"),
    *("bfe.u64 u64 u64 3 40", "bfe.s32 s32 s32 8 8", "prmt.b32 b32 b32 b32 0xB5C0U", "prmt.b32 b32 b32 0 0x7771U"),
    *("mul.hi.u64 u64 u64 u64", "mul.hi.s64 s64 s64 s64", "abs.f32 f32 f32", "fma.rn.f32 f32 f32 f32 f32"),
    *("setp.ltu.f32 p1 f32 f32", "setp.geu.f64 p1 f64 f64", "setp.ne.f32 p1 f32 f32", "setp.equ.f32 p1 f32 f32"),
    *("max.f32 f32 f32 f32", "min.f64 f64 f64 f64", "max.NaN.f32 f32 f32 f32", "min.NaN.f32 f32 f32 0f80000000"),
    *("cvt.rzi.s32.f32 s32 f32", "cvt.rzi.u64.f32 u64 f32", "cvt.rni.u32.f32 u32 f32", "cvt.rzi.s64.f64 s64 f64"),
    *("cvt.f32.f16 f32 f16", "cvt.rn.f16.f32 f16 f32", "cvt.rn.f16.s64 f16 s64", "cvt.rzi.s8.f16 s8 f16"),
    *("setp.neu.f16 p1 f16 f16", "neg.f16 f16 f16", "mad.wide.s32 s64 s32 4 -8000000"),
    *("shfl.sync.bfly.b32 b32 b32 5 31 -1", "shfl.sync.up.b32 b32 b32 3 6144 -1"),
    *("shfl.sync.down.b32 b32 b32 2 31 -1", "shfl.sync.idx.b32 b32 b32 b32 4127 -1"),
]
"""At least one for each rule that computes."""


def kernel_results(executor, body, variables):
    """Thread n's inputs are n, 100 + n, 200 + n and 300 + n. The variable `table` holds 10, 11, 12..."""
    memory, rows = Memory(), [[number + 100 * column for column in range(4)] for number in range(THREADS)]
    table = (("table", memory.add(np.arange(10, 20, dtype=np.uint32))[0]),)
    return run(executor, kernel(body, variables), rows, memory, variables=table, dynamic_shared_bytes=512).tolist()


KERNELS = {
    "vectors and sinks": (
        """ld.global.nc.v4.b64 {%rd0, _, %rd2, %rd3}, [%rd8]; add.s64 %rd0, %rd0, %rd3; mov.b64 {%r0, _}, %rd0;
        st.global.v2.b32 [%rd9], {%r0, 1};""",
        "",
        [2**32 + 300 + 2 * number for number in range(THREADS)],
    ),
    "guards and an early return": (
        """setp.ge.u32 %p0, %r9, 50; @%p0 ret; setp.lt.u32 %p1, %r9, 20; mov.b32 %r0, 7;
        @!%p1 shl.b32 %r0, %r0, %r9; mov.pred %p2, -1; @%p2 st.global.b32 [%rd9], %r0;""",
        "",
        [0 if number >= 50 else 7 if number < 20 else 7 << number & 0xFFFFFFFF for number in range(THREADS)],
    ),
    "inner blocks": (
        """mov.b32 %r0, 1; { .reg .b32 %r0, t; mov.b32 %r0, 50; mov.b32 t, 4; add.s32 %r1, %r0, t; }
        { .reg .b64 t; add.s32 %r1, %r1, %r0; cvt.u64.u32 t, %r1; st.global.b64 [%rd9], t; }""",
        "",
        [55] * THREADS,
    ),
    "variables": (
        """ld.const.b32 %r0, [table+8]; mov.u64 %rd0, table; ld.const.b32 %r1, [%rd0+4]; add.s32 %r0, %r0, %r1;
        st.global.b32 [%rd9], %r0;""",
        ".const .align 4 .b8 table[40];",
        [23] * THREADS,
    ),
    "static, dynamic and local memory": (
        """.local .align 8 .b8 own[8]; mov.u64 %rd0, fixed; mov.u64 %rd1, more; st.local.b32 [own+4], %r9;
        mad.wide.u32 %rd2, %r9, 4, %rd0; st.shared.b32 [%rd2], %r9; mad.wide.u32 %rd3, %r9, 4, %rd1;
        st.shared.b32 [%rd3], 1000; bar.sync 0; mad.wide.s32 %rd2, %r9, -4, %rd0; ld.shared.b32 %r0, [%rd2+252];
        ld.shared.b32 %r1, [%rd3]; ld.local.b32 %r2, [own+4]; mad.lo.s32 %r0, %r1, %r2, %r0;
        st.global.b32 [%rd9], %r0;""",
        ".shared .align 4 .b8 fixed[256]; .extern .shared .align 4 .b8 more[];",
        [1000 * number + 63 - number for number in range(THREADS)],
    ),
}
"""A body, its module's variables, and each thread's result."""
