"""ResNet, from timm's files."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from baregpu import nn
from baregpu.core.dtypes import DType, as_dtype, float32, uint8
from baregpu.models.settings import Settings
from baregpu.models.source import ModelSource
from baregpu.models.weights import Weights
from baregpu.nn import functional
from baregpu.nn.parameter import overwrite
from baregpu.tensor.creation import DeviceLike, asarray, astype
from baregpu.tensor.elementwise import clip
from baregpu.tensor.manipulation import permute_dims, reshape
from baregpu.tensor.placement import members
from baregpu.tensor.statistics import mean
from baregpu.tensor.tensor import Array, Tensor, shape_of

ARCHITECTURES = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet26": ((2, 2, 2, 2), True),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
"""The blocks in each stage, and whether they are bottlenecks."""
STEM_CHANNELS = 64
BOTTLENECK_EXPANSION = 4
COLOURS = 3
WHITE = 255
MAX_INPUT_SIDE = 4096
MAX_ASPECT_RATIO = 100


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are timm's."""

    side: int = 224
    crop_share: float = 0.875
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    @classmethod
    def read(cls, settings: Settings) -> Preprocessing:
        def per_colour(name: str, default: tuple[float, ...], least: float) -> tuple[float, ...]:
            def valid(values: object) -> bool:
                numbers = values if isinstance(values, list) else []
                return len(numbers) == COLOURS and all(type(x) in (int, float) and least <= x <= 1 for x in numbers)

            return tuple(settings.get(name, default, valid, f"{COLOURS} numbers from {least:g} to 1"))

        size = settings.items("input_size", int, [COLOURS, cls.side, cls.side])
        if len(size) != 3 or size[0] != COLOURS or not 0 < size[1] == size[2] <= MAX_INPUT_SIDE:
            raise settings.error(f"input_size must be [{COLOURS}, n, n] with n up to {MAX_INPUT_SIDE}, not {size[:8]}")
        settings.choice("crop_mode", "center", ["center"])
        share = settings.get(
            "crop_pct", cls.crop_share, lambda x: type(x) in (int, float) and 0.1 <= x <= 1, "0.1 to 1"
        )
        interpolation = settings.choice("interpolation", cls.interpolation, ["bicubic", "bilinear"])
        return cls(size[1], share, interpolation, per_colour("mean", cls.mean, 0), per_colour("std", cls.std, 1e-6))


