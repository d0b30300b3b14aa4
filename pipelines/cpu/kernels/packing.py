"""A matrix product's weights: packed in the order of its steps, and widened in registers as they are read.

The order is [sets, blocks, steps, filters of the block, group].
"""

import math
from collections.abc import Callable

import numpy as np

from ....core.graph import DType, TensorType
from ...analysis.contractions import Contraction
from ...analysis.weights import Weights
from ...ir import vectors
from ...ir.control import ceil_div, loop
from ...ir.numbers import Index, Num
from ...ir.ops import type_of
from ...ir.registers import widen, wrap
from ..blocks import Blocks
from ..frame import Buffer, Frame
from ..stages import Packed, Work
from ..tiling import Tile
from .gemm import Gemm, fit_bytes, gemm_of

# Gives the vectors of a block's weights for one step.
Columns = Callable[[Index], list[Num]]

# Integer weights used for no more pixels than this cost more to fetch than to widen.
_FEW_PIXELS = 2
# With shorter blocks, their scales would outweigh what narrow weights save.
_SHORTEST_SCALED_BLOCK = 16
# Widening shares its ports with the products. From this many uses on, a block that fits is widened once.
_USES_WORTH_A_COPY = 3
_MOST_COPY_BYTES = 24 << 10


def packed_type(gemm: Gemm, blocks: Blocks) -> TensorType | None:
    """What run-time weights must be packed as, if they must."""
    if gemm.conv.weights is not None or gemm.weights_in_place:
        return None
    shape = (gemm.conv.weight_sets, blocks.count, gemm.all_steps, blocks.width, gemm.dot.group)
    return TensorType(shape, DType(gemm.dot.operand))


def _pack(gemm: Gemm, blocks: Blocks, weights: np.ndarray, dtype: np.dtype, absent: int = 0) -> np.ndarray:
    """A block at a time, so that large weights are copied only once."""
    conv, group = gemm.conv, gemm.dot.group
    runs = conv.arrange(weights, absent).reshape(conv.weight_sets, -1, gemm.run, conv.filters)
    packed = np.empty((conv.weight_sets, blocks.count, gemm.all_steps, blocks.width, group), dtype)
    missing = [(0, 0), (0, 0), (0, -gemm.run % group), (0, 0)]
    for block in range(blocks.count):
        own = np.pad(runs[..., blocks.channels_of(block)], missing, constant_values=absent)
        packed[:, block] = own.reshape(conv.weight_sets, -1, group, blocks.width).swapaxes(2, 3)
    return packed


def _as_stored(conv: Contraction, weights: Weights, operand: DType) -> Weights:
    """The narrowest form in which the kernel can read the weights."""
    if not conv.is_float:
        uses = conv.op.output.size // conv.filters // conv.weight_sets
        is_narrow = uses <= _FEW_PIXELS and fit_bytes(weights.values)
        return Weights.plain(weights.values, DType.INT8 if is_narrow else operand)
    return conv.narrow_weights(_SHORTEST_SCALED_BLOCK)


