"""The cross-check: compiled code against the oracle, and both against known results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from .._compile import compile_with
from .._data.random_inputs import inputs_of_calls
from .._model import Model
from ..core.graph import InvalidInput, TensorSpec, UndefinedResult
from ..core.graph.arrays import without_unit_axes
from ..core.targets import CompileOptions, Target, parse_targets
from ..runtime.devices import device_for
from ..runtime.session import Session
from .bounds import ANY_RUNTIME, ORACLE, Arrays, Reference, call_count
from .compare import Bound, Exhibit, Tolerance, compare, distances, fits, reinterpret_expected
from .inquiry import Inquiry, rounding_note
from .localise import Bench
from .report import Report
from .reproducer import reproducing_failures, write_reproducer

EXPECTED = "expected"
_REDUCED = "precision is reduced: the bounds of f32 products allow for factors in TF32"
_ONLY_EXPECTED_DIFFERS = (
    "compiled code agrees with the oracle: either the expected results are for other inputs or other "
    "rounding, or lowerdeck misreads the model"
)


@dataclass(frozen=True)
class CheckOptions:
    seed: int = 0
    compiling: CompileOptions = field(default_factory=CompileOptions)
    every_op: bool = False
    reproducer: Path | None = None
    tell: Callable[[str], None] = lambda _: None
    tolerance: Tolerance | None = None
    calls: int | None = None


def check(
    model: Model,
    target: str = "cpu",
    *,
    inputs: Mapping[str, Any] | None = None,
    expected: Mapping[str, Any] | None = None,
    seed: int = 0,
    kernels: bool = True,
    every_op: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    calls: int | None = None,
    precision: str = "full",
) -> Report:
    """Run the model on `target` and in the oracle, on `inputs` or on seeded random ones, and compare.

    `expected` holds known results, of outputs or of inner tensors, and both runs are held to them too.
    On a mismatch the report names the op at fault. `every_op` looks for one even if the outputs agree.

    Each element may be as far off as rounding can move it. With `rtol` or `atol`, a float may be off by
    `atol + rtol * abs(reference)` instead. A graph with state gets several `calls`, and `expected` speaks of
    the first. With `precision="reduced"` it compiles so, and allows for TF32 on a target that then uses it.
    """
    options = CheckOptions(
        seed,
        CompileOptions(kernels=kernels, precision=precision),
        every_op,
        tolerance=Tolerance.of(rtol, atol),
        calls=calls,
    )
    return check_with(model, target, inputs, expected, options)


def check_with(
    model: Model,
    target: str,
    inputs: Mapping[str, Any] | None,
    expected: Mapping[str, Any] | None,
    options: CheckOptions,
) -> Report:
    _refuse_misuse(model, target, inputs, expected)
    targets = () if target == ORACLE else parse_targets(target)
    # Of several targets in one artifact, one runs.
    ran_on = device_for(targets).target if targets else None
    known = {name: np.asarray(array) for name, array in (expected or {}).items()}
    own = [spec.name for spec in model.outputs]
    if not set(known) <= set(own):
        model = model._with_outputs(list(dict.fromkeys([*own, *known])))
    calls = inputs_of_calls(model.inputs, inputs, call_count(model, options.calls), options.seed)
    report = Report(str(model._path), ran_on.name if ran_on else ORACLE, notes=model._network.signature.notes)
    uses_tf32 = ran_on is not None and options.compiling.uses_tf32(ran_on)
    if uses_tf32:
        report = replace(report, notes=(*report.notes, _REDUCED))
    try:
        reference = Reference(model, calls if ran_on else calls[:1], options.tolerance, uses_tf32)
    except UndefinedResult as error:
        return replace(report, undefined=str(error))
    report = replace(report, calls=len(reference.calls))
    known = {spec.name: _as_result(known[spec.name], spec) for spec in model.outputs if spec.name in known}
    if not ran_on:
        return _with_expected(report, reference, known, None, options.tolerance)
    with reproducing_failures(options.reproducer, model, calls[0], [ran_on], options.compiling):
        session = Session(compile_with(model, targets, options.compiling))
        results = [session.run(arrays) for arrays in reference.calls]
    report = _with_compiled(report, ran_on, reference, results, options)
    is_compiled_right = report.ok
    report = _with_expected(report, reference, known, results[0], options.tolerance)
    if is_compiled_right and not report.ok:
        report = replace(report, notes=(*report.notes, _ONLY_EXPECTED_DIFFERS))
    if reference.undefined and options.calls and report.ok:
        return replace(report, undefined=reference.undefined)
    if reference.undefined:
        note = f"only {report.calls} of {len(calls)} calls were made, since the result is undefined"
        return replace(report, notes=(*report.notes, f"{note} {reference.undefined}"))
    return report


def _refuse_misuse(model: Model, target: str, inputs: object, expected: Mapping[str, Any] | None) -> None:
    if not isinstance(model, Model):
        raise InvalidInput(f"check takes what lowerdeck.load returns, not {type(model).__name__}")
    if expected is not None and not (isinstance(expected, Mapping) and expected):
        raise InvalidInput("the expected results hold no named tensor")
    if expected and inputs is None and model.inputs:
        raise InvalidInput("expected results need the inputs that they came from")
    if target == ORACLE and not expected:
        raise InvalidInput("the oracle can only be checked against expected results: pass --expected")


def _as_result(given: np.ndarray, spec: TensorSpec) -> np.ndarray:
    if given.dtype.kind in "OSUMmc" or given.dtype.names:
        raise InvalidInput(f"the expected {spec.name!r} holds {given.dtype} values, not numbers")
    given = reinterpret_expected(given, spec)
    return (
        given.reshape(spec.shape)
        if without_unit_axes(given.shape) == without_unit_axes(spec.shape)
        else given
    )


def _with_compiled(
    report: Report, target: Target, reference: Reference, results: Sequence[Arrays], options: CheckOptions
) -> Report:
    bench = Bench(target, options.compiling, tolerance=options.tolerance)
    inquiry = Inquiry(reference, results, bench, lambda what: options.tell(f"{report.model} {what}"))
    fault = inquiry.find_fault(options.every_op)
    # Each output stands once: in the first call that is wrong, or else in the one that is furthest off.
    shown = [
        min(over_calls, key=lambda e: (e.comparison.ok, -e.comparison.error if e.comparison.ok else 0))
        for over_calls in zip(*inquiry.exhibits)
    ]
    report = replace(report, notes=(*report.notes, *inquiry.notes), steps=inquiry.steps, fault=fault)
    report = _with_exhibits(report, shown)
    if fault and fault.trial.exhibit:
        report = replace(report, exhibit=fault.trial.exhibit)
        if options.reproducer:
            write_reproducer(options.reproducer, fault, target, options.compiling)
            report = replace(report, reproducer=options.reproducer)
    return report


def _with_expected(
    report: Report, reference: Reference, known: Arrays, compiled: Arrays | None, tolerance: Tolerance | None
) -> Report:
    for spec in [spec for spec in reference.model.outputs if spec.name in known]:
        name, dtype = spec.name, spec.element
        given, wanted = known[name], reference.results[0][name]
        is_bounded = fits(given, wanted) and not (tolerance and dtype.is_float)
        bound = (
            _expected_bound(reference, spec, given)
            if is_bounded
            else (tolerance or Tolerance(0, 0)).bound(given)
        )
        exhibits = [
            Exhibit(compare((name, ORACLE, EXPECTED), wanted, given, dtype, bound), wanted, given, bound)
        ]
        if compiled is not None:
            actual = compiled[name]
            if is_bounded and all(
                c.ok for c in report.comparisons if (c.tensor, c.reference) == (name, ORACLE)
            ):
                # Two correct results can lie on opposite sides of the oracle's.
                bound = Bound(bound.radius + distances(actual, wanted, dtype) * (1 + 1e-9))
            comparison = compare((name, report.target, EXPECTED), actual, given, dtype, bound)
            exhibits.append(Exhibit(comparison, actual, given, bound))
        report = _with_exhibits(report, exhibits)
        if is_bounded and (note := rounding_note(exhibits[0], spec, reference)):
            report = replace(report, notes=(*report.notes, note))
    return report


def _expected_bound(reference: Reference, spec: TensorSpec, given: np.ndarray) -> Bound:
    """The bound around the oracle's result, as radii that also hold around the expected one."""
    wanted, bound = reference.results[0][spec.name], reference.bound(spec, given, arithmetic=ANY_RUNTIME)
    admitted = np.where(bound.outside(given, wanted, spec.element), 0, distances(given, wanted, spec.element))
    return Bound(np.maximum(bound.radius, admitted))


def _with_exhibits(report: Report, exhibits: Sequence[Exhibit]) -> Report:
    wrong = (
        exhibit for exhibit in exhibits if not exhibit.comparison.ok and fits(exhibit.actual, exhibit.wanted)
    )
    comparisons = (*report.comparisons, *(exhibit.comparison for exhibit in exhibits))
    return replace(report, comparisons=comparisons, exhibit=report.exhibit or next(wrong, None))
