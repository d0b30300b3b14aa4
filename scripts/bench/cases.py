"""What `benchmark.py` measures."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from peers import litert, onnx_runtime

import lowerdeck

_ESPRESSO = ("attention-bilstm", "findfour-f16", "ssdocr-f16", "imdb-lstm")


@dataclass(frozen=True)
class Case:
    name: str
    path: Path
    model: lowerdeck.Model
    inputs: dict[str, np.ndarray]
    expected: dict[str, np.ndarray]
    peer_name: str = "-"
    # Given a thread count, gives the call to time.
    peer: Callable[[int], Callable[[], object]] | None = None


def all_cases(samples: Path | None) -> dict[str, Callable[[], Case]]:
    cases: dict[str, Callable[[], Case]] = {}
    if samples:
        cases |= {
            path.parent.name: partial(_network, path.parent)
            for path in sorted(samples.glob("models/*/model.tosa"))
        }
        cases |= {name: partial(_espresso, samples / "espresso" / name) for name in _ESPRESSO}
    return cases | {"conv3x3_int8": _convolution}


def _load(path: Path) -> tuple[lowerdeck.Model, dict[str, np.ndarray], dict[str, np.ndarray]]:
    arrays = dict(np.load(path.with_name("inputs.npz")))
    model = lowerdeck.load(path, {name: array.shape for name, array in arrays.items()})
    inputs = {
        spec.name: arrays.get(spec.name, np.zeros(spec.shape)).astype(spec.dtype).reshape(spec.shape)
        for spec in model.inputs
    }
    expected = dict(np.load(path.with_name("expected.npz")))
    if any(spec.name not in expected for spec in model.outputs):
        expected = model.evaluate(inputs) | expected
    return model, inputs, expected


def _network(folder: Path) -> Case:
    path = folder / "model.tosa"
    model, inputs, expected = _load(path)
    return Case(
        folder.name, path, model, inputs, expected, "LiteRT", partial(litert, folder / "model.tflite", inputs)
    )


def _espresso(folder: Path) -> Case:
    from onnx_twin import twin

    path, given = folder / "model.mlmodelc", folder / "model.onnx"
    model, inputs, expected = _load(path)
    network = given.read_bytes() if given.exists() else twin(model)
    return Case(
        folder.name, path, model, inputs, expected, "ONNX Runtime", partial(onnx_runtime, network, inputs)
    )


def _convolution() -> Case:
    """32x32x64 to 64 channels, 3x3, with a zero point."""
    generator = np.random.default_rng(0)
    constants: dict[str, np.ndarray] = {
        "weights": generator.integers(-127, 128, (64, 3, 3, 64), np.int8),
        "bias": generator.integers(-10_000, 10_000, 64, np.int32),
        "input_zp": np.array([-3], np.int8),
        "weight_zp": np.array([0], np.int8),
    }
    tensors = [
        {"name": name, "shape": array.shape, "type": array.dtype.name.upper(), "data": list(array.tobytes())}
        for name, array in constants.items()
    ]
    tensors += [{"name": n, "shape": [1, 32, 32, 64], "type": t} for n, t in (("x", "INT8"), ("y", "INT32"))]
    convolution = {
        "op": "CONV2D",
        "attribute_type": "Conv2dAttribute",
        "attribute": {"pad": [1] * 4, "stride": [1, 1], "dilation": [1, 1], "acc_type": "INT32"},
        "inputs": ["x", *constants],
        "outputs": ["y"],
    }
    operators = [*({"op": "CONST", "outputs": [name]} for name in constants), convolution]
    block = {"name": "main", "operators": operators, "tensors": tensors, "inputs": ["x"], "outputs": ["y"]}
    version = {"_major": 1, "_minor": 0, "_patch": 0, "_draft": False}
    path = Path(_SCRATCH.name, "convolution.json")
    path.write_text(json.dumps({"version": version, "regions": [{"name": "main", "blocks": [block]}]}))
    model = lowerdeck.load(path)
    inputs = {"x": generator.integers(-128, 128, (1, 32, 32, 64), np.int8)}
    return Case("conv3x3_int8", path, model, inputs, model.evaluate(inputs))


_SCRATCH = tempfile.TemporaryDirectory()