class PackedWeights:
    def __init__(self, frame: Frame, gemm: Gemm, blocks: Blocks, tile: Tile) -> None:
        self._frame, self._gemm, self._blocks = frame, gemm, blocks
        self._uses = ceil_div(math.prod(tile.extents), tile.pixels)
        self._step_stride = blocks.width * gemm.dot.group
        conv, self._stored = gemm.conv, None
        if conv.weights is not None:
            self._stored = stored = _as_stored(conv, conv.weights, DType(gemm.dot.operand))
            held = {DType.INT4: DType.INT8, DType.BF16: DType.INT16}.get(stored.dtype, stored.dtype)
            values = stored.stored.view(np.int16) if stored.dtype is DType.BF16 else stored.stored
            self._buffer = frame.constant(_pack(gemm, blocks, values, held.numpy), held.mlir)
        elif tile.packed:
            self._buffer = frame.buffer(Packed(conv.op.result, tile.packed))
        else:
            self._buffer, self._step_stride = frame.buffer(conv.op.operands[1]), conv.filters

    def of_block(self, weight_set: Index, block: Index) -> Columns:
        gemm, blocks = self._gemm, self._blocks
        if gemm.weights_in_place:
            start = weight_set * (gemm.conv.channels * gemm.conv.filters) + blocks.start(block)
        else:
            start = (weight_set * blocks.count + block) * (gemm.all_steps * self._step_stride)
        columns = self._reader(self._buffer.shifted(start))
        if self._stored is None or not gemm.conv.is_float or self._stored.dtype is DType.FP32:
            return lambda step: [column.to(gemm.dot.operand) for column in columns(step)]
        widened = self._widening(columns, self._stored, weight_set, block)
        size = gemm.all_steps * blocks.width
        if self._uses < _USES_WORTH_A_COPY or 4 * size > _MOST_COPY_BYTES:
            return widened
        copy = self._frame.scratch("f32", size)
        with loop(0, gemm.all_steps) as step:
            for vector, column in enumerate(widened(step)):
                copy.store(column, step * blocks.width + vector * self._frame.isa.lanes)
        return self._reader(copy)

    def _reader(self, weights: Buffer) -> Columns:
        size = self._frame.isa.lanes * self._gemm.dot.group
        offsets = range(0, self._blocks.width * self._gemm.dot.group, size)
        return lambda step: [weights.shifted(step * self._step_stride).load(at, size) for at in offsets]

    def _widening(self, columns: Columns, stored: Weights, weight_set: Index, block: Index) -> Columns:
        """The very arithmetic of the ops that the graph has for it."""
        zero_points, scales = (
            self._table(p, stored, weight_set, block) for p in (stored.zero_point, stored.scale)
        )

        def widened(step: Index) -> list[Num]:
            values = [widen(column, stored.dtype).to("f32") for column in columns(step)]
            if zero_points:
                values = [value - zero for value, zero in zip(values, zero_points(step))]
            if scales:
                values = [wrap(value * scale, stored.widened) for value, scale in zip(values, scales(step))]
            return values

        return widened

    def _table(
        self, part: np.ndarray | None, stored: Weights, weight_set: Index, block: Index
    ) -> Columns | None:
        """A scale or a zero point for each filter, and for each block of steps that shares them."""
        if part is None:
            return None
        table, steps_each = self._gemm.conv.per_filter(stored, part)
        sets, rows, _ = table.shape
        entry = block * sets + weight_set if sets > 1 else block
        own = self._frame.constant(self._blocks.pack(table), "f32").shifted(
            entry * (rows * self._blocks.width)
        )
        return lambda step: self._reader(own)(step // steps_each if rows > 1 else 0)


def pack_at_run_time(frame: Frame, work: Work, tile: Tile) -> None:
    assert tile.packed is not None
    gemm = gemm_of(work.conv, frame.isa)
    blocks = Blocks(gemm.conv.filters, tile.vectors * frame.isa.lanes)
    source, packed = frame.buffer(work.op.operands[1]), frame.buffer(Packed(work.op.result, tile.packed))
    zero_point = 0 if gemm.conv.is_float else work.op.scalar(-1)
    with frame.grid([gemm.conv.weight_sets, blocks.count]) as (weight_set, block):
        size = math.prod(tile.packed.shape[2:])
        first = (weight_set * blocks.count + block) * size
        if work.op.name == "tosa.matmul":
            matrix = source.shifted(weight_set * (gemm.run * blocks.channels) + blocks.start(block))
            _pack_rows(matrix, packed.shifted(first), gemm, blocks, zero_point)
            return
        # A convolution's filters lie apart, so each weight is fetched from the place that a table gives.
        whole = type_of(work.op.operands[1])
        places = frame.constant(
            _pack(gemm, blocks, np.arange(whole.size).reshape(whole.shape), np.dtype("i4"), -1), "i32"
        )
        with loop(first, first + size) as at:
            place = places.load(at)
            packed.write((place < 0).select(0, source.read(place.at_least(0).to("index")) - zero_point), at)


def _pack_rows(matrix: Buffer, packed: Buffer, gemm: Gemm, blocks: Blocks, zero_point: int) -> None:
    group = gemm.dot.group

    def pack_step(step: Index, count: int) -> None:
        loaded = (matrix.load((step * group + row) * blocks.channels, blocks.live) for row in range(count))
        rows = [vectors.part(row, 0, blocks.width).to(packed.element) - zero_point for row in loaded]
        rows += [rows[0].like(0)] * (group - count)
        packed.store(vectors.interleave(*rows) if group > 1 else rows[0], step * (blocks.width * group))

    whole, rest = divmod(gemm.run, group)
    with loop(0, whole) as step:
        pack_step(step, group)
    if rest:
        pack_step(whole, rest)
