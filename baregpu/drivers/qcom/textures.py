"""Descriptors that show a kernel's arguments as images."""

from collections.abc import Sequence

from baregpu.autogen import a6xx
from baregpu.autogen import adreno_pm4 as cp
from baregpu.core.adreno_image import Texture
from baregpu.drivers.qcom import pm4
from baregpu.hcq.stream import Operand, Section, Stream, displaced

FORMATS = {2: a6xx.FMT6_16_16_16_16_FLOAT, 4: a6xx.FMT6_32_32_32_32_FLOAT}
BASE_OFFSET = a6xx.TEX_MEMOBJ["BASE"].shift // 8
ONE_LAYER = a6xx.TEX_MEMOBJ.encode(DEPTH=1) >> 8 * BASE_OFFSET
"""It shares 64 bits with the address, so it is added to that."""
SAMPLER = a6xx.TEX_SAMP.pack(
    XY_MAG=a6xx.A6XX_TEX_NEAREST,
    XY_MIN=a6xx.A6XX_TEX_NEAREST,
    WRAP_S=a6xx.A6XX_TEX_CLAMP_TO_BORDER,
    WRAP_T=a6xx.A6XX_TEX_CLAMP_TO_BORDER,
    WRAP_R=a6xx.A6XX_TEX_CLAMP_TO_BORDER,
    UNNORM_COORDS=1,
    CUBEMAPSEAMLESSFILTOFF=1,
)


def descriptor(texture: Texture) -> bytes:
    """Without its address."""
    swizzle = {f"SWIZ_{axis}": number for number, axis in enumerate("XYZW")}
    shape = {"WIDTH": texture.width, "HEIGHT": texture.height, "PITCH": texture.pitch}
    layout = {"TYPE": a6xx.A6XX_TEX_2D, "TILE_MODE": a6xx.TILE6_LINEAR, "FMT": FORMATS[texture.channel_bytes]}
    return a6xx.TEX_MEMOBJ.pack(**layout, **shape, **swizzle)


class Textures:
    """Those of one kernel."""

    def __init__(self, textures: Sequence[tuple[int, Texture]], samplers: int) -> None:
        """`samplers` is the address of one for each."""
        count = len(textures)
        self._arguments = [argument for argument, _ in textures]
        self._descriptors = b"".join(descriptor(texture) for _, texture in textures)
        select = pm4.set_registers(
            (a6xx.SP_CS_TSIZE, count), (a6xx.SP_CS_SAMPLER_BASE, samplers), (a6xx.SP_CS_TEXMEMOBJ_BASE, 0)
        )
        self.packets = (
            select
            + pm4.load_state(cp.SB6_CS_TEX, cp.ST6_SHADER, count, samplers)
            + pm4.load_state(cp.SB6_CS_TEX, cp.ST6_CONSTANTS, count)
        )
        self.pointers = (len(select) - pm4.ADDRESS_BYTES, len(self.packets) - pm4.ADDRESS_BYTES)
        """Where the packets want the address of the descriptors."""

    def place(self, data: Section, args: Sequence[Operand | bytes]) -> Operand:
        """Append the descriptors, and return their address."""
        size = a6xx.TEX_MEMOBJ.nbytes
        start = data.reserve(0, size)
        data.content += self._descriptors
        for number, argument in enumerate(self._arguments):
            value = args[argument]
            address = int.from_bytes(value, "little") % ONE_LAYER if isinstance(value, bytes) else value
            data.place(start + number * size + BASE_OFFSET, displaced(address, ONE_LAYER), pm4.ADDRESS_BYTES)
        return Stream.data_address(start)
