"""The kernel of CONV2D, CONV3D, TRANSPOSE_CONV2D and MATMUL.

A workgroup stages a tile of pixels. For each block of filters it then sums a few pixels at a time in
registers, and takes the sums straight through the group's tail.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from iree.compiler import ir

from ....core.graph import DType, TensorType
from ...analysis.contractions import Contraction, flattened
from ...analysis.fusion import Group
from ...ir import tensors, vectors
from ...ir.constants import tensor_constant
from ...ir.control import (
    accumulate,
    at_most,
    ceil_div,
    dot,
    fold,
    loop,
    piece_start,
    ravel,
    strides_of,
    unravel,
    when,
)
from ...ir.numbers import Index, Num, index, literal
from ...ir.ops import type_of
from ..blocks import Blocks
from ..epilogue.evaluation import Tail
from ..frame import Buffer, Kernel, stored_kind
from ..isa import FLOAT_DOT, LONG_DOT, Dot, Isa
from ..tiling import Problem, tile_dense
from .staging import Encoding, encoding_for, stage_tile
from .sums import Bias, multiply_tile

# This many products of an i16 and an i8 less its zero point cannot overflow 32 bits.
_PRODUCTS_IN_32_BITS = 256
# Weights used for no more pixels than this cost more to fetch than to widen.
_FEW_PIXELS = 2


def _choose_dot(isa: Isa, found: Contraction) -> Dot:
    if found.is_float:
        return FLOAT_DOT
    if type_of(found.op.operands[1]).dtype.bits > 8:
        return LONG_DOT
    if isa.byte_dot and found.op.input.dtype is DType.INT8 and _fits_bytes(found.weights):
        return isa.byte_dot
    return isa.word_dot


def _fits_bytes(weights: np.ndarray | None) -> bool:
    return (
        weights is not None and weights.dtype.kind == "i" and weights.min() >= -128 and weights.max() <= 127
    )


@dataclass(frozen=True)
class _Run:
    """The sum goes over `outer` taps, and for each over `length` activations that lie side by side."""

    outer: tuple[int, ...]
    length: int
    group: int

    @property
    def steps(self) -> int:
        return ceil_div(self.length, self.group)


def _run_of(found: Contraction, product: Dot) -> _Run:
    *outer, last = found.window
    taps = tuple(axis.taps for axis in outer)
    if last.dilation == 1:
        return _Run(taps, last.taps * found.channels, product.group)
    return _Run((*taps, last.taps), found.channels, product.group)


@dataclass(frozen=True)
class _Weights:
    """A step's weights for a block of a set start at `set*set_stride + block_offset + step*step_stride`."""

    buffer: Buffer
    set_stride: int
    step_stride: int
    # None where the weights lie as the model has them, a row of all filters for each step.
    block_stride: int | None


