"""Convolutions, pools and resizes in TOSA, on [batch, height, width, channels]."""

import math
from collections.abc import Sequence

import numpy as np
from iree.compiler import ir

from ...core.graph import Shape
from ..espresso.emit import pointwise
from ..espresso.read.axes import H, W
from .ops import Operand, Ops, integers, replaced, shape_of
from .views import View

Padding = Sequence[tuple[int, int]]
# Beyond this, one f32 sum over a whole image loses too many digits.
_MAX_GLOBAL_WINDOW = 1024
# TOSA's limits on RESIZE.
_MAX_NUMERATOR, _MAX_RESIZED = 1 << 11, 16383


def _f32_sums() -> ir.Attribute:
    return ir.TypeAttr.get(ir.F32Type.get())


def _fitted(
    ops: Ops, images: Operand, padding: Padding, spans: Sequence[int], stride: Shape, size: Sequence[int]
) -> tuple[Operand, ir.Attribute]:
    """TOSA wants the last window to end with the padding, and has no negative padding."""
    needed = [
        (before, (count - 1) * step + span - before - own)
        for (before, _), span, step, count, own in zip(padding, spans, stride, size, shape_of(images)[1:])
    ]
    cropped = ops.pad(
        images, {axis: (min(before, 0), min(after, 0)) for axis, (before, after) in enumerate(needed, 1)}
    )
    return cropped, integers([max(width, 0) for pair in needed for width in pair])


def _spans(weights: np.ndarray, dilation: Shape) -> list[int]:
    return [(taps - 1) * step + 1 for taps, step in zip(weights.shape[2:], dilation)]


def _convolved(
    ops: Ops,
    images: Operand,
    weights: np.ndarray,
    bias: np.ndarray | None,
    stride: Shape,
    dilation: Shape,
    padding: Padding,
) -> Operand:
    """Weights are [outputs, inputs of a group, height, width]."""
    batch, *extent, inputs = shape_of(images)
    outputs, groups, spans = len(weights), inputs // weights.shape[1], _spans(weights, dilation)
    size = [
        (own + sum(pads) - span) // step + 1 for own, pads, span, step in zip(extent, padding, spans, stride)
    ]
    if any(
        before >= (count - 1) * step + span or -before >= own
        for (before, _), count, step, span, own in zip(padding, size, stride, spans, extent)
    ):
        # No window meets the data, and cropping it away would leave an empty tensor.
        images, padding = ops.pad(images, dict(enumerate(padding, 1))), [(0, 0)] * 2
    images, pad = _fitted(ops, images, padding, spans, stride, size)
    biases, zero = np.zeros(outputs, np.float32) if bias is None else bias, ops.zero_point()
    attributes = {
        "pad": pad,
        "stride": integers(stride),
        "dilation": integers(dilation),
        "acc_type": _f32_sums(),
    }
    if groups == inputs > 1:
        taps = weights.reshape(inputs, -1, *weights.shape[2:]).transpose(2, 3, 0, 1)
        return ops.op(
            "depthwise_conv2d", [images, taps, biases, zero, zero], (batch, *size, outputs), **attributes
        )
    parts = []
    for index, (taps, offsets) in enumerate(zip(np.split(weights, groups), np.split(biases, groups))):
        group = ops.slice(images, 3, index * weights.shape[1], weights.shape[1])
        operands = [group, taps.transpose(0, 2, 3, 1), offsets, zero, zero]
        parts.append(ops.op("conv2d", operands, (batch, *size, len(taps)), **attributes))
    return ops.concat(parts, 3)


def convolution(
    ops: Ops,
    x: View,
    *,
    weights: np.ndarray,
    bias: np.ndarray | None,
    groups: int,
    stride: Shape,
    dilation: Shape,
    padding: Padding,
    activation: str | None,
) -> View:
    result = _convolved(ops, x.images(ops), weights, bias, stride, dilation, padding)
    return x.with_images(pointwise.activate(ops, result, activation))


def deconvolution(
    ops: Ops,
    x: View,
    *,
    weights: np.ndarray,
    bias: np.ndarray | None,
    groups: int,
    stride: Shape,
    dilation: Shape,
    start: Shape,
    size: Shape,
    activation: str | None,
) -> View:
    images, spans, kernel = x.images(ops), _spans(weights, dilation), weights.shape[2:]
    margins = [
        (-first, first + count - (own - 1) * step - span)
        for first, count, own, step, span in zip(start, size, x.dims[H:], stride, spans)
    ]
    if groups == 1 and spans == list(kernel) and all(min(pair) > -span for pair, span in zip(margins, spans)):
        channels, zero = weights.shape[1], ops.zero_point()
        result = ops.op(
            "transpose_conv2d",
            [images, weights.transpose(1, 2, 3, 0), np.zeros(channels) if bias is None else bias, zero, zero],
            (shape_of(images)[0], *size, channels),
            out_pad=integers([width for pair in margins for width in pair]),
            stride=integers(stride),
            acc_type=_f32_sums(),
        )
    else:
        # TOSA's op has neither groups nor dilation: convolve the spread-out input with the mirrored kernel.
        by_group = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
        mirrored = by_group.reshape(-1, *by_group.shape[2:])[..., ::-1, ::-1]
        padding = [
            (span - 1 + before, span + after - step)
            for (before, after), span, step in zip(margins, spans, stride)
        ]
        result = _convolved(ops, _spread(ops, images, stride), mirrored, bias, (1, 1), dilation, padding)
    return x.with_images(pointwise.activate(ops, result, activation))


