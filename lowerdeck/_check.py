"""The cross-check: compiled code against the oracle, and both against known results."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ._compare import Comparison, compare, float_tolerance, is_saturated, reinterpret_expected
from ._compile import compile_with
from ._localise import Fault, Part, Search, Step, Trial
from ._model import Model
from ._random_inputs import random_inputs
from ._reproducer import reproducing_failures, write_reproducer
from .graph import InvalidInput, UndefinedResult
from .runtime.devices import device_for, resolve_target
from .runtime.session import Session

ORACLE = "numpy"
EXPECTED = "expected"
_ONLY_EXPECTED_DIFFERS = (
    "compiled code agrees with the oracle: either the expected results are for other inputs or other "
    "rounding, or lowerdeck misreads the model"
)

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Report:
    """What `check` found. `ok`, `verdict` and `str(report)` are public."""

    model: str
    target: str
    comparisons: tuple[Comparison, ...] = ()
    notes: tuple[str, ...] = ()
    undefined: str | None = None
    fault: Fault | None = field(default=None, repr=False)
    steps: tuple[Step, ...] = field(default=(), repr=False)
    reproducer: Path | None = None
    # The tensor to look at: its comparison, what came out, and what should have.
    exhibit: tuple[Comparison, np.ndarray, np.ndarray] | None = field(default=None, repr=False, compare=False)

    @property
    def verdict(self) -> str:
        """`pass`, `mismatch`, or `undefined` where the inputs break a requirement of the graph."""
        if self.undefined:
            return "undefined"
        return "pass" if not self.fault and all(c.ok for c in self.comparisons) else "mismatch"

    @property
    def ok(self) -> bool:
        return self.verdict == "pass"

    def __str__(self) -> str:
        details = [self.undefined] if self.undefined else [str(c) for c in self.comparisons if not c.ok]
        details += self.fault.lines() if self.fault else []
        details += [f"wrote a reproducer: sh {self.reproducer / 'run.sh'}"] if self.reproducer else []
        details += [f"note: {line}" for line in self.notes]
        return "\n  ".join([f"{self.model} on {self.target}: {self.verdict}", *details])

    def _ops_summary(self) -> tuple[str, str]:
        """How many ops are wrong when each is judged by itself, and the verdict on that."""
        judged = {step.position for step in self.steps if step.own_error is not None}
        wrong = {step.position for step in self.steps if step.is_wrong}
        return f"{len(wrong)} of {len(judged)} wrong by themselves", "mismatch" if wrong else "pass"

    def _as_data(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "verdict": self.verdict,
            "model": self.model,
            "target": self.target,
            "comparisons": list(map(asdict, self.comparisons)),
            "notes": self.notes,
            "undefined": self.undefined,
            "fault": self.fault.as_data() if self.fault else None,
            "steps": list(map(asdict, self.steps)),
            "reproducer": str(self.reproducer) if self.reproducer else None,
        }


@dataclass(frozen=True)
class CheckOptions:
    seed: int = 0
    # Fields of the pipeline's CompileOptions.
    settings: Mapping[str, Any] = field(default_factory=dict)
    every_op: bool = False
    reproducer: Path | None = None
    tell: Callable[[str], None] = lambda _: None


def check(
    model: Model,
    target: str = "cpu",
    *,
    inputs: Mapping[str, Any] | None = None,
    expected: Mapping[str, Any] | None = None,
    seed: int = 0,
    kernels: bool = True,
    every_op: bool = False,
) -> Report:
    """Run the model on `target` and in the oracle, on `inputs` or on seeded random ones, and compare.

    `expected` holds known results, of outputs or of inner tensors, and both runs are held to them too.
    On a mismatch the report names the op at fault. `every_op` looks for one even if the outputs agree.
    """
    return check_with(model, target, inputs, expected, CheckOptions(seed, {"kernels": kernels}, every_op))


def check_with(
    model: Model,
    target: str,
    inputs: Mapping[str, Any] | None,
    expected: Mapping[str, Any] | None,
    options: CheckOptions,
) -> Report:
    _refuse_misuse(model, target, inputs, expected)
    # Of several targets in one artifact, one runs.
    ran_on = ORACLE if target == ORACLE else device_for(resolve_target(target)).target
    known = {name: np.asarray(array) for name, array in (expected or {}).items()}
    own = [spec.name for spec in model.outputs]
    if not set(known) <= set(own):
        model = model._with_outputs(list(dict.fromkeys([*own, *known])))
    whole = Part(model, random_inputs(model.inputs, options.seed) if inputs is None else inputs)
    report = Report(str(model._path), ran_on, notes=model._network.signature.notes)
    try:
        results = {ORACLE: model.evaluate(whole.inputs)}
    except UndefinedResult as error:
        return replace(report, undefined=str(error))
    if target == ORACLE:
        return _compared(report, model, results, known)
    with reproducing_failures(options.reproducer, model, whole.inputs, ran_on, options.settings):
        results[ran_on] = Session(compile_with(model, target, **options.settings)).run(whole.inputs)
    report = _compared(report, model, results, known)
    wrong = next((c for c in report.comparisons if c.reference == ORACLE and not c.ok), None)
    if not wrong and not report.ok:
        report = replace(report, notes=(*report.notes, _ONLY_EXPECTED_DIFFERS))
    return _looked_into(report, Trial(whole, results[ORACLE], results[ran_on], wrong), options)


def _refuse_misuse(model: Model, target: str, inputs: object, expected: Mapping[str, Any] | None) -> None:
    if not isinstance(model, Model):
        raise InvalidInput(f"check takes what lowerdeck.load returns, not {type(model).__name__}")
    if expected is not None and not (isinstance(expected, Mapping) and expected):
        raise InvalidInput("the expected results hold no named tensor")
    if expected and inputs is None and model.inputs:
        raise InvalidInput("expected results need the inputs that they came from")
    if target == ORACLE and not expected:
        raise InvalidInput("the oracle can only be checked against expected results: pass --expected")


def _compared(report: Report, model: Model, results: Mapping[str, Arrays], known: Arrays) -> Report:
    tolerance = float_tolerance(model._network.graph)
    found = []
    for spec in model.outputs:
        references = {ORACLE: results[ORACLE][spec.name]}
        if spec.name in known:
            given = known[spec.name]
            if given.dtype.kind in "OSUMmc" or given.dtype.names:
                raise InvalidInput(f"the expected {spec.name!r} holds {given.dtype} values, not numbers")
            references[EXPECTED] = reinterpret_expected(given, spec)
        found += [
            (compare((spec.name, source, reference), actual, wanted, spec.element, tolerance), actual, wanted)
            for reference, wanted in references.items()
            for source, outputs in results.items()
            if source != reference
            for actual in [outputs[spec.name]]
        ]
    exhibit = next((entry for entry in found if not entry[0].ok and entry[1].size == entry[2].size), None)
    return replace(report, comparisons=tuple(entry[0] for entry in found), exhibit=exhibit)


def _looked_into(report: Report, run: Trial, options: CheckOptions) -> Report:
    """Finds the op behind a mismatch, or looks for one that agreeing outputs may hide."""
    is_telling = run.wrong or not _hides_errors(run)
    if is_telling and not run.wrong and not options.every_op:
        return report
    search = Search(run.part, report.target, options.settings)
    inner = None if is_telling else search.before_saturation()
    mismatch = next((trial for trial in (run, inner) if trial and trial.wrong), None)
    if mismatch:
        options.tell(f"{report.model} differs on {report.target}; looking for the op at fault")
    # After a mismatch the search has another way to go. A check that was asked for must not be dropped.
    steps = search.trace_if_possible() if mismatch else search.trace() if options.every_op else ()
    fault = search.wrong_op(steps, mismatch)
    report = replace(report, steps=steps)
    if fault and (run.wrong or fault.kind != "rounding"):
        hidden = () if run.wrong else ("the outputs agree: with these inputs they hide the error",)
        return _with_fault(replace(report, notes=(*report.notes, *hidden)), fault, options)
    return report if is_telling else replace(report, notes=(*report.notes, _saturation_note(inner)))


def _hides_errors(run: Trial) -> bool:
    graph, specs = run.part.graph, run.part.model.outputs
    tolerance = float_tolerance(graph)
    return len(graph.nodes) > 1 and all(is_saturated(run.wanted[s.name], s.element, tolerance) for s in specs)


def _saturation_note(inner: Trial | None) -> str:
    doubt = "the outputs are saturated or coarse, and could hide an error"
    if inner is None or not inner.actual:
        return f"{doubt}; try other inputs, or --every-op"
    names = ", ".join(map(repr, list(inner.actual)[-3:]))
    found = "differs by rounding alone" if inner.wrong else "agrees"
    return f"{doubt}, so the graph was also checked up to {names}, which {found}"


def _with_fault(report: Report, fault: Fault, options: CheckOptions) -> Report:
    report = replace(report, fault=fault)
    if wrong := fault.trial.wrong:
        exhibit = (wrong, fault.trial.actual[wrong.tensor], fault.trial.wanted[wrong.tensor])
        report = replace(report, exhibit=exhibit)
        if options.reproducer:
            write_reproducer(options.reproducer, fault, report.target, options.settings)
            report = replace(report, reproducer=options.reproducer)
    return report
