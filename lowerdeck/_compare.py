"""When two results agree. docs/checking.md states the rule."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .graph import DType, Graph
from .graph.arrays import reinterpret_raw_bits, without_unit_axes

F32_TOLERANCE = 1e-4
# A 16-bit result can land one step away at each op, and the steps add up.
_STEPS_ALLOWED = 4


@dataclass(frozen=True)
class Comparison:
    """One tensor from one source, against a reference."""

    tensor: str
    source: str
    reference: str
    elements: int
    wrong: int
    # Integers: the largest difference. Floats: that, as a share of the largest reference value.
    error: float
    tolerance: float
    detail: str = ""

    @property
    def ok(self) -> bool:
        return not self.wrong


def float_tolerance(graph: Graph) -> float:
    """What the coarsest float type that the graph computes in allows."""
    computed = {graph.types[name].dtype for node in graph.nodes for name in node.outputs}
    coarse = [_STEPS_ALLOWED * _step(dtype) for dtype in computed & {DType.FP16, DType.BF16}]
    return max([F32_TOLERANCE, *coarse])


def _step(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).eps)


def element_errors(actual: np.ndarray, wanted: np.ndarray, dtype: DType) -> np.ndarray:
    """Each element's error, in the units of `Comparison.error`. A misplaced NaN is infinitely wrong."""
    got, want = actual.astype(np.float64), wanted.astype(np.float64)
    with np.errstate(invalid="ignore"):
        errors = np.abs(got - want)
    if not dtype.is_float:
        # float64 cannot tell large integers apart, but the comparison can.
        return np.where(actual != wanted, np.fmax(errors, 1), 0)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    largest = np.abs(want[np.isfinite(want)]).max(initial=np.finfo(np.float32).tiny)
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors / largest))


def compare(
    names: tuple[str, str, str], actual: np.ndarray, wanted: np.ndarray, dtype: DType, tolerance: float
) -> Comparison:
    """`names` are the tensor's, the source's and the reference's."""
    wanted = reinterpret_raw_bits(wanted, dtype.numpy)
    tolerance = tolerance if dtype.is_float else 0
    if without_unit_axes(actual.shape) != without_unit_axes(wanted.shape):
        detail = f"shape {list(actual.shape)}, not {list(wanted.shape)}"
        return Comparison(*names, actual.size, max(actual.size, 1), np.inf, tolerance, detail)
    wanted = wanted.reshape(actual.shape)
    errors = element_errors(actual, wanted, dtype)
    wrong = int(np.count_nonzero(errors > tolerance))
    detail = ""
    if wrong:
        worst = np.unravel_index(errors.argmax(), errors.shape)
        detail = f"at {list(map(int, worst))}: {actual[worst]}, not {wanted[worst]}"
    return Comparison(*names, actual.size, wrong, float(errors.max(initial=0)), tolerance, detail)
