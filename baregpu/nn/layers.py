"""Layers with weights: linear, embedding and convolution."""

from __future__ import annotations

import math
from typing import ClassVar

from baregpu.core.dtypes import DType
from baregpu.nn import functional, init
from baregpu.nn.arguments import Sizes, check_choice, per_axis
from baregpu.nn.functional.basic import PADDING_MODES, padding_row
from baregpu.nn.functional.convolution import convolve, convolve_transposed, padding_widths, transposed_sizes
from baregpu.nn.module import Module
from baregpu.nn.parameter import Parameter, blank, overwrite
from baregpu.tensor.creation import DeviceLike, arange
from baregpu.tensor.elementwise import where
from baregpu.tensor.tensor import Tensor, shape_of


class _Affine(Module):
    def __init__(
        self, shape: tuple[int, ...], outputs: int, bias: bool, device: DeviceLike, dtype: DType | None
    ) -> None:
        super().__init__()
        self.weight = blank(shape, device, dtype)
        self.register_parameter("bias", blank((outputs,), device, dtype) if bias else None)
        self.bias: Parameter | None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fan_in = math.prod(self.weight.shape[1:])
        bound = fan_in**-0.5 if fan_in else 0.0
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)


class Linear(_Affine):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        super().__init__((out_features, in_features), out_features, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Embedding(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        self.weight = blank((num_embeddings, embedding_dim), device, dtype)
        self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None) -> Embedding:
        if len(shape_of(embeddings)) != 2:
            raise ValueError(f"embeddings have two axes, not shape {embeddings.shape}")
        layer = cls(embeddings.shape[0], embeddings.shape[1], padding_idx, device=embeddings.device)
        layer.weight = Parameter(embeddings, requires_grad=not freeze)
        return layer

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            rows = arange(self.num_embeddings, device=self.weight.device)[:, None]
            overwrite(self.weight, where(rows == self.padding_idx, 0.0, self.weight))

    def forward(self, input: Tensor) -> Tensor:
        return functional.embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"


class PReLU(Module):
    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: DeviceLike = None, dtype: DType | None = None
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = blank((num_parameters,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return functional.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"


class _Conv(_Affine):
    _count: ClassVar[int]
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        check_choice("padding_mode", padding_mode, ["zeros"] if self.transposed else ["zeros", *PADDING_MODES[1:]])
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"groups ({groups}) must divide both {in_channels} and {out_channels} channels")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis("kernel_size", kernel_size, self._count)
        self.stride = per_axis("stride", stride, self._count)
        self.dilation = per_axis("dilation", dilation, self._count)
        before, _ = padding_widths(padding, self.kernel_size, self.stride, self.dilation)
        self.padding = padding if isinstance(padding, str) else before
        self.padding_mode = padding_mode
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        super().__init__((first, second // groups, *self.kernel_size), out_channels, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            pairs = list(zip(*padding_widths(padding, self.kernel_size, self.stride, self.dilation), strict=True))
            input = functional.pad(input, [width for pair in reversed(pairs) for width in pair], self.padding_mode)
            padding = "valid"
        return convolve(self._count, input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._count, (1,) * self._count
        usual = {"padding": zeros, "dilation": ones, "output_padding": zeros, "groups": 1}
        parts = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"]
        parts += [f"{name}={value}" for name in usual if (value := getattr(self, name, usual[name])) != usual[name]]
        parts += ["bias=False"] if self.bias is None else []
        return ", ".join(parts + ([] if self.padding_mode == "zeros" else [f"padding_mode={self.padding_mode}"]))


class _ConvTranspose(_Conv):
    transposed = True
    padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.output_padding = per_axis("output_padding", output_padding, self._count, least=0)
        padding = per_axis("padding", padding, self._count, least=0)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )

    def forward(self, input: Tensor, output_size: tuple[int, ...] | None = None) -> Tensor:
        count, extra = self._count, self.output_padding
        if output_size is not None:
            wanted = per_axis("output_size", output_size[-count:], count)
            least = transposed_sizes(input.shape[-count:], self.kernel_size, self.stride, self.padding, self.dilation)
            extra = tuple(size - smallest for size, smallest in zip(wanted, least, strict=True))
            if not all(0 <= more < stride for more, stride in zip(extra, self.stride, strict=True)):
                raise ValueError(f"output_size {wanted} is not within a stride {self.stride} above {least}")
        return convolve_transposed(
            count, input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )


class Conv1d(_Conv):
    _count = 1


class Conv2d(_Conv):
    _count = 2


class Conv3d(_Conv):
    _count = 3


class ConvTranspose1d(_ConvTranspose):
    _count = 1


class ConvTranspose2d(_ConvTranspose):
    _count = 2


class ConvTranspose3d(_ConvTranspose):
    _count = 3
