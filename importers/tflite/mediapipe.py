"""MediaPipe's `Convolution2DTransposeBias` as builtin ops, so that LiteRT's own kernels run it too."""

import struct

import numpy as np

from ...core.graph import InvalidModel
from .file.model import Operator, Subgraph, Tensor

TRANSPOSE_CONV_WITH_BIAS = "Convolution2DTransposeBias"
_SAME, _VALID = 1, 2
_VERSION_WITH_BIAS = 3


def to_builtins(main: Subgraph) -> bool:
    """Whether there was any op to replace."""
    is_needed = any(op.op == TRANSPOSE_CONV_WITH_BIAS for op in main.all_operators())
    for graph in main.reachable():
        graph.operators = [new for op in graph.operators for new in _replacement(op)]
    return is_needed


def _replacement(op: Operator) -> list[Operator]:
    """Its options are a C struct: the padding, and the strides of width and height."""
    if op.op != TRANSPOSE_CONV_WITH_BIAS:
        return [op]
    options = (op.custom_options or b"")[:12]
    if len(options) < 12 or len(op.operands) != 3 or len(op.outputs) != 1 or len(op.operands[1].shape) != 4:
        raise InvalidModel(f"{op}: it needs an image, a filter, a bias, one result and 12 bytes of options")
    padding, stride_w, stride_h = struct.unpack("<3i", options)
    if padding not in (_SAME, _VALID) or min(stride_w, stride_h) < 1:
        raise InvalidModel(f"{op}: padding {padding} with strides {stride_h}x{stride_w} is not valid")
    x, weights, bias = op.operands
    filters, height, width, _ = weights.shape
    steps: list[Operator] = []

    def vector(sizes: list[int] | None = None) -> Tensor:
        return Tensor(
            f"{op.name}/shape", "INT32", (4,), value=None if sizes is None else np.array(sizes, np.int32)
        )

    def computed(name: str, *operands: Tensor) -> Tensor:
        steps.append(Operator(name, list(operands), [vector()]))
        return steps[-1].outputs[0]

    # The result's shape is computed in the graph, so that it follows a resized input.
    last, reach = computed("SUB", computed("SHAPE", x), vector([1] * 4)), vector([1, height, width, 0])
    steps[0].table, steps[0].options = "ShapeOptions", {"outType": 2}
    if padding == _SAME:
        # It crops what a convolution of an image of the input's size would pad.
        phase = computed("FLOOR_MOD", last, vector([1, stride_h, stride_w, 1]))
        reach = computed("MINIMUM", reach, computed("ADD", phase, vector([1] * 4)))
    covered = computed("ADD", computed("MUL", last, vector([1, stride_h, stride_w, 0])), reach)
    operands = [computed("ADD", covered, vector([0, 0, 0, filters])), weights, x, bias]
    fields = {"padding": padding - _SAME, "strideW": stride_w, "strideH": stride_h}
    convolution = Operator("TRANSPOSE_CONV", operands, op.outputs, "TransposeConvOptions", fields)
    convolution.version = _VERSION_WITH_BIAS
    return [*steps, convolution]
