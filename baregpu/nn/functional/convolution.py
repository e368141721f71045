"""Convolution in one to three dimensions, and its transpose."""

from baregpu.nn.arguments import (
    Sizes,
    check_choice,
    check_shape,
    check_spatial,
    finished,
    for_each_rank,
    per_axis,
    widened,
)
from baregpu.nn.functional.correlation import Geometry, correlate, spread, weight_gradient
from baregpu.nn.windows import Ints, Windows
from baregpu.tensor.creation import astype
from baregpu.tensor.gradients.custom import custom_gradient
from baregpu.tensor.gradients.mode import no_grad
from baregpu.tensor.manipulation import reshape
from baregpu.tensor.tensor import Tensor, shape_of


def _convolution(x: Tensor, weight: Tensor, geometry: Geometry, transposed: bool) -> Tensor:
    """With gradients of its own, since those of the decomposition would store every window."""

    def gradients(gradient: Tensor, _result: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        image, values = (gradient, x) if transposed else (x, gradient)
        return _convolution(gradient, weight, geometry, not transposed), weight_gradient(image, values, geometry)

    with no_grad():
        result = (spread if transposed else correlate)(x, weight, geometry)
    return custom_gradient(result, (x, weight), gradients)


def padding_widths(padding: Sizes | str, kernel: Ints, strides: Ints, dilations: Ints) -> tuple[Ints, Ints]:
    """Before and after each axis."""
    if not isinstance(padding, str):
        widths = per_axis("padding", padding, len(kernel), least=0)
        return widths, widths
    check_choice("padding", padding, ("same", "valid"))
    if padding == "same" and max(strides) > 1:
        raise ValueError(f"padding='same' needs a stride of 1, not {strides}")
    totals = [(size - 1) * gap if padding == "same" else 0 for size, gap in zip(kernel, dilations, strict=True)]
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)


def _check(count: int, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool) -> None:
    check_spatial(input, count)
    per_axis("groups", groups, 1)
    if len(shape_of(weight)) != count + 2 or 0 in weight.shape:
        raise ValueError(f"the weight needs {count + 2} axes, none of them empty, not shape {weight.shape}")
    sides = weight.shape[0], weight.shape[1] * groups
    inputs, outputs = sides if transposed else sides[::-1]
    if weight.shape[0] % groups or input.shape[-count - 1] != inputs:
        raise ValueError(
            f"an input of shape {input.shape} does not fit a weight of {weight.shape} with groups={groups}"
        )
    check_shape("bias", bias, (outputs,), input)


def _apply(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, transposed: bool) -> Tensor:
    x, batched = widened(input), input.ndim == weight.ndim
    result = _convolution(x if batched else x[None], astype(weight, x.dtype, copy=False), geometry, transposed)
    if bias is not None:
        result = result + reshape(bias, (-1, *[1] * len(geometry.image)))
    return finished(input, result if batched else result[0])


def convolve(
    count: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    _check(count, input, weight, bias, groups, transposed=False)
    kernel, strides, dilations = (
        weight.shape[2:],
        per_axis("stride", stride, count),
        per_axis("dilation", dilation, count),
    )
    before, after = padding_widths(padding, kernel, strides, dilations)
    windows = Windows.fitted(input.shape, kernel, strides, dilations, before, after)
    return _apply(input, weight, bias, Geometry(windows, groups, input.shape[-count:]), transposed=False)


def transposed_sizes(counts: Ints, kernel: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> Ints:
    """Without output padding."""
    return tuple(
        (count - 1) * stride + (size - 1) * dilation + 1 - 2 * padding
        for count, size, stride, padding, dilation in zip(counts, kernel, strides, paddings, dilations, strict=True)
    )


def convolve_transposed(
    count: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    _check(count, input, weight, bias, groups, transposed=True)
    kernel, strides, dilations = (
        weight.shape[2:],
        per_axis("stride", stride, count),
        per_axis("dilation", dilation, count),
    )
    before, extra = per_axis("padding", padding, count, 0), per_axis("output_padding", output_padding, count, 0)
    if any(more >= max(steps) for more, *steps in zip(extra, strides, dilations, strict=True)):
        raise ValueError(f"output_padding {extra} must be less than the stride {strides} or the dilation {dilations}")
    counts = input.shape[-count:]
    image = tuple(map(sum, zip(transposed_sizes(counts, kernel, strides, before, dilations), extra, strict=True)))
    if min(image) < 1:
        raise ValueError(f"padding {before} leaves no output for an input of {input.shape} and a kernel of {kernel}")
    geometry = Geometry(Windows(kernel, strides, dilations, before, counts), groups, image)
    return _apply(input, weight, bias, geometry, transposed=True)


conv1d, conv2d, conv3d = for_each_rank("conv{}d", convolve)
conv_transpose1d, conv_transpose2d, conv_transpose3d = for_each_rank("conv_transpose{}d", convolve_transposed)
