"""The LSTM: one matrix product for the inputs of all steps, then the composite for the recurrence."""

from collections.abc import Sequence

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, func, scf, tensor

from ...core.composites import NAME_ATTRIBUTE, Algebra
from ...core.composites.lstm import GATES, cell_step, gate
from ...core.graph import Shape, TensorType
from ..espresso.read.axes import K
from .module import tensor_type
from .ops import F32, Operand, Ops, real, shape_of
from .views import View


def lstm(
    ops: Ops,
    x: View,
    *states: View,
    input_weights: Sequence[np.ndarray],
    hidden_weights: Sequence[np.ndarray],
    biases: Sequence[np.ndarray],
    gates: Sequence[str],
    cell_clip: float,
    all_steps: bool,
) -> list[View]:
    steps, batch, width = x.dims[: K + 1]
    directions, hidden = len(gates), hidden_weights[0].shape[1]
    projected = ops.matmul(x.row_major(ops, (1, steps * batch, width)), np.concatenate(input_weights).T[None])
    projected = ops.reshape(
        ops.add(projected, np.concatenate(biases)), (steps, batch, directions, 4 * hidden)
    )
    initial = [state.row_major(ops, state.dims[: K + 1]) for state in states]
    initial = initial or [np.zeros((1, 1, hidden), np.float32)] * 2 * directions
    h0, c0 = (
        ops.concat([ops.broadcast(s, (1, batch, hidden)) for s in initial[first::2]], 0) for first in (0, 1)
    )
    operands = [ops.value(operand) for operand in (projected, np.stack(hidden_weights).mT, h0, c0)]
    y, h, c = func.CallOp(_recurrence(operands, gates, cell_clip), operands).results
    finals = [
        View.of(ops.slice(state, 0, direction, 1), (batch, hidden))
        for direction in range(directions)
        for state in (h, c)
    ]
    if not all_steps:
        y = ops.transpose(h, (1, 0, 2))
    return [View.of(y, shape_of(y)), *finals]


def _f32(shape: Shape) -> ir.Type:
    return tensor_type(TensorType(shape, F32))


def _recurrence(operands: Sequence[ir.Value], gates: Sequence[str], cell_clip: float) -> func.FuncOp:
    steps, batch, directions, rows = shape_of(operands[0])
    y_shape = (steps, batch, directions, rows // 4)
    types = [operand.type for operand in operands]
    module_body = ir.InsertionPoint.current.block.owner.parent.regions[0].blocks[0]
    with ir.InsertionPoint(module_body):
        # Kernels share this namespace, and their names end in an underscore and a number.
        name = f"layer.lstm.{len(module_body.operations) - 1}"
        function = func.FuncOp(name, (types, [_f32(y_shape), *types[2:]]), visibility="private")
    function.attributes[NAME_ATTRIBUTE] = ir.StringAttr.get("lstm")
    function.attributes["lowerdeck.gates"] = ir.ArrayAttr.get([ir.StringAttr.get(gate) for gate in gates])
    function.attributes["lowerdeck.cell_clip"] = real(cell_clip)
    with ir.InsertionPoint(function.add_entry_block()):
        projected, weights, h0, c0 = function.arguments
        loop = scf.ForOp(_index(0), _index(steps), _index(1), [Ops().value(np.zeros(y_shape)), h0, c0])
        with ir.InsertionPoint(loop.body):
            ops, (y, h, c), forward = Ops(), loop.inner_iter_args, loop.induction_variable
            times = [forward, arith.subi(_index(steps - 1), forward)] if directions == 2 else [forward]
            from_input = [_extract(projected, time, direction) for direction, time in enumerate(times)]
            z = ops.add(
                ops.concat([ops.reshape(part, (1, batch, rows)) for part in from_input], 0),
                ops.matmul(h, weights),
            )
            h, c = _cell(ops, z, c, gates, cell_clip)
            for direction, time in enumerate(times):
                y = _insert(
                    ops.reshape(ops.slice(h, 0, direction, 1), (1, batch, 1, rows // 4)), y, time, direction
                )
            scf.yield_([y, h, c])
        func.return_(list(loop.results))
    return function


def _cell(
    ops: Ops, z: Operand, c: Operand, gates: Sequence[str], cell_clip: float
) -> tuple[Operand, Operand]:
    algebra = Algebra[Operand](
        ops.multiply,
        lambda x, factor, addend: ops.add(ops.multiply(x, factor), addend),
        ops.clamp,
        lambda x: ops.pointwise("sigmoid", x),
        lambda x: ops.pointwise("tanh", x),
    )

    def opened(x: Operand) -> Operand:
        if len(set(gates)) == 1:
            return gate(algebra, gates[0], x)
        return ops.concat([gate(algebra, name, ops.slice(x, 0, d, 1)) for d, name in enumerate(gates)], 0)

    hidden = shape_of(c)[2]
    *sums, candidate = (ops.slice(z, 2, index * hidden, hidden) for index in range(GATES))
    return cell_step(algebra, [*map(opened, sums), algebra.tanh(candidate)], c, cell_clip)


def _index(value: int) -> ir.Value:
    return arith.constant(ir.IndexType.get(), value)


def _step_slice(whole: ir.Value, time: ir.Value, direction: int) -> tuple[list[ir.Value | int], ...]:
    """Dynamic, then static, offsets, sizes and strides of `whole[time, :, direction, :]`."""
    _, batch, _, width = shape_of(whole)
    return [time], [], [], [ir.ShapedType.get_dynamic_size(), 0, direction, 0], [1, batch, 1, width], [1] * 4


def _extract(whole: ir.Value, time: ir.Value, direction: int) -> ir.Value:
    _, batch, _, width = shape_of(whole)
    return tensor.extract_slice(_f32((1, batch, 1, width)), whole, *_step_slice(whole, time, direction))


def _insert(part: ir.Value, whole: ir.Value, time: ir.Value, direction: int) -> ir.Value:
    return tensor.insert_slice(part, whole, *_step_slice(whole, time, direction))
