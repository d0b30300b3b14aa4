"""What `run` and `bench` share: one way to call a model, an artifact or the oracle."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from .._checking.check import ORACLE
from .._compile import compile_with
from .._model import Model, read_model
from ..core.graph import InvalidInput, LoadOptions, Signature
from ..runtime.artifact import is_artifact_file, read_artifact
from ..runtime.devices import device_for, kind_of, resolve_target
from ..runtime.session import Session
from .options import chosen_targets


def open_runner(
    path: Path,
    load: LoadOptions,
    target: str | None,
    settings: dict[str, Any],
    threads: int | None,
    device: str | None = None,
) -> Session | Model:
    if is_artifact_file(path):
        if settings or replace(load, shape_hints={}) != LoadOptions():
            raise InvalidInput(
                f"{path} is already compiled: its shapes, outputs, weights, kernels and flags are fixed"
            )
        artifact = read_artifact(path)
        held = artifact.target.split(",")
        if target not in (None, *held, *map(kind_of, held)):
            raise InvalidInput(f"{path} is compiled for {artifact.target}, not {target}")
        if target and device:
            chosen_targets(target, device)
        return Session(artifact, threads, device=device or (target and kind_of(target)))
    (target,) = chosen_targets(target, device)
    if target == ORACLE:
        return read_model(path, load)
    target = resolve_target(target)
    model = read_model(path, load)
    device_for(target)
    return Session(compile_with(model, target, **settings), threads)


def signature_of(runner: Session | Model) -> Signature:
    return runner._signature if isinstance(runner, Session) else runner._network.signature
