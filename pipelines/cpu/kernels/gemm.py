"""A convolution or MATMUL as a matrix product: its dot instruction, and the order of its terms."""

import math
from dataclasses import dataclass

import numpy as np

from ....core.graph import DType
from ...analysis.contractions import Contraction, flattened
from ...ir.control import ceil_div
from ...ir.ops import type_of
from ..isa import FLOAT_DOT, LONG_DOT, Dot, Isa


@dataclass(frozen=True)
class Gemm:
    """The sum goes over the `outer` taps, and for each over a run of activations that lie side by side."""

    conv: Contraction
    dot: Dot
    outer: tuple[int, ...]
    run: int
    # Whether weights that come at run time can be read as the model has them, a row of filters for each term.
    weights_in_place: bool

    @property
    def steps(self) -> int:
        """Of one run."""
        return ceil_div(self.run, self.dot.group)

    @property
    def all_steps(self) -> int:
        return math.prod(self.outer) * self.steps


def gemm_of(conv: Contraction, isa: Isa) -> Gemm:
    conv = flattened(conv)
    *outer, last = (axis.taps for axis in conv.window)
    has_rows = conv.right is not None and conv.right.column_stride == 1
    in_place = has_rows and conv.is_float and conv.filters >= isa.lanes
    if conv.window[-1].dilation == 1:
        return Gemm(conv, _choose_dot(conv, isa), tuple(outer), last * conv.channels, in_place)
    return Gemm(conv, _choose_dot(conv, isa), (*outer, last), conv.channels, in_place)


def _choose_dot(conv: Contraction, isa: Isa) -> Dot:
    if conv.is_float:
        return FLOAT_DOT
    if type_of(conv.op.operands[1]).dtype.bits > 8:
        return LONG_DOT
    if isa.byte_dot and conv.op.input.dtype is DType.INT8 and conv.weights and fit_bytes(conv.weights.values):
        return isa.byte_dot
    return isa.word_dot


def fit_bytes(values: np.ndarray) -> bool:
    return values.dtype == np.int8 or bool(values.min() >= -128 and values.max() <= 127)
