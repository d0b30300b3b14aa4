"""Rewriting test graphs: many into one, so that they share a compile, and constants into inputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.graph import DType, Graph, Network, Signature, TensorSpec

# How many leading operands are data. The rest are zero points, scales, tables and the like.
_DATA_OPERANDS = {
    **dict.fromkeys(("AVG_POOL2D", "NEGATE", "PAD", "RESCALE", "TABLE"), 1),
    **dict.fromkeys(("MATMUL", "MUL"), 2),
    **dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D"), 3),
}


def with_constants_as_inputs(network: Network) -> tuple[Network, dict[str, np.ndarray]]:
    """The network with its constant data as further inputs, which no compiler can fold, and their values."""
    graph = network.graph
    data = {name for node in graph.nodes for name in node.inputs[: _DATA_OPERANDS.get(node.op)]}
    lifted = {
        name: value
        for name, value in graph.constants.items()
        if (name in data or name in graph.outputs) and graph.types[name].dtype is not DType.SHAPE
    }
    constants = {name: value for name, value in graph.constants.items() if name not in lifted}
    specs = (TensorSpec(name, graph.types[name].shape, graph.types[name].dtype) for name in lifted)
    signature = replace(network.signature, inputs=(*network.signature.inputs, *specs))
    graph = replace(graph, inputs=(*graph.inputs, *lifted), constants=constants)
    return Network(network.dialect, graph, signature), lifted


def merged_name(index: int, name: str) -> str:
    return f"{index}/{name}"


def merge(networks: Sequence[Network]) -> Network:
    """Side by side, with `merged_name` for every tensor and variable."""
    graphs = [_renamed(network.graph, index) for index, network in enumerate(networks)]
    graph = Graph(
        tuple(node for graph in graphs for node in graph.nodes),
        tuple(name for graph in graphs for name in graph.inputs),
        tuple(name for graph in graphs for name in graph.outputs),
        {name: type_ for graph in graphs for name, type_ in graph.types.items()},
        {name: value for graph in graphs for name, value in graph.constants.items()},
        {name: variable for graph in graphs for name, variable in graph.variables.items()},
    )
    inputs = (spec for network in networks for spec in network.signature.inputs)
    outputs = (spec for network in networks for spec in network.signature.outputs)
    signature = Signature(
        tuple(replace(spec, name=name) for spec, name in zip(inputs, graph.inputs)),
        tuple(replace(spec, name=name) for spec, name in zip(outputs, graph.outputs)),
    )
    return Network("tosa", graph, signature)


def _renamed(graph: Graph, index: int) -> Graph:
    def names(originals: Sequence[str]) -> tuple[str, ...]:
        return tuple(merged_name(index, name) for name in originals)

    nodes = []
    for node in graph.nodes:
        attributes = {
            k: _renamed(v, index) if isinstance(v, Graph) else v for k, v in node.attributes.items()
        }
        if node.op.startswith("VARIABLE"):
            attributes["name"] = merged_name(index, node.attributes["name"])
        nodes.append(
            replace(node, inputs=names(node.inputs), outputs=names(node.outputs), attributes=attributes)
        )
    return Graph(
        tuple(nodes),
        names(graph.inputs),
        names(graph.outputs),
        {merged_name(index, name): type_ for name, type_ in graph.types.items()},
        {merged_name(index, name): value for name, value in graph.constants.items()},
        {merged_name(index, name): variable for name, variable in graph.variables.items()},
    )
