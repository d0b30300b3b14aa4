"""Whether compiled results are right. Where they are not, or the outputs say too little, it looks closer."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..core.graph import TensorSpec
from .bounds import ORACLE, Arrays, Reference
from .compare import (
    Bound,
    Exhibit,
    beyond,
    compare,
    describe_element,
    distances,
    float_tolerance,
    is_saturated,
    usual_error,
)
from .localise import Bench, Fault, Part, Search, Step, Trial, growth
from .localise.calls import call_at_fault, fault_across_calls, single_call

# A comparison says little once this share of the elements is off by this share of their values, and passes.
_LOOSE = 0.1


def rounding_note(exhibit: Exhibit, spec: TensorSpec, reference: Reference) -> str | None:
    """Tells of a difference that is within its bounds, and larger than a few ops' rounding."""
    comparison, actual, wanted, _ = exhibit
    if not comparison.ok:
        return None
    far = beyond(usual_error(reference.model._network.graph), actual, wanted, spec.element)
    if not far.any():
        return None
    worst = int(np.where(far, distances(actual, wanted, spec.element), -1).argmax())
    note = (
        f"{spec.name!r}{comparison.when}: {comparison.source} differs from {comparison.reference} in "
        f"{np.count_nonzero(far)} of {far.size}, most {describe_element(worst, actual, wanted)}. "
        "Rounding alone can do that"
    )
    is_loose = beyond(_LOOSE, actual, wanted, spec.element).mean() >= _LOOSE
    return f"{note}, so the bounds are too wide for this comparison to say much" if is_loose else note


