"""A `Num` whose values are known while compiling, so that the element rules can run in numpy.

Each primitive gives the bits that the `arith` or `math` op of its name gives.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.graph import DType
from .numbers import Num, Operand, bits_of


class TargetDependent(Exception):
    """Each target approximates this function in its own way, so no one result is the kernels'."""


def _numpy_type(element: str) -> np.dtype[Any]:
    dtype = DType.from_mlir(element)
    assert dtype is not None
    return dtype.numpy


def _unsigned(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def _leading_zeros(values: np.ndarray) -> np.ndarray:
    smeared, bits = _unsigned(values), 8 * values.itemsize
    for step in range(bits.bit_length() - 1):
        smeared = smeared | (smeared >> (1 << step))
    return bits - np.bitwise_count(smeared)


def _fused_multiply_add(x: np.ndarray, factor: np.ndarray, addend: np.ndarray) -> np.ndarray:
    """The product is exact in float64. The sum is rounded to odd, so that f32 sees one rounding."""
    product = x.astype(np.float64) * factor
    total = np.asarray(product + addend)
    addend_part = total - product
    lost = (product - (total - addend_part)) + (addend - addend_part)
    must_step = np.isfinite(total) & (lost != 0) & (_unsigned(total) & 1 == 0)
    return np.where(must_step, np.nextafter(total, np.copysign(np.inf, lost)), total)


_PRIMITIVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("arith.addi", "arith.addf"), np.add),
    **dict.fromkeys(("arith.subi", "arith.subf"), np.subtract),
    **dict.fromkeys(("arith.muli", "arith.mulf"), np.multiply),
    "arith.andi": np.bitwise_and,
    "arith.divf": np.divide,
    "arith.divsi": lambda x, y: (x - np.fmod(x, y)) // y,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.negf": np.negative,
    "arith.ori": np.bitwise_or,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": lambda x, amount: _unsigned(x) >> _unsigned(amount),
    "arith.xori": np.bitwise_xor,
    "math.absf": np.abs,
    "math.ceil": np.ceil,
    "math.ctlz": _leading_zeros,
    "math.floor": np.floor,
    "math.fma": _fused_multiply_add,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "math.sqrt": np.sqrt,
}


class Known(Num):
    __slots__ = ("array",)

    def __init__(self, values: Any, element: str) -> None:
        """Integers keep their low bits."""
        array = np.asarray(values).astype(_numpy_type(element), copy=False)
        if element in ("i4", "i48"):
            spare = 8 * array.itemsize - bits_of(element)
            array = np.asarray((array << spare) >> spare)
        super().__init__(None, element)
        self.array = array

    def like(self, value: float) -> "Known":
        if self.is_float:
            return Known(float(value), self.element)
        return Known(np.uint64(int(value) % (1 << bits_of(self.element))), self.element)

    def _array_of(self, operand: Operand) -> np.ndarray:
        return array_of(operand if isinstance(operand, Num) else self.like(operand))

    def apply(self, name: str, *others: Operand) -> "Known":
        if name not in _PRIMITIVES:
            raise TargetDependent(name)
        return Known(_PRIMITIVES[name](self.array, *map(self._array_of, others)), self.element)

    def to(self, element: str) -> "Known":
        return Known(self.array & 1 if element == "i1" != self.element else self.array, element)

    def zero_extend(self, element: str) -> "Known":
        return Known(_unsigned(self.array) & ((1 << bits_of(self.element)) - 1), element)

    def bitcast(self, element: str) -> "Known":
        return Known(self.array.view(_numpy_type(element)), element)

    def compare(self, predicate: str, other: Operand) -> "Known":
        if predicate == "unordered":
            return Known(np.isnan(self.array) | np.isnan(self._array_of(other)), "i1")
        return Known(getattr(operator, predicate)(self.array, self._array_of(other)), "i1")

    def select(self, when_true: Operand, when_false: Operand) -> "Known":
        typed = when_true if isinstance(when_true, Known) else when_false
        assert isinstance(typed, Known)
        return Known(np.where(self.array, *map(typed._array_of, (when_true, when_false))), typed.element)


def array_of(number: Num) -> np.ndarray:
    assert isinstance(number, Known)
    return number.array
