"""IREE compiles a GPU module in two runs. Between them its shaders and commands are final, and are edited."""

import gc
import io
from collections.abc import Sequence
from dataclasses import replace

from iree.compiler import ir

from ...core.system.processes import ToolSandbox
from ...core.targets import BuildInfo, CompileOptions
from .flags import PART_FLAGS
from .float_controls import add_float_controls
from .recording import add_recording_entry
from .reflection import describe_artifact, read_reflection
from .run import IreeJob, single_threaded_context


def run_for_gpu(
    sandbox: ToolSandbox, job: IreeJob, flags: Sequence[str], options: CompileOptions
) -> memoryview:
    shows_output = bool(options.iree_flags)
    part = job.run([*flags, *PART_FLAGS], shows_output=shows_output)
    with single_threaded_context(), ir.Location.unknown():
        module = ir.Module.parse(bytes(part))
        del part
        _edit(module)
        if options.is_part:
            module.operation.write_bytecode(edited := io.BytesIO())
            return edited.getbuffer()
        job = IreeJob(sandbox, module)
    del module
    gc.collect()
    return job.run([*flags, "--compile-from=hal"], shows_output=shows_output)


def _edit(module: ir.Module) -> None:
    build = BuildInfo.from_json(read_reflection(ir.SymbolTable(module.operation)["main"], "build"))
    (target,) = build.targets
    assert target.gpu
    if target.backend == "vulkan":
        has_floats = add_float_controls(module, target.gpu.has_float_controls)
        if has_floats and target.gpu.has_float_controls:
            describe_artifact(module, replace(build, extras=(*build.extras, "float-controls")))
    add_recording_entry(module, target.backend)
