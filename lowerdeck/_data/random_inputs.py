"""Seeded inputs that a model can take."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.graph import InvalidInput, TensorSpec


def random_inputs(specs: Sequence[TensorSpec], seed: int = 0) -> dict[str, np.ndarray]:
    return dict(inputs_of_calls(specs, None, 1, seed)[0])


def inputs_of_calls(
    specs: Sequence[TensorSpec], given: Mapping[str, Any] | None, calls: int, seed: int
) -> list[Mapping[str, Any]]:
    """The given inputs in every call, or else fresh random ones in each."""
    if given is not None:
        return [given] * calls
    if seed < 0:
        raise InvalidInput(f"a seed cannot be negative, as {seed} is")
    generator = np.random.default_rng(seed)
    return [
        {spec.name: np.asarray(_draw(spec, generator)).astype(spec.dtype) for spec in specs}
        for _ in range(calls)
    ]


def _draw(spec: TensorSpec, generator: np.random.Generator) -> np.ndarray:
    if spec.index_limit is not None:
        return generator.integers(0, spec.index_limit, spec.shape)
    if spec.element.is_float and not spec.image:
        return generator.uniform(*(spec.sample_range or (-1.0, 1.0)), spec.shape)
    low, high = spec.sample_range or ((0, 255) if spec.image else spec.element.range)
    if spec.distinct and spec.shape and spec.shape[-1] <= high - low + 1 < 2**62:
        count = int(high - low + 1)
        rows = [generator.choice(count, spec.shape[-1], replace=False) for _ in np.ndindex(spec.shape[:-1])]
        return np.reshape(rows, spec.shape) + int(low)
    return generator.integers(int(low), int(high), spec.shape, endpoint=True)
