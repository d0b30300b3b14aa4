"""Taking part of a graph."""

import difflib
from collections.abc import Sequence
from dataclasses import replace

from .errors import InvalidInput
from .nodes import Graph, Node


def cut(graph: Graph, outputs: Sequence[str]) -> Graph:
    """The nodes that compute `outputs`. The inputs stay, used or not, so that the same arrays still fit."""
    produced = {name for node in graph.nodes for name in node.outputs}
    for name in outputs:
        if name not in produced and name not in graph.inputs and name not in graph.constants:
            close = difflib.get_close_matches(name, graph.types, n=5)
            hint = f"; did you mean {', '.join(map(repr, close))}?" if close else ""
            raise InvalidInput(f"the model has no tensor {name!r}{hint}")
    needed = set(outputs)
    kept = []
    for node in reversed(graph.nodes):
        if _writes_state(node) or needed.intersection(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return replace(
        graph,
        nodes=tuple(reversed(kept)),
        outputs=tuple(outputs),
        constants={name: value for name, value in graph.constants.items() if name in needed},
    )


def nested_graphs(node: Node) -> list[Graph]:
    return [value for value in node.attributes.values() if isinstance(value, Graph)]


def touches_state(node: Node) -> bool:
    inner_nodes = (inner for graph in nested_graphs(node) for inner in graph.nodes)
    return node.op.startswith("VARIABLE") or any(map(touches_state, inner_nodes))


def _writes_state(node: Node) -> bool:
    inner_nodes = (inner for graph in nested_graphs(node) for inner in graph.nodes)
    return not node.outputs or any(map(_writes_state, inner_nodes))
