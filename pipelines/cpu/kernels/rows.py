"""The kernel that walks rows one at a time: pointwise chains, softmax, ARGMAX, and the light heads."""

import itertools
import math
import operator
from collections.abc import Callable

from iree.compiler import ir

from ....core.graph import DType
from ...analysis.fusion import Group, is_row_reduction
from ...arithmetic.ordering import Extreme
from ...arithmetic.registers import register_kind
from ...ir import vectors
from ...ir.control import accumulate, at_most, ceil_div, loop
from ...ir.numbers import Index, Num, index, literal
from ...ir.ops import Op
from ..blocks import Blocks
from ..epilogue.evaluation import Site, Tail
from ..frame import Kernel
from .pools import LIGHT_HEADS, RowSource, head_bounds

# A row of this many blocks is unrolled, and its values stay in registers from one reduction to the next.
_UNROLLED_BLOCKS = 4
_ROWS_TOGETHER = 4
_ELEMENTS_PER_WORKGROUP = 16384


def build_rows(kernel: Kernel, group: Group) -> None:
    lanes = kernel.isa.lanes
    is_short = not group.reductions and len(group.members) <= 8
    width = min(2 * lanes if is_short and group.channels >= 2 * lanes else lanes, group.channels)
    blocks = Blocks(group.channels, width)
    work = group.head.input.size if group.head and group.head.name != "tosa.gather" else 0
    pieces = ceil_div(max(group.size, work), _ELEMENTS_PER_WORKGROUP)
    # A short row is one long chain of dependent steps. Several at a time fill the gaps.
    is_chain = len(group.reductions) > 1 and blocks.count <= _UNROLLED_BLOCKS and len(group.members) <= 16
    together = math.gcd(group.rows, _ROWS_TOGETHER) if is_chain else 1
    rows_each = ceil_div(group.rows // together, pieces) * together
    blocks_each = blocks.count if group.reductions else ceil_div(blocks.count, ceil_div(pieces, group.rows))
    grid = [ceil_div(group.rows, rows_each), ceil_div(blocks.count, blocks_each)]
    with kernel.workgroups(grid) as (row_piece, block_piece):
        tail = Tail(kernel, group, blocks, head_bounds(group.head))
        head = LIGHT_HEADS[group.head.name](kernel, group.head) if group.head else None
        first, end = row_piece * rows_each, at_most((row_piece + 1) * rows_each, group.rows)
        with loop(first, end, together) as start:
            positions = [start + row for row in range(together)]
            rows = [_Row(tail, position, head(position) if head else None) for position in positions]
            for reduction, row in itertools.product(group.reductions, rows):
                row.reduce(reduction)
            for row in rows:
                row.store(block_piece * blocks_each, at_most((block_piece + 1) * blocks_each, blocks.count))


class _Row:
    def __init__(self, tail: Tail, position: Index, source: RowSource | None) -> None:
        self._tail, self._blocks = tail, tail.blocks
        self._position, self._source = position, source
        self._shared: dict[ir.Value, Num] = {}
        self._sites: list[Site] = []
        if tail.group.reductions and self._blocks.count <= _UNROLLED_BLOCKS:
            self._sites = [self._site(block) for block in range(self._blocks.count)]

    def _site(self, block: Index) -> Site:
        site = Site(self._tail, self._position, block, self._shared)
        if self._source:
            site.set_head(self._source(site.channel, self._blocks.live))
        return site

    def _fold(self, start: Num, step: Callable[[Num, Site, Index], Num]) -> Num:
        if not self._sites:
            # Extremes are taken over integer keys, so a float here is a sum.
            count = self._blocks.count
            (total,) = accumulate(0, count, [start], lambda b, t: [step(t[0], self._site(b), b)], count)
            return total
        for block, site in enumerate(self._sites):
            start = step(start, site, block)
        return start

    def _channels(self, site: Site) -> Num:
        offsets = vectors.from_scalars([literal(lane, "i32") for lane in range(self._blocks.live)])
        return offsets + index(site.channel).to("i32")

    def reduce(self, op: Op) -> None:
        if op.name == "tosa.reduce_sum":
            result = self._sum(op)
        elif op.name == "tosa.argmax":
            result = self._argmax(op).to(register_kind(op.output.dtype))
        else:
            extreme = Extreme(op.input.dtype, op.name == "tosa.reduce_max", op.ignores_nan)
            result = extreme.value(self._best(extreme, lambda site: extreme.key(site.operand(op))))
        # Values that the row shares are worked out here, once, and not inside each later loop.
        site = Site(self._tail, self._position, 0, self._shared)
        site.set(op, result)
        self._shared[op.result] = site.value(op.result)
        group = self._tail.group
        for member in reversed(group.members.values()):
            waits = any(v in group.members and v not in self._shared for v in member.operands)
            if member.output.size != group.size and not waits and not is_row_reduction(member):
                self._shared[member.result] = site.value(member.result)
        for kept in self._sites:
            kept.share(self._shared)

    def _sum(self, op: Op) -> Num:
        width = self._blocks.live

        def add(total: Num, site: Site, block: Index) -> Num:
            values = site.operand(op)
            if self._blocks.channels % width:
                # The last block overlaps the one before, whose lanes must count once.
                values = (self._channels(site) >= index(block * width).to("i32")).select(values, 0)
            return total + values

        return vectors.reduce_lanes(
            self._fold(literal(0, register_kind(op.input.dtype), width), add), operator.add
        )

    def _best(self, extreme: Extreme, key: Callable[[Site], Num]) -> Num:
        best = self._fold(
            extreme.start(self._blocks.live), lambda top, site, _: extreme.better(top, key(site))
        )
        return vectors.reduce_lanes(best, extreme.better)

    def _argmax(self, op: Op) -> Num:
        extreme = Extreme(op.input.dtype, ignores_nan=op.ignores_nan)
        if not op.input.dtype.is_float and op.input.dtype.bits <= 16 and self._blocks.channels <= 1 << 16:
            # Value and position fit one lane, so one pass finds both.
            best = self._best(
                extreme, lambda site: (site.operand(op) << 16) | (0xFFFF - self._channels(site))
            )
            return 0xFFFF - (best & 0xFFFF)
        top = self._best(extreme, lambda site: extreme.position_key(site.operand(op)))
        least = Extreme(DType.INT32, greatest=False)
        return self._best(
            least,
            lambda site: (
                extreme.position_key(site.operand(op)).equals(top).select(self._channels(site), least.loser)
            ),
        )

    def store(self, first_block: Index, end_block: Index) -> None:
        if self._tail.group.root.output.size != self._tail.group.size:
            Site(self._tail, self._position, 0, self._shared).store()
        elif self._sites:
            for site in self._sites:
                site.store()
        else:
            with loop(first_block, end_block) as block:
                self._site(block).store()
