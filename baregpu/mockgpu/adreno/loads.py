"""What CP_LOAD_STATE6 gives the shader cores: constants, and ahead of time also code and descriptors."""

from __future__ import annotations

import enum
import struct

from baregpu.autogen import a6xx
from baregpu.autogen import adreno_pm4 as pm4
from baregpu.core.units import align_up
from baregpu.mockgpu.adreno.packets import Fields, IllegalPacket, Words
from baregpu.mockgpu.adreno.uche import StateFetches
from baregpu.mockgpu.ir3.layout import MAX_CONSTANT_BYTES
from baregpu.mockgpu.pages import GARBAGE_WORD

VECTOR_BYTES = 16
CODE_UNIT_BYTES = 128
SOURCE_ALIGNMENT = 16
_GARBAGE = struct.pack("<I", GARBAGE_WORD) * (MAX_CONSTANT_BYTES // 4)


class Kind(enum.Enum):
    """Each with its name in messages, and the bytes of one unit."""

    CODE = "code", CODE_UNIT_BYTES
    CONSTANTS = "constants", VECTOR_BYTES
    TEXTURE = "texture", a6xx.TEX_MEMOBJ.nbytes
    SAMPLER = "sampler", a6xx.TEX_SAMP.nbytes
    UAV = "UAV", a6xx.TEX_MEMOBJ.nbytes
    UBO = "UBO", a6xx.UBO.nbytes

    def __init__(self, label: str, unit: int) -> None:
        self.label, self.unit = label, unit


KINDS = {
    (pm4.SB6_CS_SHADER, pm4.ST6_SHADER): Kind.CODE,
    (pm4.SB6_CS_SHADER, pm4.ST6_CONSTANTS): Kind.CONSTANTS,
    (pm4.SB6_CS_SHADER, pm4.ST6_UBO): Kind.UBO,
    (pm4.SB6_CS_SHADER, pm4.ST6_UAV): Kind.UAV,
    (pm4.SB6_CS_TEX, pm4.ST6_SHADER): Kind.SAMPLER,
    (pm4.SB6_CS_TEX, pm4.ST6_CONSTANTS): Kind.TEXTURE,
}


class LoadedState:
    """Of one submission."""

    def __init__(self, fetches: StateFetches) -> None:
        self.fetches = fetches
        self.descriptors: dict[Kind, dict[int, bytes]] = {}
        """Those that the cores hold, because they were loaded or used."""
        self.constant_sources: list[int] = []
        self._constants = bytearray(_GARBAGE)
        self._new_constants_end = 0
        self._cleared = False
        self._program: int | None = None

    def update(self, value: int) -> None:
        """A write to SP_UPDATE_CNTL."""
        control = Fields(a6xx.SP_UPDATE_CNTL, value)
        if control["CS_STATE"]:
            self._cleared, self._program = True, None
            self.descriptors = {Kind.UAV: self.descriptors.get(Kind.UAV, {})}
        if control["CS_UAV"]:
            self.descriptors.pop(Kind.UAV, None)

    def load(self, words: Words, address: int) -> None:
        """`address` is that of the words."""
        packet, fixed = Fields(pm4.CP_LOAD_STATE6, words[: pm4.CP_LOAD_STATE6.words]), pm4.CP_LOAD_STATE6.words
        if (kind := KINDS.get((packet["STATE_BLOCK"], packet["STATE_TYPE"]))) is None:
            raise IllegalPacket(
                f"the mock does not model STATE_TYPE {packet['STATE_TYPE']} of STATE_BLOCK {packet['STATE_BLOCK']}"
            )
        size, first, data = packet["NUM_UNIT"] * kind.unit, packet["DST_OFF"], words[fixed:].tobytes()
        direct = packet["STATE_SRC"] == pm4.SS6_DIRECT and kind is not Kind.CODE
        if not direct and packet["STATE_SRC"] != pm4.SS6_INDIRECT:
            raise IllegalPacket(f"the mock does not model STATE_SRC {packet['STATE_SRC']} for {kind.label}")
        if len(data) != (expected := size * direct):
            raise IllegalPacket(f"NUM_UNIT and STATE_SRC call for {expected} bytes of data, not {len(data)} (cffdec.c)")
        if direct:
            source = align_up(address + words.itemsize * fixed, SOURCE_ALIGNMENT)
        else:
            source = packet.aligned("EXT_SRC_ADDR", SOURCE_ALIGNMENT, "HLSQ_LOAD_STATE_FRAG_EXT_SRC_ADDR in a6xx.xml")
            data = self.fetches.read(source, size, kind.label)
        if kind is Kind.CODE:
            self._hold_program(source - first * kind.unit)
        elif kind is Kind.CONSTANTS:
            self._load_constants(first * kind.unit, data)
            self.constant_sources.append(source)
        else:
            self.descriptors.setdefault(kind, {}).update(enumerate(split(data, kind.unit), first))

    def use_program(self, address: int, size: int) -> None:
        if not self._cleared:
            raise IllegalPacket(
                "this submission has not set SP_UPDATE_CNTL.CS_STATE, so another's loads may be pending (tu_init_hw)"
            )
        self._hold_program(address)
        self.fetches.read(address, size, Kind.CODE.label)

    def use_constants(self, size: int) -> bytes:
        end, self._new_constants_end = self._new_constants_end, 0
        if end > size:
            raise IllegalPacket(
                f"constants were loaded up to c{end // VECTOR_BYTES - 1}, but the kernel has {size // VECTOR_BYTES} "
                "vectors of them (emit_const_asserts in ir3_const.h)"
            )
        return bytes(self._constants[:size])

    def use_descriptors(self, kind: Kind, address: int, count: int) -> list[bytes]:
        table = split(self.fetches.read(address, count * kind.unit, kind.label), kind.unit)
        held = self.descriptors.setdefault(kind, {})
        for index, descriptor in enumerate(table):
            if held.setdefault(index, descriptor) != descriptor:
                raise IllegalPacket(
                    f"stale {kind.label} {index}: the cores hold another than the one at {address:#x}; "
                    "load it, or clear them with SP_UPDATE_CNTL (a6xx.xml)"
                )
        return table

    def _hold_program(self, address: int) -> None:
        if self._program not in (None, address):
            raise IllegalPacket(
                f"stale code: the cores hold the program at {self._program:#x}, and SP_UPDATE_CNTL.CS_STATE "
                f"has not cleared it for the one at {address:#x} (tu6_emit_cs_config)"
            )
        self._program = address

    def _load_constants(self, start: int, data: bytes) -> None:
        if (end := start + len(data)) > MAX_CONSTANT_BYTES:
            raise IllegalPacket(
                f"c{end // VECTOR_BYTES - 1} is beyond the constant file of a compute shader "
                "(max_const_compute in ir3_compiler.c)"
            )
        self._constants[start:end] = data
        self._new_constants_end = max(self._new_constants_end, end)


def split(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]
