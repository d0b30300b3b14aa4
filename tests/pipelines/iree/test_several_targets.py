import json

import numpy as np
import pytest

import lowerdeck
from lowerdeck._data.random_inputs import random_inputs
from lowerdeck.core.graph import InvalidInput, NoDevice
from lowerdeck.runtime.devices import devices_of
from support.compiling import build_of, content_of, resolve_target
from support.devices import need_vulkan
from support.environment import EXAMPLES
from support.tools import assert_same, command, run_with_stock_tool
from support.tosa_graphs import GraphBuilder

MODEL = EXAMPLES / "quantised_conv.json"


@pytest.fixture(scope="module")
def compiled():
    model = lowerdeck.load(MODEL)
    inputs = random_inputs(model.inputs)
    return lowerdeck.compile(model, ["cuda:sm_121", "vulkan", "cpu"]), inputs, model.evaluate(inputs)


@pytest.mark.parametrize(("kind", "driver"), [("cpu", "local-sync"), ("vulkan", "vulkan")])
def test_each_target_runs_in_a_session_and_in_the_stock_tool(compiled, kind, driver, tmp_path):
    if kind == "vulkan":
        need_vulkan()
    artifact, inputs, expected = compiled
    session = lowerdeck.Session(artifact, device=kind)
    assert (session.target, session.device) == (resolve_target(kind), str(devices_of(kind)[0]))
    assert_same(session.run(inputs), expected)
    assert_same(run_with_stock_tool(artifact, inputs, tmp_path, device=driver), expected)


def test_the_cpu_gets_the_same_code_as_alone(compiled):
    alone = build_of(lowerdeck.compile(lowerdeck.load(MODEL), "cpu"))
    assert build_of(compiled[0]).dispatches[resolve_target("cpu")] == alone.dispatches


def test_the_commands(compiled, tmp_path, capsys, monkeypatch):
    need_vulkan()
    file, targets = tmp_path / "all.vmfb", ["--target=cuda:sm_121", "--target=vulkan", "--target=cpu"]
    assert command(capsys, monkeypatch, "compile", MODEL, *targets, "-o", file).status == 0
    assert "dispatches: 1 on cuda:sm_121, 1 on vulkan" in command(capsys, monkeypatch, "inspect", file).out
    assert "note: running " in command(capsys, monkeypatch, "run", file).err
    for option in ("--target=vulkan", "--device=vulkan:0"):
        assert json.loads(command(capsys, monkeypatch, "run", file, option, "--json").out)[
            "device"
        ].startswith("vulkan:")
    for options, status in [(["--device=vulkan:99"], 3), (["--device=vulkan", "--target=cpu"], 2)]:
        assert command(capsys, monkeypatch, "run", file, *options).status == status


@pytest.mark.slow
def test_variables_keep_their_values_when_the_input_buffer_is_reused():
    need_vulkan()
    g = GraphBuilder()
    last, x = g.variable(np.int32([5, 6])), g.input((2,), "i32", "x")
    g.output(g.op("ADD", g.op("IDENTITY", last), x, name="sum"))
    g.write(last, x)
    artifact = lowerdeck.compile(g.model(), ["vulkan", "cpu"])
    for kind in ("vulkan", "cpu"):
        session = lowerdeck.Session(artifact, device=kind)
        assert [session.run({"x": x})["sum"].tolist() for x in ([1, 2], [30, 40])] == [[6, 8], [31, 42]]


def test_refusals():
    model = lowerdeck.load(MODEL)
    with pytest.raises(InvalidInput, match="one target of each kind"):
        lowerdeck.compile(model, ["cuda:sm_80", "cuda:sm_90"])
    with pytest.raises(InvalidInput, match="unknown target"):
        lowerdeck.compile(model, [])
    with pytest.raises(NoDevice, match="'cpu' does not run cuda:sm_80"):
        lowerdeck.Session(lowerdeck.compile(model, "cuda:sm_80"), device="cpu")


def test_a_changed_byte_is_noticed(compiled, tmp_path):
    content = bytearray(content_of(compiled[0]))
    content[content.index(b".version")] ^= 1
    (tmp_path / "changed.vmfb").write_bytes(content)
    with pytest.raises(lowerdeck.Error, match="checksums do not match"):
        lowerdeck.Session(tmp_path / "changed.vmfb")
