"""Layers that only move values."""

from collections.abc import Sequence

import numpy as np

from ...core.graph import Shape, UndefinedResult


def unchanged(x: np.ndarray) -> np.ndarray:
    return x


def reshape(x: np.ndarray, *, dims: Shape, order: Shape) -> np.ndarray:
    result = np.empty(dims)
    destination = result.transpose(order)
    destination[...] = x.transpose(order).reshape(destination.shape)
    return result


def transpose(x: np.ndarray, *, axes: Shape) -> np.ndarray:
    return x.transpose(axes)


def concatenate(*inputs: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate(inputs, axis)


def stack(*inputs: np.ndarray, inner: int) -> np.ndarray:
    return np.stack([x.reshape(-1, inner) for x in inputs], 1)


def take_parts(x: np.ndarray, *, parts: Sequence[Sequence[range]]) -> list[np.ndarray]:
    return [x[tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in part)] for part in parts]


def pad(
    x: np.ndarray, *, padding: Sequence[tuple[int, int]], reflects: bool = False, value: float = 0
) -> np.ndarray:
    widths = [(0, 0)] * (x.ndim - len(padding)) + list(padding)
    return np.pad(x, widths, "reflect") if reflects else np.pad(x, widths, constant_values=value)


def as_indices(values: np.ndarray, size: int, allows_negative: bool = False) -> np.ndarray:
    """A flat list of indices. A fraction is dropped."""
    whole = np.trunc(values.astype(np.float32)).reshape(-1)
    is_valid = (whole >= (-size if allows_negative else 0)) & (whole < size)
    if not is_valid.all():
        raise UndefinedResult(f"index {whole[~is_valid][0]:g} is outside an axis of {size}")
    return whole.astype(np.int64) % size


def gather(x: np.ndarray, indices: np.ndarray, *, axis: int, allows_negative: bool) -> np.ndarray:
    return x.take(as_indices(indices, x.shape[axis], allows_negative), axis)


def scatter(
    x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, axis: int, allows_negative: bool
) -> np.ndarray:
    result = x.copy()
    rows = np.moveaxis(updates.reshape(*x.shape[:axis], indices.size, *x.shape[axis + 1 :]), axis, 0)
    for index, row in zip(as_indices(indices, x.shape[axis], allows_negative), rows):
        np.moveaxis(result, axis, 0)[index] = row
    return result
