"""Heads that need no register tile: pools, reductions across rows, RESIZE, GATHER and PAD.

Each takes the kernel and the op, then a row, then a run of channels, and does at each step what it can.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....core.graph import DType
from ...analysis.fusion import REDUCTIONS, has_kernel_types, is_row_reduction
from ...analysis.windows import Axis, Sampling, resize_sampling, tap_counts, window_axes
from ...arithmetic import quantised
from ...arithmetic.ordering import Extreme
from ...arithmetic.registers import register_kind
from ...ir.control import accumulate, clip, fold, ravel, unravel
from ...ir.numbers import Index, Num, index, literal
from ...ir.ops import Op, type_of
from ..epilogue.rescale import Bounds
from ..frame import Buffer, Kernel

RowSource = Callable[[Index, int], Num]
Head = Callable[[Index], RowSource]
_UNROLLED_TAPS = 4
_SUMS = ("tosa.reduce_sum", "tosa.avg_pool2d")


@dataclass(frozen=True)
class _Fold:
    start: Num
    take: Callable[[Num, Num], Num]
    result: Callable[[Num], Num]


def _fold_for(op: Op, lanes: int) -> _Fold:
    if op.name in _SUMS:
        return _Fold(literal(0, register_kind(op.input.dtype), lanes), operator.add, lambda total: total)
    if op.input.dtype.is_float and not op.ignores_nan:
        # Without a vector reduction in the way, floats need no keys.
        greatest = op.name != "tosa.reduce_min"
        pick = Num.at_least if greatest else Num.at_most
        start = literal(-math.inf if greatest else math.inf, "f32", lanes)
        return _Fold(start, lambda best, x: x.is_nan().select(x, pick(best, x)), lambda best: best)
    extreme = Extreme(op.input.dtype, op.name != "tosa.reduce_min", op.ignores_nan)
    return _Fold(extreme.start(lanes), lambda best, x: extreme.better(best, extreme.key(x)), extreme.value)


def _over_window(op: Op, source: Buffer, window: list[Axis], channels: int, row: Index) -> RowSource:
    batch, *position = unravel(
        row,
        [op.output.size // channels // math.prod(a.outputs for a in window), *(a.outputs for a in window)],
    )
    firsts = [at * axis.stride - axis.before for at, axis in zip(position, window)]
    sizes = [1, *(axis.size for axis in window), channels]

    def read(channel: Index, lanes: int) -> Num:
        rule = _fold_for(op, lanes)

        def walk(total: Num, taken: list[Index]) -> Num:
            if len(taken) == len(window):
                return rule.take(total, source.read(ravel([batch, *taken, channel], sizes), lanes))
            axis, first = window[len(taken)], firsts[len(taken)]
            if axis.taps <= _UNROLLED_TAPS and not axis.is_padded:
                for tap in range(axis.taps):
                    total = walk(total, [*taken, first + tap])
                return total
            start, stop = clip(first, 0, axis.size), clip(first + axis.taps, 0, axis.size)

            def take(at: Index, totals: list[Num]) -> list[Num]:
                return [walk(totals[0], [*taken, at])]

            if op.name not in _SUMS:
                return fold(start, stop, [total], take)[0]
            inner = math.prod(later.taps for later in window[len(taken) + 1 :])
            return accumulate(start, stop, [total], take, axis.taps, inner)[0]

        return rule.result(walk(rule.start, []))

    return read


def _max_pool(kernel: Kernel, op: Op) -> Head:
    source = kernel.input(op.operands[0])
    return lambda row: _over_window(op, source, window_axes(op), op.output.shape[-1], row)


def _average_pool(kernel: Kernel, op: Op) -> Head:
    sums, dtype = _max_pool(kernel, op), op.output.dtype
    counts = tap_counts(window_axes(op)).reshape(-1)
    counts = counts[:1] if (counts == counts[0]).all() else counts
    scales = np.array([(count, *quantised.reciprocal_scale(count)) for count in counts.tolist()])
    table = kernel.constant(scales, "i32")

    def at(row: Index) -> RowSource:
        total = sums(row)
        count, multiplier, shift = (table.load(row % len(counts) * 3 + column) for column in range(3))
        if dtype.is_float:
            return lambda channel, lanes: total(channel, lanes) / count.to("f32")
        input_zp, output_zp = (kernel.input(zero_point).read(0) for zero_point in op.operands[1:])

        def divide(channel: Index, lanes: int) -> Num:
            scaled = quantised.scale(total(channel, lanes) - count * input_zp, multiplier, shift)
            return (scaled.to("i32") + output_zp).clip(*dtype.range)

        return divide

    return at


def _reduce_across_rows(kernel: Kernel, op: Op) -> Head:
    source, size = kernel.input(op.operands[0]), op.input.shape[op["axis"]]
    inner = math.prod(op.input.shape[op["axis"] + 1 :])
    channels = light_head_channels(op) or inner
    window = [Axis(size, 1, taps=size), Axis(inner // channels, inner // channels)]
    return lambda row: _over_window(op, source, window, channels, row)


def _resize(kernel: Kernel, op: Op) -> Head:
    source, kind = kernel.input(op.operands[0]), register_kind(op.output.dtype)
    samplings = resize_sampling(op)
    bilinear = op["mode"] == "BILINEAR"
    strides = (math.prod(op.input.shape[2:]), op.input.shape[3])
    places = [
        kernel.constant(np.stack([s.first, s.second] if bilinear else [s.nearest], 1) * stride, "i64")
        for s, stride in zip(samplings, strides)
    ]
    shares = [kernel.constant(_shares(sampling, kind), kind) for sampling in samplings if bilinear]

    def at(row: Index) -> RowSource:
        batch, y, x = unravel(row, op.output.shape[:3])
        image = source.shifted(batch * math.prod(op.input.shape[1:]))
        if not bilinear:
            nearest = image.shifted(places[0].load(y).to("index") + places[1].load(x).to("index"))
            return nearest.read
        corners = [
            (
                image.shifted(places[0].load(y * 2 + i).to("index") + places[1].load(x * 2 + j).to("index")),
                shares[0].load(y * 2 + i) * shares[1].load(x * 2 + j),
            )
            for i in range(2)
            for j in range(2)
        ]

        def blend(channel: Index, lanes: int) -> Num:
            terms = [corner.read(channel, lanes).to(kind) * share for corner, share in corners]
            return (terms[0] + terms[1]) + (terms[2] + terms[3])

        return blend

    return at


def _shares(sampling: Sampling, kind: str) -> np.ndarray:
    shares = np.stack([sampling.unit - sampling.weight, sampling.weight], 1)
    return shares / sampling.unit if kind == "f32" else shares


def _gather(kernel: Kernel, op: Op) -> Head:
    source, indices = map(kernel.input, op.operands)
    _, choices, channels = op.input.shape

    def at(row: Index) -> RowSource:
        batch, _ = unravel(row, type_of(op.operands[1]).shape)
        chosen = indices.read(row).clip(0, choices - 1).to("index")
        return source.shifted((chosen + batch * choices) * channels).read

    return at


def _pad(kernel: Kernel, op: Op) -> Head:
    source, fill = kernel.input(op.operands[0]), kernel.input(op.operands[2])

    def at(row: Index) -> RowSource:
        inside, nearest = literal(1, "i1"), []
        for place, before, size in zip(unravel(row, op.output.shape[:-1]), op.sizes(1)[::2], op.input.shape):
            nearest.append(index(place - before).clip(0, size - 1))
            inside = inside & nearest[-1].equals(place - before)
        line = source.shifted(ravel([*nearest, 0], op.input.shape))
        return lambda channel, lanes: inside.select(line.read(channel, lanes), fill.read(0))

    return at


LIGHT_HEADS: dict[str, Callable[[Kernel, Op], Head]] = {
    "tosa.avg_pool2d": _average_pool,
    "tosa.gather": _gather,
    "tosa.max_pool2d": _max_pool,
    "tosa.pad": _pad,
    "tosa.resize": _resize,
    **dict.fromkeys(REDUCTIONS, _reduce_across_rows),
}


def light_head_channels(op: Op) -> int | None:
    if op.name not in LIGHT_HEADS or is_row_reduction(op) or not has_kernel_types(op):
        return None
    if op.name == "tosa.pad" and any(op.sizes(1)[-2:]):
        return None
    if op.name in REDUCTIONS:
        return next((size for size in reversed(op.input.shape[op["axis"] + 1 :]) if size > 1), 1)
    return op.output.shape[-1]


def head_bounds(op: Op | None) -> Bounds | None:
    if op is None or op.name != "tosa.resize" or op.output.dtype is not DType.INT32:
        return None
    gain = math.prod(sampling.unit for sampling in resize_sampling(op))
    low, high = op.input.dtype.range
    return low * gain, high * gain
