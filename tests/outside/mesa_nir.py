"""Compute shaders in NIR, for Mesa's compiler.

s = Shader("wr", block=(64, 1, 1))
x = s.load(s.arg(1), s.index(), 32)
s.store(s.arg(0), s.index(), s.fadd(x, np.float32(1)))  # any of NIR's ALU operations, by its name
kernel = s.compile()
"""

import ctypes
import functools
from contextlib import contextmanager

import numpy as np
from tinygrad.runtime.autogen import mesa

from tests.outside.mesa import compile_nir, compiler, slots

OPERATIONS = {name.removeprefix("nir_op_"): code for code, name in mesa.nir_op.items()}
TYPE_BITS = 0x79  # of a nir_alu_type; zero if it takes any size


def operation_info(name):
    return mesa.nir_op_infos[OPERATIONS[name]]


def source(value):
    return mesa.nir_src(ssa=ctypes.pointer(value))


def glsl_type(bits):
    return getattr(mesa, "glsl_type_builtin_" + {1: "bool", 32: "uint"}.get(bits, f"uint{bits}_t"))


class Shader:
    """A value has a size and no type. A NumPy scalar is a constant, and so is an int, as wide as its neighbours."""

    def __init__(self, args, block=(64, 1, 1), shared_bytes=0, preamble=True, exact=True):
        self.args, self.block, self.preamble, self.textures = slots(args), block, preamble, []
        options = mesa.ir3_get_compiler_options(compiler(preamble))
        self.builder = mesa.nir_builder_init_simple_shader(mesa.MESA_SHADER_COMPUTE, options, None)
        self.builder.exact = exact
        self.nir = self.builder.shader
        self.nir.contents.info.workgroup_size[:] = block
        self.nir.contents.info.shared_size = shared_bytes

    def compile(self, name="main", wave_size=None):
        """An AdrenoKernel. This uses the shader up."""
        return compile_nir(self.nir, self.args, name, self.preamble, wave_size, self.textures)

    def _insert(self, instruction):
        mesa.nir_builder_instr_insert(self.builder, instruction.instr)
        return getattr(instruction, "_def", None)

    def constant(self, value, bits=32):
        if isinstance(value, mesa.nir_def):
            return value
        if isinstance(value, np.generic):
            value, bits = int.from_bytes(value.tobytes(), "little"), 1 if value.dtype == bool else 8 * value.itemsize
        instruction = mesa.nir_load_const_instr_create(self.nir, 1, bits).contents
        ctypes.c_uint64.from_address(ctypes.addressof(instruction.value)).value = value % 2**bits
        return self._insert(instruction)

    def alu(self, name, *operands):
        operands = [each if isinstance(each, int) else self.constant(each) for each in operands]
        sizes = [kind & TYPE_BITS for kind in operation_info(name).input_types]
        free = [x.bit_size for x, size in zip(operands, sizes, strict=False) if not size and not isinstance(x, int)]
        values = [self.constant(x, size or [*free, 32][0]) for x, size in zip(operands, sizes, strict=False)]
        return getattr(mesa, f"nir_build_alu{len(values)}")(self.builder, OPERATIONS[name], *values).contents

    def __getattr__(self, name):
        if name not in OPERATIONS:
            raise AttributeError(name)
        return functools.partial(self.alu, name)

    def channel(self, vector, number):
        instruction = mesa.nir_alu_instr_create(self.nir, mesa.nir_op_mov).contents
        operand = mesa.nir_alu_src.from_address(ctypes.addressof(instruction.src))
        operand.src, operand.swizzle[0] = source(vector), number
        mesa.nir_def_init(instruction.instr, instruction._def, 1, vector.bit_size)
        return self._insert(instruction)

    def intrinsic(self, name, *operands, bits=32, count=1, **indices):
        code = getattr(mesa, f"nir_intrinsic_{name}")
        info = mesa.nir_intrinsic_infos[code]
        instruction = mesa.nir_intrinsic_instr_create(self.nir, code).contents
        if 0 in info.src_components[: info.num_srcs] or (info.has_dest and not info.dest_components):
            instruction.num_components = count
        if info.has_dest:
            mesa.nir_def_init(instruction.instr, instruction._def, info.dest_components or count, bits)
        for key, value in indices.items():
            place = info.index_map[getattr(mesa, f"NIR_INTRINSIC_{key.upper()}")]
            assert place, f"{name} has no index {key}"
            instruction.const_index[place - 1] = value
        sources = (mesa.nir_src * len(operands)).from_address(ctypes.addressof(instruction.src))
        sources[:] = [source(self.constant(operand)) for operand in operands]
        return self._insert(instruction)

    def arg(self, number):
        slot = self.args[number]
        words = self.intrinsic("load_const_ir3", 0, count=slot.size // 4, base=slot.offset // 4)
        return self.pack_64_2x32(words) if slot.size == 8 else words

    def thread_id(self, axis=0):
        return self.channel(self.intrinsic("load_local_invocation_id"), axis)

    def group_id(self, axis=0):
        return self.channel(self.intrinsic("load_workgroup_id"), axis)

    def index(self, axis=0):
        return self.iadd(self.imul(self.group_id(axis), self.block[axis]), self.thread_id(axis))

    def _place(self, base, index, bits):
        """The space and address of element `index` after `base`: a pointer, or an offset in shared memory."""
        offset = self.imul(index, bits // 8)
        if isinstance(base, int):
            return "shared", self.iadd(offset, base)
        return "global", self.iadd(base, self.u2u64(offset))

    def load(self, base, index, bits=32, count=1):
        space, address = self._place(base, index, bits)
        return self.intrinsic(f"load_{space}", address, bits=bits, count=count, align_mul=bits // 8)

    def store(self, base, index, value):
        value = self.constant(value)
        space, address = self._place(base, index, value.bit_size)
        count, align = value.num_components, value.bit_size // 8
        self.intrinsic(f"store_{space}", value, address, count=count, write_mask=2**count - 1, align_mul=align)

    def atomic(self, operation, base, index, *values):
        space, address = self._place(base, index, 32)
        name = f"{space}_atomic" + "_swap" * (operation == "cmpxchg")
        return self.intrinsic(name, address, *values, atomic_op=getattr(mesa, f"nir_atomic_op_{operation}"))

    def barrier(self, modes=mesa.nir_var_mem_shared):
        scopes = {"execution_scope": mesa.SCOPE_WORKGROUP, "memory_scope": mesa.SCOPE_WORKGROUP}
        self.intrinsic("barrier", memory_semantics=mesa.NIR_MEMORY_ACQ_REL, memory_modes=modes, **scopes)

    def texel(self, argument, texture, x, y, bits=32):
        """Four floats of an argument that is seen as `texture`, by texelFetch."""
        if (argument, texture) not in self.textures:
            self.textures.append((argument, texture))
        operands = {mesa.nir_tex_src_coord: self.vec2(x, y), mesa.nir_tex_src_lod: self.constant(0)}
        instruction = mesa.nir_tex_instr_create(self.nir, len(operands)).contents
        instruction.op, instruction.sampler_dim = mesa.nir_texop_txf, mesa.GLSL_SAMPLER_DIM_2D
        instruction.dest_type, instruction.coord_components = mesa.nir_type_float | bits, 2
        instruction.texture_index = instruction.sampler_index = self.textures.index((argument, texture))
        for number, (kind, value) in enumerate(operands.items()):
            instruction.src[number] = mesa.nir_tex_src(src=source(value), src_type=kind)
        mesa.nir_def_init(instruction.instr, instruction._def, 4, bits)
        return self._insert(instruction)

    def variable(self, value):
        value = self.constant(value)
        variable = mesa.nir_local_variable_create(self.builder.impl, glsl_type(value.bit_size), b"variable")
        self.set(variable, value)
        return variable

    def array(self, length, bits=32):
        """Mesa keeps a small one in registers, indexed through a0.x, and a large one in private memory."""
        return mesa.nir_local_variable_create(self.builder.impl, mesa.glsl_array_type(glsl_type(bits), length, 0), b"a")

    def _dereference(self, variable, index):
        whole = mesa.nir_deref_instr_create(self.nir, mesa.nir_deref_type_var).contents
        whole.modes, whole.type, whole.var = mesa.nir_var_function_temp, variable.contents.type, variable
        mesa.nir_def_init(whole.instr, whole._def, 1, 32)
        self._insert(whole)
        if index is None:
            return whole
        element = mesa.nir_deref_instr_create(self.nir, mesa.nir_deref_type_array).contents
        element.modes, element.type = whole.modes, mesa.glsl_get_array_element(whole.type)
        element.parent, element.arr.index = source(whole._def), source(self.constant(index))
        mesa.nir_def_init(element.instr, element._def, 1, 32)
        self._insert(element)
        return element

    def get(self, variable, index=None):
        place = self._dereference(variable, index)
        bits = next(n for n in (1, 8, 16, 32, 64) if glsl_type(n).base_type == place.type.contents.base_type)
        return self.intrinsic("load_deref", place._def, bits=bits)

    def set(self, variable, value, index=None):
        self.intrinsic("store_deref", self._dereference(variable, index)._def, value, write_mask=1)

    @contextmanager
    def when(self, condition):
        """Gives a function to call where the other branch begins."""
        branch = mesa.nir_push_if(self.builder, condition)
        yield lambda: mesa.nir_push_else(self.builder, branch)
        mesa.nir_pop_if(self.builder, branch)

    @contextmanager
    def loop(self):
        loop = mesa.nir_push_loop(self.builder)
        yield
        mesa.nir_pop_loop(self.builder, loop)

    def jump(self, kind, condition):
        """`kind` is "break" or "continue"."""
        with self.when(condition):
            self._insert(mesa.nir_jump_instr_create(self.nir, getattr(mesa, f"nir_jump_{kind}")).contents)

    @contextmanager
    def range(self, count):
        counter = self.variable(0)
        with self.loop():
            index = self.get(counter)
            self.jump("break", self.uge(index, count))
            self.set(counter, self.iadd(index, 1))
            yield index
