"""Emits the code of the handlers that lower_images.py names. Each starts with the offset of its descriptor.

Their coordinates have a form such as 2x32: how many there are, and their bits.
"""

from collections.abc import Callable, Sequence

from baregpu.mockgpu.engine import access
from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.access import Addresses
from baregpu.mockgpu.engine.ir import F32, F64, I32, U32, U64, Type, Value, Variable, where
from baregpu.mockgpu.engine.state import Fields, Space
from baregpu.mockgpu.engine.steps import StepBuilder
from baregpu.mockgpu.ir3.formats import Format, format_of, from_register, to_register
from baregpu.mockgpu.ir3.instruction import COMPONENTS
from baregpu.mockgpu.ir3.layout import LANES, Descriptor
from baregpu.mockgpu.ir3.memory import packed, unpacked, update
from baregpu.mockgpu.ir3.registers import read, write

WEIGHT_STEPS = 256  # Turnip's subTexelPrecisionBits is 8.
FARTHEST = 2.0**30


def _modulo(x: Value, period: Value) -> Value:
    return x - (x.to(F64) / period.to(F64)).intrinsic("floor").to(I32) * period


def _mirrored(x: Value, size: Value) -> Value:
    within = _modulo(x, size * 2)
    return n.minimum(within, size * 2 - 1 - within)


WRAPS: dict[str, Callable[[Value, Value], Value]] = {
    "CLAMP_TO_BORDER": lambda x, size: x,
    "CLAMP_TO_EDGE": lambda x, size: n.clamp(x, 0, size - 1),
    "REPEAT": _modulo,
    "MIRROR_REPEAT": _mirrored,
    "MIRROR_CLAMP": lambda x, size: n.minimum(where(x < 0, ~x, x), size - 1),
}


class _Image:
    def __init__(self, s: StepBuilder, format_name: str) -> None:
        self.s, self.format = s, format_of(format_name)
        self._descriptor = Fields(s.dispatch["common_image"] + s.field().to(U64), Descriptor)
        self.sizes = [self._descriptor[name].to(I32) for name in ("width", "height")]

    def locate(self, coordinates: Sequence[Value]) -> tuple[Addresses, Value]:
        """The texels' addresses, and which lanes' are inside the image."""
        (x, y), (width, height) = (each.unsigned for each in coordinates), (each.unsigned for each in self.sizes)
        offsets = y * self._descriptor["pitch"].to(U32) + x * self.format.size
        return Addresses(Space.GLOBAL, offsets, self._descriptor["address"]), (x < width) & (y < height)

    def fetch(self, coordinates: Sequence[Value], border: Sequence[Value]) -> list[Value]:
        """All four channels."""
        s, texel, active = self.s, self.format, self.s.mask
        addresses, inside = self.locate(coordinates)
        channels = [Variable(word.spread(LANES)) for word in border[: texel.channels]]
        s.mask = active & inside.to_mask()
        with s.when(s.mask.ne(0)):
            loaded = unpacked(access.load(s, addresses, texel.size), texel.bits // 8)
            for channel, stored in zip(channels, loaded, strict=True):
                channel.set(where(inside, texel.expanded(stored), channel.get()))
        s.mask = active
        missing = [s.constant(word, U32, LANES) for word in (0, 0, 0, texel.one)[texel.channels :]]
        return [*(channel.get() for channel in channels), *missing]

    def wrapped(self, coordinates: Sequence[Value], wraps: str) -> list[Value]:
        axes = zip(wraps.split(","), coordinates, self.sizes, strict=True)
        return [WRAPS[wrap](x, n.maximum(size, 1)) for wrap, x, size in axes]


def _coordinates(s: StepBuilder, form: str, kind: str = "i") -> list[Value]:
    count, bits = map(int, form.split("x"))
    given = [read(s, bits).view(Type(kind, bits)).to(Type(kind, 32)) for _ in range(count)]
    return [*given, given[0].like(0)][:2]


def _border(s: StepBuilder) -> list[Value]:
    return [s.field() for _ in range(COMPONENTS)]


def _deliver(s: StepBuilder, texel: Format, channels: Sequence[Value], swizzle: str, kind: str) -> None:
    choices = dict(zip("xyzw", channels, strict=True)) | {"0": channels[0].like(0), "1": channels[0].like(texel.one)}
    write(s, *(to_register(choices[letter], kind) for letter in swizzle))


def _fetch(s: StepBuilder, format_name: str, form: str, swizzle: str, kind: str, wraps: str) -> None:
    image = _Image(s, format_name)
    coordinates = image.wrapped(_coordinates(s, form), wraps)
    _deliver(s, image.format, image.fetch(coordinates, _border(s)), swizzle, kind)


def _sample(s: StepBuilder, format_name: str, form: str, swizzle: str, kind: str, wraps: str, *modes: str) -> None:
    image = _Image(s, format_name)
    point, border = _coordinates(s, form, "f"), _border(s)
    if "normalized" in modes:
        point = [x * size.to(F32) for x, size in zip(point, image.sizes, strict=True)]
    point = [n.clamp(x - 0.5 * ("linear" in modes), -FARTHEST, FARTHEST) for x in point]
    corner = [x.intrinsic("floor") for x in point]

    def texel(*steps: int) -> list[Value]:
        return image.fetch(image.wrapped([x.to(I32) + d for x, d in zip(corner, steps, strict=True)], wraps), border)

    def mix(first: list[Value], second: list[Value], axis: int) -> list[Value]:
        weight = ((point[axis] - corner[axis]) * WEIGHT_STEPS).intrinsic("rint") * (1 / WEIGHT_STEPS)
        pairs = zip(first, second, strict=True)
        return [where(weight.eq(0), a, (a.view(F32) * (1 - weight) + b.view(F32) * weight).unsigned) for a, b in pairs]

    channels = texel(0, 0)
    if "linear" in modes:
        channels = mix(mix(channels, texel(1, 0), 0), mix(texel(0, 1), texel(1, 1), 0), 1)
    _deliver(s, image.format, channels, swizzle, kind)


def _store(s: StepBuilder, format_name: str, form: str, count: str, kind: str) -> None:
    """A texel outside the image is dropped."""
    image = _Image(s, format_name)
    addresses, inside = image.locate(_coordinates(s, form))
    words = [from_register(read(s, int(kind[1:])), kind) for _ in range(int(count))]
    words += [words[0].like(0)] * COMPONENTS
    s.mask &= inside.to_mask()
    access.store(s, addresses, packed([image.format.stored(word) for word in words[: image.format.channels]]))


def _atomic(s: StepBuilder, form: str, *kind: str) -> None:
    addresses, inside = _Image(s, "32_UINT").locate(_coordinates(s, form))
    active = s.mask
    s.mask &= inside.to_mask()
    old = update(s, addresses, *kind)
    s.mask = active
    write(s, where(inside, old, 0))


FAMILIES: dict[str, Callable[..., None]] = {
    "fetch": _fetch,
    "sample": _sample,
    "store_texel": _store,
    "atomic_texel": _atomic,
}
