"""Our reading of Mesa's XML against tinygrad's bindings, which Mesa's own generator made from release 25.2."""

import re

import pytest
from tinygrad.runtime.autogen import mesa

from baregpu.autogen import a6xx, adreno_pm4
from baregpu.core.adreno_bits import AdrenoRegister, Payload
from baregpu.core.registers import Packet

WORD_MASK = 0xFFFFFFFF
DOMAINS = {"TEX_MEMOBJ": "TEX_CONST", "CP_LOAD_STATE6_FRAG": "CP_LOAD_STATE6"}
DOMAINS |= {"CP_INDIRECT_BUFFER_CHAIN": "CP_INDIRECT_BUFFER", "CP_SET_DRAW_STATE": "CP_SET_DRAW_STATE_"}
# Our addresses include the low bits that must be zero. The other fields have grown in the XML since.
FURTHER_BITS = {
    a6xx: {"TEX_MEMOBJ.BASE": 0x1F, "TEX_MEMOBJ.FLAG_LO": 0x1F, "SP_CS_CNTL_0.BRANCHSTACK": 1 << 13},
    adreno_pm4: {
        "CP_LOAD_STATE6.EXT_SRC_ADDR": 0x3,
        "CP_LOAD_STATE6_FRAG.EXT_SRC_ADDR": 0x3,
        "CP_COND_WRITE5.POLL": 1 << 6,
        "CP_SET_DRAW_STATE.GROUP_ID": 1 << 29,
    },
}


def claims(module):
    """What we say of each constant, register and field, and the names under which Mesa's generator may have it."""
    for name, value in vars(module).items():
        if isinstance(value, int):
            yield name, value, [name]
        elif isinstance(value, AdrenoRegister):
            yield name, value.offset, [f"REG_A6XX_{name}"]
        elif isinstance(value, Payload):
            yield name, value.opcode, [name]
        if isinstance(value, AdrenoRegister | Payload | Packet):
            for key, field in value.fields.items():
                if not key.startswith("WORD_") and not (field.width >= 32 and isinstance(value, AdrenoRegister)):
                    word, stem = field.shift // 32, re.sub(r"_SHIFTED\d+$", "", key)
                    owner = name if isinstance(value, AdrenoRegister) else f"{DOMAINS.get(name, name)}_{word}"
                    ends = [""] if stem == "VALUE" else [f"_{stem}", f"_{stem}_LO"]
                    macros = [f"{chip}{owner}{end}" for chip in ("", "A5XX_", "A6XX_") for end in ends]
                    mask = field.mask >> 32 * word & WORD_MASK
                    yield f"{name}.{key}", mask, [macro + end for macro in macros for end in ("__MASK", "")]


@pytest.mark.parametrize(("module", "least"), [(a6xx, 270), (adreno_pm4, 180)], ids=["a6xx", "adreno_pm4"])
def test_mesas_generator_agrees(module, least):
    """The few others are newer than tinygrad's, or in parts of the XML that it leaves out."""
    compared = {}
    for name, ours, macros in claims(module):
        if theirs := [getattr(mesa, macro) for macro in macros if hasattr(mesa, macro)]:
            compared[name] = ours, theirs[0]
    assert len(compared) >= least
    differences = {name: ours ^ theirs for name, (ours, theirs) in compared.items() if ours != theirs}
    assert differences == FURTHER_BITS[module]
