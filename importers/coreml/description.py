"""The two `coremldata.bin` files: a model's inputs, outputs and labels, and its image preprocessing."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...core.graph import InvalidModel, Shape
from .protobuf import Message

# A model's type is the number of its field in Core ML's `Model` message.
PIPELINES = (200, 201, 202)
REGRESSOR, CLASSIFIER, NETWORK, ML_PROGRAM = 303, 403, 500, 502
_TYPE_NAMES = {
    **dict.fromkeys(PIPELINES, "pipeline"),
    REGRESSOR: "neural network regressor",
    CLASSIFIER: "neural network classifier",
    NETWORK: "neural network",
    ML_PROGRAM: "ML Program",
    610: "non-maximum suppression",
    2002: "Vision feature extractor",
}
_COLOUR_SPACES = {10: "gray", 20: "rgb", 30: "bgr", 40: "gray"}
_TEXT_LABELS, _INTEGER_LABELS = 100, 101
UNBOUNDED = -1


@dataclass(frozen=True)
class Feature:
    """An input or output as Core ML declares it. An image's shape is (channels, height, width)."""

    shape: Shape = ()
    image: str | None = None
    optional: bool = False
    # A flexible feature has either: the least and greatest size of each axis, or a list of shapes.
    ranges: tuple[tuple[int, int], ...] = ()
    choices: tuple[Shape, ...] = ()
    # What an optional input holds when it is left out, if that is not zero.
    has_default_value: bool = False


@dataclass(frozen=True)
class Description:
    specification: int = 0
    inputs: Mapping[str, Feature] = field(default_factory=dict)
    outputs: Mapping[str, Feature] = field(default_factory=dict)
    output_blobs: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    probabilities: str = ""


@dataclass(frozen=True)
class Preprocessing:
    """x = pixel * scale + bias, with the biases of red, green and blue."""

    scale: float
    biases: tuple[float, float, float]
    is_bgr: bool
    # The one further value that is stored. It is presumably the bias of a gray image.
    other_bias: float


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    def take(self, size: int) -> bytes:
        start, self._offset = self._offset, self._offset + size
        if self._offset > len(self._data):
            raise InvalidModel("the file is cut short")
        return self._data[start : self._offset]

    def count(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def text(self) -> str:
        return self.take(self.count()).decode("utf-8", "replace")

    def texts(self) -> tuple[str, ...]:
        return tuple(self.text() for _ in range(self.count()))


def read_model_type(data: bytes) -> int:
    return int.from_bytes(data[:4], "little")


def type_name(model_type: int) -> str:
    return _TYPE_NAMES.get(model_type, f"Core ML model of kind {model_type}")


def read_description(data: bytes) -> Description:
    reader = _Reader(data)
    reader.take(28)
    reader.text()
    specification = reader.count()
    reader.take(24)
    message = Message(reader.take(reader.count()))
    inputs, outputs = (
        {item.text(1): _feature(item.message(3)) for item in message.messages(n)} for n in (1, 10)
    )
    model_type = read_model_type(data)
    if model_type not in (NETWORK, CLASSIFIER):
        return Description(specification, inputs, outputs)
    if reader.count() != model_type:
        raise InvalidModel("the list of outputs is damaged")
    if model_type == NETWORK:
        return Description(specification, inputs, outputs, reader.texts())
    labels = _labels(reader)
    probabilities = reader.text() or message.text(12)
    return Description(specification, inputs, outputs, reader.texts(), labels, probabilities)


def read_preprocessing(data: bytes) -> dict[str, Preprocessing]:
    reader = _Reader(data)
    is_image, is_bgr, _, blue, green, red, other, scale = (
        {reader.text(): struct.unpack("<f", reader.take(4))[0] for _ in range(reader.count())}
        for _ in range(8)
    )
    return {
        name: Preprocessing(
            scale.get(name, 1.0),
            (red.get(name, 0.0), green.get(name, 0.0), blue.get(name, 0.0)),
            bool(is_bgr.get(name)),
            other.get(name, 0.0),
        )
        for name, flag in is_image.items()
        if flag
    }


def _labels(reader: _Reader) -> tuple[str, ...]:
    label_type = reader.count()
    if label_type == _TEXT_LABELS:
        return reader.texts()
    if label_type == _INTEGER_LABELS:
        return tuple(str(label) for (label,) in struct.iter_unpack("<q", reader.take(8 * reader.count())))
    raise InvalidModel(f"the class labels are of unknown kind {label_type}")


def _feature(feature_type: Message) -> Feature:
    optional = bool(feature_type.integer(1000))
    if 4 in feature_type:
        return _image(feature_type.message(4), optional)
    array = feature_type.message(5)
    return Feature(
        tuple(array.integers(1)),
        optional=optional,
        ranges=tuple(map(_range, array.message(31).messages(1))),
        choices=tuple(tuple(shape.integers(1)) for shape in array.message(21).messages(1)),
        has_default_value=bool(array.integer(41) or (array.text(51) + array.text(61)).strip("\0")),
    )


def _image(image: Message, optional: bool) -> Feature:
    colours = _COLOUR_SPACES.get(image.integer(3))
    if colours is None:
        raise InvalidModel(f"an image has the unknown colour space {image.integer(3)}")
    channels = 1 if colours == "gray" else 3
    sizes = image.message(31)
    ranges = ((channels, channels), _range(sizes.message(2)), _range(sizes.message(1))) if 31 in image else ()
    choices = tuple((channels, size.integer(2), size.integer(1)) for size in image.message(21).messages(1))
    return Feature((channels, image.integer(2), image.integer(1)), colours, optional, ranges, choices)


def _range(sizes: Message) -> tuple[int, int]:
    return sizes.integer(1), max(sizes.integer(2), UNBOUNDED)
