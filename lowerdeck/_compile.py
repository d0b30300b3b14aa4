"""From a model to an artifact."""

from collections.abc import Sequence
from dataclasses import replace

from ._model import Model, needing_compiler
from .core.graph import InvalidInput
from .core.graph.errors import blaming
from .core.targets import CompileOptions, Target, parse_targets
from .runtime.artifact import Artifact
from .runtime.devices import resolve_targets


def compile(model: Model, target: str | Sequence[str] = "cpu", *, kernels: bool = True) -> Artifact:
    """Compile for `target`, or for several, one of each kind. `kernels=False` takes the portable path."""
    if not isinstance(model, Model):
        raise InvalidInput(f"compile takes what lowerdeck.load returns, not {type(model).__name__}")
    names = target if isinstance(target, list | tuple) else [target]
    return compile_with(model, parse_targets(map(str, names)), CompileOptions(kernels=kernels))


def compile_with(model: Model, targets: Sequence[Target], options: CompileOptions) -> Artifact:
    targets = resolve_targets(targets)
    if len({target.backend for target in targets}) < len(targets):
        names = ", ".join(map(str, targets))
        raise InvalidInput(f"an artifact holds one target of each kind, and these are {names}")
    with needing_compiler():
        from .pipelines.compile import compile_module
        from .pipelines.iree.combine import combine

    with blaming(model._path):
        if len(targets) == 1:
            return Artifact(compile_module(model._emit, targets[0], options))
        parts = {}
        for target in targets:
            own = replace(options, is_part=True, dump_ir=options.dump_ir and options.dump_ir / target.backend)
            parts[target.backend] = compile_module(model._emit, target, own)
        return Artifact(combine(parts))


def multiply_adds_of(model: Model) -> int:
    """The count that its artifact would hold."""
    module = model._emit()
    from .pipelines.analysis.work import module_multiply_adds

    return module_multiply_adds(module)


def lowered_text(model: Model, target: Target, options: CompileOptions) -> str:
    """What `iree-compile` is given."""
    module = model._emit()
    from .pipelines.compile import lower, to_text

    lower(module, target, options)
    return to_text(module)


def compile_flags(target: Target, options: CompileOptions) -> list[str]:
    from .pipelines.iree.flags import COMMON_FLAGS, iree_flags

    return [*COMMON_FLAGS, *iree_flags(target, options)]
