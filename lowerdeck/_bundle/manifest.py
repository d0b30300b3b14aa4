"""A bundle's files. docs/targets.md describes the format, and every earlier version must keep opening."""

import hashlib
import io
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from .._tensor_files import parse_arrays
from ..graph import InvalidInput, TensorSpec, Unsupported
from ..graph.arrays import reinterpret_raw_bits
from ..graph.errors import blaming
from ..graph.files import inside, read_file

BUNDLE_FORMAT = 1
MANIFEST, REPORT = "bundle.json", "report.json"
_PLAIN_NAME = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class Case:
    name: str
    inputs: str
    expected: str
    # For floats, as a share of the largest expected value. Integers are exact.
    tolerance: float
    # The file for each target.
    artifacts: dict[str, str]
    notes: Sequence[str] = ()

    @property
    def files(self) -> list[str]:
        return [self.inputs, self.expected, *self.artifacts.values()]


@dataclass(frozen=True)
class Bundle:
    folder: Path
    iree: str
    cases: list[Case]
    checksums: dict[str, str]

    def read(self, name: str) -> bytes:
        with blaming(self.folder / name):
            content = read_file(inside(self.folder, name))
            if hashlib.sha256(content).hexdigest() != self.checksums[name]:
                raise InvalidInput("it has changed since the bundle was made")
        return content

    def arrays(self, name: str, specs: Sequence[TensorSpec]) -> dict[str, np.ndarray]:
        stored = parse_arrays(self.read(name))
        if not isinstance(stored, dict) or list(stored) != [f"arr_{at}" for at in range(len(specs))]:
            raise InvalidInput(f"{self.folder / name} does not hold the {len(specs)} arrays of its artifact")
        return {s.name: reinterpret_raw_bits(array, s.dtype) for s, array in zip(specs, stored.values())}


def iree_release() -> str:
    return ".".join(version("iree-base-runtime").split(".")[:2])


def arrays_file(arrays: Sequence[np.ndarray]) -> bytes:
    """By position, since not every tensor's name can be a file's. bf16 and fp8 go as untyped bytes."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, *(a if a.dtype.isbuiltin == 1 else a.view(f"V{a.itemsize}") for a in arrays))
    return buffer.getvalue()


def manifest_file(cases: Sequence[Case], files: Mapping[str, bytes]) -> bytes:
    manifest = {
        "format": BUNDLE_FORMAT,
        "iree": iree_release(),
        "cases": [asdict(case) for case in cases],
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    }
    return json.dumps(manifest, indent=1).encode()


def read_bundle(folder: Path, read: Callable[[Path], bytes] = read_file) -> Bundle:
    if not (folder / MANIFEST).is_file():
        raise InvalidInput(f"{folder} is not a bundle: it has no {MANIFEST}")
    with blaming(folder / MANIFEST):
        try:
            manifest = json.loads(read(folder / MANIFEST))
            if type(manifest["format"]) is not int or manifest["format"] < 1:
                raise ValueError("its format is not a version")
            if manifest["format"] > BUNDLE_FORMAT:
                raise Unsupported(f"bundle format {manifest['format']} needs a newer lowerdeck")
            checksums = dict(manifest["sha256"])
            if not all(map(_PLAIN_NAME.fullmatch, checksums)):
                raise ValueError("it names a file outside the bundle")
            cases = [_case(entry, checksums) for entry in manifest["cases"]]
            if not cases:
                raise ValueError("it lists no case")
            return Bundle(folder, str(manifest["iree"]), cases, checksums)
        except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise InvalidInput(f"it is damaged ({type(error).__name__}: {error})") from None


def _case(entry: Mapping[str, Any], checksums: Mapping[str, str]) -> Case:
    case = Case(**entry)
    if not all(isinstance(text, str) for text in (case.name, *case.notes)) or not case.artifacts:
        raise ValueError("a case is incomplete")
    if not 0 <= case.tolerance < math.inf:
        raise ValueError(f"{case.tolerance} is no tolerance")
    if not set(case.files) <= set(checksums):
        raise ValueError(f"a file of {case.name!r} has no checksum")
    return case
