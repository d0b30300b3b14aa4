"""One launch many times over, so that a call's own cost does not drown a small kernel that is being timed."""

import numpy as np
from iree.compiler import ir

from ..ir.constants import tensor_constant
from ..ir.ops import create, type_of

# No likely result, so that an element that a kernel never writes is wrong, whatever memory held before.
_POISON = 85


def repeat_launch(result: ir.Value, launches: int) -> ir.Value:
    """Each launch writes over the result of the one before, so none is merged, dropped or run alongside."""
    dispatch, tensor = result.owner, type_of(result)
    operands, entry_points = list(dispatch.operands), dispatch.attributes["entry_points"]
    dispatch.erase()
    result = tensor_constant(np.full(tensor.shape, _POISON, tensor.dtype.numpy), tensor.dtype)
    for _ in range(launches):
        # The result's binding follows the operands' in either form, so the kernel stays as it is.
        result = create(
            "flow.dispatch",
            [*operands, result],
            [result.type],
            entry_points=entry_points,
            tied_operands=ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IndexType.get(), len(operands))]),
            operandSegmentSizes=ir.DenseI32ArrayAttr.get([0, len(operands) + 1, 0, 0]),
        ).result
    return result
