"""Convolutions and MATMUL, described in the one form that the kernels compute."""

import math
from dataclasses import dataclass, replace

import numpy as np
from iree.compiler import ir

from ...core.graph import DType, TensorType
from ..cpu.epilogue.rescale import Bounds
from ..ir import tensors
from ..ir.constants import constant_value
from ..ir.control import ceil_div, strides_of
from ..ir.ops import Op, producer, type_of
from .fusion import KERNEL_DTYPES
from .windows import Axis, padding_is_wasteful, window_axes

_MOST_PHASES = 64


@dataclass(frozen=True)
class Source:
    """The activations in memory. A SLICE or PAD in front of the op changes only these numbers."""

    value: ir.Value
    # Of the batch, then of each spatial axis. Channels are contiguous.
    strides: tuple[int, ...]
    offset: int = 0


@dataclass(frozen=True)
class Spread:
    """One axis of a transposed convolution: position `j` in phase `p` is output `j*phases + p + first`."""

    phases: int
    first: int
    outputs: int
    taps: int


@dataclass(frozen=True)
class Contraction:
    op: Op
    source: Source
    zero_point: int
    batch: int
    window: tuple[Axis, ...]
    channels: int
    filters: int
    # Less their zero point; None where they come at run time.
    weights: np.ndarray | None
    bias: np.ndarray | None
    spread: tuple[Spread, ...] = ()

    @property
    def is_float(self) -> bool:
        return self.op.output.dtype.is_float

    @property
    def weight_sets(self) -> int:
        """A batched MATMUL has one for each batch, a transposed convolution one for each phase."""
        return self.batch if self.op.name == "tosa.matmul" else math.prod(axis.phases for axis in self.spread)

    def arrange(self, weights: np.ndarray, absent: int = 0) -> np.ndarray:
        """Anything shaped as the op's weights, as [sets, *taps, channels, filters]."""
        if self.op.name == "tosa.matmul":
            return weights[:, None]
        weights = np.moveaxis(weights, 0, -1)
        if not self.spread:
            return weights.reshape(1, *(axis.taps for axis in self.window), self.channels, self.filters)
        (rows, columns), (height, width) = self.spread, self.window
        missing = [
            (0, axis.taps * spread.phases - spread.taps) for axis, spread in zip(self.window, self.spread)
        ]
        padded = np.pad(weights, [*missing, (0, 0), (0, 0)], constant_values=absent)
        split = padded.reshape(height.taps, rows.phases, width.taps, columns.phases, *weights.shape[2:])
        return (
            split[::-1, :, ::-1]
            .transpose(1, 3, 0, 2, 4, 5)
            .reshape(-1, height.taps, width.taps, *weights.shape[2:])
        )

    def largest_sum(self) -> int:
        """A bound on the size of any partial sum of integer products."""
        op = self.op
        low, high = op.input.dtype.range
        terms = type_of(op.operands[1]).size // self.filters
        if self.weights is None:
            weight_total = terms * (1 << type_of(op.operands[1]).dtype.bits)
        elif op.name == "tosa.depthwise_conv2d":
            weight_total = int(np.abs(self.weights).sum((0, 1)).max())
        else:
            weight_total = int(
                np.abs(self.arrange(self.weights)).reshape(self.weight_sets, -1, self.filters).sum(1).max()
            )
        return weight_total * max(high - self.zero_point, self.zero_point - low)

    def bounds(self) -> Bounds | None:
        if self.is_float or self.bias is None:
            return None
        reach = self.largest_sum()
        return int(self.bias.min()) - reach, int(self.bias.max()) + reach


