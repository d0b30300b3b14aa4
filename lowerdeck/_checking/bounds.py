"""The oracle's results, and how far rounding can move each element. docs/checking.md has the method."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from .._model import Model
from ..core.graph import DType, InvalidInput, TensorSpec, UndefinedResult
from ..core.graph.cutting import nested_graphs, touches_state
from ..oracle.jitter import Arithmetic, Jitter
from .compare import Bound, Exhibit, Tolerance, compare, distances, finite_sizes, fits

Arrays = Mapping[str, np.ndarray]

ORACLE = "numpy"
COMPILED = Arithmetic()
# Another runtime may start from the source model, and fold its weights otherwise. The Core ML source of an
# SSD among the samples lies at 1.1 times the bounds of compiled code.
ANY_RUNTIME = Arithmetic(is_narrow=True, f32_slack=3)
# The seed and gain of each jittered run. A mirrored pair meets a kink or a near tie from both sides.
_RUNS = [(seed, 1) for seed in range(4)] + [
    (seed, sign * (1 + seed % 2)) for seed in range(4, 18) for sign in (1, -1)
]
# A bound is this many times the largest deviation at a gain of 1. With errors that are normally distributed,
# a correct element then lies outside after all the runs about once in 10^10.
_MARGIN = 2
_STRAY_MARGIN = 8
# With f32's larger exaggeration this many runs are as sure, where nothing jumps.
_RUNS_FOR_F32 = 8
# Each run clears most of the correct elements that are left. If many outlast this many runs, and the
# later half of those did not halve their number, they are wrong.
_RUNS_FOR_MANY, _MANY = 12, 16
# What needs no run to be excused, in steps of the result's type.
_FREE_STEPS = {DType.FP32: 4, DType.FP16: 1, DType.BF16: 1}
_FEWEST_CALLS, _MOST_CALLS = 4, 16


def call_count(model: Model, calls: int | None) -> int:
    """By default, enough for a value to pass through every variable in turn."""
    if calls is None:
        variables = len(model._network.graph.variables)
        return min(max(variables + 2, _FEWEST_CALLS), _MOST_CALLS) if variables else 1
    if not isinstance(calls, int | np.integer) or calls < 1:
        raise InvalidInput(f"calls is a whole number of at least 1, not {calls!r}")
    return int(calls)


@dataclass(frozen=True)
class _Origin:
    """What rounding can have done to a tensor. One that it cannot touch has no origin."""

    # How many step functions, such as a cast to an integer, lie in a row between a rounding and here.
    steps: int = 0
    # Whether it holds choices, such as ARGMAX makes, between which no other value is any nearer to right.
    is_choice: bool = False


def _origins(model: Model) -> dict[str, _Origin]:
    graph, oracle = model._network.graph, model._oracle
    has_floats, pending = False, [graph]
    while pending:
        inner = pending.pop()
        has_floats |= any(type_.dtype.is_float for type_ in inner.types.values())
        pending += [nested for node in inner.nodes for nested in nested_graphs(node)]
    origins: dict[str, _Origin] = {}
    for node in graph.nodes if has_floats else ():
        sources = [origins[name] for name in node.inputs if name in origins]
        steps, effect = max((source.steps for source in sources), default=0), oracle.effect(node, graph)
        if nested_graphs(node) or touches_state(node) or effect == "rounds":
            origins |= dict.fromkeys(node.outputs, _Origin(steps))
        elif sources:
            is_choice = effect == "picks" or (effect == "moves" and all(s.is_choice for s in sources))
            origins |= dict.fromkeys(node.outputs, _Origin(steps + (effect in ("picks", "steps")), is_choice))
    return {spec.name: origins[name] for name, spec in zip(graph.outputs, model.outputs) if name in origins}


class _Spread:
    """How one result has moved over the jittered runs so far."""

    def __init__(self, wanted: np.ndarray, dtype: DType, origin: _Origin) -> None:
        self._wanted, self._dtype, self._origin = wanted, dtype, origin
        self._largest, self._second = np.zeros((2, *wanted.shape))
        self._choices: dict[bytes, np.ndarray] = {}
        self._runs = 0

    def add(self, result: np.ndarray, gain: int) -> None:
        self._runs += 1
        if self._origin.is_choice:
            self._choices[result.tobytes()] = result
            return
        reach = distances(result, self._wanted, self._dtype) * (_MARGIN / abs(gain))
        if not self._dtype.is_float and abs(gain) < _MARGIN:
            # One step of an integer tells of a tie, and of no error of that size.
            reach = np.maximum(reach - 1, 0)
        self._second = np.maximum(self._second, np.minimum(self._largest, reach))
        self._largest = np.maximum(self._largest, reach)

    def bound(self, free: np.ndarray) -> Bound:
        if self._choices:
            return Bound(free, np.stack(list(self._choices.values())))
        radius = np.maximum(free, self._largest)
        # In the first runs, every move is a lone one.
        if self._origin.steps < 2 or self._runs < _RUNS_FOR_MANY:
            return Bound(radius)
        # Behind two quantisations, moves are rare and combine. Elements that jumped in one run alone tell
        # how many will in the next: their number over that of the runs (Good-Turing), with a margin.
        lone = (radius > np.maximum(free, 4 * self._second)) & np.isfinite(radius)
        strays = math.ceil(_STRAY_MARGIN * np.count_nonzero(lone) / len(_RUNS))
        return Bound(radius, None, strays, float(np.max(radius, where=lone, initial=0)))


class Reference:
    """The oracle over a row of calls, with its state carried along. Jittered runs are made on demand.

    The row ends before a later call whose result is undefined, and `undefined` says why. No float's bound is
    narrower than `tolerance`. `uses_tf32` is said of the compiled code, and never excuses expected results.
    """

    def __init__(
        self,
        model: Model,
        calls: Sequence[Mapping[str, Any]],
        tolerance: Tolerance | None = None,
        uses_tf32: bool = False,
    ) -> None:
        self.model, self._tolerance = model, tolerance
        self._compiled = Arithmetic(uses_tf32=uses_tf32)
        self.results: list[dict[str, np.ndarray]] = []
        # The variables before each call.
        self.states: list[Arrays] = []
        self.undefined: str | None = None
        state: dict[str, np.ndarray] = {}
        for inputs in calls:
            before = dict(state)
            try:
                self.results.append(model._evaluate(inputs, state))
            except UndefinedResult as error:
                if not self.results:
                    raise
                self.undefined = f"in call {len(self.results) + 1}: {error}"
                break
            self.states.append(before)
        self.calls = calls[: len(self.results)]
        self._origins = _origins(model)
        self._runs: dict[Arithmetic, int] = {}
        self._spreads: dict[tuple[Arithmetic, int, str], _Spread] = {}

    def judge(self, spec: TensorSpec, actual: np.ndarray, source: str, call: int = 0) -> Exhibit:
        wanted, bound = self.results[call][spec.name], self.bound(spec, actual, call)
        comparison = compare((spec.name, source, ORACLE), actual, wanted, spec.element, bound, call)
        return Exhibit(comparison, actual, wanted, bound)

    def bound(
        self, spec: TensorSpec, actual: np.ndarray, call: int = 0, arithmetic: Arithmetic | None = None
    ) -> Bound:
        """The bound after as many jittered runs as it takes to admit `actual`, or to refute it."""
        wanted, outside = self.results[call][spec.name], []
        # The runs at hand may settle it, and theirs is the narrowest bound.
        bound = self._bound(spec, call, COMPILED if arithmetic else self._compiled)
        arithmetic = arithmetic or self._compiled
        if fits(actual, wanted) and not bound.outside(actual, wanted, spec.element).any():
            return bound
        while True:
            bound, runs = self._bound(spec, call, arithmetic), self._runs.get(arithmetic, 0)
            if spec.name not in self._origins or runs == len(_RUNS) or not fits(actual, wanted):
                return bound
            outside.append(np.count_nonzero(bound.outside(actual, wanted, spec.element)))
            earlier = outside[-1 - _RUNS_FOR_MANY // 2 :][0]
            is_long_enough = runs >= _RUNS_FOR_MANY and len(outside) > _RUNS_FOR_MANY // 2
            is_refuted = is_long_enough and outside[-1] >= max(_MANY, earlier / 2)
            if not outside[-1] or is_refuted:
                return bound
            self._run(arithmetic)

    def full_bound(self, spec: TensorSpec, call: int) -> Bound:
        """For results that are not at hand yet."""
        origin = self._origins.get(spec.name)
        runs = 0 if origin is None else len(_RUNS) if origin.steps or self._is_coarse else _RUNS_FOR_F32
        while self._runs.get(self._compiled, 0) < runs:
            self._run(self._compiled)
        return self._bound(spec, call, self._compiled)

    @property
    def _is_coarse(self) -> bool:
        types = self.model._network.graph.types.values()
        return self._compiled.uses_tf32 or any(t.dtype in (DType.FP16, DType.BF16) for t in types)

    def _bound(self, spec: TensorSpec, call: int, arithmetic: Arithmetic) -> Bound:
        wanted, free = self.results[call][spec.name], np.zeros(())
        if spec.element in _FREE_STEPS:
            limits = ml_dtypes.finfo(spec.dtype)
            size = finite_sizes(wanted)
            least = limits.smallest_subnormal if spec.element is DType.FP16 else limits.tiny
            free = np.maximum(size * _FREE_STEPS[spec.element] * float(limits.eps), float(least))
        if self._tolerance and spec.element.is_float:
            free = np.maximum(free, self._tolerance.bound(wanted).radius)
        spread = self._spreads.get((arithmetic, call, spec.name))
        return spread.bound(free) if spread else Bound(free)

    def _run(self, arithmetic: Arithmetic) -> None:
        seed, gain = _RUNS[self._runs.setdefault(arithmetic, 0)]
        self._runs[arithmetic] += 1
        jitter = Jitter(arithmetic, seed, gain)
        state: dict[str, np.ndarray] = {}
        for call, inputs in enumerate(self.calls):
            try:
                results = self.model._evaluate(inputs, state, jitter)
            except UndefinedResult:
                # The errors broke a requirement, such as an index's range. That excuses nothing.
                return
            for spec in self.model.outputs:
                if origin := self._origins.get(spec.name):
                    key = (arithmetic, call, spec.name)
                    if key not in self._spreads:
                        self._spreads[key] = _Spread(self.results[call][spec.name], spec.element, origin)
                    self._spreads[key].add(results[spec.name], gain)
