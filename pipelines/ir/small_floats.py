"""bf16 and fp8 as integer bit patterns, since no back end of IREE converts all of them correctly."""

from dataclasses import dataclass

from ...core.graph import DType
from .numbers import Num

_INFINITY = 0x7F800000
_NAN = 0x7FC00000


@dataclass(frozen=True)
class Format:
    mantissa_bits: int
    bias: int
    # The first magnitude past the finite ones: infinity, or NaN where the format has no infinity.
    overflow: int
    nan: int

    @property
    def dropped_bits(self) -> int:
        return 23 - self.mantissa_bits

    @property
    def rebias(self) -> int:
        return (127 - self.bias) << 23

    @property
    def least_subnormal(self) -> float:
        return 2.0 ** (1 - self.bias - self.mantissa_bits)


FORMATS = {
    DType.BF16: Format(7, 127, 0x7F80, 0x7FC0),
    DType.FP8E4M3: Format(3, 7, 0x7F, 0x7F),
    DType.FP8E5M2: Format(2, 15, 0x7C, 0x7E),
}
# f16 too, for devices that lack it.
_LAYOUTS = FORMATS | {DType.FP16: Format(10, 15, 0x7C00, 0x7E00)}


def decode(bits: Num, dtype: DType) -> Num:
    if dtype is DType.BF16:
        return (bits << 16).bitcast("f32")
    layout = _LAYOUTS[dtype]
    sign = 1 << (dtype.bits - 1)
    magnitude = bits & (sign - 1)
    subnormal = (magnitude.to("f32") * layout.least_subnormal).bitcast("i32")
    wide = (magnitude << layout.dropped_bits) + layout.rebias
    wide = (magnitude < (1 << layout.mantissa_bits)).select(subnormal, wide)
    wide = (magnitude >= layout.overflow).select(_NAN, wide)
    if layout.overflow != layout.nan:
        wide = magnitude.equals(layout.overflow).select(_INFINITY, wide)
    return (wide | ((bits & sign) << (32 - dtype.bits))).bitcast("f32")


def encode(value: Num, dtype: DType) -> Num:
    """Round to nearest even, without saturating."""
    layout = _LAYOUTS[dtype]
    bits = value.bitcast("i32")
    magnitude = bits & 0x7FFFFFFF
    finite = magnitude.at_most(_INFINITY)
    narrow = _shift_rounding_to_even(finite - layout.rebias, finite.like(layout.dropped_bits))
    if layout.rebias:
        below_normal = (128 - layout.bias) - (finite >> 23)
        significand = (finite & 0x7FFFFF) | 0x800000
        subnormal = _shift_rounding_to_even(significand, (below_normal + layout.dropped_bits).clip(1, 30))
        narrow = (below_normal > 0).select(subnormal, narrow)
    narrow = (magnitude > _INFINITY).select(layout.nan, narrow.at_most(layout.overflow))
    return narrow | (bits.shift_right_unsigned(31) << (dtype.bits - 1))


def _shift_rounding_to_even(value: Num, amount: Num) -> Num:
    just_under_half = (value.like(1) << (amount - 1)) - 1
    return (value + just_under_half + ((value >> amount) & 1)) >> amount