class DenseKernel:
    def __init__(self, kernel: Kernel, group: Group, found: Contraction) -> None:
        self._kernel, self._group = kernel, group
        self._bounds = found.bounds()
        self._dot = product = _choose_dot(kernel.isa, found)
        self._flushes = (
            found.op.output.dtype is DType.INT48
            and product is not LONG_DOT
            and found.largest_sum() >= 1 << 31
        )
        found = flattened(found)
        self._encoding: Encoding = encoding_for(found, product)
        self._run = _run_of(found, product)
        self._weights_in_place = (
            found.weights is None
            and found.op.name == "tosa.matmul"
            and found.is_float
            and found.filters >= kernel.isa.lanes
        )
        self._staged = (
            any(axis.is_padded for axis in found.window)
            or stored_kind(found.op.input.dtype) != product.operand
            or self._encoding.offset != 0
            or self._run.length % product.group != 0
        )
        phases = found.weight_sets if found.spread else 1
        problem = Problem(
            kernel.isa,
            product,
            found.window,
            found.batch,
            found.channels,
            found.filters,
            kernel.threaded,
            self._staged,
            phases,
        )
        tiling = tile_dense(replace(problem, widest=found.filters) if self._weights_in_place else problem)
        self._found, self._tiling = found, tiling
        self._blocks = Blocks(found.filters, tiling.vectors * kernel.isa.lanes)

    @property
    def cycles(self) -> float:
        return self._tiling.cycles

    def build(self) -> None:
        kernel, found, tiling = self._kernel, self._found, self._tiling
        weights = self._place_weights()
        phases = found.weight_sets if found.spread else 1
        all_blocks = phases * self._blocks.count
        tiles = [ceil_div(axis.outputs, extent) for axis, extent in zip(found.window, tiling.extents)]
        with kernel.workgroups([ceil_div(all_blocks, tiling.blocks_each), found.batch, *tiles]) as grid:
            piece, batch, *tile = grid
            origins = [
                piece_start(t, e, axis.outputs) for t, e, axis in zip(tile, tiling.extents, found.window)
            ]
            source, strides = self._activations(batch, origins)
            tail = Tail(kernel, self._group, self._blocks, self._bounds)
            bias = Bias(kernel, found, self._blocks, self._padding_sums())
            area = math.prod(tiling.extents)
            with (
                loop(piece * tiling.blocks_each, at_most((piece + 1) * tiling.blocks_each, all_blocks)) as at,
                loop(0, ceil_div(area, tiling.pixels)) as strip,
            ):
                phase, block = unravel(at, [phases, self._blocks.count])
                weight_set = phase if found.spread or found.weight_sets == 1 else batch
                first = piece_start(strip, tiling.pixels, area)
                pixels = self._pixels(first)
                steps = [axis.stride * stride for axis, stride in zip(found.window, strides)]
                rows = [source.shifted(dot(pixel, steps)) for pixel in pixels]
                start = bias.start(weight_set, block, self._dot.accumulator)
                sums = self._sum(
                    rows, strides, self._block_weights(weights, weight_set, block), weights, start, phase
                )
                for pixel, total in zip(pixels, sums):
                    row, inside = self._output_row(batch, [o + p for o, p in zip(origins, pixel)], phase)
                    with when(inside):
                        tail.finish(row, block, bias.finish(total, block))

    def _pixels(self, first: Index) -> list[list[Index]]:
        """The positions in the tile of the pixels that the registers hold."""
        extents, count = self._tiling.extents, self._tiling.pixels
        if extents[-1] % count:
            return [unravel(first + pixel, extents) for pixel in range(count)]
        *outer, column = unravel(first, extents)
        return [[*outer, column + pixel] for pixel in range(count)]

    def _activations(self, batch: Index, origins: Sequence[Index]) -> tuple[Buffer, list[int]]:
        """Where the tile's first window starts, and the stride of each spatial axis there."""
        found, extents = self._found, self._tiling.extents
        if self._staged:
            spans = [axis.span(extent) for axis, extent in zip(found.window, extents)]
            staged = stage_tile(self._kernel, found, self._encoding, batch, origins, extents)
            return staged, strides_of([*spans, found.channels])[:-1]
        corner = [batch, *(origin * axis.stride for origin, axis in zip(origins, found.window))]
        start = dot(corner, found.source.strides) + found.source.offset
        return self._kernel.input(found.source.value).shifted(start), list(found.source.strides[1:])

    def _padding_sums(self) -> np.ndarray | None:
        """What staged zero points add to the sums, for each set and filter."""
        found = self._found
        if not self._encoding.padding or found.weights is None:
            return None
        totals = found.arrange(found.weights).reshape(found.weight_sets, -1, found.filters).sum(1)
        return totals * self._encoding.padding

    def _pack(self, weights: np.ndarray, absent: int) -> np.ndarray:
        """As [sets, blocks, outer taps, steps, filters of the block, group]."""
        found, run = self._found, self._run
        runs = found.arrange(weights, absent).reshape(found.weight_sets, -1, run.length, found.filters)
        runs = np.pad(runs, [(0, 0), (0, 0), (0, -run.length % run.group), (0, 0)], constant_values=absent)
        grouped = runs.reshape(found.weight_sets, -1, run.group, found.filters)
        return self._blocks.pack(grouped).transpose(1, 0, 2, 4, 3)

    def _place_weights(self) -> _Weights:
        found, kernel = self._found, self._kernel
        if self._weights_in_place:
            return _Weights(
                kernel.input(found.op.operands[1]), found.channels * found.filters, found.filters, None
            )
        if found.weights is None:
            buffer = kernel.input(self._pack_at_run_time(found.op.operands[1]))
        else:
            uses = found.op.output.size // found.filters // found.weight_sets
            as_bytes = uses <= _FEW_PIXELS and _fits_bytes(found.weights)
            buffer = kernel.constant(self._pack(found.weights, 0), "i8" if as_bytes else self._dot.operand)
        step_stride = self._blocks.width * self._run.group
        block_stride = math.prod(self._run.outer) * self._run.steps * step_stride
        return _Weights(buffer, self._blocks.count * block_stride, step_stride, block_stride)

    def _pack_at_run_time(self, weights: ir.Value) -> ir.Value:
        """The same packing, by a portable gather."""
        source = type_of(weights)
        places = self._pack(np.arange(source.size).reshape(source.shape), -1).reshape(-1)
        flat = tensors.reshape(weights, (source.size,))
        zero_point = 0 if self._found.is_float else self._found.op.scalar(-1)
        return tensors.pointwise(
            TensorType(places.shape, DType(self._dot.operand)),
            [tensor_constant(places, DType.INT32)],
            lambda place: (place < 0).select(0, tensors.element(flat, [place.at_least(0)]) - zero_point),
        )

    def _block_weights(self, weights: _Weights, weight_set: Index, block: Index) -> Buffer:
        offset = self._blocks.start(block) if weights.block_stride is None else block * weights.block_stride
        return weights.buffer.shifted(weight_set * weights.set_stride + offset)

    def _skipped_taps(self, phase: Index) -> list[Index]:
        """Some phases lack their first tap. Its zero weight will do for integers, but not for infinities."""
        found = self._found
        if not found.spread or not found.is_float:
            return [0] * len(found.window)
        phases = unravel(phase, [spread.phases for spread in found.spread])
        return [
            (index(p) + (axis.taps - 1) * spread.phases >= spread.taps).to("i32").to("index")
            if spread.taps % spread.phases
            else 0
            for p, axis, spread in zip(phases, found.window, found.spread)
        ]

    def _sum(
        self,
        rows: list[Buffer],
        strides: list[int],
        block: Buffer,
        weights: _Weights,
        start: list[Num],
        phase: Index,
    ) -> list[Num]:
        """For each pixel, its sums across the block."""
        run, product, lanes = self._run, self._dot, self._kernel.isa.lanes
        tap_strides = [axis.dilation * stride for axis, stride in zip(self._found.window, strides)]
        skipped = self._skipped_taps(phase)

        def multiply(taps: list[Index], step: Index, totals: list[Num]) -> list[Num]:
            at = block.shifted((ravel(taps, run.outer) * run.steps + step) * weights.step_stride)
            return multiply_tile(product, rows, dot(taps, tap_strides) + step * run.group, at, totals)

        def flushed(taps: list[Index], first: Index, totals: list[Num]) -> list[Num]:
            zeros = [literal(0, "i32", lanes)] * len(totals)
            stop = at_most(first + _PRODUCTS_IN_32_BITS // run.group, run.steps)
            partial = fold(first, stop, zeros, lambda step, sums: multiply(taps, step, sums))
            return [total + part.to("i64") for total, part in zip(totals, partial)]

        def over_taps(taps: list[Index], totals: list[Num]) -> list[Num]:
            depth = len(taps)
            if depth < len(run.outer):
                count, inner = run.outer[depth], math.prod(run.outer[depth + 1 :]) * run.steps
                return accumulate(
                    skipped[depth], count, totals, lambda tap, t: over_taps([*taps, tap], t), count, inner
                )
            if self._flushes:
                chunk = _PRODUCTS_IN_32_BITS // run.group
                return fold(0, run.steps, totals, lambda first, t: flushed(taps, first, t), chunk)
            first = skipped[-1] * self._found.channels
            return accumulate(first, run.steps, totals, lambda step, t: multiply(taps, step, t), run.steps)

        totals = over_taps([], [part.to("i64") if self._flushes else part for part in start] * len(rows))
        return [vectors.join(totals[at : at + len(start)]) for at in range(0, len(totals), len(start))]

    def _output_row(self, batch: Index, position: list[Index], phase: Index) -> tuple[Index, Num | None]:
        """The row of the result that a pixel is, and whether it is in the result at all."""
        found = self._found
        if not found.spread:
            return ravel([batch, *position], [found.batch, *(axis.outputs for axis in found.window)]), None
        phases = unravel(phase, [spread.phases for spread in found.spread])
        y, x = (index(at * s.phases + p + s.first) for at, p, s in zip(position, phases, found.spread))
        height, width = (spread.outputs for spread in found.spread)
        return ravel([batch, y, x], [found.batch, height, width]), (y >= 0) & (y < height) & (x >= 0) & (
            x < width
        )
