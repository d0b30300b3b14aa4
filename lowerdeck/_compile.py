"""From a model to an artifact."""

from typing import TYPE_CHECKING, Any

from ._model import Model, needing_compiler
from .graph import InvalidInput
from .graph.errors import blaming
from .runtime.artifact import Artifact
from .runtime.devices import resolve_target

if TYPE_CHECKING:
    from .pipelines.compile import CompileOptions


def compile(model: Model, target: str = "cpu", *, kernels: bool = True) -> Artifact:
    """Compile for `target`. With `kernels=False`, IREE generates all the code, as it does for GPUs."""
    return compile_with(model, target, kernels=kernels)


def compile_with(model: Model, target: str, **settings: Any) -> Artifact:
    """`settings` are fields of the pipeline's CompileOptions."""
    if not isinstance(model, Model):
        raise InvalidInput(f"compile takes what lowerdeck.load returns, not {type(model).__name__}")
    options = _options(target, settings)
    from .pipelines.compile import compile_module

    module = model._emit()
    with blaming(model._path):
        return Artifact(compile_module(module, options))


def lowered_text(model: Model, target: str, **settings: Any) -> str:
    """What `iree-compile` is given."""
    options = _options(target, settings)
    from .pipelines.compile import lower, to_text

    module = model._emit()
    lower(module, options)
    return to_text(module)


def compile_flags(target: str, **settings: Any) -> list[str]:
    options = _options(target, settings)
    from .pipelines.iree_compiler import COMMON_FLAGS

    return [*COMMON_FLAGS, *options.flags]


def _options(target: str, settings: dict[str, Any]) -> "CompileOptions":
    with needing_compiler():
        from .pipelines.compile import CompileOptions
        from .pipelines.targets import parse_target

    return CompileOptions(parse_target(resolve_target(target)), **settings)
