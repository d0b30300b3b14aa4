"""What `run` and `bench` share: one way to call a model, an artifact or the oracle."""

from dataclasses import replace
from pathlib import Path

from .._checking.bounds import ORACLE
from .._compile import compile_with, with_tuning
from .._model import Model, read_model
from ..core.graph import InvalidInput, LoadOptions, Signature
from ..core.targets import CompileOptions, parse_targets
from ..runtime.artifact import is_artifact_file, parts_of, read_artifact
from ..runtime.devices import device_for
from ..runtime.session import Session, instance_of
from .options import chosen_targets
from .output import note


def open_runner(
    path: Path,
    load: LoadOptions,
    target: str | None,
    options: CompileOptions,
    threads: int | None,
    device: str | None = None,
    tuning: Path | None = None,
) -> Session | Model:
    if is_artifact_file(path):
        if tuning or options != CompileOptions() or replace(load, shape_hints={}) != LoadOptions():
            raise InvalidInput(
                f"{path} is already compiled: its shapes, outputs, weights and compile options are fixed"
            )
        artifact = read_artifact(path)
        backends = {
            name: held.backend
            for held in parts_of(artifact).build.targets
            for name in (held.name, held.backend)
        }
        if target is not None and target not in backends:
            raise InvalidInput(f"{path} is compiled for {artifact.target}, not {target}")
        if target and device:
            chosen_targets(target, device)
        return Session(artifact, threads, device=device or (target and backends[target]))
    (target,) = chosen_targets(target, device)
    targets = () if target == ORACLE else parse_targets(target)
    model = read_model(path, load)
    options = with_tuning(options, tuning, [model], targets, note)
    if not targets:
        return model
    device_for(targets)
    return Session(compile_with(model, targets, options), threads)


def signature_of(runner: Session | Model) -> Signature:
    return instance_of(runner).signature if isinstance(runner, Session) else runner._network.signature
