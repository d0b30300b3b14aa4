"""Resizing and resampling."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.graph import Shape
from .elementwise import Array
from .movement import inside
from .rounding import Rounding


def _grid(mode: str, length: Any, count: int) -> Array:
    """`count` points on an interval from 0 to `length`. One that runs backwards has a negative length."""
    at, sense, length = np.arange(count), np.where(length < 0, -1, 1), np.abs(length)
    if mode == "DEFAULT":
        return sense * at * (length + 1) / count
    if mode == "UNALIGN_CORNERS":
        return sense * ((at + 0.5) * (length + 1) / count - 0.5)
    if mode == "OFFSET_CORNERS":
        return sense * (at + 0.5) * np.maximum(length, 1) / count
    return sense * length * (at / (count - 1) if count > 1 else (at + 0.5) * (mode == "ALIGN_CORNERS"))


def _resize(r: Rounding, x: Array, size: Shape, sampling_mode: str, is_nearest: bool) -> Array:
    for axis, new in enumerate(size, -len(size)):
        old = x.shape[axis]
        if is_nearest:
            x = x.take((2 * np.arange(new) + (sampling_mode == "UNALIGN_CORNERS")) * old // (2 * new), axis)
        elif new != old or sampling_mode == "OFFSET_CORNERS":
            points = _grid(sampling_mode, old - 1, new).clip(0, old - 1)
            low, high = (x.take(pixels.astype(int), axis) for pixels in (np.floor(points), np.ceil(points)))
            x = _between(r, low, high, (points % 1).reshape(-1, *(1,) * (-1 - axis)))
    return x


def _between(r: Rounding, low: Array, high: Array, share: Array) -> Array:
    return r(low * (1 - share) + high * share, lambda: 2 * (np.abs(low) + np.abs(high)))


def _bilinear(r: Rounding, pixel: Callable[[Array, Array], Array], y: Array, x: Array) -> Array:
    """`pixel` gives the channels on a last axis."""
    top, left = np.floor(y), np.floor(x)
    rows = [
        _between(r, pixel(row, left), pixel(row, left + 1), (x - left)[..., None]) for row in (top, top + 1)
    ]
    return _between(r, rows[0], rows[1], (y - top)[..., None])


def _clamped(x: Array, images: Array, rows: Array, columns: Array) -> Array:
    y, z = (np.nan_to_num(at).clip(0, size - 1).astype(int) for at, size in zip((rows, columns), x.shape[2:]))
    return x[images, :, y, z]


def _in_pixels(
    r: Rounding, at: Array, size: int, coordinates_mode: str, align_corners: bool, padding_mode: str
) -> Array:
    if coordinates_mode != "unnormalized":
        share = (at + 1) / 2 if coordinates_mode == "normalized_minus_one_to_one" else at
        at = r(
            share * (size - 1) if align_corners else share * size - 0.5, lambda: size * (1 + np.abs(share))
        )
    if padding_mode in ("reflection", "symmetric"):
        # The mirror stands on the last pixel, or on its far edge. Without aligned corners it is PyTorch's.
        on_pixel = padding_mode == "reflection" and (align_corners or coordinates_mode == "unnormalized")
        edge, span = (0, size - 1) if on_pixel else (-0.5, size)
        folded = edge + span - np.abs((at - edge) % (2 * span or 1) - span)
        at = r(folded, lambda: size + np.abs(at))
    return at if padding_mode == "constant" else at.clip(0, size - 1)


def _resample(
    r: Rounding, x: Array, points: Array, is_nearest: bool, padding_value: float, **modes: Any
) -> Array:
    rows, columns = (_in_pixels(r, points[..., 1 - at], size, **modes) for at, size in enumerate(x.shape[2:]))

    def pixel(y: Array, z: Array) -> Array:
        is_inside = (y >= 0) & (y < x.shape[2]) & (z >= 0) & (z < x.shape[3]) | (
            modes["padding_mode"] != "constant"
        )
        return np.where(
            is_inside[..., None], _clamped(x, np.arange(len(x))[:, None, None], y, z), padding_value
        )

    return np.moveaxis(
        pixel(rows.round(), columns.round()) if is_nearest else _bilinear(r, pixel, rows, columns), -1, 1
    )


def _affine(r: Rounding, x: Array, matrix: Array, size: Shape, **sampling: Any) -> Array:
    rows, columns = np.meshgrid(*(np.linspace(-1, 1, count) for count in size), indexing="ij")
    grid = np.stack([columns, rows, np.ones(size)], -1)
    points = r.product(np.matmul, grid, matrix.reshape(-1, 1, 2, 3).mT, 3)
    return _resample(r, x, np.broadcast_to(points, (len(x), *size, 2)), **sampling)


def _crop_resize(
    r: Rounding,
    x: Array,
    boxes: Array,
    images: Array,
    size: Shape,
    is_normalised: bool,
    scale: float,
    box_mode: str,
    sampling_mode: str,
    pad_value: float,
) -> Array:
    """A point beyond the image gives `pad_value`, unless the box itself lies inside."""
    grids, within = [], []
    for at, (count, own) in enumerate(zip(size, x.shape[2:])):
        first, second = (boxes[:, (at ^ ("WIDTH" in box_mode)) + 2 * side, None] for side in (0, 1))
        ends = (first - second / 2, first + second / 2) if "CENTER" in box_mode else (first, second)
        start, end = (r(r(value) * scale * (own - 1 if is_normalised else 1)) for value in ends)
        points = r(start + _grid(sampling_mode, end - start, count), lambda: 2 * (abs(start) + abs(end) + 1))  # noqa: B023
        is_box_inside = (np.minimum(start, end) >= 0) & (np.maximum(start, end) <= own - 1)
        within.append(is_box_inside | ((points >= 0) & (points <= own - 1)))
        grids.append(points.clip(0, own - 1))
    which = inside(images, len(x))[..., None, None]
    y = _bilinear(
        r, lambda *place: _clamped(x, which, *place), grids[0][:, None, :, None], grids[1][:, None, None]
    )
    return np.moveaxis(
        np.where((within[0][:, None, :, None] & within[1][:, None, None])[..., None], y, pad_value), -1, 2
    )


ROUNDING: dict[str, Callable[..., Any]] = {
    "affine": _affine,
    "crop_resize": _crop_resize,
    "resample": _resample,
    "resize": _resize,
}
