"""The cross-check: compiled code against the oracle, and both against known results."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._compare import Comparison, compare, float_tolerance
from ._compile import compile
from ._model import Model
from ._random_inputs import random_inputs
from .graph import InvalidInput, UndefinedResult
from .runtime.devices import device_for, resolve_target
from .runtime.session import Session

ORACLE = "numpy"


@dataclass(frozen=True)
class Report:
    """What `check` found. `ok`, `verdict` and `str(report)` are public."""

    model: str
    target: str
    comparisons: tuple[Comparison, ...] = ()
    notes: tuple[str, ...] = ()
    undefined: str | None = None

    @property
    def verdict(self) -> str:
        """`pass`, `mismatch`, or `undefined` where the inputs break a requirement of the graph."""
        if self.undefined:
            return "undefined"
        return "pass" if all(comparison.ok for comparison in self.comparisons) else "mismatch"

    @property
    def ok(self) -> bool:
        return self.verdict == "pass"

    def __str__(self) -> str:
        faults = [
            f"{c.tensor!r}: {c.source} differs from {c.reference} in {c.wrong} of {c.elements}, {c.detail}"
            for c in self.comparisons
            if not c.ok
        ]
        details = [*([self.undefined] if self.undefined else []), *faults, *self.notes]
        return "\n  ".join([f"{self.model} on {self.target}: {self.verdict}", *details])


def check(
    model: Model,
    target: str = "cpu",
    *,
    inputs: Mapping[str, Any] | None = None,
    expected: Mapping[str, Any] | None = None,
    seed: int = 0,
    kernels: bool = True,
) -> Report:
    """Run the model on `target` and in the oracle, on `inputs` or on seeded random ones, and compare.

    `expected` holds known results, of outputs or of inner tensors, and both runs are held to them too.
    """
    if expected is not None and not expected:
        raise InvalidInput("the expected results hold no tensor")
    if expected and inputs is None and model.inputs:
        raise InvalidInput("expected results need the inputs that they came from")
    if target == ORACLE and not expected:
        raise InvalidInput("the oracle can only be checked against expected results: pass --expected")
    if target != ORACLE:
        target = resolve_target(target)
        device_for(target)
    known = {name: np.asarray(array) for name, array in (expected or {}).items()}
    own = [spec.name for spec in model.outputs]
    if not set(known) <= set(own):
        model = model._with_outputs(list(dict.fromkeys([*own, *known])))
    arrays = random_inputs(model.inputs, seed) if inputs is None else inputs
    notes = model._network.signature.notes
    try:
        results = {ORACLE: model.evaluate(arrays)}
    except UndefinedResult as error:
        return Report(str(model._path), target, notes=notes, undefined=str(error))
    if target != ORACLE:
        results[target] = Session(compile(model, target, kernels=kernels)).run(arrays)
    return Report(str(model._path), target, _comparisons(model, results, known), notes)


def _comparisons(
    model: Model, results: Mapping[str, Mapping[str, np.ndarray]], known: Mapping[str, np.ndarray]
) -> tuple[Comparison, ...]:
    tolerance = float_tolerance(model._network.graph)
    comparisons = []
    for spec in model.outputs:
        references = {ORACLE: results[ORACLE][spec.name]}
        if spec.name in known:
            given = known[spec.name]
            if given.dtype.kind in "OSUMmc":
                raise InvalidInput(f"the expected {spec.name!r} holds {given.dtype} values, not numbers")
            same_bits = spec.unsigned_bits and given.dtype == f"u{spec.dtype.itemsize}"
            references["expected"] = given.view(spec.dtype) if same_bits else given
        comparisons += [
            compare((spec.name, source, reference), outputs[spec.name], wanted, spec.element, tolerance)
            for reference, wanted in references.items()
            for source, outputs in results.items()
            if source != reference
        ]
    return tuple(comparisons)
