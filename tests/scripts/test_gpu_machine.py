"""The script that proves a GPU."""

import json
import os
import subprocess
import sys
import zipfile
from importlib import import_module

import numpy as np
import pytest

import lowerdeck
from lowerdeck._data.random_inputs import random_inputs
from support.environment import EXAMPLES, ROOT, sample, script
from support.random_graphs import RandomGraph

script("scripts/gpu_machine.py")
batching, parts, proving = (import_module(f"gpu.{name}") for name in ("batching", "parts", "proving"))
STORED = ROOT / "tests/stored/format_2/bundle"


def test_parts_keep_to_their_size_and_their_time():
    sizes = {"a": (60, 1), "b": (60, 1), "c": (30, 1), "d": (1, parts.MOST_SECONDS)}
    jobs = [(parts.Job(name, name, seconds), size) for name, (size, seconds) in sizes.items()]
    assert [[job.name for job in part] for part in parts.pack(jobs, 100)] == [["a", "c"], ["b"], ["d"]]
    with pytest.raises(lowerdeck.Error, match=r"^a takes"):
        parts.pack(jobs, 59)


def test_the_report_grows_step_by_step_and_ends_at_the_deadline(tmp_path, monkeypatch, capsys):
    report, seen, now = tmp_path / "report.json", [], [0.0]

    def run_case(job, seconds):
        seen.append(len(json.loads(report.read_text())["results"]))
        now[0] += min(seconds, 20)
        return {"verdict": "pass" if seconds >= 20 else "hang", "detail": ""}

    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.setattr(proving, "run_case", run_case)
    monkeypatch.setattr(proving, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    proof = proving.Proof(report, 1)
    proof.run([STORED], 60, 0)
    written = json.loads(report.read_text())
    assert (seen, written["totals"], len(written["not_reached"])) == ([0, 1, 2], {"pass": 2}, 2)
    assert (proof.status, written["ok"], "--skip 2" in capsys.readouterr().out) == (3, False, True)


def test_items_stay_apart_where_the_first_axis_moves():
    graph = RandomGraph(0)
    x = graph.op("TRANSPOSE", graph.op("RESHAPE", graph.tensor([1, 12], "i32"), [4, 3]), perms=[1, 0])
    graph.output(graph.op("SLICE", x, [0, 1], [3, 2]))
    larger, inputs = batching.batched(graph.model(), graph.arrays, 3)
    ((x,), (y,)) = inputs.values(), larger.evaluate(inputs).values()
    np.testing.assert_array_equal(y, x.reshape(3, 4, 3).mT[..., 1:3].reshape(9, 2))


def test_a_larger_batch():
    model = lowerdeck.load(EXAMPLES / "quantised_conv.json")
    larger, inputs = batching.batched(model, random_inputs(model.inputs), 3)
    (result,) = larger.evaluate(inputs).values()
    assert result.shape == (3, 8, 8, 4) and (result[0] != result[1]).any()
    graph = RandomGraph(0)
    graph.output(graph.op("REVERSE", graph.tensor([2, 5], "i32"), axis=0))
    with pytest.raises(lowerdeck.Error, match="mixes the items"):
        batching.batched(graph.model(), graph.arrays, 3)


@pytest.mark.slow
def test_the_founding_espresso_graph_at_a_larger_batch():
    inputs = dict(np.load(sample("espresso/attention-bilstm/inputs.npz")))
    model = lowerdeck.load(
        sample("espresso/attention-bilstm/model.mlmodelc"), {k: v.shape for k, v in inputs.items()}
    )
    larger, arrays = batching.batched(model, inputs, 3)
    assert lowerdeck.check(larger, inputs=arrays).ok


@pytest.mark.slow
def test_build_and_run(tmp_path, monkeypatch):
    monkeypatch.delenv("LOWERDECK_SAMPLES", raising=False)
    zipfile.ZipFile(tmp_path / "runtime.whl", "w").close()
    building = ["build", "--target=cpu", "--target=cuda:sm_80", "--wheel=runtime.whl"]
    for arguments in (building, ["run", "--seconds=0.01"]):
        subprocess.run(
            [sys.executable, ROOT / "scripts/gpu_machine.py", *arguments, "bundle"], cwd=tmp_path, check=True
        )
    report = json.loads((tmp_path / "bundle/report.json").read_text())
    verdicts = {
        key: [r["verdict"] for r in report[key] if r["target"].startswith("cpu")]
        for key in ("results", "interop")
    }
    assert verdicts == {"results": ["pass"] * 4, "interop": ["pass", "pass", "skipped", "skipped"]}
    # A part runs from its own copy of the code.
    alone = ["sh", "bundle/part-01/run.sh", "--seconds=0.01", "--skip=14", "-o", "alone.json"]
    subprocess.run(alone, cwd=tmp_path, check=True, env=os.environ | {"PYTHON": sys.executable})
    assert json.loads((tmp_path / "alone.json").read_text())["totals"]["pass"]
