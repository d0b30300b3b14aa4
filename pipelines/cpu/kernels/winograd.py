"""3x3 convolution by Winograd's F(2x2, 3x3): 16 products for each square of four outputs, in place of 36.

With integers it is exact: the weights' transform is doubled along each axis so that it has no halves, and
the result is divided by four. With floats it is the kind of transform that `local_bound = false` permits.
"""

from collections.abc import Sequence

import numpy as np

from ....core.graph import DType
from ...analysis.contractions import Contraction
from ...analysis.fusion import Group
from ...ir import vectors
from ...ir.control import accumulate, at_most, ceil_div, loop, piece_start, ravel, unravel
from ...ir.numbers import Index, Num, literal
from ..blocks import Blocks
from ..epilogue.evaluation import Tail
from ..frame import Buffer, Kernel
from ..isa import FLOAT_DOT
from ..tiling import Problem, tile_winograd
from .staging import encoding_for, stage_tile
from .sums import Bias, multiply_tile

_POINTS = 16
_DOUBLED_WEIGHT_TRANSFORM = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]])
_FEWEST_CHANNELS = 16


def suits_winograd(found: Contraction) -> bool:
    op = found.op
    if op.name != "tosa.conv2d" or found.weights is None or found.channels < _FEWEST_CHANNELS:
        return False
    if any((axis.taps, axis.stride, axis.dilation) != (3, 1, 1) or axis.outputs < 2 for axis in found.window):
        return False
    if op.input.dtype is DType.FP32:
        return not op.get("local_bound") and bool(np.abs(found.weights).max() < 1e37)
    return op.input.dtype is DType.INT8 and 4 * found.largest_sum() < 1 << 31


def _input_transform(d: Sequence[Num]) -> list[Num]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _output_transform(m: Sequence[Num]) -> list[Num]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


