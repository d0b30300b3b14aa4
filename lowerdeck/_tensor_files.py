"""Arrays in files: `.npz`, `.npy` and the conformance suite's JSON, each told by its content."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError

import numpy as np

from .graph import InvalidInput
from .graph.errors import blaming
from .graph.files import write_atomically

_DAMAGE = (ValueError, TypeError, EOFError, OverflowError, SyntaxError, TokenError, RuntimeError)


def read_arrays(path: Path) -> dict[str, np.ndarray] | np.ndarray:
    """Arrays by name, or the one array of a file that has no names."""
    with blaming(path):
        try:
            content = path.read_bytes()
            if content.startswith(b"PK"):
                return _read_archive(content)
            return _read_npy(content) if content.startswith(b"\x93NUMPY") else _read_json(content)
        except OSError as error:
            raise InvalidInput(f"cannot read it: {error.strerror or error}") from None
        except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
            raise InvalidInput(f"cannot read its arrays: {error}") from None


def _read_npy(content: bytes) -> np.ndarray:
    array = np.load(io.BytesIO(content), allow_pickle=False)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _read_archive(content: bytes) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name.removesuffix(".npy"): _read_npy(archive.read(name)) for name in archive.namelist()}


def _read_json(content: bytes) -> np.ndarray:
    try:
        tensor = json.loads(content)
    except ValueError:
        tensor = None
    if not isinstance(tensor, dict) or "data" not in tensor:
        raise InvalidInput('not an .npz, an .npy, an image, or JSON of the form {"type": ..., "data": ...}')
    return np.array(tensor["data"])


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    buffer = io.BytesIO()
    if path.suffix.lower() == ".npy":
        if len(arrays) != 1:
            raise InvalidInput(f"{path}: an .npy holds one array, and there are {len(arrays)}; write an .npz")
        _write_npy(buffer, next(iter(arrays.values())))
    else:
        # np.savez takes names as keywords, and a tensor may be called `file`.
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in arrays.items():
                entry = io.BytesIO()
                _write_npy(entry, array)
                archive.writestr(f"{name}.npy", entry.getvalue())
    write_atomically(path, buffer.getvalue())


def _write_npy(file: io.BytesIO, array: np.ndarray) -> None:
    # numpy cannot read back the name that it would give to some of ml_dtypes' types.
    is_extension = array.dtype.type.__module__ != "numpy"
    np.save(file, array.view(f"V{array.itemsize}") if is_extension else array, allow_pickle=False)
