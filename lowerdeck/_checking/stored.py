"""`check --artifact`: a stored `.vmfb` in place of a fresh compile."""

from collections.abc import Sequence
from dataclasses import replace

from .._model import Model
from ..core.graph import InvalidInput, TensorSpec
from ..core.targets import CompileOptions
from ..runtime.artifact import Artifact, parts_of
from ..runtime.session import Session


def matched(model: Model, session: Session) -> Model:
    """The part of the model that the artifact computes."""
    names = [spec.name for spec in session.outputs]
    if names != [spec.name for spec in model.outputs]:
        try:
            model = model._with_outputs(names)
        except InvalidInput:
            raise _not_of("gives", session.outputs, model.outputs) from None
    for verb, stored, own in (
        ("takes", session.inputs, model.inputs),
        ("gives", session.outputs, model.outputs),
    ):
        if [(spec.name, spec.type) for spec in stored] != [(spec.name, spec.type) for spec in own]:
            raise _not_of(verb, stored, own)
    return model


def _not_of(verb: str, stored: Sequence[TensorSpec], own: Sequence[TensorSpec]) -> InvalidInput:
    return InvalidInput(
        f"the artifact {verb} {list(stored)}, but the model {list(own)}; "
        "name the model, --function and --input-shape that it was compiled from"
    )


def options_of(artifact: Artifact, options: CompileOptions) -> CompileOptions:
    build = parts_of(artifact).build
    return replace(options, kernels=build.kernels, precision=build.precision)
