"""The kernel that walks rows one at a time: pointwise chains, softmax, ARGMAX, pools and gathers."""

import itertools
import math
import operator
from collections.abc import Callable

from iree.compiler import ir

from ....core.graph import DType
from ...analysis.fusion import Fusion, has_kernel_types, is_row_reduction
from ...arithmetic.ordering import Extreme
from ...ir import vectors
from ...ir.control import accumulate, at_most, ceil_div, loop
from ...ir.numbers import Index, Num, index, literal
from ...ir.ops import Op
from ...ir.registers import register_type
from ..blocks import Blocks
from ..epilogue.evaluation import Epilogue, Position
from ..frame import Frame
from ..stages import Kernel, Work
from ..tiling import Tile
from .gathers import GATHERS, gather_channels, resize_bounds
from .pools import POOLS, RowSource, pool_channels

# A row of this many blocks is unrolled, and its values stay in registers from one reduction to the next.
_UNROLLED_BLOCKS = 4
_ROWS_TOGETHER = 4
# Two vectors of a chain this short stay in registers.
_SHORT_CHAIN = 8
_ELEMENTS_PER_WORKGROUP = 16384
_HEADS = POOLS | GATHERS


def _channels(op: Op) -> int:
    """Zero for an op that is not a head here."""
    if op.name not in _HEADS or not has_kernel_types(op):
        return 0
    return (pool_channels(op) if op.name in POOLS else gather_channels(op)) or 0


def _applies(work: Work) -> bool:
    return work.group.head is None or _channels(work.op) > 0


def _blocks(work: Work, vectors: int) -> Blocks:
    return Blocks(work.group.channels, min(vectors * work.machine.isa.lanes, work.group.channels))