class WinogradKernel:
    def __init__(self, kernel: Kernel, group: Group, found: Contraction) -> None:
        self._kernel, self._group, self._found = kernel, group, found
        self._dot = FLOAT_DOT if found.is_float else kernel.isa.word_dot
        self._tiling = tiling = tile_winograd(
            Problem(
                kernel.isa,
                self._dot,
                found.window,
                found.batch,
                found.channels,
                found.filters,
                kernel.threaded,
            )
        )
        self._blocks = Blocks(found.filters, tiling.vectors * kernel.isa.lanes)
        self._grid = [ceil_div(extent, 2) for extent in tiling.extents]
        self._squares = self._grid[0] * self._grid[1]
        self._steps = ceil_div(found.channels, self._dot.group)
        # One spare vector keeps the 16 planes from sharing cache sets, and is what an odd last pair reads.
        self._plane = self._squares * found.channels + 2 * kernel.isa.lanes

    @property
    def cycles(self) -> float:
        return self._tiling.cycles

    def build(self) -> None:
        kernel, found, tiling, blocks = self._kernel, self._found, self._tiling, self._blocks
        weights = kernel.constant(self._transformed_weights(), self._dot.operand)
        tiles = [ceil_div(axis.outputs, extent) for axis, extent in zip(found.window, tiling.extents)]
        with kernel.workgroups([ceil_div(blocks.count, tiling.blocks_each), found.batch, *tiles]) as grid:
            piece, batch, *tile = grid
            origins = [
                piece_start(t, e, axis.outputs) for t, e, axis in zip(tile, tiling.extents, found.window)
            ]
            products = kernel.scratch(self._dot.accumulator, _POINTS * tiling.pixels * blocks.width)
            staged = stage_tile(kernel, found, encoding_for(found, self._dot), batch, origins, tiling.extents)
            transformed = self._transform_inputs(staged)
            tail, bias = Tail(kernel, self._group, blocks, found.bounds()), Bias(kernel, found, blocks, None)
            with (
                loop(
                    piece * tiling.blocks_each, at_most((piece + 1) * tiling.blocks_each, blocks.count)
                ) as block,
                loop(0, ceil_div(self._squares, tiling.pixels)) as strip,
            ):
                first = piece_start(strip, tiling.pixels, self._squares)
                own = weights.shifted(block * (_POINTS * self._steps * blocks.width * self._dot.group))
                self._multiply(transformed.shifted(first * found.channels), own, products)
                with loop(0, tiling.pixels) as square:
                    y, x = (origin + at for origin, at in zip(origins, self._corner(first + square)))
                    start = vectors.join(bias.start(0, block, self._dot.accumulator))
                    for (down, across), total in self._outputs(products.shifted(square * blocks.width)):
                        row = ravel([batch, y + down, x + across], found.op.output.shape[:3])
                        tail.finish(row, block, bias.finish(total + start, block))

    def _corner(self, square: Index) -> list[Index]:
        position = unravel(square, self._grid)
        return [piece_start(at, 2, extent) for at, extent in zip(position, self._tiling.extents)]

    def _transformed_weights(self) -> np.ndarray:
        """As [blocks, points, steps, filters of the block, group]."""
        found, group = self._found, self._dot.group
        assert found.weights is not None
        taps = found.arrange(found.weights)[0].astype(np.float64)
        rows = np.tensordot(_DOUBLED_WEIGHT_TRANSFORM, taps, (1, 1))
        points = np.tensordot(_DOUBLED_WEIGHT_TRANSFORM, rows, (1, 1)) / (4 if found.is_float else 1)
        padded = np.pad(points, [(0, 0), (0, 0), (0, -found.channels % group), (0, 0)])
        return self._blocks.pack(padded.reshape(_POINTS, -1, group, found.filters)).swapaxes(-1, -2)

    def _transform_inputs(self, staged: Buffer) -> Buffer:
        """As [points, squares, channels]."""
        channels, lanes = self._found.channels, self._kernel.isa.lanes * (1 if self._found.is_float else 2)
        pieces = Blocks(channels, lanes if channels >= lanes else _FEWEST_CHANNELS)
        transformed = self._kernel.scratch(staged.kind, _POINTS * self._plane)
        width = self._tiling.extents[1] + 2
        with loop(0, self._squares) as square, loop(0, pieces.count) as piece:
            y, x = self._corner(square)
            source = staged.shifted((y * width + x) * channels + pieces.start(piece))
            destination = transformed.shifted(square * channels + pieces.start(piece))
            rows = [
                _input_transform([source.load((i * width + j) * channels, pieces.width) for j in range(4)])
                for i in range(4)
            ]
            for j, column in enumerate(zip(*rows)):
                for i, value in enumerate(_input_transform(column)):
                    destination.store(value, (i * 4 + j) * self._plane)
        return transformed

    def _multiply(self, transformed: Buffer, weights: Buffer, products: Buffer) -> None:
        """A small matrix product at each point, left in `products` as [points, squares, filters]."""
        lanes, product, count = self._kernel.isa.lanes, self._dot, self._tiling.pixels * self._tiling.vectors
        with loop(0, _POINTS) as point:
            plane = transformed.shifted(point * self._plane)
            rows = [plane.shifted(square * self._found.channels) for square in range(self._tiling.pixels)]

            def step(at: Index, totals: list[Num]) -> list[Num]:
                own = weights.shifted((point * self._steps + at) * (self._blocks.width * product.group))
                return multiply_tile(product, rows, at * product.group, own, totals)

            zeros = [literal(0, product.accumulator, lanes)] * count
            totals = accumulate(0, self._steps, zeros, step, self._steps)
            for at, total in enumerate(totals):
                products.store(total, (point * count + at) * lanes)

    def _outputs(self, products: Buffer) -> list[tuple[tuple[int, int], Num]]:
        width = self._blocks.width
        stride = self._tiling.pixels * width
        rows = [
            _output_transform([products.load((i * 4 + j) * stride, width) for j in range(4)])
            for i in range(4)
        ]
        return [
            ((down, across), total if self._found.is_float else total >> 2)
            for across, column in enumerate(zip(*rows))
            for down, total in enumerate(_output_transform(column))
        ]
