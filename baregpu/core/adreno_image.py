"""The file that holds kernels for Adreno. Qualcomm publishes no such format, so this is ours (docs/adreno.md)."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import msgpack

from baregpu.core.image import ArgKind, ArgSlot, Signature

MAGIC = b"baregpu ir3 1\n"
TEXEL_CHANNELS = 4
TEXTURE_ALIGNMENT = 64
"""Of a texture's address and pitch, in bytes."""
MAX_TEXTURE_SIDE = 16384
MAX_TEXTURES = 16


@dataclass(frozen=True, slots=True)
class Texture:
    """Memory seen as a linear image of RGBA floats. A texel outside it reads as zeros."""

    channel_bytes: int
    """2 or 4."""
    width: int
    height: int
    pitch: int
    """Bytes from one row to the next."""


@dataclass(frozen=True, slots=True, kw_only=True)
class AdrenoKernel:
    """A register is numbered as in the instruction set: four times its vector's number, plus its component."""

    signature: Signature
    """An argument's offset counts bytes from the start of the constant file."""
    code: bytes
    constants: bytes
    """The constant file as far as the kernel reads it. A dispatch writes its arguments over this."""
    full_vectors: int
    """Vectors of four full registers that a thread uses."""
    half_vectors: int = 0
    """Likewise of half registers, if they are a file of their own."""
    merged_registers: bool = True
    """Whether two half registers lie in each full one."""
    wave_size: int = 64
    branch_stack: int = 0
    """How many divergent branches can be open at once."""
    private_bytes: int = 0
    """Per thread."""
    thread_id_register: int | None = None
    """The first of three."""
    group_id_register: int | None = None
    """The first of three shared registers."""
    textures: tuple[tuple[int, Texture], ...] = ()
    """By texture number: which argument it shows, and how. Each has a sampler of the same number."""


def pack_image(chip: str, kernels: Sequence[AdrenoKernel]) -> bytes:
    contents = {"chip": chip, "kernels": [asdict(kernel) for kernel in kernels]}
    return MAGIC + bytes(msgpack.packb(contents, default=lambda kind: kind.value))


def unpack_image(image: bytes) -> tuple[str, list[AdrenoKernel]]:
    """The chip's name and the kernels. Raises ValueError."""
    if not image.startswith(MAGIC):
        raise ValueError("it is not an Adreno kernel image")
    try:
        contents = msgpack.unpackb(image[len(MAGIC) :], use_list=False)
        return contents["chip"], [_kernel(**fields) for fields in contents["kernels"]]
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise ValueError(f"the Adreno kernel image is damaged ({error})") from None


def _kernel(signature: dict[str, Any], textures: Sequence[Any], **rest: Any) -> AdrenoKernel:
    args = tuple(ArgSlot(slot["offset"], slot["size"], ArgKind(slot["kind"])) for slot in signature["args"])
    views = tuple((argument, Texture(**fields)) for argument, fields in textures)
    return AdrenoKernel(signature=Signature(**signature | {"args": args}), textures=views, **rest)
