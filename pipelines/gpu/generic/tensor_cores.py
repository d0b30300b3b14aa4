"""The f16 products and convolutions that IREE's own pipelines can put on CUDA's tensor cores.

Not on Vulkan's: the cooperative-matrix shaders that IREE writes are invalid.
"""

import math
from collections.abc import Sequence

from iree.compiler import ir

from ....core.graph import DType
from ...ir.nests import Nest
from ...ir.ops import Op, type_of

_MATRIX_EDGE = 16
# Below this, the dispatches that the epilogue and the padding then need cost more than is gained.
_LEAST_MULTIPLY_ADDS = 1 << 18
# With both operands read directly: two widenings, a product and a sum.
_PRODUCT_OPS = 4


def left_to_tensor_cores(ops: Sequence[Op]) -> set[ir.Value]:
    """Each such result, and the zeros that it starts from."""
    spared = set()
    for op in ops:
        if op.name == "linalg.generic" and _fits(Nest(op)):
            zeros = op.operands[-1]
            spared |= {op.result, zeros, zeros.owner.operands[1]}
    return spared


def _fits(nest: Nest) -> bool:
    operands = [type_of(operand) for operand in nest.op.operands]
    if [t.dtype for t in operands] != [DType.FP16, DType.FP16, DType.FP32] or nest.cost != _PRODUCT_OPS:
        return False
    source, _, result = (t.shape for t in operands)
    is_product = len(result) == 3 and len(nest.reduced) == 1
    is_conv2d = len(source) == len(result) == 4 and len(nest.reduced) == 3
    edges = (result[-2], result[-1], source[-1])
    return (
        (is_product or is_conv2d)
        and all(edge % _MATRIX_EDGE == 0 for edge in edges)
        and math.prod(nest.sizes) >= _LEAST_MULTIPLY_ADDS
    )
