"""Compiling and running parts of a graph."""

import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._compare import Comparison, compare, float_tolerance, relative_error
from .._compile import compile_with, lowered_text
from ..graph import BackendError, Error, UndefinedResult, Unsupported
from ..graph.cutting import touches_state
from ..runtime.session import Session
from .parts import Cutter, Part, Values

_BUILD_FACTS = re.compile(r'lowerdeck\.build = "[^"]*"')


@dataclass(frozen=True)
class Trial:
    part: Part
    wanted: Values = field(default_factory=dict)
    actual: Values = field(default_factory=dict)
    # The first result that differs.
    wrong: Comparison | None = None
    error: Error | None = None


@dataclass(frozen=True)
class Step:
    """One op's result, in a run that returns every tensor. Errors are shares of the largest value."""

    position: int
    op: str
    name: str
    tensor: str
    # Against the oracle's run of the whole graph.
    error: float
    differs: bool
    # Against the oracle's run of this op on the very inputs that it had. None where that has no result.
    own_error: float | None
    is_wrong: bool


class Bench:
    """One target and one set of compile options."""

    def __init__(self, target: str, settings: Mapping[str, Any], runs: bool = True) -> None:
        self.target, self.runs = target, runs
        self.settings = {key: value for key, value in settings.items() if key != "dump_ir"}
        self.compiles = 0

    def run(self, part: Part, **changes: Any) -> Values:
        self.compiles += 1
        artifact = compile_with(part.model, self.target, **self.settings | changes)
        return Session(artifact).run(part.inputs) if self.runs else {}

    def attempt(self, part: Part, **changes: Any) -> Trial:
        try:
            wanted = part.model.evaluate(part.inputs)
        except UndefinedResult:
            if self.runs:
                return Trial(part)
            wanted = {}
        try:
            actual = self.run(part, **changes)
        except (BackendError, Unsupported) as error:
            return Trial(part, wanted, error=error)
        comparisons = part.judge(actual, wanted, self.target) if self.runs else []
        return Trial(part, wanted, actual, next((c for c in comparisons if not c.ok), None))

    def is_tuned(self, part: Part) -> bool:
        """Whether `--no-kernels` would change how the part is compiled."""
        if not self.settings.get("kernels", True):
            return False
        try:
            tuned, portable = (
                lowered_text(part.model, self.target, **self.settings | {"kernels": kernels})
                for kernels in (True, False)
            )
        except (BackendError, Unsupported):
            return True
        return _BUILD_FACTS.sub("", tuned) != _BUILD_FACTS.sub("", portable)


def trace(cutter: Cutter, bench: Bench) -> tuple[Step, ...]:
    """Judges every op with one compile."""
    seen = ChainMap(dict(bench.run(cutter.part(0, len(cutter.nodes), exposed=True))), cutter.values)
    tolerance = float_tolerance(cutter.graph)
    steps = []
    for position, node in enumerate(cutter.nodes):
        part = cutter.part(position, position + 1, exposed=True, values=seen)
        try:
            own = {} if touches_state(node) else part.model.evaluate(part.inputs)
        except UndefinedResult:
            own = {}
        wrong = {c.tensor for c in part.judge(seen, own, bench.target) if not c.ok} if own else set()
        for spec in part.model.outputs:
            actual, wanted = seen[spec.name], cutter.values[spec.name]
            step = Step(
                position,
                node.op,
                node.name,
                spec.name,
                relative_error(actual, wanted, spec.element),
                not compare(("", "", ""), actual, wanted, spec.element, tolerance).ok,
                relative_error(actual, own[spec.name], spec.element) if own else None,
                spec.name in wrong,
            )
            steps.append(step)
    return tuple(steps)
