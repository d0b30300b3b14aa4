"""The best classes of a classifier's results."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._data.images import class_count, read_labels, top_classes
from ..core.graph import InvalidInput, TensorSpec
from .output import print_table, say

_CLASSES_SHOWN = 5
_ITEMS_SHOWN = 10


def labels_by_output(
    specs: Sequence[TensorSpec], file: Path | None, saw_image: bool
) -> dict[str, Sequence[str]]:
    """The file's labels, or the model's own. A lone vector of scores for a picture gets blank ones."""
    if file:
        labels = read_labels(file)
        fitting: dict[str, Sequence[str]] = {
            spec.name: labels for spec in specs if class_count(spec) == len(labels)
        }
        if not fitting:
            sizes = ", ".join(f"{spec.name!r} has {class_count(spec)}" for spec in specs)
            raise InvalidInput(f"{file} has {len(labels)} labels, but no output has as many scores: {sizes}")
        return fitting
    own: dict[str, Sequence[str]] = {spec.name: spec.labels for spec in specs if spec.labels}
    if not own and saw_image and len(specs) == 1 and 1 < class_count(specs[0]) == math.prod(specs[0].shape):
        return {specs[0].name: [""] * class_count(specs[0])}
    return own


def best_classes(
    specs: Sequence[TensorSpec], results: Mapping[str, np.ndarray], labels: Mapping[str, Sequence[str]]
) -> list[dict[str, Any]]:
    return [
        {
            "output": spec.name,
            "item": item,
            "top": [dict(zip(("index", "label", "score"), row)) for row in top],
        }
        for spec in specs
        if spec.name in labels
        for item, top in enumerate(top_classes(spec, results[spec.name], labels[spec.name], _CLASSES_SHOWN))
    ]


def print_classes(rankings: Sequence[Mapping[str, Any]]) -> None:
    is_batch = any(ranking["item"] for ranking in rankings)
    for ranking in rankings:
        if ranking["item"] < _ITEMS_SHOWN:
            say(f"\ntop classes of {ranking['output']!r}" + (f", item {ranking['item']}" if is_batch else ""))
            rows = [(best["index"], best["label"], f"{best['score']:.6g}") for best in ranking["top"]]
            print_table(("class", "label", "score"), rows)
