"""When two results agree. docs/checking.md states the rule."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .graph import DType, Graph, InvalidInput, TensorSpec
from .graph.arrays import reinterpret_raw_bits, without_unit_axes
from .graph.cutting import nested_graphs

F32_TOLERANCE = 1e-4
# A 16-bit result can land one step away at each op, and the steps add up.
_STEPS_ALLOWED = 4
# An f32 sum of many terms is rounded many times.
_F32_STEPS = 32
_SATURATED_SHARE = 0.9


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

    @property
    def verdict(self) -> str:
        return "pass" if self.ok else "mismatch"

    @property
    def amount(self) -> str:
        if self.tolerance:
            return f"{self.error:.1e} (limit {self.tolerance:.0e})"
        return f"{self.wrong} of {self.elements} differ"

    def __str__(self) -> str:
        count = f"{self.wrong} of {self.elements}"
        return f"{self.tensor!r}: {self.source} differs from {self.reference} in {count}, {self.detail}"


def float_tolerance(graph: Graph) -> float:
    """What the coarsest float type that the graph computes in allows."""
    computed = {graph.types[name].dtype for node in graph.nodes for name in node.outputs}
    coarse = [_STEPS_ALLOWED * _step(dtype) for dtype in computed & {DType.FP16, DType.BF16}]
    inner = [float_tolerance(nested) for node in graph.nodes for nested in nested_graphs(node)]
    return max([F32_TOLERANCE, *coarse, *inner])


def rounding_step(dtype: DType) -> float:
    """How far an op's own rounding may move a value, as a share of it. fp8 is never computed in."""
    return {DType.FP32: _F32_STEPS, DType.FP16: 1, DType.BF16: 1}.get(dtype, 0) * _step(dtype)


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


def relative_error(actual: np.ndarray, wanted: np.ndarray, dtype: DType) -> float:
    """The largest difference as a share of the largest reference value, for integers too."""
    error = float(element_errors(actual, wanted, dtype).max(initial=0))
    return error if dtype.is_float else error / float(np.abs(wanted.astype(np.float64)).max(initial=1))


def is_saturated(array: np.ndarray, dtype: DType, tolerance: float) -> bool:
    """Whether nearly all values sit where a change before them would not show, as after a sure softmax."""
    values = array.astype(np.float64).reshape(-1)
    if not dtype.is_float:
        # A lone integer is a decision, such as a class.
        pinned = np.isin(values, dtype.range) | (values.size == 1 or dtype is DType.BOOL)
    else:
        margin = tolerance * np.abs(values[np.isfinite(values)]).max(initial=0)
        pinned = ~np.isfinite(values) | (np.abs(values) <= margin) | (np.abs(np.abs(values) - 1) <= tolerance)
    distinct, counts = np.unique(values, return_counts=True)
    if counts.max(initial=0) > 1:
        pinned |= values == distinct[counts.argmax()]
    return bool(np.count_nonzero(pinned) >= _SATURATED_SHARE * values.size)


def reinterpret_expected(given: np.ndarray, spec: TensorSpec) -> np.ndarray:
    if spec.unsigned_bits and given.dtype == f"u{spec.dtype.itemsize}":
        return given.view(spec.dtype)
    given = reinterpret_raw_bits(given, spec.dtype)
    if given.dtype.type is np.void:
        raise InvalidInput(f"the expected {spec.name!r} holds {given.dtype} values, not {spec.element}")
    return given


def compare(
    names: tuple[str, str, str], actual: np.ndarray, wanted: np.ndarray, dtype: DType, tolerance: float
) -> Comparison:
    """`names` are the tensor's, the source's and the reference's."""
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
        detail = f"at {list(map(int, worst))}: {actual[worst]!s}, not {wanted[worst]!s}"
    return Comparison(*names, actual.size, wrong, float(errors.max(initial=0)), tolerance, detail)
