"""Evaluates an Espresso graph layer by layer, in float64.

Every layer sees its inputs as (seq, n, k, h, w), and takes its node's attributes as keywords.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...core.graph import Graph, Node
from ...core.graph.errors import blaming
from ..jitter import Jitter
from . import dense, movement, pointwise, windows
from .roundoff import effect, jittered

__all__ = ["effect", "evaluate", "run_layer"]

LAYERS: dict[str, Callable[..., Any]] = {
    "activation": pointwise.activation,
    "batch_matmul": dense.batch_matmul,
    "batchnorm": pointwise.batchnorm,
    "concat": movement.concatenate,
    "convolution": windows.convolution,
    "copy": movement.unchanged,
    "deconvolution": windows.deconvolution,
    "elementwise": pointwise.elementwise,
    "gather_nd": movement.gather,
    "general_padding": movement.pad,
    "inner_product": dense.inner_product,
    "pool": windows.pool,
    "preprocess": pointwise.preprocess,
    "reduce": pointwise.reduce,
    "reshape": movement.reshape,
    "rnn_arch": dense.lstm,
    "scatter_nd": movement.scatter,
    "slice": movement.take_parts,
    "softmax": pointwise.softmax,
    "stack": movement.stack,
    "transpose": movement.transpose,
    "resize": windows.resize,
}


def evaluate(
    graph: Graph, inputs: Mapping[str, np.ndarray], state: object = None, jitter: Jitter | None = None
) -> dict[str, np.ndarray]:
    """The graph's outputs as f32. An Espresso network has no state."""
    blobs = {**graph.constants, **inputs}
    last_reader = {name: node for node in graph.nodes for name in node.inputs}
    outputs = set(graph.outputs)
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            for name, result in zip(
                node.outputs, run_layer(node, [blobs[name] for name in node.inputs], jitter)
            ):
                blobs[name] = result.reshape(graph.types[name].shape)
            for name in set(node.inputs) - outputs:
                if last_reader[name] is node:
                    del blobs[name]
        return {name: np.array(blobs[name], np.float32, order="C") for name in graph.outputs}


def run_layer(node: Node, blobs: Sequence[np.ndarray], jitter: Jitter | None) -> list[np.ndarray]:
    operands = [np.array(blob, np.float64, copy=None, ndmin=5) for blob in blobs]
    with blaming(node):
        layer = partial(jittered, jitter, node.op, LAYERS[node.op]) if jitter else LAYERS[node.op]
        results = layer(*operands, **node.attributes)
    return results if isinstance(results, list) else [results]
