"""Reductions, ARGMAX and the pools become `linalg.generic`."""

import operator
from collections.abc import Callable

import numpy as np
from iree.compiler import ir

from ...core.graph import DType, TensorType
from ..analysis.windows import tap_counts, window_axes
from ..arithmetic import quantised
from ..arithmetic.ordering import Extreme
from ..ir import tensors
from ..ir.constants import tensor_constant
from ..ir.numbers import Num
from ..ir.ops import Op, Rule, rewrite, type_of
from ..ir.registers import register_dtype, widen
from .lower_contractions import centred, window_expressions

Combine = Callable[[Num, Num], Num]
_NO_POSITION = DType.INT32.range[1]


def _fold_axis(source: ir.Value, axis: int, start: int, combine: Combine) -> ir.Value:
    """The result keeps the axis, with size 1."""
    whole = type_of(source)
    loops = tensors.axes(whole.rank)
    before, after = whole.shape[:axis], whole.shape[axis + 1 :]
    initial = tensors.filled(TensorType(before + after, whole.dtype), widen(start, whole.dtype))
    folded = tensors.generic(
        [(source, loops)], (initial, loops[:axis] + loops[axis + 1 :]), whole.rank, combine
    )
    return tensors.reshape(folded, (*before, 1, *after))


def _fold_windows(op: Op, source: ir.Value, dtype: DType, start: int, combine: Combine) -> ir.Value:
    window = window_axes(op)
    n, y, x, c, *taps = tensors.axes(6)
    padded = tensors.pad(source, [(0, 0), *((axis.before, axis.after) for axis in window), (0, 0)], start)
    inputs = [
        (padded, [n, *window_expressions(window, [y, x], taps), c]),
        (tensors.empty(TensorType(op["kernel"], dtype)), taps),
    ]
    initial = tensors.filled(TensorType(op.output.shape, dtype), widen(start, dtype))
    return tensors.generic(
        inputs, (initial, [n, y, x, c]), 6, lambda value, _, total: combine(total, value.to(total.element))
    )


def _accumulating(start: int, combine: Combine) -> Rule:
    def rule(op: Op) -> ir.Value:
        dtype = op.input.dtype
        # Back ends do not all reduce i1.
        wide = tensors.convert(op.operands[0], DType.INT32 if dtype is DType.BOOL else register_dtype(dtype))
        return tensors.convert(_fold_axis(wide, op["axis"], start, combine), dtype)

    return rule


def _keys(op: Op, extreme: Extreme, key: Callable[[Num], Num]) -> ir.Value:
    return tensors.pointwise(TensorType(op.input.shape, extreme.key_dtype), op.operands[:1], key)


def _reduce_extreme(op: Op) -> ir.Value:
    extreme = Extreme(op.input.dtype, op.name == "tosa.reduce_max", op.ignores_nan)
    best = _fold_axis(_keys(op, extreme, extreme.key), op["axis"], extreme.loser, extreme.better)
    return tensors.pointwise(op.output, [best], extreme.value)


def _argmax(op: Op) -> ir.Value:
    """The least position that holds the greatest key: unlike a running best, this holds in any order."""
    axis = op["axis"]
    extreme = Extreme(op.input.dtype, ignores_nan=op.ignores_nan)
    keys = _keys(op, extreme, extreme.position_key)
    best = _fold_axis(keys, axis, extreme.loser, extreme.better)
    positions = tensors.pointwise(
        TensorType(op.input.shape, DType.INT32),
        [keys, best],
        lambda key, top: key.equals(top).select(tensors.loop_index(axis).to("i32"), _NO_POSITION),
    )
    first = _fold_axis(positions, axis, _NO_POSITION, Num.at_most)
    return tensors.convert(tensors.reshape(first, op.output.shape), op.output.dtype)


def _max_pool(op: Op) -> ir.Value:
    extreme = Extreme(op.input.dtype, ignores_nan=op.ignores_nan)
    best = _fold_windows(
        op, _keys(op, extreme, extreme.key), extreme.key_dtype, extreme.loser, extreme.better
    )
    return tensors.pointwise(op.output, [best], extreme.value)


def _average_pool(op: Op) -> ir.Value:
    dtype = op.output.dtype
    sums = _fold_windows(op, centred(*op.operands[:2]), register_dtype(dtype), 0, operator.add)
    counts = tap_counts(window_axes(op))
    if dtype.is_float:
        return tensors.pointwise(op.output, [sums, tensor_constant(counts, DType.FP32)], operator.truediv)
    scales = np.vectorize(lambda count: quantised.reciprocal_scale(int(count)))(counts)

    def divide(total: Num, multiplier: Num, shift: Num, zero_point: Num) -> Num:
        return (quantised.scale(total, multiplier, shift).to("i32") + zero_point).clip(*dtype.range)

    operands = [sums, *(tensor_constant(part, DType.INT32) for part in scales), op.operands[2]]
    return tensors.pointwise(op.output, operands, divide)


def lower_reductions(module: ir.Module) -> None:
    rewrite(
        module,
        {
            "tosa.argmax": _argmax,
            "tosa.avg_pool2d": _average_pool,
            "tosa.max_pool2d": _max_pool,
            "tosa.reduce_all": _accumulating(1, Num.at_most),
            "tosa.reduce_any": _accumulating(0, Num.at_least),
            "tosa.reduce_max": _reduce_extreme,
            "tosa.reduce_min": _reduce_extreme,
            "tosa.reduce_product": _accumulating(1, operator.mul),
            "tosa.reduce_sum": _accumulating(0, operator.add),
        },
    )
