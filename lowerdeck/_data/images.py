"""Image files as inputs, PNG files as outputs, and a classifier's best classes."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..core.graph import DType, Error, InvalidInput, TensorSpec, Unsupported
from ..core.graph.arrays import without_unit_axes
from ..core.graph.errors import blaming
from ..core.system.files import read_file
from ..core.system.limits import IMAGE_PIXELS, TEXT_BYTES
from ..core.system.text import decode

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MODE_NAMES = {"L": "gray", "1": "black and white", "P": "a palette", "I;16": "16-bit gray"}
# Pillow hands EPS to Ghostscript, and an IPTC file may wrap one.
_READ_BY_OUTSIDE_PROGRAMS = ("EPS", "IPTC")
# Larger JPEGs take seconds to decode whole, so their decoder shrinks them, to no less than a multiple of
# the input's size. The resize then still averages over enough pixels.
_MOST_PIXELS_DECODED_WHOLE = 90_000_000
_DRAFT_MARGIN = 4
# EXIF's tag, and its values that exchange width and height.
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)
_NOT_LABELS = "labels must be UTF-8 or UTF-16 text, one a line; save the file as UTF-8"


@dataclass(frozen=True)
class _Frame:
    """How one picture lies in a tensor."""

    height: int
    width: int
    channels: int
    channels_first: bool
    is_bgr: bool = False


def _frame(spec: TensorSpec) -> _Frame | None:
    shape = spec.shape
    if spec.index_limit is not None or len(shape) < 2 or without_unit_axes(shape[:-3]):
        return None
    first, middle, last = (1, *shape)[-3:]
    if spec.image:
        return _Frame(middle, last, first, True, spec.image == "bgr")
    if last in _MODES and min(first, middle) > 1:
        return _Frame(first, middle, last, False)
    return _Frame(middle, last, first, True) if first in _MODES and min(middle, last) > 1 else None


def takes_image(spec: TensorSpec) -> bool:
    return _frame(spec) is not None


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Under our limit in place of Pillow's, which it also applies to the frames and tiles inside a file."""
    pillows_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, IMAGE_PIXELS.value
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path) as image:
                yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise Unsupported(f"the image is over {IMAGE_PIXELS}") from None
    except (Error, MemoryError):
        raise
    except Exception as error:  # Each of Pillow's readers fails in its own way.
        raise InvalidInput(f"cannot read the image: {error}") from error
    finally:
        Image.MAX_IMAGE_PIXELS = pillows_limit


def is_image_file(path: Path) -> bool:
    """Damaged and oversized images count. Some formats have no signature, so try other readers first."""
    try:
        if not path.is_file():
            return False
        with _opened(path):
            return True
    except OSError:
        return False
    except Error as error:
        return not isinstance(error.__cause__, UnidentifiedImageError | PermissionError)


@dataclass(frozen=True)
class Picture:
    """An image file, which becomes an array only once the input that it is for is known."""

    path: Path

    def resizing(self, spec: TensorSpec) -> float:
        """How far the input's size and proportions are from its own; 0 if they are the same."""
        if (frame := _frame(spec)) is None:
            return math.inf
        with blaming(self.path), _opened(self.path) as image:
            is_turned = image.getexif().get(_ORIENTATION, 1) in _QUARTER_TURNS
            width, height = image.size[::-1] if is_turned else image.size
        across, down = math.log(frame.width / width), math.log(frame.height / height)
        return abs(across) + abs(down) + abs(across - down)

    def as_input(self, spec: TensorSpec) -> tuple[np.ndarray, str]:
        """The array, and a line on all that was done to the picture."""
        frame = _frame(spec)
        if frame is None:
            raise InvalidInput(f"{self.path}: input {spec.name!r} ({spec.type}) is not shaped like one image")
        steps: list[str] = []
        with blaming(self.path), _opened(self.path) as image:
            pixels = _pixels(image, frame, steps)
        if frame.is_bgr:
            pixels = pixels[..., ::-1]
            steps.append("reordered to BGR")
        values, how = _input_values(pixels.transpose(2, 0, 1) if frame.channels_first else pixels, spec)
        return values.reshape(spec.shape), f"{self.path} as {spec.name!r}: {'; '.join([*steps, how])}"


