"""The GRU recurrence as one stage: a workgroup runs all steps of one sequence."""

from functools import partial

from ....core.composites.gru import blended
from ....core.composites.lstm import gate
from ...analysis.composites import definition_of
from ...ir.control import loop
from ..blocks import Blocks
from ..frame import Frame
from ..stages import Kernel, Work
from ..tiling import Tile
from .recurrent import ALGEBRA, RecurrentProduct, copy, cost


def _applies(work: Work) -> bool:
    functions = (definition_of(work.op)[f"lowerdeck.{key}"] for key in ("gate", "candidate"))
    return work.op.constant(1) is not None and {"hard_sigmoid", "sigmoid", "tanh"}.issuperset(functions)


def _emit(frame: Frame, work: Work, _: Tile) -> None:
    call, layer, recurrent = work.op, definition_of(work.op), work.op.constant(1)
    assert recurrent is not None
    (steps, batch), hidden = call.input.shape[:2], recurrent.shape[1]
    units, is_reset_after = Blocks(hidden, min(hidden, frame.isa.lanes)), layer["lowerdeck.reset_after"]
    of_gates = RecurrentProduct(frame, recurrent[..., : 2 * hidden])
    of_candidate = RecurrentProduct(frame, recurrent[..., 2 * hidden :])
    with frame.grid([batch]) as (sequence,):
        inputs, bias, initial = (frame.buffer(call.operands[position]) for position in (0, 2, 3))
        history, final = map(frame.buffer, call.operation.results)
        # Blocks may overlap, so nothing is updated in place: even and odd steps have their own state.
        states, sums, gates, reset_state = (frame.scratch("f32", n * hidden) for n in (2, 2, 2, 1))
        copy(initial.shifted(sequence * hidden), states, units)
        with loop(0, steps) as step:
            row = step * batch + sequence
            own, old, new = (
                inputs.shifted(row * (3 * hidden)),
                *(states.shifted((step + n) % 2 * hidden) for n in (0, 1)),
            )
            of_gates.add(own, old, sums, 0, step)
            copy(
                sums, gates, Blocks(2 * hidden, units.width), partial(gate, ALGEBRA, layer["lowerdeck.gate"])
            )
            if is_reset_after:
                of_candidate.add(bias, old, sums, 0, step)
            else:
                with loop(0, units.count) as block:
                    at = units.start(block)
                    reset_state.store(gates.load(at, units.width) * old.load(at, units.width), at)
                of_candidate.add(own.shifted(2 * hidden), reset_state, sums, 0, step)
            with loop(0, units.count) as block:
                at, width = units.start(block), units.width
                total = sums.load(at, width)
                if is_reset_after:
                    total = gates.load(at, width).fma(total, own.load(at + 2 * hidden, width))
                candidate = gate(ALGEBRA, layer["lowerdeck.candidate"], total)
                result = blended(ALGEBRA, gates.load(at + hidden, width), candidate, old.load(at, width))
                new.store(result, at)
                history.store(result, row * hidden + at)
        copy(states.shifted(steps % 2 * hidden), final.shifted(sequence * hidden), units)


KERNEL = Kernel(_applies, cost, _emit)
