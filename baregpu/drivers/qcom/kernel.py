"""A loaded kernel, and the registers that launch it (turnip's tu6_emit_cs_config, freedreno's fd6_compute.cc)."""

import functools
import math
import struct
from dataclasses import replace

import numpy as np

from baregpu.autogen import a6xx, ir3
from baregpu.autogen import adreno_pm4 as cp
from baregpu.core.adreno_image import TEXTURE_ALIGNMENT, AdrenoKernel, unpack_image
from baregpu.core.chips import Chip
from baregpu.core.errors import CompileError
from baregpu.core.image import Dim3, Signature
from baregpu.core.units import KIB, align_up, ceil_div
from baregpu.drivers.qcom import pm4
from baregpu.drivers.qcom.pm4 import fields
from baregpu.drivers.qcom.private_memory import NO_PRIVATE_MEMORY, PrivatePool
from baregpu.drivers.qcom.textures import SAMPLER, Textures
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Kernel, TextureNeed

CODE_LINE_BYTES = 128
INSTRUCTION_CACHE_LINES = 64
VECTOR_BYTES = 16
CONSTANT_GRANULE_BYTES = 4 * VECTOR_BYTES
CONSTANT_MODES = ((128, a6xx.CONSTLEN_128), (192, a6xx.CONSTLEN_192), (256, a6xx.CONSTLEN_256))
NO_REGISTER = 0xFC

# A shader processor, as Mesa's ir3_get_reg_dependent_max_waves and its like see one.
MAX_WAVES = 16
WAVE_GRANULE = 2
"""A workgroup takes its waves in pairs."""
FILE_VECTORS = 96
"""To be divided among the pairs of waves of 64 threads."""
BRANCH_STACK_ENTRIES = 256

_RANGE = struct.Struct("<7I")


def read_kernel(image: bytes, name: str, chip: Chip) -> AdrenoKernel:
    try:
        target, kernels = unpack_image(image)
    except ValueError as error:
        raise CompileError(f"cannot load {name!r}: {error}") from None
    if target != chip.name:
        raise CompileError(f"the image is for {target[:80]!r}, not {chip.name}")
    for kernel in kernels:
        if kernel.signature.name == name:
            return kernel
    names = ", ".join(repr(kernel.signature.name[:80]) for kernel in kernels[:8]) or "none"
    raise CompileError(f"the image has no kernel {name!r}; it has {names}{', ...' * (len(kernels) > 8)}")


