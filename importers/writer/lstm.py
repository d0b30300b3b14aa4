"""The LSTM composite and its portable body. `core/composites/lstm.py` defines its operands."""

from collections.abc import Sequence

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, scf, tensor

from ...core.composites import Algebra
from ...core.composites.lstm import GATES, cell_step, gate
from ...core.graph import TensorType
from .composites import composite
from .module import tensor_type
from .ops import F32, Operand, Ops, dtype_of, shape_of


def lstm_recurrence(
    ops: Ops,
    sums: Operand,
    weights: Operand,
    h0: Operand,
    c0: Operand,
    gates: Sequence[str],
    cell_clip: float,
) -> list[Operand]:
    """(y, h, c) in the type of `sums`. The state is carried in f32."""
    operands = [ops.cast(operand, F32) for operand in (sums, weights, h0, c0)]
    results = composite(ops, "lstm", operands, _body, gates=gates, cell_clip=float(cell_clip))
    return [ops.cast(result, dtype_of(sums)) for result in results]


def _body(
    outer: Ops, sums: Operand, weights: Operand, *initial: Operand, gates: Sequence[str], cell_clip: float
) -> list[Operand]:
    steps, batch, directions, rows = shape_of(sums)
    hidden = rows // GATES
    bounds = _index(0), _index(steps), _index(1)
    loop = scf.ForOp(
        *bounds, [outer.value(np.zeros((steps, batch, directions, hidden), np.float32)), *initial]
    )
    with ir.InsertionPoint(loop.body):
        ops, (y, h, c), forward = Ops(), loop.inner_iter_args, loop.induction_variable
        times = [forward, arith.subi(_index(steps - 1), forward)] if directions == 2 else [forward]
        from_input = [_extract(sums, time, direction) for direction, time in enumerate(times)]
        z = ops.concat([ops.reshape(part, (1, batch, rows)) for part in from_input], 0)
        h, c = _cell(ops, ops.add(z, ops.matmul(h, weights)), c, gates, cell_clip)
        for direction, time in enumerate(times):
            part = ops.reshape(ops.slice(h, 0, direction, 1), (1, batch, 1, hidden))
            y = tensor.insert_slice(part, y, *_step_slice(y, time, direction))
        scf.yield_([y, h, c])
    return list(loop.results)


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
    part = tensor_type(TensorType((1, batch, 1, width), F32))
    return tensor.extract_slice(part, whole, *_step_slice(whole, time, direction))
