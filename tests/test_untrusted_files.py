"""A damaged or hostile file is read or refused, and nothing else. scripts/fuzz does this at length."""

import json
import shutil
import warnings
from random import Random

import numpy as np
import pytest

import lowerdeck
from support.environment import EXAMPLES, sample, script
from support.espresso_nets import array_feature, describe, store_preprocessing

PARSERS = ("flatc-json", "flatbuffer", "espresso-net", "espresso-weights", "coremldata", "pbze", "arrays")


@pytest.fixture
def tagger(tmp_path):
    return shutil.copytree(EXAMPLES / "tagger.mlmodelc", tmp_path / "seeds/tagger")


@pytest.mark.parametrize("parser", PARSERS)
def test_changed_files_are_read_or_refused(parser, tagger, tmp_path):
    mutated, Target = script("scripts/fuzz/mutation.py").mutated, script("scripts/fuzz/parsers.py").Target
    describe(tagger, {"tokens": array_feature([1], [(1, -1)])}, {"tags": array_feature([4])}, labels="abcd")
    store_preprocessing(tagger, "unused", 1)
    roots = [sample("tosa-legacy")] if parser == "flatbuffer" else [EXAMPLES, tagger]
    target, random = Target(parser, roots, tmp_path), Random(parser)
    assert target.read(0, target.seeds[0].content)
    choices = [random.randrange(len(target.seeds)) for _ in range(250)]
    with warnings.catch_warnings(action="error"):
        accepted = [target.read(at, mutated(target.seeds[at].content, random)) for at in choices]
    assert set(accepted) == {True, False}


@pytest.mark.parametrize("storage", ["../secret", "{folder}/secret", "link"])
def test_a_networks_weights_cannot_lie_outside_its_folder(tagger, storage):
    secret = (tagger / "model.espresso.weights").rename(tagger.parent / "secret")
    (tagger / "link").symlink_to(secret)
    net = tagger / "model.espresso.net"
    net.write_text(
        json.dumps(json.loads(net.read_text()) | {"storage": storage.format(folder=secret.parent)})
    )
    with pytest.raises(lowerdeck.Error, match=r"beside the network|leads out of the model's folder"):
        lowerdeck.load(tagger)


@pytest.mark.parametrize("name", ["../secret.npy", "{folder}/secret.npy", "link"])
def test_a_graphs_constants_cannot_lie_outside_its_folder(tmp_path, name):
    (folder := tmp_path / "model").mkdir()
    np.save(tmp_path / "secret.npy", np.int32([42]))
    (folder / "link").symlink_to(tmp_path / "secret.npy")
    np.save(folder / "own.npy", np.int32([7]))

    def load(file):
        tensor = {"name": "c", "shape": [1], "type": "INT32", "npy_filename": file}
        block = {"name": "main", "operators": [{"op": "CONST", "outputs": ["c"]}], "tensors": [tensor]}
        document = {"version": {"_major": 0, "_minor": 22}, "blocks": [block | {"outputs": ["c"]}]}
        (folder / "graph.json").write_text(json.dumps(document))
        return lowerdeck.load(folder / "graph.json")

    assert load("own.npy").evaluate({})["c"] == 7
    with pytest.raises(lowerdeck.Error, match="leads out of the model's folder"):
        load(name.format(folder=tmp_path))


def test_mlir_that_crashes_mlirs_parser_is_refused(tmp_path):
    (tmp_path / "deep.mlir").write_text("func.func @main() attributes {a = " + "[" * 500_000)
    with pytest.raises(lowerdeck.Error, match="nested too deeply"):
        lowerdeck.load(tmp_path / "deep.mlir")
