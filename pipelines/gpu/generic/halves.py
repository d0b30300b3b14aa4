"""64-bit integers across loops and branches, on devices without them.

IREE emulates their arithmetic exactly, but cannot carry one out of a region. Two 32-bit halves can be.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ...ir.numbers import Num


@dataclass(frozen=True)
class SplitI64:
    is_split: bool

    def pack(self, values: Sequence[Num]) -> list[Num]:
        if not self.is_split:
            return list(values)
        return [half.to("i32") for value in values for half in (value, value.shift_right_unsigned(32))]

    def unpack(self, carried: Sequence[Num]) -> list[Num]:
        if not self.is_split:
            return list(carried)
        wide = [half.zero_extend("i64") for half in carried]
        return [low | (high << 32) for low, high in zip(wide[::2], wide[1::2])]
