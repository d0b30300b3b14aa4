"""Whether the results that a script has timed are the expected ones."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from lowerdeck.core.graph import TensorSpec

Arrays = Mapping[str, np.ndarray]
_FLOAT_SHARE = 1e-4
# LiteRT's quantised kernels round in their own way. On the benchmark's networks that moves scores by up to
# 9% of their spread, and changes under 1% of a segmentation's classes.
_PEER_SPREAD_SHARE = 0.15
_PEER_CLASS_SHARE = 0.02
# Two quantisations of one network have other scales and other errors. Those of MiniLM correlate at 0.86, and
# unrelated results near 0.
_LEAST_CORRELATION = 0.8


def agrees(results: Arrays, expected: Arrays) -> bool:
    """Integers exactly. Floats within a share of the largest finite value, with the same special values."""
    return bool(results) and all(_is_same(result, expected[name]) for name, result in results.items())


def peer_agrees(
    results: Iterable[np.ndarray], specs: Sequence[TensorSpec], expected: Arrays, is_requantised: bool = False
) -> bool:
    """Whether another runtime, whose results come in order, has done the same work."""
    results, is_like = list(results), _correlates if is_requantised else _is_near
    return len(results) == len(specs) and all(
        is_like(result, expected[spec.name]) for result, spec in zip(results, specs)
    )


def _correlates(result: np.ndarray, wanted: np.ndarray) -> bool:
    return (
        result.size == wanted.size and np.corrcoef(result.ravel(), wanted.ravel())[0, 1] >= _LEAST_CORRELATION
    )


def _is_same(result: np.ndarray, wanted: np.ndarray) -> bool:
    if result.size != wanted.size:
        return False
    if result.dtype.kind in "biu":
        return np.array_equal(result.ravel(), wanted.ravel())
    result, wanted = result.astype(np.float64).ravel(), wanted.astype(np.float64).ravel()
    largest = np.abs(wanted).max(where=np.isfinite(wanted), initial=0)
    return np.allclose(result, wanted, rtol=0, atol=_FLOAT_SHARE * largest, equal_nan=True)


def _is_near(result: np.ndarray, wanted: np.ndarray) -> bool:
    if result.dtype.kind not in "iu" or result.size != wanted.size:
        return _is_same(result, wanted)
    # TOSA stores a uint8 tensor as int8 with the same bits.
    scores, wanted = result.astype(np.float64).ravel(), wanted.astype(result.dtype).astype(np.float64).ravel()
    if result.itemsize > 2:
        return bool(np.mean(scores != wanted) <= _PEER_CLASS_SHARE)
    one_step = 1
    return bool(np.sqrt(np.mean((scores - wanted) ** 2)) <= _PEER_SPREAD_SHARE * wanted.std() + one_step)
