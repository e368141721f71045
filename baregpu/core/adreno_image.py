"""The file that holds kernels for Adreno. Qualcomm publishes no such format, so this is ours (docs/adreno.md)."""

import itertools
import math
from collections.abc import Sequence, Sized
from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import Any

import msgpack

from baregpu.core.chips import A630
from baregpu.core.image import ArgKind, ArgSlot, Signature

MAGIC = b"baregpu ir3 1\n"
TEXEL_CHANNELS = 4
TEXTURE_ALIGNMENT = 64
"""Of a texture's address and pitch, in bytes."""
MAX_TEXTURE_SIDE = 16384
MAX_TEXTURES = 16
INSTRUCTION_BYTES = 8
POINTER_BYTES = 8
MAX_KERNELS = 4096
MAX_NAME_BYTES = 4096
MAX_FIELDS = 1 << 20
"""The entries of all lists and maps together."""
MAX_CONSTANT_BYTES = 4096
MAX_VECTORS = 48
SHARED_VECTORS = 8
"""They follow a thread's own, and belong to its whole wave."""
MAX_BRANCH_STACK = 64
MAX_PRIVATE_BYTES = 1 << 16
MAX_PITCH = (1 << 22) - TEXTURE_ALIGNMENT


@dataclass(frozen=True, slots=True)
class Texture:
    """Memory seen as a linear image of RGBA floats. A texel outside it reads as zeros."""

    channel_bytes: int
    """2 or 4."""
    width: int
    height: int
    pitch: int
    """Bytes from one row to the next."""

    @property
    def row_bytes(self) -> int:
        return self.width * TEXEL_CHANNELS * self.channel_bytes

    @property
    def nbytes(self) -> int:
        return self.pitch * self.height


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
    private_per_wave: bool = False
    """Interleave the private words of a wave's threads. Faster, but then each ldp and stp may move only one."""
    thread_id_register: int | None = None
    """The first of three."""
    group_id_register: int | None = None
    """The first of three shared registers."""
    textures: tuple[tuple[int, Texture], ...] = ()
    """By texture number: which argument it shows, and how. Each has a sampler of the same number."""


@dataclass(frozen=True, slots=True)
class _Contents:
    chip: str
    kernels: Sequence[AdrenoKernel]


def pack_image(chip: str, kernels: Sequence[AdrenoKernel]) -> bytes:
    contents = asdict(_Contents(chip, list(kernels)))
    return MAGIC + bytes(msgpack.packb(contents, default=lambda kind: kind.value))


def unpack_image(image: bytes) -> tuple[str, list[AdrenoKernel]]:
    """The chip's name and the kernels, checked in all but their instructions. Raises ValueError."""
    if not image.startswith(MAGIC):
        raise ValueError("it is not an Adreno kernel image")
    try:
        contents = _record("the image", _Contents, _parse(image[len(MAGIC) :]))
        chip, kernels = contents.chip, [_kernel(each) for each in _list("kernels", contents.kernels)]
        if not isinstance(chip, str):
            raise TypeError("the chip's name is no string")
        for kernel in kernels:
            _check(kernel)
        if len({kernel.signature.name for kernel in kernels}) < len(kernels):
            raise ValueError("two kernels have the same name")
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        cause = str(error) or "it is nested too deeply"
        raise ValueError(f"the Adreno kernel image is damaged ({cause[:200]})") from None
    return chip, kernels


def _parse(data: bytes) -> Any:
    room = MAX_FIELDS

    def counted(container: Sized) -> Sized:
        nonlocal room
        room -= 1 + len(container)
        if room < 0:
            raise ValueError(f"it has more than {MAX_FIELDS} fields")
        return container

    limits = {"max_array_len": MAX_KERNELS, "max_map_len": MAX_KERNELS, "max_str_len": MAX_NAME_BYTES}
    return msgpack.unpackb(data, use_list=False, list_hook=counted, object_hook=counted, **limits)


def _record(what: str, kind: type, values: object) -> Any:
    """A dataclass from a map of its fields, whose values are not checked yet."""
    if not isinstance(values, dict):
        raise TypeError(f"{what} must be a map, not {type(values).__name__}")
    required = {field.name: field.default is MISSING for field in fields(kind)}
    for name in (*values, *required):
        if name not in required:
            raise ValueError(f"{what} has the unknown field {name!r}")
        if required[name] and name not in values:
            raise ValueError(f"{what} lacks {name!r}")
    return kind(**values)


def _list(what: str, items: object) -> tuple[Any, ...]:
    if not isinstance(items, tuple):
        raise TypeError(f"{what} must be a list, not {type(items).__name__}")
    return items


def _kernel(values: object) -> AdrenoKernel:
    kernel: AdrenoKernel = _record("a kernel", AdrenoKernel, values)
    signature = _record("a signature", Signature, kernel.signature)
    args = tuple(map(_argument, _list("args", signature.args)))
    textures = tuple(map(_texture, _list("textures", kernel.textures)))
    return replace(kernel, signature=replace(signature, args=args), textures=textures)


