"""Taking part of a graph."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import replace

from .errors import InvalidInput
from .nodes import Graph, Node


def cut(graph: Graph, outputs: Sequence[str], given: Collection[str] = ()) -> Graph:
    """The nodes that compute `outputs`. Tensors in `given` become inputs where they are needed.

    The graph's own inputs stay, used or not, so that the same arrays still fit.
    """
    produced = {name for node in graph.nodes for name in node.outputs}
    for name in outputs:
        if name not in produced and name not in graph.inputs and name not in graph.constants:
            close = difflib.get_close_matches(name, graph.types, n=5)
            hint = f"; did you mean {', '.join(map(repr, close))}?" if close else ""
            raise InvalidInput(f"the model has no tensor {name!r}{hint}")
    needed = set(outputs)
    kept = []
    for node in reversed(graph.nodes):
        if _writes_state(node) or any(name in needed and name not in given for name in node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    computed = {name for node in kept for name in node.outputs}
    new_inputs = [name for name in given if name in needed and name in produced and name not in computed]
    return replace(
        graph,
        nodes=tuple(reversed(kept)),
        inputs=(*graph.inputs, *new_inputs),
        outputs=tuple(outputs),
        constants={name: value for name, value in graph.constants.items() if name in needed},
    )


def _writes_state(node: Node) -> bool:
    nested = (value for value in node.attributes.values() if isinstance(value, Graph))
    return not node.outputs or any(_writes_state(inner) for graph in nested for inner in graph.nodes)
