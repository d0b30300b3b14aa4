"""What one call of `run` gave: its arrays, and the classes or detections in them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .._data.detections import DRAWN_FORMATS, Detector, draw, in_pixels
from .._data.images import as_image, encode_png, read_labels, takes_image
from .._data.quantised import dequantised
from .._data.tensor_files import write_arrays
from ..core.graph import InvalidInput, Signature, TensorSpec
from ..core.graph.arrays import fit_inputs
from ..core.system.files import write_atomically
from .classes import best_classes, class_row, labels_by_output
from .inputs import ArrayFiles
from .options import warn_of_extension
from .output import preview

DETECTION_COLUMNS = ("class", "label", "score", "left", "top", "right", "bottom")


@dataclass(frozen=True)
class ResultOptions:
    labels_file: Path | None
    min_score: float
    real_values: bool

    @cached_property
    def labels(self) -> Sequence[str] | None:
        return read_labels(self.labels_file) if self.labels_file else None

    def notes(self, signature: Signature) -> list[str]:
        bare = [repr(s.name) for s in signature.outputs if s.element.is_integer and s.scale is None]
        if not (self.real_values and bare):
            return []
        return [f"the model gives no scale for {', '.join(bare)}, which --real-values leaves as integers"]


class Results:
    def __init__(
        self,
        signature: Signature,
        files: ArrayFiles,
        arrays: Mapping[str, np.ndarray],
        options: ResultOptions,
    ) -> None:
        self._inputs, self.specs, self.arrays = signature.inputs, signature.outputs, dict(arrays)
        self._pictures = files.pictures(signature.inputs) if files else []
        detector = Detector.among(self.specs, options.labels)
        self._detections = detector.detections(arrays, options.min_score) if detector else None
        labels = (
            {}
            if detector
            else labels_by_output(self.specs, options.labels_file, options.labels, bool(self._pictures))
        )
        self.classes = best_classes(self.specs, arrays, labels)
        real = [dequantised(spec, arrays[spec.name]) for spec in self.specs]
        self.previews = {spec.name: preview(array) for spec, array in real}
        if options.real_values:
            self.specs, self.arrays = (
                tuple(spec for spec, _ in real),
                {spec.name: array for spec, array in real},
            )

    @cached_property
    def detections(self) -> list[dict[str, Any]] | None:
        """None but for a detector. `box` is in fractions of the input, and `pixels` in the picture."""
        if self._detections is None:
            return None
        if not self._pictures:
            return [vars(detection) for detection in self._detections]
        spec, picture = self._pictures[0]
        window, size = picture.window(spec), picture.size
        return [vars(each) | {"pixels": in_pixels(each.box, window, size)} for each in self._detections]

    def write(self, destination: Path, inputs: Mapping[str, np.ndarray]) -> tuple[list[str], list[str]]:
        """Returns notes and warnings on what was written."""
        extension = destination.suffix.lower()
        if self._detections is not None and extension in DRAWN_FORMATS:
            return [self._draw(destination, inputs)], []
        if extension in (".jpg", ".jpeg"):
            raise InvalidInput(f"{destination}: an image is written as .png")
        if extension != ".png":
            write_arrays(destination, self.arrays)
            return [], warn_of_extension(destination, "numpy's archive", ".npz", ".npy")
        images = _images(self.specs) or self.specs
        content, conversion = encode_png(images[0], self.arrays[images[0].name])
        write_atomically(destination, content)
        return [f"wrote {conversion}{'; --output NAME picks another output' if images[1:] else ''}"], []

    def _draw(self, destination: Path, inputs: Mapping[str, np.ndarray]) -> str:
        detections = self._detections or []
        if self._pictures:
            spec, picture = self._pictures[0]
            image, window, subject = picture.upright(), picture.window(spec), str(picture.path)
        elif specs := _images(self._inputs):
            spec, array = specs[0], fit_inputs(self._inputs, inputs)[specs[0].name]
            if spec.element.is_float and not spec.image:
                # Whatever its normalisation was, this undoes it well enough to look at.
                array = (array - array.min()) / (np.ptp(array) or 1)
            image, subject = as_image(spec, array)[0], repr(spec.name)
            window = (0, 0, *image.size)
        else:
            raise InvalidInput(
                f"{destination}: no input is a picture, so there is none to draw detections on"
            )
        write_atomically(destination, draw(image, detections, window, destination.suffix.lower()))
        return f"wrote {destination}: {subject}, with the detections drawn on it"


def _images(specs: Sequence[TensorSpec]) -> Sequence[TensorSpec]:
    return [spec for spec in specs if spec.image] or [spec for spec in specs if takes_image(spec)]


def detection_row(detection: Mapping[str, Any]) -> tuple[object, ...]:
    return *class_row(detection), *(detection.get("pixels") or (f"{side:.3f}" for side in detection["box"]))
