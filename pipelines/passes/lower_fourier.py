"""FFT2D and RFFT2D become direct sums over a table of twiddle factors computed here in float64."""

import numpy as np
from iree.compiler import ir

from ...core.graph import DType
from ..ir import tensors
from ..ir.constants import tensor_constant
from ..ir.numbers import Num
from ..ir.ops import Op, rewrite
from ..ir.registers import widen


def _transform(op: Op) -> list[ir.Value]:
    _, height, width = op.input.shape
    # Both sizes are powers of two, so every angle is a multiple of one step.
    period = max(height, width)
    angles = np.arange(period) * (2 * np.pi / period) * (-1 if op.get("inverse") else 1)
    cosines, sines = (tensor_constant(np.round(f(angles), 14), DType.FP32) for f in (np.cos, np.sin))
    n, oy, ox, iy, ix = tensors.axes(5)
    inputs = [(operand, [n, iy, ix]) for operand in op.operands]

    def twiddle() -> tuple[Num, Num]:
        row, column, y, x = (tensors.loop_index(loop).to("i32") for loop in range(1, 5))
        step = (row * y * (period // height) + column * x * (period // width)) & (period - 1)
        return tensors.element(cosines, [step]), tensors.element(sines, [step])

    def real(*values: Num) -> Num:
        cosine, sine = twiddle()
        term = values[0] * cosine
        return values[-1] + (term + values[1] * sine if len(inputs) == 2 else term)

    def imaginary(*values: Num) -> Num:
        cosine, sine = twiddle()
        term = -values[0] * sine
        return values[-1] + (term + values[1] * cosine if len(inputs) == 2 else term)

    zeros = tensors.filled(op.output, widen(0, DType.FP32))
    return [tensors.generic(inputs, (zeros, [n, oy, ox]), 5, part) for part in (real, imaginary)]


def lower_fourier(module: ir.Module) -> None:
    rewrite(module, {"tosa.fft2d": _transform, "tosa.rfft2d": _transform})
