"""A kernel for large copies. The copy engine that a compute channel can use is many times slower than VRAM."""

from baregpu.core.errors import CompileError
from baregpu.core.units import KIB
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Kernel
from baregpu.native import nvjitlink
from baregpu.native.cache import cached

SMALLEST_BYTES = 128 * KIB
"""Below this, the engine is done before a kernel would be."""
UNIT_BYTES = 16
BLOCK = (512, 1, 1)

# A thread moves one unit. An address may be bound at submission, so only the kernel can look at its alignment.
PTX = """
.version 7.8
.target sm_86
.address_size 64

.visible .global .align 1 .b8 baregpu_args_baregpu_copy[3] = {119, 114, 118}; // "wrv"

.visible .entry baregpu_copy(.param .u64 destination, .param .u64 source, .param .u64 size)
{
    .reg .pred %p;
    .reg .b32 %r<4>;
    .reg .b64 %to, %from, %size, %offset, %low;

    ld.param.u64 %to, [destination];
    ld.param.u64 %from, [source];
    ld.param.u64 %size, [size];
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    cvt.u64.u32 %offset, %r2;
    mad.wide.u32 %offset, %r0, %r1, %offset;
    shl.b64 %offset, %offset, 4;
    setp.ge.u64 %p, %offset, %size;
    @%p bra DONE;
    add.u64 %to, %to, %offset;
    add.u64 %from, %from, %offset;
    or.b64 %low, %to, %from;
    and.b64 %low, %low, 15;
    setp.ne.u64 %p, %low, 0;
    @%p bra UNALIGNED;
    ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%from];
    st.global.v4.u32 [%to], {%r0, %r1, %r2, %r3};
    bra DONE;
UNALIGNED:
    mov.u32 %r1, 16;
NEXT_BYTE:
    ld.global.u8 %r0, [%from];
    st.global.u8 [%to], %r0;
    add.u64 %from, %from, 1;
    add.u64 %to, %to, 1;
    sub.u32 %r1, %r1, 1;
    setp.ne.u32 %p, %r1, 0;
    @%p bra NEXT_BYTE;
DONE:
    ret;
}
"""


def load_copy_kernel(device: Device) -> Kernel | None:
    """None without nvJitLink, which a program that brings its own cubins need not have."""
    chip = device.chip.name
    try:
        image = cached("kernels", f"{nvjitlink.version()} {chip}\n{PTX}", lambda: nvjitlink.link(PTX, chip))
    except CompileError:
        return None
    return device.load(image, "baregpu_copy")