class _Block(nn.Module):
    """conv1, bn1, conv2, bn2 and, in a bottleneck, conv3 and bn3. The first 3x3 convolution takes the stride."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool, device: DeviceLike) -> None:
        super().__init__()
        self.outputs = width * BOTTLENECK_EXPANSION if bottleneck else width
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.depth = len(shapes)
        for number, shape in enumerate(shapes, 1):
            for name, layer in zip(("conv", "bn"), _normalized_convolution(*shape, device), strict=True):
                self.add_module(f"{name}{number}", layer)
        reshapes = stride > 1 or inputs != self.outputs
        shortcut = _normalized_convolution(inputs, self.outputs, 1, stride, device) if reshapes else ()
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, input: Tensor) -> Tensor:
        x = input
        for number in range(1, self.depth + 1):
            x = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(x))
            x = functional.relu(x + self.downsample(input) if number == self.depth else x)
        return x


def _normalized_convolution(
    inputs: int, outputs: int, size: int, stride: int, device: DeviceLike
) -> tuple[nn.Module, nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False, device=device)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution, nn.BatchNorm2d(outputs, device=device)


class ResNet(nn.Module):
    """`layers` counts the blocks of each stage. The state-dict keys are timm's and torchvision's."""

    def __init__(
        self,
        layers: Sequence[int] = (2, 2, 2, 2),
        *,
        bottleneck: bool = False,
        num_classes: int = 1000,
        device: DeviceLike = None,
    ) -> None:
        super().__init__()
        if not layers or min(layers) < 1:
            raise ValueError(f"each stage needs at least one block, but layers is {tuple(layers)}")
        self._preprocessing = Preprocessing()
        self._stages = len(layers)
        self.conv1, self.bn1 = _normalized_convolution(COLOURS, STEM_CHANNELS, 7, 2, device)
        channels = STEM_CHANNELS
        for stage, count in enumerate(layers):
            blocks = nn.Sequential()
            for number in range(count):
                stride = 2 if stage and not number else 1
                blocks.append(block := _Block(channels, STEM_CHANNELS << stage, stride, bottleneck, device))
                channels = block.outputs
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(channels, num_classes, device=device)

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str], *, device: DeviceLike = None, dtype: DType = float32
    ) -> ResNet:
        """`name` is a folder or a model on the Hugging Face hub. It comes in evaluation mode."""
        dtype = as_dtype(dtype)
        source = ModelSource(name)
        settings = Settings.read(source.require("config.json"))
        layers, bottleneck = ARCHITECTURES[settings.choice("architecture", None, ARCHITECTURES)]
        settings.choice("global_pool", "avg", ["avg"])
        settings.get("model_args", {}, lambda arguments: not arguments, "empty")
        classes, preprocessing = (
            settings.size("num_classes", 1000),
            Preprocessing.read(settings.section("pretrained_cfg")),
        )
        weights = Weights(source)
        weights.read("fc.bias", (classes,))  # refuses a false count before anything of that size is made
        model = cls(layers, bottleneck=bottleneck, num_classes=classes, device=device)
        model._preprocessing = preprocessing
        for key, tensor in model.to(dtype=dtype).state_dict(keep_vars=True).items():
            if tensor.dtype.is_float:  # the rest only counts the batches of its training
                loaded = weights.load(key, tensor.shape, dtype, members(tensor.device)[0])
                overwrite(tensor, loaded.to_device(tensor.device))
        return model.eval()

    def preprocess(self, image: Array | Tensor) -> Tensor:
        """From [height, width, 3] bytes of RGB to the [3, side, side] input that the model's config.json states."""
        plan, weight = self._preprocessing, self.fc.weight
        pixels = asarray(image, device=weight.device)
        if pixels.dtype is not uint8:
            raise TypeError(f"an image must hold uint8, not {pixels.dtype}")
        sides = pixels.shape[:2]
        if pixels.shape[2:] != (COLOURS,) or not 0 < max(sides) <= MAX_ASPECT_RATIO * min(sides):
            raise ValueError(
                f"an image has shape [height, width, {COLOURS}], with sides within a factor of {MAX_ASPECT_RATIO}, "
                f"not {pixels.shape}"
            )
        short = math.floor(plan.side / plan.crop_share)
        sizes = [short * side // min(sides) for side in sides]
        x = astype(permute_dims(pixels, (2, 0, 1))[None], float32)
        x = functional.interpolate(x, sizes, mode=plan.interpolation, antialias=True)
        top, left = (round((size - plan.side) / 2) for size in sizes)
        x = clip(x[0, :, top : top + plan.side, left : left + plan.side] / WHITE, 0, 1)
        centre, spread = (
            reshape(asarray(v, dtype=float32, device=x.device), (-1, 1, 1)) for v in (plan.mean, plan.std)
        )
        return astype((x - centre) / spread, weight.dtype)

    def forward(self, input: Tensor) -> Tensor:
        """From [batch, 3, height, width] to logits."""
        if len(shape_of(input)) != 4:
            raise ValueError(f"expected [batch, {COLOURS}, height, width], not shape {input.shape}")
        x = functional.max_pool2d(functional.relu(self.bn1(self.conv1(input))), 3, stride=2, padding=1)
        for stage in range(self._stages):
            x = getattr(self, f"layer{stage + 1}")(x)
        logits: Tensor = self.fc(mean(x, axis=(2, 3)))
        return logits
