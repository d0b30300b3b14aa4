"""Each limit refuses by name what is past it, and can be moved."""

import json
import re
import shutil
import tracemalloc

import pytest

import lowerdeck
from lowerdeck.core.system import limits
from support.environment import EXAMPLES, ROOT
from support.tools import command
from support.tosa_graphs import GraphBuilder

TOSA, ESPRESSO = EXAMPLES / "quantised_conv.json", EXAMPLES / "tagger.mlmodelc"


@pytest.mark.parametrize(
    ("limit", "setting", "path"),
    [
        (limits.FILE_BYTES, "100", ESPRESSO),
        (limits.TEXT_BYTES, "1k", TOSA),
        (limits.NET_BYTES, "100", ESPRESSO),
        (limits.NESTING, "2", TOSA),
        (limits.NESTING, "2", ESPRESSO),
        (limits.RANK, "3", TOSA),
        (limits.ELEMENTS, "10", TOSA),
        (limits.ELEMENTS, "10", ESPRESSO),
        (limits.SUBGRAPH_USES, "0", TOSA),
    ],
    ids=lambda value: getattr(value, "variable", None),
)
def test_a_model_past_a_limit_is_refused_until_the_limit_is_raised(monkeypatch, limit, setting, path):
    monkeypatch.setenv(limit.variable, setting)
    with pytest.raises(lowerdeck.Error, match=limit.variable):
        lowerdeck.load(path)
    monkeypatch.setenv(limit.variable, str(limit.ceiling))
    assert lowerdeck.load(path).outputs


def test_random_weights_have_a_limit(monkeypatch, tmp_path):
    shutil.copytree(ESPRESSO, tmp_path / "net", ignore=shutil.ignore_patterns("*.weights"))
    monkeypatch.setenv("LOWERDECK_MAX_RANDOM_WEIGHTS", "10")
    with pytest.raises(lowerdeck.Error, match="LOWERDECK_MAX_RANDOM_WEIGHTS"):
        lowerdeck.load(tmp_path / "net", random_weights=0)


@pytest.mark.parametrize("setting", ["many", "-1", "1.5", "4G"])
def test_a_setting_that_makes_no_sense_is_refused(monkeypatch, setting):
    monkeypatch.setenv("LOWERDECK_MAX_ELEMENTS", setting)
    with pytest.raises(lowerdeck.Error, match=f"LOWERDECK_MAX_ELEMENTS is '{setting}'"):
        lowerdeck.load(TOSA)


def test_the_refusal_comes_before_the_allocation(tmp_path):
    shutil.copytree(ESPRESSO, tmp_path / "net")
    with (tmp_path / "net/model.espresso.weights").open("wb") as sparse:
        sparse.truncate(limits.FILE_BYTES.default + 1)
    g = GraphBuilder()
    g.output(g.declare((1 << 16, 1 << 16), "i8", "huge", variable=True))
    tracemalloc.start()
    try:
        for path, limit in ((tmp_path / "net", limits.FILE_BYTES), (g.save(tmp_path / "g"), limits.ELEMENTS)):
            with pytest.raises(lowerdeck.Error, match=limit.variable):
                lowerdeck.load(path)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_file_without_an_end_is_not_read_for_ever(capsys, monkeypatch):
    monkeypatch.setenv("LOWERDECK_MAX_FILE_BYTES", "1M")
    assert (
        "LOWERDECK_MAX_FILE_BYTES" in command(capsys, monkeypatch, "run", TOSA, "--inputs", "/dev/zero").err
    )


def test_the_deepest_nesting_that_may_be_set_does_not_exhaust_the_stack(monkeypatch, tmp_path):
    monkeypatch.setenv("LOWERDECK_MAX_NESTING", str(limits.NESTING.ceiling))
    g = GraphBuilder()
    x = g.input((1,), "bool")
    g.output(g.declare((1,), "bool", "y"))
    g.raw("COND_IF", [x, x], ["y"], then_graph="again", else_graph="again")
    document = g.document()
    document["regions"].append({"name": "again", "blocks": [g.block | {"name": "again"}]})
    (tmp_path / "g.json").write_text(json.dumps(document))
    with pytest.raises(lowerdeck.Error, match="LOWERDECK_MAX_NESTING"):
        lowerdeck.load(tmp_path / "g.json")


def test_the_manual_states_every_limit():
    stated = dict(re.findall(r"\| `(LOWERDECK_MAX_\w+)` \| (\w+) \|", (ROOT / "docs/limits.md").read_text()))
    found = [limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    assert stated.keys() == {limit.variable for limit in found}
    with pytest.MonkeyPatch.context() as patch:
        for limit in found:
            patch.setenv(limit.variable, stated[limit.variable])
            assert limit.value == limit.default
