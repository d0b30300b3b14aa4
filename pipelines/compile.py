"""The order of the passes, and the way from an imported module to the bytes of a `.vmfb`."""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir

from ..graph import BackendError
from ..graph.signature import ARTIFACT_FORMAT
from . import cache
from .ir.ops import Op, operations
from .iree_compiler import run_iree
from .kernels.generate import generate_kernels
from .kernels.isa import ISAS, Isa
from .passes.choose_storage import choose_storage
from .passes.fold_constants import fold_constants
from .passes.lower_contractions import lower_contractions
from .passes.lower_control_flow import lower_control_flow
from .passes.lower_fourier import lower_fourier
from .passes.lower_layout import lower_layout
from .passes.lower_pointwise import lower_pointwise
from .passes.lower_reductions import lower_reductions
from .passes.spell_out_sign_extension import spell_out_sign_extension
from .reflection import write_reflection
from .targets import Target
from .windows import multiply_adds

Pass = Callable[[ir.Module], None]


@dataclass(frozen=True)
class CompileOptions:
    target: Target
    kernels: bool = True
    use_cache: bool = True
    profile: bool = False

    @property
    def isa(self) -> Isa | None:
        """What to generate kernels for; None takes the portable path."""
        return ISAS.get(self.target.chip) if self.kernels and self.target.kind == "cpu" else None


def passes_for(options: CompileOptions) -> dict[str, Pass]:
    passes: dict[str, Pass] = {
        "describe-artifact": lambda module: describe_artifact(module, options),
        "fold-constants": fold_constants,
    }
    if isa := options.isa:
        passes["generate-kernels"] = lambda module: generate_kernels(module, isa, options.profile)
    passes |= {
        "lower-contractions": lower_contractions,
        "lower-reductions": lower_reductions,
        "lower-fourier": lower_fourier,
        "lower-pointwise": lower_pointwise,
        "lower-layout": lower_layout,
        "lower-control-flow": lower_control_flow,
        "choose-storage": choose_storage,
    }
    if options.target.kind == "vulkan":
        passes["spell-out-sign-extension"] = spell_out_sign_extension
    return passes


def describe_artifact(module: ir.Module, options: CompileOptions) -> None:
    """Add to the signature in `main`'s reflection strings what the runtime must know to run it."""
    work = sum(multiply_adds(Op(op)) for op in operations(module.operation) if op.name.startswith("tosa."))
    build = {"targets": [options.target.name], "kernels": bool(options.isa), "multiply_adds": work}
    main = ir.SymbolTable(module.operation)["main"]
    write_reflection(main, "format", str(ARTIFACT_FORMAT))
    write_reflection(main, "build", json.dumps(build))


def compile_module(module: ir.Module, options: CompileOptions) -> bytes:
    """The module is lowered in place."""
    key = cache.cache_key(
        to_bytecode(module), [*options.target.flags, repr(options.isa), repr(options.profile)]
    )
    artifact = cache.fetch(key) if options.use_cache else None
    if artifact is None:
        lower(module, options)
        artifact = run_iree(to_bytecode(module), options.target.flags)
        if options.use_cache:
            cache.store(key, artifact)
    return artifact


def lower(module: ir.Module, options: CompileOptions) -> None:
    with module.context, module.operation.location:
        for name, run in passes_for(options).items():
            try:
                run(module)
                module.operation.verify()
            except ir.MLIRError as error:
                raise BackendError(f"pass {name} made invalid IR: {str(error)[:2000]}") from None


def to_bytecode(module: ir.Module) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()
