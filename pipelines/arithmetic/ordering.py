"""Maxima and minima of many elements, taken over integer keys.

An integer maximum is the same in any order on any device. IREE's float one starts from the largest finite
value instead of infinity, and treats NaN as each back end pleases.
"""

from dataclasses import dataclass

from ...core.graph import DType
from ..ir.numbers import Num, literal
from ..ir.registers import register_dtype


@dataclass(frozen=True)
class Extreme:
    dtype: DType
    greatest: bool = True
    ignores_nan: bool = False

    @property
    def key_dtype(self) -> DType:
        return DType.INT32 if self.dtype.is_float else register_dtype(self.dtype)

    @property
    def loser(self) -> int:
        """The key that any other beats. For floats, both ends of the range stand for NaN."""
        return self.key_dtype.range[0 if self.greatest else 1]

    def start(self, lanes: int | None = None) -> Num:
        return literal(self.loser, self.key_dtype.mlir, lanes)

    def key(self, value: Num) -> Num:
        if not self.dtype.is_float:
            return value
        bits = value.bitcast("i32")
        is_nan = (bits & 0x7FFFFFFF) > 0x7F800000
        return is_nan.select(self.loser if self.ignores_nan else ~self.loser, _mirror_negatives(bits))

    def position_key(self, value: Num) -> Num:
        """A key under which -0.0 ties with 0.0, as ARGMAX needs."""
        key = self.key(value)
        return key.equals(-1).select(0, key) if self.dtype.is_float else key

    def better(self, first: Num, second: Num) -> Num:
        return first.at_least(second) if self.greatest else first.at_most(second)

    def value(self, key: Num) -> Num:
        return _mirror_negatives(key).bitcast("f32") if self.dtype.is_float else key


def _mirror_negatives(bits: Num) -> Num:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
