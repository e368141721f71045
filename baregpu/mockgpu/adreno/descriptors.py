"""Decodes textures, samplers, UAVs and uniform buffers (a6xx_descriptors.xml, fd6_view.cc).

In place of one that cannot be used, the engine gets the reason: hardware does not mind it unless a wave uses it.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from baregpu.autogen import a6xx
from baregpu.core.adreno_bits import AdrenoRegister
from baregpu.mockgpu.adreno.loads import Kind, LoadedState
from baregpu.mockgpu.adreno.packets import Fields, IllegalPacket
from baregpu.mockgpu.adreno.registers import Registers
from baregpu.mockgpu.ir3.launch import Image, Sampler, UniformBuffer
from baregpu.mockgpu.memory import MemoryFault

IMAGE_ALIGNMENT = 64
MAX_SIDE = 1 << 14
BORDER_ENTRY_BYTES = 128
BORDER_COLOR = struct.Struct("<4I")

_SWIZZLES = {
    a6xx.A6XX_TEX_X: "x",
    a6xx.A6XX_TEX_Y: "y",
    a6xx.A6XX_TEX_Z: "z",
    a6xx.A6XX_TEX_W: "w",
    a6xx.A6XX_TEX_ZERO: "0",
    a6xx.A6XX_TEX_ONE: "1",
}
_WRAPS = {
    getattr(a6xx, f"A6XX_TEX_{name}"): name
    for name in ("REPEAT", "CLAMP_TO_EDGE", "MIRROR_REPEAT", "CLAMP_TO_BORDER", "MIRROR_CLAMP")
}

T = TypeVar("T")


class _Table(NamedTuple):
    base: AdrenoRegister
    alignment: int
    counter: str
    """The field of SP_CS_CONFIG."""
    limit: AdrenoRegister | None


_TABLES = {
    Kind.TEXTURE: _Table(a6xx.SP_CS_TEXMEMOBJ_BASE, 64, "NTEX", a6xx.SP_CS_TSIZE),
    Kind.SAMPLER: _Table(a6xx.SP_CS_SAMPLER_BASE, 16, "NSAMP", None),
    Kind.UAV: _Table(a6xx.SP_CS_UAV_BASE, 16, "NUAV", a6xx.SP_CS_USIZE),
}


class Descriptors:
    """Those of one dispatch."""

    def __init__(self, registers: Registers, state: LoadedState) -> None:
        self._registers, self._state = registers, state
        self._config = registers.fields(a6xx.SP_CS_CONFIG)

    def textures(self) -> tuple[Image | str, ...]:
        return self._table(Kind.TEXTURE, self._texture)

    def samplers(self) -> tuple[Sampler | str, ...]:
        return self._table(Kind.SAMPLER, self._sampler)

    def uavs(self) -> tuple[Image | str, ...]:
        return self._table(Kind.UAV, _image)

    def uniform_buffers(self) -> tuple[UniformBuffer | str, ...]:
        loaded = self._state.descriptors.get(Kind.UBO, {})
        return tuple(
            _uniform_buffer(loaded[index]) if index in loaded else "no CP_LOAD_STATE6 has loaded it"
            for index in range(max(loaded, default=-1) + 1)
        )

    def _table(self, kind: Kind, decode: Callable[[bytes], T]) -> tuple[T | str, ...]:
        table = _TABLES[kind]
        if not (count := self._config[table.counter]):
            return ()
        try:
            address = self._registers.fields(table.base).aligned("ADDRESS", table.alignment, "a6xx.xml")
            limit = min(count, self._registers.value(table.limit)) if table.limit else count
        except IllegalPacket as error:
            return (str(error),) * count
        decoded = [_or_reason(decode, each) for each in self._state.use_descriptors(kind, address, limit)]
        return (*decoded, *[f"it is beyond {table.limit and table.limit.name}"] * (count - limit))

    def _texture(self, descriptor: bytes) -> Image:
        modes = {self._registers.fields(each)["ISAMMODE"] for each in (a6xx.SP_MODE_CNTL, a6xx.TPL1_MODE_CNTL)}
        if modes not in ({a6xx.ISAMMODE_GL}, {a6xx.ISAMMODE_CL}):
            raise IllegalPacket("SP_MODE_CNTL and TPL1_MODE_CNTL need the same ISAMMODE, GL or CL (a6xx.xml)")
        return _image(descriptor)

    def _sampler(self, descriptor: bytes) -> Sampler:
        sampler, entry = _sampler(descriptor)
        if "CLAMP_TO_BORDER" not in sampler.wraps:
            return sampler
        base = self._registers.fields(a6xx.TPL1_CS_BORDER_COLOR_BASE).aligned("ADDRESS", BORDER_ENTRY_BYTES, "a6xx.xml")
        color = self._state.fetches.read(base + entry * BORDER_ENTRY_BYTES, BORDER_COLOR.size, "border color")
        return sampler._replace(border=BORDER_COLOR.unpack(color))


def _or_reason(decode: Callable[[bytes], T], descriptor: bytes) -> T | str:
    try:
        return decode(descriptor)
    except (IllegalPacket, MemoryFault) as error:
        return str(error)


@functools.lru_cache(maxsize=1024)
def _image(descriptor: bytes) -> Image:
    fields = Fields(a6xx.TEX_MEMOBJ, descriptor)
    fields.refuse("TILE_MODE SRGB MIPLVLS SAMPLES SWAP FLAG")
    name = a6xx.FORMAT_NAMES.get(fields["FMT"], hex(fields["FMT"])).removeprefix("FMT6_")
    if not re.fullmatch(r"(\d+_)+[A-Z]+", name):
        raise IllegalPacket(f"the mock does not model the format {name}")
    texel_bytes = sum(map(int, name.split("_")[:-1])) // 8
    swizzle = "".join(_SWIZZLES.get(fields[f"SWIZ_{channel}"], "?") for channel in "XYZW")
    if "?" in swizzle:
        raise IllegalPacket("a swizzle is not one of a6xx_tex_swiz (a6xx_enums.xml)")
    address = fields.aligned("BASE", IMAGE_ALIGNMENT, "base_align in fd6_layout.c")
    if fields["TYPE"] == a6xx.A6XX_TEX_BUFFER:
        return Image(address + fields["STARTOFFSETTEXELS"] * texel_bytes, name, fields["NUM_ELEMENTS"], 1, 0, swizzle)
    if fields["TYPE"] not in (a6xx.A6XX_TEX_1D, a6xx.A6XX_TEX_2D) or fields["DEPTH"] > 1:
        raise IllegalPacket("the mock does not model cubes, volumes and arrays")
    width, height = fields["WIDTH"], fields["HEIGHT"]
    pitch = fields.aligned("PITCH", IMAGE_ALIGNMENT << fields["PITCHALIGN"], "PITCHALIGN in a6xx_descriptors.xml")
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise IllegalPacket(f"an image of {width} by {height} is not within 1 to {MAX_SIDE} (maxImageDimension2D)")
    if pitch < width * texel_bytes:
        raise IllegalPacket(f"its PITCH of {pitch} bytes is less than a row of {width} texels (fd6_layout.c)")
    return Image(address, name, width, height, pitch, swizzle)


@functools.lru_cache(maxsize=64)
def _sampler(descriptor: bytes) -> tuple[Sampler, int]:
    """With the number of its border color."""
    fields = Fields(a6xx.TEX_SAMP, descriptor)
    fields.refuse("ANISO COMPARE_FUNC REDUCTION_MODE FASTBORDERCOLOREN")
    if fields["XY_MAG"] not in (a6xx.A6XX_TEX_NEAREST, a6xx.A6XX_TEX_LINEAR):
        raise IllegalPacket("the mock models only nearest and linear filters")
    if not {fields["WRAP_S"], fields["WRAP_T"]} <= _WRAPS.keys():
        raise IllegalPacket("a wrap is not one of a6xx_tex_clamp (a6xx_enums.xml)")
    wraps = _WRAPS[fields["WRAP_S"]], _WRAPS[fields["WRAP_T"]]
    return Sampler(wraps, fields["XY_MAG"] == a6xx.A6XX_TEX_LINEAR, not fields["UNNORM_COORDS"]), fields["BCOLOR"]


def _uniform_buffer(descriptor: bytes) -> UniformBuffer:
    fields = Fields(a6xx.UBO, descriptor)
    return UniformBuffer(fields["BASE"], fields["SIZE"])
