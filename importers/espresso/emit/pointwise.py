"""Activations, arithmetic, normalisation and reductions in TOSA."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ....core.graph import Shape
from ...writer.ops import F32, I32, Operand, Ops, shape_of
from ...writer.views import Layout, View
from ..read.axes import H, W

_MAX_UNROLLED_POWER = 16


def _linear(ops: Ops, x: Operand, alpha: float, beta: float) -> Operand:
    return ops.add(ops.multiply(x, alpha), beta)


def _leaky_relu(ops: Ops, x: Operand, alpha: float, _: float) -> Operand:
    if 0 < alpha <= 1:
        return ops.pointwise("maximum", x, ops.multiply(x, alpha))
    return _if_positive(ops, x, ops.multiply(x, alpha))


def _elu(ops: Ops, x: Operand, alpha: float, _: float) -> Operand:
    # exp(x) - 1 = 2t / (1 - t) with t = tanh(x / 2), which keeps its digits near 0.
    t = ops.pointwise("tanh", ops.multiply(ops.clamp(x, high=0), 0.5))
    ratio = ops.multiply(t, ops.pointwise("reciprocal", ops.pointwise("sub", 1.0, t)))
    return _if_positive(ops, x, ops.multiply(ratio, 2 * alpha))


def _softplus(ops: Ops, x: Operand, *_: float) -> Operand:
    small = ops.pointwise("exp", ops.multiply(ops.pointwise("abs", x), -1.0))
    # 1 + small would lose small's digits; there the series of log(1 + small) is short.
    series = ops.multiply(small, _linear(ops, small, -0.5, 1.0))
    logarithm = ops.pointwise("log", ops.add(small, 1.0))
    return ops.add(
        ops.clamp(x, 0), ops.pointwise("select", ops.pointwise("greater", small, 4e-3), logarithm, series)
    )


def _if_positive(ops: Ops, x: Operand, otherwise: Operand) -> Operand:
    return ops.pointwise("select", ops.pointwise("greater", x, 0.0), x, otherwise)


_ACTIVATIONS: dict[str | None, Callable[[Ops, Operand, float, float], Operand]] = {
    None: lambda ops, x, alpha, beta: x,
    "elu": _elu,
    "hard_sigmoid": lambda ops, x, alpha, beta: ops.clamp(_linear(ops, x, alpha, beta), 0, 1),
    "leaky_relu": _leaky_relu,
    "linear": _linear,
    "relu": lambda ops, x, alpha, beta: ops.clamp(x, 0),
    "sigmoid": lambda ops, x, alpha, beta: ops.pointwise("sigmoid", x),
    "softplus": _softplus,
    "softsign": lambda ops, x, alpha, beta: ops.multiply(
        x, ops.pointwise("reciprocal", ops.add(ops.pointwise("abs", x), 1.0))
    ),
    "tanh": lambda ops, x, alpha, beta: ops.pointwise("tanh", x),
    "thresholded_relu": lambda ops, x, alpha, beta: ops.pointwise(
        "select", ops.pointwise("greater_equal", x, alpha), x, 0.0
    ),
}


def activate(ops: Ops, x: Operand, function: str | None, alpha: float = 1.0, beta: float = 0.0) -> Operand:
    return _ACTIVATIONS[function](ops, x, alpha, beta)


def _maximum(ops: Ops, x: Operand, y: Operand) -> Operand:
    return ops.clamp(x, y) if isinstance(y, float) else ops.pointwise("maximum", x, y)


def _power(ops: Ops, x: Operand, y: Operand) -> Operand:
    if isinstance(y, np.ndarray) and y.size == 1:
        y = y.item()
    if isinstance(y, float) and y == 0.5:
        return ops.scalar_map("math.sqrt", x)
    if isinstance(y, float) and y.is_integer() and 0 < abs(y) <= _MAX_UNROLLED_POWER:
        base = x if y > 0 else ops.pointwise("reciprocal", x)
        return functools.reduce(ops.multiply, [base] * int(abs(y)))
    return _general_power(ops, x, np.full((1,) * len(shape_of(x)), y) if isinstance(y, float) else y)


def _general_power(ops: Ops, x: Operand, y: Operand) -> Operand:
    """TOSA's POW is undefined for a negative base, and for a base of 0 unless the exponent is positive."""
    op = ops.pointwise

    def is_whole(value: Operand) -> Operand:
        return op("equal", op("floor", value), value)

    is_zero = op("equal", x, 0.0)
    magnitude = op("pow", op("select", is_zero, 1.0, op("abs", x)), y)
    at_zero = op("select", op("greater", y, 0.0), 0.0, op("select", op("equal", y, 0.0), 1.0, math.inf))
    sign = op("select", is_whole(ops.multiply(y, 0.5)), 1.0, op("select", is_whole(y), -1.0, math.nan))
    signed = op("select", op("greater", 0.0, x), ops.multiply(magnitude, sign), magnitude)
    return op("select", is_zero, at_zero, signed)


def _unary(name: str) -> Callable[..., Operand]:
    return lambda ops, x: ops.pointwise(name, x)


def _chained(combine: Callable[..., Operand]) -> Callable[..., Operand]:
    return lambda ops, *operands: functools.reduce(functools.partial(combine, ops), operands)


