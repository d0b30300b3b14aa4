"""Tile sizes, from a small model of registers and caches. Costs are in cycles of one core."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from ..ir.numbers import bits_of
from ..windows import Axis
from .builder import SCRATCH_BYTES
from .control import ceil_div
from .isa import Dot, Isa

# The part of the first-level cache that activations can count on, beside the weights streaming through it.
_L1_BYTES = 20 << 10
_L2_BYTES = 256 << 10
_WORKGROUP_CYCLES = 60
# A dispatch longer than this is worth sharing between threads.
_SHARED_CYCLES = 60_000
_THREADS_PLANNED = 8
# Each pixel of a tile that may wrap around a row takes an address register.
_MOST_ADDRESSES = 8


@dataclass(frozen=True)
class Tiling:
    """A workgroup has `extents` pixels and `blocks_each` blocks; registers hold `pixels` by `vectors`."""

    extents: tuple[int, ...]
    pixels: int
    vectors: int
    blocks_each: int


@dataclass(frozen=True)
class Problem:
    isa: Isa
    dot: Dot
    window: tuple[Axis, ...]
    batch: int
    channels: int
    filters: int
    staged: bool = True
    phases: int = 1
    # Weights that are read where they lie cannot fill a block wider than they are.
    widest: int = 1 << 30

    @property
    def item_bytes(self) -> int:
        return bits_of(self.dot.operand) // 8


def _extents(outputs: int) -> list[int]:
    """The sizes that split `outputs` most evenly, thinned out where there are many."""
    counts = {*range(1, 17), *(round(16 * 1.15**step) for step in range(120)), outputs}
    sizes = {ceil_div(outputs, count) for count in counts}
    return sorted(sizes | {size for size in range(1, min(outputs, 256) + 1) if outputs % size == 0})


def _tiles(problem: Problem) -> Iterator[tuple[tuple[int, ...], int]]:
    """Each choice of extents, and how many tiles it makes."""
    choices = [_extents(axis.outputs) for axis in problem.window[-2:]]
    for extents in itertools.product(*[[1]] * (len(problem.window) - len(choices)), *choices):
        yield (
            extents,
            problem.batch * math.prod(ceil_div(a.outputs, e) for a, e in zip(problem.window, extents)),
        )


def _shared(cycles: float, tiles: int, blocks: int, staging: float) -> tuple[float, int]:
    """Split the blocks between workgroups where there are too few tiles for the threads."""
    best = (math.inf, blocks)
    for splits in (1, 2, 4, 8) if cycles * tiles > _SHARED_CYCLES and tiles < _THREADS_PLANNED else (1,):
        each = ceil_div(blocks, splits)
        groups = tiles * ceil_div(blocks, each)
        total = cycles * tiles + groups * (staging + _WORKGROUP_CYCLES)
        if total > _SHARED_CYCLES:
            # Idle threads count for a little: one thread must not pay much for the others' sake.
            idle = sum(ceil_div(groups, threads) * threads / groups - 1 for threads in (2, _THREADS_PLANNED))
            total *= 1 + 0.02 * idle + 0.1 * (groups % 2) / groups
        best = min(best, (total, each))
    return best


def _register_tiles(problem: Problem) -> Iterator[tuple[int, int, float]]:
    """Pixels, vectors, and the cycles that one step of the sum takes with them."""
    dot, registers = problem.dot, problem.isa.registers
    size = bits_of(dot.accumulator) // 32
    most_vectors = max(
        1, min(ceil_div(problem.filters, problem.isa.lanes), problem.widest // problem.isa.lanes)
    )
    most_pixels = 12 if len(problem.window) == 1 else _MOST_ADDRESSES
    for vectors, pixels in itertools.product(range(1, min(most_vectors, 8) + 1), range(1, most_pixels + 1)):
        # With one pixel or one vector, nothing that is loaded is used twice.
        held = 1 + (vectors if pixels > 1 else 0) + (not dot.fused)
        if (pixels * vectors + held) * size <= registers and (vectors <= 4 or pixels == 1):
            products = pixels * vectors * size
            loads = pixels + vectors
            issued = products * (2 - dot.fused) + loads + 2
            # Loads are never quite free, and a sum that only just hides its latency stalls.
            yield pixels, vectors, max(products / 2, loads / 2, issued / 5, dot.latency * 1.15) + loads / 16


@lru_cache(maxsize=1024)
def tile_dense(problem: Problem) -> Tiling | None:
    """None if not even one pixel's inputs fit the scratch memory."""
    terms = problem.channels * math.prod(axis.taps for axis in problem.window)
    steps = ceil_div(terms, problem.dot.group)
    weight_bytes = terms * problem.filters * problem.phases * problem.item_bytes
    registers = list(_register_tiles(problem))
    best: tuple[float, Tiling | None] = (math.inf, None)
    for extents, tiles in _tiles(problem):
        spans = [axis.span(extent) for axis, extent in zip(problem.window, extents)]
        footprint = math.prod(spans) * problem.channels * problem.item_bytes
        if problem.staged and footprint > SCRATCH_BYTES:
            continue
        area = math.prod(extents)
        staging = footprint / 24 + 25 * math.prod(spans[:-1]) if problem.staged else 0
        streaming = weight_bytes / (96 if weight_bytes < _L2_BYTES else 32) if weight_bytes > _L1_BYTES else 0
        # What a pass over the tile costs when its inputs, or its results, have left the nearer caches.
        touched = footprint + area * problem.filters // 2
        rereading = 0 if touched <= _L1_BYTES else touched / (256 if touched <= _L2_BYTES else 32)
        for pixels, vectors, step in registers:
            if pixels > area:
                continue
            blocks = ceil_div(problem.filters, vectors * problem.isa.lanes) * problem.phases
            each_pass = ceil_div(area, pixels) * (steps * step + 3 * pixels * vectors + 12) + rereading + 10
            cost, blocks_each = _shared(blocks * each_pass + streaming, tiles, blocks, staging)
            if cost < best[0]:
                best = cost, Tiling(extents, pixels, vectors, blocks_each)
    return best[1]


