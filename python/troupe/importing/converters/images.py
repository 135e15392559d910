"""Converts convolution, pooling and interpolation."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from troupe.importing.converters.elementwise import Converters
from troupe.importing.converters.layers import by_channel
from troupe.importing.converters.shapes import pad_axis
from troupe.importing.evaluation import untraced
from troupe.importing.graph import Type, Value
from troupe.importing.writer import Writer

aten = torch.ops.aten
Sides = Sequence[int]
LONGEST_SIDE = 1024  # That is resampled by a matrix.


def each_axis(values: Sides | int, axes: int, default: Sides = ()) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values or default)
    return (listed * axes)[:axes]


def _convolution(
    writer: Writer, result: Type, x: Value, weight: Value, bias: Value | None, *rest: Any
) -> Any:
    stride, padding, dilation, transposed, output_padding, groups = rest
    axes = len(weight.shape) - 2
    if axes > 2:
        return NotImplemented

    def as_image(tensor: Type) -> tuple[Any, ...]:
        """A line is an image of one row."""
        return (*tensor.shape[:2], *[1] * (2 - axes), *tensor.shape[2:])

    def pair(values: Sides, of_one_row: int) -> list[int]:
        return [of_one_row] * (2 - axes) + each_axis(values, axes)

    fields = {"stride": pair(stride, 1), "padding": pair(padding, 0), "dilation": pair(dilation, 1)}
    if transposed:
        fields["output_padding"] = pair(output_padding, 0)
    inputs = [writer.reshape(each, as_image(each)) for each in (x, weight)]
    kind = "conv_transpose2d" if transposed else "conv2d"
    y = writer.op(kind, inputs, as_image(result), **fields, groups=groups)
    return by_channel(writer, "add", writer.reshape(y, result.shape), bias)


def _pool(
    kind: str, writer: Writer, result: Type, x: Value, kernel: Sides, stride: Sides, padding: Sides
) -> Value:
    images = writer.with_axes(x, 4)
    shape = (*images.shape[:2], *result.shape[-2:])
    y = writer.op(kind, [images], shape, kernel=kernel, stride=stride, padding=padding)
    return writer.reshape(y, result.shape)


def _max_pool(
    writer: Writer,
    result: Type,
    x: Value,
    kernel: Sides,
    stride: Sides = (),
    padding: Sides = (0,),
    dilation: Sides = (1,),
    ceil_mode: bool = False,
) -> Any:
    if any(gap != 1 for gap in dilation):
        return NotImplemented
    kernel, stride, padding = (
        each_axis(kernel, 2),
        each_axis(stride, 2, kernel),
        each_axis(padding, 2),
    )
    for axis in (-2, -1) if ceil_mode else ():
        reach = (result.shape[axis] - 1) * stride[axis] + kernel[axis] - 2 * padding[axis]
        x = pad_axis(writer, x, axis, 0, max(0, writer.fixed(reach - x.shape[axis])), -math.inf)
    return _pool("max_pool2d", writer, result, x, kernel, stride, padding)


def _separably(
    writer: Writer, result: Type, x: Value, axes: int, along: Callable[[torch.Tensor, int], Any]
) -> Any:
    """An op that is linear along each of the last axes, as a product with a matrix for each.

    `along(identity, axis)` runs PyTorch's own op on a batch of lines, which gives its weights.
    """
    sizes = [writer.fixed(size) for size in x.shape[-axes:] + result.shape[-axes:]]
    if max(sizes) > LONGEST_SIDE or x.dtype != "F32":
        return NotImplemented
    for axis in range(axes):
        old, new, place = sizes[axis], sizes[axes + axis], len(x.shape) - axes + axis
        with untraced():
            lines = torch.eye(old).reshape(1, old, *[1] * (axes - 1), old)
            weights = along(lines, axis).reshape(old, new)
            times = new // old
            repeats = torch.equal(weights, torch.eye(old).repeat_interleave(times, 1))
            matrix = None if repeats else writer.literal(weights)
        if matrix:
            x = writer.swap(writer.matmul(writer.swap(x, place, -1), matrix), place, -1)
        else:
            spread = writer.reshape(x, (*x.shape[: place + 1], 1, *x.shape[place + 1 :]))
            spread = writer.expand(spread, spread.with_size(place + 1, times))
            x = writer.reshape(spread, x.with_size(place, new))
    return x


def _average_pool(
    axes: int,
    writer: Writer,
    result: Type,
    x: Value,
    kernel: Sides,
    stride: Sides = (),
    padding: Sides = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    window = each_axis(kernel, axes), each_axis(stride, axes, kernel), each_axis(padding, axes)
    if axes == 2 and not ceil_mode and not divisor and (counts_padding or not any(padding)):
        return _pool("avg_pool2d", writer, result, x, *window)

    def along(lines: torch.Tensor, axis: int) -> torch.Tensor:
        size, step, pad = (each[axis] for each in window)
        part = divisor and (divisor if axis == 0 else 1)
        rows = lines.flatten(0, -2)[:, None]
        return aten.avg_pool2d(
            rows, [1, size], [1, step], [0, pad], ceil_mode, counts_padding, part
        )

    return _separably(writer, result, x, axes, along)


def _adaptive_average(writer: Writer, result: Type, x: Value, sizes: Sides) -> Any:
    axes = len(sizes)
    if all(size == 1 for size in sizes):
        return writer.reduce("mean", x, range(-axes, 0))
    wholes = [writer.fixed(size) for size in x.shape[-axes:]]
    if axes == 2 and not any(whole % size for whole, size in zip(wholes, sizes, strict=True)):
        kernel = [whole // size for whole, size in zip(wholes, sizes, strict=True)]
        return _pool("avg_pool2d", writer, result, x, kernel, kernel, [0, 0])

    def along(lines: torch.Tensor, axis: int) -> torch.Tensor:
        return aten.adaptive_avg_pool1d(lines.flatten(0, -2), [writer.fixed(sizes[axis])])

    return _separably(writer, result, x, axes, along)


def _upsample(name: str, writer: Writer, result: Type, x: Value, _: Any, *rest: Any) -> Any:
    axes = len(x.shape) - 2
    corners = [each for each in rest if isinstance(each, bool)]
    scales = list(rest[len(corners) :])
    if scales and isinstance(scales[0], list):
        scales = scales[0]
    scales += [None] * (axes - len(scales))

    def along(lines: torch.Tensor, axis: int) -> torch.Tensor:
        size = [*[1] * (axes - 1), writer.fixed(result.shape[2 + axis])]
        return getattr(aten, name).default(
            lines, size, *corners, *[None] * (axes - 1), scales[axis]
        )

    return _separably(writer, result, x, axes, along)


UPSAMPLES = (
    *(f"upsample_{name}" for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(
        f"{name}{axes}d"
        for name in ("upsample_nearest", "_upsample_nearest_exact")
        for axes in "123"
    ),
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
)
CONVERTERS: Converters = {
    "convolution": _convolution,
    "max_pool2d": _max_pool,
    **{f"avg_pool{axes}d": partial(_average_pool, axes) for axes in (2, 3)},
    **{f"{hidden}adaptive_avg_pool{n}d": _adaptive_average for hidden in ("", "_") for n in "123"},
    **{name: partial(_upsample, name) for name in UPSAMPLES},
}
