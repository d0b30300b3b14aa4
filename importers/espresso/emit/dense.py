"""Matrix products and lookups in TOSA."""

import math

import numpy as np

from ...writer.ops import I32, Ops
from ...writer.views import View
from ..read.axes import SEQ, H, K, N, W
from .movement import index_vector
from .pointwise import activate


def inner_product(
    ops: Ops,
    x: View,
    *,
    weights: np.ndarray,
    bias: np.ndarray | None,
    activation: str | None,
    is_lookup: bool,
) -> View:
    outputs, inputs = weights.shape
    if is_lookup:
        ids = ops.cast(index_vector(ops, x, inputs, allows_negative=False), I32)
        y = ops.take(weights.T if bias is None else weights.T + bias, ids, 0)
        return View.of(activate(ops, y, activation), (x.size, outputs))
    rows, columns = _in_stored_order(x.reshaped((x.size // inputs, inputs)))
    y = ops.matmul(rows.row_major(ops, rows.dims[K:]), weights.T[None, columns])
    if bias is not None:
        y = ops.add(y, bias)
    return View.of(activate(ops, y, activation), (rows.dims[H], outputs))


def _in_stored_order(rows: View) -> tuple[View, np.ndarray]:
    """Rows with their elements as they are stored, and where each came from.

    Reordering the weights to match is free, and spares the transpose before a flatten.
    """
    columns = np.arange(rows.dims[W])
    by_axis = rows.runs_by_axis()
    if by_axis is None:
        return rows, columns
    runs = by_axis[W]
    order = sorted(range(len(runs)), key=lambda index: -runs[index].stride)
    columns = columns.reshape([run.size for run in runs]).transpose(order).reshape(-1)
    return View.walking(rows.stored, rows.dims, [*by_axis[H], *(runs[index] for index in order)]), columns


def batch_matmul(ops: Ops, a: View, b: View, *, transposed: tuple[bool, bool]) -> View:
    a, b = (x.transposed(ops, (SEQ, N, K, W, H)) if flag else x for x, flag in zip((a, b), transposed))
    batch = np.broadcast_shapes(a.dims[:H], b.dims[:H])
    dims = (*batch, a.dims[H], b.dims[W])
    if math.prod(b.dims[:H]) == 1:
        depth = a.dims[W]
        return View.of(
            ops.matmul(a.row_major(ops, (1, a.size // depth, depth)), b.row_major(ops, b.dims[K:])), dims
        )
    left, right = (
        ops.reshape(
            ops.broadcast(x.row_major(ops, x.dims), batch + x.dims[H:]), (math.prod(batch), *x.dims[H:])
        )
        for x in (a, b)
    )
    return View.of(ops.matmul(left, right), dims)
