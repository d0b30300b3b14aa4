"""Two f32 MATMULs by constants, with only a bias between them, become one where that is less work."""

import numpy as np
from iree.compiler import ir

from ...core.graph import DType
from ..ir.constants import tensor_constant
from ..ir.ops import Op, create, producer, rewrite, users
from ..passes.fold_constants import remove_dead_ops


def _only_feeder(value: ir.Value, name: str) -> Op | None:
    op = producer(value)
    return op if op and op.name == name and len(users(value)) == 1 else None


def _merge(second: Op) -> ir.Value | None:
    add = _only_feeder(second.operands[0], "tosa.add")
    first = _only_feeder((add or second).operands[0], "tosa.matmul")
    if first is None or first.input.dtype is not DType.FP32 or first.output != second.input:
        return None
    inner, outer = first.constant(1), second.constant(1)
    bias = add.constant(1) if add else np.zeros((1, 1, 1))
    if inner is None or outer is None or bias is None or bias.shape[1] != 1:
        return None
    if inner.shape[1] * outer.shape[2] >= inner[0].size + outer[0].size:
        return None
    with np.errstate(all="ignore"):
        weights = (inner.astype(np.float64) @ outer).astype(np.float32)
        bias = (np.broadcast_to(bias, (len(outer), 1, outer.shape[1])).astype(np.float64) @ outer).astype(
            np.float32
        )
    if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
        return None
    operands = [first.operands[0], tensor_constant(weights, DType.FP32), *second.operands[2:]]
    product = create("tosa.matmul", operands, [second.result.type]).result
    return create("tosa.add", [product, tensor_constant(bias, DType.FP32)], [product.type]).result


def merge_linear_layers(module: ir.Module) -> None:
    rewrite(module, {"tosa.matmul": _merge})
    remove_dead_ops(module)
