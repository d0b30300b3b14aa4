"""The files given as `--inputs` or `--expected`, and which tensor each one is for."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .._tensor_files import read_arrays
from ..graph import InvalidInput, Shape, TensorSpec


class ArrayFiles:
    """Each option is `FILE` or `NAME=FILE`. Files without a name go, in order, to the tensors left over."""

    def __init__(self, options: Sequence[str] | None) -> None:
        self.paths: list[Path] = []
        self._named: dict[str, np.ndarray] = {}
        self._unnamed: list[np.ndarray] = []
        for option in options or ():
            name, _, file = ("", "", option) if Path(option).exists() else option.partition("=")
            self._add(name if file else "", Path(file or option))

    def _add(self, name: str, path: Path) -> None:
        self.paths.append(path)
        content = read_arrays(path)
        if isinstance(content, dict) and name:
            if len(content) != 1:
                raise InvalidInput(f"{path} holds {len(content)} arrays, so it cannot be named {name!r}")
            (content,) = content.values()
        if isinstance(content, np.ndarray) and not name:
            self._unnamed.append(content)
            return
        for key, array in (content if isinstance(content, dict) else {name: content}).items():
            if key in self._named:
                raise InvalidInput(f"{path}: {key!r} is given twice")
            self._named[key] = array

    def __bool__(self) -> bool:
        return bool(self.paths)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: array.shape for name, array in self._named.items()}

    def arrays(self, specs: Sequence[TensorSpec]) -> dict[str, np.ndarray]:
        open_names = [spec.name for spec in specs if spec.name not in self._named and not spec.optional]
        if self._unnamed and len(self._unnamed) != len(open_names):
            raise InvalidInput(
                f"{len(self._unnamed)} of the files carry no tensor name, and the model has "
                f"{', '.join(map(repr, open_names)) or 'none'} left; write NAME=FILE"
            )
        return self._named | dict(zip(open_names, self._unnamed))
