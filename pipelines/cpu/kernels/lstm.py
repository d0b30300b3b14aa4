"""The LSTM recurrence as one stage: a workgroup runs all steps of one direction of one sequence."""

from functools import partial

from ....core.composites.lstm import GATES, cell_step, gate
from ...analysis.composites import definition_of
from ...ir.control import loop, ravel
from ...ir.numbers import index
from ..blocks import Blocks
from ..frame import Frame
from ..stages import Kernel, Work
from ..tiling import Tile
from .recurrent import ALGEBRA, RecurrentProduct, copy, cost


def _applies(work: Work) -> bool:
    return work.op.constant(1) is not None and len(set(definition_of(work.op)["lowerdeck.gates"])) == 1


def _emit(frame: Frame, work: Work, _: Tile) -> None:
    call, layer = work.op, definition_of(work.op)
    recurrent, function = call.constant(1), layer["lowerdeck.gates"][0]
    assert recurrent is not None
    steps, batch, directions = call.input.shape[:3]
    hidden = recurrent.shape[1]
    units = Blocks(hidden, min(hidden, frame.isa.lanes))
    products = RecurrentProduct(frame, recurrent)
    with frame.grid([directions, batch]) as (direction, sequence):
        inputs, *initial = (frame.buffer(call.operands[position]) for position in (0, 2, 3))
        history, *final = map(frame.buffer, call.operation.results)
        # Blocks may overlap, so nothing is updated in place: even and odd steps have their own state.
        states = [frame.scratch("f32", 2 * hidden) for _ in initial]
        sums, gates = (frame.scratch("f32", GATES * hidden) for _ in range(2))
        state_start = (direction * batch + sequence) * hidden
        for source, state in zip(initial, states):
            copy(source.shifted(state_start), state, units)
        with loop(0, steps) as step:
            time = index(direction).equals(0).select(index(step), steps - 1 - step)
            row = ravel([time, sequence, direction], [steps, batch, directions])
            old_hidden, old_cell = (state.shifted(step % 2 * hidden) for state in states)
            new_hidden, new_cell = (state.shifted((step + 1) % 2 * hidden) for state in states)
            products.add(inputs.shifted(row * (GATES * hidden)), old_hidden, sums, direction, step)
            # Short loops of independent work, so that the latency of one tanh hides behind the next.
            copy(sums, gates, Blocks(3 * hidden, units.width), partial(gate, ALGEBRA, function))
            copy(sums.shifted(3 * hidden), gates.shifted(3 * hidden), units, ALGEBRA.tanh)
            with loop(0, units.count) as block:
                unit, clip = units.start(block), layer["lowerdeck.cell_clip"]
                opened = [gates.load(unit + g * hidden, units.width) for g in range(GATES)]
                result, cell = cell_step(ALGEBRA, opened, old_cell.load(unit, units.width), clip)
                new_cell.store(cell, unit)
                new_hidden.store(result, unit)
                history.store(result, row * hidden + unit)
        for state, destination in zip(states, final):
            copy(state.shifted(steps % 2 * hidden), destination.shifted(state_start), units)


KERNEL = Kernel(_applies, cost, _emit)
