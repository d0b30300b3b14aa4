"""The file as LiteRT runs it, and how far from lowerdeck's its results may rightly be."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...core.graph import BackendError
from .file.model import Operator, Tensor, op_names
from .file.read import read
from .file.write import write
from .imported import Imported
from .litert import Refused, interpret
from .mediapipe import TRANSPOSE_CONV_WITH_BIAS, to_builtins
from .rewrites import RECURRENT_OPS, add_biases, is_hybrid
from .rules import DETECTION
from .rules.selection import detection_options

Arrays = Mapping[str, np.ndarray]

# Its reference kernel leaves out the last channel of each window, and its others do not.
_WRONG_IN_REFERENCE = "LOCAL_RESPONSE_NORMALIZATION"
# These only move or pick values, so they have nothing to round.
_EXACT = op_names(
    """BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION DEPTH_TO_SPACE EXPAND_DIMS GATHER GATHER_ND MAXIMUM
    MAX_POOL_2D MINIMUM MIRROR_PAD PACK PAD PADV2 RESHAPE RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT SELECT_V2
    SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TOPK_V2 TRANSPOSE
    UNPACK"""
)
_INTERPOLATED = ("EXP", "LOG", "LOGISTIC", "RSQRT", "SOFTMAX", "TANH")
# A hundredth of int16's range. A table is furthest off where its function meets that range's end.
_INTERPOLATION_STEPS = 328
# Where rounded values feed back, as a share of the largest result, or of the range of integers.
_RECURRENT_SHARE = 0.05
# Rounding errors are uniform, with a deviation of step / sqrt(12). This is some fourteen of those.
_HYBRID_MARGIN = 4
_HYBRID = (
    "LiteRT quantises the activations beside int8 weights at each call, where lowerdeck keeps them in f32"
)


class Allowance(NamedTuple):
    """For an op on LiteRT's own operands, besides the rounding of floats."""

    radius: np.ndarray | float
    cause: str


class LiteRT:
    def __init__(self, imported: Imported) -> None:
        # The graph in `imported` has been rewritten, so the file is read afresh.
        file, self._content, self._key = read(imported.content), imported.content, imported.signature_key
        function = file.default if self._key is None else file.signatures[self._key]
        main, tensors, self._subgraph = function.graph, function.tensors, function.index
        self.notes: list[str] = []
        # Each op's results, in running order.
        self.results = {tensor.name: op for op in main.operators for tensor in op.outputs}
        has_custom_convolution = to_builtins(main)
        if add_biases(main) or has_custom_convolution:
            self._content, tensors, self._subgraph = write(main), main.tensors(), 0
        if has_custom_convolution:
            self.notes.append(
                f"LiteRT's reference kernels lack {TRANSPOSE_CONV_WITH_BIAS}, and ran TRANSPOSE_CONV"
            )
        self._kernels = "BUILTIN_REF"
        if any(op.op == _WRONG_IN_REFERENCE for op in main.all_operators()):
            self._kernels = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
            self.notes.append(
                f"LiteRT ran its optimised kernels, since its reference has {_WRONG_IN_REFERENCE} wrong"
            )
        own = set(function.tensors)
        self._numbers = {tensor.name: number for number, tensor in enumerate(tensors) if tensor in own}
        self.tensors = {tensor.name: tensor for tensor in function.tensors}

    def run(self, calls: Sequence[Arrays], names: Sequence[str]) -> list[dict[str, np.ndarray]]:
        """The named tensors after each of a row of calls."""
        detections = [op for op in map(self.results.get, names) if op and op.op == DETECTION]
        wanted = dict.fromkeys([*names, *(tensor.name for op in detections for tensor in op.outputs)])
        try:
            outcome = interpret(
                self._content,
                [
                    {self._numbers[name]: np.asarray(array, order="C") for name, array in call.items()}
                    for call in calls
                ],
                [self._numbers[name] for name in wanted],
                kernels=self._kernels,
                signature=self._key,
                subgraph=self._subgraph,
            )
        except Refused as reason:
            raise BackendError(f"LiteRT cannot run it: {reason}") from None
        results = [dict(zip(wanted, values.values())) for values in outcome.values]
        for values in results:
            for op in detections:
                _clear_empty_places(op, values)
        return results

    def allowance(self, name: str, values: Arrays) -> Allowance:
        """`values` are LiteRT's, for every tensor that is not stored in the file."""
        op, tensor, result = self.results[name], self.tensors[name], values[name]
        inner = [op, *(each for graph in op.subgraphs for each in graph.all_operators())]
        if tensor.is_float:
            if is_hybrid(op) and op.op not in RECURRENT_OPS and op.inputs[0].name in values:
                return Allowance(_hybrid_error(op, values[op.inputs[0].name]), _HYBRID)
            if any(map(is_hybrid, inner)):
                return Allowance(_RECURRENT_SHARE * float(np.abs(result).max()), _HYBRID)
            is_clamped = np.abs(result) == np.finfo(np.float32).max
            return Allowance(
                np.where(is_clamped, math.inf, 0), "LiteRT clamps an infinite result to the largest f32"
            )
        if not tensor.quantisation or op.op in _EXACT:
            return Allowance(0, "")
        return _integer_allowance(op, tensor, result)


def _integer_allowance(op: Operator, tensor: Tensor, result: np.ndarray) -> Allowance:
    span = 2 ** (8 * result.itemsize)
    if op.op in RECURRENT_OPS and op.op != "SVDF":
        cause = "LiteRT rounds an LSTM's gates and state at every step, where lowerdeck keeps them in f32"
        return Allowance(math.ceil(_RECURRENT_SHARE * span), cause)
    if op.op == "RESIZE_BILINEAR":
        # The ratio is off by up to 2^-11, which adds up along both axes.
        drift = span * sum(result.shape[1:3]) / 2**11
        return Allowance(1 + math.ceil(drift), "LiteRT holds the ratio of an integer resize in 10 bits")
    if op.op in _INTERPOLATED and tensor.type == "INT16":
        return Allowance(_INTERPOLATION_STEPS, "LiteRT interpolates int16 functions in a table")
    if op.op == "MUL" and op.inputs[0].scale * op.inputs[1].scale >= tensor.scale * 2**31 / span**2:
        return Allowance(math.inf, "these scales overflow LiteRT's integers, where lowerdeck saturates")
    return Allowance(1, "integers may round the other way, by one step")


def _hybrid_error(op: Operator, x: np.ndarray) -> np.ndarray | float:
    """For each channel of the result: a step of the activations, times the norm of that channel's weights."""
    weights = op.inputs[1]
    if weights.value is None or not weights.quantisation:
        return 0
    is_last = op.op == "DEPTHWISE_CONV_2D" or (op.op == "BATCH_MATMUL" and not op["adjY"])
    axis = -1 if is_last else -2 if op.op == "BATCH_MATMUL" else 0
    levels = weights.value.view(np.int8).astype(np.float64)
    rows = np.moveaxis(levels, axis, 0).reshape(levels.shape[axis], -1)
    return _HYBRID_MARGIN * np.abs(x).max() / 127 * np.linalg.norm(rows, axis=1) * weights.quantisation.scales


def _clear_empty_places(op: Operator, values: dict[str, np.ndarray]) -> None:
    """LiteRT leaves whatever its memory held there."""
    *lists, count = (values[tensor.name] for tensor in op.outputs)
    options = detection_options(op)
    each = 1 if options["use_regular_nms"] else options["max_classes_per_detection"]
    for entries in lists:
        entries[:, int(count[0]) * each :] = 0
        entries[:, np.arange(entries.shape[1]) % each >= options["num_classes"]] = 0