def _spread(ops: Ops, images: Operand, stride: Shape) -> Operand:
    """Each pixel at the top left of a block of zeros."""
    batch, height, width, channels = shape_of(images)
    blocks = ops.reshape(images, (batch * height, 1, width, 1, channels))
    blocks = ops.pad(blocks, {1: (0, stride[0] - 1), 3: (0, stride[1] - 1)})
    return ops.reshape(blocks, (batch, height * stride[0], width * stride[1], channels))


def pool(
    ops: Ops,
    x: View,
    *,
    function: str,
    kernel: Shape,
    stride: Shape,
    padding: Padding,
    size: Shape,
    counts_padding: bool,
) -> View:
    is_padded = any(map(any, padding))
    if kernel == x.dims[H:] and not is_padded and math.prod(kernel) > _MAX_GLOBAL_WINDOW:
        return pointwise.reduce(ops, x, function="max" if function == "max" else "mean", axes=(H, W))
    images = x.images(ops)
    if function == "average" and counts_padding and is_padded:
        images, padding = ops.pad(images, dict(enumerate(padding, 1))), [(0, 0)] * 2
    images, pad = _fitted(ops, images, padding, kernel, stride, size)
    batch, *_, channels = shape_of(images)
    shape, window = (
        (batch, *size, channels),
        {"kernel": integers(kernel), "stride": integers(stride), "pad": pad},
    )
    if function == "max":
        return x.with_images(ops.op("max_pool2d", [images], shape, **window))
    zero = ops.zero_point()
    return x.with_images(ops.op("avg_pool2d", [images, zero, zero], shape, acc_type=_f32_sums(), **window))


def resize(ops: Ops, x: View, *, grid: str, size: Shape) -> View:
    if size == x.dims[H:]:
        return x
    images = x.images(ops)
    samplings = [_sampling(grid, old, new) for old, new in zip(x.dims[H:], size)]
    is_within_limits = all(
        min(old, new) > 1
        and max(old, new) <= _MAX_RESIZED
        and numerator <= _MAX_NUMERATOR
        and step < 16 * numerator
        for old, new, (numerator, step, _) in zip(x.dims[H:], size, samplings)
    )
    if not is_within_limits:
        for axis, (new, sampling) in enumerate(zip(size, samplings), 1):
            images = _resampled(ops, images, axis, new, sampling, grid == "nearest")
        return x.with_images(images)
    scale = [term for numerator, step, _ in samplings for term in (numerator, step)]
    offsets = [offset for *_, offset in samplings]
    borders = [
        (new - 1) * step + offset - (old - 1) * n
        for old, new, (n, step, offset) in zip(x.dims[H:], size, samplings)
    ]
    mode = ir.Attribute.parse(f"#tosa.resize_mode<{'NEAREST_NEIGHBOR' if grid == 'nearest' else 'BILINEAR'}>")
    batch, *_, channels = shape_of(images)
    operands = [images, *map(ops.sizes, (scale, offsets, borders))]
    return x.with_images(ops.op("resize", operands, (batch, *size, channels), mode=mode))


def _sampling(grid: str, old: int, new: int) -> tuple[int, int, int]:
    """(numerator, step, offset): output pixel i lies at (i * step + offset) / numerator in the input."""
    terms = {"corners": (max(new - 1, 1), old - 1, 0), "origin": (new, old, 0)}.get(
        grid, (2 * new, 2 * old, old - new)
    )
    divisor = math.gcd(*terms)
    return terms[0] // divisor, terms[1] // divisor, terms[2] // divisor


def _resampled(ops: Ops, images: Operand, axis: int, new: int, sampling: Shape, is_nearest: bool) -> Operand:
    shape, (numerator, step, offset) = shape_of(images), sampling
    if shape[axis] in (1, new):
        return ops.broadcast(images, replaced(shape, axis, new))
    position = ((np.arange(new) * step + offset) / numerator).clip(0, shape[axis] - 1)
    if is_nearest:
        return ops.take(images, position.round().astype(np.int32), axis)
    low, high = (
        ops.take(images, pixels.astype(np.int32), axis) for pixels in (np.floor(position), np.ceil(position))
    )
    fraction = (position % 1).reshape(replaced((1,) * len(shape), axis, new))
    return ops.add(ops.multiply(low, 1 - fraction), ops.multiply(high, fraction))
