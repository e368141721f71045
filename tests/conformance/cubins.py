"""Cubins as another compiler would make them, from PTX written by hand."""

import functools

from baregpu.native import nvjitlink

HEADER = ".version 8.7\n.target sm_86\n.address_size 64\n"
REGISTERS = ".reg .pred %p; .reg .b32 %r<6>; .reg .b64 %d<4>;"

SIZES = f"""
.extern .shared .align 16 .b8 dynamic[];
.visible .entry sizes(.param .u64 out, .param .u8 small, .param .f64 wide) {{
    {REGISTERS} .reg .f64 %f; .shared .align 4 .b8 fixed[64];
    ld.param.u64 %d0, [out]; ld.param.u8 %r0, [small]; ld.param.f64 %f, [wide]; cvt.rzi.u32.f64 %r1, %f;
    mov.u32 %r2, %dynamic_smem_size; mov.u32 %r3, dynamic; add.u32 %r3, %r3, %r2;
    st.volatile.shared.u32 [%r3+-4], %r0; st.volatile.shared.u32 [fixed+60], %r1;
    ld.volatile.shared.u32 %r0, [%r3+-4]; ld.volatile.shared.u32 %r1, [fixed+60];
    mov.u32 %r3, %nctaid.y; mov.u32 %r4, %ntid.z;
    st.global.v4.u32 [%d0], {{%r0, %r1, %r2, %r3}}; st.global.u32 [%d0+16], %r4;
}}
"""
"""out = small and wide, by way of the ends of shared memory; the dynamic size, the grid's height, the block's depth"""

VARIABLES = f"""
.visible .global .align 4 .u32 total;
.visible .global .align 4 .u32 start = 40;
.visible .const .align 4 .u32 steps[3] = {{1, 20, 300}};
.visible .entry count(.param .u32 which) {{
    {REGISTERS}
    ld.param.u32 %r0, [which]; mov.u64 %d0, steps; mad.wide.u32 %d0, %r0, 4, %d0; ld.const.u32 %r1, [%d0];
    red.global.add.u32 [total], %r1;
}}
.visible .entry tell(.param .u64 out) {{
    {REGISTERS}
    ld.param.u64 %d0, [out]; ld.global.u32 %r0, [total]; ld.global.u32 %r1, [start]; add.u32 %r0, %r0, %r1;
    st.global.u32 [%d0], %r0;
}}
"""


def stack(words):
    """out[thread] = pick * (thread + 1), read back from an array that no register can hold"""
    return f"""
.visible .entry stack(.param .u64 out, .param .u32 pick) {{
    {REGISTERS} .local .align 4 .b8 array[{4 * words}];
    mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x; mad.lo.u32 %r0, %r0, %r1, %r2;
    mov.u64 %d1, array; mov.u32 %r1, 0;
NEXT:
    mad.lo.u32 %r2, %r1, %r0, %r1; mad.wide.u32 %d2, %r1, 4, %d1; st.local.u32 [%d2], %r2;
    add.u32 %r1, %r1, 1; setp.lt.u32 %p, %r1, {words}; @%p bra NEXT;
    ld.param.u32 %r1, [pick]; mad.wide.u32 %d2, %r1, 4, %d1; ld.local.u32 %r2, [%d2];
    ld.param.u64 %d0, [out]; mad.wide.u32 %d0, %r0, 4, %d0; st.global.u32 [%d0], %r2;
}}
"""


@functools.cache
def cubin(body, chip):
    return nvjitlink.link(HEADER + body.replace("; ", ";\n"), chip)


def load(device, body, name):
    return device.load(cubin(body, device.chip.name), name)
