"""Sparse constants. Each level of the traversal is dense, or lists the indices that it has (CSR)."""

from typing import Any

import numpy as np

from ....core.graph import InvalidModel, Shape

_DENSE = 0


def densified(elements: np.ndarray, shape: Shape, sparsity: Any) -> np.ndarray:
    """Levels from `len(shape)` on run within a block, along the axes that `blockMap` lists."""
    order = [int(axis) for axis in sparsity.traversalOrder]
    blocked = [] if sparsity.blockMap is None else [int(axis) for axis in sparsity.blockMap]
    levels = dict(zip(order, sparsity.dimMetadata, strict=True))
    # One row for each level so far, and one column for each position that they reach.
    positions = np.zeros((0, 1), np.int64)
    for level in levels.values():
        count = positions.shape[1]
        if level.format == _DENSE:
            if count * level.denseSize > max(np.prod(shape), 1):
                raise InvalidModel("its sparse form holds more than its shape")
            lengths, indices = np.full(count, level.denseSize), np.tile(np.arange(level.denseSize), count)
        else:
            segments = np.asarray(level.arraySegments.values, np.int64)[: count + 1]
            stored = level.arrayIndices.values
            indices = np.asarray([] if stored is None else stored, np.int64)[segments[0] : segments[-1]]
            lengths = np.diff(segments)
            if lengths.sum() != len(indices):
                raise InvalidModel("its sparse form lacks indices")
        positions = np.vstack([positions.repeat(lengths, axis=1), indices])
    coordinates = dict(zip(order, positions))
    for inner, axis in enumerate(blocked, len(shape)):
        coordinates[axis] = coordinates[axis] * levels[inner].denseSize + coordinates[inner]
    dense = np.zeros(shape, elements.dtype)
    flat = np.ravel_multi_index([coordinates[axis] for axis in range(len(shape))], shape)
    dense.reshape(-1)[flat] = elements[: len(flat)]
    return dense