def _cost(work: Work) -> Tile:
    group = work.group
    is_short = not group.reductions and len(group.members) <= _SHORT_CHAIN
    count = 2 if is_short and group.channels >= 2 * work.machine.isa.lanes else 1
    blocks = _blocks(work, count)
    read = group.head.input.size if group.head and group.head.name != "tosa.gather" else 0
    pieces = ceil_div(max(group.size, read), _ELEMENTS_PER_WORKGROUP)
    # A short row is one long chain of dependent steps. Several at a time fill the gaps.
    is_chain = (
        len(group.reductions) > 1
        and blocks.count <= _UNROLLED_BLOCKS
        and len(group.members) <= 2 * _SHORT_CHAIN
    )
    together = math.gcd(group.rows, _ROWS_TOGETHER) if is_chain else 1
    rows_each = ceil_div(group.rows // together, pieces) * together
    blocks_each = blocks.count if group.reductions else ceil_div(blocks.count, ceil_div(pieces, group.rows))
    # About a cycle for each op, load and store of each vector.
    cycles = (group.size * (len(group.members) + 2) + read) * count / blocks.width
    return Tile(cycles, (rows_each,), together, count, blocks_each)


def _emit(frame: Frame, work: Work, tile: Tile) -> None:
    group, blocks, (rows_each,) = work.group, _blocks(work, tile.vectors), tile.extents
    with frame.grid([ceil_div(group.rows, rows_each), ceil_div(blocks.count, tile.blocks_each)]) as (
        piece,
        share,
    ):
        epilogue = Epilogue(frame, group, blocks, resize_bounds(group.head))
        head = _HEADS[group.head.name](frame, group.head) if group.head else None
        with loop(piece * rows_each, at_most((piece + 1) * rows_each, group.rows), tile.pixels) as start:
            numbers = [start + row for row in range(tile.pixels)]
            rows = [_Row(epilogue, number, head(number) if head else None) for number in numbers]
            for reduction, row in itertools.product(group.reductions, rows):
                row.reduce(reduction)
            for row in rows:
                row.store(share * tile.blocks_each, at_most((share + 1) * tile.blocks_each, blocks.count))


class _Row:
    def __init__(self, epilogue: Epilogue, row: Index, source: RowSource | None) -> None:
        self._epilogue, self._blocks = epilogue, epilogue.blocks
        self._row, self._source = row, source
        self._shared: dict[ir.Value, Num] = {}
        self._kept: list[Position] = []
        if epilogue.group.reductions and self._blocks.count <= _UNROLLED_BLOCKS:
            self._kept = [self._position(block) for block in range(self._blocks.count)]

    def _position(self, block: Index) -> Position:
        position = Position(self._epilogue, self._row, block, self._shared)
        if self._source:
            position.set_head(self._source(position.channel, self._blocks.live))
        return position

    def _fold(self, start: Num, step: Callable[[Num, Position, Index], Num]) -> Num:
        if not self._kept:
            # Extremes are taken over integer keys, so a float here is a sum.
            count = self._blocks.count
            (total,) = accumulate(0, count, [start], lambda b, t: [step(t[0], self._position(b), b)], count)
            return total
        for block, position in enumerate(self._kept):
            start = step(start, position, block)
        return start

    def _channels(self, position: Position) -> Num:
        offsets = vectors.from_scalars([literal(lane, "i32") for lane in range(self._blocks.live)])
        return offsets + index(position.channel).to("i32")

    def reduce(self, op: Op) -> None:
        if op.name == "tosa.reduce_sum":
            result = self._sum(op)
        elif op.name == "tosa.argmax":
            result = self._argmax(op).to(register_type(op.output.dtype))
        else:
            extreme = Extreme(op.input.dtype, op.name == "tosa.reduce_max", op.ignores_nan)
            result = extreme.value(self._best(extreme, lambda position: extreme.key(position.operand(op))))
        # Values that the row shares are worked out here, once, and not inside each later loop.
        position = Position(self._epilogue, self._row, 0, self._shared)
        position.set(op, result)
        self._shared[op.result] = position.value(op.result)
        group = self._epilogue.group
        for member in reversed(group.members.values()):
            waits = any(v in group.members and v not in self._shared for v in member.operands)
            if member.output.size != group.size and not waits and not is_row_reduction(member):
                self._shared[member.result] = position.value(member.result)
        for kept in self._kept:
            kept.share(self._shared)

    def _sum(self, op: Op) -> Num:
        width = self._blocks.live

        def add(total: Num, position: Position, block: Index) -> Num:
            values = position.operand(op)
            if self._blocks.channels % width:
                # The last block overlaps the one before, whose lanes must count once.
                values = (self._channels(position) >= index(block * width).to("i32")).select(values, 0)
            return total + values

        return vectors.reduce_lanes(
            self._fold(literal(0, register_type(op.input.dtype), width), add), operator.add
        )

    def _best(self, extreme: Extreme, key: Callable[[Position], Num]) -> Num:
        best = self._fold(
            extreme.start(self._blocks.live), lambda top, position, _: extreme.better(top, key(position))
        )
        return vectors.reduce_lanes(best, extreme.better)

    def _argmax(self, op: Op) -> Num:
        extreme = Extreme(op.input.dtype, ignores_nan=op.ignores_nan)
        if not op.input.dtype.is_float and op.input.dtype.bits <= 16 and self._blocks.channels <= 1 << 16:
            # Value and row fit one lane, so one pass finds both.
            best = self._best(
                extreme, lambda position: (position.operand(op) << 16) | (0xFFFF - self._channels(position))
            )
            return 0xFFFF - (best & 0xFFFF)
        top = self._best(extreme, lambda position: extreme.position_key(position.operand(op)))
        least = Extreme(DType.INT32, greatest=False)
        return self._best(
            least,
            lambda position: (
                extreme.position_key(position.operand(op))
                .equals(top)
                .select(self._channels(position), least.loser)
            ),
        )

    def store(self, first_block: Index, end_block: Index) -> None:
        if self._epilogue.group.root.output.size != self._epilogue.group.size:
            Position(self._epilogue, self._row, 0, self._shared).store()
        elif self._kept:
            for position in self._kept:
                position.store()
        else:
            with loop(first_block, end_block) as block:
                self._position(block).store()


KERNEL = Kernel(_applies, _cost, _emit, Fusion.ROWS, _channels)
