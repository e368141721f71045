"""Has each stack run the same machine code on a mock Adreno, and records what reaches the command processor."""

import json
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from baregpu.autogen import a6xx
from baregpu.autogen import adreno_pm4 as pm4
from baregpu.core.adreno_image import Texture
from baregpu.drivers import qcom
from baregpu.mockgpu.adreno.loads import KINDS, Kind, LoadedState
from baregpu.mockgpu.adreno.packets import decode_header
from baregpu.mockgpu.adreno.processor import Processor
from baregpu.mockgpu.machine import create_host
from tests.machines import scrap
from tests.outside import mesa

GRID, BLOCK = (3, 1, 1), (8, 1, 1)
TEXELS = np.arange(3 * 8 * 4, dtype=np.float32).reshape(3, 8, 4)
RESULT = TEXELS[:, ::-1, 0]
# A thread takes its texel through private and shared memory to the one at the other end of its workgroup.
KERNEL = """
@invocationid(r0.x)
@wgid(r48.x)
@localmem 3000
@pvtmem 4
@branchstack 2
mov.u32u32 r0.y, r48.x
mov.u32u32 r2.x, 0
shl.b r0.z, r0.x, 2
(rpt5)nop
isam (f32)(x)r1.x, r0.x, s#0, t#0
(sy)stp.u32 p[r2.x], r1.x, 1
ldp.u32 r1.y, p[r2.x], 1
(sy)stl.u32 l[r0.z], r1.y, 1
xor.b r0.w, r0.z, 28
shl.b r2.y, r0.y, 5
(rpt2)nop
add.u r2.y, r2.y, r0.z
(rpt2)nop
add.u r2.z, c0.x, r2.y
mov.u32u32 r2.w, c0.y
(sy)(ss)bar.g
(sy)(ss)nop
ldl.u32 r1.z, l[r0.w], 1
(ss)(rpt5)nop
stg.u32 g[r2.z], r1.z, 1
end
"""
PAYLOADS = {payload.opcode: payload for payload in pm4.PAYLOADS}
# Each stack has its own. They are right if the work gives the right result.
ADDRESSES = {"ADDRESS", "BASE", "ADDR", "EXT_SRC_ADDR", "POLL_ADDR", "WORD_3", "REF"}
_REGISTER_AT = {register.offset + word: register for register in a6xx.REGISTERS for word in range(register.words)}


def build_kernel():
    return mesa.assemble_kernel(KERNEL, "wr", textures=((1, Texture(4, 8, 3, TEXELS[0].nbytes)),))


@contextmanager
def tapped():
    """Gives the values of each field, by thing: registers as each dispatch finds them, packets and descriptors."""
    seen = defaultdict(lambda: defaultdict(set))
    decode, use_descriptors = Processor._decode, LoadedState.use_descriptors

    def note(name, layout, bits):
        for field, value in (layout.decode(bits) | {"unnamed": bits & ~layout.mask}).items():
            seen[name][field].add("set" if field in ADDRESSES and value else hex(value))

    def decode_and_watch(processor, word):
        (writes_registers, opcode, _), (count, handler) = decode_header(word), decode(processor, word)

        def watch(words):
            payload = PAYLOADS[opcode]
            bits = int.from_bytes(words[: payload.words], "little")
            fields, name = payload.decode(bits), payload.name
            if payload is pm4.CP_EVENT_WRITE:
                name += f" {pm4.EVENT_NAMES[fields['EVENT']]}"
            elif "STATE_BLOCK" in fields:
                name += f" {KINDS[fields['STATE_BLOCK'], fields['STATE_TYPE']].label}"
            elif payload is pm4.CP_EXEC_CS:
                for register in {_REGISTER_AT[offset] for offset in processor.registers}:
                    note(register.name, register, processor.registers.value(register))
            note(name, payload, bits)
            return handler(words)

        return count, handler if writes_registers else watch

    def use_and_watch(state, kind, *arguments):
        table = use_descriptors(state, kind, *arguments)
        for descriptor in table:
            layout = a6xx.TEX_SAMP if kind is Kind.SAMPLER else a6xx.TEX_MEMOBJ
            note(kind.label, layout, int.from_bytes(descriptor, "little"))
        return table

    with (
        mock.patch.object(Processor, "_decode", decode_and_watch),
        mock.patch.object(LoadedState, "use_descriptors", use_and_watch),
    ):
        yield seen


def run_tinygrad():
    """In a process that `run_script` has prepared. Only its compiler is replaced."""
    from tinygrad import Device, dtypes
    from tinygrad.device import BufferSpec, TinyELF
    from tinygrad.runtime.support.compiler_mesa import IR3Compiler

    kernel, space = build_kernel(), SimpleNamespace
    variant = space(
        branchstack=kernel.branch_stack,
        pvtmem_size=kernel.private_bytes,
        shared_size=kernel.signature.shared_bytes,
        info=space(size=len(kernel.code), max_reg=kernel.full_vectors - 1, max_half_reg=kernel.half_vectors - 1),
        cs=space(work_group_id=kernel.group_id_register, local_invocation_id=kernel.thread_id_register),
        image_mapping=space(num_tex=1, tex_to_image=[0]),
        num_uavs=1,
    )
    constants = space(
        allocs=space(consts=defaultdict(lambda: space(size_vec4=0)), max_const_offset_vec4=1),
        ubo_state=space(range=[space(offset=0)]),
    )
    IR3Compiler.unpack_lib = lambda _: (variant, constants, b"", kernel.code)
    with tapped() as seen:
        device = Device["QCOM"]
        signature = ((None, 0, dtypes.float, (RESULT.size,)), (None, 1, dtypes.float, TEXELS.shape))
        program = device.runtime(TinyELF(b"", "main", None, signature))
        out, texels = (device.allocator.alloc(array.nbytes, BufferSpec()) for array in (RESULT, TEXELS))
        device.allocator._copyin(texels, memoryview(TEXELS).cast("B"))
        for _ in range(2):
            program(out, texels, global_size=GRID, local_size=BLOCK)
        device.synchronize()
    assert bytes(out.cpu_view()[: RESULT.nbytes]) == RESULT.tobytes()
    print(json.dumps(seen, default=sorted))


def run_ours():
    """On a machine of its own: one that has run keeps its decoded packets, and its driver has set the chip up."""
    host = create_host("a630", "sanitize")
    try:
        with tapped() as seen:
            (candidate,) = qcom.probe(host)
            _dispatch_twice(candidate.open())
    finally:
        scrap(host)
    return seen


def _dispatch_twice(device):
    kernel = mesa.load(device, build_kernel())
    out, texels = device.alloc(RESULT.nbytes), device.alloc(TEXELS.nbytes)
    texels.write(TEXELS.tobytes())
    for _ in range(2):
        done = device.submit(device.commands().dispatch(kernel, [out, texels], GRID, BLOCK))
    done.wait(60)
    assert out.read() == RESULT.tobytes()
