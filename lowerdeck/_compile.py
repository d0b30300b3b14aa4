"""From a model to an artifact."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ._model import Model, needing_compiler
from .core.graph import InvalidInput
from .core.graph.errors import blaming
from .runtime.artifact import Artifact
from .runtime.devices import kind_of, resolve_target

if TYPE_CHECKING:
    from .pipelines.compile import CompileOptions


def compile(model: Model, target: str | Sequence[str] = "cpu", *, kernels: bool = True) -> Artifact:
    """Compile for `target`, or for several, one of each kind. `kernels=False` takes the portable path."""
    targets = target if isinstance(target, list | tuple) else [target]
    return compile_with(model, ",".join(map(str, targets)), kernels=kernels)


def compile_with(model: Model, target: str, **settings: Any) -> Artifact:
    """`settings` are fields of the pipeline's CompileOptions."""
    if not isinstance(model, Model):
        raise InvalidInput(f"compile takes what lowerdeck.load returns, not {type(model).__name__}")
    targets = resolve_target(target).split(",")
    if len(targets) > 1:
        return _compile_several(model, targets, settings)
    return Artifact(_compiled(model, _options(targets[0], settings)))


def _compiled(model: Model, options: "CompileOptions") -> bytes:
    from .pipelines.compile import compile_module

    module = model._emit()
    with blaming(model._path):
        return compile_module(module, options)


def _compile_several(model: Model, targets: Sequence[str], settings: dict[str, Any]) -> Artifact:
    by_kind = {kind_of(target): _options(target, settings | {"is_part": True}) for target in targets}
    if len(by_kind) < len(targets):
        raise InvalidInput(f"an artifact holds one target of each kind, and these are {', '.join(targets)}")
    from .pipelines.iree.combine import combine

    parts = {
        kind: _compiled(model, replace(options, dump_ir=options.dump_ir and options.dump_ir / kind))
        for kind, options in by_kind.items()
    }
    with blaming(model._path):
        return Artifact(combine(parts))


def lowered_text(model: Model, target: str, **settings: Any) -> str:
    """What `iree-compile` is given."""
    options = _options(target, settings)
    from .pipelines.compile import lower, to_text

    module = model._emit()
    lower(module, options)
    return to_text(module)


def compile_flags(target: str, **settings: Any) -> list[str]:
    options = _options(target, settings)
    from .pipelines.iree.run import COMMON_FLAGS

    return [*COMMON_FLAGS, *options.flags]


def _options(target: str, settings: dict[str, Any]) -> "CompileOptions":
    with needing_compiler():
        from .pipelines.compile import CompileOptions
        from .pipelines.iree.flags import parse_target

    return CompileOptions(parse_target(resolve_target(target)), **settings)
