"""The LSTM recurrence as one stage: a workgroup runs all steps of one direction of one sequence."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ....core.composites.lstm import GATES, cell_step, gate
from ....core.graph import DType
from ...analysis.composites import definition_of
from ...analysis.weights import Weights
from ...arithmetic.algebra import REGISTERS
from ...ir.control import accumulate, loop, ravel
from ...ir.numbers import Index, Num, index
from ..blocks import Blocks
from ..frame import Buffer, Frame
from ..stages import Kernel, Work
from ..tiling import Tile

# Eight sums hide the latency of one. More are taken where they divide the outputs better.
_VECTORS_IN_FLIGHT = (8, 10, 12)


# A sigmoid by way of tanh spares the division.
_ALGEBRA = replace(REGISTERS, sigmoid=lambda x: REGISTERS.tanh(x * 0.5).fma(0.5, 0.5))


def _applies(work: Work) -> bool:
    return work.op.constant(1) is not None and len(set(definition_of(work.op)["lowerdeck.gates"])) == 1


def _cost(work: Work) -> Tile:
    """A step fetches each weight once."""
    return Tile(work.op.input.size * work.op.input.shape[-1] / GATES / work.machine.isa.lanes)


def _emit(frame: Frame, work: Work, _: Tile) -> None:
    call, layer = work.op, definition_of(work.op)
    recurrent, function = call.constant(1), layer["lowerdeck.gates"][0]
    assert recurrent is not None
    steps, batch, directions = call.input.shape[:3]
    hidden = recurrent.shape[1]
    units = Blocks(hidden, min(hidden, frame.isa.lanes))
    products = _RecurrentProduct(frame, recurrent)
    with frame.grid([directions, batch]) as (direction, sequence):
        inputs, *initial = (frame.buffer(call.operands[position]) for position in (0, 2, 3))
        history, *final = map(frame.buffer, call.operation.results)
        # Blocks may overlap, so nothing is updated in place: even and odd steps have their own state.
        states = [frame.scratch("f32", 2 * hidden) for _ in initial]
        sums, gates = (frame.scratch("f32", GATES * hidden) for _ in range(2))
        state_start = (direction * batch + sequence) * hidden
        for source, state in zip(initial, states):
            _copy(source.shifted(state_start), state, units)
        with loop(0, steps) as step:
            time = index(direction).equals(0).select(index(step), steps - 1 - step)
            row = ravel([time, sequence, direction], [steps, batch, directions])
            old_hidden, old_cell = (state.shifted(step % 2 * hidden) for state in states)
            new_hidden, new_cell = (state.shifted((step + 1) % 2 * hidden) for state in states)
            products.add(inputs.shifted(row * (GATES * hidden)), old_hidden, sums, direction, step)
            # Short loops of independent work, so that the latency of one tanh hides behind the next.
            _copy(sums, gates, Blocks(3 * hidden, units.width), partial(gate, _ALGEBRA, function))
            _copy(sums.shifted(3 * hidden), gates.shifted(3 * hidden), units, _ALGEBRA.tanh)
            with loop(0, units.count) as block:
                unit, clip = units.start(block), layer["lowerdeck.cell_clip"]
                opened = [gates.load(unit + g * hidden, units.width) for g in range(GATES)]
                result, cell = cell_step(_ALGEBRA, opened, old_cell.load(unit, units.width), clip)
                new_cell.store(cell, unit)
                new_hidden.store(result, unit)
                history.store(result, row * hidden + unit)
        for state, destination in zip(states, final):
            _copy(state.shifted(steps % 2 * hidden), destination.shifted(state_start), units)


class _RecurrentProduct:
    """The hidden state times the weights, whose fetching from the caches is what a step costs."""

    def __init__(self, frame: Frame, recurrent: np.ndarray) -> None:
        _, self._hidden, outputs = recurrent.shape
        widths = [min(outputs, count * frame.isa.lanes) for count in _VECTORS_IN_FLIGHT]
        self._blocks = min((Blocks(outputs, width) for width in widths), key=lambda b: b.count * b.width)
        self._lanes = frame.isa.lanes
        is_f16 = Weights.plain(recurrent, DType.FP32).fit_f16
        self._weights = frame.constant(
            self._blocks.pack(recurrent).swapaxes(0, 1), "f16" if is_f16 else "f32"
        )

    def add(self, start: Buffer, state: Buffer, sums: Buffer, direction: Index, step: Index) -> None:
        blocks, hidden = self._blocks, self._hidden
        parts = [(at, min(self._lanes, blocks.width - at)) for at in range(0, blocks.width, self._lanes)]
        # Going back and forth finds the weights that were used last still in the first-level cache.
        backwards = index(step % 2)
        sense = 1 - backwards * 2
        with loop(0, blocks.count) as turn:
            block = sense * turn + backwards * (blocks.count - 1)
            own = self._weights.shifted((block + direction * blocks.count) * (hidden * blocks.width))

            def add_row(at: Index, totals: list[Num]) -> list[Num]:
                unit = sense * at + backwards * (hidden - 1)
                value, row = state.load(unit), own.shifted(unit * blocks.width)
                return [row.read(*part).fma(value, total) for part, total in zip(parts, totals)]

            first = blocks.start(block)
            initial = [start.shifted(first).load(*part) for part in parts]
            totals = accumulate(0, hidden, initial, add_row, hidden)
            for (offset, _), total in zip(parts, totals):
                sums.store(total, first + offset)


def _copy(
    source: Buffer, destination: Buffer, blocks: Blocks, function: Callable[[Num], Num] | None = None
) -> None:
    with loop(0, blocks.count) as block:
        values = source.load(blocks.start(block), blocks.width)
        destination.store(function(values) if function else values, blocks.start(block))


KERNEL = Kernel(_applies, _cost, _emit)