def describe(op: Op) -> Contraction | None:
    """None for what only the portable path takes: run-time zero points, bf16, fp8, and vast padding."""
    is_matmul = op.name == "tosa.matmul"
    zero_points = [0, 0] if op.input.dtype.is_float else [op.scalar(-2), op.scalar(-1)]
    weights, weight_type = op.constant(1), type_of(op.operands[1]).dtype
    if None in zero_points or not {op.input.dtype, op.output.dtype} <= KERNEL_DTYPES - {DType.INT64}:
        return None
    if weight_type not in KERNEL_DTYPES and (weights is None or weight_type is not DType.INT4):
        return None
    if weights is not None:
        weights = (
            weights.astype(np.float32) if weight_type.is_float else weights.astype(np.int32) - zero_points[1]
        )
    batch, *_, channels = op.input.shape
    filters = op.output.shape[-1]
    bias = np.zeros(1, op.output.dtype.numpy) if is_matmul else constant_value(op.operands[2])
    whole = Source(op.operands[0], tuple(strides_of(op.input.shape)[:-1]))
    rows = op.input.shape[1]
    window = (Axis(rows, rows),) if is_matmul else tuple(window_axes(op))
    found = Contraction(
        op, whole, zero_points[0], batch, window, channels, filters, weights, _for_each(bias, filters)
    )
    if op.name == "tosa.transpose_conv2d":
        return _in_phases(found)
    if padding_is_wasteful(window):
        return None
    return found if is_matmul else _through_producer(found)


def _for_each(bias: np.ndarray | None, filters: int) -> np.ndarray | None:
    return None if bias is None else np.broadcast_to(bias, filters)


def _through_producer(found: Contraction) -> Contraction:
    before = producer(found.source.value)
    if before is None or before.name not in ("tosa.slice", "tosa.pad"):
        return found
    if (before.input.shape[0], before.input.shape[-1]) != (found.batch, found.channels):
        return found
    source = Source(before.operands[0], tuple(strides_of(before.input.shape)[:-1]))
    if before.name == "tosa.slice":
        offset = sum(start * stride for start, stride in zip(before.sizes(1), source.strides))
        return replace(found, source=replace(source, offset=offset))
    if before.scalar(2) != found.zero_point:
        return found
    added = zip(found.window, before.input.shape[1:], before.sizes(1)[2::2])
    window = tuple(replace(axis, size=size, before=axis.before + extra) for axis, size, extra in added)
    return replace(found, source=source, window=window)


def _in_phases(found: Contraction) -> Contraction | None:
    """The outputs that lie a stride apart meet the same taps, so each such phase is a plain convolution."""
    if math.prod(axis.stride for axis in found.window) > _MOST_PHASES:
        return None
    window, spread = [], []
    for axis in found.window:
        taps = ceil_div(axis.taps, axis.stride)
        first, last = -axis.before // axis.stride, (axis.outputs - 1 - axis.before) // axis.stride
        window.append(Axis(axis.size, last - first + 1, taps, before=taps - 1 - first))
        spread.append(Spread(axis.stride, first * axis.stride + axis.before, axis.outputs, axis.taps))
    return replace(found, window=tuple(window), spread=tuple(spread))


def flattened(found: Contraction) -> Contraction:
    """A pointwise convolution of a whole tensor is one long row of pixels."""
    sizes = [found.batch, *(axis.size for axis in found.window), found.channels]
    is_pointwise = all(axis == Axis(axis.size, axis.size, dilation=axis.dilation) for axis in found.window)
    if not is_pointwise or found.spread or found.weight_sets > 1:
        return found
    if found.source.strides != tuple(strides_of(sizes)[:-1]):
        return found
    pixels = math.prod(sizes[:-1])
    source = replace(found.source, strides=(0, found.channels))
    return replace(found, source=source, batch=1, window=(Axis(pixels, pixels),))


def with_repeated_channels(found: Contraction) -> Contraction:
    """With a channel multiplier, a portable broadcast first gives each filter a channel of its own."""
    whole = type_of(found.source.value)
    copies = found.filters // found.channels
    if copies == 1:
        return found
    column = tensors.reshape(found.source.value, (whole.size, 1))
    repeated = tensors.pointwise(TensorType((whole.size, copies), whole.dtype), [column], lambda x: x)
    strides = tuple(stride * copies for stride in found.source.strides)
    return replace(
        found, source=Source(repeated, strides, found.source.offset * copies), channels=found.filters
    )