_OPERATIONS: dict[str, Callable[..., Operand]] = {
    **{name: _unary(name) for name in ("abs", "ceil", "exp", "floor", "reciprocal", "rsqrt")},
    "add": _chained(Ops.add),
    "clip": Ops.clamp,
    # A product with the reciprocal would make 49 / 49 less than 1.
    "divide": lambda ops, a, b: ops.scalar_map("arith.divf", a, b),
    "greater": lambda ops, a, b: ops.pointwise("select", ops.pointwise("greater", a, b), 1.0, 0.0),
    "less": lambda ops, a, b: ops.pointwise("select", ops.pointwise("greater", b, a), 1.0, 0.0),
    "maximum": _chained(_maximum),
    "multiply": _chained(Ops.multiply),
    "not_equal": lambda ops, a, b: ops.pointwise("select", ops.pointwise("equal", a, b), 0.0, 1.0),
    "power": _power,
    "select": lambda ops, condition, a, b: ops.pointwise(
        "select", ops.pointwise("equal", condition, 0.0), b, a
    ),
    "sqrt": lambda ops, x: ops.scalar_map("math.sqrt", x),
    "subtract": lambda ops, a, b: ops.pointwise("sub", a, b),
}


def _mapped(ops: Ops, views: Sequence[View], function: Callable[..., Operand]) -> View:
    """`function` on broadcast operands, with as few of them moved as can be."""
    lead = max(views, key=lambda view: view.size)
    if all(view.size == 1 or (view.dims, view.runs) == (lead.dims, lead.runs) for view in views):
        shape = shape_of(lead.stored)
        stored = [ops.reshape(view.stored, shape if view.size > 1 else (1,) * len(shape)) for view in views]
        return lead.holding(function(*stored))
    layout = Layout(ops, views, np.broadcast_shapes(*(view.dims for view in views)))
    return layout.view(function(*map(layout.place, views)))


def _per_channel(values: Sequence[float] | np.ndarray) -> View:
    return View.of(np.asarray(values, np.float32), (len(values), 1, 1))


def _scaled(ops: Ops, x: View, scale: View, offset: View) -> View:
    return _mapped(ops, [x, scale, offset], lambda x, scale, offset: ops.add(ops.multiply(x, scale), offset))


def activation(ops: Ops, x: View, *, function: str, alpha: float, beta: float) -> View:
    return x.holding(activate(ops, x.stored, function, alpha, beta))


def elementwise(
    ops: Ops, *inputs: View, function: str, operands: Sequence[float], eps: float, activation: str | None
) -> View:
    def compute(x: Operand, *others: Operand) -> Operand:
        return activate(ops, _OPERATIONS[function](ops, ops.add(x, eps), *others, *operands), activation)

    return _mapped(ops, inputs, compute)


def preprocess(ops: Ops, pixels: View, *, scale: float, bias: Sequence[float]) -> View:
    if len(set(bias)) == 1:
        return pixels.holding(_linear(ops, pixels.stored, float(scale), float(bias[0])))
    return _scaled(ops, pixels, _per_channel([scale]), _per_channel(bias))


def batchnorm(
    ops: Ops,
    x: View,
    *,
    gamma: np.ndarray,
    beta: np.ndarray,
    mean: np.ndarray,
    deviation: np.ndarray,
    instance_eps: float | None,
) -> View:
    if instance_eps is None:
        scale = gamma.astype(np.float64) / deviation
        # Multiplying first would cancel digits in a channel that is nearly constant.
        centred = _mapped(ops, [x, _per_channel(-mean)], ops.add) if mean.any() else x
        return _scaled(ops, centred, _per_channel(scale), _per_channel(beta))
    centred = _mapped(
        ops, [x, reduce(ops, x, function="mean", axes=(H, W))], functools.partial(ops.pointwise, "sub")
    )
    variance = reduce(ops, _mapped(ops, [centred, centred], ops.multiply), function="mean", axes=(H, W))
    inverse = variance.holding(ops.pointwise("rsqrt", ops.add(variance.stored, instance_eps)))
    return _scaled(
        ops, centred, _mapped(ops, [inverse, _per_channel(gamma)], ops.multiply), _per_channel(beta)
    )


def softmax(ops: Ops, x: View, *, axis: int) -> View:
    layout = Layout(ops, [x], x.dims, also=[axis])
    scores, position = layout.place(x), layout.position(axis)
    powers = ops.pointwise("exp", ops.pointwise("sub", scores, ops.reduce("max", scores, position)))
    return layout.view(ops.multiply(powers, ops.pointwise("reciprocal", ops.reduce("sum", powers, position))))


def reduce(ops: Ops, x: View, *, function: str, axes: Shape) -> View:
    if function == "argmax":
        return _argmax(ops, x, axes)
    axes = tuple(axis for axis in axes if x.dims[axis] > 1)
    layout = Layout(ops, [x], x.dims)
    result = layout.place(x)
    # One axis at a time: short sums keep the digits that one long f32 sum would lose.
    for position in sorted(map(layout.position, axes), reverse=True):
        result = ops.reduce("sum" if function == "mean" else function, result, position)
    if function == "mean":
        result = ops.multiply(result, 1 / math.prod(x.dims[axis] for axis in axes))
    return layout.view(result)


def _argmax(ops: Ops, x: View, axes: Shape) -> View:
    order = [*(axis for axis in x.order() if axis not in axes), *axes]
    count = math.prod(x.dims[axis] for axis in axes)
    rows = x.arranged(ops, order, (x.size // count, count))
    indices = ops.along("argmax", [rows], 1, (x.size // count,), I32)
    dims = tuple(1 if axis in axes else size for axis, size in enumerate(x.dims))
    return View.of(ops.cast(indices, F32), dims, order)