def resident_threads(source: AdrenoKernel) -> int:
    vectors = max(source.full_vectors + ceil_div(source.half_vectors, 2), 1) * source.wave_size // 64
    entries = max(align_up(source.branch_stack, 2), 1)
    pairs = min(FILE_VECTORS // vectors, BRANCH_STACK_ENTRIES // entries // WAVE_GRANULE)
    return min(MAX_WAVES, pairs * WAVE_GRANULE) * source.wave_size


def _launchable(source: AdrenoKernel) -> Signature:
    """A barrier hangs the GPU unless all the waves of its workgroup fit one shader processor."""
    signature, limit = source.signature, resident_threads(source)
    threads = math.prod(signature.required_block or (1,))
    if threads <= limit:
        return replace(signature, max_block_threads=min(signature.max_block_threads, limit))
    words, barrier = np.frombuffer(source.code, np.uint64), ir3.INSTRUCTIONS["bar"]
    if not limit or np.any(words & np.uint64(barrier.mask) == barrier.bits):
        raise CompileError(
            f"kernel {signature.name!r} has workgroups of {threads} threads, "
            f"but its registers and branch stack leave room for {limit}"
        )
    return signature


@functools.lru_cache(maxsize=4096)
def launch_packets(grid: Dim3, block: Dim3) -> bytes:
    x, y, z = block
    local = a6xx.SP_CS_NDRANGE_0.encode(KERNELDIM=3, LOCALSIZEX=x - 1, LOCALSIZEY=y - 1, LOCALSIZEZ=z - 1)
    sizes_and_offsets = _RANGE.pack(local, grid[0] * x, 0, grid[1] * y, 0, grid[2] * z, 0)
    return pm4.type4(a6xx.SP_CS_NDRANGE_0.offset, 7) + sizes_and_offsets + pm4.execute(grid)


class QcomKernel(Kernel):
    def __init__(self, device: Device, source: AdrenoKernel, private_pool: PrivatePool) -> None:
        super().__init__(device, _launchable(source))
        self._source = replace(source, code=b"")
        self._lines = ceil_div(len(source.code), CODE_LINE_BYTES)
        # Zeros are nops. A spare line of them takes the prefetch beyond the end.
        code = source.code.ljust((self._lines + 1) * CODE_LINE_BYTES, b"\0")
        content = code + SAMPLER * len(source.textures)
        self._code = device.alloc(len(content), name=f"code of {self.name}")
        self._code.write(content)
        self._private = (
            private_pool.take(source.private_bytes, source.private_per_wave) if source.private_bytes else None
        )

        size = max([1, len(source.constants), *(slot.offset + slot.size for slot in source.signature.args)])
        self.constants = source.constants.ljust(align_up(size, CONSTANT_GRANULE_BYTES), b"\0")
        self._vectors = len(self.constants) // VECTOR_BYTES
        self.load_constants = pm4.load_state(cp.SB6_CS_SHADER, cp.ST6_CONSTANTS, self._vectors)
        self.textures = Textures(source.textures, self._code.address + len(code)) if source.textures else None
        self.texture_needs = [TextureNeed(number, view.nbytes, TEXTURE_ALIGNMENT) for number, view in source.textures]

        # When a branch misses the instruction cache, the GPU can check its target against the fragment shader's
        # length in the other register context. Mesa sets that too, and changes contexts around the dispatch.
        self.before_launch = self.after_launch = b""
        if self._lines > INSTRUCTION_CACHE_LINES:
            self.before_launch = pm4.set_registers((a6xx.SP_PS_INSTR_SIZE, self._lines)) + pm4.ROLL_CONTEXT
            self.after_launch = pm4.ROLL_CONTEXT
        self._states: dict[int, bytes] = {}

    def state(self, dynamic_shared_bytes: int) -> bytes:
        """The packets that select it. Equal ones are the same object."""
        # The field counts kibibytes less one, and 0 would mean all 32.
        shared = max((self.signature.shared_bytes + dynamic_shared_bytes - 1) // KIB, 1)
        return self._states.get(shared) or self._states.setdefault(shared, self._encode_state(shared))

    def _encode_state(self, shared: int) -> bytes:
        source, address, textures = self._source, self._code.address, len(self._source.textures)
        wave = a6xx.THREAD128 if source.wave_size == 128 else a6xx.THREAD64
        constant_mode = next(mode for most, mode in CONSTANT_MODES if self._vectors <= most)
        registers = pm4.set_registers(
            fields(a6xx.SP_UPDATE_CNTL, CS_STATE=1, CS_UAV=1),
            fields(a6xx.SP_CS_CONST_CONFIG, CONSTLEN_SHIFTED2=self._vectors >> 2, ENABLED=1),
            fields(
                a6xx.SP_CS_CNTL_0,
                FULLREGFOOTPRINT=source.full_vectors,
                HALFREGFOOTPRINT=source.half_vectors,
                MERGEDREGS=source.merged_registers,
                BRANCHSTACK=align_up(source.branch_stack, 2),
                THREADSIZE=wave,
            ),
            fields(a6xx.SP_CS_CNTL_1, SHARED_SIZE=shared, CONSTANTRAMMODE=constant_mode),
            (a6xx.SP_CS_PROGRAM_COUNTER_OFFSET, 0),
            (a6xx.SP_CS_BASE, address),
            *(self._private.settings if self._private else NO_PRIVATE_MEMORY),
            fields(a6xx.SP_CS_CONFIG, ENABLED=1, NTEX=textures, NSAMP=textures),
            (a6xx.SP_CS_INSTR_SIZE, self._lines),
            fields(
                a6xx.SP_CS_CONST_CONFIG_0,
                WGIDCONSTID=NO_REGISTER if source.group_id_register is None else source.group_id_register,
                WGSIZECONSTID=NO_REGISTER,
                WGOFFSETCONSTID=NO_REGISTER,
                LOCALIDREGID=NO_REGISTER if source.thread_id_register is None else source.thread_id_register,
            ),
            fields(a6xx.SP_CS_WGE_CNTL, LINEARLOCALIDREGID=NO_REGISTER, THREADSIZE=wave),
        )
        preloaded = min(self._lines, INSTRUCTION_CACHE_LINES)
        return registers + pm4.load_state(cp.SB6_CS_SHADER, cp.ST6_SHADER, preloaded, address)
