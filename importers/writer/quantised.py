"""Moving integers from one quantisation to another. Products and pools take their zero points directly."""

import math

import numpy as np
from iree.compiler import ir

from ...core.graph import DType, Unsupported
from .ops import I8, I16, I32, Operand, Ops, dtype_of, shape_of

# The shifts that RESCALE is defined for.
_MIN_SHIFT, _MAX_SHIFT = 2, 62


def rescale(
    ops: Ops,
    x: Operand,
    scale: float | np.ndarray,
    dtype: DType,
    zero_points: tuple[int, int] = (0, 0),
    *,
    source: DType | None = None,
    rounding_mode: str = "SINGLE_ROUND",
) -> ir.Value:
    """`(x - zero_points[0]) * scale + zero_points[1]`, rounded and saturated to `dtype`.

    `scale` is one number, or one for each index of the last axis. `dtype` may be unsigned, and so may
    `source`, the type that the bits of `x` are read as.
    """
    source = source or dtype_of(x)
    multiplier_type = I16 if source is DType.INT48 else I32
    multipliers, shifts = zip(*(_fixed_point(float(each), multiplier_type) for each in np.ravel(scale)))
    operands = [x, ops.value(np.array(multipliers), multiplier_type), ops.value(np.array(shifts), I8)]
    return ops.op(
        "rescale",
        [*operands, *map(ops.scalar, zero_points, (source, dtype))],
        shape_of(x),
        dtype,
        scale32=multiplier_type is I32,
        rounding_mode=rounding_mode,
        per_channel=len(shifts) > 1,
        input_unsigned=source is not source.signless,
        output_unsigned=dtype is not dtype.signless,
    )


def _fixed_point(scale: float, dtype: DType) -> tuple[int, int]:
    """The multiplier and shift for which `multiplier / 2**shift` is nearest to `scale`."""
    digits = dtype.bits - 1
    if not 0 <= scale < 2 ** (digits - _MIN_SHIFT) - 1:
        raise Unsupported(f"TOSA cannot rescale by {scale}")
    shift = min(digits - math.frexp(scale)[1], _MAX_SHIFT)
    multiplier = math.floor(math.ldexp(scale, shift) + 0.5)
    # Rounding may carry into the sign bit.
    return (multiplier >> 1, shift - 1) if multiplier >> digits else (multiplier, shift)


def lookup(ops: Ops, x: Operand, table: np.ndarray) -> ir.Value:
    """i8 has 256 entries. i16 interpolates between 513, and gives i32 with 7 bits of fraction."""
    dtype = dtype_of(x)
    return ops.op("table", [x, ops.value(table, dtype)], shape_of(x), I32 if dtype is I16 else dtype)
