"""lowerdeck's parsers as fuzz targets: good files to start from, and a way to read a changed one."""

import io
import shutil
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import lzfse
import numpy as np

import lowerdeck
from lowerdeck._data.tensor_files import read_arrays
from lowerdeck._model import survey_model
from lowerdeck.core.graph import LoadOptions

MOST_BYTES = 48 << 10
# The first bytes of a fuzzer's input choose the seed, whose other files stay as they are.
CHOICE_BYTES = 2
_MOST_FOLDER_BYTES = 1200 << 10


@dataclass(frozen=True)
class Seed:
    path: Path
    content: bytes
    # The model's folder, if the file is one part of it.
    folder: Path | None = None


def _files(roots: Iterable[Path], *patterns: str) -> list[Path]:
    return sorted({path for root in roots for pattern in patterns for path in root.rglob(pattern)})


def _lone_files(*patterns: str, marked: bytes = b"") -> Callable[[list[Path]], Iterator[Seed]]:
    def seeds(roots: list[Path]) -> Iterator[Seed]:
        for path in _files(roots, *patterns):
            if path.stat().st_size <= MOST_BYTES and marked in path.read_bytes():
                yield Seed(path, path.read_bytes())

    return seeds


def _parts(
    *names: str, marker: str = "model.espresso.net", encode: Callable[[bytes], bytes] = bytes
) -> Callable[[list[Path]], Iterator[Seed]]:
    """The files of these names, in each folder that has a `marker`."""

    def seeds(roots: list[Path]) -> Iterator[Seed]:
        for folder in (file.parent for file in _files(roots, marker)):
            if sum(path.stat().st_size for path in folder.rglob("*")) <= _MOST_FOLDER_BYTES:
                for path in (path for name in names for path in sorted(folder.glob(name))):
                    if len(content := encode(path.read_bytes())) <= MOST_BYTES:
                        yield Seed(path, content, folder)

    return seeds


def _unpackaged(roots: list[Path]) -> Iterator[Seed]:
    return (seed for seed in _lone_files("*.mlmodel")(roots) if "Data" not in seed.path.parts)


def _as_pbze(data: bytes) -> bytes:
    """One stored chunk, a short packed one and a long one, for which LZFSE has a coding each."""
    chunks = [(16, data[:16]), *((len(part), lzfse.compress(part)) for part in (data[16:900], data[900:]))]
    return b"pbze" + bytes(8) + b"".join(struct.pack(">QQ", size, len(c)) + c for size, c in chunks if size)


def _array_files(roots: list[Path]) -> Iterator[Seed]:
    array, plain, packed = np.arange(6).reshape(2, 3), io.BytesIO(), io.BytesIO()
    np.save(plain, np.asfortranarray(array.astype(">f4")))
    np.savez_compressed(packed, a=array, b=array > 2)
    stored = io.BytesIO()
    with zipfile.ZipFile(stored, "w") as archive:
        archive.writestr("a.npy", plain.getvalue())
    text = b'{"type": "int8", "data": [[1, 2], [3, -4]]}'
    for content in (plain.getvalue(), packed.getvalue(), stored.getvalue(), text):
        yield Seed(Path("arrays"), content)


PARSERS = {
    "flatc-json": _lone_files("*.json", marked=b"operators"),
    "flatbuffer": _lone_files("*.tosa"),
    "tflite": _lone_files("*.tflite"),
    "espresso-net": _parts("model.espresso.net", "model.espresso.shape"),
    "espresso-weights": _parts("model.espresso.weights"),
    "coremldata": _parts("coremldata.bin", "model/coremldata.bin"),
    "pbze": _parts("model.espresso.net", "model.espresso.shape", encode=_as_pbze),
    "mlmodel": _unpackaged,
    "mlpackage": _parts("Data/*/*.mlmodel", marker="Manifest.json"),
    "mil-text": _parts("model.mil", marker="model.mil"),
    "mil-weights": _parts("Data/*/weights/*.bin", "Manifest.json", marker="Manifest.json"),
    "arrays": _array_files,
}


class Target:
    def __init__(self, parser: str, roots: list[Path], scratch: Path) -> None:
        self.seeds = list(PARSERS[parser](roots))
        self._parser, self._scratch = parser, scratch

    def read(self, choice: int, content: bytes) -> bool:
        """Whether the file was accepted. Any exception is a finding."""
        choice %= len(self.seeds)
        seed, place = self.seeds[choice], self._scratch / str(choice)
        if not place.exists():
            place.mkdir()
            if seed.folder:
                shutil.copytree(seed.folder, place, dirs_exist_ok=True, copy_function=shutil.copyfile)
        path = place / seed.path.relative_to(seed.folder or seed.path.parent)
        path.write_bytes(content)
        model = place if seed.folder else path
        try:
            if self._parser == "arrays":
                read_arrays(path)
            else:
                lowerdeck.load(model)
        except lowerdeck.Error as error:
            if error.exit_status == 3 or "--" in str(error):
                # `inspect` goes on where loading stops: at what is unsupported, or needs an option.
                with suppress(lowerdeck.Error):
                    survey_model(model, LoadOptions())
            return False
        return True
