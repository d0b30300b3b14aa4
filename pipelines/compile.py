"""The order of the passes, and the way from an imported module to the bytes of a `.vmfb`."""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from iree.compiler import ir

from ..core.graph import BackendError
from ..core.graph.signature import ARTIFACT_FORMAT, STANDING_ENTRY
from ..core.system.files import make_folder, write_atomically
from ..core.system.limits import LOOP_ITERATIONS
from . import cache
from .analysis.windows import multiply_adds
from .cpu.generate import generate_kernels
from .cpu.isa import ISAS, Isa
from .gpu import passes as gpu_passes
from .ir.ops import Op, operations
from .ir.tensors import RESHAPES
from .iree import patching as finishing
from .iree.flags import Target
from .iree.reflection import write_reflection
from .iree.run import run_iree
from .passes.add_destination_entry import add_standing_entry
from .passes.choose_storage import choose_storage
from .passes.expand_scatter import expand_scatter
from .passes.fold_constants import fold_constants
from .passes.isolate_segments import isolate_segments
from .passes.lower_contractions import lower_contractions
from .passes.lower_control_flow import lower_control_flow
from .passes.lower_fourier import lower_fourier
from .passes.lower_layout import lower_layout
from .passes.lower_pointwise import lower_pointwise
from .passes.lower_reductions import lower_reductions
from .passes.split_long_sums import split_long_sums

Pass = Callable[[ir.Module], None]
_PART_FLAGS = ("--compile-to=hal", "--emit-mlir-bytecode")
_KERNEL_PLUMBING = ("arith.constant", "flow.dispatch", "func.return", *RESHAPES)


@dataclass(frozen=True)
class CompileOptions:
    target: Target
    kernels: bool = True
    use_cache: bool = True
    profile: bool = False
    # The folder that gets the module as each pass, and each of IREE's phases, leaves it.
    dump_ir: Path | None = None
    iree_flags: tuple[str, ...] = ()
    # Stop after IREE's `hal` phase, to be combined with other targets.
    is_part: bool = False

    @property
    def flags(self) -> list[str]:
        return [*self.target.flags, *self.iree_flags, *(_PART_FLAGS if self.is_part else ())]

    @property
    def isa(self) -> Isa | None:
        """What to generate kernels for; None takes the portable path."""
        return ISAS.get(self.target.chip) if self.kernels and self.target.kind == "cpu" else None


def passes_for(options: CompileOptions) -> dict[str, Pass]:
    passes: dict[str, Pass] = {
        "describe-artifact": lambda module: describe_artifact(module, options),
        "fold-constants": fold_constants,
        "expand-scatter": expand_scatter,
    }
    if isa := options.isa:
        passes["generate-kernels"] = lambda module: generate_kernels(module, isa, options.profile)
    lowering: dict[str, Pass] = {
        "lower-contractions": lower_contractions,
        "lower-reductions": lower_reductions,
        "lower-fourier": lower_fourier,
        "split-long-sums": split_long_sums,
        "lower-pointwise": lower_pointwise,
        "lower-layout": lower_layout,
        "lower-control-flow": lower_control_flow,
        "choose-storage": choose_storage,
    }
    if options.target.gpu:
        lowering = gpu_passes.around(lowering, options.target, options.kernels)
    lowering["isolate-segments"] = isolate_segments
    if options.isa and not options.is_part and not options.profile:
        lowering["add-standing-entry"] = add_standing_entry
    return passes | lowering


def describe_artifact(module: ir.Module, options: CompileOptions) -> None:
    """Add to the signature in `main`'s reflection strings what the runtime must know to run it."""
    work = sum(multiply_adds(Op(op)) for op in operations(module.operation) if op.name.startswith("tosa."))
    is_tuned = options.kernels and bool(options.isa or options.target.gpu)
    build = {"targets": [options.target.name], "kernels": is_tuned, "multiply_adds": work}
    build["has_variables"] = any(op.operation.name == "tosa.variable" for op in module.body.operations)
    main = ir.SymbolTable(module.operation)["main"]
    write_reflection(main, "format", str(ARTIFACT_FORMAT))
    write_reflection(main, "build", json.dumps(build | {"dispatches": finishing.BLANK_COUNT}))


def compile_module(module: ir.Module, options: CompileOptions) -> bytes:
    """The module is lowered in place."""
    settings = [options.target.name, options.kernels, options.isa, options.profile, LOOP_ITERATIONS.value]
    key = cache.cache_key(to_bytecode(module), [*options.flags, *map(repr, settings)])
    # A user's flag may read or write files, which the key knows nothing of.
    use_cache = options.use_cache and not options.dump_ir and not options.iree_flags
    artifact = cache.fetch(key) if use_cache else None
    if artifact is None:
        lower(module, options)
        dumps = [f"--dump-compilation-phases-to={options.dump_ir / 'iree'}"] if options.dump_ir else []
        entries = 1 + (STANDING_ENTRY in ir.SymbolTable(module.operation))
        flags = [*_verifier_flags(module, options), *options.flags, *dumps]
        artifact = run_iree(to_bytecode(module), flags, bool(options.iree_flags), entries)
        if use_cache:
            cache.store(key, artifact)
    return artifact


def _verifier_flags(module: ir.Module, options: CompileOptions) -> list[str]:
    """Verifying after each of IREE's passes takes a third of its time, and does not change its output.

    It stays on wherever IREE tiles and fuses code of its own, and for whoever is debugging.
    """
    if not options.isa or options.dump_ir or options.iree_flags:
        return []
    main = ir.SymbolTable(module.operation)["main"].operation
    return ["--verify=false"] if all(op.name in _KERNEL_PLUMBING for op in operations(main)) else []


def lower(module: ir.Module, options: CompileOptions) -> None:
    with module.context, module.operation.location:
        _dump(module, options.dump_ir, "00-imported")
        for number, (name, run) in enumerate(passes_for(options).items(), 1):
            try:
                run(module)
                _dump(module, options.dump_ir, f"{number:02}-{name}")
                module.operation.verify()
            except ir.MLIRError as error:
                raise BackendError(f"pass {name} made invalid IR: {str(error)[:2000]}") from None


def _dump(module: ir.Module, folder: Path | None, name: str) -> None:
    if folder:
        make_folder(folder)
        write_atomically(folder / f"{name}.mlir", to_text(module).encode())


def to_text(module: ir.Module) -> str:
    return module.operation.get_asm(enable_debug_info=True, use_local_scope=True) + "\n"


def to_bytecode(module: ir.Module) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()