def _argument(values: object) -> ArgSlot:
    slot = _record("an argument", ArgSlot, values)
    if slot.kind not in (kinds := [kind.value for kind in ArgKind]):
        raise ValueError(f"an argument's kind must be one of {kinds}")
    return ArgSlot(slot.offset, slot.size, ArgKind(slot.kind))


def _texture(pair: object) -> tuple[int, Texture]:
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise TypeError("each of the textures must be a pair of an argument's number and a map")
    return pair[0], _record("a texture", Texture, pair[1])


def _check(kernel: AdrenoKernel) -> None:
    _check_signature(kernel.signature)
    if not isinstance(kernel.code, bytes) or not kernel.code or len(kernel.code) % INSTRUCTION_BYTES:
        raise ValueError(f"code must be one or more instructions of {INSTRUCTION_BYTES} bytes")
    if not isinstance(kernel.constants, bytes) or len(kernel.constants) > MAX_CONSTANT_BYTES:
        raise ValueError(f"constants must be at most {MAX_CONSTANT_BYTES} bytes")
    if not isinstance(kernel.merged_registers, bool) or not isinstance(kernel.private_per_wave, bool):
        raise TypeError("merged_registers and private_per_wave must be true or false")
    _within("full_vectors", kernel.full_vectors, 0, MAX_VECTORS)
    _within("half_vectors", kernel.half_vectors, 0, MAX_VECTORS)
    _within("wave_size", kernel.wave_size, 64, 128, step=64)
    _within("branch_stack", kernel.branch_stack, 0, MAX_BRANCH_STACK)
    _within("private_bytes", kernel.private_bytes, 0, MAX_PRIVATE_BYTES)
    if kernel.thread_id_register is not None:
        # The GPU writes all three, read or not, so Mesa counts them in the footprint (ir3_collect_info).
        _within("full_vectors beside a thread_id_register", kernel.full_vectors, 1, MAX_VECTORS)
        _within("thread_id_register", kernel.thread_id_register, 0, 4 * kernel.full_vectors - 3)
    if kernel.group_id_register is not None:
        _within("group_id_register", kernel.group_id_register, 4 * MAX_VECTORS, 4 * (MAX_VECTORS + SHARED_VECTORS) - 3)
    _within("the number of textures", len(kernel.textures), 0, MAX_TEXTURES)
    for argument, texture in kernel.textures:
        _within("a texture's argument", argument, 0, len(kernel.signature.args) - 1)
        if kernel.signature.args[argument].kind is ArgKind.VALUE:
            raise ValueError(f"argument {argument} has a texture, but is no pointer")
        _within("channel_bytes", texture.channel_bytes, 2, 4, step=2)
        _within("a texture's width", texture.width, 1, MAX_TEXTURE_SIDE)
        _within("a texture's height", texture.height, 1, MAX_TEXTURE_SIDE)
        _within("a texture's pitch", texture.pitch, texture.row_bytes, MAX_PITCH, step=TEXTURE_ALIGNMENT)


def _check_signature(signature: Signature) -> None:
    if not isinstance(signature.name, str):
        raise TypeError("a kernel's name is no string")
    _within("shared_bytes", signature.shared_bytes, 0, A630.max_shared_bytes)
    _within("max_block_threads", signature.max_block_threads, 1, A630.max_block_threads)
    if (block := signature.required_block) is not None:
        if not isinstance(block, tuple) or len(block) != 3:
            raise TypeError("required_block must be three numbers")
        for side in block:
            _within("a side of required_block", side, 1, signature.max_block_threads)
        _within("the size of required_block", math.prod(block), 1, signature.max_block_threads)
    for slot in signature.args:
        _within("an argument's size", slot.size, 1, MAX_CONSTANT_BYTES)
        _within("an argument's offset", slot.offset, 0, MAX_CONSTANT_BYTES - slot.size)
        if slot.kind is not ArgKind.VALUE and (slot.size != POINTER_BYTES or slot.offset % 4):
            raise ValueError(f"a pointer must have {POINTER_BYTES} bytes, at a multiple of 4")
    for first, second in itertools.pairwise(sorted(signature.args, key=lambda slot: slot.offset)):
        if first.offset + first.size > second.offset:
            raise ValueError(f"two arguments overlap at byte {second.offset}")


def _within(what: str, value: object, lowest: int, highest: int, step: int = 1) -> None:
    if not isinstance(value, int) or not lowest <= value <= highest or value % step:
        kind = "a whole number" if step == 1 else f"a multiple of {step}"
        shown = value if isinstance(value, (int, float)) else type(value).__name__
        raise ValueError(f"{what} must be {kind} from {lowest} to {highest}, not {shown}")
