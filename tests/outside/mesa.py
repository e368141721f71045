"""Mesa's assembler, disassembler and compiler for the Adreno 630: tinymesa, through tinygrad's ctypes declarations.

The library is built with its assertions, and a failed one aborts the process.
"""

import ctypes
import functools
import re
from contextlib import contextmanager

from tinygrad.runtime.autogen import mesa

from baregpu.core.adreno_image import AdrenoKernel, pack_image
from baregpu.core.image import ArgKind, ArgSlot, Signature

GPU_ID, CHIP_ID = 630, 0x06030001
INSTRUCTION_BYTES = 8
VECTOR_BYTES = 16
NO_REGISTER = 0xFC
KERNEL_INFO_BYTES = 1024  # more than struct ir3_kernel_info, which only the parser looks into
WAVE_SIZES = {None: mesa.IR3_SINGLE_OR_DOUBLE, 64: mesa.IR3_SINGLE_ONLY, 128: mesa.IR3_DOUBLE_ONLY}

libc = ctypes.CDLL(None)
libc.fmemopen.restype = libc.open_memstream.restype = ctypes.c_void_p


@functools.cache
def compiler(preamble=True):
    """With `preamble`, as in turnip, one thread computes uniform values into constants. tinygrad turns that off."""
    mesa.glsl_type_singleton_init_or_ref()
    device = mesa.struct_fd_dev_id(GPU_ID, CHIP_ID)
    options = mesa.struct_ir3_compiler_options(disable_cache=True, storage_16bit=True)
    result = mesa.ir3_compiler_create(None, device, mesa.fd_dev_info(device), options).contents
    result.has_preamble = preamble
    result.device = device  # Mesa keeps the pointer
    return result


def allocate(kind, parent=None):
    return ctypes.cast(mesa.rzalloc_size(parent, ctypes.sizeof(kind)), ctypes.POINTER(kind))


@contextmanager
def _parsed(text):
    """A shader variant, and its code without the padding."""
    pointer = allocate(mesa.struct_ir3_shader_variant)
    variant = pointer.contents
    variant.type, variant.compiler, variant.mergedregs = mesa.MESA_SHADER_COMPUTE, ctypes.pointer(compiler()), True
    variant.const_state = allocate(mesa.struct_ir3_const_state, pointer)
    variant.local_size[:] = (1, 1, 1)
    source = (text + "\n").encode()
    stream = ctypes.c_void_p(libc.fmemopen(source, ctypes.c_size_t(len(source)), b"r"))
    try:
        mesa.dll.ir3_parse.restype = ctypes.c_void_p
        if not mesa.dll.ir3_parse(pointer, ctypes.create_string_buffer(KERNEL_INFO_BYTES), stream):
            raise ValueError(f"Mesa's assembler refuses:\n{text}")
        count = mesa.dll.ir3_count_instructions(variant.ir) - 1
        yield variant, ctypes.string_at(mesa.ir3_shader_assemble(variant), count * INSTRUCTION_BYTES)
    finally:
        libc.fclose(stream)
        mesa.ralloc_free(pointer)


def assemble(text):
    """One instruction a line. A label is `name:`, of two letters or more, and `#name`. Adds no nop or flag."""
    with _parsed(text) as (_, code):
        return code


def disassemble(code):
    """One line for each instruction. Mesa's complaints about an encoding stay in its line."""
    text, size = ctypes.c_void_p(), ctypes.c_size_t()
    stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
    options = mesa.struct_isa_decode_options(gpu_id=GPU_ID, show_errors=True)
    mesa.ir3_isa_disasm(code, len(code), ctypes.cast(stream, ctypes.POINTER(mesa.FILE)), options)
    libc.fclose(stream)
    lines = ctypes.string_at(text, size.value).decode().splitlines()
    libc.free(text)
    return [line.strip() for line in lines]


def slots(kinds):
    """Arguments from c0.x on, each aligned to its size: "r" and "w" are pointers, "4" and "8" are values."""
    result, offset = [], 0
    for letter in kinds:
        size = 4 if letter == "4" else 8
        offset += -offset % size
        result.append(ArgSlot(offset, size, {"r": ArgKind.READ, "w": ArgKind.WRITE}.get(letter, ArgKind.VALUE)))
        offset += size
    return tuple(result)


def vectors_for(args):
    return -(-max((slot.offset + slot.size for slot in args), default=0) // VECTOR_BYTES)


def _kernel(variant, code, signature, **fields):
    start = variant.const_state.contents.allocs.max_const_offset_vec4 * VECTOR_BYTES
    constants = bytes(start) + ctypes.string_at(variant.imm_state.values, 4 * variant.imm_state.count)
    size = max(variant.constlen, vectors_for(signature.args)) * VECTOR_BYTES
    return AdrenoKernel(
        signature=signature,
        code=code,
        constants=constants[:size].ljust(size, b"\0"),
        full_vectors=variant.info.max_reg + 1,
        half_vectors=variant.info.max_half_reg + 1,
        merged_registers=variant.mergedregs,
        branch_stack=variant.branchstack,
        private_bytes=variant.pvtmem_size,
        private_per_wave=variant.pvtmem_per_wave,
        **fields,
    )


def assemble_kernel(text, args="", name="main", **fields):
    """A kernel with computerator's headers: `@invocationid(r0.x)`, `@wgid(r48.x)`, `@const(c4.x) 1, 2, 3, 4`,
    `@branchstack 2`, `@localmem 256` and `@pvtmem 16`. `args` is as for `slots`; `fields` are AdrenoKernel's."""
    for header, field in (("invocationid", "thread_id_register"), ("wgid", "group_id_register")):
        if found := re.search(rf"@{header}\(r(\d+)\.([xyzw])\)", text):
            fields[field] = 4 * int(found[1]) + "xyzw".index(found[2])
    with _parsed(text) as (variant, code):
        return _kernel(variant, code, Signature(name, slots(args), variant.shared_size), **fields)


def compile_nir(nir, args, name="main", preamble=True, wave_size=None, textures=()):
    """Take a compute shader, whose arguments lie in the first constants, through Mesa's compiler as turnip does."""
    options = mesa.struct_ir3_shader_options(api_wavesize=WAVE_SIZES[wave_size], real_wavesize=WAVE_SIZES[wave_size])
    mesa.ir3_const_alloc(options.const_allocs, mesa.IR3_CONST_ALLOC_PUSH_CONSTS, vectors_for(args), 1)
    block = tuple(nir.contents.info.workgroup_size)
    mesa.nir_validate_shader(nir, b"as built")
    mesa.ir3_finalize_nir(compiler(preamble), options.nir_options, nir)
    shader = mesa.ir3_shader_from_nir(compiler(preamble), nir, options, None)
    pointer = mesa.ir3_shader_create_variant(shader, mesa.struct_ir3_shader_key(), False)
    assert pointer, "Mesa's compiler failed"
    variant = pointer.contents
    ids = {"thread_id_register": variant.cs.local_invocation_id, "group_id_register": variant.cs.work_group_id}
    kernel = _kernel(
        variant,
        ctypes.string_at(variant.bin, variant.info.size),
        Signature(name, args, variant.shared_size, required_block=block),
        wave_size=128 if variant.info.double_threadsize else 64,
        textures=tuple(textures),
        **{field: register for field, register in ids.items() if register != NO_REGISTER},
    )
    mesa.ralloc_free(pointer)
    mesa.ir3_shader_destroy(shader)
    return kernel


def load(device, kernel):
    return device.load(pack_image("a630", [kernel]), kernel.signature.name)
