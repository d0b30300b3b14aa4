"""Convolutions, pools and RESIZE. A convolution's tap is one array operation, and padding is never stored."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ...core.graph import DType
from .numbers import Array, Operators, Types, larger, less_zero_point, require_fit
from .quantised import scaled

Ints = Sequence[int]
Box = tuple[slice, ...]


def _taps(
    image: Ints, grid: Ints, kernel: Ints, pad: Ints, stride: Ints, dilation: Ints
) -> Iterator[tuple[tuple[int, ...], Box, Box]]:
    """For each tap: its position, the image elements that it meets, and the grid points that meet them.

    Grid point `g` meets image element `g * stride - pad + tap * dilation`.
    """
    axes = []
    for size, points, taps, before, step, gap in zip(
        image[1:-1], grid[1:-1], kernel, pad[::2], stride, dilation
    ):
        axis = []
        for tap in range(
            max((before - (points - 1) * step) // gap, 0), min(taps, (size + before) // gap + 1)
        ):
            start = tap * gap - before
            first, last = max(-(start // step), 0), min((size - 1 - start) // step, points - 1)
            if first <= last:
                met = slice(first * step + start, last * step + start + 1, step)
                axis.append((tap, met, slice(first, last + 1)))
        axes.append(axis)
    for choice in itertools.product(*axes):
        position, elements, meeting = zip(*choice)
        yield position, (slice(None), *elements), (slice(None), *meeting)


def _factors(x: Array, weight: Array, input_zp: Array, weight_zp: Array, types: Types) -> tuple[Array, Array]:
    """In float64, which is exact for these integers and lets BLAS do the sums."""
    # The importer has checked a constant zero point of i4 weights, which look like i8 here.
    weight_type = types.source if types.source.is_float else DType.INT8
    x, weight = less_zero_point(x, input_zp, types.source), less_zero_point(weight, weight_zp, weight_type)
    return x.astype(np.float64, copy=False), weight.astype(np.float64, copy=False)


def _with_bias(total: Array, bias: Array, types: Types) -> Array:
    dtype = types.result.dtype
    if dtype.is_float:
        return total + bias
    return require_fit(
        require_fit(total.astype(np.int64), dtype, "a sum") + bias, dtype, "a sum with its bias"
    )


def _mixed(pixels: Array, matrix: Array) -> Array:
    return (pixels.reshape(-1, pixels.shape[-1]) @ matrix.T).reshape(*pixels.shape[:-1], -1)


def conv(
    x: Array,
    weight: Array,
    bias: Array,
    *zero_points: Array,
    types: Types,
    pad: Ints,
    stride: Ints,
    dilation: Ints,
    acc_type: DType,
    local_bound: bool,
) -> Array:
    x, weight = _factors(x, weight, zero_points[0], zero_points[1], types)
    total = np.zeros(types.result.shape)
    for tap, source, target in _taps(x.shape, total.shape, weight.shape[1:-1], pad, stride, dilation):
        total[target] += _mixed(x[source], weight[:, *tap])
    return _with_bias(total, bias, types)


def depthwise_conv2d(
    x: Array,
    weight: Array,
    bias: Array,
    *zero_points: Array,
    types: Types,
    pad: Ints,
    stride: Ints,
    dilation: Ints,
    acc_type: DType,
    local_bound: bool,
) -> Array:
    x, weight = _factors(x, weight, zero_points[0], zero_points[1], types)
    total = np.zeros(types.result.shape)
    by_channel = total.reshape(*total.shape[:3], *weight.shape[2:])
    for tap, source, target in _taps(x.shape, total.shape, weight.shape[:2], pad, stride, dilation):
        by_channel[target] += x[source][..., None] * weight[tap]
    return _with_bias(total, bias, types)


def transpose_conv2d(
    x: Array,
    weight: Array,
    bias: Array,
    *zero_points: Array,
    types: Types,
    out_pad: Ints,
    stride: Ints,
    acc_type: DType,
    local_bound: bool,
) -> Array:
    x, weight = _factors(x, weight, zero_points[0], zero_points[1], types)
    total = np.zeros(types.result.shape)
    cropped = [-amount for amount in out_pad]
    for tap, target, source in _taps(total.shape, x.shape, weight.shape[1:3], cropped, stride, (1, 1)):
        total[target] += _mixed(x[source], weight[:, *tap])
    return _with_bias(total, bias, types)


def _pooled(combine: np.ufunc, x: Array, shape: Ints, kernel: Ints, stride: Ints, pad: Ints) -> Array:
    """One axis at a time. Every window meets the image, since padding is narrower than the kernel."""
    for axis, taps, step, before in zip((1, 2), kernel, stride, pad[::2]):
        starts = np.arange(shape[axis]) * step - before
        first, last = np.maximum(starts, 0), np.minimum(starts + taps, x.shape[axis]) - 1
        lines = np.moveaxis(x, axis, 0)
        if len(starts) < taps:
            result = np.stack([combine.reduce(lines[a : b + 1]) for a, b in zip(first, last)])
        else:
            result = lines[first]
            for tap in range(1, taps):
                inside = first + tap <= last
                result[inside] = combine(result[inside], lines[first[inside] + tap])
        x = np.moveaxis(result, 0, axis)
    return x


def max_pool2d(x: Array, *, types: Types, kernel: Ints, stride: Ints, pad: Ints, nan_mode: str) -> Array:
    return _pooled(larger(nan_mode), x, types.result.shape, kernel, stride, pad)


def avg_pool2d(
    x: Array,
    input_zp: Array,
    output_zp: Array,
    *,
    types: Types,
    kernel: Ints,
    stride: Ints,
    pad: Ints,
    acc_type: DType,
) -> Array:
    dtype = types.source
    x = less_zero_point(x, input_zp, dtype)
    total, count = (
        _pooled(np.add, terms, types.result.shape, kernel, stride, pad)
        for terms in (x, np.ones((1, *x.shape[1:3], 1), np.int64))
    )
    if dtype.is_float:
        return less_zero_point(total / count, output_zp, dtype)
    bits = np.frexp(count - 1)[1].astype(np.int64)
    mean = scaled(require_fit(total, acc_type, "a sum"), (((1 << 30) + 1) << bits) // count, 30 + bits, True)
    return less_zero_point(mean, -output_zp, dtype).clip(*dtype.range)


def resize(x: Array, scale: Array, offset: Array, border: Array, *, types: Types, mode: str) -> Array:
    for axis in (1, 2):
        n, d = scale[2 * axis - 2 : 2 * axis]
        whole, remainder = np.divmod(np.arange(types.result.shape[axis]) * d + offset[axis - 1], n)
        if mode == "NEAREST":
            x = x.take(whole + (2 * remainder >= n), axis, mode="clip")
        else:
            # Integer results stay scaled by n.
            unit, share = (1, remainder / n) if types.source.is_float else (n, remainder)
            share = share.reshape(-1, *(1,) * (3 - axis))
            x = (
                x.take(whole, axis, mode="clip") * (unit - share)
                + x.take(whole + 1, axis, mode="clip") * share
            )
    return x


OPERATORS: Operators = {
    "AVG_POOL2D": avg_pool2d,
    "CONV2D": conv,
    "CONV3D": conv,
    "DEPTHWISE_CONV2D": depthwise_conv2d,
    "MAX_POOL2D": max_pool2d,
    "RESIZE": resize,
    "TRANSPOSE_CONV2D": transpose_conv2d,
}
