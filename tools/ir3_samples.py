"""One encoding of each ir3 instruction, and the steps that the mock's engine makes of it."""

from contextlib import suppress

from baregpu.autogen import ir3
from baregpu.mockgpu.engine.steps import Step
from baregpu.mockgpu.ir3.decoder import decode
from baregpu.mockgpu.ir3.instruction import Refused
from baregpu.mockgpu.ir3.launch import Image, Launch, Sampler, UniformBuffer
from baregpu.mockgpu.ir3.lowering import lower
from baregpu.mockgpu.ir3.settings import settings_of

NAMES = sorted({name.partition("-")[0] for name in ir3.INSTRUCTIONS})
_U32 = next(number for number, name in ir3.TYPE.items() if name == "u32")
_FIELDS = {"IMMED": 1, "SIZE": 1, "WRMASK": 1, "TYPE": _U32, "FULL": 1}
_EXCEPTIONS = {"cbits.b": {"FULL": 0}, "shfl": {"MODE": 1}} | {
    name: {"TYPE": 1} for name in ("dccln", "dcinv", "dcflu")
}
_IMAGE = Image(0, "32_UINT", 1)
_LAUNCH = Launch(
    program_address=0,
    program_bytes=16,
    grid=(1, 1, 1),
    block=(1, 1, 1),
    full_vectors=4,
    constants=bytes(64),
    textures=(_IMAGE,),
    samplers=(Sampler(),),
    uavs=(_IMAGE,),
    uniform_buffers=(UniformBuffer(0, 1),),
)


def steps_by_name() -> dict[str, list[Step]]:
    """Those that the engine refuses are left out."""
    steps: dict[str, list[Step]] = {}
    for name, encoding in ir3.INSTRUCTIONS.items():
        fields = {key: value for key, value in _FIELDS.items() if key in encoding.fields} | _EXCEPTIONS.get(name, {})
        instruction = decode(encoding.encode(**fields))
        with suppress(Refused):
            own = lower([instruction, decode(0)], 0, settings_of(_LAUNCH))
            steps.setdefault(instruction.name, []).extend(own)
    return steps
