"""A quantised ADD or SUB, with its RESCALEs, as two dot products, where that gives the very same bytes.

The result is nearly `floor(a*A + b*B + C)` of the two bytes. There are only 65,536 pairs of them, so
compiling tries them all, and looks for a `C` that is right for each.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from ....core.graph import DType
from ...analysis.contractions import Bounds
from ...arithmetic import quantised
from ...ir import vectors
from ...ir.known import Known, array_of
from ...ir.numbers import Num
from ...ir.ops import Op
from ..isa import Isa
from .rescale import ALL_LANES, Table

# Each factor is a word with this many bits of fraction, and a word of further bits.
_HIGH_BITS, _LOW_BITS = 12, 15
_BITS = _HIGH_BITS + _LOW_BITS
_LARGEST_FACTOR = (1 << 15 - _HIGH_BITS) - 1
_SIGNS = {"tosa.add": 1, "tosa.sub": -1}
_BYTES = np.arange(-128, 128)


@dataclass(frozen=True)
class ByteSum:
    isa: Isa
    # The two ops that read the bytes.
    readers: tuple[Op, Op]
    factors: np.ndarray
    addend: int
    bounds: Bounds

    def apply(self, a: Num, b: Num, table: Table) -> Num:
        pairs, lanes = (a & 0xFFFF) | (b << 16), self.isa.lanes

        def constant(name: str, values: np.ndarray) -> Num:
            return vectors.part(table(name, values, "i32", ALL_LANES), 0, lanes)

        def added(total: Num, pair: Num, name: str, factors: np.ndarray) -> Num:
            words = constant(name, factors.astype(np.int16).view(np.int32))
            return self.isa.word_dot.step(total, pair.bitcast("i16"), words.bitcast("i16"))

        high, low = np.divmod(self.factors, 1 << _LOW_BITS)
        whole, rest = np.divmod([self.addend], 1 << _LOW_BITS)
        parts = []
        for pair in (vectors.part(pairs, at, lanes) for at in range(0, vectors.lanes_of(pairs), lanes)):
            carry = added(constant("rest", rest), pair, "low", low) >> _LOW_BITS
            parts.append((added(carry, pair, "high", high) + constant("whole", whole)) >> _HIGH_BITS)
        return vectors.part(vectors.join(parts), 0, vectors.lanes_of(pairs)).clip(*self.bounds)


def plan_byte_sum(op: Op, members: Mapping[ir.Value, Op], isa: Isa, clamp: Bounds | None) -> ByteSum | None:
    """`op` is the last RESCALE, and `clamp` is what its only reader does to the result."""
    total = members.get(op.operands[0])
    if total is None or total.name not in _SIGNS or op.output.dtype is not DType.INT8:
        return None
    left, right = (_from_bytes(value, members) for value in total.operands)
    if not (left and right and _is_plain(op) and isa.word_dot.group == 2):
        return None
    sign, limits = _SIGNS[total.name], clamp or DType.INT8.range
    slopes = np.array([_scale([*left, op]), sign * _scale([*right, op])])
    if np.abs(slopes).max() > _LARGEST_FACTOR:
        return None
    factors = np.rint(np.ldexp(slopes, _BITS)).astype(np.int64)
    wanted = _through([op], _through(left, _BYTES)[:, None] + sign * _through(right, _BYTES)).clip(*limits)
    # The least addend that lifts each pair to its result. One more step would be too much.
    needed = (wanted << _BITS) - (factors[0] * _BYTES[:, None] + factors[1] * _BYTES)
    floors, ceilings = needed[wanted > limits[0]], needed[wanted < limits[1]] + (1 << _BITS)
    if not floors.size or not ceilings.size or floors.max() >= ceilings.min():
        return None
    return ByteSum(isa, (left[0], right[0]), factors, int(floors.max()), limits)


def _is_plain(op: Op) -> bool:
    if op.name != "tosa.rescale" or op["input_unsigned"] or op["output_unsigned"]:
        return False
    return all((value := op.constant(at)) is not None and value.size == 1 for at in range(1, 5))


def _from_bytes(value: ir.Value, members: Mapping[ir.Value, Op]) -> list[Op] | None:
    """The RESCALEs that make the value of a byte, in running order."""
    op = members.get(value)
    if op is None or not _is_plain(op):
        return None
    if op.input.dtype is DType.INT8:
        return [op]
    before = _from_bytes(op.operands[0], members)
    return before and [*before, op]


def _scale(rescales: list[Op]) -> float:
    return math.prod(math.ldexp(op.scalar(1), -op.scalar(2)) for op in rescales)


def _through(rescales: list[Op], values: np.ndarray) -> np.ndarray:
    x: Num = Known(values, "i32")
    for op in rescales:
        x = quantised.rescale(op, x, *(Known(op.scalar(at), "i32") for at in range(1, 5)))
    return array_of(x).astype(np.int64)
