"""How cost grows with a TOSA model's ops, and with its weights: python scripts/bench/scaling.py MODEL

Ten times the ops are ten copies side by side, each with weights of its own. Ten times the weights are one
more layer that holds the rest. Each is written as MLIR, and measured in a process of its own.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from agreement import agrees

import lowerdeck
from lowerdeck._compile import compile_with
from lowerdeck._conformance.merging import merge
from lowerdeck._data.random_inputs import random_inputs
from lowerdeck.core.graph import DType, Graph, Network, Node, Signature, TensorSpec, TensorType
from lowerdeck.core.targets import CompileOptions, Target

_FACTOR = 10
_DEPTH = 4096


def _weights(network: Network) -> int:
    return sum(value.size for value in network.graph.constants.values())


def _with_other_weights(network: Network, shift: int) -> Network:
    graph = network.graph
    weights = {name: value for name, value in graph.constants.items() if value.ndim == 4}
    rolled = {name: np.roll(value, shift, axis=-1) for name, value in weights.items()}
    return replace(network, graph=replace(graph, constants={**graph.constants, **rolled}))


def _wide_layer(weights: int) -> Network:
    width = weights // _DEPTH
    constants = {
        "w": np.random.default_rng(0).integers(-127, 128, (1, _DEPTH, width), np.int8),
        "zero": np.zeros(1, np.int8),
    }
    x, y = TensorSpec("x", (1, 1, _DEPTH), DType.INT8), TensorSpec("y", (1, 1, width), DType.INT32)
    types = {name: TensorType(value.shape, DType.INT8) for name, value in constants.items()}
    node = Node("MATMUL", "y", ("x", "w", "zero", "zero"), ("y",))
    graph = Graph((node,), ("x",), ("y",), types | {"x": x.type, "y": y.type}, constants)
    return Network("tosa", graph, Signature((x,), (y,)))


def _measure(path: Path) -> tuple[str, bool]:
    """A row of figures, and whether the results are the oracle's."""
    seconds = []

    def timed(work: Callable[[], Any]) -> Any:
        before = sum(os.times()[:4])
        result = work()
        seconds.append(sum(os.times()[:4]) - before)
        return result

    model = timed(lambda: lowerdeck.load(path))
    inputs = random_inputs(model.inputs)
    wanted = timed(lambda: model.evaluate(inputs))
    session = lowerdeck.Session(
        timed(lambda: compile_with(model, [Target("cpu")], CompileOptions(use_cache=False))), threads=1
    )
    results = timed(lambda: [session.run(inputs) for _ in range(20)])[-1]
    is_right = agrees(results, wanted)
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    figures = "".join(f"{amount:10.2f}" for amount in seconds)
    size = f"{len(model._network.graph.nodes):6}{_weights(model._network):12,}"
    return f"{size}{figures}{peak >> 10:10}  {'agrees' if is_right else 'DIFFERS'}", is_right


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    base = lowerdeck.load(sys.argv[1])._network
    more_ops = merge([_with_other_weights(base, shift) for shift in range(_FACTOR)])
    more_weights = merge([base, _wide_layer((_FACTOR - 1) * _weights(base))])
    print("   ops     weights    load s  oracle s compile s 20 runs s  peak MiB   (CPU time)")
    status = 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.mlirbc")
        for network in (base, more_ops, more_weights):
            with path.open("wb") as file:
                lowerdeck.Model(network, path)._emit().operation.write_bytecode(file)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                row, is_right = pool.submit(_measure, path).result()
            print(row, flush=True)
            status |= not is_right
    return status


if __name__ == "__main__":
    sys.exit(main())
