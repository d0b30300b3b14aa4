"""Where a kernel finds an operand's element, given the position of the element that it is computing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...core.graph import Shape
from ..ir.control import dot, strides_of, unravel
from ..ir.numbers import Index
from ..ir.ops import Op


@dataclass(frozen=True)
class Access:
    """A walk through memory in the result's order, as nested runs of (length, stride), outermost first."""

    runs: tuple[tuple[int, int], ...]
    offset: int = 0

    @property
    def inner_length(self) -> int:
        return self.runs[-1][0]

    @property
    def inner_stride(self) -> int:
        return self.runs[-1][1]

    def row_start(self, row: Index, channels: int) -> Index:
        """`channels` divides the inner run, so a row is evenly spaced in memory."""
        runs = [*self.runs[:-1], (self.inner_length // channels, self.inner_stride * channels)]
        lengths, strides = zip(*runs)
        return dot(unravel(row, lengths), strides) + self.offset if any(strides) else self.offset


def strided(shape: Shape, strides: Sequence[int], offset: int = 0) -> Access:
    runs: list[tuple[int, int]] = []
    for length, stride in zip(shape, strides):
        if length == 1:
            continue
        if runs and runs[-1][1] == stride * length:
            length *= runs.pop()[0]
        runs.append((length, stride))
    return Access(tuple(runs) or ((1, 0),), offset)


def broadcast(operand: Shape, result: Shape) -> Access:
    if math.prod(operand) == 1:
        return strided(result, [0] * len(result))
    aligned = (1,) * (len(result) - len(operand)) + operand
    return strided(result, [0 if size == 1 else stride for size, stride in zip(aligned, strides_of(aligned))])


def through_view(op: Op) -> Access:
    """The walk through the input of a REVERSE, SLICE, TILE or TRANSPOSE that gives its result."""
    strides = strides_of(op.input.shape)
    if op.name == "tosa.reverse":
        axis = op["axis"]
        last = (op.input.shape[axis] - 1) * strides[axis]
        return strided(op.output.shape, [-s if at == axis else s for at, s in enumerate(strides)], last)
    if op.name == "tosa.tile":
        shape = tuple(size for pair in zip(op.sizes(1), op.input.shape) for size in pair)
        return strided(shape, [stride for own in strides for stride in (0, own)])
    if op.name == "tosa.transpose":
        return strided(op.output.shape, [strides[axis] for axis in op["perms"]])
    return strided(
        op.output.shape, strides, sum(start * stride for start, stride in zip(op.sizes(1), strides))
    )
