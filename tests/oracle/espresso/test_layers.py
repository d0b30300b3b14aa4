import numpy as np
import pytest

import lowerdeck
from support.environment import sample
from support.espresso_cases import FAMILIES, assert_close, build
from support.espresso_nets import Net


@pytest.mark.parametrize("family", FAMILIES)
def test_layers_agree_with_onnx_runtime(family, tmp_path):
    model, inputs, expected = build(family, tmp_path)
    assert_close(model.evaluate(inputs), expected)


def test_an_index_outside_its_axis_has_no_result(tmp_path):
    net = Net()
    net.add("gather_nd", net.input([1, 2, 3]), net.input([3]), name="pick")
    with pytest.raises(lowerdeck.Error, match="'pick': index 3 is outside an axis of 3"):
        lowerdeck.load(net.write(tmp_path)).evaluate(net.arrays)


def test_imdb_loss_is_the_one_keras_logged():
    folder = sample("espresso/imdb-lstm")
    reviews = np.load(folder / "labelled.npz")
    words = reviews["words"].reshape(64, 500).T.reshape(500, 64, 1, 1, 1)
    scores = (
        lowerdeck.load(folder, {"words": words.shape}).evaluate({"words": words})["sentiment"].reshape(-1)
    )
    assert round(float(-np.log(np.where(reviews["labels"], scores, 1 - scores)).mean()), 4) == 0.2242


def test_emnist_reads_all_ten_digits():
    folder = sample("espresso/emnist")
    digits = np.load(folder / "labelled.npz")
    model = lowerdeck.load(folder, {"image": digits["image"].shape})
    best = model.evaluate({"image": digits["image"]})["output"].reshape(10, -1).argmax(1)
    assert [model.outputs[0].labels[index] for index in best] == list(map(str, digits["labels"]))
