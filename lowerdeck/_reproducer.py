"""A failing part as files that stock IREE's tools can run. No name from the model enters a command."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ._compile import compile_flags, compile_with, lowered_text
from ._localise import Fault, Part, Search, Trial
from ._model import Model
from ._random_inputs import random_inputs
from ._tensor_files import archive_bytes
from .graph import BackendError, DType, TensorSpec
from .graph.arrays import fit_inputs
from .graph.files import make_folder, refuse_if_input, write_atomically
from .graph.text import one_line, printable

_DRIVERS = {"cpu": "local-sync"}
_FLOAT_TYPES = {DType.FP8E4M3: "f8E4M3FN", DType.FP8E5M2: "f8E5M2"}
_GUIDE = """\
run.sh        compiles and runs the part with IREE {iree}'s own tools, and fails as described above
module.mlir   what iree-compile is given: the part after lowerdeck's passes
source.mlir   the part as imported, before any pass
*.bin         each input and expected result as raw little-endian values; expected ones are the numpy oracle's
*.npz         the same arrays by name

If module.mlir computes what source.mlir says, the fault is IREE's. If not, it is lowerdeck's.
The files hold this part's weights and the values that reached it.
"""


@contextmanager
def reproducing_failures(
    folder: Path | None,
    model: Model,
    inputs: Mapping[str, Any] | None,
    target: str,
    settings: Mapping[str, Any],
    runs: bool = True,
) -> Iterator[None]:
    """If the compiler or the device fails inside, the error also tells where its reproducer is."""
    try:
        yield
    except BackendError as error:
        if folder:
            whole = Part(model, random_inputs(model.inputs) if inputs is None else inputs)
            target = _failing_target(model, target.split(","), settings)
            fault = Search(whole, target, settings, runs).failing_part(error)
            write_reproducer(folder, fault, target, settings)
            more = [*fault.lines(), f"wrote a reproducer: sh {folder / 'run.sh'}"]
        else:
            more = ["--reproducer DIR finds the op at fault, and writes the files for a bug report"]
        error.args = ("\n".join([str(error), *more]),)
        raise


def _failing_target(model: Model, targets: list[str], settings: Mapping[str, Any]) -> str:
    for target in targets[:-1]:
        try:
            compile_with(model, target, **settings)
        except BackendError:
            return target
    return targets[-1]


def write_reproducer(folder: Path, fault: Fault, target: str, settings: Mapping[str, Any]) -> None:
    trial, model = fault.trial, fault.trial.part.model
    settings = {key: value for key, value in settings.items() if key != "dump_ir"}
    inputs = fit_inputs(model.inputs, trial.part.inputs)
    source = model.to_mlir()
    lines = [f"{model._path.name!r} on {target}", *fault.lines()]
    notes = [*map(one_line, lines), *([printable(trial.error)] if trial.error else [])]
    try:
        module = lowered_text(model, target, **settings)
    except BackendError:
        module = source
        notes.append("A pass of lowerdeck's failed, so module.mlir is not lowered, and IREE is not at fault.")
    guide = _GUIDE.format(iree=version("iree-base-compiler"))
    files = {
        "README.txt": "\n".join([*notes, "", guide]).encode(),
        "source.mlir": source.encode(),
        "module.mlir": module.encode(),
        "inputs.npz": archive_bytes(inputs),
        "expected.npz": archive_bytes(trial.wanted),
        **{f"input_{at}.bin": array.tobytes() for at, array in enumerate(inputs.values())},
        **{f"expected_{at}.bin": trial.wanted[spec.name].tobytes() for at, spec in _compared(trial)},
        "run.sh": _script(trial, target, compile_flags(target, **settings)).encode(),
    }
    for name in files:
        refuse_if_input(folder / name)
    make_folder(folder)
    for name, content in files.items():
        write_atomically(folder / name, content)


def _compared(trial: Trial) -> list[tuple[int, TensorSpec]]:
    """IREE takes one tolerance for all results, so only the wrong one is compared."""
    names = [trial.wrong.tensor] if trial.wrong else trial.wanted
    return [(at, spec) for at, spec in enumerate(trial.part.model.outputs) if spec.name in names]


def _script(trial: Trial, target: str, flags: list[str]) -> str:
    model, kind = trial.part.model, target.partition(":")[0]
    expected = {at: f"{_type(spec)}=@expected_{at}.bin" for at, spec in _compared(trial)}
    run = [
        "iree-run-module",
        "--module=module.vmfb",
        f"--device={_DRIVERS.get(kind, kind)}",
        "--function=main",
        *(f"--input={_type(spec)}=@input_{at}.bin" for at, spec in enumerate(model.inputs)),
        *(f"--expected_output={expected.get(at, '(ignored)')}" for at in range(len(model.outputs))),
        *_tolerance_flags(trial),
    ]
    commands = (["iree-compile", "module.mlir", "-o=module.vmfb", *flags], run)
    lines = [" \\\n    ".join(map(shlex.quote, command)) for command in commands]
    return "\n".join(["#!/bin/sh", "set -e", 'cd "$(dirname "$0")"', *lines, ""])


def _type(spec: TensorSpec) -> str:
    element = spec.element
    if element.is_float or element is DType.BOOL:
        name = _FLOAT_TYPES.get(element, element.mlir)
    else:
        name = f"i{8 * spec.dtype.itemsize}"
    return "x".join([*map(str, spec.shape), name])


def _tolerance_flags(trial: Trial) -> list[str]:
    if not trial.wrong or not trial.wrong.tolerance:
        return []
    wanted = trial.wanted[trial.wrong.tensor].astype(np.float64)
    allowed = trial.wrong.tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return ["--expected_rtol=0", *(f"--expected_{t}_threshold={allowed:.9g}" for t in ("f16", "bf16", "f32"))]
