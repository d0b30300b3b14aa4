"""TOSA ops with their result types worked out. An op that is asked for twice is written once.

An operand may be a number or a numpy array. Arrays stay arrays through reshapes and transposes.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from ...core.graph import DType, Shape, TensorType
from .module import constant, shape_constant, tensor_type

# An ir.Value, or a constant that has not been written yet.
Operand = Any
F32, I32, BOOL = DType.FP32, DType.INT32, DType.BOOL
_COMPARISONS = ("equal", "greater", "greater_equal")


def shape_of(x: Operand) -> Shape:
    return tuple(x.type.shape) if isinstance(x, ir.Value) else np.shape(x)


def dtype_of(x: Operand) -> DType:
    if isinstance(x, ir.Value):
        return DType.from_mlir(str(x.type.element_type)) or F32
    return I32 if getattr(x, "dtype", None) == np.int32 else F32


def replaced(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def integers(values: Sequence[int]) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get([int(value) for value in values])


def real(value: float) -> ir.Attribute:
    return ir.FloatAttr.get_f32(value)


class Ops:
    """Writes into one block."""

    def __init__(self) -> None:
        self._written: dict[Hashable, ir.Value] = {}
        self._reshaped: dict[ir.Value, ir.Value] = {}
        self._negated: dict[ir.Value, ir.Value] = {}
        self._clamped: dict[ir.Value, tuple[ir.Value, float, float]] = {}

    def op(
        self, name: str, operands: Sequence[Operand], shape: Shape, dtype: DType = F32, **attributes: Any
    ) -> ir.Value:
        values = [self.value(operand) for operand in operands]

        def write() -> ir.Value:
            result = tensor_type(TensorType(tuple(shape), dtype))
            return ir.Operation.create(f"tosa.{name}", [result], values, attributes).result

        return self._once((name, *values, tuple(shape), dtype, *attributes.items()), write)

    def value(self, x: Operand, dtype: DType | None = None) -> ir.Value:
        if isinstance(x, ir.Value):
            return x
        element = dtype or dtype_of(x)
        array = np.asarray(x, element.numpy)
        return self._once((element, array.shape, array.tobytes()), lambda: constant(array, element))

    def sizes(self, sizes: Sequence[int]) -> ir.Value:
        return self._once(("shape", *sizes), lambda: shape_constant(sizes))

    def zero_point(self) -> ir.Value:
        return self.value(np.zeros(1))

    def _once(self, key: Hashable, write: Callable[[], ir.Value]) -> ir.Value:
        if key not in self._written:
            self._written[key] = write()
        return self._written[key]

    def reshape(self, x: Operand, shape: Sequence[int]) -> Operand:
        if isinstance(x, np.ndarray):
            return x.reshape(shape)
        x = self._reshaped.get(x, x)
        if shape_of(x) == tuple(shape):
            return x
        result = self.op("reshape", [x, self.sizes(shape)], tuple(shape), dtype_of(x))
        self._reshaped[result] = x
        return result

    def transpose(self, x: Operand, axes: Sequence[int]) -> Operand:
        if isinstance(x, np.ndarray):
            return x.transpose(axes)
        shape = tuple(shape_of(x)[axis] for axis in axes)
        moved = [axis for axis, size in zip(axes, shape) if size != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return self.op("transpose", [x], shape, dtype_of(x), perms=ir.DenseI32ArrayAttr.get(list(axes)))

    def slice(self, x: Operand, axis: int, start: int, size: int) -> Operand:
        shape = replaced(shape_of(x), axis, size)
        if shape == shape_of(x):
            return x
        if isinstance(x, np.ndarray):
            return x.take(np.arange(start, start + size), axis)
        starts = replaced((0,) * len(shape), axis, start)
        return self.op("slice", [x, self.sizes(starts), self.sizes(shape)], shape)

    def pad(self, x: Operand, widths: dict[int, tuple[int, int]], fill: float = 0.0) -> Operand:
        """A negative width crops."""
        pairs = [widths.get(axis, (0, 0)) for axis in range(len(shape_of(x)))]
        added = [(max(before, 0), max(after, 0)) for before, after in pairs]
        if any(map(any, added)):
            shape = tuple(size + sum(pair) for size, pair in zip(shape_of(x), added))
            x = self.op(
                "pad", [x, self.sizes([width for pair in added for width in pair]), np.full(1, fill)], shape
            )
        for axis, (before, after) in enumerate(pairs):
            x = self.slice(x, axis, max(-before, 0), shape_of(x)[axis] + min(before, 0) + min(after, 0))
        return x

    def concat(self, parts: Sequence[Operand], axis: int) -> Operand:
        if all(isinstance(part, np.ndarray) for part in parts):
            return np.concatenate(parts, axis)
        shape = replaced(shape_of(parts[0]), axis, sum(shape_of(part)[axis] for part in parts))
        return parts[0] if len(parts) == 1 else self.along("concat", parts, axis, shape)

    def reverse(self, x: Operand, axis: int) -> Operand:
        return x if shape_of(x)[axis] == 1 else self.along("reverse", [x], axis, shape_of(x))

    def reduce(self, name: str, x: Operand, axis: int) -> Operand:
        shape = replaced(shape_of(x), axis, 1)
        return x if shape == shape_of(x) else self.along(f"reduce_{name}", [x], axis, shape, dtype_of(x))

    def along(
        self, name: str, operands: Sequence[Operand], axis: int, shape: Shape, dtype: DType = F32
    ) -> ir.Value:
        return self.op(
            name, operands, shape, dtype, axis=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), axis)
        )

    def broadcast(self, x: Operand, shape: Shape) -> Operand:
        if isinstance(x, np.ndarray):
            return np.broadcast_to(x, shape)
        multiples = [new // old for new, old in zip(shape, shape_of(x))]
        return x if shape == shape_of(x) else self.op("tile", [x, self.sizes(multiples)], shape)

    def matmul(self, a: Operand, b: Operand) -> ir.Value:
        zero = self.zero_point()
        return self.op("matmul", [a, b, zero, zero], (*shape_of(a)[:2], shape_of(b)[2]))

    def take(self, x: Operand, indices: Operand, axis: int) -> ir.Value:
        """`indices` is a vector of i32 that lie inside the axis."""
        shape, (count,) = shape_of(x), shape_of(indices)
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        rows = self.transpose(self.reshape(x, (outer, shape[axis], inner)), (1, 0, 2))
        operands = [self.reshape(rows, (1, shape[axis], outer * inner)), self.reshape(indices, (1, count))]
        taken = self.reshape(self.op("gather", operands, (1, count, outer * inner)), (count, outer, inner))
        return self.reshape(self.transpose(taken, (1, 0, 2)), replaced(shape, axis, count))

    def cast(self, x: Operand, dtype: DType) -> ir.Value:
        return self.op("cast", [x], shape_of(x), dtype)

    def pointwise(self, name: str, *operands: Operand) -> ir.Value:
        values, shape = self._aligned(operands)
        if name == "mul":
            values.append(self.value(np.zeros(1), DType.INT8))
        dtype = BOOL if name in _COMPARISONS else dtype_of(values[1 if name == "select" else 0])
        return self.op(name, values, shape, dtype)

    def add(self, x: Operand, y: Operand) -> Operand:
        return x if isinstance(y, float) and y == 0 else self.pointwise("add", x, y)

    def multiply(self, x: Operand, y: Operand) -> Operand:
        if isinstance(y, float) and abs(y) == 1:
            return x if y == 1 else self._negate(self.value(x))
        return self.pointwise("mul", x, y)

    def _negate(self, x: ir.Value) -> ir.Value:
        # Core ML has no upper bound among its activations: ReLU6 arrives as -max(-relu(x), -6).
        inner, low, high = self._clamped.get(x, (None, 0, 0))
        if inner in self._negated:
            return self.clamp(self._negated[inner], -high, -low)
        result = self.pointwise("mul", x, -1.0)
        self._negated[result] = x
        return result

    def clamp(self, x: Operand, low: float = -math.inf, high: float = math.inf) -> ir.Value:
        x = self.value(x)
        if (low, high) == (-math.inf, math.inf):
            return x
        if x in self._clamped:
            x, *inner = self._clamped[x]
            low, high = (min(max(bound, low), high) for bound in inner)
        result = self.op("clamp", [x], shape_of(x), min_val=real(low), max_val=real(high))
        self._clamped[result] = x, low, high
        return result

    def scalar_map(self, name: str, *operands: Operand) -> ir.Value:
        """An `arith` or `math` op on every element, for what TOSA can only approximate."""
        values, shape = self._aligned(operands)

        def write() -> ir.Value:
            f32, rank = ir.F32Type.get(), len(shape)
            maps = [_broadcast_map(own, shape) for own in (*map(shape_of, values), shape)]
            empty = tensor.empty(list(shape), f32)
            parallel = ir.ArrayAttr.get([ir.Attribute.parse("#linalg.iterator_type<parallel>")] * rank)
            generic = linalg.GenericOp([empty.type], values, [empty], ir.ArrayAttr.get(maps), parallel)
            block = generic.regions[0].blocks.append(*[f32] * len(maps))
            with ir.InsertionPoint(block):
                linalg.yield_([ir.Operation.create(name, [f32], list(block.arguments)[:-1]).result])
            return generic.result

        return self._once((name, *values), write)

    def _aligned(self, operands: Sequence[Operand]) -> tuple[list[ir.Value], Shape]:
        shape = np.broadcast_shapes(*map(shape_of, operands))
        ranked = [
            x if isinstance(x, ir.Value) else np.array(x, ndmin=len(shape), copy=None) for x in operands
        ]
        return [self.value(x) for x in ranked], shape


def _broadcast_map(own: Shape, shape: Shape) -> ir.Attribute:
    indices = [
        ir.AffineDimExpr.get(axis) if size == shape[axis] else ir.AffineConstantExpr.get(0)
        for axis, size in enumerate(own)
    ]
    return ir.AffineMapAttr.get(ir.AffineMap.get(len(shape), 0, indices))
