"""RESCALE with constant parameters, in as few vector instructions as stay exact.

The specification's form needs 64-bit lanes throughout. Here only the product is 64 bits wide: it is shifted
far enough to fit 32 bits, and the rest of the shift happens there.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....core.graph import DType
from ...analysis.contractions import Bounds
from ...arithmetic import quantised
from ...ir import vectors
from ...ir.numbers import Num
from ...ir.ops import Op
from ..isa import Isa

# Gives a vector of per-channel constants: their name, values and type, and which lanes to take.
Table = Callable[[str, np.ndarray, str, slice], Num]
ALL_LANES, _EVEN, _ODD = slice(None), slice(0, None, 2), slice(1, None, 2)
_INT32_MAX = DType.INT32.range[1]


@dataclass(frozen=True)
class ConstantRescale:
    op: Op
    # x86 multiplies lanes in pairs.
    in_pairs: bool
    input_zp: int
    # Added after the shift; zero where it could be folded into `rounding`.
    output_zp: int
    multiplier: np.ndarray
    shift: np.ndarray
    rounding: np.ndarray
    wide_shift: np.ndarray
    # The channels in which DOUBLE_ROUND takes 2**31 from the product of a negative value.
    rounds_down: np.ndarray
    # The scale as a power of two, where adds and shifts do it all.
    exponent: int | None
    limits: Bounds | None
    bounds: Bounds

    def apply(self, x: Num, table: Table) -> Num:
        if self.op["input_unsigned"]:
            x = x & ((1 << self.op.input.dtype.bits) - 1)
        x = x - self.input_zp
        if self.exponent is None:
            scaled = self._multiply(x, table, self.in_pairs and vectors.lanes_of(x) % 2 == 0) + self.output_zp
        elif self.exponent >= 0:
            scaled = (x << self.exponent) + self.output_zp
        else:
            scaled = (x + int(self.rounding[0])) >> -self.exponent
        return quantised.signed(scaled.clip(*self.limits), self.op) if self.limits else scaled

    def _multiply(self, x: Num, table: Table, in_pairs: bool) -> Num:
        def shifts(name: str, amounts: np.ndarray, element: str, picks: slice) -> Num | int:
            return int(amounts[0]) if (amounts == amounts[0]).all() else table(name, amounts, element, picks)

        def product(name: str, wide: Num, picks: slice) -> Num:
            multiplier = _low_half(table(f"{name} multiplier", self.multiplier, "i64", picks))
            return wide * multiplier + table(f"{name} rounding", self.rounding, "i64", picks)

        if in_pairs:
            # x86 multiplies the even lanes alone. Each product is then shifted to where its lane was.
            pairs = x.bitcast("i64")
            even = product("even", _low_half(pairs), _EVEN)
            even = even.shift_right_unsigned(shifts("even shift", self.wide_shift, "i64", _EVEN))
            odd = product("odd", pairs >> 32, _ODD) << shifts("odd shift", 32 - self.wide_shift, "i64", _ODD)
            lanes = vectors.lanes_of(x)
            picks = (lane + lane % 2 * lanes for lane in range(lanes))
            narrow = vectors.shuffle(even.bitcast("i32"), odd.bitcast("i32"), picks)
        else:
            wide = x.to("i64") * table("multiplier", self.multiplier, "i32", ALL_LANES).to("i64")
            wide = wide + table("rounding", self.rounding, "i64", ALL_LANES)
            narrow = wide.shift_right_unsigned(shifts("wide shift", self.wide_shift, "i64", ALL_LANES)).to(
                "i32"
            )
        if self.rounds_down.all():
            narrow = narrow + (x >> 31)
        elif self.rounds_down.any():
            narrow = narrow + (
                (x >> 31) & table("rounds down", -self.rounds_down.astype(int), "i32", ALL_LANES)
            )
        rest = self.shift - self.wide_shift
        return narrow >> table("rest", rest, "i32", ALL_LANES) if rest.any() else narrow


def _low_half(wide: Num) -> Num:
    return (wide << 32) >> 32


def plan_rescale(op: Op, isa: Isa, source: Bounds, clamp: Bounds | None) -> ConstantRescale | None:
    """`source` bounds the input, and `clamp` is what the only reader will do to the result.

    None where a parameter comes at run time, or 32 bits would not be enough.
    """
    multipliers, shifts, input_zp, output_zp = op.constant(1), op.constant(2), op.scalar(3), op.scalar(4)
    if multipliers is None or shifts is None or input_zp is None or output_zp is None:
        return None
    if op.input.dtype.bits > 32 or multipliers.min() < 0 or shifts.min() < 2 or shifts.max() > 62:
        return None
    if op["input_unsigned"]:
        source, input_zp = (0, (1 << op.input.dtype.bits) - 1), input_zp % (1 << op.input.dtype.bits)
    if op["output_unsigned"]:
        output_zp, clamp = output_zp % (1 << op.output.dtype.bits), None
    low, high = source[0] - input_zp, source[1] - input_zp
    limits = None if op.output.dtype is DType.INT32 else clamp or quantised.rescale_range(op)

    # The result is (x * multiplier + rounding) >> shift. Python's integers hold sums past 64 bits.
    multiplier, shift = multipliers.astype(object), shifts.astype(object)
    # DOUBLE_ROUND adds 2**30 for a positive x and takes 2**30 for a negative one: here 2**30, then -2**31.
    doubled = (shifts > 31) & (op["rounding_mode"] == "DOUBLE_ROUND")
    rounding = (1 << (shift - 1)) + doubled.astype(object) * (1 << 30)
    # Negative values that all end at the lower limit may round as positive ones do.
    rounds_down = doubled & (low < 0 and not (limits and limits[0] >= output_zp))
    # The shift is split in two. After a first part of 31, the -2**31 is just the sign of x, `x >> 31`.
    wide_shift = np.minimum(shift, 31 if rounds_down.any() else 32)

    def reach(total: np.ndarray, by: np.ndarray) -> Bounds:
        return ((low * multiplier + total) >> by).min() - 1, ((high * multiplier + total) >> by).max()

    def fits(bounds: Bounds) -> bool:
        return max(map(abs, bounds)) <= _INT32_MAX

    # Adding the zero point before the shift saves an instruction, if the value between the shifts still fits.
    with_zero_point = rounding + output_zp * (1 << shift)
    bounds = (limits or reach(with_zero_point, shift)) if not op["output_unsigned"] else op.output.dtype.range
    # A power of two needs no product: the multiplier cancels from the shift and from the rounding term.
    exponent = None
    if multiplier.size == 1 and multiplier[0].bit_count() == 1 and not doubled.any():
        exponent = multiplier[0].bit_length() - 1 - shift[0]
        if exponent < 0:
            small_rounding = with_zero_point // multiplier
            if exponent > -31 and fits((low + small_rounding[0], high + small_rounding[0])):
                rounding, output_zp = small_rounding, 0
            else:
                exponent = None
    if exponent is None:
        # With no second shift the low 32 bits are the result, so only a split shift can overflow.
        if fits(reach(with_zero_point, wide_shift)):
            rounding, output_zp = with_zero_point, 0
        elif (shift > wide_shift).any() and not fits(reach(rounding, wide_shift)):
            return None
    multiplier, shift, rounding, wide_shift = (
        a.astype(np.int64) for a in (multiplier, shift, rounding, wide_shift)
    )
    return ConstantRescale(
        op,
        isa.is_x86,
        input_zp,
        output_zp,
        multiplier,
        shift,
        rounding,
        wide_shift,
        rounds_down,
        exponent,
        limits,
        bounds,
    )