def _pixels(image: Image.Image, frame: _Frame, steps: list[str]) -> np.ndarray:
    if image.format in _READ_BY_OUTSIDE_PROGRAMS:
        raise Unsupported(f"{image.format} may need an outside program to read; save it as a PNG")
    # In PNG and PPM, Pillow's "I" holds 16 bits.
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise Unsupported("its pixels are floats or signed integers, which have no set range; pass an .npy")
    if getattr(image, "is_animated", False):
        steps.append("took the first frame")
    if (whole := image.size)[0] * whole[1] > _MOST_PIXELS_DECODED_WHOLE:
        image.draft(None, (_DRAFT_MARGIN * max(frame.width, frame.height),) * 2)
        if image.size != whole:
            steps.append(f"decoded at 1/{round(whole[0] / image.width)} of {whole[0]}x{whole[1]}")
    if image.getexif().get(_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image) or image
        steps.append("turned upright as its EXIF tag says")
    mode = _MODES[frame.channels]
    if image.mode != mode:
        dropped = ", ignoring transparency" if image.has_transparency_data and mode != "RGBA" else ""
        before, after = (_MODE_NAMES.get(name, name) for name in (image.mode, mode))
        steps.append(f"converted from {before} to {after}{dropped}")
        if image.mode.startswith("I"):
            # Pillow would clip 16-bit values instead of scaling them.
            image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
        image = image.convert("RGBA").convert(mode)
    if image.size != (frame.width, frame.height):
        steps.append(
            f"resized from {image.width}x{image.height} to {frame.width}x{frame.height} (bilinear, no crop)"
        )
        image = image.resize((frame.width, frame.height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(frame.height, frame.width, frame.channels)


def _input_values(pixels: np.ndarray, spec: TensorSpec) -> tuple[np.ndarray, str]:
    if spec.element is DType.INT8:
        if spec.unsigned_bits:
            return pixels.view(np.int8), "pixels 0..255, as the unsigned bits of int8"
        return (pixels ^ 0x80).view(np.int8), "pixels shifted to -128..127"
    if spec.element.bits < 16 and spec.element is not DType.UINT8:
        raise InvalidInput(f"input {spec.name!r} is {spec.element}, which cannot hold pixels")
    if spec.image or spec.element is DType.UINT8:
        return pixels.astype(spec.dtype), "pixels 0..255"
    return pixels.astype(
        spec.dtype
    ), "pixels 0..255, unscaled: the model declares no range, so pass an .npy for another"


def encode_png(spec: TensorSpec, array: np.ndarray) -> tuple[bytes, str]:
    """The file's content, and a line on how values became pixels."""
    frame = _frame(spec)
    if frame is None:
        raise InvalidInput(f"output {spec.name!r} ({spec.type}) is not shaped like one image")
    if frame.channels_first:
        array = array.reshape(frame.channels, frame.height, frame.width).transpose(1, 2, 0)
    pixels, how = _output_pixels(array.reshape(frame.height, frame.width, frame.channels), spec)
    pixels = pixels[..., 0] if frame.channels == 1 else pixels[..., :: -1 if frame.is_bgr else 1]
    buffer = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(pixels)).save(buffer, "PNG")
    return buffer.getvalue(), f"{spec.name!r} as a {frame.width}x{frame.height} PNG: {how}"


def _output_pixels(array: np.ndarray, spec: TensorSpec) -> tuple[np.ndarray, str]:
    if spec.element is DType.INT8 and not spec.unsigned_bits:
        return array.view(np.uint8) ^ 0x80, "values shifted to 0..255"
    values = np.nan_to_num(_numbers(spec, array))
    is_fraction = not spec.image and not spec.element.is_integer and 0 <= values.min() <= values.max() <= 1
    if is_fraction:
        return (values * 255).round().astype(np.uint8), "values scaled from 0..1 to 0..255"
    return values.clip(0, 255).round().astype(np.uint8), "values rounded and clipped to 0..255"


def _numbers(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    return (array.view(f"u{array.itemsize}") if spec.unsigned_bits else array).astype(np.float64)


def read_labels(path: Path) -> tuple[str, ...]:
    """One label a line."""
    with blaming(path):
        try:
            text = decode(read_file(path, TEXT_BYTES))
        except UnicodeError:
            raise InvalidInput(_NOT_LABELS) from None
        if "\0" in text:
            raise InvalidInput(_NOT_LABELS)
    return tuple(line.strip() for line in text.rstrip().splitlines())


def class_count(spec: TensorSpec) -> int:
    """How many classes the output would score if it were a classifier's, for one item or a batch."""
    return len(spec.labels) if spec.labels else (1, *without_unit_axes(spec.shape))[-1]


def top_classes(
    spec: TensorSpec, array: np.ndarray, labels: Sequence[str], count: int
) -> list[list[tuple[int, str, float]]]:
    """(index, label, score), best first, for each item of the batch."""
    return [
        [
            (int(index), labels[index], float(scores[index]))
            for index in np.argsort(-scores, kind="stable")[:count]
        ]
        for scores in _numbers(spec, array).reshape(-1, len(labels))
    ]