class Inquiry:
    """`exhibits` has every output of every call. `find_fault` fills in `steps` and `notes`."""

    def __init__(
        self, reference: Reference, results: Sequence[Arrays], bench: Bench, tell: Callable[[str], None]
    ) -> None:
        self._reference, self._results, self._bench, self._tell = reference, results, bench, tell
        self._specs = reference.model.outputs
        self.exhibits = [[self._judged(spec, call) for spec in self._specs] for call in range(len(results))]
        self.steps: tuple[Step, ...] = ()
        self.notes: list[str] = []

    def find_fault(self, every_op: bool) -> Fault | None:
        for call in range(len(self._results)):
            if self._run(call).wrong and (fault := self._behind_mismatch(call)):
                return fault
        if self.steps:
            return None
        fault = self._behind_agreement(every_op)
        if fault:
            self.notes.append("the outputs agree: with these inputs they hide the error")
        return fault

    def judge_outputs_only(self) -> None:
        """For results whose ops are out of reach: `notes` says where the outputs tell little."""
        self.notes += [note for call in range(len(self._results)) for note in self._rounding_notes(call)][-1:]
        if self._is_saturated():
            self.notes.append(
                "the outputs are saturated or coarse, and could hide an error; try other inputs"
            )

    def _judged(self, spec: TensorSpec, call: int) -> Exhibit:
        actual, wanted = self._results[call][spec.name], self._reference.results[call][spec.name]
        if not self._has_own_rule(spec):
            return self._reference.judge(spec, actual, self._bench.target.name, call)
        assert self._bench.tolerance
        return self._compared(spec, call, self._bench.tolerance.bound(wanted))

    def _compared(self, spec: TensorSpec, call: int, bound: Bound) -> Exhibit:
        actual, wanted = self._results[call][spec.name], self._reference.results[call][spec.name]
        names = (spec.name, self._bench.target.name, ORACLE)
        return Exhibit(compare(names, actual, wanted, spec.element, bound, call), actual, wanted, bound)

    def _has_own_rule(self, spec: TensorSpec) -> bool:
        return self._bench.tolerance is not None and spec.element.is_float

    def _run(self, call: int) -> Trial:
        reference = self._reference
        wrong = next((exhibit for exhibit in self.exhibits[call] if not exhibit.comparison.ok), None)
        part = Part(reference.model, reference.calls[call], tuple(reference.calls[:call]))
        return Trial(part, reference.results[call], self._results[call], wrong)

    def _behind_mismatch(self, call: int) -> Fault | None:
        """None where the ops, each judged alone, prove that the bounds were too narrow."""
        self._tell(f"differs on {self._bench.target}; looking for the op at fault")
        run = trial = self._run(call)
        judged = (self._reference.judge(spec, run.actual[spec.name], "", call) for spec in self._specs)
        if all(exhibit.comparison.ok for exhibit in judged):
            # Only the user's own rule is broken.
            search = Search(single_call(self._reference, call), self._bench)
            self.steps = search.trace_if_possible()
            return search.wrong_op(self.steps, None) or search.rounding(self.steps, run)
        remarks: tuple[str, ...] = ()
        if call:
            alone = call_at_fault(self._reference, call, self._bench)
            if not alone:
                return fault_across_calls(run, self._bench)
            trial = alone[1]
            remarks = (
                f"this is call {alone[0] + 1} alone, with any variables starting as the oracle has them then",
            )
        search = Search(trial.part, self._bench)
        self.steps = search.trace_if_possible()
        fault = search.wrong_op(self.steps, trial)
        if fault and fault.cause == "rounding" and self._excuse(call):
            return None
        return fault and replace(fault, remarks=(*fault.remarks, *remarks))

    def _excuse(self, call: int) -> bool:
        """Widens the bounds to what correct ops have been seen to give. A user's own rule stands."""
        for at, spec in enumerate(self._specs):
            comparison, actual, wanted, bound = self.exhibits[call][at]
            if not comparison.ok and not self._has_own_rule(spec):
                radius = np.maximum(bound.radius, distances(actual, wanted, spec.element))
                self.exhibits[call][at] = self._compared(spec, call, Bound(radius))
                self.notes.append(f"{comparison}, but by rounding alone: {self._ops_note()}")
        return not self._run(call).wrong

    def _behind_agreement(self, every_op: bool) -> Fault | None:
        last = len(self._results) - 1
        far_off = {call: notes for call in range(last + 1) if (notes := self._rounding_notes(call))}
        is_hiding = self._is_saturated()
        # Variables often start as zeros, which hide a wrong factor: the last call is the better witness.
        calls = sorted(
            {*list(far_off)[-1:], *([0, last] if every_op else []), *([last] if is_hiding else [])}
        )
        for call in calls:
            search = Search(single_call(self._reference, call), self._bench)
            inner = search.before_saturation() if is_hiding and call == last else None
            mismatch = inner if inner and inner.wrong else None
            if mismatch or call in far_off:
                self._tell(f"differs on {self._bench.target}; judging each op")
            if every_op or mismatch or call in far_off:
                # A check that was asked for must not be dropped.
                self.steps = search.trace() if every_op else search.trace_if_possible()
            fault = search.wrong_op(self.steps, mismatch)
            if call in far_off and (not fault or fault.cause == "rounding"):
                fault = search.hidden_by_fusion(self._run(call))
            if fault and fault.cause != "rounding":
                return fault
            if is_hiding and call == last:
                self.notes.append(_saturation_note(inner))
        if far_off:
            self.notes += [*far_off[max(far_off)], self._ops_note()]
        return None

    def _rounding_notes(self, call: int) -> list[str]:
        pairs = zip(self.exhibits[call], self._specs)
        notes = (
            rounding_note(exhibit, spec, self._reference)
            for exhibit, spec in pairs
            if not self._has_own_rule(spec)
        )
        return [note for note in notes if note]

    def _ops_note(self) -> str:
        judged = {step.position for step in self.steps if step.own_error is not None}
        if not judged:
            return "the ops could not be judged one by one"
        return "; ".join(
            [f"{len(judged)} ops were judged one by one, and none is wrong", *growth(self.steps)[:1]]
        )

    def _is_saturated(self) -> bool:
        graph = self._reference.model._network.graph
        tolerance = float_tolerance(graph)
        return len(graph.nodes) > 1 and all(
            is_saturated(results[spec.name], spec.element, tolerance)
            for results in self._reference.results
            for spec in self._specs
        )


def _saturation_note(inner: Trial | None) -> str:
    warning = "the outputs are saturated or coarse, and could hide an error"
    if inner is None or not inner.actual:
        return f"{warning}; try other inputs, or --every-op"
    names = ", ".join(map(repr, list(inner.actual)[-3:]))
    outcome = "differs by rounding alone" if inner.wrong else "agrees"
    return f"{warning}, so the graph was also checked up to {names}, which {outcome}"
