"""From a model to an artifact."""

from typing import Any

from ._model import Model, needing_compiler
from .graph import InvalidInput
from .graph.errors import blaming
from .runtime.artifact import Artifact
from .runtime.devices import resolve_target


def compile(model: Model, target: str = "cpu", *, kernels: bool = True) -> Artifact:
    """Compile for `target`. With `kernels=False`, IREE generates all the code, as it does for GPUs."""
    return compile_with(model, target, kernels=kernels)


def compile_with(model: Model, target: str, **settings: Any) -> Artifact:
    """`settings` are fields of the pipeline's CompileOptions."""
    if not isinstance(model, Model):
        raise InvalidInput(f"compile takes what lowerdeck.load returns, not {type(model).__name__}")
    with needing_compiler():
        from .pipelines.compile import CompileOptions, compile_module
        from .pipelines.targets import parse_target

    options = CompileOptions(parse_target(resolve_target(target)), **settings)
    module = model._emit()
    with blaming(model._path):
        return Artifact(compile_module(module, options))
