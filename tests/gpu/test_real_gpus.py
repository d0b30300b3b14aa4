"""These run on each real GPU of the machine. Without one they are skipped, in CI too."""

import numpy as np
import pytest

import lowerdeck
from lowerdeck.runtime.devices import devices_of
from support import gpu_graphs, random_graphs
from support.gpu_graphs import PADDED, product, values
from support.tools import assert_same
from support.tosa_graphs import GraphBuilder


@pytest.fixture(params=["cuda", "vulkan"])
def gpus(request):
    found = [
        device for device in devices_of(request.param) if getattr(device.facts, "type", "") != "software"
    ]
    return found or pytest.skip(f"needs a real {request.param} GPU")


def assert_right(gpus, model, inputs):
    for gpu in gpus:
        session = lowerdeck.Session(lowerdeck.compile(model, gpu.target.name), device=gpu.id)
        # A race need not show the first time.
        for _ in range(3):
            assert_same(session.run(inputs), model.evaluate(inputs))


def tensor_cores():
    g, zero = GraphBuilder(), np.float16([0])
    # Small whole numbers, whose sums f16 holds exactly.
    x, weights = (np.float16(values(shape, np.int8) >> 6) for shape in ((1, 16, 16, 32), (32, 3, 3, 32)))
    g.output(g.op("CONV2D", g.input(x), weights, zero, zero, zero, acc_type="f32", **PADDED))
    g.output(product(g, np.float16, 128, 64, 128, "f32"))
    return g


@pytest.mark.parametrize("family", [gpu_graphs.integers, gpu_graphs.floats, gpu_graphs.large, tensor_cores])
def test_shaders(gpus, family):
    graph = family()
    assert_right(gpus, graph.model(), graph.arrays)


@pytest.mark.parametrize(
    "family", [random_graphs.convolutions, random_graphs.light_ops, random_graphs.chains]
)
def test_random_graphs(gpus, family):
    graph = family(0)
    assert_right(gpus, graph.model(), graph.arrays)


@pytest.mark.parametrize("hidden", [21, 256, 257])
def test_lstm(gpus, hidden, tmp_path):
    folder, inputs = gpu_graphs.lstm(tmp_path, hidden)
    assert_right(gpus, lowerdeck.load(folder), inputs)


def test_tensors_pass_to_and_from_pytorch_on_the_device():
    if not devices_of("cuda"):
        pytest.skip("needs a real cuda GPU")
    torch = pytest.importorskip("torch")
    g = GraphBuilder()
    g.output(g.op("ABS", g.input((3, 5), "f32", "x"), name="y"))
    session = lowerdeck.Session(lowerdeck.compile(g.model(), "cuda"), device="cuda:0")
    x = torch.randn(4, 5, device="cuda:0")[1:]
    y = torch.from_dlpack(session.run_on_device({"x": x})["y"])
    assert y.is_cuda
    assert torch.equal(y, x.abs())
