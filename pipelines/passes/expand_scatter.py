"""SCATTER becomes a gather, so that nothing writes in place to a tensor that the graph or its caller holds.

Only a fresh table is scattered into. It tells, for each row of the result, which update lands there, if any.
"""

import numpy as np
from iree.compiler import ir

from ...graph import DType, TensorType
from ..ir import tensors
from ..ir.constants import tensor_constant
from ..ir.numbers import literal
from ..ir.ops import Op, create, mlir_type, rewrite, type_of

_UNTOUCHED = -1


def _update_table(indices: ir.Value, rows: int) -> ir.Value:
    batches, count = type_of(indices).shape
    each = TensorType((batches, count), DType.INT32)
    places = tensors.pointwise(
        each, [indices], lambda row: tensors.loop_index(0).to("i32") * rows + row.clip(0, rows - 1).to("i32")
    )
    numbers = tensors.tabulate(each, lambda _, number: number.to("i32"))
    blank = tensors.filled(TensorType((batches * rows,), DType.INT32), literal(_UNTOUCHED, "i32"))
    operands = [tensors.reshape(numbers, (each.size,)), tensors.reshape(places, (each.size,)), blank]
    attributes = {"dimension_map": ir.DenseI64ArrayAttr.get([0]), "unique_indices": ir.BoolAttr.get(True)}
    scatter = ir.Operation.create("iree_linalg_ext.scatter", [blank.type], operands, attributes, regions=1)
    block = scatter.regions[0].blocks.append(*[blank.type.element_type] * 2)
    with ir.InsertionPoint(block):
        create("iree_linalg_ext.yield", [block.arguments[0]])
    return scatter.result


def _scatter(op: Op) -> ir.Value:
    original, indices, updates = op.operands
    batches, rows, _ = op.input.shape
    table = _update_table(indices, rows)
    # GATHER clamps its indices, so an untouched row reads the first update, which SELECT then drops.
    gathered = create("tosa.gather", [updates, tensors.reshape(table, (batches, rows))], [original.type])
    untouched = tensor_constant(np.full((1, 1, 1), _UNTOUCHED), DType.INT32)
    flags = mlir_type(TensorType((batches, rows, 1), DType.BOOL))
    is_kept = create("tosa.equal", [tensors.reshape(table, (batches, rows, 1)), untouched], [flags])
    return create("tosa.select", [is_kept.result, original, gathered.result], [original.type]).result


def expand_scatter(module: ir.Module) -> None:
    rewrite(module, {"tosa.scatter": _scatter})