def column_step(axis: Axis, group: int) -> int:
    """A depthwise kernel stages every this many columns: no group of taps starts between them."""
    return math.gcd(axis.stride, group * axis.dilation) if axis.taps > group else axis.stride


def staged_columns(axis: Axis, extent: int, group: int) -> int:
    last = (extent - 1) * axis.stride + (ceil_div(axis.taps, group) - 1) * group * axis.dilation
    return last // column_step(axis, group) + 1


@lru_cache(maxsize=1024)
def tile_depthwise(problem: Problem) -> Tiling | None:
    rows, columns = problem.window
    lanes, group = problem.isa.lanes, problem.dot.group
    steps = rows.taps * ceil_div(columns.taps, group)
    accumulators = problem.isa.registers * 5 // 8
    best: tuple[float, Tiling | None] = (math.inf, None)
    for (extents, tiles), vectors in itertools.product(_tiles(problem), (2, 1)):
        height, width = rows.span(extents[0]), staged_columns(columns, extents[1], group)
        footprint = height * width * vectors * lanes * group * problem.item_bytes
        if footprint > SCRATCH_BYTES:
            continue
        blocks = ceil_div(problem.filters, vectors * lanes)
        staging = height * (width * (vectors + 0.5) + 12) + (footprint / 24 if footprint > _L1_BYTES else 0)
        # Each block reads a sliver of every input pixel, so all of the tile's input should stay in cache.
        touched = (
            height * columns.span(extents[1]) * problem.filters * (4 if problem.dot.operand == "f32" else 1)
        )
        staging *= 1 if touched <= _L2_BYTES else 2
        for pixels in range(1, min(extents[1], accumulators // vectors) + 1):
            step = max(pixels * vectors / 2 + vectors / 2, problem.dot.latency / 2)
            tile = steps * step + pixels * (2.5 * vectors + 1) + 6
            each_pass = extents[0] * (ceil_div(extents[1], pixels) * tile + 4) + staging + 20
            cost, blocks_each = _shared(blocks * each_pass, tiles, blocks, footprint / 32)
            if cost < best[0]:
                best = cost, Tiling(extents, pixels, vectors, blocks_each)
    return best[1]
