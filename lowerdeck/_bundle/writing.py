"""Making a bundle."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._checking.bounds import Reference, call_count
from .._checking.compare import is_wide
from .._compile import compile_with
from .._data.random_inputs import inputs_of_calls
from .._model import Model
from ..core.graph import InvalidInput, UndefinedResult
from ..core.graph.arrays import fit_inputs
from ..core.system.files import make_folder, write_atomically
from ..core.targets import CompileOptions, parse_targets
from ..runtime.artifact import parts_of
from ..runtime.devices import resolve_targets
from .manifest import MANIFEST, REPORT, Case, arrays_file, bounds_file, manifest_file, read_bundle

_WIDE = "rounding alone can move these results so far that a pass says little; `lowerdeck check` looks closer"


class BundleWriter:
    """Nothing is written before `finish`, so a model that fails leaves no half of a bundle."""

    def __init__(self, folder: Path, targets: Sequence[str], kernels: bool = True) -> None:
        is_occupied = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
        if is_occupied and not (folder / MANIFEST).is_file():
            raise InvalidInput(f"{folder} exists and is not a bundle; name a new or an empty folder")
        # Read plainly: a command never overwrites what it has read as an input.
        self._earlier = [*read_bundle(folder, Path.read_bytes).checksums, REPORT] if is_occupied else []
        self._folder, self._options = folder, CompileOptions(kernels=kernels)
        self.targets = resolve_targets(parse_targets(targets))
        self.cases: list[Case] = []
        self._files: dict[str, bytes] = {}

    def add(
        self,
        name: str,
        model: Model,
        inputs: Mapping[str, Any] | None,
        calls: int | None = None,
        seed: int = 0,
    ) -> None:
        """Without `inputs`, each call gets random ones."""
        stem = f"{len(self.cases) + 1:02}-{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[-60:]}"
        reference = Reference(model, inputs_of_calls(model.inputs, inputs, call_count(model, calls), seed))
        notes = model._network.signature.notes
        if reference.undefined and calls:
            raise UndefinedResult(reference.undefined)
        if reference.undefined:
            notes = (*notes, f"the calls end early, since the result is undefined {reference.undefined}")
        bounds_name = f"{stem}.bounds.npz"
        case = Case(
            name,
            f"{stem}.inputs.npz",
            f"{stem}.expected.npz",
            {target.name: f"{stem}.{target.backend}-{target.chip}.vmfb" for target in self.targets},
            notes,
            len(reference.calls),
            bounds_name,
        )
        expected = [results[spec.name] for results in reference.results for spec in model.outputs]
        bounds = [reference.full_bound(spec, call) for call in range(case.calls) for spec in model.outputs]
        if any(is_wide(bound, wanted) for bound, wanted in zip(bounds, expected)):
            case = replace(case, notes=(*notes, _WIDE))
        fitted = [fit_inputs(model.inputs, arrays) for arrays in reference.calls]
        self._files |= {
            case.inputs: arrays_file([array for arrays in fitted for array in arrays.values()]),
            case.expected: arrays_file(expected),
            bounds_name: bounds_file(bounds, expected),
        } | {
            case.artifacts[target.name]: bytes(parts_of(compile_with(model, [target], self._options)).content)
            for target in self.targets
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
