"""Operators that combine the elements along an axis."""

from collections.abc import Callable

import numpy as np

from .numbers import Array, Operators, Types, exactly, larger, less_zero_point, require_fit, smaller

# A float64 sum of this many 16-bit products is still exact.
_EXACT_DEPTH = 2**22


def _reduce(function: np.ufunc) -> Callable[..., Array]:
    return lambda x, *, types, axis: function.reduce(x, axis, keepdims=True)


def _reduce_extremum(choose: Callable[[str], np.ufunc]) -> Callable[..., Array]:
    return lambda x, *, types, axis, nan_mode: choose(nan_mode).reduce(x, axis, keepdims=True)


def reduce_sum(x: Array, *, types: Types, axis: int) -> Array:
    if not types.source.is_float:
        exactly(lambda terms: terms.cumsum(axis), types.source, "a partial sum", x)
    return x.sum(axis, keepdims=True)


def argmax(x: Array, *, types: Types, axis: int, nan_mode: str) -> Array:
    if nan_mode == "IGNORE":
        # With nothing but NaN there is no match, and the first index stands.
        return np.argmax(x == np.fmax.reduce(x, axis, keepdims=True), axis)
    return np.argmax(x, axis)


def matmul(a: Array, b: Array, a_zp: Array, b_zp: Array, *, types: Types) -> Array:
    a, b = less_zero_point(a, a_zp, types.source), less_zero_point(b, b_zp, types.source)
    if types.source.is_float or a.shape[-1] > _EXACT_DEPTH:
        return require_fit(a @ b, types.result.dtype, "a sum")
    product = a.astype(np.float64) @ b.astype(np.float64)
    return require_fit(product.astype(np.int64), types.result.dtype, "a sum")


def fft2d(
    real: Array, imaginary: Array, *, types: Types, inverse: bool, local_bound: bool
) -> tuple[Array, Array]:
    signal = real.astype(np.complex128)
    signal.imag = imaginary
    # TOSA's inverse is not divided by the size.
    spectrum = np.fft.ifft2(signal, norm="forward") if inverse else np.fft.fft2(signal)
    return spectrum.real, spectrum.imag


def rfft2d(x: Array, *, types: Types, local_bound: bool) -> tuple[Array, Array]:
    spectrum = np.fft.rfft2(x)
    return spectrum.real, spectrum.imag


OPERATORS: Operators = {
    "ARGMAX": argmax,
    "FFT2D": fft2d,
    "MATMUL": matmul,
    "REDUCE_ALL": _reduce(np.logical_and),
    "REDUCE_ANY": _reduce(np.logical_or),
    "REDUCE_MAX": _reduce_extremum(larger),
    "REDUCE_MIN": _reduce_extremum(smaller),
    "REDUCE_PRODUCT": _reduce(np.multiply),
    "REDUCE_SUM": reduce_sum,
    "RFFT2D": rfft2d,
}
