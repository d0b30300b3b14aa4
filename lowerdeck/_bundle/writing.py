"""Making a bundle."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._compare import float_tolerance
from .._compile import compile_with
from .._model import Model
from ..graph import InvalidInput
from ..graph.arrays import fit_inputs
from ..graph.files import make_folder, write_atomically
from ..runtime.devices import resolve_target
from .manifest import MANIFEST, REPORT, Case, arrays_file, manifest_file, read_bundle


class BundleWriter:
    """Nothing is written before `finish`, so a model that fails leaves no half of a bundle."""

    def __init__(self, folder: Path, targets: Sequence[str], **settings: Any) -> None:
        is_occupied = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
        if is_occupied and not (folder / MANIFEST).is_file():
            raise InvalidInput(f"{folder} exists and is not a bundle; name a new or an empty folder")
        # Read plainly: a command never overwrites what it has read as an input.
        self._earlier = [*read_bundle(folder, Path.read_bytes).checksums, REPORT] if is_occupied else []
        self._folder, self._settings = folder, settings
        self.targets = list(dict.fromkeys(resolve_target(",".join(targets)).split(",")))
        self.cases: list[Case] = []
        self._files: dict[str, bytes] = {}

    def add(self, name: str, model: Model, inputs: Mapping[str, Any]) -> None:
        stem = f"{len(self.cases) + 1:02}-{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[-60:]}"
        fitted = fit_inputs(model.inputs, inputs)
        case = Case(
            name,
            f"{stem}.inputs.npz",
            f"{stem}.expected.npz",
            float_tolerance(model._network.graph),
            {target: f"{stem}.{target.replace(':', '-')}.vmfb" for target in self.targets},
            model._network.signature.notes,
        )
        expected = model.evaluate(fitted)
        self._files |= {
            case.inputs: arrays_file([fitted[spec.name] for spec in model.inputs]),
            case.expected: arrays_file([expected[spec.name] for spec in model.outputs]),
        } | {
            file: compile_with(model, target, **self._settings)._content
            for target, file in case.artifacts.items()
        }
        self.cases.append(case)

    @property
    def size(self) -> int:
        return sum(map(len, self._files.values()))

    def finish(self) -> None:
        make_folder(self._folder)
        for name, content in (self._files | {MANIFEST: manifest_file(self.cases, self._files)}).items():
            write_atomically(self._folder / name, content)
        for name in set(self._earlier) - set(self._files):
            (self._folder / name).unlink(missing_ok=True)
