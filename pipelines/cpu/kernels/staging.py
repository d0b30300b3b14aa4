"""Bringing a tile's activations into scratch memory: padded, and in the type that the dot product takes."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ...analysis.contractions import Contraction
from ...analysis.windows import Axis
from ...ir.control import ceil_div, clip, dot, loop, ravel, when
from ...ir.numbers import Index, Num, index, literal
from ..frame import Buffer, Frame
from ..isa import Dot


@dataclass(frozen=True)
class Encoding:
    """An activation is staged as its value plus `offset`. Padding is staged as the zero point is."""

    element: str
    offset: int
    padding: int

    def encode(self, loaded: Num) -> Num:
        return loaded.to(self.element) + self.offset if self.offset else loaded.to(self.element)


def encoding_for(conv: Contraction, product: Dot) -> Encoding:
    # Bytes have no room to lose the zero point. The bias takes it instead.
    offset = product.byte_offset if product.operand == "i8" else -conv.zero_point
    return Encoding(product.operand, offset, conv.zero_point + offset)


def stage_tile(
    frame: Frame,
    conv: Contraction,
    encoding: Encoding,
    batch: Index,
    origins: Sequence[Index],
    extents: Sequence[int],
) -> Buffer:
    """All that the tile's outputs read, as a dense [*spans, channels] block."""
    spans = [axis.span(extent) for axis, extent in zip(conv.window, extents)]
    lanes = frame.isa.lanes * (1 if conv.is_float else 2)
    # Whole vectors of padding, and the last group of products, reach past the end.
    scratch = frame.scratch(encoding.element, math.prod(spans) * conv.channels + 2 * lanes)
    source = frame.buffer(conv.source.value).shifted(batch * conv.source.strides[0] + conv.source.offset)
    firsts = [origin * axis.stride - axis.before for origin, axis in zip(origins, conv.window)]
    valid = [_valid_part(axis, first, span) for axis, first, span in zip(conv.window, firsts, spans)]
    row_length = spans[-1] * conv.channels
    left, right = (column * conv.channels for column in valid[-1])

    def pad(row: Buffer, start: Index, stop: Index) -> None:
        with loop(start, stop, lanes) as at:
            row.store(literal(encoding.padding, encoding.element, lanes), at)

    with ExitStack() as loops:
        position = [loops.enter_context(loop(0, span)) for span in spans[:-1]]
        row = scratch.shifted(ravel(position, spans[:-1]) * row_length)
        start, stop = left, right
        for axis, at, (low, high) in zip(conv.window, position, valid):
            if axis.is_padded:
                inside = (index(at) >= low) & (index(at) < high)
                start, stop = inside.select(index(start), 0), inside.select(index(stop), 0)
        # Padding first: its last vector may spill over what the copy, or the next row, then writes.
        if conv.window[-1].before:
            pad(row, 0, start)
        if any(axis.is_padded for axis in conv.window):
            pad(row, stop, row_length)
        corner = [first + at for first, at in zip(firsts, [*position, 0])]
        shortest = _fewest_valid_columns(conv.window[-1], extents[-1]) * conv.channels
        width = min(lanes, 1 << (shortest.bit_length() - 1))
        _copy(source.shifted(dot(corner, conv.source.strides[1:])), row, start, stop, width, encoding)
    return scratch


def _copy(source: Buffer, row: Buffer, start: Index, stop: Index, width: int, encoding: Encoding) -> None:
    def move(at: Index) -> None:
        row.store(encoding.encode(source.load(at, width)), at)

    with when(
        None if isinstance(start, int) and isinstance(stop, int) and start < stop else index(start) < stop
    ):
        with loop(start, stop - width, width) as at:
            move(at)
        move(stop - width)


def _valid_part(axis: Axis, first: Index, span: int) -> tuple[Index, Index]:
    low = clip(0 - first, 0, span) if axis.before else 0
    return low, clip(axis.size - first, 0, span) if axis.is_padded else span


def _fewest_valid_columns(axis: Axis, extent: int) -> int:
    origins = {min(piece * extent, axis.outputs - extent) for piece in range(ceil_div(axis.outputs, extent))}
    firsts = (origin * axis.stride - axis.before for origin in origins)
    counts = (min(first + axis.span(extent), axis.size) - max(first, 0) for first in firsts)
    return min((count for count in counts if count > 0), default=1)
