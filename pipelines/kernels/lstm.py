"""The LSTM recurrence as one dispatch: a workgroup runs all steps of one direction of one sequence."""

import numpy as np
from iree.compiler import ir

from ..ir.numbers import Index, Num, index
from ..ir.ops import Op, type_of
from .blocks import Blocks
from .builder import SCRATCH_BYTES, Buffer, Kernel, Library
from .control import fold, loop, ravel

_GATES = 4
# The hidden and the cell state, each of this step and the next.
_STATE_BYTES_PER_UNIT = 4 * 4


def _sigmoid(x: Num) -> Num:
    return (x * 0.5).apply("math.tanh").fma(0.5, 0.5)


_GATE_FUNCTIONS = {"sigmoid": _sigmoid, "hard_sigmoid": lambda x: x.fma(0.2, 0.5).clip(0.0, 1.0)}


def replace_lstm(library: Library, call: Op, layer: Op) -> list[ir.Value] | None:
    """None where the portable body must stay."""
    recurrent, functions = call.constant(1), set(layer["lowerdeck.gates"])
    steps, batch, directions, _ = call.input.shape
    hidden = type_of(call.operands[2]).shape[-1]
    if recurrent is None or len(functions) != 1 or hidden * _STATE_BYTES_PER_UNIT > SCRATCH_BYTES:
        return None
    gate, clip = _GATE_FUNCTIONS[functions.pop()], layer["lowerdeck.cell_clip"]
    kernel = Kernel(library, "lstm")
    # Two vectors of each gate are eight sums in flight, enough to hide the latency of one.
    blocks = Blocks(hidden, min(hidden, 2 * kernel.isa.lanes))
    width = blocks.width
    weights = kernel.constant(
        np.moveaxis(blocks.pack(recurrent.reshape(directions, hidden, _GATES, hidden)), 0, 1), "f32"
    )

    with kernel.workgroups([directions, batch]) as (direction, sequence):
        inputs, *initial = (kernel.input(call.operands[position]) for position in (0, 2, 3))
        history, *final = (kernel.output(type_of(result)) for result in call.operation.results)
        states = [kernel.scratch("f32", 2 * hidden) for _ in initial]
        state_start = (direction * batch + sequence) * hidden
        for source, state in zip(initial, states):
            _copy(source.shifted(state_start), state, blocks)
        with loop(0, steps) as step, loop(0, blocks.count) as turn:
            time = index(direction).equals(0).select(index(step), steps - 1 - step)
            row = ravel([time, sequence, direction], [steps, batch, directions])
            # Weights often outgrow the first-level cache. Going back and forth finds the latest still there.
            block = index(step % 2).equals(0).select(index(turn), blocks.count - 1 - turn)
            unit = blocks.start(block)
            old_hidden, old_cell = (state.shifted(step % 2 * hidden) for state in states)
            new_hidden, new_cell = (state.shifted((step + 1) % 2 * hidden) for state in states)
            own = weights.shifted((block + direction * blocks.count) * (hidden * _GATES * width))

            def add_products(k: Index, sums: list[Num]) -> list[Num]:
                value = old_hidden.load(k)
                return [
                    own.load((k * _GATES + g) * width, width).fma(value, total)
                    for g, total in enumerate(sums)
                ]

            projected = [inputs.load((row * _GATES + g) * hidden + unit, width) for g in range(_GATES)]
            entry, forget, output, candidate = fold(0, hidden, projected, add_products)
            cell = gate(forget).fma(old_cell.load(unit, width), gate(entry) * candidate.apply("math.tanh"))
            cell = cell.clip(-clip, clip)
            result = gate(output) * cell.apply("math.tanh")
            new_cell.store(cell, unit)
            new_hidden.store(result, unit)
            history.store(result, row * hidden + unit)
        for state, destination in zip(states, final):
            _copy(state.shifted(steps % 2 * hidden), destination.shifted(state_start), blocks)
    return kernel.dispatch(call.source_name, "lstm", steps * batch * recurrent.size)


def _copy(source: Buffer, destination: Buffer, blocks: Blocks) -> None:
    with loop(0, blocks.count) as block:
        destination.store(source.load(blocks.start(block), blocks.width), blocks.start(block))
