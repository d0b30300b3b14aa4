"""`check --artifact`: a stored `.vmfb` in place of a fresh compile."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .._model import Model, read_model
from ..core.graph import InvalidInput, LoadOptions, Signature, TensorSpec
from ..core.targets import CompileOptions
from ..runtime.artifact import Artifact, parts_of


def models_of(artifact: Artifact, path: Path, options: LoadOptions) -> list[Model]:
    """The model at each of the artifact's shapes."""
    return [_at_shapes(signature, path, options) for signature in parts_of(artifact).signatures]


def _at_shapes(signature: Signature, path: Path, options: LoadOptions) -> Model:
    shapes = {spec.name: spec.shape for spec in signature.inputs}
    # Hints settle what the file leaves open. Only a model that was resized needs its shapes stated.
    with suppress(InvalidInput):
        model = read_model(path, replace(options, shape_hints=dict(shapes.items())))
        if all(shapes.get(spec.name, spec.shape) == spec.shape for spec in model.inputs):
            return model
    return read_model(path, replace(options, input_shapes=shapes))


def matched(model: Model, artifact: Artifact) -> Model:
    """The part of the model that the artifact computes."""
    signatures = parts_of(artifact).signatures
    signature = next((s for s in signatures if _types(s.inputs) == _types(model.inputs)), None)
    if signature is None:
        raise _not_of("takes", [each.inputs for each in signatures], model.inputs)
    names = [spec.name for spec in signature.outputs]
    if names != [spec.name for spec in model.outputs]:
        with suppress(InvalidInput):
            model = model._with_outputs(names)
    if _types(signature.outputs) != _types(model.outputs):
        raise _not_of("gives", [signature.outputs], model.outputs)
    return model


def _types(specs: Sequence[TensorSpec]) -> list[object]:
    return [(spec.name, spec.type) for spec in specs]


def _not_of(verb: str, stored: Sequence[Sequence[TensorSpec]], own: Sequence[TensorSpec]) -> InvalidInput:
    return InvalidInput(
        f"the artifact {verb} {' or '.join(str(list(specs)) for specs in stored)}, but the model "
        f"{list(own)}; name the model and --function that it was compiled from"
    )


def options_of(artifact: Artifact, options: CompileOptions) -> CompileOptions:
    build = parts_of(artifact).build
    return replace(options, kernels=build.kernels, precision=build.precision)


def provenance_notes(model: Model, artifact: Artifact) -> list[str]:
    """Another file may hold the same model, so the results decide. Early artifacts record no hash."""
    hashes = parts_of(artifact).build.source_sha256
    if not hashes or model._sha256 in hashes.split(","):
        return []
    return [f"the artifact was compiled from another file: its SHA-256 is {hashes}, not {model._sha256}"]
