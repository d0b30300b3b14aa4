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


def _with_special_terms(spectrum: Array, parts: list[Array], sign: int) -> tuple[Array, Array]:
    """Adds the terms of infinities and NaNs, one by one, to the transform of the finite values.

    TOSA defines a direct sum, where infinities of both signs meet and give NaN. A fast transform groups the
    terms otherwise, and other elements become NaN.
    """
    real, imaginary = spectrum.real.copy(), spectrum.imag.copy()
    _, height, width = parts[0].shape
    rows, columns = np.ogrid[:height, : real.shape[2]]
    is_settled = np.zeros(len(real), bool)
    # RFFT2D's imaginary part is zero at four places, whatever the input.
    can_be_nan = (len(parts) == 2) | (2 * rows % height > 0) | (2 * columns % width > 0)
    for batch, y, x in np.argwhere(~np.isfinite(sum(parts))):
        if is_settled[batch]:
            continue
        down, across = y * rows % height / height, x * columns % width / width
        angle = sign * 2 * np.pi * (down + across)
        cosine, sine, value = np.cos(angle), np.sin(angle), [part[batch, y, x] for part in parts]
        if len(parts) == 2:
            real[batch] += value[0] * cosine + value[1] * sine
            imaginary[batch] += value[1] * cosine - value[0] * sine
        else:
            real[batch] += value[0] * cosine
            # RFFT2D leaves out the sines of whole half turns along both axes.
            imaginary[batch] -= np.where((down % 0.5 == 0) & (across % 0.5 == 0), 0, value[0] * sine)
        is_settled[batch] = np.isnan(real[batch]).all() and np.isnan(imaginary[batch][can_be_nan]).all()
    return real, imaginary


def _finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0)


def fft2d(
    real: Array, imaginary: Array, *, types: Types, inverse: bool, local_bound: bool
) -> tuple[Array, Array]:
    signal = _finite(real) + 1j * _finite(imaginary)
    # TOSA's inverse is not divided by the size.
    spectrum = np.fft.ifft2(signal, norm="forward") if inverse else np.fft.fft2(signal)
    return _with_special_terms(spectrum, [real, imaginary], -1 if inverse else 1)


def rfft2d(x: Array, *, types: Types, local_bound: bool) -> tuple[Array, Array]:
    return _with_special_terms(np.fft.rfft2(_finite(x)), [x], 1)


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
