"""Runs of a graph's ops as models of their own, with real values where they were cut."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..._model import Model
from ...core.graph import DType, Graph, Network, Node, Signature, TensorSpec, UndefinedResult
from ...core.graph.arrays import fit_inputs
from ...core.graph.cutting import cut, nested_graphs, touches_state
from ..compare import float_tolerance, is_saturated

Values = Mapping[str, np.ndarray]

# A quantised softmax takes some forty ops.
_LONGEST_TAIL = 64


@dataclass(frozen=True)
class Part:
    model: Model
    inputs: Values
    # The inputs of the calls that must be made first.
    earlier: tuple[Values, ...] = ()

    @staticmethod
    def of(graph: Graph, values: Values, origin: Model) -> "Part":
        def specs(names: tuple[str, ...]) -> tuple[TensorSpec, ...]:
            return tuple(TensorSpec(n, graph.types[n].shape, graph.types[n].dtype) for n in names)

        signature = Signature(specs(graph.inputs), specs(graph.outputs))
        model = Model(Network(origin._network.dialect, graph, signature), origin._path)
        return Part(model, {name: values[name] for name in graph.inputs})

    @property
    def graph(self) -> Graph:
        return self.model._network.graph

    def only(self, output: str) -> "Part":
        """Without the ops and inputs that `output` does not need."""
        graph = cut(self.graph, [output])
        read = {name for node in graph.nodes for name in node.inputs}
        graph = replace(graph, inputs=tuple(name for name in graph.inputs if name in read))
        return Part.of(graph, self.stored_inputs(), self.model)

    def stored_inputs(self) -> dict[str, np.ndarray]:
        """By the graph's names, and in its signless types."""
        fitted = fit_inputs(self.model.inputs, self.inputs)
        return {
            name: fitted[spec.name].view(spec.element.signless.numpy)
            for name, spec in zip(self.graph.inputs, self.model.inputs)
        }


class Cutter:
    """`values` holds every tensor as the oracle computes it, or zeros where the result is undefined."""

    def __init__(self, model: Model, inputs: Values) -> None:
        self.model, self.graph = model, model._network.graph
        self.nodes = self.graph.nodes
        self._last_read = {name: at for at, node in enumerate(self.nodes) for name in node.inputs}
        self._last_read |= dict.fromkeys(self.graph.outputs, len(self.nodes))
        self._constant = set(self.graph.constants)
        for node in self.nodes:
            if self._constant.issuperset(node.inputs) and not touches_state(node):
                self._constant.update(node.outputs)
        self.values = dict(self.graph.constants) | Part(model, inputs).stored_inputs()
        whole = self.part(0, len(self.nodes), exposed=True)
        try:
            self.values |= whole.model.evaluate(whole.inputs)
        except UndefinedResult:
            self.values |= {spec.name: np.zeros(spec.shape, spec.dtype) for spec in whole.model.outputs}

    def part(self, start: int, stop: int, exposed: bool = False, values: Values | None = None) -> Part:
        """It returns what later ops read, so that its own fuse as before, or else every tensor."""
        values = self.values if values is None else values
        nodes = self.nodes[start:stop]
        produced = dict.fromkeys(name for node in nodes for name in node.outputs)
        read = dict.fromkeys(name for node in nodes for name in node.inputs if name not in produced)
        outputs = [name for name in produced if exposed or self._last_read.get(name, -1) >= stop]
        graph = replace(
            self.graph,
            nodes=nodes,
            inputs=tuple(name for name in read if name not in self._constant),
            outputs=tuple(name for name in outputs if self.graph.types[name].dtype is not DType.SHAPE),
            # Weights must stay constants, or the part would be compiled another way.
            constants={name: values[name] for name in read if name in self._constant},
        )
        return Part.of(graph, values, self.model)

    def last_telling_cut(self) -> int | None:
        """How many ops to keep so that no result is saturated, if that is near the graph's end."""
        tolerance = float_tolerance(self.graph)
        for stop in range(len(self.nodes) - 1, 0, -1)[:_LONGEST_TAIL]:
            live = [spec for spec in self.part(0, stop).model.outputs if spec.name not in self._constant]
            if live and not any(is_saturated(self.values[s.name], s.element, tolerance) for s in live):
                return stop
        return None

    def inner_parts(self, node: Node) -> list[Part]:
        """The branches or loop body of `node`, each on the values that the node starts from."""
        parts = []
        for inner in nested_graphs(node):
            operands = node.inputs[len(node.inputs) - len(inner.inputs) :]
            values = {name: self.values[operand] for name, operand in zip(inner.inputs, operands)}
            parts.append(Part.of(replace(inner, variables=self.graph.variables), values, self.model))
        return parts
